//! Changes a Raft log at random, and compares each of its answers with a plain list of entries.

use prost::Message;
use quorate_log::LogIndex;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::wal_record::Record;
use quorate_log::proto::raft::{Entry, LogId, Membership};
use quorate_log::storage::damage::Problem;
use quorate_log::storage::raft_log::{Location, Log, StoredEntry};

use crate::check::expect::{ensure, same};
use crate::dice::Dice;

#[derive(Clone, Default)]
pub struct Model {
    pub entries: Vec<Entry>,
    purged: Option<LogId>,
    committed: Option<LogId>,
    term: u64,
}

impl Model {
    pub fn last(&self) -> Option<LogId> {
        self.entries.last().map(Entry::id).or(self.purged)
    }

    fn end(&self) -> u64 {
        self.last().map_or(0, |last| last.index + 1)
    }

    /// Makes one change that Raft could make, to both logs. Returns its records for the WAL.
    pub fn change(&mut self, log: &mut Log, dice: &mut Dice) -> Vec<Record> {
        let chosen = self.entries.get(dice.below(self.entries.len() + 1)).map(Entry::id);
        let is_committed = |id: LogId| self.committed.is_some_and(|committed| id.index <= committed.index);
        match (dice.below(10), chosen) {
            (0, Some(id)) if !is_committed(id) => {
                self.entries.retain(|entry| entry.index < id.index);
                self.term += 1;
                vec![log.truncate(id.index()), Record::End(log.end())]
            }
            (1, Some(id)) if is_committed(id) => {
                self.entries.retain(|entry| entry.index > id.index);
                self.purged = Some(id);
                vec![log.purge(id), Record::End(log.end())]
            }
            (2, Some(id)) => {
                self.committed = self.committed.max(Some(id));
                log.note_committed(id);
                vec![Record::Committed(id)]
            }
            _ => {
                self.term += u64::from(dice.percent(20));
                let length = dice.pick(&[20, 20, 450, 1200]);
                let batch = Vec::from_iter((0..dice.below(length)).map(|at| at as u8 | 1));
                let entry = Entry { term: self.term, index: self.end(), payload: Some(Payload::Batch(batch.into())) };
                self.entries.push(entry.clone());
                vec![log.append(&entry)]
            }
        }
    }

    pub fn compare(&self, log: &Log, dice: &mut Dice) -> Result<(), String> {
        same(
            "the log's bounds",
            (log.purged(), log.last(), log.committed()),
            (self.purged, self.last(), self.committed),
        )?;
        let (from, to, bytes_max) = (dice.within(0..self.end() + 2), dice.within(0..self.end() + 2), dice.below(2500));
        let since = |index| self.entries.iter().filter(move |entry| entry.index >= index).cloned();
        let size = |entries: &[Entry]| entries.iter().map(Entry::encoded_len).sum::<usize>();
        let mut wanted = Vec::from_iter(since(from).filter(|entry| entry.index < to));
        // Half of the limits fall exactly between two entries.
        let bytes_max = if dice.percent(50) { bytes_max } else { size(&wanted[..wanted.len() / 2]) };
        while wanted.split_last().is_some_and(|(_, earlier)| size(earlier) >= bytes_max) {
            wanted.pop();
        }
        same("a read", decoded(log.entries_in(LogIndex(from)..LogIndex(to), bytes_max as u64))?, wanted)?;
        same("a size", log.bytes_from(LogIndex(from)), size(&Vec::from_iter(since(from))) as u64)?;

        let id = LogId { term: dice.within(0..self.term + 2), index: from };
        let at = self.entries.iter().position(|entry| entry.id() == id);
        let previous = at.map(|at| self.entries[..at].last().map(Entry::id).or(self.purged));
        same("an entry's predecessor", log.entry_and_previous(id).map(|(_, previous)| previous), previous)?;
        let checksum = at.map(|at| self.entries[at].checksum());
        same("an entry's checksum", (log.holds(id), log.checksum_of(id)), (at.is_some(), checksum))?;
        let goes_on = at.is_some() || self.purged == Some(id);
        let after = Vec::from_iter(since(from + 1).filter(|_| goes_on));
        same("the entries after a snapshot", decoded(log.entries_after(Some(id)))?, after)?;

        same("a verdict on divergence", log.contradicts(id, checksum), at.is_none() && self.rules_out(id))?;
        let is_forged = |checksum: u32| id.term == 0 || log.contradicts(id, Some(!checksum));
        ensure(checksum.is_none_or(is_forged), format_args!("another entry passes for {id:?}"))
    }

    /// A log with the purged entries and all but the first `skipped` of the others.
    fn log_without(&self, skipped: usize) -> Log {
        let mut log = Log::default();
        self.purged.into_iter().for_each(|id| drop(log.purge(id)));
        self.entries.iter().skip(skipped).for_each(|entry| drop(log.append(entry)));
        log
    }

    /// A start keeps a log that continues from the snapshot, replaces one that does not, and notices a gap.
    pub fn check_alignment(&self, dice: &mut Dice) -> Result<(), String> {
        let other = LogId { term: dice.within(0..self.term + 2), index: dice.within(0..self.end() + 2) };
        let held = self.entries.get(dice.below(self.entries.len() + 1)).map(Entry::id);
        let snapshot = dice.pick(&[self.purged, held, Some(other)]);
        let has_gap = self.entries.len() > 1 && dice.percent(20);
        let goes_on = snapshot == self.purged || self.entries.iter().any(|entry| Some(entry.id()) == snapshot);
        let expected = match (snapshot.map(|id| id.index) < self.purged.map(|id| id.index), has_gap, goes_on) {
            (true, ..) => Err(Problem::MissingSnapshot),
            (_, true, _) => Err(Problem::Inconsistent),
            (.., true) => Ok((true, self.purged, self.last())),
            (.., false) => Ok((false, snapshot, snapshot)),
        };
        let mut log = self.log_without(usize::from(has_gap));
        let aligned = log.align_with(snapshot).map(|records| (records.is_empty(), log.purged(), log.last()));
        same(("the log after a start", snapshot), aligned, expected)
    }

    /// A record that Raft cannot have written is refused, and an entry whose bytes have changed is not served.
    pub fn check_refusals(&self, dice: &mut Dice) -> Result<(), String> {
        let Some(last) = self.entries.last() else { return Ok(()) };
        let (mut log, next) = (self.log_without(0), Entry { term: last.term, index: last.index + 1, payload: None });
        let record = |entry: Entry| Record::Entry(entry.encode_to_vec().into());
        let endless = LogId { term: last.term, index: LogId::COUNT_MAX };
        let flawed = match dice.below(6) {
            0 => Record::Purge(endless),
            1 => Record::Committed(endless),
            2 => record(Entry { term: LogId::COUNT_MAX, ..next }),
            3 => record(Entry { payload: Some(Payload::Membership(Membership::default())), ..next }),
            4 if last.term > 0 => record(Entry { term: last.term - 1, ..next }),
            _ => record(Entry { index: last.index + dice.pick(&[0, 2]), ..next }),
        };
        same(&flawed, log.replay(flawed.clone(), Location::default()), Err(Problem::Inconsistent))?;

        let moved = Entry { term: last.term + dice.within(0..2), index: last.index, payload: None };
        log.relocate(moved.id(), moved.encode_to_vec().into(), Location::default());
        let served = decoded(log.entries_in(last.index()..LogIndex::MAX, 1)).ok();
        same("an entry after a move", served, (moved.term != last.term).then(|| vec![last.clone()]))
    }

    /// Whether no log with the committed entries can hold `id`, which this one does not hold.
    fn rules_out(&self, id: LogId) -> bool {
        let Some(committed) = self.committed else { return false };
        let is_taken = self.entries.iter().any(|entry| entry.index == id.index);
        match id.index.cmp(&committed.index) {
            std::cmp::Ordering::Less => is_taken || id.term > committed.term,
            std::cmp::Ordering::Equal => id != committed,
            std::cmp::Ordering::Greater => id.term < committed.term,
        }
    }
}

fn decoded(entries: Vec<StoredEntry>) -> Result<Vec<Entry>, String> {
    entries.iter().map(|stored| stored.entry().map_err(|damage| damage.to_string())).collect()
}
