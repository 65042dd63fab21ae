//! The lease workload, and its checker.

pub mod check;
pub mod workload;
