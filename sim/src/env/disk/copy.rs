//! What an operator does to a member's disk: copies it, puts a copy back, and removes snapshots.

use quorate_log::storage::{snapshot, wal};

use super::SimDisk;
use super::medium::{SECTOR_BYTES, parent};

impl SimDisk {
    pub fn copy(&self) -> Self {
        let copy = Self::new(self.sync_latency);
        copy.state.lock().medium = self.state.lock().medium.stored_copy();
        copy
    }

    pub fn put_back(&self, copy: &Self) {
        self.state.lock().medium = copy.state.lock().medium.stored_copy();
    }

    /// The number of the last WAL segment, and an offset in it at or beyond the end of every stored write.
    pub fn wal_end(&self) -> Option<(u64, u64)> {
        let medium = &self.state.lock().medium;
        let numbers = medium.stored_names.keys().filter_map(|path| wal::segment_number(path.strip_prefix("wal/")?));
        let last = numbers.max()?;
        let used = medium.stored_file(&wal::segment_path(last))?.stored.iter().rposition(|&byte| byte != 0)?;
        // Add a sector, since a write can end in zeros.
        Some((last, (used.next_multiple_of(SECTOR_BYTES) + SECTOR_BYTES) as u64))
    }

    pub fn remove_snapshots(&self) {
        let medium = &mut self.state.lock().medium;
        medium.sync_folder(snapshot::FOLDER);
        for names in [&mut medium.names, &mut medium.stored_names] {
            names.retain(|path, _| parent(path) != snapshot::FOLDER);
        }
    }
}
