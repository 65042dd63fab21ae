//! A member's ports, with their TLS and their share of the connections.

use std::collections::BTreeSet;
use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;

use super::ServerError;
use crate::adapters::dns::DnsPort;
use crate::adapters::http;
use crate::adapters::listener::{Budget, ListenError, Listeners, Port, Tuning};
use crate::adapters::peers::{self, Dialing};
use crate::adapters::tls::{Accepting, Acceptor, CertificateFiles, Connecting, Connector, Identity};
use crate::adapters::url::{Place, Url};
use crate::adapters::workers::Spawner;
use crate::node::{Exposure, dns};

#[derive(Clone, Debug)]
pub struct NetworkConfig {
    pub client_urls: Vec<Url>,
    /// If there are any, these serve clients all but gRPC, and `client_urls` serve only gRPC.
    pub client_http_urls: Vec<Url>,
    pub metrics_urls: Vec<Url>,
    pub zookeeper_urls: Vec<Url>,
    pub peer_urls: Vec<Url>,
    pub dns: Option<dns::Config>,
    /// It covers the ports for metrics and for ZooKeeper too.
    pub client_tls: Option<Accepting>,
    pub peer_tls: Option<Accepting>,
    pub tls_to_peers: Connecting,
    pub client_tuning: Tuning,
    /// How long a peer that connects to this member may stay silent when it should speak.
    pub peer_read_timeout: Duration,
    /// The same for a peer that this member connects to.
    pub peer_write_timeout: Duration,
    pub reuse_port: bool,
    pub http: http::Settings,
}

impl NetworkConfig {
    /// Without TLS, and with the default timeouts.
    pub fn plain(client_urls: Vec<Url>, peer_urls: Vec<Url>) -> Self {
        Self {
            client_urls,
            client_http_urls: Vec::new(),
            metrics_urls: Vec::new(),
            zookeeper_urls: Vec::new(),
            peer_urls,
            dns: None,
            client_tls: None,
            peer_tls: None,
            tls_to_peers: Connecting::default(),
            client_tuning: Tuning::default(),
            peer_read_timeout: peers::SILENCE_MAX,
            peer_write_timeout: peers::SILENCE_MAX,
            reuse_port: false,
            http: http::Settings::default(),
        }
    }

    pub(super) fn exposure(&self) -> Exposure {
        let is_loopback =
            |place: String| place.to_socket_addrs().is_ok_and(|mut all| all.all(|each| each.ip().is_loopback()));
        let exposure = |url: &Url| match url.place {
            Place::Unix(_) => Exposure::Loopback,
            Place::Tcp { .. } if is_loopback(url.place.to_string()) => Exposure::Loopback,
            _ if url.tls && self.client_tls.as_ref().is_some_and(|tls| tls.clients.is_some()) => {
                Exposure::WithCertificate
            }
            _ => Exposure::Open,
        };
        self.client_urls.iter().chain(&self.client_http_urls).map(exposure).max().unwrap_or_default()
    }

    /// Self-signed ones are left out, since they are renewed unasked.
    pub(super) fn certificates(&self) -> CertificateFiles {
        let shown = self.client_tls.iter().chain(&self.peer_tls).filter_map(|tls| match &tls.identity {
            Identity::Given(pair) => Some(pair),
            Identity::SelfSigned(_) => None,
        });
        let files: BTreeSet<_> = shown.chain(&self.tls_to_peers.identity).map(|pair| pair.cert_file.clone()).collect();
        CertificateFiles(files.into_iter().collect())
    }
}

pub(super) struct Network {
    pub client_ports: Vec<Port>,
    pub client_http_ports: Vec<Port>,
    pub metrics_ports: Vec<Port>,
    pub zookeeper_ports: Vec<Port>,
    pub peer_ports: Vec<Port>,
    pub dns: Option<DnsPort>,
    pub dialing: Dialing,
    client_tls: Option<Arc<Acceptor>>,
    peer_tls: Option<Arc<Acceptor>>,
    client_tuning: Tuning,
    peer_tuning: Tuning,
    budget: Budget,
}

/// The connections of one run of a member.
pub(super) struct Connections {
    pub clients: Listeners,
    pub members: Listeners,
    pub monitors: Listeners,
}

impl Network {
    /// Takes every port or none.
    pub fn take(config: &NetworkConfig) -> Result<Self, ServerError> {
        let bind = |urls| Port::bind_all(urls, config.reuse_port);
        Ok(Self {
            budget: Budget::of_this_process()?,
            client_tls: config.client_tls.clone().map(Acceptor::new).transpose()?,
            peer_tls: config.peer_tls.clone().map(Acceptor::new).transpose()?,
            dialing: Dialing {
                tls: Connector::new(config.tls_to_peers.clone())?,
                silence_max: config.peer_write_timeout,
            },
            peer_ports: bind(&config.peer_urls)?,
            client_ports: bind(&config.client_urls)?,
            client_http_ports: bind(&config.client_http_urls)?,
            metrics_ports: bind(&config.metrics_urls)?,
            zookeeper_ports: bind(&config.zookeeper_urls)?,
            dns: config.dns.as_ref().map(|dns| DnsPort::bind(dns.address)).transpose()?,
            client_tuning: config.client_tuning,
            peer_tuning: Tuning {
                opening_timeout: config.peer_read_timeout,
                streams_max: peers::STREAMS_PER_CONNECTION_MAX,
                ping_interval: Some(peers::PING_INTERVAL),
                ping_timeout: config.peer_read_timeout,
                ..Tuning::default()
            },
        })
    }

    /// Call it once the data folder is known to be this member's, since self-signed certificates go there.
    pub fn make_certificates(&self) -> Result<(), ServerError> {
        Ok(self.client_tls.iter().chain(&self.peer_tls).try_for_each(|acceptor| acceptor.load().map(drop))?)
    }

    pub fn connections(&self, workers: Spawner) -> Connections {
        Connections {
            clients: Listeners::new(self.client_tuning, self.client_tls.clone(), self.budget.clients, workers.clone()),
            members: Listeners::new(self.peer_tuning, self.peer_tls.clone(), self.budget.peers, Spawner::here()),
            monitors: Listeners::new(self.client_tuning, self.client_tls.clone(), self.budget.metrics, workers),
        }
    }
}

impl Connections {
    pub async fn failed(&self) -> ListenError {
        select_all([&self.clients, &self.members, &self.monitors].map(|each| Box::pin(each.failed()))).await.0
    }
}
