//! The store in a snapshot: one data block for each retained change, then index blocks.

use std::collections::VecDeque;

use bytes::Bytes;

use super::Store;
use super::alarms::Alarms;
use super::auth::Auth;
use super::history::{Archive, History};
use super::index::{Entry, Index, Version};
use super::leases::{Leases, TTL_SECONDS_MAX};
use super::view::View;
use super::write::Space;
use crate::core::Revision;
use crate::core::damage::Damage;
use crate::core::key_range::{End, KeyRange};
use crate::core::proto::authpb::Role;
use crate::core::proto::raft::LogId;
use crate::core::proto::store::{ChangeRow, IndexBlock, KeyRow, LeaseRow, Summary, UserRow};
use crate::core::snapshot::{BLOCK_BYTES_ENOUGH, ROWS_PER_BLOCK, SnapshotFile, SnapshotWriter, next_rows};
use crate::core::znode::image::{Image, Loader};

/// What a change takes in a snapshot at most, beyond what it counts against the quota.
const CHANGE_ROW_BYTES: u64 = 20;
/// The same for a key beside its bytes, with the row of a change that compaction has left in force.
const KEY_ROW_OVERHEAD_BYTES: u64 = 44 + CHANGE_ROW_BYTES;

/// Writes a frozen store, one block at a time.
pub struct ImageWriter {
    view: View,
    leases: Vec<LeaseRow>,
    users: VecDeque<UserRow>,
    roles: VecDeque<Role>,
    znodes: Image,
    summary: Summary,
    rows: Vec<ChangeRow>,
    stage: Stage,
}

enum Stage {
    Plan,
    Changes(Box<dyn Iterator<Item = u64> + Send>),
    ChangeRows { from: usize },
    Keys { from: Bytes },
    Leases { from: usize },
    Auth,
    Znodes,
    Summary,
    Finished,
}

impl ImageWriter {
    /// Returns false once all is written.
    pub fn write_more(&mut self, out: &mut SnapshotWriter) -> Result<bool, Damage> {
        let mut block = IndexBlock::default();
        self.stage = match std::mem::replace(&mut self.stage, Stage::Finished) {
            Stage::Plan => {
                let numbers = self.view.retained_changes()?;
                self.rows.reserve_exact(numbers.size_hint().0);
                Stage::Changes(Box::new(numbers))
            }
            Stage::Changes(mut numbers) => match numbers.next() {
                Some(number) => self.write_change(number, out).map(|()| Stage::Changes(numbers))?,
                None => Stage::ChangeRows { from: 0 },
            },
            Stage::ChangeRows { from } if from >= self.rows.len() => Stage::Keys { from: Bytes::new() },
            Stage::ChangeRows { from } => {
                block.changes.extend(self.rows[from..].iter().take(ROWS_PER_BLOCK));
                Stage::ChangeRows { from: from + ROWS_PER_BLOCK }
            }
            Stage::Keys { from } => match self.key_rows(&from, &mut block.keys) {
                Some(from) => Stage::Keys { from },
                None => Stage::Leases { from: 0 },
            },
            Stage::Leases { from } if from >= self.leases.len() => Stage::Auth,
            Stage::Leases { from } => {
                block.leases.extend(self.leases[from..].iter().take(ROWS_PER_BLOCK));
                Stage::Leases { from: from + ROWS_PER_BLOCK }
            }
            Stage::Auth if self.users.is_empty() && self.roles.is_empty() => Stage::Znodes,
            Stage::Auth => {
                (block.users, block.roles) =
                    (next_rows(|| self.users.pop_front()), next_rows(|| self.roles.pop_front()));
                Stage::Auth
            }
            Stage::Znodes => {
                block.znodes = self.znodes.next_rows();
                if block.znodes.is_some() { Stage::Znodes } else { Stage::Summary }
            }
            Stage::Summary => {
                block.summary = Some(self.summary.clone());
                Stage::Finished
            }
            Stage::Finished => return Ok(false),
        };
        if block != IndexBlock::default() {
            out.index_block(&block);
        }
        Ok(true)
    }

    /// What the live store needs to serve from the finished file, and the frozen view, which can be slow to drop.
    pub fn into_archive(mut self, file: SnapshotFile) -> (Archive, View) {
        self.rows.shrink_to_fit();
        (Archive { file, rows: self.rows, last_change: self.summary.last_change }, self.view)
    }

    fn write_change(&mut self, number: u64, out: &mut SnapshotWriter) -> Result<(), Damage> {
        let offset = out.data_block(&self.view.history.get(number)?);
        let link = self.view.history.link(number).expect("a change that was just read has a link");
        self.rows.push(ChangeRow { number, revision: link.revision, previous: link.previous, offset });
        Ok(())
    }

    /// Fills one block, and returns the key that begins the next.
    fn key_rows(&self, from: &[u8], rows: &mut Vec<KeyRow>) -> Option<Bytes> {
        let compacted = self.view.compacted;
        let entries = self.view.index.scan(KeyRange { start: from, end: End::Open }, compacted);
        let mut key_bytes = 0;
        for entry in entries.filter(|entry| entry.latest.is_alive() || entry.latest.mod_revision > compacted) {
            let key = Bytes::copy_from_slice(&entry.key);
            if rows.len() == ROWS_PER_BLOCK || key_bytes >= BLOCK_BYTES_ENOUGH {
                return Some(key);
            }
            key_bytes += key.len();
            let Version { change: number, create_revision, mod_revision, count, lease, value_bytes } = entry.latest;
            rows.push(KeyRow { key, number, create_revision, mod_revision, version: count, lease, value_bytes });
        }
        None
    }
}

pub(super) fn key_row_bytes(key: &[u8]) -> u64 {
    key.len() as u64 + KEY_ROW_OVERHEAD_BYTES
}

impl Store {
    /// An estimate. It exceeds [`size_bytes`](Self::size_bytes), since a snapshot has each key twice.
    pub fn snapshot_bytes(&self) -> u64 {
        let changes = self.view.history.since(self.view.compacted);
        self.size_bytes() + self.key_row_bytes + (changes.end - changes.start) * CHANGE_ROW_BYTES
    }

    pub fn freeze(&self) -> ImageWriter {
        let Space { written_bytes, obsolete_bytes, freed_bytes } = self.space;
        let summary = Summary {
            revision: self.view.revision,
            compacted: self.view.compacted,
            skipped: self.view.skipped.to_vec(),
            last_change: self.view.history.end() - 1,
            written_bytes,
            obsolete_bytes,
            freed_bytes,
            lease_clock_ms: self.leases.timers().clock_ms(),
            renewals: self.leases.timers().renewals(),
            alarms: self.alarms.rows(),
            auth: Some(self.auth.summary()),
        };
        let leases = self.leases.rows().collect();
        let (users, roles) = (self.auth.user_rows().collect(), self.auth.role_rows().collect());
        let (view, znodes) = (self.view.clone(), self.znodes.freeze());
        ImageWriter { view, leases, users, roles, znodes, summary, rows: Vec::new(), stage: Stage::Plan }
    }

    /// Serves from a snapshot of this same store. Returns the view that it replaces, which can be slow to drop.
    pub fn rebase(&mut self, archive: Archive) -> View {
        let replaced = self.view.clone();
        self.view.history.rebase(archive);
        replaced
    }

    /// Reads the index blocks. Changes stay in the file until they are asked for.
    pub fn load(file: &SnapshotFile) -> Result<Self, Damage> {
        let (mut rows, mut entries, mut leases, mut summary) = (Vec::new(), Vec::new(), Vec::new(), None);
        let (mut users, mut roles, mut znodes) = (Vec::new(), Vec::new(), Loader::default());
        file.read_index(|block: IndexBlock| {
            rows.extend(block.changes);
            entries.extend(block.keys.iter().map(entry_of));
            leases.extend(block.leases);
            users.extend(block.users);
            roles.extend(block.roles);
            block.znodes.into_iter().for_each(|rows| znodes.take(rows));
            summary = block.summary;
        })?;
        rows.shrink_to_fit();
        let summary = summary.filter(|summary| describes_a_store(summary, &rows, &entries, &leases));
        let summary = summary.ok_or_else(|| file.inconsistent())?;

        let mut leases = Leases::from_rows(leases, summary.lease_clock_ms, summary.renewals);
        entries.iter().for_each(|entry| leases.move_key(&entry.key, 0, entry.latest.lease));
        let deleted = entries.iter().filter(|entry| !entry.latest.is_alive());
        let mut deletions: Vec<_> = deleted.map(|entry| (entry.latest.mod_revision, entry.key.clone())).collect();
        deletions.sort_by_key(|&(revision, _)| revision);

        let alive = entries.iter().filter(|entry| entry.latest.is_alive());
        let key_row_bytes = alive.map(|entry| key_row_bytes(&entry.key)).sum();

        let Summary { revision, compacted, last_change, written_bytes, obsolete_bytes, freed_bytes, .. } = summary;
        let history = History::from_archive(Archive { file: file.clone(), rows, last_change });
        Ok(Self {
            view: View {
                index: Index::from_sorted(entries),
                history,
                revision,
                compacted,
                skipped: summary.skipped.into(),
            },
            leases,
            alarms: Alarms::from_rows(&summary.alarms),
            auth: Auth::from_rows(summary.auth.unwrap_or_default(), &users, &roles),
            znodes: znodes.finish().ok_or_else(|| file.inconsistent())?,
            space: Space { written_bytes, obsolete_bytes, freed_bytes },
            deletions: deletions.into(),
            key_row_bytes,
            ..Self::default()
        })
    }
}

fn entry_of(row: &KeyRow) -> Entry {
    let KeyRow { number: change, create_revision, mod_revision, version: count, lease, value_bytes, .. } = *row;
    let latest = Version { change, create_revision, mod_revision, count, lease, value_bytes };
    Entry { key: row.key[..].into(), latest }
}

/// Checksums show that the bytes are those written. This shows that using them cannot panic or loop for ever.
fn describes_a_store(summary: &Summary, rows: &[ChangeRow], entries: &[Entry], leases: &[LeaseRow]) -> bool {
    let Summary { revision, compacted, last_change, .. } = *summary;
    let counters = [revision as u64, last_change, summary.written_bytes, summary.obsolete_bytes, summary.renewals];
    let in_history = |number: u64, at: Revision| (1..=last_change).contains(&number) && (1..=revision).contains(&at);
    counters.iter().chain([&summary.lease_clock_ms]).all(|&counter| counter < LogId::COUNT_MAX)
        && (-1..=revision).contains(&compacted)
        && summary.skipped.iter().all(|skipped| skipped.start < skipped.end && skipped.end <= revision)
        && rows.is_sorted_by(|a, b| a.number < b.number && a.revision <= b.revision)
        && rows.iter().all(|row| in_history(row.number, row.revision) && row.previous < row.number)
        && entries.is_sorted_by(|a, b| a.key < b.key)
        && entries.iter().all(|entry| {
            in_history(entry.latest.change, entry.latest.mod_revision) && (entry.latest.count as u64) < LogId::COUNT_MAX
        })
        && leases.is_sorted_by(|a, b| a.id < b.id)
        && leases.iter().all(|row| row.id != 0 && (1..=TTL_SECONDS_MAX).contains(&row.ttl_seconds))
}
