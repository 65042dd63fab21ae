//! `quorate bench` and `quorate consul bench` run each workload and clean up. The tests assert nothing about speed.

use std::process::Command;

use quorate_state::methods::RANGE;
use serde_json::Value;

use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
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

async fn report_of(mut command: Command) -> Value {
    command.args(["--duration=300ms", "--json"]);
    // On a busy machine, so short a run can end before its first response.
    let output = eventually("a run with an answer", async || {
        let mut process = Process::spawn(&mut command);
        let succeeded = process.exit().await.success();
        assert!(succeeded || process.stderr().contains("none ended in time"), "{command:?}: {}", process.stderr());
        succeeded.then(|| process.stdout())
    });
    serde_json::from_str(&output.await).unwrap()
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
        let report = report_of(bench(&member, &format!("{workload} --in-flight=4"))).await;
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

#[tokio::test]
async fn every_workload_of_consuls_api_runs_and_leaves_only_the_keys_that_were_there() {
    let cluster = Cluster::start_with_consul(1, &[]).await;
    let consul = cluster[0].consul();
    consul.write("/v1/kv/precious", "data").await;
    let bench = |workload: &str| {
        let mut command = quorate();
        command.args(["consul", "bench", workload, &cluster[0].consul_port.url().to_string()]);
        command.args(["--keys=50", "--connections=4", "--warm-up=0"]);
        command
    };
    for (workload, operations) in [("put", None), ("get", None), ("fill", Some(50)), ("wake", Some(4))] {
        let report = report_of(bench(workload)).await;
        assert!(report["failures"] == 0 && operations.is_none_or(|count| report["operations"] == count), "{report}");
        assert_eq!(consul.read("/v1/kv/?keys").await, serde_json::json!(["precious"]), "{workload}");
    }
    assert_mentions(&Process::spawn(bench("put").arg("--value-bytes=600000")).failure().await, &["answered 413"]);
}
