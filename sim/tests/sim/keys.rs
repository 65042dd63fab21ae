//! A write is acknowledged only once it is durable, takes effect at most once, and has the same result on every member.

use std::time::Duration;

use futures_util::future::join;
use quorate_log::proto::peer::frame::Body;
use quorate_sim::cluster;
use quorate_sim::env::network::LinkFaults;
use quorate_sim::faults::kinds::{CrashKind, Cut, Kind};
use quorate_sim::journal::{Path, reached};
use quorate_sim::run::plan::Setup;
use quorate_sim::workload::Failure;

use crate::support::{inject, is_timeout, run_scenario, until, wait};

#[test]
fn a_write_survives_a_power_cut_everywhere_right_after_its_acknowledgement() {
    for members in [1, 3, 5] {
        let slow_disks = Setup { sync_latencies: vec![Duration::from_millis(30); members], ..Setup::plain(members) };
        run_scenario(slow_disks, async |test| {
            test.put(test.leader, "key", "kept").await.unwrap();
            cluster::hosts().for_each(|host| cluster::kill(host, CrashKind::PowerCut, Duration::ZERO));
            test.heal().await;
            test.assert_everywhere("key", "kept").await;
        });
    }
}

#[test]
fn no_write_is_acknowledged_while_only_a_minority_can_sync() {
    run_scenario(Setup::plain(3), async |test| {
        inject(&test.followers, Kind::DiskStall).await;
        assert!(is_timeout(&test.put(test.leader, "key", "unsafe").await));
    });
}

#[test]
fn a_restarted_member_serves_no_read_before_it_has_caught_up() {
    run_scenario(Setup::plain(3), async |test| {
        let member = test.followers[0];
        test.put(member, "key", "shown").await.unwrap();
        assert_eq!(test.read(member, "key", true).await, Ok(Some("shown".into())));
        inject(&[member], Kind::Partition(Cut::Both)).await;
        cluster::kill(member, CrashKind::Killed, Duration::ZERO);
        until("it is up", || cluster::node(member).is_some()).await;
        assert!(is_timeout(&test.read(member, "key", true).await));
    });
}

#[test]
fn the_proposers_quota_decides_on_every_member() {
    run_scenario(Setup::plain(3), async |test| {
        let (strict, lenient) = (test.followers[0], test.followers[1]);
        cluster::machine(strict, |machine| machine.node_config.quota_bytes = 6000);
        cluster::kill(strict, CrashKind::Killed, Duration::ZERO);
        test.heal().await;
        test.put(lenient, "key", "x".repeat(3000)).await.unwrap();
        let refusal = Failure::Refused("etcdserver: mvcc: database space exceeded".into());
        assert_eq!(test.put(strict, "other", "refused").await.err(), Some(refusal));
        for host in cluster::hosts() {
            assert_eq!(test.read(host, "key", false).await.unwrap().map(|value| value.len()), Some(3000));
            assert_eq!(test.read(host, "other", false).await, Ok(None));
        }
    });
}

#[test]
fn an_election_is_a_pause_to_a_write_that_the_old_leader_never_got() {
    run_scenario(Setup::plain(3), async |test| {
        inject(&[test.leader], Kind::Partition(Cut::Both)).await;
        test.put(test.followers[0], "key", "once").await.unwrap();
        assert_eq!(reached(Path::ForwardedRetry), 1);
        test.heal().await;
    });
}

#[test]
fn a_write_that_only_a_deposed_leader_appended_is_sent_again() {
    run_scenario(Setup::plain(3), async |test| {
        inject(&[test.leader], Kind::Partition(Cut::Both)).await;
        let heal_after_the_election = async {
            until("another leads", || cluster::leader().is_some_and(|leader| leader != test.leader)).await;
            test.heal().await;
        };
        join(test.put(test.leader, "key", "once"), heal_after_the_election).await.0.unwrap();
        assert!(reached(Path::LogTruncation) > 0 && reached(Path::ForwardedRetry) > 0);
    });
}

#[test]
fn a_proposal_that_arrives_twice_is_appended_once() {
    run_scenario(Setup::plain(3), async |test| {
        inject(&[], Kind::LinkFaults(LinkFaults { duplicate_percent: 100, ..LinkFaults::default() })).await;
        test.put(test.followers[0], "key", "once").await.unwrap();
        wait(3500).await;
        assert!(reached(Path::DuplicateProposal) > 0);
    });
}

#[test]
fn a_write_hidden_in_a_snapshot_is_not_sent_again() {
    let mut setup = Setup::plain(3);
    (setup.limits.snapshot_log_bytes, setup.limits.catch_up_entries) = (1, 0);
    run_scenario(setup, async |test| {
        let (proposer, other) = (test.followers[0], test.followers[1]);
        let proposer_id = cluster::machine(proposer, |machine| machine.member_id);
        cluster::with(|cluster| {
            cluster.network.drops = Some(Box::new(move |from, frame| {
                frame.to() == proposer_id || (from == proposer && !matches!(frame.body, Some(Body::Proposal(_))))
            }));
        });
        let meanwhile = async {
            wait(50).await;
            cluster::kill(test.leader, CrashKind::Killed, Duration::ZERO);
            for filler in 0..20 {
                test.put(other, "filler", format!("{filler:500}")).await.ok();
            }
            wait(1000).await;
            test.heal().await;
        };
        let (outcome, ()) = join(test.put(proposer, "key", "once"), meanwhile).await;
        assert!(is_timeout(&outcome) && reached(Path::SnapshotInstall) > 0, "{outcome:?}");
        test.assert_everywhere("key", "once").await;
    });
}

/// After a failed sync, Linux keeps the data in the page cache and marks it clean. A member that restarted, counted
/// that write as part of its log and only synced again would lose it at a power cut.
#[test]
fn a_failed_sync_stops_the_member_and_is_not_trusted_afterwards() {
    run_scenario(Setup::plain(1), async |test| {
        wait(2000).await;
        inject(&[0], Kind::DiskError { at_disk_step: 1 }).await;
        assert!(matches!(test.put(0, "key", "in doubt").await, Err(Failure::Unknown(_))));
        until("it stops", || reached(Path::DiskFailureStop) == 1).await;
        test.heal().await;
        test.assert_everywhere("key", "in doubt").await;
        cluster::kill(0, CrashKind::PowerCut, Duration::ZERO);
        test.heal().await;
        test.assert_everywhere("key", "in doubt").await;
    });
}
