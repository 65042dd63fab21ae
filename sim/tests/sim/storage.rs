//! Snapshots that meet a log which does not simply end before them, or which has filled the disk.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::try_join_all;
use prost::Message;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Append, Frame, Request, SnapshotChunk, SnapshotInstall, request};
use quorate_log::proto::raft::{Entry, LogId, SnapshotMeta, Vote};
use quorate_log::storage::snapshot::{Frozen, SnapshotWriter};
use quorate_log::versions::PROTOCOL;
use quorate_node::Caller;
use quorate_rt::Volume;
use quorate_sim::cluster;
use quorate_sim::env::disk::FileKind;
use quorate_sim::env::runtime::on_host;
use quorate_sim::env::warnings;
use quorate_sim::faults::kinds::{CrashKind, Kind};
use quorate_sim::journal::{self, Path, reached};
use quorate_sim::run::plan::Setup;
use quorate_sim::workload::{Answer, Call};
use quorate_state::Store;
use quorate_state::error::StoreError;
use quorate_state::proto::etcd::{CompactionRequest, PutRequest, RangeRequest};

use crate::support::{TestCluster, inject, run_scenario, until, wait};

fn applied(test: &TestCluster) -> SnapshotMeta {
    cluster::node(test.followers[0]).unwrap().engine().applied()
}

/// Stops all but the first follower. Returns the leader's vote, and the last entry.
async fn leave_one_follower(test: &TestCluster) -> (Vote, LogId) {
    wait(500).await;
    inject(&[test.leader, test.followers[1]], Kind::crash(CrashKind::PowerCut)).await;
    (cluster::disk(test.leader).stored_record().unwrap().vote.unwrap(), applied(test).last.unwrap())
}

async fn send_as_leader(test: &TestCluster, kind: request::Kind) {
    let (follower, leader) = (test.followers[0], cluster::disk(test.leader).stored_record().unwrap());
    let frame = Frame {
        protocol: PROTOCOL,
        cluster_id: leader.cluster_id,
        from: leader.member_id,
        to: cluster::machine(follower, |machine| machine.member_id).0,
        folder_id: leader.folder_id,
        call: 1,
        body: Some(Body::Request(Request { kind: Some(kind) })),
        ..Frame::default()
    };
    let mut encoded = frame.encode_to_vec();
    let [own, peer] = [test.leader, follower].map(|host| cluster::disk(host).stored_key().unwrap());
    own.pair_with(peer.public()).unwrap().append_proof(&mut encoded);
    cluster::spawn_on(follower, |node| async move { node.engine().receive(encoded.into()).await.unwrap() });
    wait(200).await;
}

/// Sends two entries of the vote's term.
async fn send_entries(test: &TestCluster, vote: Vote, previous: LogId) {
    let entries = [1, 2].map(|step| Entry { term: vote.term, index: previous.index + step, payload: None }).into();
    let append = Append { vote: Some(vote), previous: Some(previous), entries, ..Append::default() };
    send_as_leader(test, request::Kind::Append(append)).await;
}

async fn send_empty_snapshot(test: &TestCluster, vote: Vote, last: LogId) {
    let (mut frozen, mut writer) = (Store::default().freeze(), SnapshotWriter::default());
    while frozen.write_more(&mut writer).unwrap() {}
    writer.finish(SnapshotMeta { last: Some(last), ..applied(test) });
    let (data, vote) = (writer.take(), Some(vote));
    let length = data.len() as u64;
    send_as_leader(test, request::Kind::SnapshotChunk(SnapshotChunk { transfer: 1, offset: 0, data, vote })).await;
    send_as_leader(test, request::Kind::SnapshotInstall(SnapshotInstall { transfer: 1, length, vote })).await;
}

/// Regression: a follower's log reached beyond a snapshot, but its commit index did not. It installed the snapshot and
/// tripped an assertion in Raft.
#[test]
fn a_snapshot_that_the_log_already_covers_only_commits() {
    run_scenario(Setup::plain(3), async |test| {
        let (vote, previous) = leave_one_follower(&test).await;
        let last = LogId { index: previous.index + 1, ..previous };
        send_entries(&test, vote, previous).await;
        send_empty_snapshot(&test, vote, last).await;
        assert_eq!((applied(&test).last, reached(Path::SnapshotInstall)), (Some(last), 0));
    });
}

/// Regression: a follower held uncommitted entries of a later term than a snapshot that reached beyond them. That
/// tripped another assertion in Raft.
#[test]
fn a_snapshot_replaces_entries_of_a_later_term() {
    run_scenario(Setup::plain(3), async |test| {
        let (vote, previous) = leave_one_follower(&test).await;
        // The snapshot is made up, so no log gives its state.
        journal::with(|journal| journal.consensus.altered = Some(test.followers[0]));
        let last = LogId { index: previous.index + 9, ..previous };
        send_entries(&test, Vote { term: vote.term + 1, ..vote }, previous).await;
        send_empty_snapshot(&test, Vote { term: vote.term + 2, ..vote }, last).await;
        assert_eq!((applied(&test).last, reached(Path::SnapshotInstall)), (Some(last), 1));
    });
}

/// Regression: a follower filled its disk with the log that it had missed, and had no room left for any snapshot.
#[test]
fn a_backlog_that_is_larger_than_the_disk_leaves_room_for_a_snapshot() {
    const RESERVE_BYTES: u64 = 256 << 10;
    const CAPACITY: u64 = 900 << 10;
    let mut setup = Setup::plain(3);
    (setup.limits.reserve_bytes, setup.limits.append_bytes) = (RESERVE_BYTES, 32 << 10);
    // On a slow disk, several appends are admitted before the first is written.
    (setup.sync_latencies, setup.largest_item_bytes) = (vec![Duration::from_millis(25); 3], 16 << 10);
    run_scenario(setup, async |test| {
        let (disk, least_available) = (cluster::disk(test.followers[0]), Cell::new(u64::MAX));
        inject(&[test.followers[0]], Kind::crash(CrashKind::Killed)).await;
        disk.condition(|condition| condition.capacity = Some(CAPACITY));
        let mut revision = Default::default();
        for number in 0..CAPACITY * 5 / 4 / 12_000 {
            revision = test.put(test.leader, "key", format!("{number:12000}")).await.unwrap().header().revision;
        }
        test.call(test.leader, Call::Compact(CompactionRequest { revision, physical: false })).await.unwrap();
        cluster::heal(test.followers[0]);
        let has_installed = || {
            let space = disk.space_on(Volume::Data);
            if !disk.lengths().keys().any(|path| path.starts_with("snap/") && path.ends_with(".tmp")) {
                least_available.set(least_available.get().min(space.free_bytes + space.reserved_bytes));
            }
            reached(Path::SnapshotInstall) == 1
        };
        until("it has installed the leader's snapshot", has_installed).await;
        // Half the margin is kept, less a segment that is prepared. Without the limit, about 40 KiB would be left.
        assert!((RESERVE_BYTES * 3 / 8..RESERVE_BYTES).contains(&least_available.get()), "{least_available:?}");
    });
}

/// Regression: responses held views of the mapped log, and showed damage that struck after their checksums were verified.
#[test]
fn damage_does_not_change_a_response_that_is_on_its_way() {
    run_scenario(Setup::plain(3), async |test| {
        let host = test.followers[0];
        test.put(test.leader, "key", "first value").await.unwrap();
        wait(2000).await;
        // A replay makes sure that the values are views of the log.
        cluster::kill(host, CrashKind::Killed, Duration::ZERO);
        test.heal().await;
        let (node, caller) = (cluster::node(host).unwrap(), Caller::default());
        let read = RangeRequest { key: "key".into(), ..RangeRequest::default() };
        let put = PutRequest { key: "key".into(), value: "second".into(), prev_kv: true, ..PutRequest::default() };
        let (read, put) = on_host(Some(host), async {
            (node.kv.range(&caller, read).await.unwrap(), node.kv.put(&caller, put).await.unwrap())
        })
        .await;
        cluster::disk(host).corrupt_at(FileKind::Wal, b"first value", None).unwrap();
        assert_eq!([&read.kvs[0].value, &put.prev_kv.unwrap().value], ["first value"; 2]);
    });
}

/// Under load a follower applies entries before its disk has them. Their values must not stay in memory.
#[test]
fn values_that_were_applied_before_they_were_written_are_then_read_from_the_wal() {
    let setup = Setup { sync_latencies: [300, 2, 2].map(Duration::from_millis).into(), ..Setup::plain(3) };
    run_scenario(setup, async |test| {
        test.put(0, "key", "applied early").await.unwrap();
        wait(3000).await;
        let (node, read) = (cluster::node(0).unwrap(), RangeRequest { key: "key".into(), ..RangeRequest::default() });
        let look_up = async || node.engine().read(|state| state.store().view().range(&read)).await.unwrap();
        assert_eq!(look_up().await.unwrap().kvs[0].value, "applied early");
        cluster::disk(0).corrupt_at(FileKind::Wal, b"applied early", None).unwrap();
        let found = look_up().await;
        assert!(matches!(found, Err(StoreError::Damaged(_))), "{found:?}");
    });
}

#[test]
fn spilled_history_serves_reads_and_takes_disk_space_only_until_the_next_snapshot() {
    let mut setup = Setup::plain(1);
    setup.limits.snapshot_piece_bytes = 2000;
    run_scenario(setup, async |test| {
        let (disk, capacity) = (cluster::disk(0), 100 << 20);
        disk.condition(|condition| condition.capacity = Some(capacity));
        let nameless_bytes = || {
            let space = disk.space_on(Volume::Data);
            capacity - space.free_bytes - space.reserved_bytes - disk.lengths().values().sum::<u64>()
        };
        let first = test.put(0, "key", "first").await.unwrap().header().revision;
        let limit = || cluster::node(0).unwrap().engine().snapshot_bytes_max().get();
        try_join_all((0..1000).map(|number| test.put(0, "key", number.to_string()))).await.unwrap();
        wait(4000).await;
        let (limit_with_files, spilled_bytes) = (limit(), nameless_bytes());
        assert!(spilled_bytes > 15_000, "{spilled_bytes}");
        let read = RangeRequest { key: "key".into(), revision: first, ..RangeRequest::default() };
        let Ok(Answer::Range(found)) = test.call(0, Call::Range(read)).await else { panic!("the read failed") };
        assert_eq!(found.kvs[0].value, "first");

        cluster::node(0).unwrap().engine().request_snapshot();
        wait(4000).await;
        assert_eq!(nameless_bytes(), 0);
        assert!(limit().abs_diff(limit_with_files) < spilled_bytes / 8, "spill files lower the quota");
    });
}

#[test]
fn an_ordinary_restart_of_a_sole_member_logs_no_warning() {
    run_scenario(Setup::plain(1), async |test| {
        wait(3000).await;
        cluster::kill(0, CrashKind::Killed, Duration::ZERO);
        assert_eq!(warnings::during(test.heal()).await.1, "");
    });
}

#[test]
fn an_idle_member_stops_reporting_the_time_of_old_syncs() {
    run_scenario(Setup::plain(1), async |test| {
        let reported = || cluster::node(0).unwrap().engine().recent_sync_time();
        test.put(0, "key", "value").await.unwrap();
        assert!(reported() > Duration::ZERO);
        wait(75_000).await;
        assert_eq!(reported(), Duration::ZERO);
    });
}
