//! Finding services.

pub mod dns;

use std::net::SocketAddr;
use std::time::Duration;

use quorate_state::discovery::dns::Domain;

/// An agent's default TTL: an answer is then no staler than the record of a host that has just died.
pub const STALE_MAX_DEFAULT: Duration = Duration::from_secs(15);

#[derive(Clone, Debug)]
pub struct DnsConfig {
    pub address: SocketAddr,
    pub domain: Domain,
    /// For this long after a quorum has last confirmed its state, a member answers from it.
    pub stale_max: Duration,
}
