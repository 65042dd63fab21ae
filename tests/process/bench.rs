//! `quorate bench` runs each workload and cleans up. The tests assert nothing about speed.

use std::process::Command;

use quorate_state::methods::RANGE;
use serde_json::Value;

use crate::assert_mentions;
use crate::support::cluster::Member;
use crate::support::process::{Process, output_of, quorate};
use crate::support::requests::{get, prefix, put};
use crate::support::wait::eventually;

fn bench(member: &Member, arguments: &str) -> Command {
    let mut command = quorate();
    command
        .args(["bench", "--keys=600", "--warm-up=0", "--dial-timeout=60s", "--endpoints"])
        .arg(member.client_port.url().to_string());
    command.args(arguments.split(' '));
    command
}

#[tokio::test]
async fn every_workload_runs_and_leaves_no_keys() {
    let member = Member::start_sole(&[]).await;
    for workload in [
        "put --idle-watchers=20 --idle-leases=20",
        "get --threads=2",
        "txn",
        "list",
        "page",
        "watch --watchers=30",
        "steady",
        "fill",
    ] {
        // On a busy machine, so short a run can end before its first response.
        let output = eventually("a run with an answer", async || {
            let mut process =
                Process::spawn(&mut bench(&member, &format!("{workload} --duration=300ms --in-flight=4 --json")));
            let succeeded = process.exit().await.success();
            assert!(succeeded || process.stderr().contains("none ended in time"), "{workload}: {}", process.stderr());
            succeeded.then(|| process.stdout())
        });
        let report: Value = serde_json::from_str(&output.await).unwrap();
        assert!(
            report["failures"] == 0 && report["latency_ms"]["p50"].as_f64() <= report["latency_ms"]["max"].as_f64()
        );
        assert!(workload != "fill" || report["operations"] == 600, "{report}");
        assert_eq!(member.client().await.call(RANGE, prefix("/")).await.unwrap().count, 0, "{workload}");
    }
}

#[tokio::test]
async fn keys_that_are_there_are_not_overwritten_unasked() {
    let member = Member::start_sole(&[]).await;
    let client = member.client().await;
    put(&client, "app/precious", "data").await;
    let refusal = Process::spawn(&mut bench(&member, "fill --prefix=app/")).failure().await;
    assert_mentions(&refusal, &["has keys", "--keep"]);
    assert_mentions(&output_of(&mut bench(&member, "fill --prefix=app/ --keep")).await, &["(600 in ", "p99"]);
    assert_eq!(get(&client, "app/precious").await.unwrap(), "data");
    assert_eq!(client.call(RANGE, prefix("app/")).await.unwrap().count, 601);
}
