//! Clients of keys, and their checkers.

pub(crate) mod check;
pub mod linearizability;
pub mod workload;
