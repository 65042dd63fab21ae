//! What a server runs on its engine: Quorate's own services, or an embedder's state machine.

use std::io;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::ready;

use super::ServerConfig;
use super::network::{Connections, Network};
use crate::adapters::grpc;
use crate::adapters::http::{self, Surface};
use crate::adapters::listener::Arrival;
use crate::adapters::runtime::Tokio;
use crate::adapters::workers::Spawner;
use crate::engine::Engine;
use crate::engine::env::{Disk, Transport};
use crate::engine::fault::Fault;
use crate::engine::machine::StateMachine;
use crate::node::dns::Dns;
use crate::node::{self, Node};

/// The ports of one run, and the threads that serve them.
pub(super) struct ServerContext<'a> {
    pub config: &'a ServerConfig,
    pub network: &'a Network,
    pub connections: &'a Connections,
    pub workers: &'a Spawner,
}

/// A server starts its application again after each repair.
pub(super) trait Application: Send + 'static {
    type Machine: StateMachine;
    type Running;

    async fn start(
        config: &ServerConfig,
        disk: Arc<dyn Disk>,
        transport: Arc<dyn Transport>,
    ) -> Result<Self::Running, Fault>;

    fn engine(running: &Self::Running) -> &Engine<Tokio, Self::Machine>;

    /// Lets clients in.
    fn open(&self, running: &Self::Running, context: ServerContext) -> io::Result<()>;

    /// Gives the requests under way their time.
    async fn drain(_running: &Self::Running, _connections: &Connections) {}
}

pub(super) struct Services;

/// What a port serves.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Offer {
    All,
    Grpc,
    Http,
    Metrics,
}

impl Application for Services {
    type Machine = node::Keyspace;
    type Running = Node<Tokio>;

    async fn start(
        config: &ServerConfig,
        disk: Arc<dyn Disk>,
        transport: Arc<dyn Transport>,
    ) -> Result<Node<Tokio>, Fault> {
        let network = &config.network;
        let (exposure, dns) = (network.exposure(), network.dns.clone());
        let node =
            node::Config { certificates: Some(Arc::new(network.certificates())), exposure, dns, ..config.node.clone() };
        Node::start(node, config.engine.clone(), disk, transport).await
    }

    fn engine(node: &Node<Tokio>) -> &Engine<Tokio, node::Keyspace> {
        node.engine()
    }

    fn open(
        &self,
        node: &Node<Tokio>,
        ServerContext { config, network, connections, workers }: ServerContext,
    ) -> io::Result<()> {
        let settings = Arc::new(config.network.http.clone());
        let offer = if network.client_http_ports.is_empty() { Offer::All } else { Offer::Grpc };
        for (ports, listeners, offer) in [
            (&network.client_ports, &connections.clients, offer),
            (&network.client_http_ports, &connections.clients, Offer::Http),
            (&network.metrics_ports, &connections.monitors, Offer::Metrics),
        ] {
            for port in ports {
                let (node, settings) = (node.clone(), settings.clone());
                listeners.serve(port, move |Arrival { tls, loopback, connection }, request| {
                    if matches!((offer, grpc::is_grpc(&request)), (Offer::Grpc, false) | (Offer::Http, true)) {
                        return ready(grpc::not_found(&request)).boxed();
                    }
                    let surface = Surface { tls, loopback, metrics_only: offer == Offer::Metrics };
                    http::handle(node.for_connection(connection), settings.clone(), surface, request)
                })?;
            }
        }
        network.zookeeper_ports.iter().try_for_each(|port| connections.clients.serve_zookeeper(port, node.clone()))?;
        network.dns.iter().zip(Dns::start(node.clone())).try_for_each(|(port, dns)| port.serve(dns, workers))
    }

    async fn drain(node: &Node<Tokio>, connections: &Connections) {
        node.drain(connections.clients.drain()).await;
    }
}
