//! The detector of Mesos masters, on ZooKeeper and on Quorate alike.

use quorate::client::Detector;
use quorate_state::zookeeper::wire::{Request, flags};
use serde_json::{Value, json};

use super::ZooKeeper;
use crate::support::cluster::Cluster;
use crate::support::ports::Port;
use crate::support::process::{Process, output_of, quorate};
use crate::support::wait::{in_time, until};
use crate::support::zookeeper::{Session, create, create_as, znode};

/// A master's protobuf record, with the id "old", the address 10.0.0.1 as a number, and the port 5051.
const OLD_MASTER: &[u8] = b"\x0a\x03old\x10\x8a\x80\x80\x08\x18\xbb\x27";
/// A master's protobuf record, with the id "both" and the address 10.0.0.1 as a number.
const TWIN: &[u8] = b"\x0a\x04both\x10\x8a\x80\x80\x08";

fn contender(label: &str, data: impl Into<bytes::Bytes>) -> Request {
    create_as(znode(&format!("/mesos/{label}"), data, flags::EPHEMERAL_SEQUENTIAL))
}

/// Follows a series of masters with `quorate leader watch`. Returns that process, whose last line is "b.example:5050".
async fn follow_masters(port: &Port) -> Process {
    let url = format!("zk://ann:secret@127.0.0.1:{},{}/mesos", Port::reserve().number, port.address());
    let watch = Process::spawn(quorate().args(["leader", "watch", &url]));
    watch.await_output("no leader\n").await;
    let failure = Process::spawn(quorate().args(["leader", "show", &url])).failure().await;
    assert!(failure.contains("has no leader") && !failure.contains("secret"), "{failure}");

    let [mut old, mut both] = [Session::open(port).await, Session::open(port).await];
    for request in [create("/mesos", ""), create("/mesos/log_replicas", ""), create("/mesos/json.info_x", "{}")] {
        old.ok(request).await;
    }
    old.ok(contender("info_", OLD_MASTER)).await;
    both.ok(contender("info_", TWIN)).await;
    let info = json!({ "id": "both", "ip": 1, "version": "1.11.0", "address": { "hostname": "b.example", "ip": "10.0.0.2", "port": 5050 } });
    both.ok(contender("json.info_", info.to_string())).await;
    watch.await_output("10.0.0.1:5051\n").await;
    watch.await_log("json.info_x").await;

    let shown = output_of(quorate().args(["leader", "show", "--all", &url])).await;
    assert_eq!(shown, "2 10.0.0.1:5051\n3 b.example:5050\n");
    let shown: Value = output_of(quorate().args(["leader", "show", "--all", "--json", &url])).await.parse().unwrap();
    assert_eq!(
        (&shown["leader"]["master"]["id"], &shown["contenders"][1]["master"]["version"]),
        (&json!("old"), &json!("1.11.0"))
    );

    let mut listener = Detector::mesos(&url).build().unwrap().listen();
    let mut next_leader =
        async || in_time("a standing", listener.next()).await.unwrap().leader().unwrap().master.clone().unwrap();
    assert_eq!(next_leader().await.id, "old");
    old.ok(Request::CloseSession).await;
    assert_eq!(next_leader().await.ip, Some([10, 0, 0, 2].into()));
    watch.await_output("b.example:5050\n").await;
    watch
}

async fn assert_comes_back(watch: &Process) {
    let whole = "no leader\n10.0.0.1:5051\nb.example:5050\nno leader\nb.example:5050\n";
    until("the leader to be known again", || watch.stdout().len() >= whole.len()).await;
    assert_eq!(watch.stdout(), whole);
    assert_eq!(watch.stderr().matches("json.info_x").count(), 1);
}

#[tokio::test]
async fn masters_are_followed_on_zookeeper() {
    let mut real = ZooKeeper::start().await;
    let watch = follow_masters(&real.port).await;
    real.process.end();
    watch.await_output("5050\nno leader\n").await;
    real.process = ZooKeeper::spawn(&real.home);
    assert_comes_back(&watch).await;
}

#[tokio::test]
async fn masters_are_followed_on_quorate() {
    let mut cluster = Cluster::start_with_zookeeper(1, &[]).await;
    let watch = follow_masters(&cluster[0].zookeeper_port).await;
    cluster[0].kill().await;
    watch.await_output("5050\nno leader\n").await;
    cluster[0].start();
    assert_comes_back(&watch).await;
}
