//! Runs the simulator's workload and checkers on real processes, to cover the sockets, files and gRPC that it omits.

mod relay;
mod target;

use std::time::{Duration, Instant};

use quorate_log::membership::InitialCluster;
use quorate_sim::check::applied_changes::{AppliedChanges, Change};
use quorate_sim::check::verdict::judge;
use quorate_sim::dice::Dice;
use quorate_sim::leases::check::LeaseBounds;
use quorate_sim::probes::everything;
use quorate_sim::workload::{Call, History, Mix, Target, Workload};
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{WatchCreateRequest, WatchRequest};
use quorate_state::{Revision, methods};

use self::relay::Relay;
use self::target::RealMembers;
use crate::support::cluster::Cluster;
use crate::support::ports::Port;
use crate::support::requests::{Duplex, WatchStream};
use crate::support::wait::{eventually, in_time, until};

/// How long each fault lasts, which is longer than an election takes.
const FAULT_LASTS: Duration = Duration::from_millis(1800);
const WRITES_BETWEEN_FAULTS: usize = 30;

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillLeader,
    KillAll,
    PauseLeader,
    PauseFollower,
    IsolateLeader,
    DeafenLeader,
    CutLeaderFromOne,
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn real_members_keep_every_guarantee_through_kills_pauses_and_partitions() {
    let (mut cluster, relay) = start_behind_a_relay().await;
    let mut connections = Vec::new();
    for member in cluster.iter() {
        connections.push(member.connect().await);
    }
    let target = RealMembers { connections: connections.into(), began: Instant::now() };
    // No compaction, so that the whole history can be read back at the end.
    let (rest, time_limit) = (Duration::from_millis(100), Duration::from_secs(3));
    let mix = Mix {
        register_clients: 5,
        register_pairs: 3,
        watch_clients: 3,
        lease_clients: 2,
        rest,
        time_limit,
        ..Mix::NONE
    };
    let workload = Workload::start(target.clone(), mix, 1);
    let writes =
        || workload.history().operations.iter().filter(|operation| operation.revision_written().is_some()).count();

    use Fault::*;
    let mut faults = [KillLeader, KillAll, PauseLeader, PauseFollower, IsolateLeader, DeafenLeader, CutLeaderFromOne];
    Dice::new(1).shuffle(&mut faults);
    for fault in faults {
        let wanted = writes() + WRITES_BETWEEN_FAULTS;
        until("more writes", || writes() >= wanted).await;
        inject_fault(fault, &mut cluster, &relay).await;
    }
    in_time("the clients to finish", workload.finish_calls()).await;
    let (mut client, mut revision) = (workload.client(0), 0);
    for member in 0..cluster.len() {
        client.member = member;
        let shown = eventually("all keys", async || client.call(Call::Range(everything())).await.ok()).await;
        revision = shown.header().revision;
    }
    in_time("the watches to catch up", workload.watches_reach(revision)).await;
    workload.end_watches();

    let history = workload.history();
    let truth = read_the_truth(&cluster, &history, target.now()).await;
    let violations: Vec<_> = judge(&history, &truth, &LeaseBounds::default()).iter().map(ToString::to_string).collect();
    assert!(violations.is_empty(), "{violations:#?}");
    assert!(relay.times_held() > 0 && history.operations.iter().any(|operation| operation.result.is_err()));
}

async fn start_behind_a_relay() -> (Cluster, Relay) {
    let (mut cluster, relay) = (Cluster::new(3, &["--snapshot-count=100"]), Relay::default());
    let fronts = [(); 3].map(|()| Port::reserve());
    let urls: Vec<_> =
        cluster.iter().zip(&fronts).map(|(member, front)| (member.name.clone(), front.url().to_string())).collect();
    let founders = InitialCluster::new("faults", urls.clone()).unwrap();
    let ids: Vec<u64> = cluster.iter().map(|member| founders.member(&member.name).unwrap().id).collect();
    for (number, (member, front)) in cluster.iter_mut().zip(fronts).enumerate() {
        relay.serve(number, front.address(), member.peer_port.address(), ids.clone()).await;
        member.founders = urls.iter().map(|(name, url)| format!("{name}={url}")).collect::<Vec<_>>().join(",");
        member.relay_port = Some(front);
        member.flags.push("--initial-cluster-token=faults".to_owned());
    }
    cluster.start_all().await;
    (cluster, relay)
}

async fn inject_fault(fault: Fault, cluster: &mut Cluster, relay: &Relay) {
    let leader = cluster.leader().await;
    let (one, other) = ((leader + 1) % 3, (leader + 2) % 3);
    match fault {
        Fault::KillLeader => cluster[leader].kill().await,
        Fault::KillAll => cluster.kill_all().await,
        Fault::PauseLeader => cluster[leader].pause(),
        Fault::PauseFollower => cluster[one].pause(),
        Fault::IsolateLeader => relay.block([(leader, one), (one, leader), (leader, other), (other, leader)]),
        Fault::DeafenLeader => relay.block([(one, leader), (other, leader)]),
        Fault::CutLeaderFromOne => relay.block([(leader, one), (one, leader)]),
    }
    tokio::time::sleep(FAULT_LASTS).await;
    relay.block([]);
    cluster.iter_mut().for_each(|member| {
        if member.is_running() {
            member.resume();
        }
    });
    cluster.start_all().await;
}

/// Builds the true history from what survived, since the test cannot read the members' log. A watch reads it back from
/// the beginning, and each revision is dated by the first response that showed it.
async fn read_the_truth(cluster: &Cluster, history: &History, now: Duration) -> AppliedChanges {
    let client = cluster[0].client().await;
    let last = client.call(methods::RANGE, everything()).await.unwrap().header.unwrap().revision;
    let (key, range_end) = (everything().key, everything().range_end);
    let create = WatchCreateRequest { key, range_end, start_revision: 1, ..Default::default() };
    let create = RequestUnion::CreateRequest(create);
    let request = WatchRequest { request_union: Some(create) };
    let mut watch: WatchStream = Duplex::open(&client, methods::WATCH, request).await.unwrap();

    let first_shown = |revision: Revision| {
        let showing = history.operations.iter().filter(|operation| operation.revision() >= Some(revision.0));
        showing.map(|operation| operation.ended).min().unwrap_or(now)
    };
    let mut truth = AppliedChanges::default();
    for kvs in watch.changes_through(last).await.chunk_by(|a, b| a.mod_revision == b.mod_revision) {
        assert_eq!(kvs[0].mod_revision, truth.revision() + 1, "the history has a gap");
        truth.push(Change { kvs: kvs.to_vec(), known_at: first_shown(Revision(kvs[0].mod_revision)) });
    }
    truth
}
