//! The flags that find a cluster's client URLs in DNS.

use clap::Args;

use super::flags::{DnsServer, List};
use crate::api::discovery;
use crate::core::discovery::srv::Service;

#[derive(Args)]
pub struct SrvFlags {
    /// Take the endpoints from this domain's SRV records
    #[arg(long, value_name = "DOMAIN", global = true)]
    discovery_srv: Option<String>,
    /// The suffix that tells this cluster's records from others in the domain
    #[arg(long, value_name = "NAME", global = true, requires = "discovery_srv")]
    discovery_srv_name: Option<String>,
    /// The DNS servers to ask [default: the system's]
    #[arg(long, value_name = "ADDRESSES", global = true, requires = "discovery_srv")]
    discovery_dns_server: Option<List<DnsServer>>,
}

impl SrvFlags {
    /// Gives `given` unless a domain is named.
    pub async fn endpoints(
        &self,
        given: &[List<String>],
        has_ca: bool,
        allows_plain: bool,
    ) -> Result<Vec<String>, String> {
        let Some(domain) = self.discovery_srv.clone().filter(|domain| !domain.is_empty()) else {
            return Ok(given.iter().flat_map(|list| list.iter().cloned()).collect());
        };
        let service = Service { domain, suffix: self.discovery_srv_name.clone(), trusts_public_cas: !has_ca };
        let servers: Vec<_> =
            self.discovery_dns_server.iter().flat_map(|list| list.iter()).map(|server| server.0).collect();
        discovery::endpoints(&service, &servers, allows_plain)
            .await
            .map_err(|problem| format!("--discovery-srv: {problem}"))
    }
}
