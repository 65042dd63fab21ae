//! What the engine replicates.

pub(crate) mod applying;
pub mod embedded;
pub(crate) mod lock;
pub mod progress;

use bytes::Bytes;
use quorate_log::storage::damage::Damage;
pub use quorate_log::storage::snapshot::Frozen;
use quorate_log::storage::snapshot::SnapshotFile;

use crate::fault::Fault;

/// Damage from any method stops the member, which then repairs itself from its peers.
pub trait StateMachine: Send + Sync + 'static {
    /// A data folder keeps it, so that no other kind of machine takes the folder for a damaged one of its own.
    const KIND: &'static str = "";

    /// What the proposer of a command gets back.
    type Outcome: Send + 'static;
    type Frozen: Frozen;
    /// The state as read from a snapshot.
    type Loaded: Send + 'static;

    /// Must depend on nothing but the state and `command`, and must not panic whatever the bytes.
    /// With `answered` false the outcome is thrown away. A fault stops the member, and is no verdict on the command.
    fn apply(&mut self, command: Bytes, answered: bool) -> Result<Self::Outcome, Fault>;

    /// The command that passes over the numbers that lost writes may have had, if the state has any such.
    fn skip_command(_wall_clock_ms: u64) -> Option<Bytes> {
        None
    }

    /// Whether a few dozen such commands surely take no more than milliseconds, so that heartbeats can wait for them.
    fn is_quick(&self, _command: Bytes) -> bool {
        false
    }

    /// Whether anyone here waits for changes that others propose.
    fn is_watched(&self) -> bool {
        false
    }

    /// Follows each run of commands, before anyone can read the state.
    fn finish_applying(&mut self) -> Result<(), Damage> {
        Ok(())
    }

    /// Whether a snapshot would now give much space back.
    fn wants_snapshot(&self) -> bool {
        false
    }

    /// The size of a snapshot taken now, if that can be told quickly. It should rather be too high.
    fn snapshot_bytes(&self) -> Option<u64> {
        None
    }

    /// Must be quick, since commands wait meanwhile.
    fn freeze(&mut self) -> Self::Frozen;

    /// `frozen` is now durable in `file`. What is returned is dropped where that holds nobody up.
    fn snapshot_written(&mut self, frozen: Self::Frozen, file: SnapshotFile) -> impl Send + 'static + use<Self>;

    fn load(file: &SnapshotFile) -> Result<Self::Loaded, Fault>;

    /// Replaces the state. What is returned is dropped where that holds nobody up.
    fn restore(&mut self, loaded: Self::Loaded) -> impl Send + 'static + use<Self>;
}
