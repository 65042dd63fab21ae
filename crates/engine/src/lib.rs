//! Raft consensus for any state machine. Only the module `raft` uses openraft directly.
//!
//! This crate is an internal part of `quorate`. Its API can change in any release.

pub mod config;
pub mod fault;
pub mod halt;
mod leadership;
pub mod machine;
pub mod membership;
pub mod meters;
mod peers;
mod raft;
pub mod repair;
pub mod requests;
mod shared;
mod storage;

use std::ops::Deref;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use prost::Message;
pub use quorate_log::Unavailable;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Batch, LogId, MemberInfo, SnapshotMeta};
use quorate_log::storage::damage::Damage;
use quorate_log::storage::raft_log::StoredEntry;
use quorate_log::storage::snapshot::SnapshotFile;
use quorate_log::{LogIndex, MemberId, Term};
use quorate_rt::signal::Signal;
use quorate_rt::task::{unless, within};
use quorate_rt::{Disk, Runtime, Transport};
use tokio::sync::mpsc;

use self::config::Config;
use self::fault::Fault;
use self::halt::Halt;
use self::machine::StateMachine;
pub use self::membership::join_listener::JoinListener;
pub use self::peers::inbound::Rejected;
use self::peers::inbound::{Inbound, REQUESTS_MAX};
use self::peers::snapshot_receiving::Incoming;
use self::raft::Raft;
pub use self::repair::restart::AfterStop;
use self::shared::Shared;
use self::storage::{FreeSpace, ReservingDisk, Storage, open_secret_key};
pub use self::storage::{Pace, check_may_start};

/// A member's view of the term and the leader, and whether it is ready to serve.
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
    /// This member was added as a learner, and is not a new voter that only awaits its promotion.
    pub plain_learner: bool,
}

/// One member of a cluster that replicates `M`. Clones are handles to the same member.
pub struct Engine<R: Runtime, M: StateMachine> {
    shared: Arc<Shared<R, M>>,
    raft: Raft<R, M>,
    inbox: mpsc::Sender<Inbound>,
    incoming: Arc<tokio::sync::Mutex<Incoming>>,
    free_space: Arc<FreeSpace>,
}

impl<R: Runtime, M: StateMachine> Clone for Engine<R, M> {
    fn clone(&self) -> Self {
        let Self { shared, raft, inbox, incoming, free_space } = self;
        Self {
            shared: shared.clone(),
            raft: raft.clone(),
            inbox: inbox.clone(),
            incoming: incoming.clone(),
            free_space: free_space.clone(),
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
        let disk = ReservingDisk::new(disk);
        let (storage, loaded) = Storage::open::<R, M>(Arc::new(disk.clone()), &config, &halt).await?;
        let free_space = Arc::new(FreeSpace::new(disk, &storage));
        let secret = open_secret_key::<R>(&storage).await.inspect_err(|fault| halt.request(Err(fault.clone())))?;
        let shared = Arc::new(Shared::new(config, storage, secret, transport, machine, halt.clone()));
        if let (Some(file), Some(loaded)) = (shared.storage.snapshots.current(), loaded) {
            shared.restore(file.meta().clone(), loaded);
        }
        let raft = match Raft::start(shared.clone()).await {
            Ok(raft) => raft,
            Err(fault) => {
                halt.request(Err(fault));
                return Err(halt.requested().await.expect_err("only a fault halts a member that has not started"));
            }
        };
        let (inbox, requests) = mpsc::channel(REQUESTS_MAX);
        let engine = Self { shared, raft, inbox, incoming: Arc::default(), free_space };
        halt.spawn::<R>(engine.clone().run_server(requests));
        halt.spawn::<R>(engine.clone().run_observer());
        halt.spawn::<R>(engine.clone().run_ticker());
        halt.spawn::<R>(engine.clone().run_heartbeats());
        halt.spawn::<R>(engine.clone().run_introductions());
        halt.spawn::<R>(engine.clone().run_campaigns());
        halt.spawn::<R>(engine.clone().run_hellos_without_leader());
        halt.spawn::<R>(engine.clone().run_failover());
        halt.spawn::<R>(engine.clone().run_proposer());
        halt.spawn::<R>(engine.clone().run_reader());
        halt.spawn::<R>(engine.clone().run_promotions());
        halt.spawn::<R>(engine.clone().run_maintenance());
        halt.spawn::<R>(engine.clone().run_mapping());
        halt.spawn::<R>(engine.clone().run_space());
        halt.spawn::<R>(engine.clone().run_scrubber());
        halt.spawn::<R>(engine.clone().run_progress_reports());
        halt.spawn::<R>(engine.clone().run_progress_recorder());
        halt.spawn::<R>(engine.clone().relearn_term());
        halt.spawn::<R>(engine.clone().run_rebuild());
        if engine.shared.storage.wal.log().last().is_none() {
            engine.shared.peers.silent_since(R::now()).into_iter().for_each(|peer| engine.send_hello(peer, true));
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

    /// How long ago this member last heard from a leader, or as the leader from a quorum.
    pub fn leader_silence(&self) -> std::time::Duration {
        R::now().saturating_sub(*self.shared.last_contact.lock())
    }

    /// The size of this member's proposals that are not yet applied, in the fullest of its queues.
    pub fn backlog_bytes(&self) -> usize {
        self.shared.proposals.lock().as_ref().map_or(0, |proposals| proposals.backlog_bytes())
    }

    /// The last index known to be committed.
    pub fn committed(&self) -> LogIndex {
        self.raft.committed()
    }

    /// The last log index that each member is known to hold. It is empty unless this member leads.
    pub fn matched(&self) -> std::collections::BTreeMap<MemberId, LogIndex> {
        self.raft.matched().into_iter().filter_map(|(id, last)| Some((id, last?))).collect()
    }

    /// Reads the local state, which may be stale. No command is applied during the read.
    pub async fn read<T>(&self, read: impl FnOnce(&M) -> T) -> Result<T, Unavailable> {
        let machine = std::future::poll_fn(|context| self.poll_read(context)).await?;
        Ok(read(&machine))
    }

    /// Polls for read access to the local state. It is pending while a command is being applied.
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

    /// The commands in this member's log from `start` on, committed or not, and the index after them.
    /// The iterator reads them lazily from the WAL, which blocks.
    pub fn logged_commands(
        &self,
        start: LogIndex,
    ) -> (impl Iterator<Item = Result<Bytes, Damage>> + Send + use<R, M>, LogIndex) {
        let log = self.shared.storage.wal.log();
        let commands = log.entries_in(start..LogIndex::MAX, u64::MAX).into_iter().flat_map(|stored| {
            match stored.entry().map(|entry| entry.payload) {
                Ok(Some(Payload::Batch(batch))) => {
                    Batch::decode(batch).unwrap_or_default().commands.into_iter().map(Ok).collect()
                }
                Ok(_) => Vec::new(),
                Err(damage) => vec![Err(damage)],
            }
        });
        (commands, log.last().map_or(start, |last| last.index() + 1))
    }

    /// The current snapshot, all entries after it (committed or not), and the id of the last entry in either.
    pub fn stored(&self) -> (Option<SnapshotFile>, Vec<StoredEntry>, Option<LogId>) {
        // Nothing is purged while the log is locked, so there is no gap between the snapshot and the entries.
        let log = self.shared.storage.wal.log();
        let snapshot = self.shared.storage.snapshots.current();
        let covered = snapshot.as_ref().and_then(|file| file.meta().last);
        let entries = log.entries_after(covered);
        let last = if entries.is_empty() { covered } else { log.last() };
        (snapshot, entries, last)
    }

    /// The newest protocol version that all members speak, as far as this member has applied. It never falls.
    pub fn cluster_version(&self) -> u32 {
        self.shared.cluster_version()
    }

    /// How many starts of members this member has applied from the log since its own start.
    pub fn starts_applied(&self) -> u64 {
        self.shared.progress.lock().starts
    }

    /// The folders in which a repair has kept data that differed from the cluster's.
    pub async fn diverged_folders(&self) -> Vec<String> {
        let names = self.shared.storage.disk.list("").await.unwrap_or_default();
        names.into_iter().filter(|name| name.starts_with(storage::DIVERGED_PREFIX)).collect()
    }

    /// Drops all mapped pages, so that they do not count as this member's memory after a read of all the state.
    pub async fn release_pages(&self) {
        let folder = storage::Folder(self.shared.storage.disk.clone());
        R::blocking(move || folder.release_pages()).await;
    }

    /// A function to call, on a blocking thread, with the bytes read during such a read. It drops pages on the way.
    pub fn page_releaser(&self) -> impl FnMut(usize) + Send + use<R, M> {
        let mut releaser = storage::PageReleaser::new(storage::Folder(self.shared.storage.disk.clone()));
        move |bytes| releaser.note_read(bytes)
    }

    /// The pace for long work in the background that begins now.
    pub fn pace(&self) -> Pace {
        Pace::begin::<R>(&self.shared.storage.wal, self.shared.config.timing.heartbeat)
    }

    /// The latest membership that this member has ever applied, from its member record.
    /// Until the member is ready, that can be later than [`applied`](Self::applied).
    pub fn recorded_members(&self) -> Vec<MemberInfo> {
        self.shared.storage.identity.record().membership.clone().unwrap_or_default().members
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

    /// Reports damage that a read of the state found. The member halts, and repairs itself when it starts again.
    pub fn report(&self, damage: Damage) {
        self.shared.fail(damage);
    }
}
