//! A misbehaving client loses only its own connection, and the error for an invalid URL or flag names it.

use quorate_state::zookeeper::Code;
use quorate_state::zookeeper::wire::{Read, Reply, Request, watch};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::process::{Process, quorate};
use crate::support::wait::{eventually, in_time};
use crate::support::zookeeper::{TIMEOUT_MS, create, hello, set, word};

#[tokio::test]
async fn a_malformed_oversized_or_stalled_frame_closes_that_connection_alone() {
    let mut cluster =
        Cluster::start_with_zookeeper(1, &["--zk-max-frame-bytes=2000", "--zk-min-session-timeout=1s"]).await;
    let mut bystander = cluster[0].session().await;
    let endless_list = b"\0\0\0\x15\0\0\0\x01\0\0\0\x01\0\0\0\x01/\xff\xff\xff\xff\x7f\xff\xff\xff";
    let cases: [(Option<i32>, &[u8]); 8] = [
        (None, b"GET / HTTP/1.1\r\n\r\n"),
        (None, b"\xff\xff\xff\xff"),
        (None, b"\0\0\0\x02ab"),
        (None, b"\0\0\0\x2d\0"),
        (Some(TIMEOUT_MS), b"\0\0\x07\xd1"),
        (Some(TIMEOUT_MS), b"\0\0\0\x03abc"),
        (Some(TIMEOUT_MS), endless_list),
        (Some(1000), b"\0\0\0\x20half"),
    ];
    let address = cluster[0].zookeeper_port.address();
    let tries = cases.map(async |(timeout_ms, bytes)| {
        let (mut socket, mut sent) = (TcpStream::connect(address).await.unwrap(), Vec::new());
        timeout_ms.into_iter().for_each(|timeout_ms| hello(timeout_ms).encode(&mut sent));
        socket.write_all(&[&sent, bytes].concat()).await.unwrap();
        let length = in_time("a close", socket.read_to_end(&mut Vec::new())).await.unwrap();
        assert_eq!(length, if timeout_ms.is_some() { 41 } else { 0 }, "only a welcome answers {bytes:?}");
    });
    futures_util::future::join_all(tries).await;
    cluster[0].process().await_log("closed a ZooKeeper connection from 127.0.0.1: a frame").await;

    let mut session = cluster[0].session().await;
    assert_eq!(session.ask(Request::Sasl).await, Err(Code::AUTH_FAILED));
    session.await_close().await;
    bystander.ok(create("/still-here", "")).await;
}

#[tokio::test]
async fn a_client_that_does_not_read_is_held_back_and_a_watcher_that_does_not_is_dropped() {
    let mut cluster = Cluster::start_with_zookeeper(1, &[]).await;
    let (mut writer, mut glutton, mut watcher) =
        (cluster[0].session().await, cluster[0].session().await, cluster[0].session().await);
    writer.ok(create("/big", vec![0; 1_000_000])).await;
    (0..2000).for_each(|_| glutton.send(&Read::Data("/big".into(), false).into()));
    assert!(matches!(glutton.next_answer().await.unwrap().outcome, Ok(Reply::Data(..))));

    let long = format!("/{}", "x".repeat(1_000_000));
    watcher.ok(Read::AddWatch { path: "/".into(), mode: watch::MODE_RECURSIVE }).await;
    writer.ok(create(&long, "")).await;
    let port = &cluster[0].zookeeper_port;
    eventually("the watcher to be dropped", async || {
        for _ in 0..10 {
            writer.ok(set(&long, "")).await;
        }
        word(port, "mntr").await.contains("zk_num_alive_connections\t2\n").then_some(())
    })
    .await;
    let measures = word(port, "mntr").await;
    let waiting = measures.lines().find_map(|line| line.strip_prefix("zk_outstanding_requests\t")).unwrap();
    assert!(waiting.parse::<u32>().unwrap() > 1900, "{measures}");
    cluster[0].process().await_log("too much memory").await;
}

#[tokio::test]
async fn watchers_beyond_what_one_write_may_send_are_closed() {
    let cluster = Cluster::start_with_zookeeper(1, &[]).await;
    let watchers = futures_util::future::join_all((0..280).map(async |_| {
        let mut watcher = cluster[0].session().await;
        watcher.ok(Read::AddWatch { path: "/".into(), mode: watch::MODE_RECURSIVE }).await;
        watcher
    }));
    let (watchers, mut writer) = (watchers.await, cluster[0].session().await);
    writer.ok(create(&format!("/{}", "x".repeat(1_000_000)), "")).await;
    let mut told = 0;
    for mut watcher in watchers {
        if watcher.call(&Read::Ping.into()).await.is_ok() {
            assert_eq!(watcher.events.len(), 1, "one that stays connected misses nothing");
            told += 1;
        }
    }
    assert!((1..270).contains(&told), "{told} were told");
}

#[tokio::test]
async fn a_bad_url_or_flag_names_its_fault() {
    for (url, fault) in [
        ("zk://", "a host is empty"),
        ("zk://127.0.0.1,/mesos", "a host is empty"),
        ("zk://127.0.0.1:none/mesos", "no number from 1 to 65535"),
        ("zk://ann@127.0.0.1/mesos", "not user:password"),
        ("zk://ann:secret@127.0.0.1/a//b", "an empty part"),
        ("zkk://127.0.0.1/mesos", "neither zk nor zks"),
    ] {
        for command in [["leader", "show"], ["zk", "import"]] {
            let failure = Process::spawn(quorate().args(command).arg(url)).failure().await;
            assert!(failure.contains(fault) && !failure.contains("secret"), "{failure}");
        }
    }
    for (flag, fault) in [
        ("--listen-zk-urls=http://127.0.0.1:1", "neither zk nor zks"),
        ("--listen-zk-urls=zk://127.0.0.1:1/path", "neither a path nor credentials"),
        ("--listen-zk-urls=zks://127.0.0.1:1", "--cert-file"),
        ("--zk-max-session-timeout=1s", "--zk-min-session-timeout"),
        ("--zk-super-digest=super", "user:digest"),
    ] {
        let mut member = Member::sole(&[flag]);
        assert!(!member.start().exit().await.success());
        assert_mentions(&member.process().stderr(), &[fault]);
    }
}
