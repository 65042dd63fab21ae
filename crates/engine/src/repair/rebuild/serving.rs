//! Answers a peer that is rebuilding its files, from this member's current files and from those it has set aside.

use bytes::Bytes;
use quorate_log::proto::peer::{Entries, FetchBlocks, FetchEntries, Holdings, StoredSnapshot};
use quorate_log::proto::raft::LogEnd;
use quorate_log::repair::run_ending_with;
use quorate_log::storage::snapshot::intact_blocks;
use quorate_rt::Runtime;

use crate::Engine;
use crate::machine::StateMachine;
use crate::storage::set_aside::DamagedFiles;

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    pub(super) fn with_damaged<T>(&self, action: impl FnOnce(&mut DamagedFiles) -> T) -> Option<T> {
        self.shared.storage.damaged.lock().as_mut().map(action)
    }

    pub(crate) fn holdings(&self) -> Holdings {
        let (repairing, current) = (self.is_repairing(), self.shared.storage.wal.log().end());
        let held = if repairing { self.with_damaged(|damaged| damaged.salvage.end).flatten() } else { Some(current) };
        Holdings {
            end: held.map(|held| LogEnd { last: held.last.max(current.last) }),
            repairing,
            snapshots: self.stored_snapshots().into_iter().map(|(snapshot, _)| snapshot).collect(),
            membership_index: self.shared.storage.identity.record().membership_index,
        }
    }

    pub(crate) fn entries_for(&self, fetch: FetchEntries) -> Option<Entries> {
        let find = |id| {
            let stored = self.shared.storage.wal.log().entry_and_previous(id);
            let current = stored.and_then(|(stored, previous)| {
                Some((stored.entry().map_err(|damage| self.shared.fail(damage)).ok()?, previous))
            });
            current.or_else(|| self.with_damaged(|damaged| damaged.salvage.entry_and_previous(id))?)
        };
        run_ending_with(fetch.last?, fetch.first_index(), self.shared.config.limits.append_bytes as usize, find)
    }

    /// The blocks that `fetch` asks for, as far as they are intact. With `any_length`, they may come from a file of the
    /// right index and another length.
    pub(crate) async fn blocks_for(&self, fetch: FetchBlocks, any_length: bool) -> Bytes {
        let wanted = fetch.snapshot.unwrap_or_default();
        let mut copies = self.stored_snapshots();
        copies.retain(|(copy, _)| *copy == wanted || (any_length && copy.index() == wanted.index()));
        let bytes_max = self.shared.config.limits.snapshot_piece_bytes.min(fetch.bytes_max as usize);
        let read = move || {
            let mut found = copies.iter().map(|(_, file)| intact_blocks(file, fetch.offset as usize, bytes_max));
            found.find(|blocks| !blocks.is_empty()).unwrap_or_default()
        };
        R::blocking(read).await
    }

    /// The snapshots that have been set aside, oldest first, and then the current one.
    pub(super) fn stored_snapshots(&self) -> Vec<(StoredSnapshot, Bytes)> {
        let damaged = self.with_damaged(|damaged| damaged.snapshots.clone()).unwrap_or_default();
        let current = self.shared.storage.snapshots.current();
        let current = current.and_then(|file| Some((file.meta().last?.index(), file.bytes().clone())));
        let files = damaged.into_iter().chain(current);
        files.map(|(index, file)| (StoredSnapshot { index: index.0, length: file.len() as u64 }, file)).collect()
    }
}
