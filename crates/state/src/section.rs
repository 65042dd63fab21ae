//! What a part of the replicated state has to provide. No method has a default, so a section that leaves one out does
//! not compile. docs/architecture.md walks through adding one.

use prost::Message;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{SnapshotFile, SnapshotWriter};

use crate::command::Response;
use crate::error::StoreError;
use crate::proto::store::{ClockStep, IndexBlock, Summary};

pub trait Section {
    /// One of its commands, with whatever that needs of other sections.
    type Command<'a>
    where
        Self: Sized;

    /// The result depends on nothing but the arguments. A refused command changes nothing, and no command may panic.
    fn apply(&mut self, command: Self::Command<'_>, context: Context) -> Result<Response, StoreError>
    where
        Self: Sized;

    /// On the leader: notes in `step` which timers it has seen started, and says whether a step is needed.
    fn plan_step(&self, step: &mut ClockStep, context: Context) -> StepNeeded;

    /// On every member: moves its timers on by a step from the log, and ends what has expired.
    fn pass_time(&mut self, step: &ClockStep, context: Context);

    /// What counts against the quota. It is the same on every member.
    fn size_bytes(&self) -> u64;

    /// About what it takes in memory, for admitting writes.
    fn memory_bytes(&self) -> u64;

    /// Prepares it for a cluster that may have lost writes.
    fn recover(&mut self, recovery: Recovery) -> Result<(), StoreError>;

    /// A copy of it as it is now. Commands wait meanwhile, so this has to be quick.
    fn freeze(&self) -> Box<dyn Image>;

    /// Fills an empty section from a snapshot.
    fn loader(&mut self) -> Box<dyn Loader + '_>;
}

/// A section at one point of the log. It is saved or hashed on another thread, while commands go on.
pub trait Image: Send {
    /// Writes about one block, or adds to the summary that ends the snapshot. Returns false once all is written.
    fn save_more(&mut self, out: &mut SnapshotWriter, summary: &mut Summary) -> Result<bool, Damage>;

    /// A checksum of all that is replicated. It is the same whether a member has loaded a snapshot or applied the log.
    fn hash(self: Box<Self>) -> Result<u32, StoreError>;
}

pub trait Loader {
    /// Takes the section's own rows out of one block of the snapshot's index.
    fn read_block(&mut self, block: &mut IndexBlock);

    /// Gives nothing if the rows contradict each other, or if using them could panic.
    fn finish(self: Box<Self>, summary: &Summary, file: &SnapshotFile) -> Option<()>;
}

/// What the store tells a section beside the command.
#[derive(Clone, Copy, Debug)]
pub struct Context {
    /// A client of this member waits for the response. Otherwise parts of it may be left out.
    pub is_answered: bool,
    /// NOSPACE is not in force. It is false only for a command that [checks this itself](crate::command::Growth).
    pub has_room: bool,
    /// CORRUPT has stopped all members.
    pub is_corrupt: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StepNeeded {
    /// No timer runs.
    No,
    AtInterval,
    /// More has expired than the last step could end.
    Now,
}

#[derive(Clone, Copy, Debug)]
pub enum Recovery {
    /// A backup is being made into a data folder. `bump` is `--bump-revision`, or zero.
    Restore { bump: u64 },
    /// The first command after a restore or `--force-new-cluster`. Each number that clients order by has to move past
    /// those that lost writes may have had: see [`after_skip`].
    Skip { wall_clock_ms: u64 },
}

/// The year 2112. It leaves half of the numbers below 2^53, which JSON's readers keep exact.
const CLOCK_MS_MAX: u64 = (1 << 52) / 1000;
/// The lost writes that are allowed for when the clock is behind the numbers.
const LOST_WRITES_MAX: i64 = 1 << 32;

/// A number above any that lost writes may have had, and at most `max` unless `current` is beyond that.
///
/// Nobody knows how far the old cluster got, or how often the same file has been restored. But no cluster makes a
/// million revisions a second, so the microseconds since 1970 are above them all. Where the clock is behind, the result
/// still rises with it, so that two restores of one file differ.
pub fn after_skip(current: i64, wall_clock_ms: u64, max: i64) -> i64 {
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
