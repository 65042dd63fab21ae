//! The overview that `quorate status` shows, and the health probes.

pub mod check;
pub(crate) mod direct;
pub mod workload;
