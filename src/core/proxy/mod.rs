//! The decisions of the gRPC proxy.

pub mod fellows;
pub mod hub;
pub mod namespace;
pub mod rewrite;
