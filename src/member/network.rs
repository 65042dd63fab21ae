//! A member's ports for clients, with their TLS and their share of the connections.

use std::collections::BTreeSet;
use std::net::ToSocketAddrs;
use std::sync::Arc;

use quorate_host::listener::{Budget, ListenerSettings, Listeners, Port};
use quorate_host::tls::{Acceptor, Identity, ServerTlsSettings};
use quorate_host::workers::Spawner;
use quorate_log::url::{Location, Url};
use quorate_node::Exposure;
use quorate_node::discovery::DnsConfig;
use quorate_remote::consul::PROBES_MAX;

use super::certificates::CertificateFiles;
use crate::discovery::dns::DnsPort;
use crate::http;
use crate::server::{PeerConfig, ServerError};

#[derive(Clone, Debug)]
pub struct NetworkConfig {
    pub client_urls: Vec<Url>,
    /// If not empty, these URLs serve clients everything but gRPC, and `client_urls` serve only gRPC.
    pub client_http_urls: Vec<Url>,
    pub metrics_urls: Vec<Url>,
    pub zookeeper_urls: Vec<Url>,
    pub consul_urls: Vec<Url>,
    pub peers: PeerConfig,
    pub dns: Option<DnsConfig>,
    /// The TLS settings of the client ports, which also cover the ports for metrics, ZooKeeper and Consul.
    pub client_tls: Option<ServerTlsSettings>,
    pub client_tuning: ListenerSettings,
    pub http: http::Settings,
}

impl NetworkConfig {
    /// Returns settings without TLS, and with the default timeouts.
    pub fn plain(client_urls: Vec<Url>, peer_urls: Vec<Url>) -> Self {
        Self {
            client_urls,
            client_http_urls: Vec::new(),
            metrics_urls: Vec::new(),
            zookeeper_urls: Vec::new(),
            consul_urls: Vec::new(),
            peers: PeerConfig::plain(peer_urls),
            dns: None,
            client_tls: None,
            client_tuning: ListenerSettings::default(),
            http: http::Settings::default(),
        }
    }

    /// Who can reach the ports on which a service spec can be written. Those of ZooKeeper and Consul are not among them.
    pub(crate) fn exposure(&self) -> Exposure {
        let is_loopback =
            |location: String| location.to_socket_addrs().is_ok_and(|mut all| all.all(|each| each.ip().is_loopback()));
        let exposure = |url: &Url| match url.location {
            Location::Unix(_) => Exposure::Loopback,
            Location::Tcp { .. } if is_loopback(url.location.to_string()) => Exposure::Loopback,
            _ if url.tls && self.client_tls.as_ref().is_some_and(|tls| tls.clients.is_some()) => {
                Exposure::WithCertificate
            }
            _ => Exposure::Open,
        };
        self.client_urls.iter().chain(&self.client_http_urls).map(exposure).max().unwrap_or_default()
    }

    /// Returns the certificates whose expiry is reported. Self-signed ones are left out, since they renew
    /// automatically.
    pub(crate) fn certificates(&self) -> CertificateFiles {
        let shown = self.client_tls.iter().chain(&self.peers.incoming_tls).filter_map(|tls| match &tls.identity {
            Identity::Given(pair) => Some(pair),
            Identity::SelfSigned(_) => None,
        });
        let files: BTreeSet<_> =
            shown.chain(&self.peers.outgoing_tls.identity).map(|pair| pair.cert_file.clone()).collect();
        CertificateFiles(files.into_iter().collect())
    }
}

/// All the bound ports of a member except those for peers.
pub struct ClientPorts {
    pub client: Vec<Port>,
    pub client_http: Vec<Port>,
    pub metrics: Vec<Port>,
    pub zookeeper: Vec<Port>,
    pub consul: Vec<Port>,
    pub dns: Option<DnsPort>,
    pub tls: Option<Arc<Acceptor>>,
    tuning: ListenerSettings,
    budget: Budget,
}

/// A member's client and metrics connections, from one start of its engine to the next.
pub struct Connections {
    pub clients: Listeners,
    /// The connections to metrics ports. They have their own cap, so that probes get through when clients fill theirs.
    pub monitors: Listeners,
}

impl ClientPorts {
    /// Binds all the client ports, or none if any fails.
    pub fn take(config: &NetworkConfig, budget: Budget) -> Result<Self, ServerError> {
        let bind = |urls| Port::bind_all(urls, config.peers.reuse_port);
        let bind_dns =
            |dns: &DnsConfig| DnsPort::bind(dns.address).map_err(|error| ServerError::Dns(error.to_string()));
        Ok(Self {
            tls: config.client_tls.clone().map(Acceptor::new).transpose()?,
            client: bind(&config.client_urls)?,
            client_http: bind(&config.client_http_urls)?,
            metrics: bind(&config.metrics_urls)?,
            zookeeper: bind(&config.zookeeper_urls)?,
            consul: bind(&config.consul_urls)?,
            dns: config.dns.as_ref().map(bind_dns).transpose()?,
            tuning: config.client_tuning,
            budget: if config.consul_urls.is_empty() { budget } else { budget.keeping(PROBES_MAX) },
        })
    }

    pub fn connections(&self, workers: &Spawner) -> Connections {
        let listeners =
            |connections_max| Listeners::new(self.tuning, self.tls.clone(), connections_max, workers.clone());
        Connections { clients: listeners(self.budget.clients), monitors: listeners(self.budget.metrics) }
    }
}
