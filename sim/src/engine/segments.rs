//! Reads a member's WAL from its disk, and checks its segments against the rules of the storage format.

use quorate_log::LogIndex;
use quorate_log::proto::raft::wal_record::Record;
use quorate_log::proto::raft::{Entry, SegmentStart};
use quorate_log::storage::wal;

use super::control::{limits, record_of};
use super::{Verdict, ensure_in};
use crate::check::expect::{require, same};
use crate::cluster;
use crate::env::Host;

/// One synced write, without the records that only say where the log ends.
pub struct Write {
    bytes: u64,
    records: Vec<Record>,
}

struct Segment {
    number: u64,
    file_bytes: u64,
    start: SegmentStart,
    writes: Vec<Write>,
}

impl Write {
    pub fn is_empty(&self) -> bool {
        self.records.iter().all(|record| matches!(record, Record::Committed(_)))
    }
}

impl Segment {
    fn used_bytes(&self) -> u64 {
        self.writes.iter().map(|write| write.bytes).sum()
    }

    fn records(&self) -> impl DoubleEndedIterator<Item = &Record> {
        self.writes.iter().flat_map(|write| &write.records)
    }

    fn purged(&self) -> Option<LogIndex> {
        self.records().rev().find_map(|record| if let Record::Purge(id) = record { Some(id.index()) } else { None })
    }

    fn last_index(&self) -> Option<LogIndex> {
        let entry =
            self.records().rev().find_map(|record| if let Record::Entry(entry) = record { Some(entry) } else { None });
        <Entry as prost::Message>::decode(entry?.clone()).ok().map(|entry| entry.index())
    }
}

fn read(host: Host) -> Vec<Segment> {
    let disk = cluster::disk(host);
    let segment = |(path, file_bytes): (String, u64)| {
        let number = wal::segment_number(path.strip_prefix("wal/")?)?;
        let writes = Vec::from_iter(disk.writes_to(&path).iter().map(|written| {
            let records =
                wal::records_of(written).into_iter().flatten().filter(|record| !matches!(record, Record::End(_)));
            Write { bytes: written.len() as u64, records: records.collect() }
        }));
        let &Record::Start(start) = writes.first()?.records.first()? else { return None };
        Some(Segment { number, file_bytes, start, writes })
    };
    disk.lengths().into_iter().filter_map(segment).collect()
}

/// The writes after the start of each segment that is left.
pub fn writes(host: Host) -> Vec<Write> {
    read(host).into_iter().flat_map(|segment| segment.writes.into_iter().skip(1)).collect()
}

pub fn count_writes(host: Host) -> usize {
    writes(host).len()
}

/// The last entry that has been purged from the member's log.
pub fn purged(host: Host) -> Option<LogIndex> {
    read(host).iter().rev().find_map(Segment::purged)
}

/// Checks the segments of a member that has been started once, has plenty of disk space, and is not writing.
pub fn check(host: Host) -> Verdict {
    let (segments, bytes_max) = (read(host), limits().segment_bytes as u64);
    for segment in &segments {
        let (capacity, used) = (segment.start.capacity, segment.used_bytes());
        same("the length of a segment's file", segment.file_bytes, capacity.max(used))?;
        require!(
            used <= capacity || segment.writes.len() == 2,
            "writes of {used} bytes are in a segment of {capacity}"
        );
        require!(
            segment.number > 1 || capacity == limits().first_segment_bytes as u64,
            "the first segment has {capacity} bytes"
        );
    }
    for (previous, segment) in segments.iter().zip(&segments[1..]) {
        let (capacity, used, next) = (previous.start.capacity, previous.used_bytes(), segment.writes[1].bytes);
        ensure_in("a segment with the write that did not fit", used + next, capacity + 1..)?;
        // A segment is prepared once the one before is half full. A write that comes sooner gets one of its own size.
        let basis = if used > capacity / 2 && previous.writes.len() > 1 { capacity } else { capacity.max(next) };
        same("the size of the next segment", segment.start.capacity, bytes_max.min(2 * basis))?;
        ensure_in(
            "the end of the earlier entries",
            segment.start.earlier_entries_end,
            previous.last_index().map_or(0, |last| last.0 + 1)..,
        )?;
    }
    let (oldest, newest) = segments.first().zip(segments.last()).ok_or("the member has no segment")?;
    let is_needed =
        segments[1..].iter().filter_map(Segment::purged).max().is_none_or(|purged| oldest.last_index() > Some(purged));
    require!(is_needed, "segment {} holds only purged entries", oldest.number);
    let has_spare = cluster::disk(host).lengths().contains_key("wal/spare.tmp");
    same("whether the next segment is prepared", has_spare, newest.used_bytes() > newest.start.capacity / 2)?;
    same("the newest segment in the record", record_of(host).newest_segment, newest.number)?;
    let committed = |record: &Record| if let Record::Committed(id) = record { Some(id.index) } else { None };
    let noted = Vec::from_iter(segments.iter().flat_map(Segment::records).filter_map(committed));
    require!(
        !noted.is_empty() && noted.is_sorted_by(|earlier, later| earlier < later),
        "the commits noted are {noted:?}"
    );
    Ok(())
}
