//! The raft log: which entries exist, and where their bytes are.
//!
//! Each change returns the WAL record that makes it durable, and [`Log::replay`] turns records back into a log.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use prost::Message;

use super::damage::{Damage, Problem};
use super::wal;
use crate::proto::raft::entry::Payload;
use crate::proto::raft::wal_record::Record;
use crate::proto::raft::{Entry, LogEnd, LogId};
use crate::{LogIndex, Term, checksum, membership};

/// The position of the WAL write that holds an entry.
#[derive(Clone, Copy, Debug, Default)]
pub struct Location {
    pub segment: u64,
    pub offset: usize,
}

/// An encoded log entry, with its checksum and its location in the WAL.
#[derive(Clone, Debug)]
pub struct StoredEntry {
    id: LogId,
    /// The encoded entry: on the heap until it is written, and a view of the mapped segment after that.
    encoded: Bytes,
    checksum: u32,
    location: Location,
    /// The size of all entries before this one, from an arbitrary origin.
    bytes_before: u64,
}

impl StoredEntry {
    pub fn index(&self) -> LogIndex {
        self.id.index()
    }

    /// Whether the entry is in the WAL, whose segments are numbered from 1.
    pub fn is_written(&self) -> bool {
        self.location.segment > 0
    }

    /// The encoded entry, which ends with its payload. It is for a caller that has checksums of its own.
    pub fn unverified(&self) -> &Bytes {
        &self.encoded
    }

    /// Decodes the entry. Its checksum is verified at every read, since a mapped file can become corrupt on disk.
    pub fn entry(&self) -> Result<Entry, Damage> {
        let sound = checksum(&[&self.encoded]) == self.checksum;
        let entry = sound.then(|| Entry::decode(self.encoded.clone()).ok()).flatten();
        entry.ok_or_else(|| {
            Damage::new(wal::segment_path(self.location.segment), self.location.offset, Problem::Checksum)
        })
    }
}

/// A member's Raft log, indexed in memory.
#[derive(Debug, Default)]
pub struct Log {
    purged: Option<LogId>,
    /// The last entry that this member has applied, in this run or an earlier one.
    committed: Option<LogId>,
    entries: VecDeque<StoredEntry>,
    bytes_appended: u64,
}

impl Entry {
    pub fn id(&self) -> LogId {
        LogId { term: self.term, index: self.index }
    }

    pub fn checksum(&self) -> u32 {
        checksum(&[&self.encode_to_vec()])
    }

    /// Whether the entry is safe to give to openraft. Entries from a peer or a disk are checked with this first.
    pub fn is_well_formed(&self) -> bool {
        let payload_sound = match &self.payload {
            Some(Payload::Membership(members)) => membership::is_well_formed(members),
            _ => true,
        };
        payload_sound && self.id().is_plausible()
    }
}

impl LogId {
    /// The bound on terms and indexes. No cluster counts this far, and arithmetic on ids below it cannot overflow.
    pub const COUNT_MAX: u64 = 1 << 62;

    pub fn is_plausible(&self) -> bool {
        self.term() < Term(Self::COUNT_MAX) && self.index() < LogIndex(Self::COUNT_MAX)
    }

    /// Whether this entry can come straight after `previous` in a log.
    pub fn may_follow(&self, previous: Option<Self>) -> bool {
        previous.map_or(self.index() == 0, |before| self.index() == before.index() + 1 && self.term() >= before.term())
    }
}

/// Raft's order of logs by their last entries: the greater is the more up to date.
impl Ord for LogId {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.term(), self.index()).cmp(&(other.term(), other.index()))
    }
}

impl PartialOrd for LogId {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Log {
    pub fn purged(&self) -> Option<LogId> {
        self.purged
    }

    pub fn last(&self) -> Option<LogId> {
        self.entries.back().map(|stored| stored.id).or(self.purged)
    }

    pub fn end(&self) -> LogEnd {
        LogEnd { last: self.last() }
    }

    /// The entry `id` if the log holds it, with the id of the entry before it.
    pub fn entry_and_previous(&self, id: LogId) -> Option<(StoredEntry, Option<LogId>)> {
        let position = self.position(id.index());
        let stored = self.entries.get(position).filter(|stored| stored.id == id)?;
        Some((stored.clone(), position.checked_sub(1).map_or(self.purged, |before| Some(self.entries[before].id))))
    }

    pub fn first_index(&self) -> Option<LogIndex> {
        self.entries.front().map(|stored| stored.id.index())
    }

    pub fn holds(&self, id: LogId) -> bool {
        self.entries.get(self.position(id.index())).is_some_and(|stored| stored.id == id)
    }

    pub fn committed(&self) -> Option<LogId> {
        self.committed
    }

    pub fn note_committed(&mut self, id: LogId) {
        self.committed = self.committed.filter(|known| known.index() > id.index()).or(Some(id));
    }

    pub fn checksum_of(&self, id: LogId) -> Option<u32> {
        self.entries.get(self.position(id.index())).filter(|stored| stored.id == id).map(|stored| stored.checksum)
    }

    /// Whether a log that holds `id`, with that checksum, has diverged from this one.
    /// Raft rules that out unless a member has lost votes or entries that it acknowledged.
    pub fn contradicts(&self, id: LogId, checksum: Option<u32>) -> bool {
        let own = self.entries.get(self.position(id.index())).filter(|stored| stored.id.index() == id.index());
        match (own, self.committed) {
            // Each founding member writes its own entry of term 0, so its checksum is not compared.
            (Some(own), _) if own.id == id => {
                id.term() > Term(0) && checksum.is_some_and(|theirs| theirs != own.checksum)
            }
            (Some(_), Some(committed)) if id.index() <= committed.index() => true,
            // Terms never decrease along a log, which reveals a conflict even where the entries are purged.
            (_, Some(committed)) => {
                (id.index() <= committed.index() && id.term() > committed.term())
                    || (id.index() >= committed.index() && id.term() < committed.term())
            }
            (_, None) => false,
        }
    }

    pub fn append(&mut self, entry: &Entry) -> Record {
        let encoded = Bytes::from(entry.encode_to_vec());
        assert!(self.follows(entry.index()), "raft left a hole in the log before {}", entry.index());
        self.push(entry.id(), encoded.clone(), Location::default());
        Record::Entry(encoded)
    }

    pub fn truncate(&mut self, from: LogIndex) -> Record {
        self.bytes_appended -= self.bytes_from(from);
        self.entries.truncate(self.position(from));
        Record::Truncate(from.0)
    }

    pub fn purge(&mut self, through: LogId) -> Record {
        self.entries.drain(..self.position(through.index() + 1));
        self.purged = Some(through);
        Record::Purge(through)
    }

    /// Applies a WAL record to the log. Returns the entry's index if the record is an entry.
    pub fn replay(&mut self, record: Record, location: Location) -> Result<Option<LogIndex>, Problem> {
        match record {
            Record::Entry(encoded) => {
                let entry = Entry::decode(encoded.clone()).map_err(|_| Problem::Undecodable)?;
                let term_falls = self.entries.back().is_some_and(|last| entry.term() < last.id.term());
                if !entry.is_well_formed() || !self.follows(entry.index()) || term_falls {
                    return Err(Problem::Inconsistent);
                }
                self.push(entry.id(), encoded, location);
                return Ok(Some(entry.index()));
            }
            Record::Purge(id) | Record::Committed(id) if !id.is_plausible() => return Err(Problem::Inconsistent),
            Record::Committed(id) => self.note_committed(id),
            Record::Purge(through) => drop(self.purge(through)),
            Record::Truncate(from) => drop(self.truncate(LogIndex(from))),
            Record::Start(_) | Record::End(_) => {}
        }
        Ok(None)
    }

    /// Replaces an entry's heap copy with its view in a segment, unless the entry has been overwritten since.
    pub fn relocate(&mut self, id: LogId, mapped: Bytes, location: Location) {
        let position = self.position(id.index());
        if let Some(stored) = self.entries.get_mut(position).filter(|stored| stored.id == id) {
            (stored.encoded, stored.location) = (mapped, location);
        }
    }

    /// Makes the log continue from `snapshot`, in case a crash came between saving the snapshot and updating the log.
    /// Fails if entries are missing that the snapshot does not cover.
    pub fn align_with(&mut self, snapshot: Option<LogId>) -> Result<Vec<Record>, Problem> {
        let next = |id: Option<LogId>| id.map_or(LogIndex(0), |id| id.index() + 1);
        if next(self.purged) > next(snapshot) {
            return Err(Problem::MissingSnapshot);
        }
        let purged_term = self.purged.map_or(Term(0), |id| id.term());
        if self
            .entries
            .front()
            .is_some_and(|first| first.id.index() != next(self.purged) || first.id.term() < purged_term)
        {
            return Err(Problem::Inconsistent);
        }
        let Some(last) = snapshot else { return Ok(Vec::new()) };
        if self.purged == Some(last)
            || self.entries.get(self.position(last.index())).is_some_and(|stored| stored.id == last)
        {
            return Ok(Vec::new());
        }
        Ok(vec![self.truncate(LogIndex(0)), self.purge(last)])
    }

    /// The entries in `indexes`, stopping after the one that reaches `bytes_max`.
    pub fn entries_in(&self, indexes: Range<LogIndex>, bytes_max: u64) -> Vec<StoredEntry> {
        let start = self.position(indexes.start);
        let wanted = self.entries.range(start..self.position(indexes.end).max(start));
        wanted
            .take_while(|stored| stored.bytes_before - self.entries[start].bytes_before < bytes_max)
            .cloned()
            .collect()
    }

    /// The entries that follow a snapshot. There are none if the log does not continue from it.
    pub fn entries_after(&self, snapshot: Option<LogId>) -> Vec<StoredEntry> {
        let goes_on = snapshot.is_none_or(|last| self.purged == Some(last) || self.holds(last));
        let first = snapshot.map_or(LogIndex(0), |last| last.index() + 1);
        if goes_on { self.entries_in(first..LogIndex::MAX, u64::MAX) } else { Vec::new() }
    }

    /// A count that grows by the size of each entry that is appended.
    pub fn bytes_appended(&self) -> u64 {
        self.bytes_appended
    }

    /// The size of the entries from `index` on.
    pub fn bytes_from(&self, index: LogIndex) -> u64 {
        self.entries.get(self.position(index)).map_or(0, |stored| self.bytes_appended - stored.bytes_before)
    }

    /// Whether `index` may be appended next.
    /// An empty log accepts any index: its first segments may be deleted, with the purge recorded in a later one.
    fn follows(&self, index: LogIndex) -> bool {
        self.entries.back().is_none_or(|last| last.id.index() + 1 == index)
    }

    fn push(&mut self, id: LogId, encoded: Bytes, location: Location) {
        let bytes_before = self.bytes_appended;
        self.bytes_appended += encoded.len() as u64;
        self.entries.push_back(StoredEntry { id, checksum: checksum(&[&encoded]), encoded, location, bytes_before });
    }

    /// How many entries lie before `index`.
    fn position(&self, index: LogIndex) -> usize {
        self.first_index().map_or(0, |first| index.since(first).min(self.entries.len() as u64) as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(term: u64, index: LogIndex) -> LogId {
        LogId { term, index: index.0 }
    }

    fn entry(term: u64, index: LogIndex) -> Entry {
        Entry { term, index: index.0, payload: Some(Payload::Batch(vec![1; 94].into())) }
    }

    /// A log with entries 5 to 9 of term 2, of 100 bytes each.
    fn log() -> Log {
        let mut log = Log::default();
        log.purge(id(2, LogIndex(4)));
        (5..10).for_each(|index| drop(log.append(&entry(2, LogIndex(index)))));
        log
    }

    #[test]
    fn a_log_that_holds_the_snapshots_last_entry_is_kept() {
        for index in 4..10 {
            assert_eq!(log().align_with(Some(id(2, LogIndex(index)))), Ok(Vec::new()));
        }
    }

    #[test]
    fn a_log_that_ends_before_the_snapshot_or_contradicts_it_is_replaced() {
        for snapshot in [id(2, LogIndex(10)), id(3, LogIndex(7))] {
            let mut log = log();
            assert_eq!(log.align_with(Some(snapshot)), Ok(vec![Record::Truncate(0), Record::Purge(snapshot)]));
            assert_eq!((log.first_index(), log.last()), (None, Some(snapshot)));
        }
    }

    #[test]
    fn entries_that_are_in_neither_the_log_nor_the_snapshot_are_missed() {
        assert_eq!(log().align_with(None), Err(Problem::MissingSnapshot));
        assert_eq!(log().align_with(Some(id(2, LogIndex(3)))), Err(Problem::MissingSnapshot));
        let mut headless = Log::default();
        headless.append(&entry(2, LogIndex(5)));
        assert_eq!(headless.align_with(None), Err(Problem::Inconsistent));
    }

    #[test]
    fn a_read_ends_with_the_entry_that_reaches_the_size() {
        let read = |indexes, bytes_max| -> Vec<_> {
            log().entries_in(indexes, bytes_max).iter().map(|stored| stored.entry().unwrap().index()).collect()
        };
        assert_eq!(read(LogIndex(0)..LogIndex(100), 1), [5]);
        assert_eq!(read(LogIndex(6)..LogIndex(100), 200), [6, 7]);
        assert_eq!(read(LogIndex(6)..LogIndex(100), 201), [6, 7, 8]);
        assert_eq!(read(LogIndex(6)..LogIndex(7), 201), [6]);
        assert!(read(LogIndex(10)..LogIndex(100), 201).is_empty());
        assert_eq!([0, 8, 10].map(|index| log().bytes_from(LogIndex(index))), [500, 200, 0]);
    }

    #[test]
    fn rot_beneath_a_mapping_is_reported_with_its_place() {
        let mut log = log();
        let mut rotten = entry(2, LogIndex(6)).encode_to_vec();
        rotten[50] ^= 1;
        log.relocate(id(2, LogIndex(6)), rotten.into(), Location { segment: 3, offset: 512 });
        assert_eq!(
            log.entries_in(LogIndex(6)..LogIndex(7), 1)[0].entry(),
            Err(Damage::new(wal::segment_path(3), 512, Problem::Checksum))
        );
    }

    #[test]
    fn an_entry_replaced_while_it_was_being_written_stays_replaced() {
        let mut log = log();
        log.truncate(LogIndex(9));
        log.append(&entry(3, LogIndex(9)));
        log.relocate(id(2, LogIndex(9)), entry(2, LogIndex(9)).encode_to_vec().into(), Location::default());
        assert_eq!(log.entries_in(LogIndex(9)..LogIndex(10), 1)[0].entry(), Ok(entry(3, LogIndex(9))));
    }

    #[test]
    fn another_history_is_told_from_entries_that_were_never_committed() {
        let entry =
            |term, index, batch: &'static str| Entry { term, index, payload: Some(Payload::Batch(batch.into())) };
        let mut log = Log::default();
        log.purge(id(2, LogIndex(4)));
        [entry(2, 5, "a"), entry(3, 6, "b"), entry(3, 7, "c")].iter().for_each(|entry| drop(log.append(entry)));
        log.replay(Record::Committed(id(3, LogIndex(6))), Location::default()).unwrap();
        let contradicts = |entry: Entry| log.contradicts(entry.id(), Some(entry.checksum()));
        for sound in [entry(1, 3, ""), entry(3, 6, "b"), entry(3, 7, "c"), entry(4, 7, "d"), entry(4, 9, "")] {
            assert!(!contradicts(sound.clone()), "{sound:?}");
        }
        for other in [entry(4, 3, ""), entry(3, 5, "a"), entry(4, 6, "b"), entry(3, 7, "d"), entry(2, 9, "")] {
            assert!(contradicts(other.clone()), "{other:?}");
        }
    }

    #[test]
    fn only_a_log_that_continues_from_a_snapshot_has_entries_after_it() {
        let count = |(term, index)| log().entries_after(Some(id(term, LogIndex(index)))).len();
        assert_eq!([(2, 4), (2, 7), (2, 9), (1, 3), (3, 4), (3, 7)].map(count), [5, 2, 0, 0, 0, 0]);
    }
}
