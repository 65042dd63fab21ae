//! Holders of leases, and their checker.

pub mod check;
pub mod workload;
