//! A whole member: a server that runs a [`Node`], with the ports on which it serves clients.

mod certificates;
mod network;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{ready, select};
use quorate_engine::Engine;
use quorate_engine::fault::Fault;
use quorate_host::grpc::{is_grpc, not_found};
use quorate_host::listener::{Budget, ConnectionInfo, ListenError};
use quorate_host::memory;
use quorate_host::runtime::Tokio;
use quorate_host::workers::Spawner;
use quorate_node::{MemberState, Node};
use quorate_rt::{Disk, Transport};

pub use self::network::NetworkConfig;
use self::network::{ClientPorts, Connections};
use crate::datacenters::GrpcLinkTransport;
use crate::http::{self, ListenerKind};
pub use crate::server::Server;
use crate::server::{Application, ServerConfig, ServerError};

#[derive(Clone, Debug)]
pub struct MemberConfig {
    pub data_dir: PathBuf,
    pub wal_dir: Option<PathBuf>,
    pub network: NetworkConfig,
    pub engine: quorate_engine::config::Config,
    pub node: quorate_node::Config,
}

/// Starts a member on its own threads, and returns at once.
pub fn start(MemberConfig { data_dir, wal_dir, network, engine, mut node }: MemberConfig) -> io::Result<Server> {
    node.fit(memory::budgets());
    let server = ServerConfig { data_dir, wal_dir, peers: network.peers.clone(), engine };
    Server::start(server, NodeApplication { network, node })
}

struct NodeApplication {
    network: NetworkConfig,
    node: quorate_node::Config,
}

/// What a port serves.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PortUse {
    All,
    Grpc,
    Http,
    Metrics,
}

impl Application for NodeApplication {
    type Machine = MemberState;
    type Ports = ClientPorts;
    type Running = Node<Tokio>;
    type Connections = Connections;

    fn take_ports(&self, budget: Budget) -> Result<ClientPorts, ServerError> {
        ClientPorts::take(&self.network, budget)
    }

    fn make_certificates(ports: &ClientPorts) -> Result<(), ServerError> {
        Ok(ports.tls.iter().try_for_each(|acceptor| acceptor.load().map(drop))?)
    }

    async fn start(
        &self,
        engine: quorate_engine::config::Config,
        disk: Arc<dyn Disk>,
        transport: Arc<dyn Transport>,
    ) -> Result<Node<Tokio>, Fault> {
        let node = quorate_node::Config {
            certificates: Some(Arc::new(self.network.certificates())),
            exposure: self.network.exposure(),
            dns: self.network.dns.clone(),
            serves_consul: !self.network.consul_urls.is_empty(),
            link_transport: Some(Arc::new(GrpcLinkTransport)),
            ..self.node.clone()
        };
        Node::start(node, engine, disk, transport).await
    }

    fn engine(node: &Node<Tokio>) -> &Engine<Tokio, MemberState> {
        node.engine()
    }

    fn open(&self, node: &Node<Tokio>, ports: &ClientPorts, workers: &Spawner) -> io::Result<Connections> {
        let connections = ports.connections(workers);
        let settings = Arc::new(self.network.http.clone());
        let port_use = if ports.client_http.is_empty() { PortUse::All } else { PortUse::Grpc };
        for (ports, listeners, port_use) in [
            (&ports.client, &connections.clients, port_use),
            (&ports.client_http, &connections.clients, PortUse::Http),
            (&ports.metrics, &connections.monitors, PortUse::Metrics),
        ] {
            for port in ports {
                let (node, settings) = (node.clone(), settings.clone());
                listeners.serve(port, move |ConnectionInfo { tls, loopback, connection }, request| {
                    if matches!((port_use, is_grpc(&request)), (PortUse::Grpc, false) | (PortUse::Http, true)) {
                        return ready(not_found(&request)).boxed();
                    }
                    let listener_kind = ListenerKind { tls, loopback, metrics_only: port_use == PortUse::Metrics };
                    http::handle(node.for_connection(connection), settings.clone(), listener_kind, request)
                })?;
            }
        }
        ports
            .zookeeper
            .iter()
            .try_for_each(|port| crate::zookeeper::serve(&connections.clients, port, node.clone()))?;
        crate::consul::member::serve(&connections.clients, &ports.consul, &settings, node, workers)?;
        ports.dns.iter().zip(node.dns.clone()).try_for_each(|(port, dns)| port.serve(dns, workers))?;
        Ok(connections)
    }

    async fn failed(connections: &Connections) -> ListenError {
        select(Box::pin(connections.clients.failed()), Box::pin(connections.monitors.failed())).await.factor_first().0
    }

    async fn drain(node: &Node<Tokio>, connections: &Connections) {
        node.drain(connections.clients.drain()).await;
    }
}
