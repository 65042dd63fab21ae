//! Which ends of a call count against the instance that it went to.

/// Success, and the gRPC codes that are about the request: cancelled, invalid argument, not found, already exists,
/// permission denied and unauthenticated.
const BLAMELESS_CODES: [i32; 7] = [0, 1, 3, 5, 6, 7, 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallEnd {
    /// The instance cannot have seen the call.
    NotSent,
    /// The connection or the stream broke.
    Broken,
    TimedOut,
    /// With its gRPC code.
    Answered(i32),
}

impl CallEnd {
    /// Whether later calls should prefer another instance.
    pub fn blames_instance(self) -> bool {
        !matches!(self, Self::Answered(code) if BLAMELESS_CODES.contains(&code))
    }

    /// Whether this same call may go on to the next instance. It must not take effect twice.
    pub fn allows_another_try(self) -> bool {
        self == Self::NotSent
    }
}
