//! Watchers, and their checker.

pub(crate) mod check;
pub(crate) mod workload;
