//! Sessions outlive members, and end when they should.

use quorate_remote::zookeeper::{ConnectionError, Incoming};
use quorate_state::zookeeper::Code;
use quorate_state::zookeeper::wire::{Event, EventKind, Read, Reply, SetWatches, flags};

use crate::assert_mentions;
use crate::support::cluster::Cluster;
use crate::support::wait::{eventually, in_time};
use crate::support::zookeeper::{NOT_SERVING, Session, create, create_as, hello, set, word, znode};

#[tokio::test]
async fn a_session_outlives_its_member_and_then_the_whole_cluster() {
    let mut cluster = Cluster::start_with_zookeeper(3, &["--snapshot-count=1"]).await;
    let leader = cluster.leader().await;
    let (mut session, other) = (cluster[leader].session().await, (leader + 1) % 3);
    session.ok(create_as(znode("/lock", "mine", flags::EPHEMERAL))).await;
    session.ok(create("/config", "old")).await;
    let (seen, resume_request) = (session.get("/config").await.unwrap().1.mzxid, session.resume_request());

    cluster[leader].kill().await;
    cluster[other].session().await.ok(set("/config", "new")).await;
    session = Session::open_with(&cluster[other].zookeeper_port, &resume_request).await;
    session
        .ok(Read::SetWatches(Box::new(SetWatches { seen, data: vec!["/config".into()], ..Default::default() })))
        .await;
    assert_eq!(session.events, [Event { kind: EventKind::DataChanged, path: "/config".into() }]);

    cluster.start_all().await;
    cluster.kill_all().await;
    cluster.start_all().await;
    session = Session::open_with(&cluster[leader].zookeeper_port, &resume_request).await;
    assert_eq!(session.ok(Read::Ephemerals(String::new())).await, Reply::Names(vec!["/lock".into()]));
    assert_eq!(session.get("/lock").await.unwrap().1.owner, resume_request.session);
}

#[tokio::test]
async fn a_silent_session_ends_and_takes_its_ephemerals() {
    let cluster = Cluster::start_with_zookeeper(3, &["--zk-min-session-timeout=500ms"]).await;
    let (mut holder, mut watcher) = (cluster[0].session().await, cluster[1].session().await);
    holder.ok(create_as(znode("/lock", "", flags::EPHEMERAL))).await;
    watcher.get("/lock").await.unwrap();
    watcher.ok(Read::Exists("/lock".into(), true)).await;

    let resume_request = quorate_state::zookeeper::wire::Hello { timeout_ms: 1, ..holder.resume_request() };
    Session::try_open(&cluster[2].zookeeper_port, &resume_request).await.ok();
    holder.await_close().await;
    let gone = Incoming::Event(Event { kind: EventKind::Deleted, path: "/lock".into() });
    assert_eq!(in_time("the lock to go", watcher.next()).await.unwrap(), gone);
    let refusal = Session::try_open(&cluster[2].zookeeper_port, &resume_request).await.err();
    assert!(matches!(refusal, Some(ConnectionError::Refused(Code::SESSION_EXPIRED))));
}

#[tokio::test]
async fn a_member_without_a_quorum_drops_its_clients_and_says_so() {
    let mut cluster = Cluster::start_with_zookeeper(3, &[]).await;
    let (mut session, leader) = (cluster[0].session().await, cluster.leader().await);
    session.ok(create("/a", "")).await;
    session.ok(Read::Data("/a".into(), true)).await;
    let ask = async |member: usize, text| word(&cluster[member].zookeeper_port, text).await;
    assert_mentions(&ask(leader, "srvr").await, &["Zookeeper version: 3.8.", "\nMode: leader\n"]);
    assert_mentions(&ask((leader + 1) % 3, "mntr").await, &["zk_server_state\tfollower\n"]);
    assert_mentions(&ask(0, "mntr").await, &["zk_znode_count\t6\n", "zk_watch_count\t1\n", "zk_packets_received\t2\n"]);
    assert_mentions(
        &ask(0, "stat").await,
        &["Clients:\n /127.0.0.1:", "(queued=0,recved=2,sent=2)\n\n", "Zxid: 0x2\n"],
    );
    assert_mentions(
        &ask(0, "conf").await,
        &[&format!("clientPort={}\n", cluster[0].zookeeper_port.number), "minSessionTimeout=4000\n"],
    );
    assert_mentions(&ask(0, "envi").await, &["Environment:\nzookeeper.version=3.8."]);

    cluster[1].kill().await;
    cluster[2].kill().await;
    session.await_close().await;
    let port = &cluster[0].zookeeper_port;
    eventually("the member to own up", async || (word(port, "srvr").await == NOT_SERVING).then_some(())).await;
    assert_eq!([word(port, "ruok").await, word(port, "isro").await], ["imok", "null"]);
    assert!(matches!(Session::try_open(port, &hello(4000)).await, Err(ConnectionError::Closed)));
}

#[tokio::test]
async fn each_pipelined_read_sees_exactly_the_writes_before_it() {
    let mut cluster = Cluster::start_with_zookeeper(3, &[]).await;
    let follower = cluster.follower().await;
    let mut session = cluster[follower].session().await;
    session.ok(create("/n", "")).await;
    // Some runs of reads exceed the number that may wait between two writes in flight.
    let reads_after = |version: i32| if version % 100 == 0 { 200 } else { version % 3 };
    for version in 1..=2000 {
        session.send(&set("/n", ""));
        (0..reads_after(version)).for_each(|_| session.send(&Read::Exists("/n".into(), false).into()));
    }
    for version in (1..=2000).flat_map(|version| vec![version; 1 + reads_after(version) as usize]) {
        let outcome = in_time("an answer", session.next_answer()).await.unwrap().outcome;
        assert!(matches!(outcome, Ok(Reply::Stat(stat)) if stat.version == version), "{outcome:?} at {version}");
    }
}
