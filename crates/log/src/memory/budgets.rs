//! Shares out the memory that a member or a proxy may use.
//!
//! Members of one cluster may have different amounts. So a budget decides only what is admitted or answered, and never
//! what a command does.

use super::admission::StateLimits;

const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Budgets {
    pub memory_bytes: u64,
    /// Mapped files count against this too.
    pub address_space_bytes: u64,
}

impl Budgets {
    /// With each at its largest.
    pub const FULL: Self = Self { memory_bytes: u64::MAX, address_space_bytes: u64::MAX };

    /// One of so many equal parts of the memory, up to `bytes_max`.
    pub fn part(&self, parts: u64, bytes_max: usize) -> usize {
        (self.memory_bytes / parts).min(bytes_max as u64) as usize
    }

    /// There is always room for a few of the longest.
    pub fn arriving_bytes(&self, request_bytes_max: usize) -> usize {
        self.part(16, 256 * MIB).max(request_bytes_max.saturating_mul(4))
    }

    pub fn unsent_bytes(&self) -> usize {
        self.part(8, 512 * MIB)
    }

    pub fn txn_read_bytes(&self) -> usize {
        self.part(16, 256 * MIB)
    }

    /// For turning responses into JSON.
    pub fn conversion_bytes(&self) -> usize {
        self.part(8, usize::MAX)
    }

    /// For each queue of writes.
    pub fn backlog_bytes(&self) -> usize {
        self.part(32, 128 * MIB)
    }

    /// For the entries not yet written, and for each queue to a peer.
    pub fn replication_bytes(&self) -> usize {
        self.part(32, 64 * MIB)
    }

    pub fn waiting_reads(&self) -> usize {
        self.part(32 << 10, crate::reads::WAITING_READS_MAX)
    }

    pub fn connections(&self) -> usize {
        self.part(128 << 10, usize::MAX)
    }

    /// The state is mapped up to three times over: in the log, and in an old snapshot and a new one.
    pub fn state(&self) -> StateLimits {
        StateLimits { memory_bytes: self.memory_bytes / 2, mapped_bytes: self.address_space_bytes / 8 }
    }

    /// For the responses that a proxy is reading from its members.
    pub fn proxy_reading_bytes(&self) -> usize {
        self.part(8, usize::MAX)
    }
}
