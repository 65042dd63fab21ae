//! Scenarios in which a member's data folder is replaced by an older copy, as from an image of its machine.

use std::time::Duration;

use quorate_sim::cluster;
use quorate_sim::cluster::copies;
use quorate_sim::faults::kinds::{CrashKind, Cut, Kind};
use quorate_sim::journal::{Path, reached};
use quorate_sim::run::plan::Setup;

use crate::support::{inject, run_scenario, until, wait};

/// Regression: the older copy and the member that had missed the write formed a quorum, and the write was lost.
#[test]
fn an_older_copy_of_the_only_witness_of_a_write_does_not_vote() {
    for restarts in [true, false] {
        run_scenario(Setup::plain(3), async |test| {
            let (witness, lagging) = (test.followers[0], test.followers[1]);
            wait(2000).await;
            copies::take(witness);
            if restarts {
                cluster::kill(witness, CrashKind::Killed, Duration::ZERO);
            } else {
                test.put(test.leader, "filler", format!("{:2000}", "")).await.unwrap();
            }
            wait(2500).await;
            inject(&[lagging], Kind::crash(CrashKind::PowerCut)).await;
            test.put(test.leader, "key", "acknowledged").await.unwrap();
            inject(&[test.leader], Kind::Pause).await;
            assert!(copies::put_back(witness, Duration::ZERO));
            cluster::heal(lagging);
            wait(15_000).await;
            assert_eq!(reached(Path::OlderCopyNoticed), 1);
            assert!(test.read(lagging, "key", false).await.is_err());
            test.heal().await;
            test.assert_everywhere("key", "acknowledged").await;
            assert_eq!((reached(Path::RepairBegun), reached(Path::RepairFinished)), (0, 1));
        });
    }
}

/// The older copy has forgotten its vote for a new leader, and would let the deposed leader commit.
#[test]
fn an_older_copy_does_not_follow_a_leader_that_no_quorum_of_others_confirms() {
    run_scenario(Setup::plain(3), async |test| {
        let (copied, other) = (test.followers[0], test.followers[1]);
        wait(2000).await;
        copies::take(copied);
        cluster::kill(copied, CrashKind::Killed, Duration::ZERO);
        wait(2500).await;
        let applied = || cluster::node(copied).and_then(|node| node.engine().applied().last);
        let before = applied();
        inject(&[other], Kind::Partition(Cut::Both)).await;
        assert!(copies::put_back(copied, Duration::ZERO));
        until("it is noticed", || reached(Path::OlderCopyNoticed) == 1).await;
        assert!(test.put(test.leader, "key", "in doubt").await.is_err());
        assert!(applied().is_none_or(|now| now.index() < before.unwrap().index()));
        test.heal().await;
    });
}
