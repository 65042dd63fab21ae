//! Loads the keys from a snapshot's index alone. The changes stay in the file until they are asked for.

use quorate_log::proto::raft::LogId;
use quorate_log::storage::snapshot::SnapshotFile;

use super::Keys;
use super::history::{Archive, History, RowIndex};
use super::index::Version;
use super::key_range::Key;
use super::space::{Space, key_row_bytes};
use super::view::View;
use crate::btree::Builder;
use crate::proto::store::{ChangeRow, IndexBlock, KeyRow, Summary};
use crate::section::Loader;
use crate::{LeaseId, Revision};

/// Checksums show only that the rows are those that were written. So this also checks that using them cannot panic, or
/// loop for ever.
pub(super) struct KeysLoader<'a> {
    target: &'a mut Keys,
    rows: RowIndex,
    last_row: ChangeRow,
    /// Whether the rows so far are in order, and link only to earlier ones.
    are_rows_sound: bool,
    /// The highest change number and revision that any row names.
    highest: (u64, i64),
    index: Builder<Version>,
    deletions: Vec<(Revision, Key)>,
    key_row_bytes: u64,
}

impl<'a> KeysLoader<'a> {
    pub fn new(target: &'a mut Keys) -> Self {
        let (rows, last_row, highest, index, deletions, key_row_bytes) = Default::default();
        Self { target, rows, last_row, are_rows_sound: true, highest, index, deletions, key_row_bytes }
    }

    fn note_change(&mut self, number: u64, revision: i64) {
        self.are_rows_sound &= number > 0 && revision > 0;
        self.highest = (self.highest.0.max(number), self.highest.1.max(revision));
    }

    fn take_key(&mut self, row: &KeyRow) {
        let KeyRow { number: change, create_revision, mod_revision, version: count, lease, value_bytes, .. } = *row;
        self.note_change(change, mod_revision);
        let (create_revision, mod_revision) = (Revision(create_revision), Revision(mod_revision));
        let latest = Version { change, create_revision, mod_revision, count, lease: LeaseId(lease), value_bytes };
        self.are_rows_sound &= self.index.push(&row.key, latest) && (count as u64) < LogId::COUNT_MAX;
        if latest.is_alive() {
            self.key_row_bytes += key_row_bytes(row.key.len());
        } else {
            self.deletions.push((mod_revision, row.key[..].into()));
        }
    }
}

impl Loader for KeysLoader<'_> {
    fn read_block(&mut self, block: &mut IndexBlock, _: &SnapshotFile, offset: u64) {
        for &row in &block.changes {
            let last = std::mem::replace(&mut self.last_row, row);
            self.are_rows_sound &= row.number > last.number.max(row.previous) && row.revision >= last.revision;
            self.note_change(row.number, row.revision);
        }
        self.rows.add_block(&block.changes, offset);
        block.keys.iter().for_each(|row| self.take_key(row));
    }

    fn finish(self: Box<Self>, summary: &Summary, file: &SnapshotFile) -> Option<()> {
        let Self { target, mut rows, are_rows_sound, highest, index, mut deletions, key_row_bytes, .. } = *self;
        let Summary { revision, compacted, last_change, written_bytes, obsolete_bytes, freed_bytes, .. } = *summary;
        (are_rows_sound && highest.0 <= last_change && highest.1 <= revision && is_sound(summary)).then_some(())?;
        rows.shrink_to_fit();
        deletions.sort_by_key(|&(revision, _)| revision);

        let history = History::from_archive(Archive { file: file.clone(), rows, last_change });
        let compacted_changes = history.since(Revision(compacted)).ok()?.start - 1;
        let (index, skipped) = (index.into(), summary.skipped[..].into());
        *target = Keys {
            view: View { index, history, revision: Revision(revision), compacted: Revision(compacted), skipped },
            space: Space { written_bytes, obsolete_bytes, freed_bytes },
            deletions: deletions.into(),
            compacted_changes,
            key_row_bytes,
            ..Keys::default()
        };
        Some(())
    }
}

fn is_sound(summary: &Summary) -> bool {
    let Summary { revision, compacted, last_change, .. } = *summary;
    let counters = [revision as u64, last_change, summary.written_bytes, summary.obsolete_bytes];
    counters.iter().all(|&counter| counter < LogId::COUNT_MAX)
        && (-1..=revision).contains(&compacted)
        && summary.skipped.iter().all(|skipped| skipped.start < skipped.end && skipped.end <= revision)
}
