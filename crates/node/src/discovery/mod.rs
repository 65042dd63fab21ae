//! Service discovery through DNS.

pub mod dns;

use std::net::SocketAddr;
use std::time::Duration;

use quorate_state::discovery::dns::Domain;

/// The default of `DnsConfig::stale_max`. It equals an agent's default TTL, so an answer is no staler than the record
/// of a host that has just died.
pub const STALE_MAX_DEFAULT: Duration = Duration::from_secs(15);

#[derive(Clone, Debug)]
pub struct DnsConfig {
    pub address: SocketAddr,
    pub domain: Domain,
    /// How long a member keeps answering from its state after a quorum last confirmed that state.
    pub stale_max: Duration,
}
