//! Admission control: which requests, responses and writes a process accepts when memory is short.

/// A connection that holds less than this is never refused, so stalled clients cannot shut the others out.
const ALWAYS_ADMITTED_BYTES: usize = 256 << 10;
/// A connection that already holds `1 / SHARES` of the budget gets no more.
const SHARES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the memory for requests and responses is used up")]
pub struct NoMemory;

/// The bytes that would be held for requests or responses if one message grew as it asks to.
#[derive(Clone, Copy, Debug)]
pub struct HeldBytes {
    pub by_message: usize,
    /// The bytes held by the message's connection, including the message.
    pub by_connection: usize,
    /// The bytes held by the whole process, including the connection.
    pub by_process: usize,
}

impl HeldBytes {
    /// Decides whether the message may grow.
    /// A connection's first message may take the whole budget, so that the largest request can always be served.
    pub fn admit(self, budget_bytes: usize) -> Result<(), NoMemory> {
        let has_its_share = self.by_connection - self.by_message >= budget_bytes / SHARES;
        let fits = self.by_process <= budget_bytes && !has_its_share;
        if fits || self.by_connection <= ALWAYS_ADMITTED_BYTES { Ok(()) } else { Err(NoMemory) }
    }
}

/// How large the replicated state may grow on this member. Beyond either limit, nothing that adds to it is admitted.
#[derive(Clone, Copy, Debug)]
pub struct StateLimits {
    pub memory_bytes: u64,
    pub mapped_bytes: u64,
}

impl StateLimits {
    pub const NONE: Self = Self { memory_bytes: u64::MAX, mapped_bytes: u64::MAX };

    /// Whether the state is over either limit.
    /// `size_bytes` is its size as the quota counts it, and `memory_bytes` is what it takes outside its files.
    pub fn are_exceeded(&self, size_bytes: u64, memory_bytes: u64) -> bool {
        // The index takes address space on the heap, and again in each snapshot.
        memory_bytes > self.memory_bytes || size_bytes + 2 * memory_bytes > self.mapped_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_connection_gets_its_share_and_a_small_one_is_always_served() {
        let admits = |by_message, by_connection, by_process| {
            HeldBytes { by_message, by_connection, by_process }.admit(16 * MIB).is_ok()
        };
        assert!(admits(16 * MIB, 16 * MIB, 16 * MIB));
        assert!(!admits(MIB, MIB, 16 * MIB + 1));
        assert!(admits(MIB, 5 * MIB - 1, 5 * MIB));
        assert!(!admits(MIB, 5 * MIB, 5 * MIB));
        assert!(admits(1, ALWAYS_ADMITTED_BYTES, 100 * MIB));
        assert!(!admits(1, ALWAYS_ADMITTED_BYTES + 1, 100 * MIB));
    }

    #[test]
    fn either_limit_stops_the_state() {
        let limits = StateLimits { memory_bytes: 10, mapped_bytes: 100 };
        assert_eq!(
            [(80, 10), (0, 11), (81, 10)].map(|(size, held)| limits.are_exceeded(size, held)),
            [false, true, true]
        );
    }
}
