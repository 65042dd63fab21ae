//! The entries that a member in repair has: those left intact in its damaged WAL, and those fetched from peers.
//!
//! An id names the same entry on every member, and the same entries before it. So each entry is kept with the id of its
//! predecessor, and a log is rebuilt backwards from its last id. It does not matter whose disk an entry came from, or
//! whether it was truncated there.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;

use crate::proto::peer::Entries;
use crate::proto::raft::{Entry, LogEnd, LogId};
use crate::{LogIndex, Term, checksum};

#[derive(Debug, Default)]
pub struct Salvage {
    entries: BTreeMap<(LogIndex, Term), Salvaged>,
    /// Where the damaged log ended, unless the damage hides that.
    pub end: Option<LogEnd>,
    /// The segment and offset at which the damaged WAL ended. It is known if `end` is.
    pub wal_end: Option<(u64, u64)>,
}

#[derive(Debug)]
struct Salvaged {
    previous: Option<LogId>,
    /// Usually a view of a damaged file, which may get worse. So `checksum` is verified at each read.
    encoded: Bytes,
    checksum: u32,
}

impl Salvage {
    pub fn insert(&mut self, id: LogId, previous: Option<LogId>, encoded: Bytes) {
        self.entries.insert((id.index(), id.term()), Salvaged { previous, checksum: checksum(&[&encoded]), encoded });
    }

    /// Keeps entries that a peer has sent.
    pub fn insert_run(&mut self, Entries { mut previous, entries }: Entries) {
        for entry in entries {
            self.insert(entry.id(), previous.replace(entry.id()), entry.encode_to_vec().into());
        }
    }

    /// A copy of the entry `id` with the id before it. An entry that is no longer intact is forgotten.
    pub fn entry_and_previous(&mut self, id: LogId) -> Option<(Entry, Option<LogId>)> {
        let key = (id.index(), id.term());
        let salvaged = self.entries.get(&key)?;
        let copy = Bytes::copy_from_slice(&salvaged.encoded);
        if checksum(&[&copy]) != salvaged.checksum {
            self.entries.remove(&key);
            return None;
        }
        Some((Entry::decode(copy).ok()?, salvaged.previous))
    }

    /// Follows a log back from `next` to `first_index`, and adds each entry's id to `ids`. Fails with the first id that
    /// is missing. Otherwise returns the id at which it has arrived, which is before `first_index`.
    pub fn trace(
        &self,
        mut next: Option<LogId>,
        first_index: LogIndex,
        ids: &mut Vec<LogId>,
    ) -> Result<Option<LogId>, LogId> {
        while let Some(id) = next.filter(|id| id.index() >= first_index) {
            next = self.entries.get(&(id.index(), id.term())).ok_or(id)?.previous;
            ids.push(id);
        }
        Ok(next)
    }

    /// Where the gap that ends with `missing` begins: just after the nearest lower index that has some entry.
    pub fn gap_start(&self, missing: LogId) -> LogIndex {
        self.entries.range(..(missing.index(), Term(0))).next_back().map_or(LogIndex(0), |((index, _), _)| *index + 1)
    }
}

/// Collects `last` and the entries before it, back to `first_index` or until they reach `bytes_max`. `find` gives an
/// entry with the id before it. Returns `None` if it lacks `last`.
pub fn run_ending_with(
    last: LogId,
    first_index: LogIndex,
    bytes_max: usize,
    mut find: impl FnMut(LogId) -> Option<(Entry, Option<LogId>)>,
) -> Option<Entries> {
    let (entry, mut previous) = find(last)?;
    let (mut bytes, mut entries) = (entry.encoded_len(), vec![entry]);
    while let Some((entry, before)) =
        previous.filter(|id| id.index() >= first_index && bytes < bytes_max).and_then(&mut find)
    {
        (bytes, previous) = (bytes + entry.encoded_len(), before);
        entries.push(entry);
    }
    entries.reverse();
    Some(Entries { previous, entries })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(term: u64, index: u64) -> LogId {
        LogId { term, index }
    }

    fn run(previous: LogId, ids: &[LogId]) -> Entries {
        let entries = ids.iter().map(|id| Entry { term: id.term, index: id.index, payload: None }).collect();
        Entries { previous: Some(previous), entries }
    }

    #[test]
    fn an_entry_of_another_term_never_fills_a_gap() {
        let mut salvage = Salvage::default();
        salvage.insert_run(run(id(1, 3), &[id(1, 4), id(1, 5)]));
        salvage.insert_run(run(id(2, 5), &[id(3, 6)]));
        assert_eq!(salvage.trace(Some(id(3, 6)), LogIndex(4), &mut Vec::new()), Err(id(2, 5)));
        assert_eq!(salvage.gap_start(id(2, 5)), 5);

        salvage.insert_run(run(id(1, 4), &[id(2, 5)]));
        let mut ids = Vec::new();
        assert_eq!(salvage.trace(Some(id(3, 6)), LogIndex(4), &mut ids), Ok(Some(id(1, 3))));
        assert_eq!(ids, [id(3, 6), id(2, 5), id(1, 4)]);
    }

    #[test]
    fn a_run_stops_at_a_gap_at_its_first_index_or_at_its_size() {
        let mut salvage = Salvage::default();
        salvage.insert_run(run(id(1, 3), &[id(1, 4), id(1, 5), id(2, 6)]));
        let mut fetch = |last, first_index, bytes_max| {
            run_ending_with(last, LogIndex(first_index), bytes_max, |id| salvage.entry_and_previous(id))
        };
        assert_eq!(fetch(id(2, 6), 0, 100), Some(run(id(1, 3), &[id(1, 4), id(1, 5), id(2, 6)])));
        assert_eq!(fetch(id(2, 6), 5, 100), Some(run(id(1, 4), &[id(1, 5), id(2, 6)])));
        assert_eq!(fetch(id(2, 6), 0, 4), Some(run(id(1, 5), &[id(2, 6)])));
        assert_eq!(fetch(id(1, 6), 0, 100), None);
    }
}
