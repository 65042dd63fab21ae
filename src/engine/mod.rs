//! Consensus for any state machine. No other module names openraft.

mod admission;
mod campaign;
pub mod config;
mod divergence;
pub mod embedded;
pub mod env;
mod failover;
pub mod fault;
mod founding;
mod greetings;
mod inbound;
mod join_listener;
mod keyring;
mod leadership;
pub mod machine;
mod machine_lock;
mod members;
pub mod meters;
mod older_copy;
mod peer_queries;
mod peers;
mod proposing;
mod raft;
mod reading;
mod replica;
mod reply_sender;
mod restored;
mod shared;
pub mod signal;
mod space;
mod storage;
pub mod task;
mod transfer;
mod upkeep;

use std::ops::Deref;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use openraft::async_runtime::WatchReceiver;
use prost::Message;
use tokio::sync::mpsc;
use tracing::error;

use self::config::Config;
use self::env::{Disk, Runtime, Transport};
use self::fault::Fault;
pub use self::inbound::Rejected;
use self::inbound::{Inbound, REQUESTS_MAX};
pub use self::join_listener::JoinListener;
use self::machine::StateMachine;
use self::raft::{Applier, LogStore, Network, Raft};
use self::shared::Shared;
use self::signal::Signal;
use self::space::FreeSpace;
pub use self::storage::check_standing;
use self::storage::{ReservingDisk, Storage, mark_for_repair, open_secret_key};
use self::task::{Halt, unless, within};
use self::transfer::Incoming;
use crate::core::damage::Damage;
use crate::core::log::Slot;
use crate::core::proto::raft::{Batch, LogId, MemberEntry, Repair, RepairCause, SnapshotMeta, entry::Payload};
use crate::core::snapshot::SnapshotFile;
use crate::core::{LogIndex, MemberId, Term};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub term: Term,
    pub leader: Option<MemberId>,
    /// The term of the last entry applied.
    pub applied_term: Term,
    /// There has been no leader for three election timeouts.
    pub leaderless: bool,
    /// This member has caught up with a leader since it started. Until then its state may be older than what it
    /// has already shown to clients.
    pub ready: bool,
    /// It is a learner, and not merely waiting for its promotion.
    pub plain_learner: bool,
}

/// Why a proposal or a read got no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unavailable {
    /// It was refused, and had no effect.
    Overloaded,
    /// A proposal may or may not take effect.
    Timeout,
    /// The same holds here.
    Stopped,
}

/// One member of a cluster that replicates `M`. Clones are handles to the same member.
pub struct Engine<R: Runtime, M: StateMachine> {
    shared: Arc<Shared<R, M>>,
    raft: Raft<R, M>,
    inbox: mpsc::Sender<Inbound>,
    incoming: Arc<tokio::sync::Mutex<Incoming>>,
    room: Arc<FreeSpace>,
}

impl<R: Runtime, M: StateMachine> Clone for Engine<R, M> {
    fn clone(&self) -> Self {
        let Self { shared, raft, inbox, incoming, room } = self;
        Self {
            shared: shared.clone(),
            raft: raft.clone(),
            inbox: inbox.clone(),
            incoming: incoming.clone(),
            room: room.clone(),
        }
    }
}

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// Recovers the data folder and starts the member's tasks. `machine` is the empty state.
    pub async fn start(
        config: Config,
        disk: Arc<dyn Disk>,
        transport: Arc<dyn Transport>,
        machine: M,
    ) -> Result<Self, Fault> {
        let halt = Halt::default();
        let room = Arc::new(FreeSpace::new(ReservingDisk::new(disk)));
        let disk = Arc::new(room.disk.clone());
        let (storage, loaded) = Storage::open::<R, M>(disk, &config, &halt).await?;
        let secret = open_secret_key::<R>(&storage).await.inspect_err(|fault| halt.request(Err(fault.clone())))?;
        let shared = Arc::new(Shared::new(config, storage, secret, transport, machine, halt.clone()));
        if let (Some(file), Some(loaded)) = (shared.storage.snapshots.current(), loaded) {
            shared.restore(file.meta().clone(), loaded);
        }
        let (network, log, applier) = (Network(shared.clone()), LogStore(shared.clone()), Applier(shared.clone()));
        let raft = match Raft::new(shared.id, raft::config(&shared.config.timing), network, log, applier).await {
            Ok(raft) => raft,
            Err(fatal) => {
                halt.request(Err(Fault::Raft(fatal.to_string())));
                return Err(halt.requested().await.expect_err("only a fault halts a member that has not started"));
            }
        };
        let (inbox, requests) = mpsc::channel(REQUESTS_MAX);
        let engine = Self { shared, raft, inbox, incoming: Arc::default(), room };
        halt.spawn::<R>(engine.clone().run_server(requests));
        halt.spawn::<R>(engine.clone().run_observer());
        halt.spawn::<R>(engine.clone().run_ticker());
        halt.spawn::<R>(engine.clone().run_heartbeats());
        halt.spawn::<R>(engine.clone().run_introductions());
        halt.spawn::<R>(engine.clone().run_campaigns());
        halt.spawn::<R>(engine.clone().run_greetings_without_leader());
        halt.spawn::<R>(engine.clone().run_failover());
        halt.spawn::<R>(engine.clone().run_proposer());
        halt.spawn::<R>(engine.clone().run_reader());
        halt.spawn::<R>(engine.clone().run_promotions());
        halt.spawn::<R>(engine.clone().run_upkeep());
        halt.spawn::<R>(engine.clone().run_space());
        halt.spawn::<R>(engine.clone().run_scrubber());
        halt.spawn::<R>(engine.clone().run_progress_reports());
        halt.spawn::<R>(engine.clone().run_progress_recorder());
        halt.spawn::<R>(engine.clone().recall_term());
        if engine.shared.storage.wal.log().last().is_none() {
            engine.shared.peers.silent_since(R::now()).into_iter().for_each(|peer| engine.greet(peer, true));
        }
        halt.spawn::<R>(engine.clone().record_catching_up());
        Ok(engine)
    }

    pub fn id(&self) -> MemberId {
        self.shared.id
    }

    pub fn cluster_id(&self) -> u64 {
        self.shared.cluster_id
    }

    pub fn config(&self) -> &Config {
        &self.shared.config
    }

    pub fn status(&self) -> &Signal<Status> {
        &self.shared.status
    }

    pub fn halt(&self) -> &Halt {
        &self.shared.halt
    }

    pub fn is_repairing(&self) -> bool {
        self.shared.is_repairing()
    }

    pub fn has_lost_its_files(&self) -> bool {
        self.shared.storage.identity.record().has_lost_its_files()
    }

    /// The size of the proposals that wait here.
    pub fn backlog_bytes(&self) -> usize {
        self.shared.proposals.lock().as_ref().map_or(0, |proposals| proposals.backlog_bytes())
    }

    /// The last index known to be committed.
    pub fn committed(&self) -> LogIndex {
        self.raft.data_metrics().borrow_watched().local_committed.map_or(0, |id| id.index)
    }

    /// How far each member's log reaches. Only a leader knows.
    pub fn matched(&self) -> std::collections::BTreeMap<MemberId, LogIndex> {
        let matched = self.raft.metrics().borrow_watched().replication.clone().unwrap_or_default();
        matched.into_iter().filter_map(|(id, last)| Some((id, last?.index))).collect()
    }

    /// Reads the local state as it is. Commands wait meanwhile.
    pub async fn read<T>(&self, read: impl FnOnce(&M) -> T) -> Result<T, Unavailable> {
        let machine = std::future::poll_fn(|context| self.poll_read(context)).await?;
        Ok(read(&machine))
    }

    /// Pending while a command is being applied.
    pub fn poll_read(
        &self,
        context: &Context<'_>,
    ) -> Poll<Result<impl Deref<Target = M> + use<'_, R, M>, Unavailable>> {
        self.shared.machine.poll_read(context)
    }

    /// How far the log is applied, and the members as of that point.
    pub fn applied(&self) -> SnapshotMeta {
        self.shared.progress.lock().meta.clone()
    }

    /// The commands in this member's log from `start` on, committed or not, and the index after them. They are read
    /// as they are taken, which blocks.
    pub fn logged_commands(
        &self,
        start: LogIndex,
    ) -> (impl Iterator<Item = Result<Bytes, Damage>> + Send + use<R, M>, LogIndex) {
        let log = self.shared.storage.wal.log();
        let commands = log.slots(start..LogIndex::MAX, u64::MAX).into_iter().flat_map(|slot| {
            match slot.entry().map(|entry| entry.payload) {
                Ok(Some(Payload::Batch(batch))) => {
                    Batch::decode(batch).unwrap_or_default().commands.into_iter().map(Ok).collect()
                }
                Ok(_) => Vec::new(),
                Err(damage) => vec![Err(damage)],
            }
        });
        (commands, log.last().map_or(start, |last| last.index + 1))
    }

    /// The snapshot and all entries after it, committed or not, with the last entry of either.
    pub fn stored(&self) -> (Option<SnapshotFile>, Vec<Slot>, Option<LogId>) {
        // Nothing is purged while the log is held, so the two leave no gap.
        let log = self.shared.storage.wal.log();
        let snapshot = self.shared.storage.snapshots.current();
        let covered = snapshot.as_ref().and_then(|file| file.meta().last);
        let entries = log.slots_after(covered);
        let last = if entries.is_empty() { covered } else { log.last() };
        (snapshot, entries, last)
    }

    /// The newest version of the protocol that all members speak, as far as this one has applied. It never falls.
    pub fn cluster_version(&self) -> u32 {
        self.shared.cluster_version()
    }

    /// Counts the starts of members that this one has applied since its own.
    pub fn starts_applied(&self) -> u64 {
        self.shared.progress.lock().starts
    }

    /// The folders in which a repair has kept data that differed from the cluster's.
    pub async fn diverged_folders(&self) -> Vec<String> {
        let names = self.shared.storage.disk.list("").await.unwrap_or_default();
        names.into_iter().filter(|name| name.starts_with(storage::DIVERGED_PREFIX)).collect()
    }

    /// After a read of all the state, its pages need not count as this member's memory.
    pub async fn release_log_pages(&self) {
        let disk = self.shared.storage.disk.clone();
        R::blocking(move || disk.release_log_pages()).await;
    }

    /// The last members that it has ever applied. Until it is ready, that can be later than [`applied`](Self::applied).
    pub fn recorded_member_entries(&self) -> Vec<MemberEntry> {
        self.shared.storage.identity.record().membership.clone().unwrap_or_default().member_entries
    }

    /// Resolves once the local state may be shown to clients.
    pub async fn ready(&self) -> Result<(), Unavailable> {
        if self.shared.status.borrow().ready {
            return Ok(());
        }
        let ready = unless(self.shared.halt.requested(), self.shared.status.wait_until(|status| status.ready));
        let waited = Box::pin(within::<R, _>(self.shared.config.timing.request(), ready)).await;
        waited.ok_or(Unavailable::Timeout)?.ok_or(Unavailable::Stopped)
    }

    /// A read of the state met damage. The member halts, and repairs itself when it starts again.
    pub fn report(&self, damage: Damage) {
        self.shared.fail(damage);
    }

    /// Stops at once, though not before the log is sealed. [`hand_over`](Self::hand_over) comes first.
    pub async fn stop(&self) {
        let wal = &self.shared.storage.wal;
        let sealed = async {
            wal.flush().await;
            wal.seal_if_idle(R::now(), std::time::Duration::ZERO);
            wal.flush().await;
            self.record_peer_states().await.map_err(|fault| self.shared.fail(fault)).ok();
        };
        unless(self.shared.halt.requested(), sealed).await;
        self.shared.halt.request(Ok(()));
    }

    /// Resolves when the member has stopped, by request or by a fault. If that [leads to repair](Fault::leads_to_repair),
    /// start it again.
    pub async fn stopped(&self) -> Result<(), Fault> {
        let outcome = self.shared.halt.requested().await;
        drop((self.shared.proposals.lock().take(), self.shared.reads.lock().take()));
        self.raft.shutdown().await.ok();
        let identity = &self.shared.storage.identity;
        match &outcome {
            Err(Fault::Damaged(damage)) => mark_for_repair(identity, damage.clone()).await?,
            Err(Fault::Displaced(cluster)) => identity.update(|record| record.displaced_by = *cluster).await?,
            Err(fault @ (Fault::OlderCopy(_) | Fault::Diverged(_))) => {
                error!("{fault}");
                let (repair, cause) = match fault {
                    Fault::OlderCopy(_) => (Repair::Refetch, RepairCause::OlderCopy),
                    _ => (Repair::SetAside, RepairCause::Divergence),
                };
                identity.update(|record| (record.repair, record.repair_cause) = (repair.into(), cause.into())).await?;
            }
            Err(Fault::Wiped(peer)) => identity.update(|record| record.refused_by = *peer).await?,
            _ => {}
        }
        outcome
    }

    fn raft_fault(&self) -> Fault {
        let state = self.raft.metrics().borrow_watched().running_state.clone();
        Fault::Raft(state.err().map_or_else(|| "its task ended".to_owned(), |fatal| fatal.to_string()))
    }
}
