//! A scenario for the promises that faults would excuse: a healthy cluster fails no call, drops no client and holds no
//! election, and the loss of its leader is only a short pause.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use quorate_remote::zookeeper::Connection;
use quorate_rt::Dial;
use quorate_rt::task::within;
use quorate_state::proto::etcd::{MoveLeaderRequest, PutRequest};
use quorate_state::zookeeper::wire::Hello;

use crate::cluster::link::client_url;
use crate::cluster::{self, Clients};
use crate::dice::Dice;
use crate::env::Host;
use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::faults::kinds::CrashKind;
use crate::journal::{self, Path};
use crate::probes::client_of;
use crate::run::plan::{Plan, Setup};
use crate::run::recovery::every_member_serves;
use crate::run::{Outcome, simulate};
use crate::workload::{Call, Failure, Mix, Operation, Workload};
use crate::zookeeper::SimDial;

const HEALTHY_TIME: Duration = Duration::from_secs(5);
/// Most calls on a healthy cluster take a few round trips and syncs. One that waits for a heartbeat takes longer.
const USUAL_CALL_TIME_MAX: Duration = Duration::from_millis(40);
/// The simulator delays some work on other threads, and one call can meet several such delays.
const CALL_TIME_MAX: Duration = Duration::from_millis(400);
const REST_OF_RUN: Duration = Duration::from_secs(3600);
/// The paths that only a fault should lead to.
const FAULT_PATHS: [Path; 5] =
    [Path::SnapshotInstall, Path::LogTruncation, Path::ForwardedRetry, Path::DuplicateProposal, Path::StepDown];

/// How a leader is lost.
#[derive(Clone, Copy, Debug)]
enum Loss {
    Moved,
    Stopped,
    Killed,
    PowerCut,
    DiskHangs,
}

pub fn serve_and_lose_the_leader(seed: u64) -> Outcome {
    let mut setup = Setup::plain(Dice::new(seed).pick(&[3, 3, 4, 5]));
    (setup.limits.snapshot_commands, setup.node.request_bytes_max) = (50, crate::workload::grammar::REQUEST_BYTES_MAX);
    let mix = Mix { register_clients: 2, watch_clients: 1, lease_clients: 1, drawing_clients: 1, ..Mix::NONE };
    simulate(Plan { mix, ..Plan::bare(seed, setup) }, async |_, workload| {
        every_member_serves(&workload).await;
        stay_healthy(&workload).await.unwrap_or_else(|problem| journal::violate("steady service", problem));
        let loss = dice(|dice| dice.pick(&[Loss::Moved, Loss::Stopped, Loss::Killed, Loss::PowerCut, Loss::DiskHangs]));
        match lose_leader(&workload, loss).await {
            Ok(()) => journal::reach(Path::LeaderReplacedInTime),
            Err(problem) => journal::violate("short pause", format!("{loss:?}: {problem}")),
        }
    })
}

fn leader_and_term() -> Option<(Host, u64)> {
    let host = cluster::leader()?;
    Some((host, cluster::member_process(host)?.leading_term()?.0))
}

/// The calls that have begun since that time and have ended.
fn calls_since(workload: &Workload<Clients>, since: Duration) -> impl Iterator<Item = Operation> {
    workload.history().operations.into_iter().filter(move |call| call.began >= since && call.ended > call.began)
}

fn has_failed(call: &Operation) -> bool {
    match &call.result {
        Err(Failure::Refused(reason)) => {
            ["no leader", "too many requests", "refused"].iter().any(|it| reason.ends_with(it))
        }
        result => result.is_err(),
    }
}

async fn stay_healthy(workload: &Workload<Clients>) -> Result<(), String> {
    let (since, leadership, counts) = (elapsed(), leader_and_term(), FAULT_PATHS.map(journal::reached));
    if let Some(ended) = within::<Sim, _>(HEALTHY_TIME, hold_a_session()).await {
        return Err(format!("an idle ZooKeeper client lost its connection: {ended}"));
    }
    let calls = Vec::from_iter(calls_since(workload, since));
    let slow_calls = calls.iter().filter(|call| call.ended > call.began + USUAL_CALL_TIME_MAX).count();
    if let Some(call) = calls.iter().find(|call| has_failed(call) || call.ended > call.began + CALL_TIME_MAX) {
        return Err(format!("a healthy cluster gave {call}"));
    } else if slow_calls > calls.len() / 5 {
        return Err(format!("on a healthy cluster, {slow_calls} of {} calls were slow", calls.len()));
    } else if let Some((path, _)) =
        FAULT_PATHS.iter().zip(counts).find(|&(&path, count)| journal::reached(path) > count)
    {
        return Err(format!("a healthy cluster has had this: {}", path.name()));
    }
    (leader_and_term() == leadership).then_some(()).ok_or_else(|| "a healthy cluster has held an election".to_owned())
}

/// Opens a session that only pings, for several times its timeout. Returns why the connection has ended.
async fn hold_a_session() -> String {
    let server = client_url(dice(|dice| dice.below(cluster::hosts().len())));
    let hello = Hello { password: vec![0; 16].into(), timeout_ms: 1000, ..Hello::default() };
    let hold = async { Connection::<Sim>::open(Arc::new(SimDial).dial(server).await?, &hello).await?.next().await };
    format!("{:?}", hold.await)
}

async fn lose_leader(workload: &Workload<Clients>, loss: Loss) -> Result<(), String> {
    let (since, old) = (elapsed(), cluster::leader().ok_or("nobody leads")?);
    let other = (old + 1 + dice(|dice| dice.below(cluster::hosts().len() - 1))) % cluster::hosts().len();
    let timing = cluster::machine(old, |machine| machine.config.timing);
    let time_limit = match loss {
        // An ordinary election begins no sooner than this, so these need a transfer or a fast failover.
        Loss::Moved | Loss::Stopped | Loss::Killed => timing.election - timing.heartbeat,
        Loss::PowerCut => 3 * timing.election,
        Loss::DiskHangs => 7 * timing.election,
    };
    let strike = async {
        match loss {
            Loss::Moved => {
                let request = MoveLeaderRequest { target_id: cluster::machine(other, |machine| machine.member_id.0) };
                return client_of(workload, old).call(Call::MoveLeader(request)).await.map(drop);
            }
            Loss::Stopped => cluster::stop(old, REST_OF_RUN),
            Loss::Killed => cluster::kill(old, CrashKind::Killed, REST_OF_RUN),
            Loss::PowerCut => cluster::kill(old, CrashKind::PowerCut, REST_OF_RUN),
            Loss::DiskHangs => cluster::disk(old).condition(|condition| condition.stalled += 1),
        }
        Ok(())
    };
    let write_through_successor = async {
        while cluster::leader().is_none_or(|leader| leader == old) {
            pause_for(Duration::from_millis(5)).await;
        }
        let mut client = client_of(workload, other);
        let put = PutRequest { key: "probe".into(), value: client.fresh_value(), ..PutRequest::default() };
        client.call(Call::Put(put)).await.map(drop)
    };
    match within::<Sim, _>(time_limit, join(strike, write_through_successor)).await {
        Some((Ok(()), Ok(()))) => pause_for(timing.election).await,
        outcome => return Err(format!("no successor served within {time_limit:?}: {outcome:?}")),
    }
    let failed = calls_since(workload, since).find(|call| call.member != old && has_failed(call));
    failed.map_or(Ok(()), |call| Err(format!("the election was an error to {call}")))
}
