//! Every retained change in the order it was made, each linked to the one before it on the same key.
//!
//! Changes up to the last snapshot are read from that file. Later ones hold views of the WAL. The index refers to
//! changes by number, so a new snapshot replaces both without touching it.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use quorate_log::checksum;
use quorate_log::storage::damage::{Damage, Problem};
use quorate_log::storage::snapshot::SnapshotFile;
use quorate_log::storage::wal;

use crate::Revision;
use crate::proto::mvcc::KeyValue;
use crate::proto::store::{Change, ChangeRow};

/// How many recent changes a chunk holds. A frozen view shares whole chunks, and a later write copies at most one.
const CHUNK_CHANGES: usize = if cfg!(test) { 4 } else { 128 };

/// The changes in a snapshot file.
pub struct Archive {
    pub file: SnapshotFile,
    /// The changes' index rows in order of number, with gaps where compaction dropped changes.
    pub rows: Vec<ChangeRow>,
    pub last_change: u64,
}

#[derive(Clone)]
struct RecentChange {
    kv: KeyValue,
    obsolete_bytes: u64,
    previous: u64,
    checksum: u32,
    /// Whether the change kept the key's previous value, and so is a view of the file that held that value.
    keeps_value: bool,
}

/// A change's revision, and the number of the previous change to the same key, or zero.
#[derive(Clone, Copy)]
pub struct Link {
    pub revision: Revision,
    pub previous: u64,
}

/// The retained changes by number: older ones in a snapshot file, and recent ones in memory.
#[derive(Clone, Default)]
pub struct History {
    archive: Option<Arc<Archive>>,
    /// The number of the change before the first in `full_chunks`.
    origin: u64,
    full_chunks: Arc<Vec<Arc<Vec<RecentChange>>>>,
    open_chunk: Arc<Vec<RecentChange>>,
}

impl History {
    pub fn from_archive(archive: Archive) -> Self {
        Self { origin: archive.last_change, archive: Some(Arc::new(archive)), ..Self::default() }
    }

    /// The number that the next change will get.
    pub fn end(&self) -> u64 {
        self.origin + (self.full_chunks.len() * CHUNK_CHANGES + self.open_chunk.len()) as u64 + 1
    }

    /// The memory that the history will take once the recent changes are in a snapshot too.
    pub fn memory_bytes(&self) -> usize {
        let archived = self.archive.as_ref().map_or(0, |archive| archive.rows.len());
        (archived + self.full_chunks.len() * CHUNK_CHANGES) * size_of::<ChangeRow>()
    }

    pub fn push(&mut self, kv: KeyValue, previous: u64, obsolete_bytes: u64) {
        let checksum = checksum(&[&kv.key, &kv.value]);
        let chunk = Arc::make_mut(&mut self.open_chunk);
        chunk.reserve_exact(CHUNK_CHANGES - chunk.len());
        chunk.push(RecentChange { kv, obsolete_bytes, previous, checksum, keeps_value: false });
        if self.open_chunk.len() == CHUNK_CHANGES {
            Arc::make_mut(&mut self.full_chunks).push(std::mem::take(&mut self.open_chunk));
        }
    }

    /// Records that the last change kept the value of the previous change to its key.
    pub fn note_value_kept(&mut self) {
        self.recent_mut(self.end() - 1).keeps_value = true;
    }

    /// Switches to `archive` for all the changes that it holds, and releases the files that served them before.
    pub fn rebase(&mut self, archive: Archive) {
        let archived_chunks = (archive.last_change - self.origin) as usize / CHUNK_CHANGES;
        self.full_chunks = Arc::new(self.full_chunks[archived_chunks..].to_vec());
        self.origin += (archived_chunks * CHUNK_CHANGES) as u64;
        let last_archived = archive.last_change;
        self.archive = Some(Arc::new(archive));
        // Clear the archived changes left in a chunk: it can take weeks to fill, and each of them may be the last view
        // of a deleted WAL segment.
        for number in self.origin + 1..=last_archived {
            self.recent_mut(number).kv = KeyValue::default();
        }
        for number in last_archived + 1..self.end() {
            let previous = self.recent(number).filter(|recent| recent.keeps_value).map(|recent| recent.previous);
            // Damage is left for a reader to report.
            if let Some(Ok(previous)) = previous.map(|previous| self.kv(previous)) {
                self.recent_mut(number).kv.value = previous.value;
            }
        }
    }

    /// Reads a change that the index or a link names, and verifies its checksum.
    pub fn get(&self, number: u64) -> Result<Change, Damage> {
        if let Some(recent) = self.recent(number) {
            if recent.checksum != checksum(&[&recent.kv.key, &recent.kv.value]) {
                return Err(Damage::new(wal::FOLDER, 0, Problem::RecentValue));
            }
            return Ok(Change { kv: Some(recent.kv.clone()), obsolete_bytes: recent.obsolete_bytes });
        }
        let archive = self.archive.as_ref().expect("a change that is not recent is archived");
        let row = archive.row(number).ok_or_else(|| archive.file.inconsistent())?;
        let change: Change = archive.file.data_block(row.offset)?;
        let as_indexed = change.kv.as_ref().is_some_and(|kv| kv.mod_revision() == row.revision());
        if as_indexed { Ok(change) } else { Err(archive.file.inconsistent()) }
    }

    /// The key and the value are views of a mapped file, so use or copy them at once.
    pub fn kv(&self, number: u64) -> Result<KeyValue, Damage> {
        Ok(self.get(number)?.kv.unwrap_or_default())
    }

    /// The link of change `number`, or `None` if compaction has dropped the change.
    pub fn link(&self, number: u64) -> Option<Link> {
        match self.recent(number) {
            Some(recent) => Some(Link { revision: recent.kv.mod_revision(), previous: recent.previous }),
            None => {
                self.archive.as_ref()?.row(number).map(|row| Link { revision: row.revision(), previous: row.previous })
            }
        }
    }

    /// Follows a key's links back from `number` to the change in force at `revision`.
    pub fn change_at_revision(&self, mut number: u64, revision: Revision) -> Option<u64> {
        loop {
            match self.link(number)? {
                link if link.revision <= revision => return Some(number),
                link => number = link.previous,
            }
        }
    }

    /// The numbers of the changes from `revision` on. `revision` must not be compacted away.
    pub fn since(&self, revision: Revision) -> Range<u64> {
        // Only changes before the compaction point are ever dropped, so a missing one is too early.
        let (mut low, mut high) = (1, self.end());
        while low < high {
            let middle = low + (high - low) / 2;
            match self.link(middle) {
                Some(link) if link.revision >= revision => high = middle,
                _ => low = middle + 1,
            }
        }
        low..self.end()
    }

    fn recent_mut(&mut self, number: u64) -> &mut RecentChange {
        let position = (number - self.origin - 1) as usize;
        let chunk = match position / CHUNK_CHANGES {
            full if full < self.full_chunks.len() => &mut Arc::make_mut(&mut self.full_chunks)[full],
            _ => &mut self.open_chunk,
        };
        &mut Arc::make_mut(chunk)[position % CHUNK_CHANGES]
    }

    fn recent(&self, number: u64) -> Option<&RecentChange> {
        if number <= self.archive.as_ref().map_or(0, |archive| archive.last_change) {
            return None;
        }
        let position = (number - self.origin - 1) as usize;
        match self.full_chunks.get(position / CHUNK_CHANGES) {
            Some(chunk) => chunk.get(position % CHUNK_CHANGES),
            None => self.open_chunk.get(position - self.full_chunks.len() * CHUNK_CHANGES),
        }
    }
}

impl Archive {
    pub fn row(&self, number: u64) -> Option<&ChangeRow> {
        // There are no gaps after the compaction point, so counting back from the end usually finds the row.
        let counted_back = (self.rows.len() as u64 + number).checked_sub(self.last_change + 1);
        let guess = counted_back.and_then(|at| self.rows.get(at as usize)).filter(|row| row.number == number);
        guess.or_else(|| self.rows.binary_search_by_key(&number, |row| row.number).ok().map(|at| &self.rows[at]))
    }
}

impl KeyValue {
    /// A deep copy, for a response. The original would show damage that strikes its file after the checksum was verified.
    pub(super) fn copied(&self) -> Self {
        Self { key: Bytes::copy_from_slice(&self.key), value: Bytes::copy_from_slice(&self.value), ..*self }
    }
}
