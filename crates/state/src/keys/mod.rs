//! The store's section for keys: their versions, their history, and the requests that read and write them.

mod history;
mod image;
mod import;
mod index;
pub mod key_range;
mod loader;
mod postponed;
mod range;
pub mod requests;
pub mod retention;
pub mod space;
mod txn;
pub mod validate;
mod view;
mod write;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use quorate_log::proto::raft::LogId;

pub use self::history::StoredChange;
pub(crate) use self::image::KeysImage;
pub use self::import::ImportError;
use self::key_range::{Key, KeyRange};
use self::loader::KeysLoader;
use self::postponed::ReadPostponer;
pub use self::postponed::{PostponedReads, ReadAllowance};
pub use self::range::{EncodedRange, RangePieces};
use self::space::Space;
#[cfg(test)]
pub(crate) use self::txn::{KEYS_VISITED_MAX, READ_BYTES_MAX};
pub use self::view::View;
use crate::command::Response;
use crate::error::{ApiError, StoreError};
use crate::leases::Leases;
use crate::log_entry::LogEntry;
use crate::proto::etcd::{DeleteRangeRequest, PutRequest, TxnRequest};
use crate::proto::mvcc::KeyValue;
use crate::proto::store::{ClockStep, SkippedRevisions};
use crate::section::{Context, Image, Loader, Recovery, Section, StepNeeded, number_after_skip};
use crate::{LeaseId, Revision};

/// The highest revision that an import or a skip may move to. It leaves enough numbers to count on from there.
pub const REVISION_MAX: Revision = Revision((LogId::COUNT_MAX / 2) as i64);
/// What a change costs in a snapshot beside its key and value, roughly.
const CHANGE_OVERHEAD_BYTES: u64 = 64;

/// etcd's multi-version key-value store, as a section of the replicated state.
#[derive(Default)]
pub struct Keys {
    view: View,
    space: Space,
    /// The deleted keys still in the index, oldest first.
    deletions: VecDeque<(Revision, Key)>,
    /// The read allowance and postponed reads of the command being applied. It is `None` between commands.
    postponing: Option<ReadPostponer>,
    /// The log entry whose commands are being applied, if the member has named it.
    pub(crate) entry: Option<LogEntry>,
    /// How many changes were made before the compaction point.
    compacted_changes: u64,
    /// The bytes that the live keys take in a snapshot's index.
    key_row_bytes: u64,
    /// The keys of the service registry that the current command has changed.
    registry_changes: Vec<Bytes>,
    /// Keys written since this section was loaded. It serves metrics, and is not replicated.
    pub puts_applied: u64,
    /// Keys deleted since this section was loaded. It serves metrics, and is not replicated.
    pub deletes_applied: u64,
}

/// The bytes that one change counts against the quota.
pub fn size_of(kv: &KeyValue) -> u64 {
    (kv.key.len() + kv.value.len()) as u64 + CHANGE_OVERHEAD_BYTES
}

impl Keys {
    pub fn view(&self) -> &View {
        &self.view
    }

    /// The total bytes that all compactions so far have freed.
    pub fn freed_bytes(&self) -> u64 {
        self.space.freed_bytes
    }

    pub(crate) fn take_registry_changes(&mut self) -> Vec<Bytes> {
        std::mem::take(&mut self.registry_changes)
    }

    pub(crate) fn relocate(&mut self, entries: &[LogEntry]) {
        self.view.history.relocate(entries);
    }

    pub(crate) fn spill(&mut self, pieces: &[Bytes], file: &Bytes) {
        self.view.history.spill(pieces, file);
    }

    /// After a load or an import, tells each lease which keys are attached to it.
    pub(crate) fn attach_to(&self, leases: &mut Leases) {
        if !leases.is_empty() {
            let leased = self.view.alive_in(KeyRange::ALL).filter(|entry| entry.value.lease != LeaseId(0));
            leased.for_each(|entry| leases.move_key(&entry.key.to_vec(), LeaseId(0), entry.value.lease));
        }
    }

    /// Jumps to revision `end`. The revisions passed over count as compacted, and those before them stay readable.
    fn skip_to(&mut self, end: Revision) {
        let (start, view) = (self.view.revision + 1, &mut self.view);
        let kept = view.skipped.iter().copied().filter(|skipped| skipped.end > view.compacted.0);
        view.skipped =
            Arc::from_iter(kept.chain((start < end).then_some(SkippedRevisions { start: start.0, end: end.0 })));
        view.revision = end;
    }
}

/// A command for the keys section. Writes come with the leases, since they attach and detach keys.
pub enum Command<'a> {
    Put(&'a PutRequest, &'a mut Leases),
    DeleteRange(&'a DeleteRangeRequest, &'a mut Leases),
    Txn(&'a TxnRequest, &'a mut Leases),
    Compact(Revision),
}

impl Section for Keys {
    type Command<'a> = Command<'a>;

    fn apply(&mut self, command: Command, Context { has_waiting_client, .. }: Context) -> Result<Response, StoreError> {
        let revision = self.view.revision + 1;
        Ok(match command {
            Command::Put(put, leases) => {
                leases.check_exists(put.lease())?;
                self.check_kept_key_exists(put)?;
                Response::Put(self.put(put, revision, has_waiting_client, leases)?)
            }
            Command::DeleteRange(delete, leases) => {
                Response::DeleteRange(self.delete_range(delete, revision, has_waiting_client, leases)?)
            }
            Command::Txn(txn, leases) => Response::Txn(self.txn(txn, has_waiting_client, leases)?),
            Command::Compact(revision) => Response::Compact(self.compact(revision)?),
        })
    }

    fn since_version(&self) -> u32 {
        1
    }

    fn plan_step(&self, _: &mut ClockStep, _: Context) -> StepNeeded {
        StepNeeded::No
    }

    fn pass_time(&mut self, _: &ClockStep, _: Context) {}

    fn size_bytes(&self) -> u64 {
        self.space.written_bytes.saturating_sub(self.space.freed_bytes)
    }

    fn memory_bytes(&self) -> u64 {
        (index::memory_bytes(&self.view.index) + self.view.history.memory_bytes()) as u64
    }

    fn recover(&mut self, recovery: Recovery) -> Result<(), StoreError> {
        match recovery {
            Recovery::Restore { bump: 0 } => {}
            Recovery::Restore { bump } => {
                let bumped = self
                    .view
                    .revision
                    .0
                    .checked_add_unsigned(bump)
                    .map(Revision)
                    .filter(|&bumped| bumped <= REVISION_MAX);
                self.view.revision = bumped.ok_or(ApiError::Invalid("that revision is too high"))?;
                self.compact(self.view.revision)?;
            }
            Recovery::Skip { wall_clock_ms } => {
                self.skip_to(Revision(number_after_skip(self.view.revision.0, wall_clock_ms, REVISION_MAX.0)))
            }
        }
        Ok(())
    }

    fn freeze(&self) -> Box<dyn Image> {
        Box::new(KeysImage::of(self))
    }

    fn loader(&mut self) -> Box<dyn Loader + '_> {
        Box::new(KeysLoader::new(self))
    }
}
