//! openraft's state machine: applies entries, and takes and installs snapshots.

use std::io;
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftSnapshotBuilder, RaftStateMachine};
use parking_lot::Mutex;
use quorate_log::proto::raft::{Entry, SnapshotMeta};
use quorate_log::storage::snapshot::{SnapshotFile, SnapshotWriter};
use quorate_rt::{Durability, Event, Runtime};
use tracing::{info, warn};

use super::types::{
    Convert, LeaderTerm, RaftLogId, RaftMembership, RaftSnapshotMeta, RaftStoredMembership, Types, snapshot_meta,
};
use crate::fault::Fault;
use crate::machine::StateMachine;
use crate::shared::Shared;
use crate::storage::{INCOMING, Pace, Staged};

/// A long replay is applied this many entries at a time.
const ENTRIES_PER_TURN: usize = 256;

pub type Snapshot<M> = openraft::Snapshot<LeaderTerm, RaftMembership, SnapshotData<M>>;

/// A snapshot as it passes through openraft.
pub enum SnapshotData<M: StateMachine> {
    /// A member's current snapshot.
    Stored(SnapshotFile),
    /// A snapshot from the leader, verified and loaded.
    Received(Staged, M::Loaded),
}

impl<M: StateMachine> SnapshotData<M> {
    pub fn file(&self) -> &SnapshotFile {
        match self {
            Self::Stored(file) | Self::Received(Staged { file, .. }, _) => file,
        }
    }

    pub fn with_meta(self) -> Snapshot<M> {
        Snapshot { meta: snapshot_meta(self.file().meta()), snapshot: self }
    }
}

pub struct Applier<R: Runtime, M: StateMachine>(pub Arc<Shared<R, M>>);

impl<R: Runtime, M: StateMachine> Applier<R, M> {
    async fn install(&self, data: SnapshotData<M>) -> Result<(), Fault> {
        let snapshots = &self.0.storage.snapshots;
        let (staged, loaded) = match data {
            SnapshotData::Received(staged, loaded) => (staged, loaded),
            SnapshotData::Stored(elsewhere) => {
                let copy = snapshots.create(INCOMING).await?;
                copy.write(0, elsewhere.bytes().clone(), Durability::Synced).await?;
                let staged = Staged::new(&copy, elsewhere.bytes().len())?;
                let loaded = M::load(&staged.file)?;
                (staged, loaded)
            }
        };
        let index = staged.file.meta().last.unwrap_or_default().index();
        let shared = self.0.clone();
        snapshots.adopt::<R, _>(staged, move |file| shared.restore(file.meta().clone(), loaded)).await?;
        info!(index = index.0, "installed the leader's snapshot");
        R::observe(Event::SnapshotInstalled(index));
        self.0.remember_members().await
    }
}

impl<R: Runtime, M: StateMachine> RaftStateMachine<Types<R>> for Applier<R, M> {
    type SnapshotData = SnapshotData<M>;
    type SnapshotBuilder = Builder<R, M>;

    async fn applied_state(&mut self) -> io::Result<(Option<RaftLogId>, RaftStoredMembership)> {
        let meta = snapshot_meta(&self.0.progress.lock().meta);
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types<R>>>> + Unpin + Send,
    {
        let mut turns = entries.try_ready_chunks(ENTRIES_PER_TURN);
        while let Some(turn) = turns.try_next().await.map_err(|failed| failed.1)? {
            let (entries, responders): (Vec<Entry>, Vec<_>) =
                turn.into_iter().map(|(entry, responder)| (Entry::from_raft(entry), responder)).unzip();
            let (shared, quick) = (self.0.clone(), self.0.are_quick(&entries));
            let apply = move || entries.iter().try_fold(false, |any, entry| Ok(shared.apply(entry)? | any));
            let applied = if quick { apply() } else { R::blocking(apply).await };
            if applied.map_err(|fault: Fault| self.0.fail(fault))? {
                self.0.remember_members().await.map_err(|fault| self.0.fail(fault))?;
            }
            responders.into_iter().flatten().for_each(|responder| responder.send(()));
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder<R, M> {
        let shared = self.0.clone();
        shared.snapshot_point.set_writing(true);
        let frozen = shared.snapshot_point.replace(None).map_or_else(|| shared.freeze(), Ok);
        Builder { frozen: Mutex::new(frozen.map_err(|fault| shared.fail(fault)).ok()), shared }
    }

    async fn install_snapshot(&mut self, _: &RaftSnapshotMeta, data: SnapshotData<M>) -> io::Result<()> {
        self.install(data).await.map_err(|fault| self.0.fail(fault))
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot<M>>> {
        Ok(self.0.storage.snapshots.current().map(|file| SnapshotData::Stored(file).with_meta()))
    }
}

/// Writes a snapshot from a point-in-time view of the state.
pub struct Builder<R: Runtime, M: StateMachine> {
    shared: Arc<Shared<R, M>>,
    /// The state to write. It is behind a lock only because openraft requires a builder to be `Sync`.
    frozen: Mutex<Option<(M::Frozen, SnapshotMeta)>>,
}

impl<R: Runtime, M: StateMachine> Builder<R, M> {
    async fn build(&mut self) -> Result<SnapshotFile, Fault> {
        let (shared, started) = (&self.shared, R::now());
        let snapshots = &shared.storage.snapshots;
        if let Some((frozen, meta)) = self.frozen.get_mut().take() {
            let index = meta.last.unwrap_or_default().index();
            let pace = Pace::begin::<R>(&shared.storage.wal, shared.config.timing.heartbeat);
            let written =
                snapshots.write::<R, _>(frozen, meta, shared.config.limits.snapshot_piece_bytes, pace).await?;
            let Some((frozen, staged)) = written else {
                warn!("gave up a snapshot, since the disk has no room for it");
                // openraft requires a snapshot anyway, and ignores one that is no newer than its last.
                return snapshots.current().map_or_else(empty_snapshot, Ok);
            };
            let (bytes, file) = (staged.file.bytes().len(), staged.file.clone());
            let owner = shared.clone();
            let rebase = move |file| owner.machine.write(|machine| machine.snapshot_written(frozen, file));
            snapshots.adopt::<R, _>(staged, rebase).await?;
            info!(index = index.0, bytes, took = ?R::now() - started, "wrote a snapshot");
            R::observe(Event::SnapshotTaken(&file));
        }
        snapshots.current().ok_or_else(|| Fault::Raft("the state could not be frozen".to_owned()))
    }
}

fn empty_snapshot() -> Result<SnapshotFile, Fault> {
    let mut writer = SnapshotWriter::default();
    writer.finish(SnapshotMeta::default());
    Ok(SnapshotFile::open("", writer.take())?)
}

impl<R: Runtime, M: StateMachine> RaftSnapshotBuilder<Types<R>> for Builder<R, M> {
    type SnapshotData = SnapshotData<M>;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot<M>> {
        let built = self.build().await;
        self.shared.snapshot_point.set_writing(false);
        built.map(|file| SnapshotData::Stored(file).with_meta()).map_err(|fault| self.shared.fail(fault))
    }
}
