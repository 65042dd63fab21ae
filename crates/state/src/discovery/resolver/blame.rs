//! Decides which outcomes of a call count against the instance that it went to.

/// Success, and the gRPC codes that are about the request: cancelled, invalid argument, not found, already exists,
/// permission denied and unauthenticated.
const BLAMELESS_CODES: [i32; 7] = [0, 1, 3, 5, 6, 7, 16];

/// The outcome of a call to an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallOutcome {
    /// The instance cannot have seen the call.
    NotSent,
    /// The connection or the stream broke.
    Broken,
    TimedOut,
    /// The instance answered, with this gRPC status code.
    Answered(i32),
}

impl CallOutcome {
    /// Whether later calls should prefer another instance.
    pub fn blames_instance(self) -> bool {
        !matches!(self, Self::Answered(code) if BLAMELESS_CODES.contains(&code))
    }

    /// Whether the same call may be retried on the next instance, without the risk of taking effect twice.
    pub fn allows_another_try(self) -> bool {
        self == Self::NotSent
    }
}
