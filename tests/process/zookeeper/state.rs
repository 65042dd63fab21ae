//! Znodes in backups and under the quota, and apart from the keys.

use quorate_state::methods::{LIST_ZNODES, RANGE};
use quorate_state::proto::own::ListZnodesRequest;
use quorate_state::proto::znode::Create;
use quorate_state::zookeeper::Code;
use quorate_state::zookeeper::wire::{Hello, Read, Reply, flags};

use crate::support::cluster::Cluster;
use crate::support::process::{output_of, quorate};
use crate::support::requests::prefix;
use crate::support::wait::eventually;
use crate::support::zookeeper::{Session, create, create_as, delete, set, znode};

#[tokio::test]
async fn a_backup_holds_znodes_and_sessions_and_a_bump_raises_the_zxid() {
    let old = Cluster::start_with_zookeeper(1, &[]).await;
    let mut session = old[0].session().await;
    session.ok(create("/app", "kept")).await;
    session.ok(create_as(znode("/app/lock-", "", flags::EPHEMERAL_SEQUENTIAL))).await;
    let (file, before) = (old[0].save(&[]).await, session.get("/app").await);
    let last_zxid_seen = session.call(&set("/app", "lost")).await.unwrap().zxid;
    let resume_request = Hello { last_zxid_seen, ..session.resume_request() };

    let mut plain = Cluster::with_zookeeper(1, &[]);
    plain[0].restore(&file, &["--bump-revision=0"]).await;
    plain.start_all().await;
    assert!(Session::try_open(&plain[0].zookeeper_port, &resume_request).await.is_err());
    plain[0].process().await_log("it has seen zxid 0x4, and this cluster is at 0x3").await;

    let mut bumped = Cluster::with_zookeeper(1, &[]);
    bumped[0].restore(&file, &["--bump-revision=1000", "--mark-compacted"]).await;
    bumped.start_all().await;
    let mut session = Session::open_with(&bumped[0].zookeeper_port, &resume_request).await;
    assert_eq!(session.get("/app").await, before);
    assert_eq!(session.ok(Read::Ephemerals("/".into())).await, Reply::Names(vec!["/app/lock-0000000000".into()]));
    assert!(session.call(&set("/app", "")).await.unwrap().zxid >= 1004);
}

#[tokio::test]
async fn a_full_cluster_takes_new_sessions_and_deletes_and_then_has_room_again() {
    let cluster = Cluster::start_with_zookeeper(1, &["--quota-backend-bytes=100000"]).await;
    let mut session = cluster[0].session().await;
    session.ok(create("/big", vec![0; 90_000])).await;
    assert_eq!(session.ask(create("/more", vec![0; 20_000])).await, Err(Code::QUOTA_EXCEEDED));
    assert_eq!(session.ask(create("/small", "")).await, Err(Code::QUOTA_EXCEEDED));
    assert!(cluster[0].status().await.errors[0].contains("NOSPACE") && cluster[0].status().await.db_size > 90_000);
    cluster[0].session().await.ok(delete("/big")).await;
    session.ok(create("/more", vec![0; 20_000])).await;
}

#[tokio::test]
async fn znodes_are_no_keys_and_are_listed_in_pages_until_their_time_is_up() {
    let cluster = Cluster::start_with_zookeeper(1, &[]).await;
    let (mut session, client) = (cluster[0].session().await, cluster[0].client().await);
    for path in ["/a", "/a/x", "/a/x/deep", "/a/y", "/a-b", "/a-b/z"] {
        session.ok(create(path, "")).await;
    }
    assert_eq!(client.call(RANGE, prefix("/")).await.unwrap().count, 0);
    for (recursive, expected) in [(false, &["/a/x", "/a/y"][..]), (true, &["/a/x", "/a/y", "/a/x/deep"])] {
        let mut request = ListZnodesRequest { path: "/a".into(), recursive, limit: 1, ..Default::default() };
        for path in expected {
            let page = client.call(LIST_ZNODES, request.clone()).await.unwrap();
            assert_eq!((page.below[0].path.as_str(), page.more), (*path, Some(path) != expected.last()));
            request.after = (*path).to_owned();
        }
    }
    session.ok(create_as(Create { ttl_ms: Some(100), ..znode("/brief", "", flags::TTL) })).await;
    eventually("the znode to go", async || session.get("/brief").await.err()).await;
}

#[tokio::test]
async fn the_load_generator_leaves_nothing_behind() {
    let cluster = Cluster::start_with_zookeeper(1, &[]).await;
    let url = format!("zk://{}", cluster[0].zookeeper_port.address());
    let flags = ["--writes=50", "--znodes=20", "--connections=2", "--warm-up=0s", "--duration=200ms"];
    assert!(output_of(quorate().args(["zk", "bench", &url]).args(flags)).await.ends_with(" requests a second\n"));
    let root = cluster[0].session().await.get("/").await.unwrap().1;
    assert_eq!((root.children, root.child_version), (1, 1));
}
