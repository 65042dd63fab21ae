//! A model of the WAL: segments in memory, written by the engine's rules, beside a plain list of what they hold.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use prost::Message;

use crate::proto::raft::entry::Payload;
use crate::proto::raft::wal_record::Record;
use crate::proto::raft::{Entry, LogEnd, LogId, SegmentStart};
use crate::storage::damage::Damage;
use crate::storage::wal::{HEADER_BYTES, Position, Recovered, SECTOR_BYTES, Write, recover};
use crate::{LogIndex, u32_at};

pub const FOLDER_ID: u64 = 0xf01d;
pub const CAPACITY: usize = 5 * SECTOR_BYTES;

#[derive(Clone, Debug)]
pub enum Change {
    Append {
        bytes: usize,
    },
    /// A new leader replaces up to this many entries.
    Truncate(usize),
    /// Purges this many entries. A count beyond the log's length stands for a snapshot from the leader.
    Purge(u64),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents {
    pub purged: Option<LogId>,
    pub entries: Vec<Entry>,
}

impl Contents {
    pub fn of(recovered: &Recovered) -> Self {
        let stored_entries = recovered.log.entries_in(LogIndex(0)..LogIndex::MAX, u64::MAX);
        Self {
            purged: recovered.log.purged(),
            entries: stored_entries.iter().map(|stored| stored.entry().unwrap()).collect(),
        }
    }

    pub fn log_end(&self) -> LogEnd {
        LogEnd { last: self.entries.last().map(Entry::id).or(self.purged) }
    }

    fn first_index(&self) -> LogIndex {
        self.purged.map_or(LogIndex(0), |id| id.index() + 1)
    }

    fn end(&self) -> LogIndex {
        self.first_index() + self.entries.len() as u64
    }
}

#[derive(Clone, Debug)]
pub struct Written {
    pub segment: u64,
    pub range: Range<usize>,
    /// The length of the write without its padding.
    pub used_bytes: usize,
}

#[derive(Clone, Default)]
pub struct Folder {
    pub files: BTreeMap<u64, Bytes>,
    pub contents: Contents,
    /// The writes that recovery should find, in the files that remain.
    pub writes: Vec<Written>,
    pub highest: BTreeMap<u64, Option<LogIndex>>,
    term: u64,
}

impl Folder {
    pub fn new() -> Self {
        let mut folder = Self::default();
        folder.begin_segment();
        folder
    }

    pub fn last_write(&self) -> Written {
        self.writes.last().unwrap().clone()
    }

    pub fn recover(&self) -> Result<Recovered, Damage> {
        recover(FOLDER_ID, &self.files)
    }

    pub fn edit(&mut self, segment: u64, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = self.files[&segment].to_vec();
        edit(&mut bytes);
        self.files.insert(segment, bytes.into());
    }

    pub fn begin_segment(&mut self) {
        let (number, previous_length) = self.writes.last().map_or((1, 0), |last| (last.segment + 1, last.range.end));
        let earlier_entries_end = self.highest.values().flatten().map(|&index| index.0 + 1).max().unwrap_or(0);
        let start =
            SegmentStart { previous_length: previous_length as u64, capacity: CAPACITY as u64, earlier_entries_end };
        let end = self.contents.log_end();
        self.files.insert(number, vec![0; CAPACITY].into());
        self.highest.insert(number, None);
        self.write_at(number, 0, &Write::new([Record::Start(start), Record::End(end)], end));
    }

    /// Writes the changes. Returns the folder as it was just before, with a new segment if the write needed one.
    pub fn write(&mut self, changes: &[Change]) -> Self {
        let mut after = self.clone();
        let mut highest = None;
        let mut records = vec![Record::End(self.contents.log_end())];
        for change in changes {
            records.push(after.change(change, &mut highest));
            records.extend((!matches!(change, Change::Append { .. })).then(|| Record::End(after.contents.log_end())));
        }
        let write = Write::new(records, after.contents.log_end());
        if self.last_write().range.end + write.length() > CAPACITY {
            self.begin_segment();
        }
        let before = self.clone();
        (self.contents, self.term) = (after.contents, after.term);
        let last = self.last_write();
        self.write_at(last.segment, last.range.end, &write);
        self.highest.entry(last.segment).and_modify(|so_far| *so_far = highest.max(*so_far));
        before
    }

    /// Deletes the oldest segment if the latest purge, which must be in the last write, has freed it.
    pub fn release_oldest(&mut self) {
        let (&oldest, &highest) = self.highest.first_key_value().unwrap();
        if self.files.len() > 1 && highest <= self.contents.purged.map(|id| id.index()) {
            self.files.remove(&oldest);
            self.highest.remove(&oldest);
            self.writes.retain(|write| write.segment != oldest);
        }
    }

    pub fn write_at(&mut self, segment: u64, offset: usize, write: &Write) {
        let bytes = write.encode(Position { folder_id: FOLDER_ID, segment, offset }, CAPACITY);
        let range = offset..offset + bytes.len();
        self.edit(segment, |file| {
            file.resize(file.len().max(range.end), 0);
            file[range.clone()].copy_from_slice(&bytes);
        });
        self.writes.push(Written { segment, range, used_bytes: HEADER_BYTES + u32_at(&bytes, 8).unwrap() as usize });
    }

    fn change(&mut self, change: &Change, highest: &mut Option<LogIndex>) -> Record {
        let contents = &mut self.contents;
        match *change {
            Change::Append { bytes } => {
                let batch = (0..bytes).map(|at| (at as u64 + contents.end().0) as u8 | 1).collect();
                let entry = Entry { term: self.term, index: contents.end().0, payload: Some(Payload::Batch(batch)) };
                *highest = Some(entry.index()).max(*highest);
                contents.entries.push(entry.clone());
                Record::Entry(entry.encode_to_vec().into())
            }
            Change::Truncate(count) => {
                self.term += 1;
                contents.entries.truncate(contents.entries.len().saturating_sub(count));
                Record::Truncate(contents.end().0)
            }
            Change::Purge(count) => {
                let index = contents.first_index() + count - 1;
                let term = contents.entries.get(count as usize - 1).map_or(self.term, |entry| entry.term);
                contents.entries.retain(|entry| entry.index() > index);
                contents.purged = Some(LogId { term, index: index.0 });
                Record::Purge(LogId { term, index: index.0 })
            }
        }
    }
}
