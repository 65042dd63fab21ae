//! Finding services: the registry of their instances, resolvers, and DNS.

#[cfg(feature = "member")]
pub mod dns;
pub mod registry;
pub mod resolver;
