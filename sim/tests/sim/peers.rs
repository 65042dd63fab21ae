//! Members accept peer messages only from other members, and need no help to authenticate each other.

use std::time::Duration;

use quorate_sim::cluster::member_hosts;
use quorate_sim::cluster::member_hosts::peer_url;
use quorate_sim::faults::kinds::{CrashKind, Kind};
use quorate_sim::run::plan::Setup;
use quorate_sim::run::recovery::{every_member_serves, heal_everything, serves};
use quorate_sim::workload::Call;
use quorate_sim::{Plan, cluster, simulate};
use quorate_state::proto::etcd::{MemberAddRequest, MemberRemoveRequest};

use crate::support::{REST_OF_RUN, inject, run_scenario, until, wait};

fn version_of(host: usize) -> u32 {
    cluster::disk(host).stored_record().unwrap().cluster_version
}

/// Regression: anyone who had seen a frame, or only sent a hello message, could propose, campaign or stop a member.
#[test]
fn an_outsider_who_has_overheard_everything_changes_nothing() {
    for members in [1, 3] {
        run_scenario(Setup::plain(members), async |test| {
            until("all have announced themselves", || cluster::hosts().all(|host| version_of(host) == 2)).await;
            let terms = || {
                Vec::from_iter(cluster::hosts().map(|host| cluster::node(host).unwrap().engine().status().get().term))
            };
            let before = terms();
            inject(&Vec::from_iter(cluster::hosts()), Kind::Forge).await;
            wait(2000).await;
            test.put(test.leader, "key", "after").await.unwrap();
            test.assert_everywhere("key", "after").await;
            assert_eq!(terms(), before);
        });
    }
}

/// Regression: the first to claim a founding member's id was recorded, and the real member was then refused as wiped.
#[test]
fn an_outsider_cannot_take_the_place_of_a_founder_that_has_yet_to_start() {
    for late in 0..3 {
        let script = async |_, workload| {
            cluster::kill(late, CrashKind::PowerCut, REST_OF_RUN);
            let others = Vec::from_iter(cluster::hosts().filter(|&host| host != late));
            for &host in &others {
                serves(&workload, host).await;
                assert!(version_of(host) < 2);
            }
            inject(&others, Kind::Forge).await;
            wait(2000).await;
            heal_everything();
            every_member_serves(&workload).await;
        };
        simulate(Plan::bare(late as u64, Setup::plain(3)), script).assert_clean();
    }
}

#[test]
fn a_member_follows_a_leader_that_has_never_met_any_member_that_it_knows() {
    run_scenario(Setup { spares: 3, ..Setup::plain(6) }, async |test| {
        let sleeper = test.followers[0];
        inject(&[sleeper], Kind::crash(CrashKind::Killed)).await;
        // Each new member replaces an older one, and the last joins after all founding members but one have left.
        for (through, newcomer, leaver) in [(test.leader, 3, test.followers[1]), (3, 4, test.leader), (4, 5, 3)] {
            let add = MemberAddRequest { peer_ur_ls: vec![peer_url(newcomer, 0)], is_learner: false };
            test.call(through, Call::Add(add)).await.unwrap();
            until("it is promoted", || member_hosts::voters().contains(&newcomer)).await;
            wait(500).await;
            let id = cluster::machine(leaver, |machine| machine.member_id);
            test.call(newcomer, Call::Remove(MemberRemoveRequest { id: id.0 })).await.unwrap();
            until("it has stopped", || cluster::machine(leaver, |machine| machine.vacant)).await;
        }
        test.put(5, "key", "missed").await.unwrap();
        inject(&[4], Kind::crash(CrashKind::PowerCut)).await;
        cluster::kill(5, CrashKind::PowerCut, Duration::ZERO);
        cluster::heal(sleeper);
        serves(&test.workload, sleeper).await;
        assert_eq!(test.read(sleeper, "key", true).await, Ok(Some("missed".into())));
    });
}

/// Mixes protocols as a rolling upgrade does. A member on protocol 1 answers no challenge, so it cannot authenticate.
#[test]
fn founders_of_two_releases_meet_and_prove_themselves_once_all_can() {
    for seed in 0..5 {
        let script = async |_, workload| {
            for protocols in [[1, 2, 2], [1, 1, 2], [2, 1, 2], [2, 2, 2]] {
                for (host, protocol) in protocols.into_iter().enumerate() {
                    if cluster::machine(host, |machine| std::mem::replace(&mut machine.config.protocol, protocol))
                        != protocol
                    {
                        cluster::kill(host, CrashKind::Killed, Duration::ZERO);
                        wait(500).await;
                        serves(&workload, host).await;
                    }
                }
                every_member_serves(&workload).await;
                inject(&[0, 1, 2], Kind::Forge).await;
                wait(500).await;
            }
            assert!(cluster::hosts().all(|host| version_of(host) == 2));
            every_member_serves(&workload).await;
        };
        simulate(Plan::bare(seed, Setup::plain(3)), script).assert_clean();
    }
}
