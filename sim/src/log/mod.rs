//! Direct scenarios for the replicated log: its files, its queues and its timers.

pub mod damaged_wal;
pub mod elections;
mod entries;
pub mod proposals;
pub mod snapshots;
