//! The traits of `quorate-rt` on a real machine: tokio's clock and tasks, files, the connections between members, and
//! TLS. This crate only adapts them to the system, and makes no decisions of its own.
//!
//! This crate is an internal part of `quorate`. Its API can change in any release.

pub mod disk;
pub mod grpc;
pub mod listener;
pub mod memory;
pub mod net;
pub mod peers;
pub mod runtime;
pub mod tls;
pub mod workers;
