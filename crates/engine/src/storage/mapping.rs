//! Moves what the state machine holds of recent entries out of memory, and into mapped files.

use bytes::Bytes;
use quorate_log::LogIndex;
use quorate_log::storage::raft_log::StoredEntry;
use quorate_rt::{Durability, Event, Runtime, Volume};

use super::folder::Folder;
use super::snapshots::SPILL;
use crate::Engine;
use crate::fault::Fault;
use crate::machine::StateMachine;

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    pub(crate) async fn run_mapping(self) -> Result<(), Fault> {
        // The entries that a start finds are views of the WAL already, and no leader replaces the committed ones.
        let mut next = self.shared.storage.wal.log().committed().map_or(LogIndex(0), |last| last.index() + 1);
        loop {
            R::sleep(2 * self.shared.config.timing.heartbeat).await;
            next = self.relocate_entries(next).await;
            while self.spill().await? {}
        }
    }

    /// Hands over the WAL's views of the entries from `first` on that are both applied and written. Under load most are
    /// applied first, from a copy in memory. Returns the index to go on from.
    async fn relocate_entries(&self, first: LogIndex) -> LogIndex {
        let end = self.shared.progress.lock().meta.last.map_or(first, |last| last.index() + 1);
        let mut entries = self.shared.storage.wal.log().entries_in(first..end, u64::MAX);
        entries.truncate(entries.iter().take_while(|entry| entry.is_written()).count());
        let Some(last) = entries.last().map(StoredEntry::index) else { return first };
        let shared = self.shared.clone();
        R::blocking(move || {
            let views = Vec::from_iter(entries.iter().map(|entry| (entry.index(), entry.unverified().clone())));
            shared.machine.write(|machine| machine.entries_written(&views));
        })
        .await;
        last + 1
    }

    /// Writes one file of what the state machine offers, unless disk space is short. Returns whether it did.
    async fn spill(&self) -> Result<bool, Fault> {
        let (shared, bytes_min) = (self.shared.clone(), self.shared.config.limits.snapshot_piece_bytes);
        let pieces = self.read(|machine| machine.spillable(bytes_min)).await.unwrap_or_default();
        if pieces.is_empty() || self.free_space.space_plan().catch_up_bytes.is_some() {
            return Ok(false);
        }
        let (folder, bytes) = (Folder(shared.storage.disk.clone()), Bytes::from(pieces.concat()));
        let length = bytes.len();
        let Some(_claim) = shared.storage.snapshots.claim_space(Volume::Data, length).await? else { return Ok(false) };
        let file = folder.create(SPILL).await?;
        // No start reads it, but only a sync reports a failed write, and lets the system drop the pages.
        file.write(0, bytes, Durability::Synced).await?;
        let view = self.free_space.disk.count_while_mapped(file.view(0..length)?);
        folder.remove(SPILL).await?;
        R::blocking(move || shared.machine.write(|machine| machine.spilled(&pieces, &view))).await;
        R::observe(Event::Spilled);
        Ok(true)
    }
}
