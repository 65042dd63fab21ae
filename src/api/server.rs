//! A whole member on threads of its own, with its ports and its data folder.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{join_all, ready};
use tracing::info;

use super::network::{Connections, Network, NetworkConfig};
use crate::adapters::disk::{DataFolder, OpenError};
use crate::adapters::grpc;
use crate::adapters::http::{self, Surface};
use crate::adapters::listener::{Arrival, BudgetError, ListenError};
use crate::adapters::peers::{self, PeerStreams};
use crate::adapters::runtime::Tokio;
use crate::adapters::tls::TlsError;
use crate::engine::fault::Fault;
use crate::engine::signal::Signal;
use crate::engine::task::unless;
use crate::node::Node;
use crate::{engine, node};

#[derive(Clone, Debug)]
pub struct ServerConfig {
    pub data_dir: PathBuf,
    pub network: NetworkConfig,
    pub engine: engine::config::Config,
    pub node: node::Config,
}

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(transparent)]
    Descriptors(#[from] BudgetError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("data folder {folder:?}: {error}")]
    Folder { folder: PathBuf, error: OpenError },
    #[error("data folder {folder:?}: {fault}")]
    Fault { folder: PathBuf, fault: Fault },
    #[error("cannot start the server's threads or sockets: {0}")]
    System(#[from] io::Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stop {
    /// The cluster goes on without this member.
    Alone,
    /// Nobody is left to hand over to, and the others need this member's vote until they have drained too.
    WithCluster,
}

#[derive(Default)]
struct Control {
    stop_requested: Signal<Option<Stop>>,
    drained: Signal<bool>,
    cluster_drained: Signal<bool>,
    ready: Signal<bool>,
    outcome: Signal<Option<Result<(), Arc<ServerError>>>>,
}

/// A handle to a running member. Its futures work on any runtime.
pub struct Server(Arc<Control>);

struct Resources {
    config: ServerConfig,
    network: Network,
    folder: Arc<DataFolder>,
}

impl Server {
    pub fn start(config: ServerConfig) -> io::Result<Self> {
        let control = Arc::<Control>::default();
        let server = Self(control.clone());
        std::thread::Builder::new().name("quorate".to_owned()).spawn(move || {
            let outcome = run(config, &control).map_err(Arc::new);
            control.outcome.modify(|slot| slot.replace(outcome).is_none());
        })?;
        Ok(server)
    }

    /// Resolves once the member has caught up with a leader, or with the error that ended it first.
    pub async fn ready(&self) -> Result<(), Arc<ServerError>> {
        unless(self.0.ready.wait_until(|&ready| ready), self.stopped()).await.unwrap_or(Ok(()))
    }

    /// Has the member hand over leadership, finish the requests under way, and stop.
    pub fn stop(&self) {
        self.request(Stop::Alone);
    }

    /// Stops all the members of a cluster, and returns the first error that any of them met.
    pub async fn stop_cluster(members: &[Self]) -> Result<(), Arc<ServerError>> {
        members.iter().for_each(|member| member.request(Stop::WithCluster));
        for member in members {
            unless(member.stopped(), member.0.drained.wait_until(|&drained| drained)).await;
        }
        members.iter().for_each(|member| _ = member.0.cluster_drained.update(|drained| *drained = true));
        join_all(members.iter().map(Self::stopped)).await.into_iter().collect()
    }

    fn request(&self, stop: Stop) {
        self.0.stop_requested.update(|requested| _ = requested.get_or_insert(stop));
    }

    /// By the time it resolves, the ports and the data folder are free.
    pub async fn stopped(&self) -> Result<(), Arc<ServerError>> {
        self.0.outcome.wait_for(Option::clone).await
    }
}

fn new_runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread().thread_name("quorate").enable_all().build()
}

fn run(config: ServerConfig, control: &Control) -> Result<(), ServerError> {
    let mut runtime = new_runtime()?;
    let resources = runtime.block_on(async { Resources::take(config) })?;
    loop {
        let outcome = runtime.block_on(resources.serve(control));
        // This waits for disk operations under way, so none of them can overlap a restart.
        drop(runtime);
        match outcome {
            Err(ServerError::Fault { fault: Fault::Damaged(_), .. }) => runtime = new_runtime()?,
            outcome => return outcome,
        }
    }
}

impl Resources {
    /// Ports come first, so that a member that cannot have them leaves no folder behind.
    fn take(config: ServerConfig) -> Result<Self, ServerError> {
        let network = Network::take(&config.network)?;
        let folder = DataFolder::open(&config.data_dir);
        let folder = folder.map_err(|error| ServerError::Folder { folder: config.data_dir.clone(), error })?;
        Ok(Self { config, network, folder: Arc::new(folder) })
    }

    async fn serve(&self, control: &Control) -> Result<(), ServerError> {
        let (config, network) = (&self.config, &self.network);
        let failed = |fault| ServerError::Fault { folder: config.data_dir.clone(), fault };
        let (transport, lost_links) = PeerStreams::new(network.dialing.clone());
        let started = Node::<Tokio>::start(config.node, config.engine.clone(), self.folder.clone(), transport);
        let node = started.await.map_err(failed)?;
        let engine = node.engine();
        tokio::spawn(lost_links.report_to(engine.clone()));

        network.make_certificates()?;
        let connections = network.connections();
        let clients = &connections.clients;
        for port in &network.peer_ports {
            let engine = engine.clone();
            connections.members.serve(port, move |_, request| peers::handle(engine.clone(), request))?;
        }
        self.serve_clients(&connections, &node)?;
        info!("member {:x} of cluster {:x} has started", engine.id(), engine.cluster_id());

        let announce_ready = async {
            engine.status().wait_until(|status| status.ready).await;
            info!("ready to serve client requests at {}", config.engine.client_urls.join(", "));
            control.ready.update(|ready| *ready = true);
            std::future::pending::<()>().await;
        };
        let stop_on_request = async {
            if unless(announce_ready, control.stop_requested.wait_for(|&stop| stop)).await == Some(Stop::Alone) {
                return node.stop(clients.drain()).await;
            }
            node.drain(clients.drain()).await;
            control.drained.update(|drained| *drained = true);
            control.cluster_drained.wait_until(|&drained| drained).await;
            engine.stop().await;
        };
        let running = unless(engine.halt().requested(), stop_on_request);
        if let Some(broken) = unless(running, connections.failed()).await {
            engine.stop().await;
            return Err(broken.into());
        }
        engine.stopped().await.map_err(failed)
    }

    fn serve_clients(&self, connections: &Connections, node: &Node<Tokio>) -> io::Result<()> {
        let (network, settings) = (&self.network, Arc::new(self.config.network.http.clone()));
        let offer = if network.client_http_ports.is_empty() { Offer::All } else { Offer::Grpc };
        for (ports, listeners, offer) in [
            (&network.client_ports, &connections.clients, offer),
            (&network.client_http_ports, &connections.clients, Offer::Http),
            (&network.metrics_ports, &connections.monitors, Offer::Metrics),
        ] {
            for port in ports {
                let (node, settings) = (node.clone(), settings.clone());
                listeners.serve(port, move |Arrival { tls, loopback }, request| {
                    if matches!((offer, grpc::is_grpc(&request)), (Offer::Grpc, false) | (Offer::Http, true)) {
                        return ready(grpc::not_found(&request)).boxed();
                    }
                    let surface = Surface { tls, loopback, metrics_only: offer == Offer::Metrics };
                    http::handle(node.clone(), settings.clone(), surface, request)
                })?;
            }
        }
        Ok(())
    }
}

/// What a port serves.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Offer {
    All,
    Grpc,
    Http,
    Metrics,
}
