//! A deposed leader neither answers clients nor holds the cluster up.

pub(crate) mod slowness;

use std::time::Duration;

use quorate_sim::cluster;
use quorate_sim::env::Host;
use quorate_sim::env::runtime::{elapsed, jump_clock};
use quorate_sim::faults::kinds::{CrashKind, Cut, Kind};
use quorate_sim::journal::{Path, reached};
use quorate_sim::run::plan::Setup;

use crate::support::{inject, is_timeout, run_scenario, until, wait};

fn status(host: Host) -> quorate_engine::Status {
    cluster::node(host).expect("the member is up").engine().status().get()
}

/// With so slow a clock, a leader that trusted a leader lease would hold it long after its successor's first write.
#[test]
fn a_deposed_leader_gives_no_stale_read_whatever_its_clock_says() {
    run_scenario(Setup::plain(3), async |test| {
        test.put(test.leader, "key", "old").await.unwrap();
        quorate_sim::env::runtime::set_clock_rate(test.leader, 10_000);
        inject(&[test.leader], Kind::Partition(Cut::Both)).await;
        test.put(test.followers[0], "key", "new").await.unwrap();
        assert_eq!(status(test.leader).leader, Some(cluster::machine(test.leader, |machine| machine.member_id)));
        assert!(test.read(test.leader, "key", false).await.is_err());
        assert_eq!(test.read(test.leader, "key", true).await, Ok(Some("old".into())));
    });
}

/// Regression: by default, openraft lets a restarted leader resume its term. A leader that crashed before its own sync
/// then reused the log ids of acknowledged writes.
#[test]
fn a_leader_that_crashed_before_its_own_sync_does_not_resume_its_term() {
    run_scenario(Setup::plain(3), async |test| {
        let term = status(test.leader).term;
        inject(&[test.leader], Kind::DiskStall).await;
        test.put(test.leader, "key", "on the followers").await.unwrap();
        cluster::kill(test.leader, CrashKind::PowerCut, Duration::ZERO);
        test.heal().await;
        assert!(status(test.leader).term > term);
        test.assert_everywhere("key", "on the followers").await;
    });
}

#[test]
fn a_leader_that_can_send_but_not_hear_makes_way() {
    run_scenario(Setup::plain(3), async |test| {
        inject(&[test.leader], Kind::Partition(Cut::InboundBlocked)).await;
        test.put(test.followers[0], "key", "written").await.unwrap();
        assert_eq!(reached(Path::StepDown), 1);
    });
}

#[test]
fn one_lost_round_of_replies_to_heartbeats_starts_no_election() {
    run_scenario(Setup::plain(3), async |test| {
        let term = status(test.leader).term;
        inject(&[test.leader], Kind::Partition(Cut::InboundBlocked)).await;
        wait(150).await;
        test.heal().await;
        wait(4000).await;
        assert_eq!((cluster::leader(), status(test.leader).term), (Some(test.leader), term));
    });
}

#[test]
fn a_leader_whose_disk_hangs_makes_way_for_a_quorum_that_it_cannot_reach() {
    run_scenario(Setup::plain(3), async |test| {
        let (near, far) = (test.followers[0], test.followers[1]);
        inject(&[test.leader], Kind::DiskStall).await;
        let far_id = cluster::machine(far, |machine| machine.member_id);
        let leader = test.leader;
        cluster::with(|cluster| {
            cluster.network.drops = Some(Box::new(move |from, frame| from == leader && frame.to() == far_id))
        });
        test.put(near, "key", "stuck for a while").await.ok();
        test.put(near, "key", "written").await.unwrap();
        assert_ne!(cluster::leader(), Some(leader));
    });
}

#[test]
fn a_member_that_comes_back_does_not_unseat_the_leader() {
    run_scenario(Setup::plain(3), async |test| {
        let (term, member) = (status(test.leader).term, test.followers[0]);
        inject(&[member], Kind::Partition(Cut::Both)).await;
        wait(10_000).await;
        test.heal().await;
        jump_clock(member, Duration::from_secs(3600));
        wait(3000).await;
        assert_eq!((cluster::leader(), status(member).term), (Some(test.leader), term));
    });
}

#[test]
fn no_leader_is_said_only_after_three_election_timeouts() {
    run_scenario(Setup::plain(3), async |test| {
        let cut_at = elapsed();
        inject(&test.followers, Kind::crash(CrashKind::PowerCut)).await;
        until("it says so", || status(test.leader).leaderless).await;
        let took = (elapsed() - cut_at).as_millis();
        assert!((2850..3200).contains(&took), "it took {took} ms, less one heartbeat since it last heard");
        assert!(is_timeout(&test.put(test.leader, "key", "never").await));
        assert!(test.read(test.leader, "probe", true).await.unwrap().is_some());
    });
}

#[test]
fn a_leader_that_is_stopped_hands_over_without_an_election_timeout() {
    run_scenario(Setup::plain(3), async |test| {
        let stopped_at = elapsed();
        inject(&[test.leader], Kind::Stop).await;
        wait(5).await;
        test.put(test.followers[0], "key", "written").await.unwrap();
        assert!(elapsed() - stopped_at < Duration::from_millis(300));
        assert_ne!(cluster::leader(), Some(test.leader));
    });
}

#[test]
fn a_killed_leader_is_replaced_well_within_an_election_timeout() {
    for members in [3, 5] {
        run_scenario(Setup::plain(members), async |test| {
            // One follower lacks the last entry, so it cannot win the election.
            inject(&test.followers[..1], Kind::Partition(Cut::InboundBlocked)).await;
            test.put(test.leader, "key", "before").await.unwrap();
            cluster::with(|cluster| cluster.network.heal(|_| true));
            inject(&[test.leader], Kind::crash(CrashKind::Killed)).await;
            let killed_at = elapsed();
            test.put(test.followers[1], "key", "after").await.unwrap();
            assert!(elapsed() - killed_at < Duration::from_millis(400), "{:?}", elapsed() - killed_at);
        });
    }
}

#[test]
fn a_leader_that_a_quorum_hears_keeps_its_place_through_any_false_alarm() {
    for (members, deaf) in [(3, 0), (3, 1), (5, 2)] {
        run_scenario(Setup::plain(members), async |test| {
            let term = || cluster::node(test.leader).unwrap().engine().leading_term();
            let (before, leader, deaf) = (term(), test.leader, test.followers[..deaf].to_vec());
            let ids: Vec<_> = deaf.iter().map(|&host| cluster::machine(host, |machine| machine.member_id)).collect();
            cluster::with(|cluster| {
                cluster.network.drops = Some(Box::new(move |from, frame| from == leader && ids.contains(&frame.to())))
            });
            for pause in (0..100).map(|round| round * 7 % 300) {
                cluster::reset_connections(leader);
                wait(pause).await;
            }
            assert_eq!((term(), reached(Path::FastElection)), (before, 0));
        });
    }
}

/// The two that knew the dead leader agree to a fast failover. The third never heard of that leader, so it cannot agree,
/// and its log is too short to win an election of its own.
#[test]
fn a_failover_that_cannot_succeed_gives_way_to_an_ordinary_election() {
    run_scenario(Setup::plain(5), async |sim| {
        let lagging = sim.followers[0];
        inject(&[lagging, sim.leader], Kind::crash(CrashKind::Killed)).await;
        until("another member leads", || cluster::leader().is_some()).await;
        let second = cluster::leader().unwrap();
        sim.put(second, "key", "value").await.unwrap();
        inject(&[second], Kind::crash(CrashKind::Killed)).await;
        cluster::heal(lagging);
        until("a third member leads", || cluster::leader().is_some()).await;
    });
}

/// A leader takes no writes during a transfer, so an operator who keeps asking must not prolong its term.
#[test]
fn repeated_transfers_to_a_member_that_is_gone_do_not_hold_writes_up() {
    run_scenario(Setup::plain(3), async |test| {
        let (gone, term) = (cluster::machine(test.followers[0], |machine| machine.member_id), status(test.leader).term);
        inject(&test.followers[..1], Kind::crash(CrashKind::PowerCut)).await;
        for _ in 0..4 {
            cluster::spawn_on(test.leader, |node| async move {
                node.engine().transfer_leadership_to(gone, Duration::ZERO).await;
            });
            wait(900).await;
        }
        assert!(status(test.leader).term > term);
    });
}
