//! gRPC towards servers: to a cluster's members, and to the instances of a service.

pub(crate) mod announced;
pub mod channel;
pub mod connection;
pub mod link;
pub(crate) mod replay;
