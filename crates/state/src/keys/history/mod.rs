//! Every retained change in the order it was made, each linked to the one before it on the same key.
//!
//! Changes up to the last snapshot are read from that file. Later ones are short records, which point into the log and
//! move to a file of their own once there are many. So the history takes a byte or two of memory for each change. The
//! index refers to changes by number, and a new snapshot replaces all these files without touching it.

mod archive;
mod change;
mod recent;
mod record;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use quorate_log::storage::damage::Damage;

pub use self::archive::Archive;
pub(super) use self::archive::RowIndex;
pub use self::change::StoredChange;
use self::recent::Recent;
use crate::Revision;
use crate::log_entry::LogEntry;
use crate::proto::mvcc::KeyValue;

/// A change's revision, and the number of the previous change to the same key, or zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    pub revision: Revision,
    pub previous: u64,
}

/// The retained changes by number: older ones in a snapshot file, and recent ones in the log.
#[derive(Clone, Default)]
pub struct History {
    archive: Option<Arc<Archive>>,
    recent: Recent,
}

impl History {
    pub(super) fn from_archive(archive: Archive) -> Self {
        Self { recent: Recent::after(archive.last_change), archive: Some(Arc::new(archive)) }
    }

    /// The number that the next change will get.
    pub fn end(&self) -> u64 {
        self.recent.end()
    }

    /// About how much memory the history will take once the recent changes are in a snapshot too.
    pub fn memory_bytes(&self) -> usize {
        let (archived, last) = self.archive.as_ref().map_or((0, 0), |it| (it.rows.len(), it.last_change));
        RowIndex::memory_bytes_for(archived + (self.end() - 1 - last) as usize)
    }

    /// Adds a change. If its key and value lie inside `entry`, only their positions are kept.
    pub(super) fn push(&mut self, kv: KeyValue, previous: u64, obsolete_bytes: u64, entry: Option<&LogEntry>) {
        self.recent.push(kv, previous, obsolete_bytes, entry);
    }

    /// Records that the last change kept the value of the previous change to its key.
    pub(super) fn note_value_kept(&mut self) {
        self.recent.note_value_kept();
    }

    /// Switches to `archive` for all the changes that it holds, and releases the files that served them before.
    pub(super) fn rebase(&mut self, archive: Archive) {
        self.recent.drop_through(archive.last_change);
        self.archive = Some(Arc::new(archive));
        for number in self.recent.changes_with_kept_values() {
            let previous = self.get(number).and_then(|change| self.get(change.previous));
            // Damage is left for a reader to report.
            if let Ok(value) = previous.map(|previous| previous.shared_value()) {
                self.recent.move_kept_value(number, value);
            }
        }
    }

    pub(super) fn relocate(&mut self, entries: &[LogEntry]) {
        self.recent.relocate(entries);
    }

    /// The oldest records that are still in memory, as many as make `bytes_min`. There are none until they do.
    pub fn spillable(&self, bytes_min: usize) -> Vec<Bytes> {
        self.recent.spillable(bytes_min)
    }

    pub(super) fn spill(&mut self, pieces: &[Bytes], file: &Bytes) {
        self.recent.spill(pieces, file);
    }

    /// Reads a change that the index or a link names, and verifies its checksum.
    pub fn get(&self, number: u64) -> Result<StoredChange<'_>, Damage> {
        match self.archive_of(number) {
            Some(archive) => archive.get(number),
            None => self.recent.get(number),
        }
    }

    /// A copy of a change's key and value.
    pub fn kv(&self, number: u64) -> Result<KeyValue, Damage> {
        self.get(number).map(|change| change.to_key_value())
    }

    /// The link of change `number`, or `None` if there is no such change, or compaction has dropped it.
    pub fn link(&self, number: u64) -> Result<Option<Link>, Damage> {
        match self.archive_of(number) {
            _ if !(1..self.end()).contains(&number) => Ok(None),
            Some(archive) => archive.link(number),
            None => self.recent.link(number).map(Some),
        }
    }

    /// Follows a key's links back from `number` to the change in force at `revision`.
    pub fn change_at_revision(&self, mut number: u64, revision: Revision) -> Result<Option<u64>, Damage> {
        loop {
            match self.link(number)? {
                None => return Ok(None),
                Some(link) if link.revision <= revision => return Ok(Some(number)),
                Some(link) => number = link.previous,
            }
        }
    }

    /// The numbers of the changes from `revision` on. `revision` must not be compacted away.
    pub fn since(&self, revision: Revision) -> Result<Range<u64>, Damage> {
        // Only changes before the compaction point are ever dropped, so a missing one is too early.
        let is_too_early = |number| Ok::<_, Damage>(self.link(number)?.is_none_or(|link| link.revision < revision));
        // Most searches are for recent revisions. Going back from the end spares them the pages of old changes.
        let (mut low, mut high) = (self.end(), self.end());
        while low > 1 && !is_too_early(low - 1)? {
            (low, high) = (low.saturating_sub(2 * (self.end() - low) + 1).max(1), low - 1);
        }
        while low < high {
            let middle = low + (high - low) / 2;
            if is_too_early(middle)? { low = middle + 1 } else { high = middle }
        }
        Ok(low..self.end())
    }

    fn archive_of(&self, number: u64) -> Option<&Archive> {
        self.archive.as_deref().filter(|archive| number <= archive.last_change)
    }
}
