//! `quorate service` and `quorate host`, and the same over HTTP.

use serde_json::json;

use super::{one_host, script};
use crate::assert_mentions;
use crate::support::fleet::{is_alive, pid_of};
use crate::support::requests::put;
use crate::support::wait::eventually;

const SLEEP: &str = "exec sleep 600";

#[tokio::test]
async fn a_bad_spec_or_record_stops_nothing() {
    let (mut member, desk, _agent) = one_host("--ttl 600").await;
    desk.apply(&format!("\u{feff}{}", script(SLEEP, "resources.memory = '1 GiB'").replace('\n', "\r\n"))).await;
    let pid = pid_of(&desk.await_state("running").await, 0);
    desk.write("web.toml", &script("other", "instanses = 2"));
    assert_eq!(
        desk.refusal("service apply web.toml").await,
        "quorate: web.toml:3: unknown key `instanses`; did you mean `instances`?"
    );
    assert_eq!(desk.refusal("service remove web").await, "quorate: web has 1 instance running; stop it first");
    for words in
        ["service wait nope", "service start nope", "service status nope", "service logs nope", "host drain nope"]
    {
        assert_mentions(&desk.refusal(words).await, &["unknown", "\"nope\""]);
    }
    assert_eq!(desk.run("service remove nope").await, "nope absent\n");

    put(&member.client().await, "/quorate/services/web", "\x1b{").await;
    assert_mentions(&desk.run("service list").await, &["web", "invalid", "1/1"]);
    assert_mentions(&desk.refusal("service scale web 2").await, &["apply its spec again"]);
    desk.apply(&script(SLEEP, "resources.memory = '1G'")).await;
    assert_eq!(pid_of(&desk.await_state("running").await, 0), pid);
    member.process().await_log("above 75% of the quota it keeps 60 minutes of history").await;
}

#[tokio::test]
async fn sync_is_all_or_nothing_and_prunes_only_when_told() {
    let (_member, desk, _agent) = one_host("--ttl 600").await;
    desk.apply(&script(SLEEP, "")).await;
    let pid = pid_of(&desk.await_state("running").await, 0);
    desk.write("web.toml", &script(SLEEP, "instances = 0").replace("'web'", "'new'"));
    desk.write("z.toml", "name = 'z'");
    assert_mentions(&desk.refusal("service sync . --prune").await, &["z.toml:1: the key `command` is missing"]);
    std::fs::remove_file(desk.folder.path().join("z.toml")).unwrap();

    assert_eq!(desk.run("service sync . --prune --dry-run").await, "new created (dry run)\nweb removed (dry run)\n");
    assert_eq!(desk.run("service sync .").await, "new created\n");
    assert!(is_alive(pid));
    assert_eq!(desk.run("service sync . --prune").await, "new unchanged\nweb removed\n");
    assert!(!is_alive(pid));
}

#[tokio::test]
async fn http_locks_applies_drains_and_reads_logs() {
    let (member, desk, _agent) = one_host("--ttl 600 --label disk=ssd").await;
    let post = async |route: &str, body: serde_json::Value| {
        member.post(&format!("/v3/{route}"), &body.to_string()).await.json()
    };
    post("service/lock", json!({})).await;
    let text = script(&format!("echo hello; {SLEEP}"), "placement.labels.disk = 'ssd'");
    assert_eq!(post("service/apply", json!({ "specs": [{ "text": text }] })).await["changes"][0]["change"], "created");
    let held = post("service/wait", json!({ "name": "web", "timeout_seconds": 0.3 })).await;
    assert_eq!(held["service"]["notes"], json!(["the service lock holds back starts"]));
    desk.run("service unlock").await;
    assert_eq!(post("service/wait", json!({ "name": "web", "timeout_seconds": 600 })).await["reached"], true);
    eventually("a log", async || desk.run("service logs web").await.find("hello")).await;
    assert_eq!(post("service/logs", json!({ "name": "web" })).await["result"]["text"], "hello\n");

    post("host/drain", json!({ "name": "a" })).await;
    assert_mentions(&desk.run("host list").await, &["draining", "disk=ssd"]);
    let _other = desk.agent("b", "--ttl 600 --label disk=ssd");
    desk.await_status("the move", |status| {
        assert_eq!(status["healthy"], 1);
        status["instances"][0]["host"] == "b"
    })
    .await;
    assert_eq!(post("host/list", json!({})).await["hosts"][0]["state"], "drained");
    post("service/control", json!({ "name": "web", "action": "scale", "instances": 2 })).await;
    assert_eq!(post("service/status", json!({})).await["services"][0]["wanted"], 2);
}
