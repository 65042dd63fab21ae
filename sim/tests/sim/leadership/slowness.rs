//! Scenarios with disks and links that stay slow. Too short a timeout would keep the cluster retrying for ever.

use std::time::Duration;

use quorate_sim::cluster;
use quorate_sim::faults::kinds::{CrashKind, Kind};
use quorate_sim::journal::{Path, reached};
use quorate_sim::run::plan::Setup;

use crate::support::{TestCluster, inject, run_scenario, until, wait};

/// Regression: a vote had a third of the election timeout for three syncs, so 110 ms syncs never elected a leader.
#[test]
fn leaders_are_elected_on_disks_that_take_a_fifth_of_a_second_to_sync() {
    run_scenario(Setup { sync_latencies: vec![Duration::from_millis(200); 3], ..Setup::plain(3) }, async |sim| {
        inject(&[sim.leader], Kind::crash(CrashKind::PowerCut)).await;
        until("another leads", || cluster::leader().is_some()).await;
        sim.put(sim.followers[0], "key", "written").await.unwrap();
    });
}

/// Makes a follower catch up over a slow link. Regression: each 1 MB message timed out before it had arrived, and its
/// retry queued behind it.
async fn catch_up_over_a_slow_link(sim: TestCluster) {
    let lagging = sim.followers[0];
    inject(&[lagging], Kind::crash(CrashKind::Killed)).await;
    for (number, key) in ["a", "b", "c"].into_iter().enumerate() {
        sim.put(sim.leader, key, vec![number as u8; 1 << 20]).await.unwrap();
    }
    wait(2000).await;
    cluster::with(|cluster| cluster.network.bytes_per_second = 200 << 10);
    cluster::heal(lagging);
    until("it has caught up", || cluster::node(lagging).is_some_and(|node| node.engine().status().get().ready)).await;
}

#[test]
fn the_log_crosses_a_slow_link() {
    run_scenario(Setup::plain(3), async |sim| {
        catch_up_over_a_slow_link(sim).await;
        assert_eq!(reached(Path::SnapshotInstall), 0);
    });
}

#[test]
fn a_snapshot_crosses_a_slow_link() {
    let mut setup = Setup::plain(3);
    (setup.limits.snapshot_log_bytes, setup.limits.catch_up_entries) = (3 << 20, 0);
    run_scenario(setup, async |sim| {
        catch_up_over_a_slow_link(sim).await;
        assert_eq!(reached(Path::SnapshotInstall), 1);
    });
}
