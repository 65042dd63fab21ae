//! How the store comes to serve recent changes from mapped files, and not from memory. Nothing here changes an answer.

use bytes::Bytes;

use crate::Store;
use crate::log_entry::LogEntry;

impl Store {
    /// Names the log entry that the next commands are views of, or none once they are all applied.
    pub fn set_entry(&mut self, entry: Option<LogEntry>) {
        self.znodes.set_entry(entry.clone());
        self.keys.entry = entry;
    }

    /// Has znodes' new data held in memory, while the tree is no larger than this.
    pub fn copy_znode_data_up_to(&mut self, tree_bytes_max: u64) {
        self.znodes.copy_data_up_to(tree_bytes_max);
    }

    /// Switches to these views of applied entries, which are in order. An entry may be applied before it is in the WAL.
    pub fn relocate(&mut self, entries: &[LogEntry]) {
        self.keys.relocate(entries);
        self.znodes.relocate(entries);
    }

    /// Switches to `file`, which holds in a row the `pieces` that the history has offered as spillable.
    pub fn spill(&mut self, pieces: &[Bytes], file: &Bytes) {
        self.keys.spill(pieces, file);
    }
}
