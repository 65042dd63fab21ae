//! Scenarios with disks of limited capacity, and with history that is compacted to stay under the quota.

use std::time::Duration;

use quorate_engine::config::Limits;
use quorate_rt::Disk;
use quorate_sim::faults::kinds::{CrashKind, Kind};
use quorate_sim::journal::{Path, reached};
use quorate_sim::run::plan::Setup;
use quorate_sim::run::recovery::every_member_serves;
use quorate_sim::run::scenario;
use quorate_sim::workload::{Call, Failure};
use quorate_sim::{Plan, cluster, simulate};
use quorate_state::proto::etcd::{CompactionRequest, DeleteRangeRequest};

use crate::support::{TestCluster, inject, is_timeout, run_scenario, until, wait};

const VALUE_BYTES: usize = 6000;

fn setup(reserve_bytes: u64) -> Setup {
    let plain = Setup::plain(3);
    Setup { limits: Limits { reserve_bytes, snapshot_piece_bytes: 16 << 10, ..plain.limits }, ..plain }
}

fn value(round: usize, number: usize) -> String {
    format!("{:VALUE_BYTES$}", format!("{round} {number}"))
}

/// Puts values until NOSPACE refuses one. Returns how many were accepted.
async fn put_until_refused(sim: &TestCluster, round: usize) -> usize {
    for number in 0..1000 {
        match sim.put(sim.leader, "key", value(round, number)).await {
            Err(Failure::Refused(reason)) if reason.ends_with("space exceeded") => return number,
            outcome => drop(outcome.unwrap()),
        }
    }
    panic!("no put is refused");
}

async fn delete_and_compact(sim: &TestCluster) {
    let delete = Call::Delete(DeleteRangeRequest { key: "key".into(), prev_kv: true, ..DeleteRangeRequest::default() });
    let revision = sim.call(sim.leader, delete).await.unwrap().header().revision;
    sim.call(sim.leader, Call::Compact(CompactionRequest { revision, physical: false })).await.unwrap();
    wait(3000).await;
}

/// Regression: a member wrote until its disk was full, which the simulator reports as a stop without cause.
#[test]
fn the_smallest_disk_sets_the_quota_again_and_again() {
    run_scenario(setup(512 << 10), async |sim| {
        cluster::disk(sim.followers[0]).condition(|condition| condition.capacity = Some(3 << 20));
        wait(1000).await;
        for round in 0..2 {
            let taken = put_until_refused(&sim, round).await * VALUE_BYTES;
            assert!((1 << 20..3 << 19).contains(&taken), "{taken} bytes were taken");
            delete_and_compact(&sim).await;
        }
    });
}

/// Regression: a measurement of the disk in the middle of a snapshot's adoption lowered the quota, and raised NOSPACE.
#[test]
fn the_quota_does_not_dip_while_a_snapshot_is_adopted() {
    const CAPACITY: u64 = 2200 << 10;
    let setup = Setup { sync_latencies: [300, 2, 2].map(Duration::from_millis).into(), ..setup(256 << 10) };
    run_scenario(setup, async |sim| {
        cluster::disk(0).condition(|condition| condition.capacity = Some(CAPACITY));
        for number in 0..245 {
            // So slow a disk can take longer to free space than a request may wait.
            let written = sim.put(0, "key", value(0, number)).await;
            assert!(written.is_ok() || is_timeout(&written), "{written:?}");
            assert!(cluster::node(0).unwrap().engine().snapshot_bytes_max().get() > CAPACITY / 3);
            if number == 120 {
                delete_and_compact(&sim).await;
            }
        }
    });
}

#[test]
fn members_whose_disks_are_filled_by_others_start_and_make_room() {
    run_scenario(setup(256 << 10), async |sim| {
        for number in 0..100 {
            sim.put(sim.leader, "key", value(0, number)).await.unwrap();
        }
        wait(1000).await;
        let all = Vec::from_iter(cluster::hosts());
        inject(&all, Kind::DiskFilledByOthers).await;
        all.iter().for_each(|&host| cluster::kill(host, CrashKind::PowerCut, Duration::ZERO));
        while sim.read(sim.leader, "key", false).await.is_err() {
            wait(100).await;
        }
        put_until_refused(&sim, 1).await;
        delete_and_compact(&sim).await;
        assert!(put_until_refused(&sim, 2).await > 50);
        assert_eq!(reached(Path::DiskFailureStop), 0);
    });
}

#[test]
fn seeds_with_a_crowded_disk_are_clean() {
    let is_filled_by_others = |plan: &Plan| plan.faults.iter().any(|(_, fault)| fault.kind == Kind::DiskFilledByOthers);
    for plan in (250..).map(Plan::from_seed).filter(is_filled_by_others).take(8) {
        scenario::run(plan).assert_clean();
    }
}

/// Regression: the first host to register cut all history to an hour, however much of the quota was free.
#[test]
fn hosts_cost_history_only_near_the_quota() {
    let (mut setup, kept) = (Setup::plain(1), Duration::from_secs(2));
    (setup.node.retention_with_hosts, setup.node.quota_bytes) = (Some(kept), 100_000);
    let outcome = simulate(Plan::bare(0, setup), async |_, workload| {
        every_member_serves(&workload).await;
        let sim = TestCluster { workload, leader: 0, followers: Vec::new() };
        let size = async || cluster::node(0).unwrap().meters.stats().await.unwrap().size_bytes;
        for number in 0..14 {
            sim.put(0, "/quorate/hosts/one", value(0, number)).await.unwrap();
            if number == 7 {
                wait(10_000).await;
                assert!(size().await > 8 * VALUE_BYTES as u64);
            }
        }
        wait(10_000).await;
        assert!(size().await < 8 * VALUE_BYTES as u64);
    });
    outcome.assert_clean();
}

/// Regression: a member's own snapshot and the leader's each found room for their next piece, and both were written.
#[test]
fn two_snapshots_do_not_count_on_the_same_free_space() {
    let mut setup = setup(256 << 10);
    (setup.limits.snapshot_piece_bytes, setup.limits.catch_up_entries) = (256 << 10, 0);
    setup.sync_latencies[0] = Duration::from_millis(60);
    run_scenario(setup, async |sim| {
        cluster::disk(0).condition(|condition| condition.capacity = Some(3 << 20));
        wait(1000).await;
        put_until_refused(&sim, 0).await;
        inject(&[0], Kind::crash(CrashKind::Killed)).await;
        wait(8000).await;
        for number in 0..400 {
            sim.put(1, "key", value(1, number)).await.unwrap();
        }
        [1, 2].into_iter().for_each(|host| cluster::node(host).unwrap().engine().request_snapshot());
        wait(1000).await;
        cluster::heal(0);
        for _ in 0..200 {
            cluster::node(0).inspect(|node| node.engine().request_snapshot());
            wait(100).await;
        }
        assert_eq!(reached(Path::SnapshotInstall), 0);
    });
}

/// Regression: each measurement handed out the space again that entries on their way to the disk were about to take.
#[test]
fn a_follower_that_is_sent_more_log_than_its_disk_holds_does_not_stop() {
    let mut setup = setup(256 << 10);
    (setup.limits.append_bytes, setup.sync_latencies[0]) = (256 << 10, Duration::from_millis(150));
    run_scenario(setup, async |sim| {
        inject(&[0], Kind::crash(CrashKind::Killed)).await;
        wait(8000).await;
        for number in 0..400 {
            sim.put(1, "key", value(0, number)).await.unwrap();
        }
        cluster::disk(0).condition(|condition| condition.capacity = Some(1 << 20));
        cluster::heal(0);
        wait(20_000).await;
        assert!(cluster::node(0).is_some());
    });
}

/// Regression: the leader kept sending the log that it held for lagging followers, though its snapshot was tiny.
#[test]
fn a_follower_with_no_space_for_the_log_that_it_missed_gets_a_snapshot() {
    run_scenario(setup(256 << 10), async |sim| {
        let host = sim.followers[0];
        inject(&[host], Kind::crash(CrashKind::Killed)).await;
        for number in 0..400 {
            sim.put(sim.leader, "key", value(0, number)).await.unwrap();
        }
        cluster::disk(host).condition(|condition| condition.capacity = Some(2 << 20));
        cluster::heal(host);
        wait(5000).await;
        delete_and_compact(&sim).await;
        sim.heal().await;
        assert!(reached(Path::SnapshotInstall) > 0);
    });
}

/// Regression: segments whose deletion a crash had interrupted stayed until the next purge, which a full disk prevented.
#[test]
fn purged_segments_that_a_crash_has_left_are_deleted_at_the_next_start() {
    let mut setup = setup(256 << 10);
    (setup.limits.catch_up_entries, setup.sync_latencies[0]) = (0, Duration::from_millis(30));
    run_scenario(setup, async |sim| {
        for number in 0..150 {
            sim.put(0, "key", value(0, number)).await.unwrap();
        }
        cluster::node(0).unwrap().engine().request_snapshot();
        until("the first segment is deleted", || reached(Path::SegmentDeleted) > 0).await;
        cluster::kill(0, CrashKind::Killed, Duration::ZERO);
        wait(3000).await;
        let files = cluster::disk(0).list("wal").await.unwrap();
        assert!(files.iter().filter(|name| name.ends_with(".wal")).count() <= 3, "{files:?}");
    });
}
