//! The keys in a snapshot: one data block for each retained change, then index blocks.

use bytes::Bytes;
use quorate_log::proto::raft::LogId;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{BLOCK_BYTES_TARGET, ROWS_PER_BLOCK, SnapshotFile, SnapshotWriter};

use super::Keys;
use super::history::{Archive, History};
use super::index::{Entry, Index, Version};
use super::key_range::{End, KeyRange};
use super::space::{CHANGE_ROW_BYTES, Space, key_row_bytes};
use super::view::View;
use crate::error::StoreError;
use crate::proto::store::{ChangeRow, IndexBlock, KeyRow, Summary};
use crate::section::{Image, Loader, hash_of};
use crate::{LeaseId, Revision};

/// A frozen view of the keys, which is written to a snapshot one block at a time.
pub struct KeysImage {
    view: View,
    space: Space,
    rows: Vec<ChangeRow>,
    stage: Stage,
}

enum Stage {
    Plan,
    Changes(Box<dyn Iterator<Item = u64> + Send>),
    ChangeRows { from: usize },
    Keys { from: Bytes },
    Finished,
}

impl Image for KeysImage {
    fn save_more(&mut self, out: &mut SnapshotWriter, summary: &mut Summary) -> Result<bool, Damage> {
        let mut block = IndexBlock::default();
        self.stage = match std::mem::replace(&mut self.stage, Stage::Finished) {
            Stage::Plan => {
                let numbers = self.view.retained_changes()?;
                self.rows.reserve_exact(numbers.size_hint().0);
                Stage::Changes(Box::new(numbers))
            }
            Stage::Changes(mut numbers) => match numbers.next() {
                Some(number) => self.write_change(number, out).map(|()| Stage::Changes(numbers))?,
                None => Stage::ChangeRows { from: 0 },
            },
            Stage::ChangeRows { from } if from >= self.rows.len() => Stage::Keys { from: Bytes::new() },
            Stage::ChangeRows { from } => {
                block.changes.extend(self.rows[from..].iter().take(ROWS_PER_BLOCK));
                Stage::ChangeRows { from: from + ROWS_PER_BLOCK }
            }
            Stage::Keys { from } => match self.key_rows(&from, &mut block.keys) {
                Some(from) => Stage::Keys { from },
                None => Stage::Finished,
            },
            Stage::Finished => {
                let Space { written_bytes, obsolete_bytes, freed_bytes } = self.space;
                (summary.written_bytes, summary.obsolete_bytes, summary.freed_bytes) =
                    (written_bytes, obsolete_bytes, freed_bytes);
                (summary.revision, summary.compacted) = (self.view.revision.0, self.view.compacted.0);
                (summary.skipped, summary.last_change) = (self.view.skipped.to_vec(), self.view.history.end() - 1);
                return Ok(false);
            }
        };
        if block != IndexBlock::default() {
            out.index_block(&block);
        }
        Ok(true)
    }

    fn hash(self: Box<Self>) -> Result<u32, StoreError> {
        Ok(hash_of([hash_of([self.view.hash(Revision(0))?]), hash_of_counters(&self.view, self.space)]))
    }
}

fn hash_of_counters(view: &View, Space { written_bytes, obsolete_bytes, freed_bytes }: Space) -> u32 {
    let revisions = hash_of([view.revision.0, view.compacted.0]);
    let counters = hash_of([written_bytes, obsolete_bytes, freed_bytes, view.history.end()]);
    hash_of([revisions, counters, hash_of(view.skipped.iter().copied())])
}

impl KeysImage {
    pub fn of(keys: &Keys) -> Self {
        Self { view: keys.view.clone(), space: keys.space, rows: Vec::new(), stage: Stage::Plan }
    }

    /// Returns the archive that lets the live store serve from the finished `file`. It also returns the frozen view,
    /// since that can be slow to drop.
    pub fn into_archive(mut self, file: SnapshotFile) -> (Archive, View) {
        self.rows.shrink_to_fit();
        (Archive { file, rows: self.rows, last_change: self.view.history.end() - 1 }, self.view)
    }

    fn write_change(&mut self, number: u64, out: &mut SnapshotWriter) -> Result<(), Damage> {
        let (history, change) = (&self.view.history, self.view.history.get(number)?);
        let offset = out.data_block(&change);
        let mut link = history.link(number).expect("a change that was just read has a link");
        // Whether a new key links to its compacted deletion depends on when a member loaded its last snapshot. Leave
        // that link out, so that all members write the same bytes.
        let is_compacted_deletion = |previous| match history.link(previous) {
            Some(link) => Ok::<_, Damage>(link.revision <= self.view.compacted && history.kv(previous)?.version == 0),
            None => Ok(true),
        };
        if change.kv.is_some_and(|kv| kv.version == 1) && is_compacted_deletion(link.previous)? {
            link.previous = 0;
        }
        self.rows.push(ChangeRow { number, revision: link.revision.0, previous: link.previous, offset });
        Ok(())
    }

    /// Fills one index block with the keys from `from` on, and returns the key that begins the next block.
    fn key_rows(&self, from: &[u8], rows: &mut Vec<KeyRow>) -> Option<Bytes> {
        let compacted = self.view.compacted;
        let entries = self.view.index.scan(KeyRange { start: from, end: End::Open }, compacted);
        let mut key_bytes = 0;
        for entry in entries.filter(|entry| entry.latest.is_alive() || entry.latest.mod_revision > compacted) {
            let key = Bytes::copy_from_slice(&entry.key);
            if rows.len() == ROWS_PER_BLOCK || key_bytes >= BLOCK_BYTES_TARGET {
                return Some(key);
            }
            key_bytes += key.len();
            let Version { change: number, create_revision, mod_revision, count, lease, value_bytes } = entry.latest;
            rows.push(KeyRow {
                key,
                number,
                create_revision: create_revision.0,
                mod_revision: mod_revision.0,
                version: count,
                lease: lease.0,
                value_bytes,
            });
        }
        None
    }
}

impl Keys {
    /// A checksum of all that this section holds beside the keys' history.
    pub(crate) fn hash_of_counters(&self) -> u32 {
        hash_of_counters(&self.view, self.space)
    }

    /// The bytes that the keys take in a snapshot's index, beyond what they count against the quota.
    pub(crate) fn index_row_bytes(&self) -> u64 {
        let changes = self.view.history.since(self.view.compacted);
        self.key_row_bytes + (changes.end - changes.start) * CHANGE_ROW_BYTES
    }

    /// Switches to serving values from a snapshot of this same store. Returns the old view, which can be slow to drop.
    pub(crate) fn rebase(&mut self, archive: Archive) -> View {
        let replaced = self.view.clone();
        self.view.history.rebase(archive);
        replaced
    }
}

/// Loads the keys from a snapshot's index alone. The changes stay in the file until they are asked for.
pub(super) struct KeysLoader<'a> {
    pub target: &'a mut Keys,
    pub rows: Vec<ChangeRow>,
    pub entries: Vec<Entry>,
}

impl Loader for KeysLoader<'_> {
    fn read_block(&mut self, block: &mut IndexBlock) {
        self.rows.append(&mut block.changes);
        self.entries.extend(block.keys.iter().map(entry_of));
    }

    fn finish(self: Box<Self>, summary: &Summary, file: &SnapshotFile) -> Option<()> {
        let Self { target, mut rows, entries } = *self;
        is_sound(summary, &rows, &entries).then(|| rows.shrink_to_fit())?;
        let deleted = entries.iter().filter(|entry| !entry.latest.is_alive());
        let mut deletions: Vec<_> = deleted.map(|entry| (entry.latest.mod_revision, entry.key.clone())).collect();
        deletions.sort_by_key(|&(revision, _)| revision);

        let alive = entries.iter().filter(|entry| entry.latest.is_alive());
        let key_row_bytes = alive.map(|entry| key_row_bytes(&entry.key)).sum();

        let Summary { revision, compacted, last_change, written_bytes, obsolete_bytes, freed_bytes, .. } = *summary;
        let history = History::from_archive(Archive { file: file.clone(), rows, last_change });
        let (index, skipped) = (Index::from_sorted(entries), summary.skipped[..].into());
        *target = Keys {
            view: View { index, history, revision: Revision(revision), compacted: Revision(compacted), skipped },
            space: Space { written_bytes, obsolete_bytes, freed_bytes },
            deletions: deletions.into(),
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
fn is_sound(summary: &Summary, rows: &[ChangeRow], entries: &[Entry]) -> bool {
    let Summary { revision, compacted, last_change, .. } = *summary;
    let counters = [revision as u64, last_change, summary.written_bytes, summary.obsolete_bytes];
    let in_history = |number: u64, at: Revision| (1..=last_change).contains(&number) && (1..=revision).contains(&at.0);
    counters.iter().all(|&counter| counter < LogId::COUNT_MAX)
        && (-1..=revision).contains(&compacted)
        && summary.skipped.iter().all(|skipped| skipped.start < skipped.end && skipped.end <= revision)
        && rows.is_sorted_by(|a, b| a.number < b.number && a.revision() <= b.revision())
        && rows.iter().all(|row| in_history(row.number, row.revision()) && row.previous < row.number)
        && entries.is_sorted_by(|a, b| a.key < b.key)
        && entries.iter().all(|entry| {
            in_history(entry.latest.change, entry.latest.mod_revision) && (entry.latest.count as u64) < LogId::COUNT_MAX
        })
}
