//! The traits that each part of the replicated state implements. No method has a default, so a section that leaves one
//! out does not compile. docs/architecture.md walks through adding a section.

use prost::Message;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{SnapshotFile, SnapshotWriter};

use crate::command::Response;
use crate::error::StoreError;
use crate::proto::store::{ClockStep, IndexBlock, Summary};

/// One part of the replicated state, such as the keys or the leases.
pub trait Section {
    /// A command for this section, with whatever the command needs of other sections.
    type Command<'a>
    where
        Self: Sized;

    /// Applies a command. The result must depend only on the section and the arguments. A refused command changes
    /// nothing, and no command may panic.
    fn apply(&mut self, command: Self::Command<'_>, context: Context) -> Result<Response, StoreError>
    where
        Self: Sized;

    /// The first cluster version whose members all have this section. Until the cluster has reached it, the comparison
    /// of members leaves the section out, so an upgraded member still agrees with the others.
    fn since_version(&self) -> u32;

    /// On the leader: notes in `step` which of the section's timers have been started, and says whether a clock step is
    /// needed.
    fn plan_step(&self, step: &mut ClockStep, context: Context) -> StepNeeded;

    /// On every member: advances the section's timers by a clock step from the log, and ends what has expired.
    fn pass_time(&mut self, step: &ClockStep, context: Context);

    /// The bytes that the section counts against the quota. They are the same on every member.
    fn size_bytes(&self) -> u64;

    /// About how much memory the section takes. Members use it to decide whether to admit writes.
    fn memory_bytes(&self) -> u64;

    /// Prepares the section for a cluster that may have lost writes.
    fn recover(&mut self, recovery: Recovery) -> Result<(), StoreError>;

    /// A frozen copy of the section. Commands wait meanwhile, so this has to be quick.
    fn freeze(&self) -> Box<dyn Image>;

    /// A loader that fills this empty section from a snapshot.
    fn loader(&mut self) -> Box<dyn Loader + '_>;
}

/// A frozen copy of a section at one point of the log. It is saved or hashed on another thread, while commands go on.
pub trait Image: Send {
    /// Writes about one block, or adds to the summary that ends the snapshot. Returns false once all is written.
    fn save_more(&mut self, out: &mut SnapshotWriter, summary: &mut Summary) -> Result<bool, Damage>;

    /// A checksum of the section's replicated state. It is the same after loading a snapshot or applying the log.
    fn hash(self: Box<Self>) -> Result<u32, StoreError>;
}

/// Fills a section from the blocks of a snapshot's index.
pub trait Loader {
    /// Takes the section's own rows out of one block of the snapshot's index. Its message begins at `offset` in `file`.
    fn read_block(&mut self, block: &mut IndexBlock, file: &SnapshotFile, offset: u64);

    /// Fills the section with the rows read. Returns `None` if they contradict each other, or using them could panic.
    fn finish(self: Box<Self>, summary: &Summary, file: &SnapshotFile) -> Option<()>;
}

/// What the store tells a section beside the command.
#[derive(Clone, Copy, Debug)]
pub struct Context {
    /// Whether a client of this member waits for the response. If not, parts of the response may be left out.
    pub has_waiting_client: bool,
    /// Whether NOSPACE is clear. Only a command that [checks this itself](crate::command::QuotaEffect) ever sees false.
    pub is_within_quota: bool,
    /// Whether CORRUPT has stopped all members.
    pub is_corrupt: bool,
}

/// How soon the leader has to propose a step of the replicated clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StepNeeded {
    /// No timer is running, so no step is needed.
    No,
    AtInterval,
    /// A step is needed at once, since more timers have expired than the last step could end.
    Now,
}

/// The occasion on which sections prepare for a cluster that may have lost writes.
#[derive(Clone, Copy, Debug)]
pub enum Recovery {
    /// A backup is being restored into a data folder. `bump` is `--bump-revision`, or zero.
    Restore { bump: u64 },
    /// The first command after a restore or `--force-new-cluster`. Each number that clients order by has to move past
    /// those that lost writes may have had: see [`number_after_skip`].
    Skip { wall_clock_ms: u64 },
}

/// The latest clock reading that a skip uses, in the year 2112. It leaves half of the numbers below 2^53, which JSON
/// readers keep exact.
const CLOCK_MS_MAX: u64 = (1 << 52) / 1000;
/// How many lost writes a skip allows for when the clock is behind the current number.
const LOST_WRITES_MAX: i64 = 1 << 32;

/// A number above any that lost writes may have had, and at most `max` unless `current` is beyond that.
///
/// Nobody knows how far the old cluster got, or how often the same file has been restored. But no cluster makes a
/// million revisions a second, so the microseconds since 1970 are above them all. Where the clock is behind, the result
/// still rises with it, so that two restores of one file differ.
pub fn number_after_skip(current: i64, wall_clock_ms: u64, max: i64) -> i64 {
    let clock_ms = wall_clock_ms.min(CLOCK_MS_MAX) as i64;
    if clock_ms * 1000 > current {
        clock_ms * 1000
    } else {
        (current + LOST_WRITES_MAX + clock_ms).min(max).max(current)
    }
}

/// A checksum of the messages, in their order.
pub fn hash_of<M: Message>(messages: impl IntoIterator<Item = M>) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    messages.into_iter().for_each(|message| hasher.update(&message.encode_length_delimited_to_vec()));
    hasher.finalize()
}
