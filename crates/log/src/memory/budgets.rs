//! Divides the memory that a member or a proxy may use among its queues and buffers.
//!
//! Members of one cluster may have different amounts. So a budget decides only what is admitted or answered, and never
//! what a command does.

use super::admission::StateLimits;

const MIB: usize = 1 << 20;

/// The memory and address space that a process may use, from which each budget is derived.
#[derive(Clone, Copy, Debug)]
pub struct Budgets {
    pub memory_bytes: u64,
    /// The limit on address space. Mapped files count against it too.
    pub address_space_bytes: u64,
}

impl Budgets {
    /// Unlimited memory, which puts every budget at its maximum.
    pub const FULL: Self = Self { memory_bytes: u64::MAX, address_space_bytes: u64::MAX };

    /// The memory divided by `parts`, but at most `bytes_max`.
    pub fn part(&self, parts: u64, bytes_max: usize) -> usize {
        (self.memory_bytes / parts).min(bytes_max as u64) as usize
    }

    /// The budget for requests that are still arriving. It always fits a few requests of the maximum size.
    pub fn arriving_bytes(&self, request_bytes_max: usize) -> usize {
        self.part(16, 256 * MIB).max(request_bytes_max.saturating_mul(4))
    }

    pub fn unsent_bytes(&self) -> usize {
        self.part(8, 512 * MIB)
    }

    pub fn txn_read_bytes(&self) -> usize {
        self.part(16, 256 * MIB)
    }

    /// The budget for converting responses to JSON.
    pub fn conversion_bytes(&self) -> usize {
        self.part(8, usize::MAX)
    }

    /// The budget for each queue of proposals.
    pub fn backlog_bytes(&self) -> usize {
        self.part(32, 128 * MIB)
    }

    /// The budget for entries not yet written to the WAL, and for each send queue to a peer.
    pub fn replication_bytes(&self) -> usize {
        self.part(32, 64 * MIB)
    }

    pub fn waiting_reads(&self) -> usize {
        self.part(32 << 10, crate::reads::WAITING_READS_MAX)
    }

    pub fn connections(&self) -> usize {
        self.part(128 << 10, usize::MAX)
    }

    /// The limits on the replicated state. It is mapped up to three times: in the log, an old snapshot and a new one.
    pub fn state(&self) -> StateLimits {
        StateLimits { memory_bytes: self.memory_bytes / 2, mapped_bytes: self.address_space_bytes / 8 }
    }

    /// The budget for the responses that a proxy is reading from members.
    pub fn proxy_reading_bytes(&self) -> usize {
        self.part(8, usize::MAX)
    }
}
