//! What newer ZooKeeper clients and Solr expect, which a comparison with ZooKeeper 3.8.0 cannot test.

use quorate_state::proto::znode::step::Kind;
use quorate_state::proto::znode::{Create, SetAcl};
use quorate_state::zookeeper::acl::Acl;
use quorate_state::zookeeper::wire::{EventKind, MultiStep, Read, Reply, Request, flags, op};
use quorate_state::zookeeper::{Code, acl};

use crate::support::cluster::{Cluster, Member};
use crate::support::wait::eventually;
use crate::support::zookeeper::{create, create_as, set, word, znode};

/// Regression: `exists` returned the Stat and set a watch whose event was then withheld, so the client waited for ever.
#[tokio::test]
async fn exists_needs_the_right_to_read() {
    let cluster = Cluster::start_with_zookeeper(1, &[]).await;
    let (mut owner, mut stranger) = (cluster[0].session().await, cluster[0].session().await);
    owner.log_in("ann:secret").await;
    let acl = vec![Acl::new(acl::ALL, "auth", "")];
    owner.ok(create_as(Create { acl, ..znode("/secret", "", flags::PERSISTENT) })).await;
    owner.ok(Read::Exists("/secret".into(), false)).await;
    for watch in [false, true] {
        assert_eq!(stranger.ask(Read::Exists("/secret".into(), watch)).await, Err(Code::NO_AUTH));
    }
    assert_eq!(stranger.ask(Read::Exists("/secret/child".into(), true)).await, Err(Code::NO_NODE));

    let open = SetAcl { path: "/secret".to_owned(), acl: vec![Acl::for_anyone(acl::ALL)], version: -1 };
    for request in [Request::Step(Kind::SetAcl(open)), set("/secret", "new"), create("/secret/child", "")] {
        owner.ok(request).await;
    }
    stranger.ok(Read::Ping).await;
    let events: Vec<_> = stranger.events.drain(..).map(|event| (event.kind, event.path)).collect();
    assert_eq!(events, [(EventKind::Created, "/secret/child".to_owned())]);
}

/// Regression: a `create2` in a multi was answered as a plain create.
#[tokio::test]
async fn a_create_in_a_multi_gets_its_stat_if_it_asks() {
    let cluster = Cluster::start_with_zookeeper(1, &[]).await;
    let mut session = cluster[0].session().await;
    let step = |path, asks_for_stat| MultiStep { kind: Kind::Create(znode(path, "data", 0)), asks_for_stat };
    let reply = session.ok(Request::Multi(vec![step("/a", true), step("/b", false)])).await;
    let created = Reply::Created("/a".to_owned(), session.get("/a").await.unwrap().1);
    let expected = vec![Ok((op::CREATE_WITH_STAT, created)), Ok((op::CREATE, Reply::Path("/b".to_owned())))];
    assert_eq!(reply, Reply::Multi(expected));
}

async fn counts_followers(leader: &Member, count: usize) {
    let lines = ["followers", "synced_followers", "learners"].map(|key| format!("\nzk_{key}\t{count}\n"));
    eventually("the count of followers", async || {
        let measures = word(&leader.zookeeper_port, "mntr").await;
        lines.iter().all(|line| measures.contains(line)).then_some(())
    })
    .await;
}

/// Regression: Solr compares the leader's follower count with the followers that it finds. Without one it showed red.
#[tokio::test]
async fn a_leader_counts_its_followers() {
    let mut cluster = Cluster::start_with_zookeeper(3, &["--election-timeout=3000"]).await;
    let (leader, follower) = (cluster.leader().await, cluster.follower().await);
    counts_followers(&cluster[leader], 2).await;
    assert!(!word(&cluster[follower].zookeeper_port, "mntr").await.contains("followers"));
    cluster[follower].kill().await;
    counts_followers(&cluster[leader], 1).await;
}
