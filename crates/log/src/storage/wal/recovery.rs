//! Rebuilds the log from the bytes of the WAL segments, or finds where they are damaged.
//!
//! | What is found                                            | Verdict                               |
//! | -------------------------------------------------------- | ------------------------------------- |
//! | Zeros after the last write of the last segment           | The log ends there                    |
//! | A write there that lacks a sector, and no write follows  | Torn, so never acknowledged: cut off  |
//! | A broken write there that has all its sectors            | Damage: it may have been acknowledged |
//! | A broken write there, and a later header or trailer      | Damage: the later write proves a sync |
//! | An unreadable sector after the last intact write there   | Damage: it may hide a later write     |
//! | A broken first write in any segment                      | Damage: it was synced before renaming |
//! | A broken write before the length the next segment gives  | Damage                                |
//! | Anything beyond that length                              | Ignored: an earlier start cut it off  |
//! | A segment missing, or shorter than it began              | Damage                                |

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use super::{Position, SECTOR_BYTES, decode, has_all_its_sectors, is_zeroed, may_be_followed, segment_path, write_at};
use crate::LogIndex;
use crate::proto::raft::wal_record::Record;
use crate::proto::raft::{LogId, SegmentStart};
use crate::storage::damage::{Damage, Problem};
use crate::storage::raft_log::{Location, Log};

/// What recovery found in the WAL.
#[derive(Debug, Default)]
pub struct Recovered {
    pub log: Log,
    /// Every segment, with the highest index ever written to it.
    pub segments: BTreeMap<u64, Option<LogIndex>>,
    pub tail: Option<Tail>,
}

/// The end of the last segment.
#[derive(Debug, PartialEq, Eq)]
pub struct Tail {
    pub segment: u64,
    /// The range of the last intact write. It may be only in the page cache, so it must be written and synced again.
    pub last_write: Range<usize>,
    /// Part of a later write was found and cut off.
    pub torn: bool,
}

pub fn recover(folder_id: u64, segments: &BTreeMap<u64, Bytes>) -> Result<Recovered, Damage> {
    let mut recovered = Recovered::default();
    let mut remaining = segments.iter().map(|(&number, bytes)| Segment { folder_id, number, bytes }).peekable();
    while let Some(segment) = remaining.next() {
        if segment.number >= LogId::COUNT_MAX {
            return Err(segment.damage(0, Problem::Inconsistent));
        }
        let sealed_length = match remaining.peek() {
            Some(next) if next.number - 1 == segment.number => Some(next.start()?.previous_length),
            Some(_) => return Err(Damage::new(segment_path(segment.number + 1), 0, Problem::Missing)),
            None => None,
        };
        if (segment.bytes.len() as u64) < segment.start()?.capacity {
            return Err(segment.damage(segment.bytes.len(), Problem::CutShort));
        }
        let last_write = segment.replay(sealed_length.unwrap_or(u64::MAX), &mut recovered)?;
        match sealed_length {
            Some(length) if length == last_write.end as u64 => {}
            Some(_) => return Err(segment.damage(last_write.end, Problem::Checksum)),
            None => recovered.tail = Some(segment.tail(last_write)?),
        }
    }
    if let Some((&number, bytes)) = segments.first_key_value() {
        let purged_end = recovered.log.purged().map_or(LogIndex(0), |id| id.index() + 1);
        if (Segment { folder_id, number, bytes }).start()?.earlier_entries_end > purged_end.0 {
            return Err(Damage::new(segment_path(number.saturating_sub(1)), 0, Problem::Missing));
        }
    }
    Ok(recovered)
}

struct Segment<'a> {
    folder_id: u64,
    number: u64,
    bytes: &'a Bytes,
}

impl Segment<'_> {
    fn at(&self, offset: usize) -> Position {
        Position { folder_id: self.folder_id, segment: self.number, offset }
    }

    fn damage(&self, offset: usize, problem: Problem) -> Damage {
        Damage::new(segment_path(self.number), offset, problem)
    }

    fn start(&self) -> Result<SegmentStart, Damage> {
        let (payload, _) = write_at(self.bytes, self.at(0)).ok_or_else(|| self.damage(0, Problem::Checksum))?;
        match decode(payload).and_then(|mut records| records.next()) {
            Some(Record::Start(start)) => Ok(start),
            _ => Err(self.damage(0, Problem::Undecodable)),
        }
    }

    /// Replays the intact writes that begin before `limit`, and returns the range of the last one.
    fn replay(&self, limit: u64, recovered: &mut Recovered) -> Result<Range<usize>, Damage> {
        let mut write = 0..0;
        let mut highest = None;
        while (write.end as u64) < limit
            && let Some((payload, next)) = write_at(self.bytes, self.at(write.end))
        {
            write = write.end..next;
            let location = Location { segment: self.number, offset: write.start };
            for record in decode(payload).ok_or_else(|| self.damage(write.start, Problem::Undecodable))? {
                let index =
                    recovered.log.replay(record, location).map_err(|problem| self.damage(write.start, problem))?;
                highest = highest.max(index);
            }
        }
        recovered.segments.insert(self.number, highest);
        Ok(write)
    }

    fn tail(&self, last_write: Range<usize>) -> Result<Tail, Damage> {
        let next = self.at(last_write.end);
        if may_be_followed(self.bytes, next) || has_all_its_sectors(self.bytes, next) {
            return Err(self.damage(last_write.end, Problem::Checksum));
        }
        let torn = !self.bytes[last_write.end..].chunks(SECTOR_BYTES).all(is_zeroed);
        Ok(Tail { segment: self.number, last_write, torn })
    }
}
