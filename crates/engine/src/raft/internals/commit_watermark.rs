//! The index at which a leader serves linearizable reads.

use std::sync::atomic::{AtomicU64, Ordering};

use quorate_log::LogIndex;

/// The highest commit index that this member has applied, or sent to a follower.
///
/// openraft's own commit index reaches its metrics only after followers may have been told of it, so a read at that
/// index could miss a write that a follower has acknowledged. The watermark relies on a commit index leaving openraft
/// in only two ways, each of which raises it first: as entries or a snapshot to apply, and in an append.
#[derive(Default)]
pub struct CommitWatermark(AtomicU64);

impl CommitWatermark {
    pub fn raise(&self, committed: LogIndex) {
        self.0.fetch_max(committed.0, Ordering::SeqCst);
    }

    pub fn get(&self) -> LogIndex {
        LogIndex(self.0.load(Ordering::SeqCst))
    }
}
