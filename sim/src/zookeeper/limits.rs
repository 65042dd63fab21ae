//! The limits that simulated members put on ZooKeeper's clients.

/// The members' limit on a frame.
pub const FRAME_BYTES_MAX: usize = 16 << 10;
