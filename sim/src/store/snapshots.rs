//! Writes snapshots, checks what their index holds, and checks that an index which describes no store is refused.

use bytes::Bytes;
use quorate_log::proto::raft::SnapshotMeta;
use quorate_log::storage::snapshot::{Frozen, SnapshotFile, SnapshotWriter};
use quorate_state::Store;
use quorate_state::proto::store::{IndexBlock, SkippedRevisions};
use quorate_state::store::ImageWriter;

use super::totals::Totals;
use crate::check::expect::{brief, ensure, same};
use crate::check::model::TTL_SECONDS_MAX;
use crate::dice::Dice;

/// A block of the index ends once it has this many rows, or keys of this many bytes.
const BLOCK_ROWS: usize = 4096;
const BLOCK_BYTES: usize = 1 << 20;
/// Every stored counter is below this, so that counting on cannot overflow.
const COUNT_END: u64 = 1 << 62;

pub fn write(image: &mut ImageWriter) -> Result<Bytes, String> {
    let mut out = SnapshotWriter::default();
    while image.write_more(&mut out).map_err(brief)? {}
    out.finish(SnapshotMeta::default());
    Ok(out.take())
}

pub fn open(bytes: Bytes) -> Result<SnapshotFile, String> {
    SnapshotFile::open("snapshot", bytes).map_err(brief)
}

fn blocks_of(file: &SnapshotFile) -> Result<Vec<IndexBlock>, String> {
    let mut blocks = Vec::new();
    file.read_index(|block| blocks.push(block)).map(|()| blocks).map_err(brief)
}

/// Checks that a snapshot has nothing that compaction has dropped, in blocks of the right size.
pub fn check_index(file: &SnapshotFile, totals: &Totals) -> Result<(), String> {
    let blocks = blocks_of(file)?;
    let (changes, keys) = (blocks.iter().map(|it| it.changes.len()).sum(), blocks.iter().map(|it| it.keys.len()).sum());
    same("the changes and keys in a snapshot", (changes, keys), (totals.retained_changes, totals.indexed_keys))?;
    let mut key_blocks = blocks.iter().map(|block| &block.keys[..]).filter(|rows| !rows.is_empty()).peekable();
    while let Some(rows) = key_blocks.next() {
        let is_full =
            |count| count >= BLOCK_ROWS || rows[..count].iter().map(|row| row.key.len()).sum::<usize>() >= BLOCK_BYTES;
        ensure(!is_full(rows.len() - 1), "a block of keys is too large")?;
        ensure(is_full(rows.len()) || key_blocks.peek().is_none(), "a block of keys is too small")?;
    }
    Ok(())
}

/// Moves one drawn number of a snapshot's index just out of its range, and checks that loading fails.
pub fn check_inconsistent_index(dice: &mut Dice, file: &SnapshotFile) -> Result<(), String> {
    let mut sound = IndexBlock::default();
    for block in blocks_of(file)? {
        sound.changes.extend(block.changes);
        sound.keys.extend(block.keys);
        sound.leases.extend(block.leases);
        sound.summary = block.summary;
    }
    for _ in 0..8 {
        let (mut index, mut out, flaw) = (sound.clone(), SnapshotWriter::default(), dice.below(18));
        if make_inconsistent(dice, &mut index, flaw).is_some() {
            out.index_block(&index);
            out.finish(SnapshotMeta::default());
            ensure(Store::load(&open(out.take())?).is_err(), format!("an index with flaw {flaw} is loaded"))?;
        }
    }
    Ok(())
}

/// Returns `None` if the index lacks the rows that the flaw needs.
fn make_inconsistent(dice: &mut Dice, index: &mut IndexBlock, flaw: usize) -> Option<()> {
    let IndexBlock { changes, keys, leases, summary: Some(summary), .. } = index else { return None };
    let (change, key, beyond) = (dice.below(changes.len().max(1)), dice.below(keys.len().max(1)), summary.revision + 1);
    match flaw {
        0 => summary.written_bytes = COUNT_END + dice.within(0..2),
        1 => summary.compacted = dice.pick(&[-2, beyond]),
        2 => summary.skipped.push(SkippedRevisions { start: 1, end: dice.pick(&[0, 1]) }),
        3 => summary.skipped.push(SkippedRevisions { start: 1, end: beyond }),
        4 => changes.insert(change, *changes.get(change)?),
        5 => changes.get_mut(change + 1)?.revision = changes.get(change)?.revision - 1,
        6 => changes.last_mut()?.number = summary.last_change + 1,
        7 => changes.last_mut()?.revision = beyond,
        8 => changes.get_mut(change)?.previous = changes.get(change)?.number + dice.within(0..2),
        9 => keys.insert(key, keys.get(key)?.clone()),
        10 => keys.get_mut(key)?.number = dice.pick(&[0, summary.last_change + 1]),
        11 => keys.get_mut(key)?.mod_revision = dice.pick(&[0, beyond]),
        12 => keys.get_mut(key)?.version = dice.pick(&[-1, COUNT_END as i64]),
        13 => summary.renewals = COUNT_END + dice.within(0..2),
        14 => leases.push(*leases.last()?),
        15 => leases.first_mut()?.id = 0,
        16 => leases.last_mut()?.ttl_seconds = dice.pick(&[0, TTL_SECONDS_MAX + 1]),
        _ => index.summary = None,
    }
    Some(())
}
