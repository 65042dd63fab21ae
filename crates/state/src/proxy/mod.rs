//! The logic of the gRPC proxy, without any I/O.

pub mod hub;
pub mod namespace;
pub mod registered_proxies;
pub mod rewrite;
