//! The key-value workload, and its checkers.

pub mod bulk;
pub(crate) mod check;
pub mod linearizability;
pub mod races;
pub(crate) mod retention;
pub mod workload;
