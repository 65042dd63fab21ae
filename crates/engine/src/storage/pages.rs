//! Releases mapped pages during a pass over all the state, which would otherwise count as the member's memory.

use super::folder::Folder;

const RELEASED_BYTES_MIN: usize = 4 << 20;

/// Where a pass that has come to `offset` next releases pages. A release takes longer the larger the files are.
fn next_release(offset: usize) -> usize {
    offset + (offset / 32).max(RELEASED_BYTES_MIN)
}

/// Follows one pass on a blocking thread.
pub struct PageReleaser {
    folder: Folder,
    read_bytes: usize,
    release_at: usize,
}

impl PageReleaser {
    pub(crate) fn new(folder: Folder) -> Self {
        Self { folder, read_bytes: 0, release_at: next_release(0) }
    }

    pub fn note_read(&mut self, bytes: usize) {
        self.read_bytes += bytes;
        if self.read_bytes >= self.release_at {
            self.folder.release_pages();
            self.release_at = next_release(self.read_bytes);
        }
    }
}
