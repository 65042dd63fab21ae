//! The watch workload, and its checker.

pub(crate) mod check;
pub(crate) mod workload;
