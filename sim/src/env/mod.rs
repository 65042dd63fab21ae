//! The simulated disk, network and runtime. They replace `quorate_host`, which provides the real ones.

pub mod disk;
pub mod network;
pub mod runtime;
pub mod timer;
pub mod warnings;

/// A simulated machine that runs one member, identified by its index in the cluster.
pub type Host = usize;
