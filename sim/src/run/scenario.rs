//! The scenario that every seed runs, in four phases: faults, a minimal quorum, recovery, and a final power cut.

use std::time::Duration;

use futures_util::future::join_all;
use quorate_log::proto::raft::{MemberInfo, MemberRecord};
use quorate_rt::task::{unless, within};

use super::plan::{FAULT_PHASE_DURATION, Plan};
use super::recovery::{RETRY_PAUSE, every_member_serves, heal_everything, serves};
use super::{Outcome, declare_faults_ended, extra_scenarios, simulate};
use crate::cluster::{Clients, member_hosts};
use crate::consul::ConsulWorkload;
use crate::discovery::{DiscoveryWorkload, dns};
use crate::env::Host;
use crate::env::network::End;
use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::faults::kinds::{CrashKind, Cut, Fault, Kind, Victims};
use crate::faults::operator::Operator;
use crate::faults::{damage, operator};
use crate::journal::Path;
use crate::keys::races;
use crate::leases::workload::TTL_SECONDS_MAX;
use crate::probes::RECOVERY_MAX;
use crate::services::ServicesWorkload;
use crate::workload::Workload;
use crate::zookeeper::ZooKeeperClients;
use crate::{auth, backup, cluster, journal, leaks, locks, status};

/// Runs the plan, and then the scenarios that its seed has on clusters of their own.
pub fn run(plan: Plan) -> Outcome {
    let mut outcome = run_phases(plan);
    extra_scenarios::add_to(&mut outcome);
    outcome
}

fn run_phases(plan: Plan) -> Outcome {
    simulate(plan, |plan, workload| async move {
        let injections = plan.faults.iter().map(async |(_, fault)| {
            pause_for(fault.at.saturating_sub(elapsed())).await;
            unless(read_while_vulnerable(fault, &workload), fault.inject()).await;
        });
        let has_dns = plan.setup.node.dns.is_some();
        let others = (
            plan.has_locks.then(locks::start),
            plan.has_backups.then(backup::workload::start),
            plan.has_status.then(status::workload::start),
            has_dns.then(dns::start),
            plan.mix.has_auth.then(|| auth::outsiders::start(plan.setup.node.auth.token_ttl)),
        );
        let (mut operator, programs) = (Operator::default(), plan.has_discovery.then(DiscoveryWorkload::start));
        let (services, zookeeper_clients) =
            (plan.has_services.then(ServicesWorkload::start), plan.has_znodes.then(ZooKeeperClients::start));
        let consul = plan.has_consul.then(|| ConsulWorkload::start(plan.mix.has_auth));
        let work =
            async { if plan.setup.spares > 0 { operator.work(&workload).await } else { std::future::pending().await } };
        // Faults that are in force when the fault phase ends stay in force.
        within::<Sim, _>(FAULT_PHASE_DURATION, futures_util::future::join(join_all(injections), work)).await;

        // One voter without disk space blocks all writes, so a quorum cannot tolerate this fault. End it everywhere.
        cluster::hosts().for_each(|host| cluster::disk(host).make_unlimited());
        raise_quota();
        let is_sound = |&host: &Host| member_hosts::member_on(host).is_some() && !cluster::is_damaged(host);
        let mut quorum: Vec<Host> = cluster::hosts().filter(is_sound).collect();
        let has_sound_quorum = operator.is_quorum(&quorum);
        if has_sound_quorum {
            dice(|dice| dice.shuffle(&mut quorum));
            while operator.is_quorum(&quorum[1..]) {
                quorum.remove(0);
            }
            minimal_quorum_phase(&workload, &quorum).await;
        } else if !damage::copies_are_left() || operator.may_yet_remove_a_member() {
            return safety_only_phase().await;
        }
        drop(others);
        recovery_phase(&workload, &plan, programs, services, zookeeper_clients, consul).await;
        if has_dns {
            dns::every_member_answers().await;
        }
        leaks::await_nothing_held().await;
        if !has_sound_quorum {
            journal::reach(Path::ReturnedWithoutQuorum);
        }

        journal::note(None, "the power goes everywhere");
        cluster::hosts().for_each(|host| cluster::kill(host, CrashKind::PowerCut, Duration::ZERO));
        every_member_serves(&workload).await;
    })
}

/// Runs the clients that aim reads at this fault, if any. Never returns.
async fn read_while_vulnerable(fault: &Fault, workload: &Workload<Clients>) {
    match (fault.kind, fault.victims) {
        _ if workload.mix.register_clients == 0 => std::future::pending().await,
        (Kind::Partition(_), Victims::FromLeader(bits)) if bits & 1 == 1 => races::read_from_old_leader(workload).await,
        (Kind::LinkFaults(link), _) if !(link.jitter + link.lag).is_zero() => races::read_after_writes(workload).await,
        _ => std::future::pending().await,
    }
}

/// Restarts the members that have a small quota with the default one, since the later phases have to write.
fn raise_quota() {
    let default = quorate_node::Config::default().quota_bytes;
    for host in cluster::hosts() {
        if cluster::machine(host, |machine| std::mem::replace(&mut machine.node_config.quota_bytes, default)) < default
        {
            cluster::kill(host, CrashKind::Killed, Duration::ZERO);
        }
    }
}

/// Ends a run in which no quorum is undamaged, and data may be lost. Only safety is required, and the clients keep testing it.
async fn safety_only_phase() {
    journal::note(None, "faults heal, but no quorum is undamaged");
    heal_everything();
    pause_for(Duration::from_secs(5)).await;
}

async fn minimal_quorum_phase(workload: &Workload<Clients>, quorum: &[Host]) {
    journal::note(None, format!("faults heal for members {quorum:?} alone"));
    let others: Vec<Host> = cluster::hosts().filter(|host| !quorum.contains(host)).collect();
    for &host in &others {
        let kinds = [Kind::crash(CrashKind::PowerCut), Kind::Pause, Kind::DiskStall];
        let cuts =
            [Cut::Both, Cut::InboundBlocked, Cut::OutboundBlocked, Cut::Bridged, Cut::HalfOpen].map(Kind::Partition);
        let kind = dice(|dice| dice.pick(&[&kinds[..], &cuts].concat()));
        let fault = Fault { at: elapsed(), lasts: RECOVERY_MAX, victims: Victims::host(host), kind };
        within::<Sim, _>(Duration::ZERO, fault.inject()).await;
    }
    cluster::with(|cluster| cluster.network.heal(|end| !matches!(end, End::Member(host) if others.contains(&host))));
    quorum.iter().for_each(|&host| cluster::heal(host));

    // Any member of the quorum may serve: a leader outside it may keep leading while it reaches only some of them.
    let attempts = quorum.iter().map(|&host| Box::pin(serves(workload, host)));
    match within::<Sim, _>(RECOVERY_MAX, futures_util::future::select_all(attempts)).await {
        Some(_) if others.is_empty() => {}
        Some(_) => journal::reach(Path::QuorumAloneServed),
        None => {
            journal::violate("liveness", format!("the sound quorum {quorum:?} did not serve within {RECOVERY_MAX:?}"))
        }
    }
}

async fn recovery_phase(
    workload: &Workload<Clients>,
    plan: &Plan,
    programs: Option<DiscoveryWorkload>,
    mut services: Option<ServicesWorkload>,
    zookeeper_clients: Option<ZooKeeperClients>,
    consul: Option<ConsulWorkload>,
) {
    journal::note(None, "all faults heal");
    programs.iter().for_each(DiscoveryWorkload::end_faults);
    services.iter().for_each(ServicesWorkload::end_faults);
    zookeeper_clients.iter().for_each(ZooKeeperClients::end_faults);
    consul.iter().for_each(ConsulWorkload::end_faults);
    heal_everything();
    let _disarming = (plan.setup.spares > 0).then(|| operator::keep_disarming(workload.clone()));
    let ((), revision) = futures_util::future::join(workload.finish_calls(), every_member_serves(workload)).await;
    let since = elapsed();
    if within::<Sim, _>(RECOVERY_MAX, workload.watches_reach(revision)).await.is_none() {
        journal::violate("liveness", format!("a watch did not reach revision {revision} within {RECOVERY_MAX:?}"));
    }
    if let Some(zookeeper_clients) = &zookeeper_clients {
        zookeeper_clients.finish().await;
    }
    if plan.mix.lease_clients > 0 || zookeeper_clients.is_some() {
        pause_for((since + Duration::from_secs(TTL_SECONDS_MAX + 2)).saturating_sub(elapsed())).await;
    }
    members_settle().await;
    if let Some(programs) = programs {
        programs.converge(workload).await;
    }
    if let Some(services) = &mut services {
        services.converge(workload).await;
    }
    if let Some(consul) = consul {
        consul.converge().await;
    }
    if plan.has_status {
        status::workload::await_clean_status().await;
    }
    declare_faults_ended(since);
    workload.end_watches();
}

/// Waits until every removed member has stopped, and every member that was added as a voter has been promoted.
pub async fn members_settle() {
    let is_unsettled = |&host: &Host| match (
        member_hosts::member_on(host),
        cluster::machine(host, |machine| (machine.vacant, machine.wiped)),
    ) {
        (_, (_, true)) => false,
        (Some(member), _) => member.learner && member.to_promote,
        // A member that was removed before it reached the cluster has no peer to tell it so.
        (None, (vacant, _)) => {
            !vacant && cluster::disk(host).stored_record().is_some_and(|record| knows_a_member(&record))
        }
    };
    let deadline = elapsed() + RECOVERY_MAX;
    while let Some(host) = cluster::hosts().find(is_unsettled) {
        if elapsed() > deadline {
            return journal::violate("liveness", format!("member {host} has been neither promoted nor stopped"));
        }
        member_hosts::finish_move(host);
        pause_for(RETRY_PAUSE).await;
    }
}

/// Whether the record names a member that still exists and has its data. Only such a member can tell a
/// removed member of its removal.
fn knows_a_member(record: &MemberRecord) -> bool {
    let is_there = |known: &MemberInfo| {
        let host = member_hosts::host_of(known).filter(|&host| !cluster::machine(host, |machine| machine.wiped));
        host.and_then(member_hosts::member_on)
            .is_some_and(|member| (member.id(), &member.peer_urls) == (known.id(), &known.peer_urls))
    };
    record.membership.iter().flat_map(|membership| &membership.members).any(is_there)
}
