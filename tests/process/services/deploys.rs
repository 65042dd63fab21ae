//! What `service wait` says of a deploy, and what a deploy does to clients.

use std::fs;

use super::{one_host, resolved, script, server};
use crate::assert_mentions;
use crate::support::process::Process;
use crate::support::wait::eventually;

const QUICK: &str = "instances = 4\nupdate = { min_healthy = 0.1, deadline = 600 }";

#[tokio::test]
async fn wait_is_about_the_applied_version_and_fails_with_the_reason_for_a_revert() {
    let (_member, terminal, _agent) = one_host("--ttl 600").await;
    for command in ["exec sleep 600", "exec sleep 601"] {
        terminal.apply(&script(command, QUICK)).await;
        let status: serde_json::Value = terminal.run("service wait web --json").await.parse().unwrap();
        let versions = Vec::from_iter(status["instances"].as_array().unwrap().iter().map(|each| &each["version"]));
        assert_eq!(versions, [&status["version"]; 4]);
    }
    terminal.write("web.toml", &format!("name = 'web'\ncommand = ['false']\n{QUICK}"));
    for is_repeated in [false, true] {
        let mut apply = Process::spawn(&mut terminal.command("service apply web.toml"));
        assert!(apply.exit().await.success());
        assert_eq!(apply.stderr().contains("has been reverted"), is_repeated);
        assert_mentions(&terminal.refusal("service wait web").await, &["has been reverted", "it exited with code 1"]);
    }
    terminal.await_state("reverted").await;
    let mut status = Process::spawn(&mut terminal.command("status"));
    assert_eq!(status.exit().await.code(), Some(3));
    assert_mentions(&status.stdout(), &["Service web does not run what was applied"]);
}

#[tokio::test]
async fn a_version_that_dies_after_its_update_is_over_is_reverted() {
    let (_member, terminal, _agent) = one_host("--ttl 600").await;
    terminal.apply(&script("exec sleep 600", "")).await;
    terminal.run("service wait web").await;
    let good = terminal.status().await["version"].clone();
    let (fate, quick) = (terminal.folder.path().join("fate"), "update.min_healthy = 0.1");
    terminal
        .apply(&script(&format!("until test -e {}; do sleep 0.1; done; sleep 1; exit 7", fate.display()), quick))
        .await;
    terminal.await_status("the update", |status| status["state"] == "running" && status["version"] != good).await;
    terminal.run("service wait web").await;
    fs::write(fate, "").unwrap();
    assert_eq!(terminal.await_state("reverted").await["version"], good);
    assert_mentions(&terminal.refusal("service wait web").await, &["update.probation", "it exited with code 7"]);
}

#[tokio::test]
async fn a_service_that_was_slow_to_start_gets_a_longer_deadline_and_the_note_names_the_key() {
    let (_member, terminal, _agent) = one_host("--ttl 600").await;
    let check = "health.command = ['test', '-e', 'ready']";
    let slow = |seconds| script(&format!("rm -f ready; sleep {seconds}; touch ready; exec sleep 600"), check);
    for seconds in [14, 32] {
        terminal.apply(&slow(seconds)).await;
        terminal.await_state("running").await;
    }
    terminal.apply(&format!("{}\nupdate.deadline = 3", slow(600))).await;
    assert_mentions(&terminal.refusal("service wait web").await, &["update.deadline", "within 3s"]);
}

#[tokio::test]
async fn an_instance_is_out_of_the_registry_for_some_seconds_before_its_signal() {
    let (member, terminal, _agent) = one_host("--ttl 600").await;
    let stopped = terminal.folder.path().join("stopped");
    let command = format!("trap 'touch {}; exit' TERM; {} & wait", stopped.display(), server(&member, "127.0.0.1"));
    terminal.apply(&script(&command, "")).await;
    eventually("a listing", async || resolved(&terminal).await.find(':')).await;
    let asked = std::time::SystemTime::now();
    terminal.run("service stop web").await;
    terminal.run("service wait web --for stopped").await;
    let delay = fs::metadata(stopped).unwrap().modified().unwrap().duration_since(asked).unwrap();
    assert!(delay.as_secs_f64() > 4.9, "{delay:?}");
}

#[tokio::test]
async fn an_only_instance_has_its_whole_stop_timeout_and_its_writer_hears_when_it_would_not() {
    let (_member, terminal, agent) = one_host("--ttl 6").await;
    let command = "trap 'sleep 8; touch flushed; exit' TERM; sleep 600 & wait";
    terminal.write("web.toml", &script(command, "at_most_one = true\nstop_timeout = 600"));
    let mut apply = Process::spawn(&mut terminal.command("service apply web.toml"));
    apply.exit().await;
    assert_mentions(&apply.stderr(), &["stop_timeout", "at_most_one"]);
    terminal.run("service wait web").await;
    terminal.run("service stop web").await;
    terminal.run("service wait web --for stopped").await;
    assert!(agent.folder.path().join("work/web/0/flushed").exists());
}

#[tokio::test]
async fn a_restart_keeps_an_instance_with_its_folder_though_another_host_is_emptier() {
    let (_member, terminal, _agent) = one_host("--ttl 600 --datacenter east").await;
    terminal.write("other.toml", &script("exec sleep 600", "").replace("'web'", "'other'"));
    terminal.run("service apply other.toml").await;
    terminal.apply(&script("exec sleep 600", "update.min_healthy = 0.1")).await;
    let before = terminal.await_state("running").await;
    let empty = terminal.agent("b", "--ttl 600 --datacenter west");
    empty.process.await_log("is registered").await;
    terminal.run("service restart web").await;
    let after = terminal
        .await_status("the restart", |now| now["state"] == "running" && now["version"] != before["version"])
        .await;
    assert_eq!(after["instances"][0]["host"], "a");

    terminal.run("host drain a").await;
    let held = terminal.await_status("a note", |status| status["notes"].is_array()).await;
    assert_mentions(held["notes"][0].as_str().unwrap(), &["placement.fallback"]);
    terminal.apply(&script("exec sleep 600", "update.min_healthy = 0.1\nplacement.fallback = ['west']")).await;
    terminal.await_status("the move", |status| status["instances"][0]["host"] == "b").await;
}
