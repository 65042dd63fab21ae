//! The store and its watches, as the engine's state machine.

use std::collections::BTreeMap;
use std::task::Waker;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use prost::Message;

use crate::core::damage::Damage;
use crate::core::error::{ApiError, StoreError};
use crate::core::proto::store::Command;
use crate::core::snapshot::{SnapshotFile, SnapshotWriter};
use crate::core::store::{ImageWriter, Response, Store};
use crate::core::watch::{self, StreamId, Watches};
use crate::engine::machine::{Frozen, StateMachine};

/// Less than this is not worth a snapshot.
const FREED_BYTES_MIN: u64 = 1 << 20;

pub struct Keyspace {
    store: Store,
    /// Reached only through the state, so it has always seen exactly what the store has.
    watching: Mutex<Watching>,
    freed_bytes_at_snapshot: u64,
}

pub struct Watching {
    pub watches: Watches,
    /// The streams that wait for events.
    pub idle: BTreeMap<StreamId, Waker>,
}

impl Keyspace {
    pub(super) fn new(limits: watch::Limits) -> Self {
        let store = Store::default();
        let watching = Watching { watches: Watches::new(limits, store.view()), idle: BTreeMap::new() };
        Self { store, watching: Mutex::new(watching), freed_bytes_at_snapshot: 0 }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn watching(&self) -> MutexGuard<'_, Watching> {
        self.watching.lock()
    }
}

impl StateMachine for Keyspace {
    type Outcome = Result<Response, ApiError>;
    type Frozen = ImageWriter;
    type Loaded = Store;

    fn apply(&mut self, command: Bytes, answered: bool) -> Result<Self::Outcome, Damage> {
        match self.store.apply(&Command::decode(command).unwrap_or_default(), answered) {
            Ok(response) => Ok(Ok(response)),
            Err(StoreError::Refused(refusal)) => Ok(Err(refusal)),
            Err(StoreError::Damaged(damage)) => Err(damage),
        }
    }

    fn finish_applying(&mut self) -> Result<(), Damage> {
        let Watching { watches, idle } = self.watching.get_mut();
        watches.publish(self.store.view())?.iter().filter_map(|stream| idle.remove(stream)).for_each(Waker::wake);
        Ok(())
    }

    /// Compaction has freed half of the data.
    fn wants_snapshot(&self) -> bool {
        let freed_bytes = self.store.freed_bytes().saturating_sub(self.freed_bytes_at_snapshot);
        freed_bytes >= self.store.size_bytes().max(FREED_BYTES_MIN)
    }

    fn freeze(&mut self) -> ImageWriter {
        self.freed_bytes_at_snapshot = self.store.freed_bytes();
        self.store.freeze()
    }

    fn snapshot_written(&mut self, frozen: ImageWriter, file: SnapshotFile) -> impl Send + 'static + use<> {
        let (archive, frozen_view) = frozen.into_archive(file);
        (self.store.rebase(archive), frozen_view)
    }

    fn load(file: &SnapshotFile) -> Result<Store, Damage> {
        Store::load(file)
    }

    fn restore(&mut self, loaded: Store) -> impl Send + 'static + use<> {
        let Watching { watches, idle } = self.watching.get_mut();
        watches.handle_restore(loaded.view());
        std::mem::take(idle).into_values().for_each(Waker::wake);
        self.freed_bytes_at_snapshot = loaded.freed_bytes();
        std::mem::replace(&mut self.store, loaded)
    }
}

impl Frozen for ImageWriter {
    fn write_more(&mut self, out: &mut SnapshotWriter) -> Result<bool, Damage> {
        ImageWriter::write_more(self, out)
    }
}
