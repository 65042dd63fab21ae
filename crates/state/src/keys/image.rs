//! Writes the keys to a snapshot: one data block for each retained change, then index blocks.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};
use prost::encoding::{decode_varint, encode_varint};
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{BLOCK_BYTES_TARGET, ROWS_PER_BLOCK, SnapshotFile, SnapshotWriter};

use super::Keys;
use super::history::{Archive, RowIndex};
use super::index::Version;
use super::key_range::End;
use super::space::{CHANGE_ROW_BYTES, Space};
use super::view::View;
use crate::Revision;
use crate::error::StoreError;
use crate::proto::store::{ChangeRow, IndexBlock, KeyRow, Summary};
use crate::section::{Image, hash_of};

/// A frozen view of the keys, which is written to a snapshot one block at a time.
pub struct KeysImage {
    view: View,
    space: Space,
    written: WrittenChanges,
    rows: RowIndex,
    stage: Stage,
}

/// What the rows need to know of the data blocks that are written. It takes a byte or two for each.
#[derive(Default)]
struct WrittenChanges {
    /// The distance of each block from the one before, as varints.
    distances: BytesMut,
    last_offset: u64,
    /// The changes whose rows leave out the link to the previous change.
    unlinked: VecDeque<u64>,
}

type Numbers = Box<dyn Iterator<Item = u64> + Send>;

enum Stage {
    Plan { from: Vec<u8>, older: Vec<u64> },
    Changes { unwritten: Numbers, all: Numbers },
    ChangeRows(Numbers),
    Keys { from: Bytes },
    Finished,
}

impl Image for KeysImage {
    fn save_more(&mut self, out: &mut SnapshotWriter, summary: &mut Summary) -> Result<bool, Damage> {
        let mut block = IndexBlock::default();
        self.stage = match std::mem::replace(&mut self.stage, Stage::Finished) {
            Stage::Plan { from, mut older } => {
                if let Some(from) = self.view.gather_older_changes(&from, ROWS_PER_BLOCK, &mut older)? {
                    self.stage = Stage::Plan { from, older };
                    return Ok(true);
                }
                let numbers = self.view.retained_changes_with(older)?;
                self.rows.reserve(numbers.size_hint().0);
                Stage::Changes { unwritten: Box::new(numbers.clone()), all: Box::new(numbers) }
            }
            Stage::Changes { mut unwritten, all } => match unwritten.next() {
                Some(number) => {
                    self.write_change(number, out)?;
                    self.stage = Stage::Changes { unwritten, all };
                    return Ok(true);
                }
                None => {
                    self.written.last_offset = 0;
                    Stage::ChangeRows(all)
                }
            },
            Stage::ChangeRows(mut numbers) => {
                let rows = numbers.by_ref().take(ROWS_PER_BLOCK).map(|number| self.change_row(number));
                block.changes = rows.collect::<Result<_, _>>()?;
                self.rows.add_block(&block.changes, out.next_message_offset());
                if block.changes.is_empty() { Stage::Keys { from: Bytes::new() } } else { Stage::ChangeRows(numbers) }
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
        let (written, rows, from, older) = Default::default();
        Self { view: keys.view.clone(), space: keys.space, written, rows, stage: Stage::Plan { from, older } }
    }

    fn write_change(&mut self, number: u64, out: &mut SnapshotWriter) -> Result<(), Damage> {
        let (history, change) = (&self.view.history, self.view.history.get(number)?);
        let offset = out.data_block_with(|out| change.encode(out));
        encode_varint(offset - std::mem::replace(&mut self.written.last_offset, offset), &mut self.written.distances);
        // Whether a new key links to its compacted deletion depends on when a member loaded its last snapshot. Leave
        // that link out, so that all members write the same bytes.
        let is_compacted_deletion = |previous| match history.link(previous)? {
            Some(link) => Ok::<_, Damage>(link.revision <= self.view.compacted && history.get(previous)?.version == 0),
            None => Ok(true),
        };
        if change.version == 1 && change.previous > 0 && is_compacted_deletion(change.previous)? {
            self.written.unlinked.push_back(number);
        }
        Ok(())
    }

    /// The row of the next change whose data block is written.
    fn change_row(&mut self, number: u64) -> Result<ChangeRow, Damage> {
        let (link, written) = (self.view.history.link(number)?.expect("it was read before"), &mut self.written);
        written.last_offset += decode_varint(&mut written.distances).expect("each block has a distance");
        let previous = written.unlinked.pop_front_if(|next| *next == number).map_or(link.previous, |_| 0);
        Ok(ChangeRow { number, revision: link.revision.0, previous, offset: written.last_offset })
    }

    /// Fills one index block with the keys from `from` on, and returns the key that begins the next block.
    fn key_rows(&self, from: &[u8], rows: &mut Vec<KeyRow>) -> Option<Bytes> {
        let compacted = self.view.compacted;
        let entries = self.view.index.scan(from, End::Open, compacted);
        let mut key_bytes = 0;
        for entry in entries.filter(|entry| entry.value.is_alive() || entry.value.mod_revision > compacted) {
            let key = Bytes::from(entry.key.to_vec());
            if rows.len() == ROWS_PER_BLOCK || key_bytes >= BLOCK_BYTES_TARGET {
                return Some(key);
            }
            key_bytes += key.len();
            let Version { change: number, create_revision, mod_revision, count, lease, value_bytes } = entry.value;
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
        self.key_row_bytes + (self.view.history.end() - 1 - self.compacted_changes) * CHANGE_ROW_BYTES
    }

    /// Switches to serving values from `file`, to which `image` of this same section has been written. Returns what is
    /// no longer needed, which can be slow to drop.
    pub(crate) fn rebase(&mut self, image: KeysImage, file: SnapshotFile) -> impl Send + use<> {
        let replaced = self.view.history.clone();
        self.view.history.rebase(Archive { file, rows: image.rows, last_change: image.view.history.end() - 1 });
        (replaced, image.view)
    }
}
