//! The state as it was frozen at an entry that asks every member for a snapshot.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use quorate_log::proto::raft::SnapshotMeta;

use super::StateMachine;

pub type FrozenAt<M> = (<M as StateMachine>::Frozen, SnapshotMeta);

/// Holds a frozen state until openraft is ready to have it written.
pub struct SnapshotPoint<M: StateMachine> {
    waiting: Mutex<Option<FrozenAt<M>>>,
    is_writing: AtomicBool,
}

impl<M: StateMachine> Default for SnapshotPoint<M> {
    fn default() -> Self {
        Self { waiting: Mutex::default(), is_writing: AtomicBool::default() }
    }
}

impl<M: StateMachine> SnapshotPoint<M> {
    /// Replaces the state that waits to be written, and returns it.
    pub fn replace(&self, frozen: Option<FrozenAt<M>>) -> Option<FrozenAt<M>> {
        std::mem::replace(&mut self.waiting.lock(), frozen)
    }

    pub fn is_waiting(&self) -> bool {
        self.waiting.lock().is_some()
    }

    /// Whether any snapshot is being written, from such a point or not.
    pub fn is_writing(&self) -> bool {
        self.is_writing.load(Relaxed)
    }

    pub fn set_writing(&self, is_writing: bool) {
        self.is_writing.store(is_writing, Relaxed);
    }
}
