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

#[cfg(test)]
mod tests {
    use super::*;

    fn all_of(memory_bytes: u64) -> [usize; 9] {
        let it = Budgets { memory_bytes, ..Budgets::FULL };
        let requests = [it.arriving_bytes(MIB), it.unsent_bytes(), it.txn_read_bytes()];
        let queues = [it.backlog_bytes(), it.replication_bytes(), it.conversion_bytes(), it.proxy_reading_bytes()];
        let in_mib = requests.into_iter().chain(queues).map(|bytes| bytes / MIB);
        Vec::from_iter(in_mib.chain([it.waiting_reads(), it.connections()])).try_into().unwrap()
    }

    #[test]
    fn each_budget_is_a_fraction_of_the_memory_up_to_its_maximum() {
        assert_eq!(all_of(32 << 20), [4, 4, 2, 1, 1, 4, 4, 1024, 256]);
        assert_eq!(all_of(1 << 30), [64, 128, 64, 32, 32, 128, 128, 32_768, 8192]);
        assert_eq!(all_of(64 << 30), [256, 512, 256, 128, 64, 8192, 8192, 262_144, 524_288]);
        let state = Budgets { memory_bytes: 100, address_space_bytes: 800 }.state();
        assert_eq!((state.memory_bytes, state.mapped_bytes), (50, 100));
    }
}
