//! What an operator does to a member's disk: copies it, puts a copy back, and removes the WAL.

use quorate_log::storage::wal;

use super::SimDisk;
use super::contents::{SECTOR_BYTES, parent};

impl SimDisk {
    pub fn copy(&self) -> Self {
        let copy = Self::new(self.sync_latency);
        copy.state.lock().contents = self.state.lock().contents.stored_copy();
        copy
    }

    pub fn put_back(&self, copy: &Self) {
        self.state.lock().contents = copy.state.lock().contents.stored_copy();
    }

    /// The number of the last WAL segment, and an offset in it at or beyond the end of every stored write.
    pub fn wal_end(&self) -> Option<(u64, u64)> {
        let contents = &self.state.lock().contents;
        let numbers = contents.stored_names.keys().filter_map(|path| wal::segment_number(path.strip_prefix("wal/")?));
        let last = numbers.max()?;
        let used = contents.stored_file(&wal::segment_path(last))?.stored.iter().rposition(|&byte| byte != 0)?;
        // Add a sector, since a write can end in zeros.
        Some((last, (used.next_multiple_of(SECTOR_BYTES) + SECTOR_BYTES) as u64))
    }

    pub fn remove_segments(&self) {
        let contents = &mut self.state.lock().contents;
        contents.sync_folder(wal::FOLDER);
        for names in [&mut contents.names, &mut contents.stored_names] {
            names.retain(|path, _| parent(path) != wal::FOLDER || !path.ends_with(".wal"));
        }
    }
}
