//! Finds the founding members of a cluster, and retries after temporary failures.

use std::net::SocketAddr;
use std::path::Path;

use quorate_host::runtime::Tokio;
use quorate_log::bootstrap::Members;
use quorate_log::bootstrap::founder_list::Founder;
use quorate_log::bootstrap::srv::{Peer, Service};
use quorate_log::membership::InitialCluster;
use quorate_log::storage::{member_record, snapshot, wal};
use quorate_log::url::{Location, Url};
use quorate_remote::bootstrap::{find_founders, retry};

use super::{Dns, LookupError, V2Service, V3Service};

/// Where the founders are looked up: in DNS, or in a bootstrap service with etcd's v2 or v3 API.
pub enum Source {
    Dns { service: Service, servers: Vec<SocketAddr> },
    V2(V2Service),
    V3(V3Service),
}

/// Looks up the founding members of a cluster.
pub struct Bootstrapper {
    pub source: Source,
    /// The cluster token, from which the cluster's and the members' ids are derived.
    pub token: String,
}

/// Whether the data folder is new, so that a member would found or join a cluster on it. A member that will refuse its
/// folder must not register as a founder.
pub fn is_new(data_dir: &Path, wal_dir: Option<&Path>) -> bool {
    let has = |name: &str| data_dir.join(name).exists();
    let names = |folder: &Path| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    let fills = |name: &str| names(&data_dir.join(name)).next().is_some();
    // The WAL folder may hold unrelated files, so only the WAL's own count.
    let is_of_a_log = |name: &str| [".wal", wal::OWNER_SUFFIX].iter().any(|suffix| name.ends_with(suffix));
    let has_a_log = wal_dir.into_iter().flat_map(names).any(|name| is_of_a_log(&name.to_string_lossy()));
    let has_data = has_a_log || fills(wal::FOLDER) || fills(snapshot::FOLDER);
    !(has_data || member_record::COPIES.into_iter().any(has) || has("member/snap"))
}

impl Bootstrapper {
    pub async fn members(&mut self, name: &str, peer_urls: &[String]) -> Result<Members, String> {
        match &mut self.source {
            Source::Dns { service, servers } => {
                retry::<Tokio, _>(async || look_up(service, servers, name, peer_urls).await).await
            }
            Source::V2(service) => find_founders::<Tokio>(service, registration(&self.token, name, peer_urls)?).await,
            Source::V3(service) => find_founders::<Tokio>(service, registration(&self.token, name, peer_urls)?).await,
        }
    }
}

/// Builds this member's entry for a bootstrap service. It has the member's future id, which is the same at every try.
fn registration(token: &str, name: &str, peer_urls: &[String]) -> Result<Founder, String> {
    let alone = InitialCluster::new(token, peer_urls.iter().map(|url| (name.to_owned(), url.clone())));
    let member = alone.ok().and_then(|alone| alone.member(name)).ok_or("this member has no peer URL")?;
    Founder::new(member.id(), name, &member.peer_urls).map_err(|refusal| refusal.to_string())
}

/// Looks up the founders in DNS. Each try makes a new resolver, so that no failure is cached.
async fn look_up(
    service: &Service,
    servers: &[SocketAddr],
    name: &str,
    urls: &[String],
) -> Result<Members, LookupError> {
    let (dns, mut listed, mut advertised) =
        (Dns::new(servers).map_err(LookupError::Permanent)?, Vec::new(), Vec::new());
    for tls in [true, false] {
        listed.extend(dns.peers(&service.record_name(tls), tls).await?);
    }
    for url in urls.iter().filter_map(|url| url.parse::<Url>().ok()) {
        if let Location::Tcp { port, .. } = url.location {
            advertised.push(dns.peer(url.host_name(), port, url.tls).await);
        }
    }
    service.members(listed, name, &advertised).map_err(|refusal| LookupError::Permanent(refusal.to_string()))
}

/// Looks up a cluster's client endpoints in a domain's SRV records.
pub async fn endpoints(service: &Service, servers: &[SocketAddr], allows_plain: bool) -> Result<Vec<Peer>, String> {
    let (dns, mut listed) = (Dns::new(servers)?, Vec::new());
    for tls in [true, false] {
        let peers = dns.peers(&service.client_record_name(tls), tls).await;
        listed.extend(peers.map_err(|(LookupError::Temporary(problem) | LookupError::Permanent(problem))| problem)?);
    }
    service.endpoints(listed, allows_plain).map_err(|refusal| refusal.to_string())
}
