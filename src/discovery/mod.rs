//! The DNS port, and the health checks of registered instances.

pub mod checks;
pub mod dns;
