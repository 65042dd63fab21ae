//! kill -9 under concurrent writers.

use crate::support::cluster::{Cluster, Member};
use crate::support::writers::Writers;

/// Frequent snapshots, so that kills also land around them.
const FLAGS: &[&str] = &["--snapshot-count", "200"];

#[tokio::test]
async fn killing_the_leader_and_then_everyone_loses_nothing_and_repeats_nothing() {
    let mut cluster = Cluster::start(3, FLAGS).await;
    let writers = Writers::start(cluster.iter());
    for _ in 0..2 {
        writers.await_more(300).await;
        let leader = cluster.leader().await;
        cluster[leader].kill().await;
        writers.await_more(300).await;
        cluster.start_all().await;
        writers.await_more(300).await;
        cluster.kill_all().await;
        cluster.start_all().await;
    }
    writers.await_more(300).await;

    let ledger = writers.finish().await;
    assert!(!ledger.errors.is_empty(), "no kill met a write");
    for member in cluster.iter() {
        ledger.assert_kept_by(member).await;
    }
    cluster.assert_members_agree().await;
}

#[tokio::test]
async fn a_sole_member_killed_again_and_again_keeps_what_it_acknowledged() {
    let mut member = Member::start_sole(FLAGS).await;
    let writers = Writers::start([&member]);
    for _ in 0..5 {
        writers.await_more(200).await;
        member.kill().await;
        member.start();
    }
    writers.finish().await.assert_kept_by(&member).await;
}
