//! The watch workload, and its checker.

pub(crate) mod check;
pub(crate) mod direct;
pub(crate) mod workload;
