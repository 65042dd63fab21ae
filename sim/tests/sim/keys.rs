//! A write is acknowledged only when it is safe, takes effect at most once, and has one verdict everywhere.

use std::time::Duration;

use futures_util::future::join;
use quorate_log::proto::peer::frame::Body;
use quorate_sim::cluster;
use quorate_sim::env::network::Noise;
use quorate_sim::faults::kinds::{Cut, Death, Kind};
use quorate_sim::journal::{Path, reached};
use quorate_sim::run::plan::Setup;
use quorate_sim::workload::Failure;

use crate::support::{is_timeout, strike, tell, until, wait};

#[test]
fn a_write_survives_a_power_cut_everywhere_right_after_its_acknowledgement() {
    for members in [1, 3, 5] {
        let slow_disks = Setup { sync_latencies: vec![Duration::from_millis(30); members], ..Setup::plain(members) };
        tell(slow_disks, async |stage| {
            stage.put(stage.leader, "key", "kept").await.unwrap();
            cluster::hosts().for_each(|host| cluster::kill(host, Death::PowerCut, Duration::ZERO));
            stage.heal().await;
            stage.assert_everywhere("key", "kept").await;
        });
    }
}

#[test]
fn no_write_is_acknowledged_while_only_a_minority_can_sync() {
    tell(Setup::plain(3), async |stage| {
        strike(&stage.followers, Kind::DiskStall).await;
        assert!(is_timeout(&stage.put(stage.leader, "key", "unsafe").await));
    });
}

#[test]
fn a_restarted_member_serves_no_read_before_it_has_caught_up() {
    tell(Setup::plain(3), async |stage| {
        let member = stage.followers[0];
        stage.put(member, "key", "shown").await.unwrap();
        assert_eq!(stage.read(member, "key", true).await, Ok(Some("shown".into())));
        strike(&[member], Kind::Partition(Cut::Both)).await;
        cluster::kill(member, Death::Killed, Duration::ZERO);
        until("it is up", || cluster::node(member).is_some()).await;
        assert!(is_timeout(&stage.read(member, "key", true).await));
    });
}

#[test]
fn the_proposers_quota_decides_on_every_member() {
    tell(Setup::plain(3), async |stage| {
        let (strict, lenient) = (stage.followers[0], stage.followers[1]);
        cluster::machine(strict, |machine| machine.node_config.quota_bytes = 6000);
        cluster::kill(strict, Death::Killed, Duration::ZERO);
        stage.heal().await;
        stage.put(lenient, "key", "x".repeat(3000)).await.unwrap();
        let refusal = Failure::Refused("etcdserver: mvcc: database space exceeded".into());
        assert_eq!(stage.put(strict, "other", "refused").await.err(), Some(refusal));
        for host in cluster::hosts() {
            assert_eq!(stage.read(host, "key", false).await.unwrap().map(|value| value.len()), Some(3000));
            assert_eq!(stage.read(host, "other", false).await, Ok(None));
        }
    });
}

#[test]
fn an_election_is_a_pause_to_a_write_that_the_old_leader_never_got() {
    tell(Setup::plain(3), async |stage| {
        strike(&[stage.leader], Kind::Partition(Cut::Both)).await;
        stage.put(stage.followers[0], "key", "once").await.unwrap();
        assert_eq!(reached(Path::ForwardedRetry), 1);
        stage.heal().await;
    });
}

#[test]
fn a_write_that_only_a_deposed_leader_appended_is_sent_again() {
    tell(Setup::plain(3), async |stage| {
        strike(&[stage.leader], Kind::Partition(Cut::Both)).await;
        let heal_after_the_election = async {
            until("another leads", || cluster::leader().is_some_and(|leader| leader != stage.leader)).await;
            stage.heal().await;
        };
        join(stage.put(stage.leader, "key", "once"), heal_after_the_election).await.0.unwrap();
        assert!(reached(Path::LogTruncation) > 0 && reached(Path::ForwardedRetry) > 0);
    });
}

#[test]
fn a_proposal_that_arrives_twice_is_appended_once() {
    tell(Setup::plain(3), async |stage| {
        strike(&[], Kind::Noise(Noise { duplicate_percent: 100, ..Noise::default() })).await;
        stage.put(stage.followers[0], "key", "once").await.unwrap();
        wait(3500).await;
        assert!(reached(Path::DuplicateProposal) > 0);
    });
}

#[test]
fn a_write_hidden_in_a_snapshot_is_not_sent_again() {
    let mut setup = Setup::plain(3);
    (setup.limits.snapshot_log_bytes, setup.limits.catch_up_entries) = (1, 0);
    tell(setup, async |stage| {
        let (proposer, other) = (stage.followers[0], stage.followers[1]);
        let proposer_id = cluster::machine(proposer, |machine| machine.member_id);
        cluster::with(|cluster| {
            cluster.network.drops = Some(Box::new(move |from, frame| {
                frame.to == proposer_id || (from == proposer && !matches!(frame.body, Some(Body::Proposal(_))))
            }));
        });
        let meanwhile = async {
            wait(50).await;
            cluster::kill(stage.leader, Death::Killed, Duration::ZERO);
            for filler in 0..20 {
                stage.put(other, "filler", format!("{filler:500}")).await.ok();
            }
            wait(1000).await;
            stage.heal().await;
        };
        let (outcome, ()) = join(stage.put(proposer, "key", "once"), meanwhile).await;
        assert!(is_timeout(&outcome) && reached(Path::SnapshotInstall) > 0, "{outcome:?}");
        stage.assert_everywhere("key", "once").await;
    });
}

/// After a failed sync Linux shows the data and takes it for clean. A member that restarted, acknowledged that write
/// as part of its log and only synced again would lose it with the power.
#[test]
fn a_failed_sync_stops_the_member_and_is_not_trusted_afterwards() {
    tell(Setup::plain(1), async |stage| {
        wait(2000).await;
        strike(&[0], Kind::DiskError { at_disk_step: 1 }).await;
        assert!(matches!(stage.put(0, "key", "in doubt").await, Err(Failure::Unknown(_))));
        until("it stops", || reached(Path::DiskFailureStop) == 1).await;
        stage.heal().await;
        stage.assert_everywhere("key", "in doubt").await;
        cluster::kill(0, Death::PowerCut, Duration::ZERO);
        stage.heal().await;
        stage.assert_everywhere("key", "in doubt").await;
    });
}
