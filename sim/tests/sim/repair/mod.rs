//! A member that has lost data repairs itself, and does no harm meanwhile.

pub(crate) mod older_copies;
mod rebuilding;

use std::time::Duration;

use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Frame, request};
use quorate_sim::cluster;
use quorate_sim::env::Host;
use quorate_sim::env::disk::{FileKind, Harm};
use quorate_sim::faults::kinds::{CrashKind, Cut, Kind};
use quorate_sim::journal::{self, Path, TimelineEvent, reached};
use quorate_sim::run::plan::Setup;

use crate::support::{TestCluster, inject, is_timeout, run_scenario, until, wait};

/// Corrupts a file of this kind, with enough bit flips that one is sure to hit a record.
async fn corrupt(host: Host, file: FileKind) {
    for _ in 0..9 {
        inject(&[host], Kind::Corrupt { file, harm: Harm::FlippedBit, loses_data: true }).await;
    }
}

/// Flips a bit of `marker` in a file of this kind, or fills its whole sector.
fn damage(host: Host, file: FileKind, marker: &str, sector_filler: Option<u8>) {
    cluster::disk(host).corrupt_at(file, marker.as_bytes(), sector_filler).expect("the marker is stored");
    journal::with(|journal| journal.consensus.corrupted.insert(host));
}

/// Damages the entry that holds `marker`, and restarts the member.
async fn lose_entry(host: Host, marker: &str) {
    damage(host, FileKind::Wal, marker, None);
    cluster::kill(host, CrashKind::Killed, Duration::ZERO);
    until("it is in repair", || is_repairing(host)).await;
}

fn is_repairing(host: Host) -> bool {
    cluster::node(host).is_some_and(|node| node.engine().is_repairing())
}

fn was_noted(text: &str) -> bool {
    let says = |event: &TimelineEvent| matches!(event, TimelineEvent::Note(note) if note.contains(text));
    journal::with(|journal| journal.timeline.iter().any(|moment| says(&moment.event)))
}

#[test]
fn the_only_witness_of_a_write_does_not_vote_once_it_has_lost_it() {
    run_scenario(Setup::plain(3), async |sim| {
        let (witness, lagging) = (sim.followers[0], sim.followers[1]);
        inject(&[lagging], Kind::crash(CrashKind::PowerCut)).await;
        sim.put(sim.leader, "key", "acknowledged").await.unwrap();
        inject(&[sim.leader], Kind::crash(CrashKind::PowerCut)).await;
        lose_entry(witness, "acknowledged").await;
        cluster::heal(lagging);
        wait(15_000).await;
        assert_eq!(cluster::leader(), None);
        assert!(is_timeout(&sim.read(lagging, "key", true).await) && is_timeout(&sim.read(witness, "key", true).await));
        sim.heal().await;
        sim.assert_everywhere("key", "acknowledged").await;
        assert_eq!(reached(Path::RepairFinished), 1);
    });
}

/// With five members, a leader can commit an entry by counting an acknowledgement that was sent before the data loss. A
/// member that voted again as soon as it reached the commit index could then help elect a leader without that entry.
#[test]
fn reaching_the_commit_index_does_not_end_a_repair() {
    run_scenario(Setup::plain(5), async |sim| {
        let damaged = sim.followers[0];
        sim.put(damaged, "key", "lost here").await.unwrap();
        wait(2000).await;
        // The member hears from no peer what it holds, and so cannot learn where its log ended.
        let is_dropped = |frame: &Frame| match &frame.body {
            Some(Body::Request(request)) => matches!(request.kind, Some(request::Kind::ListHoldings(_))),
            body => matches!(body, Some(Body::Proposal(_))),
        };
        cluster::with(|cluster| {
            cluster.network.drops = Some(Box::new(move |from, frame| from == damaged && is_dropped(frame)))
        });
        cluster::kill(damaged, CrashKind::Killed, Duration::ZERO);
        cluster::disk(damaged).remove_segments();
        journal::with(|journal| journal.consensus.corrupted.insert(damaged));
        wait(10_000).await;
        let applied = |host| cluster::node(host).unwrap().engine().applied().last;
        assert_eq!(applied(damaged), applied(sim.leader));
        cluster::kill(damaged, CrashKind::PowerCut, Duration::ZERO);
        wait(5000).await;
        assert!(is_repairing(damaged));
        sim.heal().await;
        assert!(!is_repairing(damaged));
    });
}

async fn fill_a_snapshot(sim: &TestCluster) {
    sim.put(sim.leader, "key", "kept").await.unwrap();
    for filler in 0..20 {
        sim.put(sim.leader, "filler", format!("{filler:300}")).await.unwrap();
    }
    wait(1000).await;
}

#[test]
fn rot_in_a_leaders_snapshot_is_found_and_repaired_while_it_runs() {
    let mut setup = Setup::plain(3);
    (setup.limits.snapshot_commands, setup.limits.catch_up_entries, setup.timing.scrub) =
        (5, 0, Duration::from_secs(2));
    run_scenario(setup, async |sim| {
        fill_a_snapshot(&sim).await;
        corrupt(sim.leader, FileKind::Snapshot).await;
        until("it is repaired", || reached(Path::RepairFinished) == 1).await;
        assert!(reached(Path::DamageWhileRunning) == 1 && was_noted(".snap is damaged at offset"));
        sim.heal().await;
        sim.assert_everywhere("key", "kept").await;
    });
}

#[test]
fn a_leader_does_not_pass_a_rotten_snapshot_on() {
    let mut setup = Setup::plain(5);
    (setup.limits.snapshot_commands, setup.limits.catch_up_entries) = (5, 0);
    run_scenario(setup, async |sim| {
        inject(&sim.followers[..1], Kind::crash(CrashKind::Killed)).await;
        fill_a_snapshot(&sim).await;
        corrupt(sim.leader, FileKind::Snapshot).await;
        cluster::heal(sim.followers[0]);
        until("the leader is repaired", || reached(Path::RepairFinished) == 1).await;
        sim.heal().await;
        sim.assert_everywhere("key", "kept").await;
        assert_eq!(reached(Path::RepairBegun), 1);
    });
}

#[test]
fn a_sole_member_leaves_its_damaged_files_alone() {
    run_scenario(Setup::plain(1), async |_| {
        corrupt(0, FileKind::Wal).await;
        cluster::kill(0, CrashKind::Killed, Duration::ZERO);
        until("it gives up", || was_noted("quorate snapshot restore")).await;
        assert!(reached(Path::RepairBegun) == 0 && cluster::disk(0).holds_corrupt_data());
    });
}

#[test]
fn the_vote_survives_rot_in_either_copy() {
    run_scenario(Setup::plain(3), async |sim| {
        let member = sim.followers[0];
        let vote = || cluster::disk(member).stored_record().unwrap().vote.unwrap();
        let before = vote();
        inject(&[member], Kind::Partition(Cut::Both)).await;
        for _ in 0..6 {
            inject(
                &[member],
                Kind::Corrupt { file: FileKind::MemberRecord, harm: Harm::FlippedBit, loses_data: false },
            )
            .await;
            cluster::kill(member, CrashKind::PowerCut, Duration::ZERO);
            until("it is up", || cluster::node(member).is_some()).await;
            assert_eq!(vote(), before);
        }
        assert!(was_noted("FlippedBit in member."));
    });
}

#[test]
fn a_wiped_member_cannot_pass_for_its_old_self() {
    run_scenario(Setup::plain(3), async |sim| {
        let (witness, lagging) = (sim.followers[0], sim.followers[1]);
        // Followers need not talk to each other, so this also shows that they record each other's folder ids anyway.
        wait(2000).await;
        inject(&[lagging], Kind::crash(CrashKind::PowerCut)).await;
        sim.put(sim.leader, "key", "acknowledged").await.unwrap();
        inject(&[witness], Kind::Wipe).await;
        assert!(was_noted("its folder is wiped"));
        inject(&[sim.leader], Kind::crash(CrashKind::PowerCut)).await;
        [witness, lagging].into_iter().for_each(cluster::heal);
        until("it is refused", || reached(Path::WipedRefused) > 0).await;
        wait(10_000).await;
        assert_eq!(cluster::leader(), None);
        sim.heal().await;
        sim.assert_everywhere("key", "acknowledged").await;
    });
}
