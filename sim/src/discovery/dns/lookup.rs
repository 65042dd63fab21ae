//! How members serve DNS in a run, and what the run keeps of each answer.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use quorate_node::discovery::DnsConfig;

pub(super) const STALE_MAX: Duration = Duration::from_secs(2);
pub const TAGS: [&str; 2] = ["blue", "green"];
pub(super) const HERE: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

pub fn config() -> DnsConfig {
    DnsConfig { address: SocketAddr::new(HERE, 53), domain: "sim".parse().expect("it is a name"), stale_max: STALE_MAX }
}

/// One answered query for a service's instances in one datacenter.
#[derive(Clone, Debug)]
pub struct Lookup {
    pub service: &'static str,
    pub datacenter: &'static str,
    /// The tag that the instances must have, if the query names one.
    pub tag: Option<&'static str>,
    pub began: Duration,
    pub ended: Duration,
    /// The addresses, with their ports for an SRV query.
    pub found: BTreeSet<String>,
    pub is_srv: bool,
}
