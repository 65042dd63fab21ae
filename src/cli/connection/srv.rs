//! The flags that find a cluster's client URLs in DNS.

use clap::Args;
use quorate::bootstrap::founders;
use quorate::flags::{DnsServer, List};
use quorate_log::bootstrap::srv::{Peer, Service};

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
    /// Returns the endpoints from SRV records if `--discovery-srv` names a domain, and otherwise those `given`.
    pub async fn endpoints(
        &self,
        given: &[List<String>],
        has_ca: bool,
        allows_plain: bool,
    ) -> Result<Vec<String>, String> {
        Ok(match self.records(!has_ca, allows_plain).await? {
            Some(records) => records.iter().map(Peer::url).collect(),
            None => given.iter().flat_map(|list| list.iter().cloned()).collect(),
        })
    }

    /// Looks up the SRV records. Returns `None` unless `--discovery-srv` names a domain.
    pub async fn records(&self, trusts_public_cas: bool, allows_plain: bool) -> Result<Option<Vec<Peer>>, String> {
        let Some(domain) = self.discovery_srv.clone().filter(|domain| !domain.is_empty()) else { return Ok(None) };
        let suffix = self.discovery_srv_name.clone().filter(|suffix| !suffix.is_empty());
        let servers: Vec<_> =
            self.discovery_dns_server.iter().flat_map(|list| list.iter()).map(|server| server.0).collect();
        let records = founders::endpoints(&Service { domain, suffix, trusts_public_cas }, &servers, allows_plain).await;
        records.map(Some).map_err(|problem| format!("--discovery-srv: {problem}"))
    }
}
