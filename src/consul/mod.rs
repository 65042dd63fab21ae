//! Consul's API: the ports of members and agents, and the probes that they run.

#[cfg(feature = "cli")]
pub mod agent;
pub(crate) mod member;
mod port;
mod probes;
#[cfg(feature = "cli")]
pub mod source;
mod web;
