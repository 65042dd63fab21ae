//! What `service wait` says of a deploy, and what a deploy does to clients.

use std::fs;

use super::{one_host, resolved, script, server};
use crate::assert_mentions;
use crate::support::process::Process;
use crate::support::wait::eventually;

const QUICK: &str = "instances = 4\nupdate = { min_healthy = 0.1, deadline = 600 }";

#[tokio::test]
async fn wait_is_about_the_applied_version_and_fails_with_the_reason_for_a_revert() {
    let (_member, desk, _agent) = one_host("--ttl 600").await;
    for command in ["exec sleep 600", "exec sleep 601"] {
        desk.apply(&script(command, QUICK)).await;
        let status: serde_json::Value = desk.run("service wait web --json").await.parse().unwrap();
        let versions = Vec::from_iter(status["instances"].as_array().unwrap().iter().map(|each| &each["version"]));
        assert_eq!(versions, [&status["version"]; 4]);
    }
    desk.write("web.toml", &format!("name = 'web'\ncommand = ['false']\n{QUICK}"));
    for is_repeated in [false, true] {
        let mut apply = Process::spawn(&mut desk.command("service apply web.toml"));
        assert!(apply.exit().await.success());
        assert_eq!(apply.stderr().contains("has been reverted"), is_repeated);
        assert_mentions(&desk.refusal("service wait web").await, &["has been reverted", "it exited with code 1"]);
    }
    desk.await_state("reverted").await;
    let mut status = Process::spawn(&mut desk.command("status"));
    assert_eq!(status.exit().await.code(), Some(3));
    assert_mentions(&status.stdout(), &["Service web does not run what was applied"]);
}

#[tokio::test]
async fn a_version_that_dies_after_its_update_is_over_is_reverted() {
    let (_member, desk, _agent) = one_host("--ttl 600").await;
    desk.apply(&script("exec sleep 600", "")).await;
    desk.run("service wait web").await;
    let good = desk.status().await["version"].clone();
    let (fate, quick) = (desk.folder.path().join("fate"), "update.min_healthy = 0.1");
    desk.apply(&script(&format!("until test -e {}; do sleep 0.1; done; sleep 1; exit 7", fate.display()), quick)).await;
    desk.await_status("the update", |status| status["state"] == "running" && status["version"] != good).await;
    desk.run("service wait web").await;
    fs::write(fate, "").unwrap();
    assert_eq!(desk.await_state("reverted").await["version"], good);
    assert_mentions(&desk.refusal("service wait web").await, &["update.probation", "it exited with code 7"]);
}

#[tokio::test]
async fn a_service_that_was_slow_to_start_gets_a_longer_deadline_and_the_note_names_the_key() {
    let (_member, desk, _agent) = one_host("--ttl 600").await;
    let check = "health.command = ['test', '-e', 'ready']";
    let slow = |seconds| script(&format!("rm -f ready; sleep {seconds}; touch ready; exec sleep 600"), check);
    for seconds in [14, 32] {
        desk.apply(&slow(seconds)).await;
        desk.await_state("running").await;
    }
    desk.apply(&format!("{}\nupdate.deadline = 3", slow(600))).await;
    assert_mentions(&desk.refusal("service wait web").await, &["update.deadline", "within 3s"]);
}

#[tokio::test]
async fn an_instance_is_out_of_the_registry_for_some_seconds_before_its_signal() {
    let (member, desk, _agent) = one_host("--ttl 600").await;
    let stopped = desk.folder.path().join("stopped");
    let command = format!("trap 'touch {}; exit' TERM; {} & wait", stopped.display(), server(&member, "127.0.0.1"));
    desk.apply(&script(&command, "")).await;
    eventually("a listing", async || resolved(&desk).await.find(':')).await;
    let asked = std::time::SystemTime::now();
    desk.run("service stop web").await;
    desk.run("service wait web --for stopped").await;
    let delay = fs::metadata(stopped).unwrap().modified().unwrap().duration_since(asked).unwrap();
    assert!(delay.as_secs_f64() > 4.9, "{delay:?}");
}

#[tokio::test]
async fn an_only_instance_has_its_whole_stop_timeout_and_its_writer_hears_when_it_would_not() {
    let (_member, desk, agent) = one_host("--ttl 6").await;
    let command = "trap 'sleep 8; touch flushed; exit' TERM; sleep 600 & wait";
    desk.write("web.toml", &script(command, "at_most_one = true\nstop_timeout = 600"));
    let mut apply = Process::spawn(&mut desk.command("service apply web.toml"));
    apply.exit().await;
    assert_mentions(&apply.stderr(), &["stop_timeout", "at_most_one"]);
    desk.run("service wait web").await;
    desk.run("service stop web").await;
    desk.run("service wait web --for stopped").await;
    assert!(agent.folder.path().join("work/web/0/flushed").exists());
}

#[tokio::test]
async fn a_restart_keeps_an_instance_with_its_folder_though_another_host_is_emptier() {
    let (_member, desk, _agent) = one_host("--ttl 600 --datacenter east").await;
    desk.write("other.toml", &script("exec sleep 600", "").replace("'web'", "'other'"));
    desk.run("service apply other.toml").await;
    desk.apply(&script("exec sleep 600", "update.min_healthy = 0.1")).await;
    let before = desk.await_state("running").await;
    let empty = desk.agent("b", "--ttl 600 --datacenter west");
    empty.process.await_log("is registered").await;
    desk.run("service restart web").await;
    let after =
        desk.await_status("the restart", |now| now["state"] == "running" && now["version"] != before["version"]).await;
    assert_eq!(after["instances"][0]["host"], "a");

    desk.run("host drain a").await;
    let held = desk.await_status("a note", |status| status["notes"].is_array()).await;
    assert_mentions(held["notes"][0].as_str().unwrap(), &["placement.fallback"]);
    desk.apply(&script("exec sleep 600", "update.min_healthy = 0.1\nplacement.fallback = ['west']")).await;
    desk.await_status("the move", |status| status["instances"][0]["host"] == "b").await;
}
