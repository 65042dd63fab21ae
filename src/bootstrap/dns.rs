//! Looks up SRV records, and the addresses of their hosts.

use std::net::{IpAddr, SocketAddr};

use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::rr::{Name, RData};
use quorate_log::bootstrap::srv::Peer;

use super::LookupError;

/// A DNS resolver for finding members.
pub struct Dns(TokioResolver);

impl Dns {
    /// Creates a resolver that queries `servers`, or the system's DNS servers if there are none.
    pub fn new(servers: &[SocketAddr]) -> Result<Self, String> {
        let name_server = |address: &SocketAddr| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            server
        };
        let config = ResolverConfig::from_name_servers(servers.iter().map(name_server).collect());
        let unusable = |error: NetError| format!("cannot set up DNS: {error}; give --discovery-dns-server");
        let mut builder = match servers {
            [] => TokioResolver::builder_tokio().map_err(unusable)?,
            _ => TokioResolver::builder_with_config(config, TokioRuntimeProvider::default()),
        };
        builder.options_mut().ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
        builder.build().map(Self).map_err(unusable)
    }

    /// Looks up the peers in an SRV record set. Only a definite "no records" gives an empty list, and other failures
    /// are errors, since a founder with half of the list would bootstrap a different cluster.
    pub async fn peers(&self, record_name: &str, tls: bool) -> Result<Vec<Peer>, LookupError> {
        let name = Name::from_ascii(record_name);
        let name = name.map_err(|error| LookupError::Permanent(format!("{record_name:?} is no DNS name: {error}")))?;
        let lookup = match self.0.srv_lookup(name).await {
            Err(error) if error.is_no_records_found() => return Ok(Vec::new()),
            lookup => lookup.map_err(|error| LookupError::Temporary(format!("looking up {record_name}: {error}")))?,
        };
        let mut peers = Vec::new();
        for record in lookup.answers() {
            // A target of "." says that the service is not offered.
            if let RData::SRV(srv) = &record.data
                && !srv.target.is_root()
            {
                let peer = self.peer(&srv.target.to_ascii(), srv.port, tls).await;
                peers.push(Peer { priority: srv.priority, weight: srv.weight, ..peer });
            }
        }
        Ok(peers)
    }

    /// Resolves a host's addresses. A host that has no address yet is still returned, since it is still a member.
    pub async fn peer(&self, host: &str, port: u16, tls: bool) -> Peer {
        let short = host.trim_end_matches('.');
        let addresses = match short.parse::<IpAddr>() {
            Ok(address) => vec![address],
            Err(_) => self.0.lookup_ip(host).await.map(|found| found.iter().collect()).unwrap_or_default(),
        };
        Peer {
            tls,
            host: short.to_owned(),
            port,
            addresses: addresses.iter().map(IpAddr::to_string).collect(),
            ..Peer::default()
        }
    }
}
