//! Members rebuild their files from each other's intact pieces, with no leader.

use std::time::Duration;

use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Frame, Request, request};
use quorate_log::storage::snapshot::BLOCK_BYTES_TARGET;
use quorate_log::storage::wal;
use quorate_sim::cluster;
use quorate_sim::env::disk::FileKind;
use quorate_sim::faults::kinds::{CrashKind, Cut, Kind, RareEvent};
use quorate_sim::journal::{self, Path, reached};
use quorate_sim::run::plan::Setup;

use super::{damage, fill_a_snapshot, is_repairing, lose_entry};
use crate::support::{TestCluster, inject, run_scenario, until, wait};

const KEYS: [(&str, &str); 3] = [("a", "first value"), ("b", "second value"), ("c", "third value")];

async fn write_keys(sim: &TestCluster) {
    for (key, value) in KEYS {
        sim.put(sim.leader, key, value).await.unwrap();
        wait(50).await;
    }
}

async fn cut_power_everywhere() {
    inject(&Vec::from_iter(cluster::hosts()), Kind::crash(CrashKind::PowerCut)).await;
}

async fn assert_nothing_is_lost(sim: &TestCluster) {
    sim.heal().await;
    for (key, value) in KEYS {
        sim.assert_everywhere(key, value).await;
    }
}

fn obstacle_of(host: usize) -> String {
    cluster::node(host).and_then(|node| node.engine().repair_obstacle()).unwrap_or_default()
}

#[test]
fn a_different_entry_is_damaged_on_every_member() {
    run_scenario(Setup::plain(3), async |sim| {
        write_keys(&sim).await;
        cut_power_everywhere().await;
        // The third member's is its very last write.
        cluster::hosts().for_each(|host| damage(host, FileKind::Wal, KEYS[host].1, None));
        assert_nothing_is_lost(&sim).await;
        assert_eq!((reached(Path::FilesRebuilt), reached(Path::SnapshotInstall)), (3, 0));
    });
}

#[test]
fn each_entry_is_left_on_only_one_member() {
    run_scenario(Setup::plain(3), async |sim| {
        write_keys(&sim).await;
        cut_power_everywhere().await;
        for (host, (_, value)) in cluster::hosts().flat_map(|host| [1, 2].map(|step| (host, KEYS[(host + step) % 3]))) {
            damage(host, FileKind::Wal, value, None);
        }
        assert_nothing_is_lost(&sim).await;
    });
}

#[test]
fn a_different_block_is_damaged_in_every_members_snapshot() {
    let mut setup = Setup::plain(3);
    (setup.limits.snapshot_commands, setup.limits.catch_up_entries) = (5, 0);
    (setup.timing.scrub, setup.largest_item_bytes) = (Duration::from_secs(2), 2 * BLOCK_BYTES_TARGET);
    run_scenario(setup, async |sim| {
        for (key, value) in KEYS {
            sim.put(sim.leader, key, value).await.unwrap();
            sim.put(sim.leader, "filler", key.repeat(BLOCK_BYTES_TARGET)).await.unwrap();
        }
        fill_a_snapshot(&sim).await;
        cut_power_everywhere().await;
        for host in cluster::hosts() {
            damage(host, FileKind::Snapshot, KEYS[host].1, None);
            // The power cut may have brought back an older snapshot, which must not be the only one that is damaged.
            while cluster::disk(host).corrupt_at(FileKind::Snapshot, KEYS[host].1.as_bytes(), None).is_some() {}
        }
        cluster::hosts().for_each(cluster::heal);
        until("all have found and repaired the damage", || reached(Path::RepairFinished) == 3).await;
        assert_nothing_is_lost(&sim).await;
        assert_eq!((reached(Path::SnapshotsCombined), reached(Path::SnapshotInstall)), (3, 0));
    });
}

/// Regression: the member took its snapshot for a later release's, and stopped.
#[test]
fn a_flipped_bit_in_a_snapshots_format_is_repaired() {
    run_scenario(Setup::plain(3), async |sim| {
        write_keys(&sim).await;
        cluster::hosts().filter_map(cluster::node).for_each(|node| node.engine().request_snapshot());
        wait(3000).await;
        cut_power_everywhere().await;
        let format = String::from_utf8(quorate_log::FORMAT_VERSION.to_le_bytes().into()).unwrap();
        cluster::hosts().for_each(|host| damage(host, FileKind::Snapshot, &format, None));
        assert_nothing_is_lost(&sim).await;
        assert_eq!(reached(Path::FilesRebuilt), 3);
    });
}

#[test]
fn an_entry_that_is_intact_nowhere_is_named_and_never_guessed() {
    run_scenario(Setup::plain(3), async |sim| {
        let lagging = sim.followers[1];
        inject(&[lagging], Kind::crash(CrashKind::PowerCut)).await;
        sim.put(sim.leader, "key", "acknowledged").await.unwrap();
        let index = cluster::node(sim.leader).unwrap().engine().applied().last.unwrap().index;
        cut_power_everywhere().await;
        [sim.leader, sim.followers[0]].into_iter().for_each(|host| damage(host, FileKind::Wal, "acknowledged", None));
        cluster::hosts().for_each(cluster::heal);
        wait(30_000).await;
        assert_eq!(cluster::leader(), None);
        assert!(obstacle_of(sim.leader).contains(&format!("an intact copy of entry {index} of term")));
    });
}

#[test]
fn a_member_that_has_the_last_copy_is_waited_for() {
    run_scenario(Setup::plain(3), async |sim| {
        write_keys(&sim).await;
        cut_power_everywhere().await;
        for host in [0, 1] {
            damage(host, FileKind::Wal, KEYS[1].1, None);
            cluster::heal(host);
        }
        until("the silent member is named", || obstacle_of(0).contains("there is no answer from")).await;
        assert_nothing_is_lost(&sim).await;
    });
}

#[test]
fn an_outage_in_the_middle_of_a_fetch_delays_the_repair_by_little() {
    run_scenario(Setup::plain(3), async |sim| {
        write_keys(&sim).await;
        let is_fetch = |_, frame: &Frame| {
            matches!(&frame.body, Some(Body::Request(Request { kind: Some(request::Kind::FetchEntries(_)) })))
        };
        cluster::with(|cluster| cluster.network.drops = Some(Box::new(is_fetch)));
        lose_entry(sim.followers[0], KEYS[1].1).await;
        wait(2500).await;
        cluster::with(|cluster| cluster.network.drops = None);
        wait(3000).await;
        assert_eq!((reached(Path::FilesRebuilt), reached(Path::RepairFinished)), (1, 1));
    });
}

/// Two leaders in turn each log an entry that reaches nobody else. No copy of either is left, and none is needed.
#[test]
fn damaged_entries_that_were_never_committed_are_given_up() {
    run_scenario(Setup::plain(3), async |sim| {
        write_keys(&sim).await;
        let mut damaged = Vec::new();
        for value in ["never committed", "nor this"] {
            until("another member leads", || cluster::leader().is_some_and(|leader| !damaged.contains(&leader))).await;
            let leader = cluster::leader().unwrap();
            wait(300).await;
            inject(&[leader], Kind::Partition(Cut::Both)).await;
            sim.put(leader, "lost", value).await.unwrap_err();
            inject(&[leader], Kind::crash(CrashKind::PowerCut)).await;
            damage(leader, FileKind::Wal, value, None);
            damaged.push(leader);
        }
        assert_nothing_is_lost(&sim).await;
    });
}

/// The witness's last write holds the only other copy of an acknowledged write. It must not take the damage for a tear,
/// and elect the member that lacks the write.
#[test]
fn damage_to_the_last_write_does_not_pass_for_a_tear() {
    for sector_filler in [None, Some(0xff)] {
        run_scenario(Setup::plain(3), async |sim| {
            let (witness, lagging) = (sim.followers[0], sim.followers[1]);
            inject(&[lagging], Kind::crash(CrashKind::PowerCut)).await;
            sim.put(sim.leader, "key", "acknowledged").await.unwrap();
            cut_power_everywhere().await;
            damage(witness, FileKind::Wal, "acknowledged", sector_filler);
            [witness, lagging].into_iter().for_each(cluster::heal);
            wait(15_000).await;
            assert!(cluster::leader().is_none() && is_repairing(witness));
            sim.heal().await;
            sim.assert_everywhere("key", "acknowledged").await;
        });
    }
}

/// A zeroed sector does look like a tear. The old leader is up, and still must not be outvoted, though it is slower.
#[test]
fn a_member_with_a_torn_tail_votes_for_a_peer_that_has_more() {
    run_scenario(Setup::plain(3), async |sim| {
        let (witness, lagging) = (sim.followers[0], sim.followers[1]);
        inject(&[lagging], Kind::crash(CrashKind::PowerCut)).await;
        let value = format!("{}the middle{}", "_".repeat(700), "_".repeat(700));
        sim.put(sim.leader, "key", value.clone()).await.unwrap();
        cut_power_everywhere().await;
        damage(witness, FileKind::Wal, "the middle", Some(0));
        // The witness cannot know that it lacks a write, so it does vote. What counts here is whom it votes for.
        journal::with(|journal| journal.consensus.acknowledged.clear());
        [witness, lagging].into_iter().for_each(cluster::heal);
        cluster::machine(sim.leader, |machine| {
            machine.restart_at = quorate_sim::env::runtime::elapsed() + Duration::from_millis(1500)
        });
        wait(2000).await;
        sim.heal().await;
        assert_eq!(reached(Path::TornTail), 1);
        assert_eq!(sim.read(lagging, "key", false).await, Ok(Some(value.into())));
    });
}

/// Regression: a small write lies in one sector, so its loss leaves no trace, and the two outvoted the one that had it.
#[test]
fn members_that_have_lost_their_last_write_whole_vote_for_a_peer_that_has_it() {
    run_scenario(Setup::plain(3), async |sim| {
        sim.put(sim.leader, "key", "acknowledged").await.unwrap();
        wait(20).await;
        cut_power_everywhere().await;
        journal::with(|journal| journal.consensus.acknowledged.clear());
        for &host in &sim.followers {
            damage(host, FileKind::Wal, "acknowledged", Some(0));
            cluster::heal(host);
        }
        wait(1500).await;
        assert_eq!((cluster::leader(), reached(Path::TornTail), reached(Path::RepairBegun)), (None, 0, 0));
        sim.heal().await;
        sim.assert_everywhere("key", "acknowledged").await;
    });
}

/// Regression: a rebuilt segment did not record its length, so the member voted with what was left of it.
#[test]
fn a_rebuilt_log_that_is_cut_short_counts_as_damaged() {
    run_scenario(Setup::plain(3), async |sim| {
        let host = sim.followers[0];
        write_keys(&sim).await;
        cut_power_everywhere().await;
        damage(host, FileKind::Wal, KEYS[0].1, None);
        cluster::hosts().for_each(cluster::heal);
        journal::next_host_with(RareEvent::RepairFinished).await;
        cut_power_everywhere().await;
        let (disk, path) = (cluster::disk(host), wal::segment_path(1));
        assert!(!disk.files().contains_key(&wal::segment_path(2)));
        disk.put_file(&path, &disk.files()[&path][..wal::SECTOR_BYTES]);
        journal::with(|journal| journal.consensus.corrupted.insert(host));
        assert_nothing_is_lost(&sim).await;
        assert_eq!(reached(Path::RepairBegun), 2);
    });
}

/// Regression: a member paused twice as long as its last attempt had taken, and refused the leader all that time.
#[test]
fn a_member_that_was_frozen_during_an_attempt_does_not_pause_for_hours() {
    // A fetch of the largest pieces would be given longer than this scenario waits.
    let mut setup = Setup::plain(3);
    (setup.limits.snapshot_piece_bytes, setup.limits.append_bytes) = (8 << 10, 8 << 10);
    run_scenario(setup, async |sim| {
        let host = sim.followers[0];
        write_keys(&sim).await;
        inject(&[host], Kind::crash(CrashKind::PowerCut)).await;
        damage(host, FileKind::Wal, KEYS[0].1, None);
        let is_fetch = |frame: &Frame| {
            matches!(&frame.body, Some(Body::Request(Request { kind: Some(request::Kind::FetchEntries(_)) })))
        };
        cluster::with(|cluster| cluster.network.drops = Some(Box::new(move |_, frame| is_fetch(frame))));
        cluster::heal(host);
        until("its repair begins", || reached(Path::RepairBegun) == 1).await;
        wait(1000).await;
        inject(&[host], Kind::ClockJump(Duration::from_secs(3600))).await;
        until("its repair ends", || reached(Path::RepairFinished) == 1).await;
    });
}

/// Regression: the member took the leader of its stored vote for a live one, and deleted the files to free space.
#[test]
fn a_member_that_is_short_of_space_keeps_its_damaged_files_until_it_hears_a_leader() {
    run_scenario(Setup::plain(3), async |sim| {
        let host = sim.followers[0];
        write_keys(&sim).await;
        cut_power_everywhere().await;
        damage(host, FileKind::Wal, KEYS[0].1, None);
        [sim.leader, sim.followers[1]].into_iter().for_each(|other| damage(other, FileKind::Wal, KEYS[1].1, None));
        cluster::disk(host).fill_up();
        cluster::machine(host, |machine| machine.config.limits.reserve_bytes *= 4);
        cluster::heal(host);
        wait(5000).await;
        cluster::disk(host).condition(|condition| condition.capacity = None);
        assert_nothing_is_lost(&sim).await;
    });
}

/// Regression: the member took the write for a torn one, rebuilt its log without it, and voted.
#[test]
fn a_last_write_that_turns_to_zeros_while_the_member_runs_does_not_pass_for_torn() {
    let mut setup = Setup::plain(3);
    setup.timing.scrub = Duration::from_millis(100);
    run_scenario(setup, async |sim| {
        let (witness, lagging) = (sim.followers[0], sim.followers[1]);
        inject(&[lagging], Kind::crash(CrashKind::PowerCut)).await;
        sim.put(sim.leader, "key", "acknowledged").await.unwrap();
        inject(&[sim.leader], Kind::crash(CrashKind::PowerCut)).await;
        damage(witness, FileKind::Wal, "acknowledged", Some(0));
        until("it finds the damage", || reached(Path::DamageWhileRunning) == 1).await;
        cluster::heal(lagging);
        wait(15_000).await;
        assert_eq!(cluster::leader(), None);
        sim.heal().await;
        sim.assert_everywhere("key", "acknowledged").await;
    });
}

/// Regression: the rebuilt files counted as another program's, so the quota of the whole cluster fell.
#[test]
fn rebuilding_does_not_lower_the_quota() {
    const CAPACITY: u64 = 3500 << 10;
    let (mut setup, host) = (Setup::plain(3), 0);
    (setup.limits.reserve_bytes, setup.limits.snapshot_piece_bytes) = (256 << 10, 16 << 10);
    (setup.limits.catch_up_entries, setup.sync_latencies[host]) = (0, Duration::from_millis(80));
    run_scenario(setup, async |sim| {
        for number in 0..150 {
            sim.put(sim.leader, "key", format!("{:6000}", format!("value {number}."))).await.unwrap();
        }
        wait(3000).await;
        cluster::hosts().filter_map(cluster::node).for_each(|node| node.engine().request_snapshot());
        wait(8000).await;
        inject(&[host], Kind::crash(CrashKind::Killed)).await;
        cluster::disk(host).condition(|condition| condition.capacity = Some(CAPACITY));
        damage(host, FileKind::Snapshot, "value 75.", None);
        cluster::machine(host, |machine| machine.config.timing.scrub = Duration::from_secs(1));
        cluster::heal(host);
        let has_rebuilt = || {
            let quota = cluster::node(host).map_or(u64::MAX, |node| node.engine().snapshot_bytes_max().get());
            assert!(quota > CAPACITY * 2 / 5, "{quota}");
            reached(Path::FilesRebuilt) == 1
        };
        until("it has rebuilt its files", has_rebuilt).await;
    });
}

/// Regression: the part of the snapshot that the member had copied stayed on its disk for good.
#[test]
fn a_repair_that_needs_no_snapshot_after_all_leaves_none_behind() {
    let mut setup = Setup::plain(3);
    setup.timing.scrub = Duration::from_secs(1);
    run_scenario(setup, async |sim| {
        let (host, paths) = (sim.followers[0], || cluster::disk(sim.followers[0]).lengths().into_keys());
        write_keys(&sim).await;
        // No other member has a snapshot to mend this one from, and the log is still whole.
        cluster::node(host).unwrap().engine().request_snapshot();
        until("it has a snapshot", || cluster::node(host).unwrap().engine().stored().0.is_some()).await;
        damage(host, FileKind::Snapshot, KEYS[1].1, None);
        until("its repair ends", || reached(Path::RepairFinished) == 1).await;
        let left = Vec::from_iter(paths().filter(|path| path.starts_with("snap/")));
        assert_eq!((reached(Path::FilesRebuilt), left), (1, Vec::new()));
        assert_nothing_is_lost(&sim).await;
    });
}
