//! openraft's state machine: applies entries, and takes and installs snapshots.

use std::io;
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftSnapshotBuilder, RaftStateMachine};
use parking_lot::Mutex;
use tracing::info;

use super::types::{LeaderTerm, RaftLogId, RaftSnapshotMeta, RaftStoredMembership, Types};
use crate::core::MemberId;
use crate::core::proto::raft::SnapshotMeta;
use crate::core::snapshot::SnapshotFile;
use crate::engine::env::{Durability, Event, Runtime};
use crate::engine::fault::Fault;
use crate::engine::machine::StateMachine;
use crate::engine::shared::Shared;
use crate::engine::storage::{INCOMING, Staged};

/// A long replay lets other tasks run after this many commands.
const COMMANDS_PER_TURN: usize = 512;

pub type Snapshot<M> = openraft::Snapshot<LeaderTerm, MemberId, Vec<String>, SnapshotData<M>>;

pub enum SnapshotData<M: StateMachine> {
    /// A member's current snapshot.
    Stored(SnapshotFile),
    /// One from the leader, checked and loaded.
    Received(Staged, M::Loaded),
}

impl<M: StateMachine> SnapshotData<M> {
    pub fn file(&self) -> &SnapshotFile {
        match self {
            Self::Stored(file) | Self::Received(Staged { file, .. }, _) => file,
        }
    }

    pub fn with_meta(self) -> Snapshot<M> {
        Snapshot { meta: self.file().meta().into(), snapshot: self }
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
        let index = staged.file.meta().last.unwrap_or_default().index;
        snapshots.adopt::<R, _>(staged, |file| self.0.restore(file.meta().clone(), loaded)).await?;
        info!(index, "installed the leader's snapshot");
        R::observe(Event::SnapshotInstalled(index));
        self.0.remember_members().await
    }
}

impl<R: Runtime, M: StateMachine> RaftStateMachine<Types<R>> for Applier<R, M> {
    type SnapshotData = SnapshotData<M>;
    type SnapshotBuilder = Builder<R, M>;

    async fn applied_state(&mut self) -> io::Result<(Option<RaftLogId>, RaftStoredMembership)> {
        let meta = RaftSnapshotMeta::from(&self.0.replica.read().meta);
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types<R>>>> + Unpin + Send,
    {
        let mut commands = 0;
        while let Some((entry, responder)) = entries.try_next().await? {
            let applied = self.0.apply(&entry.into()).map_err(|damage| self.0.fail(damage))?;
            commands += applied.commands;
            if applied.concerns_members {
                self.0.remember_members().await.map_err(|fault| self.0.fail(fault))?;
            }
            if let Some(responder) = responder {
                responder.send(());
            }
            if commands >= COMMANDS_PER_TURN {
                commands = 0;
                R::yield_now().await;
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder<R, M> {
        Builder { shared: self.0.clone(), frozen: Mutex::new(Some(self.0.freeze())) }
    }

    async fn install_snapshot(&mut self, _: &RaftSnapshotMeta, data: SnapshotData<M>) -> io::Result<()> {
        self.install(data).await.map_err(|fault| self.0.fail(fault))
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot<M>>> {
        Ok(self.0.storage.snapshots.current().map(|file| SnapshotData::Stored(file).with_meta()))
    }
}

pub struct Builder<R: Runtime, M: StateMachine> {
    shared: Arc<Shared<R, M>>,
    /// Behind a lock only because openraft wants a builder to be `Sync`.
    frozen: Mutex<Option<(M::Frozen, SnapshotMeta)>>,
}

impl<R: Runtime, M: StateMachine> Builder<R, M> {
    async fn build(&mut self) -> Result<SnapshotFile, Fault> {
        let (shared, started) = (&self.shared, R::now());
        let snapshots = &shared.storage.snapshots;
        if let Some((frozen, meta)) = self.frozen.get_mut().take() {
            let index = meta.last.unwrap_or_default().index;
            let (frozen, staged) =
                snapshots.write::<R, _>(frozen, meta, shared.config.limits.snapshot_piece_bytes).await?;
            let bytes = staged.file.bytes().len();
            snapshots
                .adopt::<R, _>(staged, |file| shared.replica.write().machine.snapshot_written(frozen, file))
                .await?;
            info!(index, bytes, took = ?R::now() - started, "wrote a snapshot");
            R::observe(Event::SnapshotTaken);
        }
        Ok(snapshots.current().expect("this snapshot or a later one was adopted"))
    }
}

impl<R: Runtime, M: StateMachine> RaftSnapshotBuilder<Types<R>> for Builder<R, M> {
    type SnapshotData = SnapshotData<M>;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot<M>> {
        let built = self.build().await;
        built.map(|file| SnapshotData::Stored(file).with_meta()).map_err(|fault| self.shared.fail(fault))
    }
}
