//! The key-value workload, and its checkers.

pub(crate) mod check;
pub mod linearizability;
pub mod races;
pub mod workload;
