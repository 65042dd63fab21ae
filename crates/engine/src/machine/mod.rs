//! The state machine that the engine replicates.

pub(crate) mod applying;
pub mod embedded;
pub(crate) mod lock;
pub mod progress;
pub(crate) mod snapshot_point;

use bytes::Bytes;
use quorate_log::LogIndex;
use quorate_log::storage::damage::Damage;
pub use quorate_log::storage::snapshot::Frozen;
use quorate_log::storage::snapshot::SnapshotFile;

use crate::fault::Fault;

/// A state that the engine replicates by applying commands.
/// If any method reports damage, the member stops and then repairs itself from its peers.
pub trait StateMachine: Send + Sync + 'static {
    /// The name of this kind of machine.
    /// The data folder stores it, so that another kind does not mistake the folder for a damaged one of its own.
    const KIND: &'static str = "";

    /// What the proposer of a command gets back.
    type Outcome: Send + 'static;
    type Frozen: Frozen;
    /// The state as read from a snapshot.
    type Loaded: Send + 'static;

    /// Applies a command. It must depend only on the state and `command`, and must not panic whatever the bytes.
    /// If `answered` is false the outcome is discarded. A fault stops the member, and is not the command's result.
    fn apply(&mut self, command: Bytes, answered: bool) -> Result<Self::Outcome, Fault>;

    /// The command that skips the numbers, such as revisions, that writes lost in a restore or a forced cluster may
    /// have used. `None` if the state has no such numbers.
    fn skip_command(_wall_clock_ms: u64) -> Option<Bytes> {
        None
    }

    /// Whether a few hundred such commands are sure to take only milliseconds, so that heartbeats can wait for them.
    fn is_quick(&self, _command: Bytes) -> bool {
        false
    }

    /// Whether any client of this member waits for changes that other members propose, as a watch does.
    fn is_watched(&self) -> bool {
        false
    }

    /// Called before an entry's commands are applied. They are views of `batch`, which may be in memory or in the WAL.
    fn begin_entry(&mut self, _index: LogIndex, _batch: &Bytes) {}

    /// Offers the WAL's views of applied entries, in order, to a machine that keeps parts of them. Each ends with its batch.
    fn entries_written(&mut self, _entries: &[(LogIndex, Bytes)]) {}

    /// At least `bytes_min` of immutable pieces that the machine could read from a file as well as from memory, or none.
    fn spillable(&self, _bytes_min: usize) -> Vec<Bytes> {
        Vec::new()
    }

    /// Offers a file that holds those pieces in a row. It is deleted already, and lasts until its last view is dropped.
    fn spilled(&mut self, _pieces: &[Bytes], _file: &Bytes) {}

    /// Called after each batch of commands, before anyone can read the state.
    fn finish_applying(&mut self) -> Result<(), Damage> {
        Ok(())
    }

    /// Whether a snapshot would now free much disk space.
    fn wants_snapshot(&self) -> bool {
        false
    }

    /// The size of a snapshot taken now, if that can be estimated quickly. Too high is better than too low.
    fn snapshot_bytes(&self) -> Option<u64> {
        None
    }

    /// Takes a point-in-time view of the state for a snapshot. It must be quick, since commands wait meanwhile.
    fn freeze(&mut self) -> Self::Frozen;

    /// Called once `frozen` is durable in `file`.
    /// The returned value is dropped on a blocking thread, so that a slow drop delays nothing.
    fn snapshot_written(&mut self, frozen: Self::Frozen, file: SnapshotFile) -> impl Send + 'static + use<Self>;

    fn load(file: &SnapshotFile) -> Result<Self::Loaded, Fault>;

    /// Replaces the state. The returned value is dropped on a blocking thread, so that a slow drop delays nothing.
    fn restore(&mut self, loaded: Self::Loaded) -> impl Send + 'static + use<Self>;
}
