//! Loads the keys from a snapshot's index alone. The changes stay in the file until they are asked for.

use quorate_log::proto::raft::LogId;
use quorate_log::storage::snapshot::SnapshotFile;

use super::Keys;
use super::history::{Archive, History, RowIndex};
use super::index::{Entry, Index, Version};
use super::space::{Space, key_row_bytes};
use super::view::View;
use crate::proto::store::{ChangeRow, IndexBlock, KeyRow, Summary};
use crate::section::Loader;
use crate::{LeaseId, Revision};

pub(super) struct KeysLoader<'a> {
    target: &'a mut Keys,
    rows: RowIndex,
    last_row: ChangeRow,
    /// Whether the rows so far are in order, and link only to earlier ones.
    are_rows_sound: bool,
    entries: Vec<Entry>,
}

impl<'a> KeysLoader<'a> {
    pub fn new(target: &'a mut Keys) -> Self {
        let (rows, last_row, entries) = Default::default();
        Self { target, rows, last_row, are_rows_sound: true, entries }
    }
}

impl Loader for KeysLoader<'_> {
    fn read_block(&mut self, block: &mut IndexBlock, offset: u64) {
        for &row in &block.changes {
            let last = std::mem::replace(&mut self.last_row, row);
            self.are_rows_sound &= row.number > last.number.max(row.previous) && row.revision >= last.revision.max(1);
        }
        self.rows.add_block(&block.changes, offset);
        self.entries.extend(block.keys.iter().map(entry_of));
    }

    fn finish(self: Box<Self>, summary: &Summary, file: &SnapshotFile) -> Option<()> {
        let Self { target, mut rows, last_row, are_rows_sound, entries } = *self;
        (are_rows_sound && is_sound(summary, last_row, &entries)).then(|| rows.shrink_to_fit())?;
        let deleted = entries.iter().filter(|entry| !entry.latest.is_alive());
        let mut deletions: Vec<_> = deleted.map(|entry| (entry.latest.mod_revision, entry.key.clone())).collect();
        deletions.sort_by_key(|&(revision, _)| revision);

        let alive = entries.iter().filter(|entry| entry.latest.is_alive());
        let key_row_bytes = alive.map(|entry| key_row_bytes(&entry.key)).sum();

        let Summary { revision, compacted, last_change, written_bytes, obsolete_bytes, freed_bytes, .. } = *summary;
        let history = History::from_archive(Archive { file: file.clone(), rows, last_change });
        let compacted_changes = history.since(Revision(compacted)).ok()?.start - 1;
        let (index, skipped) = (Index::from_sorted(entries), summary.skipped[..].into());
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

fn entry_of(row: &KeyRow) -> Entry {
    let KeyRow { number: change, create_revision, mod_revision, version: count, lease, value_bytes, .. } = *row;
    let latest = Version {
        change,
        create_revision: Revision(create_revision),
        mod_revision: Revision(mod_revision),
        count,
        lease: LeaseId(lease),
        value_bytes,
    };
    Entry { key: row.key[..].into(), latest }
}

/// Checks that using a snapshot's rows cannot panic or loop for ever. Checksums show only that the bytes are those that
/// were written.
fn is_sound(summary: &Summary, last_row: ChangeRow, entries: &[Entry]) -> bool {
    let Summary { revision, compacted, last_change, .. } = *summary;
    let counters = [revision as u64, last_change, summary.written_bytes, summary.obsolete_bytes];
    let in_history = |number: u64, at: Revision| (1..=last_change).contains(&number) && (1..=revision).contains(&at.0);
    counters.iter().all(|&counter| counter < LogId::COUNT_MAX)
        && (-1..=revision).contains(&compacted)
        && summary.skipped.iter().all(|skipped| skipped.start < skipped.end && skipped.end <= revision)
        && (last_row.number == 0 || in_history(last_row.number, last_row.revision()))
        && entries.is_sorted_by(|a, b| a.key < b.key)
        && entries.iter().all(|entry| {
            in_history(entry.latest.change, entry.latest.mod_revision) && (entry.latest.count as u64) < LogId::COUNT_MAX
        })
}
