//! The overview that `quorate status` shows, and the health probes.

pub mod check;
pub mod workload;
