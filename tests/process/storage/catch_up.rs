//! A member that lags behind the start of the leader's log catches up by snapshot.

use futures_util::{StreamExt, stream};

use crate::support::cluster::Cluster;
use crate::support::requests::{get, put};
use crate::support::wait::eventually;

/// How much the lagging member misses: more than the 32 MiB of log that are kept behind a snapshot.
const MEGABYTES_MISSED: u8 = 40;

#[tokio::test]
async fn a_lagging_member_catches_up_by_snapshot() {
    let mut cluster = Cluster::start(3, &["--snapshot-count", "10"]).await;
    let value = |number: u8| vec![number; 1 << 20];
    let lagging = cluster.follower().await;

    // A purge of the log cannot be seen from outside, so the outage is repeated until it was long enough.
    eventually("a snapshot to be installed", async || {
        cluster[lagging].kill().await;
        let leader = cluster.leader().await;
        let client = &cluster[leader].client().await;
        let write = async |number| _ = put(client, &format!("missed/{number}"), value(number)).await;
        stream::iter(0..MEGABYTES_MISSED).for_each_concurrent(2, write).await;
        // A snapshot waits for the log to grow by half of the last one, and a purge for the snapshot.
        let snapshots = |log: String| log.matches("wrote a snapshot").count();
        let before = snapshots(cluster[leader].process().stderr());
        while snapshots(cluster[leader].process().stderr()) == before {
            write(0).await;
        }
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        cluster.start_all().await;
        cluster[lagging].process().stderr().contains("installed the leader's snapshot").then_some(())
    })
    .await;
    cluster.assert_members_agree().await;

    // The snapshot that the member received is on its disk, and its log continues from there.
    put(&cluster[lagging].client().await, "after", "the snapshot").await;
    cluster[lagging].kill().await;
    cluster.start_all().await;
    assert!(get(&cluster[lagging].client().await, "missed/7").await.unwrap() == value(7));
    cluster.assert_members_agree().await;
}
