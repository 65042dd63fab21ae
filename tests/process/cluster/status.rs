//! `quorate status`, and the help that the command line gives.

use serde_json::Value;

use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::process::{Process, output_of, quorate};
use crate::support::requests::put;
use crate::support::wait::eventually;

pub async fn status(members: &[Member], flags: &[&str]) -> (i32, String) {
    let endpoints: Vec<_> = members.iter().map(|member| member.client_port.url().to_string()).collect();
    let mut process = Process::spawn(quorate().args(["status", "--endpoints", &endpoints.join(",")]).args(flags));
    (process.exit().await.code().unwrap(), process.stdout())
}

/// Waits until `quorate status` exits with `code` and prints `parts`. Load can add other findings for a while.
async fn await_status(cluster: &Cluster, code: i32, parts: &[&str]) {
    eventually(&format!("exit code {code} with {parts:?}"), async || {
        let (actual, text) = status(cluster, &[]).await;
        (actual == code && parts.iter().all(|part| text.contains(part))).then_some(())
    })
    .await;
}

#[tokio::test]
async fn each_trouble_comes_with_its_remedy_and_an_exit_code() {
    let mut cluster = Cluster::start(3, &["--quota-backend-bytes=100000"]).await;
    let client = cluster[1].client().await;
    eventually("a quiet disk", async || {
        put(&client, "key", "").await;
        (status(&cluster, &[]).await.0 == 0).then_some(())
    })
    .await;
    let overview: Value = status(&cluster, &["--json"]).await.1.parse().unwrap();
    let mut roles: Vec<_> =
        overview["members"].as_array().unwrap().iter().map(|each| each["role"].to_string()).collect();
    roles.sort();
    assert_eq!(roles, [r#""FOLLOWER""#, r#""FOLLOWER""#, r#""LEADER""#]);

    put(&client, "large", vec![0; 80_000]).await;
    await_status(&cluster, 3, &["2 keys", "WARNING: The data takes", "--quota-backend-bytes"]).await;
    cluster[0].kill().await;
    await_status(&cluster, 3, &["unreachable", "Member m0 does not answer", "member remove"]).await;
    cluster[2].kill().await;
    await_status(&cluster, 1, &["CRITICAL: There is no quorum: 1 of 3 voters", "--force-new-cluster"]).await;
    assert!(!status(&cluster, &[]).await.1.contains("etcdctl"), "each of its commands needs a quorum");
    cluster[1].kill().await;
    cluster[1].start();
    await_status(&cluster, 1, &["CRITICAL: There is no quorum: 1 of 3 voters", "no sign of lost data"]).await;
    assert!(!status(&cluster, &["--json"]).await.1.contains("127.0.0.1"), "it cannot know yet whether auth is on");
    cluster[1].kill().await;
    await_status(&cluster, 1, &["No member has said", "--endpoints"]).await;
}

#[tokio::test]
async fn help_has_examples_and_shells_get_completions() {
    assert_mentions(&output_of(quorate().arg("--help")).await, &["Examples:\n  quorate dev\n"]);
    assert_mentions(&output_of(quorate().args(["status", "--help"])).await, &["Exit codes:", "Examples:"]);
    for shell in ["bash", "zsh", "fish"] {
        assert_mentions(&output_of(quorate().args(["completions", shell])).await, &["inspect", "listen-zk-urls"]);
    }
}
