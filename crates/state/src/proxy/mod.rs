//! The decisions of the gRPC proxy.

pub mod hub;
pub mod namespace;
pub mod registered_proxies;
pub mod rewrite;
