//! Writes snapshot files, damages copies of them, and checks that damage is located and that two copies make a whole.

use bytes::Bytes;
use prost::Message;
use quorate_log::FORMAT_VERSION;
use quorate_log::proto::raft::{LogId, Membership, SnapshotMeta, StatePiece};
use quorate_log::storage::damage::{Damage, Problem};
use quorate_log::storage::snapshot::{Assembly, SnapshotFile, SnapshotWriter, intact_blocks, next_rows};

use crate::check::expect::{ensure, same};
use crate::dice::Dice;

/// The documented sizes of what comes before the first block, before a block's payload, and after the last block.
const PREAMBLE_BYTES: usize = 12;
const BLOCK_HEADER_BYTES: usize = 8;
const TRAILER_BYTES: usize = 8;

struct Snapshot {
    format: u32,
    bytes: Bytes,
    /// Where each block begins, and then where the last one ends.
    bounds: Vec<usize>,
}

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    for _ in 0..10 {
        let snapshot = Snapshot::write_and_read(dice)?;
        for _ in 0..10 {
            let flips = [(); 2].map(|()| dice.below(snapshot.bytes.len()));
            let copies = flips.map(|at| snapshot.flipped(at, dice));
            snapshot.check_damage_is_found(&copies[0], flips[0])?;
            let blocks = flips.map(|at| snapshot.block_at(at));
            let has_all = blocks[0].is_none() || blocks[0] != blocks[1];
            let is_one_file = dice.percent(50);
            let expected = has_all && (is_one_file || snapshot.format > 1);
            let assembled = snapshot.assemble(&copies, is_one_file, dice)?;
            same("the assembled snapshot", assembled.as_deref(), expected.then_some(&snapshot.bytes[..]))?;
        }
    }
    check_later_format(dice).and(check_impossible_meta(dice)).and(check_rows(dice))
}

/// Valid checksums are not enough for a snapshot that Raft cannot work with.
fn check_impossible_meta(dice: &mut Dice) -> Result<(), String> {
    let (mut meta, endless) = (SnapshotMeta::default(), Some(LogId { term: 1, index: LogId::COUNT_MAX }));
    match dice.below(3) {
        0 => meta.last = endless,
        1 => meta.membership_id = endless,
        _ => meta.membership = Some(Membership::default()),
    }
    let mut writer = SnapshotWriter::default();
    writer.finish(meta.clone());
    same(meta, SnapshotFile::open("", writer.take()).err().map(|damage| damage.problem), Some(Problem::Inconsistent))
}

/// A block ends with its 4,096th row, or with the row that brings it to 1 MiB.
fn check_rows(dice: &mut Dice) -> Result<(), String> {
    // A large row takes four bytes more than its content.
    let row = StatePiece { bytes: vec![0; dice.pick(&[1, (1 << 16) - 4, 100_000])].into() };
    let expected = (1_usize << 20).div_ceil(row.encoded_len()).min(4096);
    let mut rows = std::iter::repeat_n(row, 5000);
    same("the rows in a block", next_rows(|| rows.next()).len(), expected)
}

/// A later release may end its snapshots in any way.
fn check_later_format(dice: &mut Dice) -> Result<(), String> {
    let format = FORMAT_VERSION + dice.pick(&[1, 2, 1000]);
    let mut writer = SnapshotWriter::new(format);
    writer.finish(SnapshotMeta::default());
    let file = Bytes::from([writer.take(), vec![7; dice.pick(&[0, 1, 20])].into()].concat());
    let problem = SnapshotFile::open("", file).err().map(|damage| damage.problem);
    same("what is said of a later format", problem, Some(Problem::LaterFormat(format)))
}

impl Snapshot {
    fn write_and_read(dice: &mut Dice) -> Result<Self, String> {
        let format = dice.within(1..u64::from(FORMAT_VERSION) + 1) as u32;
        let (mut writer, mut bytes, mut bounds) = (SnapshotWriter::new(format), Vec::new(), vec![PREAMBLE_BYTES]);
        let pieces =
            Vec::from_iter((0..dice.below(8)).map(|at| StatePiece { bytes: vec![at as u8; dice.below(40)].into() }));
        let data_blocks = dice.below(pieces.len() + 1);
        for (at, piece) in pieces.iter().enumerate() {
            match at < data_blocks {
                true => same("a block's offset", writer.data_block(piece), bounds[at] as u64)?,
                false => writer.index_block(piece),
            }
            bounds.push(bounds[at] + BLOCK_HEADER_BYTES + piece.encoded_len());
            same("the bytes so far", bytes.len() + writer.buffered_bytes(), bounds[at + 1])?;
            if dice.percent(30) {
                bytes.extend(writer.take());
            }
        }
        let meta = SnapshotMeta { last: Some(LogId { term: 1, index: dice.within(0..99) }), ..SnapshotMeta::default() };
        writer.finish(meta.clone());
        bytes.extend(writer.take());
        bounds.push(bytes.len() - TRAILER_BYTES);

        let snapshot = Self { format, bytes: bytes.into(), bounds };
        let read_back = |file: SnapshotFile| {
            let data = snapshot.bounds[..data_blocks].iter().map(|&offset| file.data_block(offset as u64));
            let mut read = data.collect::<Result<Vec<StatePiece>, Damage>>()?;
            file.read_index(|piece| read.push(piece))?;
            Ok((file.meta().clone(), read))
        };
        same("the snapshot", SnapshotFile::open("", snapshot.bytes.clone()).and_then(read_back), Ok((meta, pieces)))?;
        snapshot.check_scrubbing(dice)?;
        Ok(snapshot)
    }

    /// Each step of the scrubber ends with the block that reaches its size.
    fn check_scrubbing(&self, dice: &mut Dice) -> Result<(), String> {
        let file = SnapshotFile::open("", self.bytes.clone()).map_err(|damage| damage.to_string())?;
        let (mut next, later_blocks) = (Some(0), &self.bounds[1..self.bounds.len() - 1]);
        while let Some(offset) = next {
            let step = 1 + dice.below(60);
            next = later_blocks.iter().copied().find(|&start| start >= offset + step);
            same("the scrubber's next offset", file.scrub(offset, step), Ok(next))?;
        }
        Ok(())
    }

    fn flipped(&self, at: usize, dice: &mut Dice) -> Bytes {
        let mut copy = self.bytes.to_vec();
        copy[at] ^= 1 << dice.below(8);
        copy.into()
    }

    /// Where the block with this byte begins.
    fn block_at(&self, at: usize) -> Option<usize> {
        self.bounds.windows(2).find(|block| (block[0]..block[1]).contains(&at)).map(|block| block[0])
    }

    fn check_damage_is_found(&self, copy: &Bytes, at: usize) -> Result<(), String> {
        let scrubbed = SnapshotFile::open("", copy.clone()).and_then(|file| file.scrub(0, usize::MAX));
        let damage = scrubbed.err().ok_or_else(|| format!("a flipped bit at {at} goes unnoticed"))?;
        let part = if at < PREAMBLE_BYTES { 0 } else { self.bytes.len() - TRAILER_BYTES };
        same("the place of the damage", damage.offset as usize, self.block_at(at).unwrap_or(part))?;
        ensure(!matches!(damage.problem, Problem::LaterFormat(_)), "damage is taken for a later format")
    }

    fn assemble(&self, copies: &[Bytes], is_one_file: bool, dice: &mut Dice) -> Result<Option<Vec<u8>>, String> {
        let (mut assembly, mut whole) = (Assembly::new(self.bytes.len()), vec![0; self.bytes.len()]);
        while let Some(offset) = assembly.wanted() {
            let bytes_max = 1 + dice.below(60);
            let mut offers = copies.iter().map(|copy| intact_blocks(copy, offset, bytes_max));
            let Some(blocks) = offers.find(|blocks| !blocks.is_empty()) else { return Ok(None) };
            let last_block = self.block_at(offset + blocks.len() - 1);
            ensure(last_block.is_some_and(|start| start - offset < bytes_max), "too many blocks came")?;
            same("the accepted blocks", &assembly.accept(&blocks), &blocks)?;
            whole[offset..][..blocks.len()].copy_from_slice(&blocks);
        }
        let Some(around) = assembly.finish(is_one_file) else { return Ok(None) };
        around.iter().for_each(|(offset, bytes)| whole[*offset..][..bytes.len()].copy_from_slice(bytes));
        Ok(Some(whole))
    }
}
