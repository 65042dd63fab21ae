//! Scenarios with disks of limited capacity, and with history that is compacted to stay under the quota.

use std::time::Duration;

use futures_util::future::try_join_all;
use quorate_engine::config::Limits;
use quorate_rt::{Disk, Volume};
use quorate_sim::env::Host;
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

fn bytes_in_files(host: Host, ending: &str) -> u64 {
    cluster::disk(host).lengths().iter().filter(|(path, _)| path.ends_with(ending)).map(|(_, bytes)| bytes).sum()
}

fn unfinished_snapshot_bytes(host: Host) -> Option<u64> {
    cluster::disk(host).lengths().get("snap/own.tmp").copied()
}

async fn put_at_once(sim: &TestCluster, round: usize, count: usize) {
    try_join_all((0..count).map(|number| sim.put(1, "key", value(round, number)))).await.unwrap();
}

/// Has host 0 begin a snapshot, which its slow disk takes several seconds to finish.
async fn begin_slow_snapshot() {
    wait(3000).await;
    cluster::node(0).unwrap().engine().request_snapshot();
    until("the snapshot has begun", || unfinished_snapshot_bytes(0) > Some(0)).await;
}

fn slow_disk_setup() -> Setup {
    Setup { sync_latencies: [200, 2, 2].map(Duration::from_millis).into(), ..setup(256 << 10) }
}

/// Shrinks host 0's disk until a snapshot of that size just fills it.
fn leave_space_for(snapshot_bytes: u64) {
    let disk = cluster::disk(0);
    let files: u64 = disk.lengths().values().sum();
    let capacity = files - unfinished_snapshot_bytes(0).unwrap() + snapshot_bytes;
    disk.resize_reserve(Volume::Data, 0).unwrap();
    disk.condition(|condition| condition.capacity = Some(capacity));
}

/// Regression: a snapshot of under 1 MiB outlived its data, and on a tiny disk left no space for the next one.
#[test]
fn a_small_snapshot_is_replaced_once_its_data_is_compacted() {
    run_scenario(setup(256 << 10), async |sim| {
        put_at_once(&sim, 0, 120).await;
        cluster::node(0).unwrap().engine().request_snapshot();
        until("the snapshot holds the data", || bytes_in_files(0, ".snap") > 100 * VALUE_BYTES as u64).await;
        delete_and_compact(&sim).await;
        assert!(bytes_in_files(0, ".snap") < VALUE_BYTES as u64);
    });
}

/// Regression: the state grew during a snapshot that was about to free the log, and the quota fell to half the state.
#[test]
fn the_quota_holds_while_a_snapshot_frees_the_disk() {
    run_scenario(slow_disk_setup(), async |sim| {
        put_at_once(&sim, 0, 100).await;
        // These take log, and add nothing to the state.
        let delete = |number| Call::Delete(DeleteRangeRequest { key: value(1, number).into(), ..Default::default() });
        try_join_all((0..250).map(|number| sim.call(1, delete(number)))).await.unwrap();
        begin_slow_snapshot().await;
        put_at_once(&sim, 2, 80).await;
        until("the log is written", || bytes_in_files(0, ".wal") > 430 * VALUE_BYTES as u64).await;
        wait(500).await;
        leave_space_for(170 * VALUE_BYTES as u64);
        while unfinished_snapshot_bytes(0).is_some() {
            let limit = cluster::node(0).unwrap().engine().snapshot_bytes_max().get();
            assert!(limit > 180 * VALUE_BYTES as u64, "the limit is {limit}, below the state's size");
            wait(20).await;
        }
        assert!(bytes_in_files(0, ".snap") > 100 * VALUE_BYTES as u64);
    });
}

/// Regression: a member gave up a snapshot of data that had been deleted meanwhile, and kept its whole log for a minute.
#[test]
fn an_abandoned_snapshot_is_tried_again_at_once_if_the_state_has_shrunk() {
    run_scenario(slow_disk_setup(), async |sim| {
        put_at_once(&sim, 0, 250).await;
        begin_slow_snapshot().await;
        delete_and_compact(&sim).await;
        leave_space_for(130 * VALUE_BYTES as u64);
        until("a later snapshot is written", || bytes_in_files(0, ".snap") > 0).await;
        assert!(bytes_in_files(0, ".snap") < VALUE_BYTES as u64);
    });
}
