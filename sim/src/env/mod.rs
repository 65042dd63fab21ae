//! The simulated world beneath a member. It stands where `quorate_host` stands in production.

pub mod disk;
pub mod network;
pub mod runtime;

/// A machine that runs one member, by its position in the cluster.
pub type Host = usize;
