//! The story of every seed: a storm of faults, a bare quorum, calm, and a last power cut.

use std::time::Duration;

use futures_util::future::join_all;
use quorate::core::Revision;
use quorate::core::proto::etcd::{HashKvRequest, PutRequest, RangeRequest};
use quorate::engine::task::within;

use crate::cluster::{self, Clients, Death};
use crate::env::Host;
use crate::env::network::End;
use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::faults::{Cut, Fault, Kind, Victims};
use crate::journal::{self, Path};
use crate::plan::{Plan, STORM};
use crate::run::{Outcome, declare_calm, simulate};
use crate::workload::leases::TTL_SECONDS_MAX;
use crate::workload::{Call, Client, Workload};

/// Once a quorum is sound, the cluster serves within this time. It allows for a leader with a hung disk to give way,
/// for a few split elections, and for a member to fetch a snapshot.
pub const RECOVERY_MAX: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub fn run(plan: Plan) -> Outcome {
    simulate(plan, |plan, workload| async move {
        let strikes = plan.faults.iter().map(async |(_, fault)| {
            pause_for(fault.at.saturating_sub(elapsed())).await;
            fault.strike().await;
        });
        // Faults that are in force when the storm ends stay in force.
        within::<Sim, _>(STORM, futures_util::future::join(join_all(strikes), std::future::pending::<()>())).await;

        let mut sound: Vec<Host> = cluster::hosts().filter(|&host| !cluster::is_damaged(host)).collect();
        let quorum = plan.setup.members / 2 + 1;
        if sound.len() < quorum {
            return without_a_sound_quorum().await;
        }
        dice(|dice| dice.shuffle(&mut sound));
        bare_quorum(&workload, &sound[..quorum]).await;
        calm(&workload, plan.mix.lease_clients > 0).await;

        journal::note(None, "the power goes everywhere");
        cluster::hosts().for_each(|host| cluster::kill(host, Death::PowerCut, Duration::ZERO));
        every_member_serves(&workload).await;
    })
}

/// Nothing is owed but safety, which the clients go on testing.
async fn without_a_sound_quorum() {
    journal::note(None, "faults heal, but no quorum is undamaged");
    heal_everything();
    pause_for(Duration::from_secs(5)).await;
}

async fn bare_quorum(workload: &Workload<Clients>, quorum: &[Host]) {
    journal::note(None, format!("faults heal for members {quorum:?} alone"));
    let others: Vec<Host> = cluster::hosts().filter(|host| !quorum.contains(host)).collect();
    for &host in &others {
        let kinds = [Kind::crash(Death::PowerCut), Kind::Pause, Kind::DiskStall];
        let cuts = [Cut::Both, Cut::Deaf, Cut::Mute, Cut::Bridged, Cut::HalfOpen].map(Kind::Partition);
        let kind = dice(|dice| dice.pick(&[&kinds[..], &cuts].concat()));
        let fault = Fault { at: elapsed(), lasts: RECOVERY_MAX, victims: Victims::host(host), kind };
        within::<Sim, _>(Duration::ZERO, fault.strike()).await;
    }
    cluster::with(|cluster| cluster.network.heal(|end| !matches!(end, End::Member(host) if others.contains(&host))));
    quorum.iter().for_each(|&host| cluster::heal(host));

    // Through any of them: a leader outside may go on leading by way of only some.
    let attempts = quorum.iter().map(|&host| Box::pin(serves(workload, host)));
    match within::<Sim, _>(RECOVERY_MAX, futures_util::future::select_all(attempts)).await {
        Some(_) if others.is_empty() => {}
        Some(_) => journal::reach(Path::QuorumAloneServed),
        None => {
            journal::violate("liveness", format!("the sound quorum {quorum:?} did not serve within {RECOVERY_MAX:?}"))
        }
    }
}

async fn calm(workload: &Workload<Clients>, with_leases: bool) {
    journal::note(None, "all faults heal");
    heal_everything();
    let ((), revision) = futures_util::future::join(workload.quieten(), every_member_serves(workload)).await;
    let since = elapsed();
    if within::<Sim, _>(RECOVERY_MAX, workload.watches_reach(revision)).await.is_none() {
        journal::violate("liveness", format!("a watch did not reach revision {revision} within {RECOVERY_MAX:?}"));
    }
    if with_leases {
        pause_for((since + Duration::from_secs(TTL_SECONDS_MAX + 2)).saturating_sub(elapsed())).await;
    }
    declare_calm(since);
    workload.end_watches();
}

pub fn heal_everything() {
    cluster::with(|cluster| cluster.network.heal(|_| true));
    cluster::hosts().for_each(cluster::heal);
}

/// Has each member that still has its folder take a write, and show all its keys and its hash for the checkers to
/// judge. Returns the revision of the last write.
pub async fn every_member_serves(workload: &Workload<Clients>) -> Revision {
    let hosts: Vec<Host> = cluster::hosts().filter(|&host| !cluster::machine(host, |machine| machine.wiped)).collect();
    let all_served = within::<Sim, _>(RECOVERY_MAX, async {
        let revision = join_all(hosts.iter().map(|&host| serves(workload, host))).await.into_iter().max().unwrap_or(0);
        join_all(hosts.iter().map(|&host| shows_everything(workload, host, revision))).await;
        revision
    });
    all_served.await.unwrap_or_else(|| {
        journal::violate("liveness", format!("with no fault in force, a member did not serve within {RECOVERY_MAX:?}"));
        0
    })
}

pub fn client_of(workload: &Workload<Clients>, host: Host) -> Client<Clients> {
    let mut client = workload.client(dice(|dice| dice.roll()));
    client.member = host;
    client
}

pub fn everything() -> RangeRequest {
    RangeRequest { key: vec![0].into(), range_end: vec![0].into(), ..RangeRequest::default() }
}

/// Tries until a write and then a linearizable read succeed on `host`.
pub async fn serves(workload: &Workload<Clients>, host: Host) -> Revision {
    let mut client = client_of(workload, host);
    loop {
        let put = PutRequest { key: "probe".into(), value: client.fresh_value(), ..PutRequest::default() };
        let read = RangeRequest { key: put.key.clone(), ..RangeRequest::default() };
        if let Ok(written) = client.call(Call::Put(put)).await
            && client.call(Call::Range(read)).await.is_ok()
        {
            return written.header().revision;
        }
        pause_for(RETRY_PAUSE).await;
    }
}

async fn shows_everything(workload: &Workload<Clients>, host: Host, revision: Revision) {
    let mut client = client_of(workload, host);
    while client.call(Call::Range(everything())).await.is_err()
        || cluster::node(host).is_none_or(|node| node.engine().is_repairing())
    {
        pause_for(RETRY_PAUSE).await;
    }
    client.call(Call::Hash(HashKvRequest { revision })).await.ok();
}
