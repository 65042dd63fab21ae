//! The flags with which a command reaches a cluster.

pub(crate) mod endpoints;
pub(crate) mod srv;
pub(crate) mod tls;
