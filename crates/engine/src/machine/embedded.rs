//! Adapts an embedding program's state machine to the engine's.

use std::error::Error as StdError;

use bytes::Bytes;
use quorate_log::proposals::Priority;
use quorate_log::proto::raft::StatePiece;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{BLOCK_BYTES_TARGET, SnapshotFile, SnapshotWriter};
use quorate_rt::Runtime;

use super::Frozen;
use crate::fault::Fault;
use crate::{Engine, Unavailable, machine};

/// The size limit of a command, well below what a frame between members can carry.
pub const COMMAND_BYTES_MAX: usize = 16 << 20;

/// A state that changes only by commands. Every replica begins with the default, and applies the same commands in the
/// same order.
pub trait StateMachine: Default + Send + Sync + 'static {
    /// The machine's permanent name, which must not be empty.
    /// A replica refuses data folders and clusters of another name.
    const NAME: &'static str;

    /// What the proposer of a command gets back.
    type Output: Send + 'static;

    /// Applies a command. The result must depend only on the state and `command`: no clock, no randomness, no order of
    /// a hash map. It must not panic, whatever the bytes, since every replica would stop at that command for good.
    fn apply(&mut self, command: &[u8]) -> Self::Output;

    /// Serializes the whole state. No command is applied meanwhile.
    fn snapshot(&self) -> Vec<u8>;

    /// Rebuilds the state from bytes that `snapshot` returned, in this version of the program or an earlier one.
    /// An error stops the replica, and leaves its files as they are.
    fn restore(snapshot: &[u8]) -> Result<Self, Box<dyn StdError + Send + Sync>>;
}

/// Wraps an embedding program's state machine, so that the engine can replicate it.
#[derive(Default)]
pub struct Embedded<M>(M);

/// The bytes of an embedded machine's snapshot that are not yet written.
pub struct EmbeddedSnapshot(Bytes);

impl Frozen for EmbeddedSnapshot {
    fn write_more(&mut self, out: &mut SnapshotWriter) -> Result<bool, Damage> {
        out.index_block(&StatePiece { bytes: self.0.split_to(self.0.len().min(BLOCK_BYTES_TARGET)) });
        Ok(!self.0.is_empty())
    }
}

impl<M: StateMachine> machine::StateMachine for Embedded<M> {
    const KIND: &'static str = M::NAME;

    type Outcome = M::Output;
    type Frozen = EmbeddedSnapshot;
    type Loaded = M;

    fn apply(&mut self, command: Bytes, _: bool) -> Result<M::Output, Fault> {
        Ok(self.0.apply(&command))
    }

    fn freeze(&mut self) -> EmbeddedSnapshot {
        EmbeddedSnapshot(self.0.snapshot().into())
    }

    fn snapshot_written(&mut self, frozen: EmbeddedSnapshot, _: SnapshotFile) -> impl Send + 'static + use<M> {
        frozen
    }

    fn load(file: &SnapshotFile) -> Result<M, Fault> {
        let mut whole = Vec::new();
        file.read_index(|piece: StatePiece| whole.extend_from_slice(&piece.bytes))?;
        M::restore(&whole).map_err(|error| Fault::Unrestorable(error.to_string()))
    }

    fn restore(&mut self, loaded: M) -> impl Send + 'static + use<M> {
        std::mem::replace(&mut self.0, loaded)
    }
}

impl<R: Runtime, M: StateMachine> Engine<R, Embedded<M>> {
    pub async fn execute(&self, command: Bytes) -> Result<M::Output, Unavailable> {
        self.propose(Priority::Normal, command).await
    }

    pub async fn query<T>(&self, is_linearizable: bool, read: impl FnOnce(&M) -> T) -> Result<T, Unavailable> {
        if is_linearizable {
            self.linearize().await?;
        }
        self.ready().await?;
        self.read(|embedded| read(&embedded.0)).await
    }
}
