//! The account of the space that keys take.

/// What a change takes in a snapshot at most, beyond what it counts against the quota.
pub(super) const CHANGE_ROW_BYTES: u64 = 20;
/// What a key takes in a snapshot beside its bytes, with the row of a change that compaction has left in force.
const KEY_ROW_OVERHEAD_BYTES: u64 = 44 + CHANGE_ROW_BYTES;

pub(super) fn key_row_bytes(key: &[u8]) -> u64 {
    key.len() as u64 + KEY_ROW_OVERHEAD_BYTES
}

/// Running totals, which give the size after a compaction without visiting what it frees.
#[derive(Clone, Copy, Default)]
pub(super) struct Space {
    pub written_bytes: u64,
    /// Of the bytes written, those since replaced or deleted, and the deletions themselves.
    pub obsolete_bytes: u64,
    /// Of those, the ones that compaction has passed.
    pub freed_bytes: u64,
}
