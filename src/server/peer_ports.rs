//! The ports on which a server listens for other members, and how it connects to them.

use std::sync::Arc;
use std::time::Duration;

use quorate_host::listener::{Budget, ListenerSettings, Listeners, Port};
use quorate_host::peers::{self, PeerDialer};
use quorate_host::tls::{Acceptor, ClientTlsSettings, Connector, ServerTlsSettings};
use quorate_host::workers::Spawner;
use quorate_log::url::Url;

use super::ServerError;

#[derive(Clone, Debug)]
pub struct PeerConfig {
    pub urls: Vec<Url>,
    pub incoming_tls: Option<ServerTlsSettings>,
    pub outgoing_tls: ClientTlsSettings,
    /// How long a peer that connects to this member may stay silent when it should speak.
    pub read_timeout: Duration,
    /// How long a peer that this member connects to may stay silent when it should speak.
    pub write_timeout: Duration,
    pub reuse_port: bool,
}

impl PeerConfig {
    /// Returns settings without TLS, and with the default timeouts.
    pub fn plain(urls: Vec<Url>) -> Self {
        let (read_timeout, write_timeout) = (peers::SILENCE_MAX, peers::SILENCE_MAX);
        Self {
            urls,
            incoming_tls: None,
            outgoing_tls: ClientTlsSettings::default(),
            read_timeout,
            write_timeout,
            reuse_port: false,
        }
    }
}

pub(super) struct PeerPorts {
    pub ports: Vec<Port>,
    pub dialing: PeerDialer,
    tls: Option<Arc<Acceptor>>,
    tuning: ListenerSettings,
    connections_max: usize,
}

impl PeerPorts {
    pub fn take(config: &PeerConfig, budget: Budget) -> Result<Self, ServerError> {
        Ok(Self {
            tls: config.incoming_tls.clone().map(Acceptor::new).transpose()?,
            dialing: PeerDialer {
                tls: Connector::new(config.outgoing_tls.clone())?,
                silence_max: config.write_timeout,
            },
            ports: Port::bind_all(&config.urls, config.reuse_port)?,
            tuning: ListenerSettings {
                opening_timeout: config.read_timeout,
                streams_max: peers::STREAMS_PER_CONNECTION_MAX,
                ping_interval: Some(peers::PING_INTERVAL),
                ping_timeout: config.read_timeout,
                ..ListenerSettings::default()
            },
            connections_max: budget.peers,
        })
    }

    pub fn make_certificates(&self) -> Result<(), ServerError> {
        Ok(self.tls.iter().try_for_each(|acceptor| acceptor.load().map(drop))?)
    }

    /// Creates the listeners for the peer ports, which run on the engine's thread.
    pub fn listeners(&self) -> Listeners {
        Listeners::new(self.tuning, self.tls.clone(), self.connections_max, Spawner::here())
    }
}
