//! Writes a WAL, damages it in up to three places at once, and checks what recovery and a repair make of it.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use quorate_log::proto::raft::wal_record::Record;
use quorate_log::proto::raft::{LogEnd, SegmentStart};
use quorate_log::storage::raft_log::Log;
use quorate_log::storage::wal::{self, Position, SECTOR_BYTES, UNREADABLE_SECTOR, Write};

use super::entries::Model;
use crate::check::expect::{ensure, same};
use crate::dice::Dice;

const FOLDER_ID: u64 = 7;
/// The documented sizes of a write's header, and of one copy of its trailer.
const HEADER_BYTES: usize = 16;
const TRAILER_BYTES: usize = 29;

type Segments = BTreeMap<u64, Vec<u8>>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Harm {
    FlippedBit,
    ZeroedSector,
    UnreadableSector,
    LostWrite,
    MisdirectedWrite,
    Cut,
}

const HARMS: [Harm; 8] = {
    use Harm::*;
    [FlippedBit, FlippedBit, ZeroedSector, UnreadableSector, LostWrite, LostWrite, MisdirectedWrite, Cut]
};

/// A synced write, and the log after it.
struct Written {
    segment: u64,
    /// Its place without the padding.
    used: Range<usize>,
    model: Model,
    /// How many entries at the end of the log it has added.
    added: usize,
}

impl Written {
    fn end(&self) -> usize {
        self.used.end.next_multiple_of(SECTOR_BYTES)
    }
}

#[derive(Default)]
struct Wal {
    segments: Segments,
    writes: Vec<Written>,
}

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    for _ in 0..6 {
        let wal = Wal::draw(dice)?;
        wal.judge(&wal.segments, true, dice)?;
        wal.check_stray_bytes(dice)?;
        for _ in 0..30 {
            let mut found = wal.segments.clone();
            let harms = Vec::from_iter((0..dice.within(1..4)).map(|_| wal.harm(&mut found, dice)));
            wal.judge(&found, harms == [Harm::FlippedBit], dice)
                .map_err(|problem| format!("after {harms:?}, {problem}"))?;
        }
    }
    Ok(())
}

impl Wal {
    fn draw(dice: &mut Dice) -> Result<Self, String> {
        let (mut wal, mut model, mut log) = (Self::default(), Model::default(), Log::default());
        let capacity = dice.pick(&[4, 12, 40]) * SECTOR_BYTES;
        for _ in 0..dice.within(1..14) {
            let (before, mut records) = (model.clone(), vec![Record::End(log.end())]);
            for _ in 0..dice.below(4) {
                records.extend(model.change(&mut log, dice));
                model.compare(&log, dice)?;
            }
            model.check_alignment(dice).and(model.check_refusals(dice))?;
            let write = Write::new(records, log.end());
            if wal.writes.last().is_none_or(|last| last.end() + write.length() > capacity) {
                wal.begin_segment(capacity, &before);
            }
            let added = model.entries.iter().filter(|entry| !before.entries.contains(entry)).count();
            wal.append(&write, capacity, &model, added);
        }
        Ok(wal)
    }

    fn begin_segment(&mut self, capacity: usize, model: &Model) {
        let previous_length = self.writes.last().map_or(0, Written::end) as u64;
        let start = SegmentStart { previous_length, capacity: capacity as u64, earlier_entries_end: 0 };
        let end = LogEnd { last: model.last() };
        self.segments.insert(self.segments.len() as u64 + 1, vec![0; capacity]);
        self.append(&Write::new([Record::Start(start), Record::End(end)], end), capacity, model, 0);
    }

    fn append(&mut self, write: &Write, capacity: usize, model: &Model, added: usize) {
        let segment = self.segments.len() as u64;
        let offset = self.writes.last().filter(|last| last.segment == segment).map_or(0, Written::end);
        let bytes = write.encode(Position { folder_id: FOLDER_ID, segment, offset }, capacity);
        let file = self.segments.entry(segment).or_default();
        file.resize(file.len().max(offset + bytes.len()), 0);
        file[offset..][..bytes.len()].copy_from_slice(&bytes);
        let used = offset..offset + bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        self.writes.push(Written { segment, used, model: model.clone(), added });
    }

    /// A few stray bytes in the unused space are cut off. More than a header's worth may have been a write.
    fn check_stray_bytes(&self, dice: &mut Dice) -> Result<(), String> {
        let (mut found, last) = (self.segments.clone(), &self.writes[self.writes.len() - 1]);
        let Some(sector) = found.entry(last.segment).or_default()[last.end()..].first_chunk_mut::<SECTOR_BYTES>()
        else {
            return Ok(());
        };
        let count = dice.pick(&[0, 1, HEADER_BYTES, HEADER_BYTES + 1]);
        sector[dice.below(SECTOR_BYTES - count)..][..count].fill(1);
        let files = found.into_iter().map(|(number, bytes)| (number, Bytes::from(bytes))).collect();
        let torn = wal::recover(FOLDER_ID, &files).ok().and_then(|recovered| recovered.tail).map(|tail| tail.torn);
        same(("a tail is torn", count), torn, (count <= HEADER_BYTES).then_some(count > 0))
    }

    /// Damages one write, most often one of the last three.
    fn harm(&self, found: &mut Segments, dice: &mut Dice) -> Harm {
        let among = if dice.percent(70) { self.writes.len().min(3) } else { self.writes.len() };
        let write = &self.writes[self.writes.len() - 1 - dice.below(among)];
        let reach = dice.pick(&[HEADER_BYTES, write.used.len()]);
        let (at, other) = (write.used.start + dice.below(reach), &self.writes[dice.below(self.writes.len())]);
        let (sector, file) = (at - at % SECTOR_BYTES, found.entry(write.segment).or_default());
        let mut overwrite =
            |at: usize, bytes: &[u8]| file.iter_mut().skip(at).zip(bytes).for_each(|(old, new)| *old = *new);
        let harm = dice.pick(&HARMS);
        match harm {
            Harm::FlippedBit => overwrite(at, &[self.segments[&write.segment][at] ^ 1 << dice.below(8)]),
            Harm::ZeroedSector => overwrite(sector, &[0; SECTOR_BYTES]),
            Harm::UnreadableSector => overwrite(sector, &UNREADABLE_SECTOR),
            Harm::LostWrite => overwrite(write.used.start, &vec![0; write.used.len()]),
            Harm::MisdirectedWrite => {
                overwrite(sector, &self.segments[&other.segment][other.used.start..][..SECTOR_BYTES])
            }
            Harm::Cut => file.truncate(dice.pick(&[at, sector])),
        }
        harm
    }

    fn judge(&self, found: &Segments, must_know_end: bool, dice: &mut Dice) -> Result<(), String> {
        let files = found.iter().map(|(&number, bytes)| (number, Bytes::from(bytes.clone()))).collect();
        match wal::recover(FOLDER_ID, &files) {
            Ok(recovered) => {
                let tail = recovered.tail.ok_or("recovery found no end")?;
                let last = self.write_ending_at(found, tail.segment, tail.last_write.end)?;
                let is_kept = |write: &&Written| (write.segment, write.end()) <= (last.segment, last.end());
                let is_sound = self.writes.iter().filter(is_kept).all(|write| self.is_intact(found, write));
                ensure(is_sound, "recovery passed over a damaged write")?;
                last.model.compare(&recovered.log, dice)?;
            }
            Err(damage) => ensure(*found != self.segments, format_args!("with no damage, {damage}"))?,
        }

        let mut salvage = wal::scan(FOLDER_ID, &files, (self.segments.len() as u64, 0));
        if let Some((segment, offset)) = salvage.wal_end {
            let last = self.write_ending_at(found, segment, offset as usize)?;
            same("the end of the salvaged log", salvage.end, Some(LogEnd { last: last.model.last() }))?;
        }
        ensure(salvage.end.is_some() || !must_know_end, "the end of the log is unknown")?;
        for write in self.writes.iter().filter(|write| self.is_intact(found, write)) {
            for entry in write.model.entries.iter().rev().take(write.added) {
                let kept = salvage.entry_and_previous(entry.id()).map(|(kept, _)| kept);
                same("a salvaged entry", kept.as_ref(), Some(entry))?;
            }
        }
        Ok(())
    }

    /// The write with which a member takes its log to end. Fails unless a power cut in the next could look the same.
    fn write_ending_at(&self, found: &Segments, segment: u64, offset: usize) -> Result<&Written, String> {
        let at = self.writes.iter().position(|write| (write.segment, write.end()) == (segment, offset));
        let at =
            at.ok_or_else(|| format!("the log is taken to end at {offset} of segment {segment}, where no write ends"))?;
        let Some((next, later)) = self.writes[at + 1..].split_first() else { return Ok(&self.writes[at]) };
        let file = &found[&segment];
        let rest = file.get(offset..).unwrap_or_default();
        let is_blank = |sector: &[u8]| sector.iter().filter(|&&byte| byte != 0).count() <= HEADER_BYTES;
        let looks_torn = file.len() < next.end()
            || file[next.used.end - 1] == 0
            || file[next.used.clone()].chunks(SECTOR_BYTES).any(is_blank);
        let shows = |write: &Written| {
            let trailer = (write.used.end - TRAILER_BYTES).min(write.end() - SECTOR_BYTES)..write.end();
            let header = write.used.start..write.used.start + HEADER_BYTES;
            [header, trailer].into_iter().any(|part| self.is_unchanged(found, write.segment, part))
        };
        let is_unreadable = rest.chunks(SECTOR_BYTES).any(|sector| sector == UNREADABLE_SECTOR);
        let may_be_lost = next.segment == segment && looks_torn && !is_unreadable && !later.iter().any(shows);
        ensure(may_be_lost, format_args!("the synced write at {offset} of segment {segment} passed for a torn one"))?;
        Ok(&self.writes[at])
    }

    fn is_intact(&self, found: &Segments, write: &Written) -> bool {
        found[&write.segment].len() >= write.end() && self.is_unchanged(found, write.segment, write.used.clone())
    }

    fn is_unchanged(&self, found: &Segments, segment: u64, part: Range<usize>) -> bool {
        found[&segment].get(part.clone()) == self.segments[&segment].get(part)
    }
}
