//! Membership changes one voter at a time, any leader completes a change that another began, and no
//! removed member comes back.

pub(crate) mod releases;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use quorate_engine::fault::Fault;
use quorate_log::MemberId;
use quorate_log::proto::raft::MemberInfo;
use quorate_rt::{Lane, Transport};
use quorate_sim::cluster::member_hosts;
use quorate_sim::cluster::member_hosts::peer_url;
use quorate_sim::env::Host;
use quorate_sim::env::runtime::{elapsed, on_host};
use quorate_sim::env::warnings;
use quorate_sim::faults::kinds::{CrashKind, Cut, Kind};
use quorate_sim::journal::{Path, reached};
use quorate_sim::run::plan::Setup;
use quorate_sim::run::recovery::serves;
use quorate_sim::workload::{Answer, Call, Failure};
use quorate_sim::{Plan, cluster, journal, simulate};
use quorate_state::proto::etcd::{MemberAddRequest, MemberRemoveRequest, MemberUpdateRequest, MoveLeaderRequest};

use crate::support::{REST_OF_RUN, TestCluster, inject, is_timeout, run_scenario, until, wait};

const SPARE: Host = 3;

fn three_and_a_spare() -> Setup {
    Setup { spares: 1, ..Setup::plain(4) }
}

fn id_of(host: Host) -> MemberId {
    cluster::machine(host, |machine| machine.member_id)
}

fn is_vacant(host: Host) -> bool {
    cluster::machine(host, |machine| machine.vacant)
}

impl TestCluster {
    async fn add(&self, through: Host, url: String) {
        self.call(through, Call::Add(MemberAddRequest { peer_ur_ls: vec![url], is_learner: false })).await.unwrap();
    }

    async fn add_voter(&self, through: Host, host: Host) {
        self.add(through, peer_url(host, 0)).await;
        until("it is promoted", || member_hosts::voters().contains(&host)).await;
    }

    async fn remove(&self, through: Host, host: Host) -> Result<Answer, Failure> {
        self.call(through, Call::Remove(MemberRemoveRequest { id: id_of(host).0 })).await
    }

    async fn move_leader(&self, to: Host) -> Result<Answer, Failure> {
        self.call(cluster::leader().unwrap(), Call::MoveLeader(MoveLeaderRequest { target_id: id_of(to).0 })).await
    }
}

#[test]
fn a_mistyped_url_costs_a_sole_member_nothing() {
    run_scenario(Setup::plain(1), async |sim| {
        sim.add(0, "http://hots:2380".to_owned()).await;
        wait(5000).await;
        cluster::kill(0, CrashKind::PowerCut, Duration::ZERO);
        sim.heal().await;
        assert_eq!((member_hosts::membership().members.len(), member_hosts::membership().voters().count()), (2, 1));
    });
}

#[test]
fn the_next_leader_promotes_a_member_that_the_last_one_added() {
    run_scenario(three_and_a_spare(), async |sim| {
        sim.put(sim.leader, "key", "older than the member").await.unwrap();
        sim.add(sim.followers[0], peer_url(SPARE, 0)).await;
        inject(&[sim.leader], Kind::crash(CrashKind::PowerCut)).await;
        until("it is promoted", || member_hosts::voters().len() == 4).await;
        assert_eq!(sim.read(SPARE, "key", false).await, Ok(Some("older than the member".into())));
    });
}

/// Regression: the leader waited for the timeout of an append that the new member had dropped before it joined.
#[test]
fn a_new_member_catches_up_at_once_however_large_the_first_append() {
    run_scenario(Setup { largest_item_bytes: 2 << 20, ..three_and_a_spare() }, async |sim| {
        sim.put(sim.leader, "key", vec![b'x'; 1 << 20]).await.unwrap();
        sim.add(sim.leader, peer_url(SPARE, 0)).await;
        wait(2000).await;
        assert_eq!(member_hosts::voters().len(), 4);
    });
}

#[test]
fn a_member_that_slept_through_the_changes_follows_a_leader_that_it_has_never_heard_of() {
    run_scenario(three_and_a_spare(), async |sim| {
        let (sleeper, other) = (sim.followers[0], sim.followers[1]);
        inject(&[sleeper], Kind::crash(CrashKind::Killed)).await;
        sim.add_voter(sim.leader, SPARE).await;
        sim.remove(SPARE, sim.leader).await.unwrap();
        let moved = MemberUpdateRequest { id: id_of(SPARE).0, peer_ur_ls: vec![peer_url(SPARE, 1)] };
        sim.call(other, Call::Update(moved)).await.unwrap();
        sim.put(SPARE, "key", "missed").await.unwrap();
        inject(&[other], Kind::crash(CrashKind::PowerCut)).await;
        cluster::kill(SPARE, CrashKind::PowerCut, Duration::ZERO);
        cluster::heal(sleeper);
        serves(&sim.workload, sleeper).await;
        assert_eq!(sim.read(sleeper, "key", true).await, Ok(Some("missed".into())));
    });
}

#[test]
fn a_leader_asked_to_remove_itself_says_that_it_has_and_stops() {
    run_scenario(Setup::plain(3), async |sim| {
        sim.remove(sim.leader, sim.leader).await.unwrap();
        until("it has stopped", || is_vacant(sim.leader)).await;
        sim.put(sim.followers[0], "key", "after").await.unwrap();
        sim.assert_everywhere("key", "after").await;
    });
}

#[test]
fn a_member_that_was_removed_while_away_stops_when_it_returns() {
    run_scenario(Setup::plain(3), async |sim| {
        inject(&sim.followers[..1], Kind::crash(CrashKind::PowerCut)).await;
        // The member's peer URL changes too, so its own log lacks the address at which it can be answered.
        let moved =
            MemberUpdateRequest { id: id_of(sim.followers[0]).0, peer_ur_ls: vec![peer_url(sim.followers[0], 1)] };
        sim.call(sim.leader, Call::Update(moved)).await.unwrap();
        wait(100).await;
        sim.remove(sim.leader, sim.followers[0]).await.unwrap();
        [sim.leader, sim.followers[1]]
            .into_iter()
            .for_each(|host| cluster::kill(host, CrashKind::PowerCut, Duration::ZERO));
        assert_eq!(reached(Path::RemovedMemberStopped), 0);
        sim.heal().await;
        until("it has stopped", || is_vacant(sim.followers[0])).await;
    });
}

#[test]
fn a_member_that_was_moved_and_removed_while_cut_off_stops_once_it_has_its_new_flags() {
    run_scenario(Setup::plain(3), async |sim| {
        let host = sim.followers[0];
        inject(&[host], Kind::Partition(Cut::Both)).await;
        let moved = MemberUpdateRequest { id: id_of(host).0, peer_ur_ls: vec![peer_url(host, 1)] };
        sim.call(sim.leader, Call::Update(moved)).await.unwrap();
        wait(100).await;
        sim.remove(sim.leader, host).await.unwrap();
        sim.heal().await;
        member_hosts::finish_move(host);
        until("it has stopped", || is_vacant(host)).await;
    });
}

#[test]
fn neither_a_member_nor_the_leadership_is_given_up_in_favour_of_a_member_that_is_down() {
    run_scenario(Setup::plain(3), async |sim| {
        inject(&sim.followers[..1], Kind::Partition(Cut::Both)).await;
        wait(1500).await;
        let refused = sim.remove(sim.leader, sim.followers[1]).await;
        assert_eq!(refused.unwrap_err(), Failure::Unknown("etcdserver: unhealthy cluster".into()));
        let refused = sim.move_leader(sim.followers[0]).await;
        assert_eq!(refused.unwrap_err(), Failure::Refused("etcdserver: bad leader transferee".into()));
        sim.move_leader(sim.followers[1]).await.unwrap();
        assert_eq!((cluster::leader(), member_hosts::voters().len()), (Some(sim.followers[1]), 3));
    });
}

/// Regression: two members that were both to be removed passed the leadership back and forth, and nothing committed.
#[test]
fn a_new_leader_leads_for_a_while_before_it_gives_way_to_its_own_removal() {
    run_scenario(Setup::plain(3), async |sim| {
        let (successor, asked_at) = (sim.followers[0], elapsed());
        sim.move_leader(successor).await.unwrap();
        sim.remove(sim.leader, successor).await.unwrap();
        assert!(elapsed() - asked_at >= Duration::from_millis(500));
    });
}

#[test]
fn a_wiped_member_is_replaced_at_its_own_address() {
    run_scenario(Setup::plain(3), async |sim| {
        let wiped = sim.followers[0];
        sim.put(sim.leader, "key", "kept").await.unwrap();
        inject(&[wiped], Kind::Wipe).await;
        cluster::heal(wiped);
        until("it is refused", || reached(Path::WipedRefused) > 0).await;
        sim.remove(sim.leader, wiped).await.unwrap();
        sim.add_voter(sim.leader, wiped).await;
        inject(&[sim.leader], Kind::crash(CrashKind::PowerCut)).await;
        serves(&sim.workload, wiped).await;
        assert_eq!(sim.read(wiped, "key", false).await, Ok(Some("kept".into())));
    });
}

/// The wiped member's flags still say that it founds a cluster of one, which needs no other vote.
#[test]
fn the_wiped_founder_of_a_cluster_that_has_grown_never_serves() {
    run_scenario(Setup { spares: 2, ..Setup::plain(3) }, async |sim| {
        sim.add_voter(0, 1).await;
        sim.add_voter(0, 2).await;
        sim.move_leader(1).await.unwrap();
        let founding = cluster::machine(0, |machine| machine.config.clone());
        inject(&[0], Kind::Wipe).await;
        cluster::machine(0, |machine| machine.config = founding);
        wait(2000).await;
        cluster::heal(0);
        until("it is refused", || reached(Path::WipedRefused) == 1).await;
        inject(&[0], Kind::Partition(Cut::Both)).await;
        until("it has remembered that", || reached(Path::WipedRefused) == 3).await;
        assert_eq!(cluster::disk(0).stored_record().unwrap().vote, None);
    });
}

#[test]
fn a_forced_cluster_keeps_the_whole_log_grows_again_and_shuts_its_old_members_out() {
    run_scenario(three_and_a_spare(), async |sim| {
        let (survivor, old) = (sim.followers[0], sim.followers[1]);
        inject(&[old], Kind::crash(CrashKind::PowerCut)).await;
        // The survivor has this write on disk, but does not know yet that it is committed.
        sim.put(sim.leader, "key", "last word").await.unwrap();
        inject(&[sim.leader], Kind::crash(CrashKind::PowerCut)).await;
        journal::with(|journal| journal.consensus.members.forced = true);
        cluster::machine(survivor, |machine| machine.config.force_new_cluster = true);
        cluster::kill(survivor, CrashKind::PowerCut, Duration::ZERO);
        serves(&sim.workload, survivor).await;
        cluster::machine(survivor, |machine| machine.config.force_new_cluster = false);
        assert_eq!(member_hosts::voters(), [survivor]);

        cluster::heal(old);
        sim.add_voter(survivor, SPARE).await;
        cluster::kill(survivor, CrashKind::PowerCut, Duration::ZERO);
        serves(&sim.workload, survivor).await;
        sim.assert_everywhere("key", "last word").await;
        assert!(is_timeout(&sim.read(old, "key", true).await));
    });
}

/// Regression: a removal raced with a leadership transfer. The one remaining voter still had a quorum, and so stayed in
/// the transfer for ever.
#[test]
fn a_leader_whose_successor_has_been_removed_serves_again() {
    run_scenario(Setup::plain(3), async |sim| {
        let successor = id_of(sim.followers[1]);
        for &host in &sim.followers {
            sim.remove(sim.leader, host).await.unwrap();
        }
        let node = cluster::node(sim.leader).unwrap();
        assert_eq!(node.engine().transfer_leadership_to(successor, Duration::from_secs(1)).await, None);
        sim.put(sim.leader, "k", "after").await.unwrap();
    });
}

#[test]
fn a_member_may_change_its_name_and_does_not_start_on_anothers_folder() {
    run_scenario(Setup::plain(3), async |test| {
        let (host, other) = (test.followers[0], test.followers[1]);
        cluster::machine(host, |machine| machine.config.name = "renamed".to_owned());
        cluster::kill(host, CrashKind::Killed, Duration::ZERO);
        test.heal().await;

        let (config, node_config) =
            cluster::machine(host, |machine| (machine.config.clone(), machine.node_config.clone()));
        let (disk, transport) = (Arc::new(cluster::disk(other).copy()), Arc::new(NoPeers));
        let started = on_host(Some(host), cluster::launch_member(node_config, config, disk, transport)).await;
        assert!(matches!(started, Err(Fault::OtherMember(name)) if name == format!("member{other}")));
    });
}

struct NoPeers;

impl Transport for NoPeers {
    fn send(&self, _: &MemberInfo, _: Lane, _: Bytes) -> bool {
        false
    }
}

/// Regression: such a founder reported only that no quorum was reachable, while the cluster ran.
#[test]
fn a_founder_that_starts_after_all_others_were_removed_says_how_to_replace_it() {
    let outcome = simulate(Plan::bare(0, Setup { spares: 2, ..Setup::plain(5) }), async |_, workload| {
        cluster::kill(2, CrashKind::Killed, REST_OF_RUN);
        serves(&workload, 0).await;
        let sim = TestCluster { workload, leader: 0, followers: Vec::new() };
        for (new, founder) in [(3, 0), (4, 1)] {
            sim.add_voter(1, new).await;
            sim.remove(new, founder).await.unwrap();
        }
        cluster::heal(2);
        let ((), logged) = warnings::during(wait(5000)).await;
        assert!(logged.contains("remove this member too, and add it again"), "{logged}");
        sim.remove(3, 2).await.unwrap();
        sim.add_voter(3, 2).await;
        serves(&sim.workload, 2).await;
    });
    outcome.assert_clean();
}
