//! Reads what is left of a damaged WAL: every intact entry, and where the log ended.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;

use super::trailer::Trailer;
use super::{Position, SECTOR_BYTES, decode, has_all_its_sectors, may_be_followed, payload_end, used_bytes, write_at};
use crate::proto::raft::wal_record::Record;
use crate::proto::raft::{Entry, LogEnd};
use crate::repair::Salvage;

/// Salvages the segments of a WAL that is known to have reached at least the segment and offset `known_end`.
pub fn scan(folder_id: u64, segments: &BTreeMap<u64, Bytes>, known_end: (u64, u64)) -> Salvage {
    let mut scan = Scan::default();
    for (&segment, bytes) in segments {
        scan.read_segment(bytes, Position { folder_id, segment, offset: 0 });
    }
    let Scan { mut salvage, end, reached } = scan;
    let reached = (reached.0, reached.1 as u64);
    salvage.end = end.filter(|_| reached >= known_end);
    salvage.wal_end = salvage.end.map(|_| reached);
    salvage
}

#[derive(Default)]
struct Scan {
    salvage: Salvage,
    /// Where the log ends after the writes read so far, unless damage has hidden that.
    end: Option<LogEnd>,
    /// The segment and the offset at which the last of those writes ends.
    reached: (u64, usize),
}

impl Scan {
    fn read_segment(&mut self, bytes: &Bytes, start: Position) {
        let at = |offset| Position { offset, ..start };
        let first_record = write_at(bytes, start).and_then(|(payload, _)| decode(payload)?.next());
        let declared = if let Some(Record::Start(declared)) = first_record { Some(declared) } else { None };
        let follows = declared
            .is_some_and(|declared| (start.segment.wrapping_sub(1), declared.previous_length as usize) == self.reached);
        (self.end, self.reached) = (self.end.filter(|_| follows), (start.segment, 0));

        let (mut offset, mut capacity) = (0, declared.map(|declared| declared.capacity));
        let mut read_trailer = |payload_end| {
            let trailer = Trailer::decode(bytes, at(payload_end))?;
            capacity.get_or_insert(trailer.capacity.into());
            Some(trailer.end)
        };
        while offset < bytes.len() {
            let Some(payload_end) = payload_end(bytes, at(offset)) else {
                offset += SECTOR_BYTES;
                continue;
            };
            self.end = self.end.filter(|_| offset == self.reached.1);
            let (next, end_in_trailer) = (payload_end.next_multiple_of(SECTOR_BYTES), read_trailer(payload_end));
            if let Some(records) = write_at(bytes, at(offset)).and_then(|(payload, _)| decode(payload)) {
                records.for_each(|record| self.replay(record));
                self.reached.1 = next;
            } else if offset == 0 || has_all_its_sectors(bytes, at(offset)) {
                (self.end, self.reached.1) = (end_in_trailer, next);
            } else {
                // A torn write does not count. If another follows, this one was damaged, and the gap shows that.
                self.reached.1 = offset;
            }
            offset = next;
        }

        let rest = at(self.reached.1);
        if may_be_followed(bytes, rest) || (has_all_its_sectors(bytes, rest) && payload_end(bytes, rest).is_none()) {
            // The last write has no valid header, so its trailer ends where the zeros begin.
            let used = used_bytes(bytes);
            (self.end, self.reached.1) = (read_trailer(used), used.next_multiple_of(SECTOR_BYTES));
        }
        // The file has been cut short, or nothing is left to show that it has not.
        if !bytes.len().is_multiple_of(SECTOR_BYTES) || capacity.is_none_or(|capacity| (bytes.len() as u64) < capacity)
        {
            self.end = None;
        }
    }

    fn replay(&mut self, record: Record) {
        match record {
            Record::End(end) => self.end = end.last.is_none_or(|last| last.is_plausible()).then_some(end),
            Record::Entry(encoded) => {
                let entry = Entry::decode(encoded.clone()).ok().filter(Entry::is_well_formed);
                let id = entry.map(|entry| entry.id());
                if let Some((id, before)) = id.zip(self.end).filter(|(id, before)| id.may_follow(before.last)) {
                    self.salvage.insert(id, before.last, encoded);
                }
                self.end = id.map(|id| LogEnd { last: Some(id) });
            }
            // A WAL of format 1 does not say where the log ends after these.
            Record::Truncate(_) => self.end = None,
            Record::Purge(through) => {
                self.end = self.end.filter(|end| end.last.is_some_and(|last| last.index() >= through.index()));
            }
            Record::Start(_) | Record::Committed(_) => {}
        }
    }
}
