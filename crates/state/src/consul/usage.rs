//! What the section's rows count against the quota.

use prost::Message;

/// What a row counts against the quota beside its encoded size.
const ROW_BYTES: u64 = 64;

/// How many rows there are, and what they count against the quota.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub rows: u64,
    pub bytes: u64,
}

impl Usage {
    pub fn add(&mut self, row: &impl Message) {
        (self.rows, self.bytes) = (self.rows + 1, self.bytes + ROW_BYTES + row.encoded_len() as u64);
    }

    pub fn remove(&mut self, row: &impl Message) {
        (self.rows, self.bytes) = (self.rows - 1, self.bytes - ROW_BYTES - row.encoded_len() as u64);
    }
}
