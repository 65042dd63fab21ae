//! `quorate service` and `quorate host`, and the same over HTTP.

use serde_json::json;

use super::{one_host, script};
use crate::assert_mentions;
use crate::support::cluster::Member;
use crate::support::process::Process;
use crate::support::requests::put;
use crate::support::services::{Terminal, is_alive, pid_of};
use crate::support::wait::eventually;

const SLEEP: &str = "exec sleep 600";

#[tokio::test]
async fn a_bad_spec_or_record_stops_nothing() {
    let (mut member, terminal, _agent) = one_host("--ttl 600").await;
    terminal.apply(&format!("\u{feff}{}", script(SLEEP, "resources.memory = '1 GiB'").replace('\n', "\r\n"))).await;
    let pid = pid_of(&terminal.await_state("running").await, 0);
    terminal.write("web.toml", &script("other", "instanses = 2"));
    assert_eq!(
        terminal.refusal("service apply web.toml").await,
        "quorate: web.toml:3: unknown key `instanses`; did you mean `instances`?"
    );
    assert_eq!(terminal.refusal("service remove web").await, "quorate: web has 1 instance running; stop it first");
    for words in
        ["service wait nope", "service start nope", "service status nope", "service logs nope", "host drain nope"]
    {
        assert_mentions(&terminal.refusal(words).await, &["unknown", "\"nope\""]);
    }
    assert_eq!(terminal.run("service remove nope").await, "nope absent\n");

    put(&member.client().await, "/quorate/services/web", "\x1b{").await;
    assert_mentions(&terminal.run("service list").await, &["web", "invalid", "1/1"]);
    assert_mentions(&terminal.refusal("service scale web 2").await, &["apply its spec again"]);
    terminal.apply(&script(SLEEP, "resources.memory = '1G'")).await;
    assert_eq!(pid_of(&terminal.await_state("running").await, 0), pid);
    member.process().await_log("above 75% of the quota it keeps 60 minutes of history").await;
}

#[tokio::test]
async fn sync_is_all_or_nothing_and_prunes_only_when_told() {
    let (_member, terminal, _agent) = one_host("--ttl 600").await;
    terminal.apply(&script(SLEEP, "")).await;
    let pid = pid_of(&terminal.await_state("running").await, 0);
    terminal.write("web.toml", &script(SLEEP, "instances = 0").replace("'web'", "'new'"));
    terminal.write("z.toml", "name = 'z'");
    assert_mentions(&terminal.refusal("service sync . --prune").await, &["z.toml:1: the key `command` is missing"]);
    std::fs::remove_file(terminal.folder.path().join("z.toml")).unwrap();

    assert_eq!(
        terminal.run("service sync . --prune --dry-run").await,
        "new created (dry run)\nweb removed (dry run)\n"
    );
    assert_eq!(terminal.run("service sync .").await, "new created\n");
    assert!(is_alive(pid));
    assert_eq!(terminal.run("service sync . --prune").await, "new unchanged\nweb removed\n");
    assert!(!is_alive(pid));
}

#[tokio::test]
async fn a_slip_changes_nothing_and_is_named() {
    let (member, terminal, _agent) = one_host("--ttl 600").await;
    terminal.apply(&script(SLEEP, "instances = 4")).await;
    for count in ["+1", "-1"] {
        let mut scale = Process::spawn(&mut terminal.command(&format!("service scale web {count}")));
        assert!(!scale.exit().await.success() && scale.stderr().contains("not a change"));
    }
    let signed = json!({ "name": "web", "action": "scale", "instances": "+1" }).to_string();
    assert_mentions(&member.post("/v3/service/control", &signed).await.json().to_string(), &["sign"]);
    std::fs::create_dir(terminal.folder.path().join("empty")).unwrap();
    assert_mentions(&terminal.refusal("service sync empty --prune").await, &["has no .toml file"]);
    assert_mentions(
        &member.post("/v3/service/apply", r#"{"prune":true}"#).await.json().to_string(),
        &["there is no spec"],
    );
    std::os::unix::fs::symlink("unmounted", terminal.folder.path().join("more")).unwrap();
    assert_mentions(&terminal.refusal("service sync . --prune").await, &["more", "leads nowhere"]);
    terminal.write("web.toml", &script(SLEEP, "health = { tcp = 'yes' }"));
    assert_mentions(&terminal.refusal("service apply web.toml").await, &["web.toml:3: health.tcp: "]);
    assert_eq!(terminal.status().await["wanted"], 4);
}

#[tokio::test]
async fn instances_that_no_host_takes_cost_the_leader_no_memory() {
    let mut member = Member::start_sole(&[]).await;
    let (terminal, status) = (Terminal::at(&[&member]), format!("/proc/{}/status", member.process().id()));
    let peak_kib = || {
        let text = std::fs::read_to_string(&status).unwrap();
        text.lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok())
            .unwrap()
    };
    let before = peak_kib();
    for number in 0..10 {
        terminal.apply(&script(SLEEP, "instances = 1000000").replace("'web'", &format!("'s{number}'"))).await;
    }
    eventually("the scheduler", async || {
        (terminal.run("service list").await.matches("no host").count() == 10).then_some(())
    })
    .await;
    assert!(peak_kib() - before < 40 << 10, "{before} KiB, then {}", peak_kib());
}

#[tokio::test]
async fn a_dead_host_and_its_service_show_until_it_is_forgotten() {
    let (_member, terminal, agent) = one_host("--ttl 2").await;
    terminal.apply(&script(SLEEP, "")).await;
    terminal.await_state("running").await;
    assert_mentions(&terminal.refusal("host forget a").await, &["has an agent"]);
    drop(agent);
    terminal.await_state("pending").await;
    let list = terminal.run("host list").await;
    assert_eq!(
        Vec::from_iter(list.lines().nth(1).unwrap().split_whitespace().take(4)),
        ["a", "lost", "dc1", "127.0.0.1"]
    );
    assert!(list.ends_with(" -\n"), "{list}");
    let mut status = Process::spawn(&mut terminal.command("status"));
    assert_eq!(status.exit().await.code(), Some(3));
    assert_mentions(&status.stdout(), &["Service web is down, with 0 of 1 healthy", "Host a is lost", "host forget a"]);
    terminal.run("service stop web").await;
    assert_mentions(&terminal.run("service status web").await, &["an instance may run there"]);
    assert_eq!(terminal.run("host forget a").await, "a forgotten\n");
    assert_eq!(terminal.run("host list").await.lines().count(), 1);
}

#[tokio::test]
async fn http_locks_applies_drains_and_reads_logs() {
    let (member, terminal, _agent) = one_host("--ttl 600 --label disk=ssd").await;
    let post = async |route: &str, body: serde_json::Value| {
        member.post(&format!("/v3/{route}"), &body.to_string()).await.json()
    };
    post("service/lock", json!({})).await;
    let text = script(&format!("echo hello; {SLEEP}"), "placement.labels.disk = 'ssd'");
    assert_eq!(post("service/apply", json!({ "specs": [{ "text": text }] })).await["changes"][0]["change"], "created");
    let held = post("service/wait", json!({ "name": "web", "timeout_seconds": 0.3 })).await;
    assert_eq!(held["service"]["notes"], json!(["the service lock holds back starts"]));
    terminal.run("service unlock").await;
    assert_eq!(post("service/wait", json!({ "name": "web", "timeout_seconds": 600 })).await["reached"], true);
    eventually("a log", async || terminal.run("service logs web").await.find("hello")).await;
    assert_eq!(post("service/logs", json!({ "name": "web" })).await["result"]["text"], "hello\n");

    post("host/drain", json!({ "name": "a" })).await;
    assert_mentions(&terminal.run("host list").await, &["draining", "disk=ssd"]);
    let _other = terminal.agent("b", "--ttl 600 --label disk=ssd");
    terminal
        .await_status("the move", |status| {
            assert_eq!(status["healthy"], 1);
            status["instances"][0]["host"] == "b"
        })
        .await;
    assert_eq!(post("host/list", json!({})).await["hosts"][0]["state"], "drained");
    post("service/control", json!({ "name": "web", "action": "scale", "instances": 2 })).await;
    assert_eq!(post("service/status", json!({})).await["services"][0]["wanted"], 2);
}
