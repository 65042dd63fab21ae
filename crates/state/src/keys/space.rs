//! Accounting for the space that keys take.

/// The most bytes that a change takes in a snapshot, beyond what it counts against the quota.
pub(super) const CHANGE_ROW_BYTES: u64 = 20;
/// What a key takes in a snapshot's index beside its own bytes. It includes the row of one change, since compaction
/// keeps the change that is in force.
const KEY_ROW_OVERHEAD_BYTES: u64 = 44 + CHANGE_ROW_BYTES;

pub(super) fn key_row_bytes(key_bytes: usize) -> u64 {
    key_bytes as u64 + KEY_ROW_OVERHEAD_BYTES
}

/// Running totals, which give the size after a compaction without visiting what it frees.
#[derive(Clone, Copy, Default)]
pub(super) struct Space {
    pub written_bytes: u64,
    /// The part of `written_bytes` that has since been replaced or deleted, and the deletions themselves.
    pub obsolete_bytes: u64,
    /// The part of `obsolete_bytes` that compaction has passed.
    pub freed_bytes: u64,
}
