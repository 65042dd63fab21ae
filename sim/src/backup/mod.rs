//! Scenarios that lose acknowledged writes on purpose, by a restore or by `--force-new-cluster`. The other checkers
//! would report that loss, so the client here keeps no history, and only the numbers that it is given are checked.

mod bbolt;
pub mod check;
mod contents;
pub(crate) mod etcd_import;
pub(crate) mod files;
pub mod saved;
pub mod workload;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use quorate_log::membership::InitialCluster;
use quorate_log::proto::raft::SnapshotMeta;
use quorate_log::storage::snapshot;
use quorate_log::storage::snapshot::{Frozen, SnapshotWriter};
use quorate_node::{Caller, Node};
use quorate_remote::zookeeper::Connection;
use quorate_rt::{Dial, Disk, Durability, Runtime};
use quorate_state::backup::restore;
use quorate_state::backup::restore::{Backup, Files};
use quorate_state::error::ApiError;
use quorate_state::keys::requests;
use quorate_state::proto::consul::KeyOperation;
use quorate_state::proto::etcd::{PutRequest, RangeRequest, RangeResponse};
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::zookeeper::wire::{Hello, Request};

use self::check::Numbers;
use self::saved::Saved;
use crate::cluster::direct_calls::{ask_until_served, persist, root};
use crate::cluster::link::client_url;
use crate::cluster::member_hosts::peer_url;
use crate::consul::requests::{self as consul_requests, Mode, Subject};
use crate::env::Host;
use crate::env::network::End;
use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::faults::kinds::CrashKind;
use crate::journal::Path;
use crate::probes::{RECOVERY_MAX, everything};
use crate::run::plan::{Plan, Setup};
use crate::run::{Outcome, simulate};
use crate::zookeeper::SimDial;
use crate::{Revision, cluster, consul, journal};

const CHECKER: &str = "rising numbers";
const MEMBERS: usize = 3;
const KEY: &str = "key";
const REST_OF_RUN: Duration = Duration::from_secs(3600);

/// Restores one backup twice. The second time, one member of the first restore is left running.
pub fn restore_twice(seed: u64) -> Outcome {
    run_scenario(seed, async |client| {
        let kept = client.write(0).await?;
        let backup = save(0).await?;
        let mut lost = client.write(1).await?;
        let left = dice(|dice| dice.below(MEMBERS));
        for hosts in [Vec::from_iter(0..MEMBERS), (0..MEMBERS).filter(|&host| host != left).collect()] {
            restore(&hosts, &backup).await;
            client.check_recovered_history(hosts[0], kept, lost).await?;
            for &host in &hosts {
                lost = client.write(host).await?;
            }
        }
        Some(())
    })
}

/// Restores a backup that another run has saved. The keys at its revision have to be `kvs`, and revisions have to go on
/// above that run's `last_revision`.
pub fn restore_a_runs_backup(seed: u64, saved: &Saved, kvs: &[KeyValue], last_revision: Revision) -> Outcome {
    run_scenario(seed, async |client| {
        restore(&Vec::from_iter(0..MEMBERS), &saved.file).await;
        let request = RangeRequest { revision: saved.revision, ..everything() };
        let read = move |node: Node<Sim>| {
            let request = request.clone();
            async move { node.kv.range(&root(), request).await.ok() }
        };
        let host = dice(|dice| dice.below(MEMBERS));
        let restored = ask_until_served(host, read).await?;
        let store = workload::load(&saved.file).expect("the backup was read when it was saved");
        contents::compare(host, &store).await?.unwrap_or_else(|problem| journal::violate(workload::CHECKER, problem));
        if restored.kvs != kvs {
            journal::violate(
                workload::CHECKER,
                format!("the backup of revision {} restores other keys", saved.revision),
            );
        }
        judge(client.0.handle_given("revision", last_revision));
        judge(client.0.handle_given("revision", restored.header?.revision));
        journal::reach(Path::BackupRestored);
        Some(())
    })
}

/// Starts a survivor that missed the last writes with `--force-new-cluster`, and keeps the flag on for later starts.
pub fn force_a_survivor(seed: u64) -> Outcome {
    run_scenario(seed, async |client| {
        let survivor = dice(|dice| dice.below(MEMBERS));
        let (others, kept) = ([1, 2].map(|step| (survivor + step) % MEMBERS), client.write(survivor).await?);
        for (from, to) in others.into_iter().flat_map(|other| [(survivor, other), (other, survivor)]) {
            cluster::with(|cluster| cluster.network.block(End::Member(from), End::Member(to)));
        }
        let lost = client.write(others[0]).await?;
        let applied = cluster::node(survivor)?.engine().applied().last?.index();
        cluster::hosts().for_each(|host| cluster::kill(host, CrashKind::PowerCut, REST_OF_RUN));
        journal::with(|journal| {
            journal.consensus.applied.truncate(applied.0 as usize + 1);
            journal.consensus.members.forced = true;
            journal.consensus.acknowledged.clear();
        });
        cluster::machine(survivor, |machine| machine.config.force_new_cluster = true);
        start(survivor);
        client.check_recovered_history(survivor, kept, lost).await?;
        client.write(survivor).await?;
        cluster::kill(survivor, CrashKind::PowerCut, Duration::ZERO);
        client.write(survivor).await.map(drop)
    })
}

/// Wipes two of three restored members, and restarts them with their bootstrap flags. Neither may found a cluster.
pub fn wipe_the_restored(seed: u64) -> Outcome {
    run_scenario(seed, async |client| {
        client.write(0).await?;
        restore(&[0, 1, 2], &save(0).await?).await;
        client.write(0).await?;
        for host in [1, 2] {
            cluster::kill(host, CrashKind::PowerCut, dice(|dice| dice.millis(0..3000)));
            cluster::disk(host).wipe();
            cluster::machine(host, |machine| machine.wiped = true);
        }
        let has_voted = |host| cluster::disk(host).stored_record().is_some_and(|record| record.vote.is_some());
        let deadline = elapsed() + Duration::from_secs(8);
        while elapsed() < deadline && ![1, 2].into_iter().any(has_voted) {
            pause_for(Duration::from_millis(10)).await;
        }
        for host in [1, 2] {
            let record = cluster::disk(host).stored_record();
            if has_voted(host) || record.as_ref().is_none_or(|record| record.displaced_by == 0) {
                journal::violate("no empty cluster", format!("member {host} went on founding: {record:?}"));
            }
        }
        Some(())
    })
}

/// Runs a scenario on a new cluster. The scenario returns `None` if a member did not serve, which violates liveness.
fn run_scenario(seed: u64, scenario: impl AsyncFnOnce(&mut Client) -> Option<()> + Send) -> Outcome {
    simulate(Plan::bare(seed, Setup::plain(MEMBERS)), async |_, _| {
        // Two restores of one file have snapshots at the same entries.
        journal::with(|journal| journal.consensus.snapshots = None);
        if scenario(&mut Client::default()).await.is_none() {
            journal::violate("liveness", format!("a member did not serve within {RECOVERY_MAX:?} of a recovery"));
        }
        journal::with(|journal| (journal.consensus.applied, journal.samples, journal.consul) = Default::default());
    })
}

/// Lets the host's member start. Half of the time, it loses power during that start.
fn start(host: Host) {
    cluster::heal(host);
    let crash = dice(|dice| dice.percent(50).then(|| (dice.below(50) as u32, CrashKind::PowerCut)));
    cluster::machine(host, |machine| machine.crash_in_recovery = crash);
}

async fn save(host: Host) -> Option<Bytes> {
    let frozen = async |node: Node<Sim>| node.engine().read(|state| state.store().freeze()).await.ok();
    let (mut image, mut out) = (ask_until_served(host, frozen).await?, SnapshotWriter::default());
    while image.write_more(&mut out).expect("nothing is corrupt") {}
    out.finish(SnapshotMeta::default());
    Some(out.take())
}

async fn restore(hosts: &[Host], backup: &Bytes) {
    hosts.iter().for_each(|&host| cluster::kill(host, CrashKind::Killed, REST_OF_RUN));
    let name = |host| cluster::machine(host, |machine| machine.config.name.clone());
    for &host in hosts {
        pause_for(dice(|dice| dice.millis(100..500))).await;
        let founders = InitialCluster::new("sim", (0..MEMBERS).map(|host| (name(host), peer_url(host, 0))));
        let plan = restore::Plan {
            cluster: founders.expect("hosts have URLs of their own"),
            member_id: cluster::machine(host, |machine| machine.member_id),
            name: name(host),
            revision_bump: None,
            // The clock of the machine that restores may be unset.
            wall_clock_ms: if dice(|dice| dice.percent(50)) { Sim::wall_clock().as_millis() as u64 } else { 0 },
        };
        let read = Backup::read(backup.clone(), true, drop);
        fill(host, read.and_then(|backup| Files::new(backup, plan, Sim::random())).expect("the backup is sound"))
            .await
            .expect("the disk has no fault");
    }
    // A restored log begins after two entries that no member holds, so placeholders stand in for them.
    journal::with(|journal| journal.consensus.applied = vec![Default::default(); 2]);
    hosts.iter().for_each(|&host| start(host));
}

async fn fill(host: Host, mut files: Files) -> std::io::Result<()> {
    let pieces = std::iter::from_fn(|| files.next_snapshot_piece().expect("the backup is sound"));
    let (disk, snapshot) = (cluster::disk(host), pieces.flatten().collect());
    disk.condition(|condition| condition.step_fault = None);
    disk.wipe();
    disk.create_folder(snapshot::FOLDER).await?;
    for (path, bytes) in files.records().into_iter().chain([(&Files::snapshot_path()[..], snapshot)]) {
        disk.create(path).await?.write(0, bytes.into(), Durability::Synced).await?;
    }
    disk.sync_folder(snapshot::FOLDER).await?;
    disk.sync_folder("").await
}

async fn read(host: Host, revision: Revision) -> Option<Result<RangeResponse, ApiError>> {
    let read = move |node: Node<Sim>| async move {
        let request = RangeRequest { revision, serializable: true, ..requests::one_key(KEY.into()) };
        let outcome = node.kv.range(&Caller::default(), request).await;
        Some(outcome).filter(|outcome| !matches!(outcome, Err(ApiError::Timeout | ApiError::Stopped)))
    };
    ask_until_served(host, read).await
}

/// The index that Consul's API gives to a read.
async fn consul_index(host: Host, subject: Subject) -> Option<i64> {
    let (client, read) = (consul::client::Client::of(host), consul_requests::read(subject, Mode::Default, None));
    persist(async || Some(client.call(read.clone()).await.answer()?.index as i64).filter(|&index| index > 0)).await
}

fn judge(verdict: Result<(), String>) {
    verdict.unwrap_or_else(|problem| journal::violate(CHECKER, problem));
}

#[derive(Default)]
struct Client(Numbers);

impl Client {
    /// Puts the key, opens a ZooKeeper session and puts a key of Consul's, and checks the numbers that they get. Returns
    /// the first put's revision.
    async fn write(&mut self, host: Host) -> Option<Revision> {
        let put = async |node: Node<Sim>| {
            node.kv.put(&Caller::default(), PutRequest { key: KEY.into(), ..PutRequest::default() }).await.ok()?.header
        };
        let header = ask_until_served(host, put).await?;
        judge(self.0.handle_given("revision", header.revision));
        judge(self.0.handle_shown("term", header.raft_term as i64));

        let (last_zxid_seen, password) = (self.0.last("zxid"), vec![0; 16].into());
        let hello = Hello { last_zxid_seen, password, timeout_ms: 40_000, ..Hello::default() };
        let zxid = persist(async || {
            let socket = Arc::new(SimDial).dial(client_url(host)).await.ok()?;
            let mut session = Connection::<Sim>::open(socket, &hello).await.ok()?;
            Some(session.call(&Request::Sync("/".to_owned())).await.ok()?.zxid)
        });
        let zxid = zxid.await?;
        judge(self.0.handle_given("zxid", zxid));

        let (key, value) = (KEY.to_owned(), header.revision.to_string().into());
        let put = consul_requests::write(KeyOperation { key, value, ..KeyOperation::default() });
        persist(async || consul::client::Client::of(host).call(put.clone()).await.success().map(drop)).await?;
        judge(self.0.handle_given("Consul index", consul_index(host, Subject::Key(KEY.to_owned())).await?));
        Some(header.revision)
    }

    /// Checks a recovered member: its first read already shows a revision that has skipped ahead, revision `kept` is
    /// still readable, and revision `lost` reads as compacted. Whatever a blocking query of Consul's API is for, it
    /// finds an index above that of the lost write.
    async fn check_recovered_history(&mut self, host: Host, kept: Revision, lost: Revision) -> Option<()> {
        judge(self.0.handle_shown("revision", read(host, 0).await?.ok()?.header?.revision));
        let subjects = [Subject::Key(KEY.to_owned()), Subject::Tree("lost/".to_owned()), Subject::Sessions];
        judge(self.0.handle_given("Consul index", consul_index(host, dice(|dice| dice.pick(&subjects))).await?));
        match (read(host, kept).await?, read(host, lost).await?) {
            (Ok(old), Err(ApiError::Compacted)) if old.kvs.first().is_some_and(|kv| kv.mod_revision == kept) => {}
            reads => judge(Err(format!("the kept revision {kept} and the lost {lost} read as {reads:?}"))),
        }
        Some(())
    }
}
