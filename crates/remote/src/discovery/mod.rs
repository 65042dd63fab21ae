//! Registering the instances of services, and resolving them.

pub mod registration;
pub mod resolver;
