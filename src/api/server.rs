//! A whole member on threads of its own, with its ports and its data folder.

use std::io;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use futures_util::future::join_all;
use tracing::{info, warn};

use super::application::{Application, ServerContext, Services};
use super::network::{Connections, Network, NetworkConfig};
use crate::adapters::disk::{DataFolder, OpenError};
use crate::adapters::dns::DnsPortError;
use crate::adapters::listener::{BudgetError, ListenError};
use crate::adapters::memory;
use crate::adapters::peers::{self, PeerServer, PeerStreams};
use crate::adapters::staging;
use crate::adapters::tls::TlsError;
use crate::adapters::workers::{Spawner, Workers, single_threaded};
use crate::engine::JoinListener;
use crate::engine::config::Bootstrap;
use crate::engine::fault::Fault;
use crate::engine::signal::Signal;
use crate::engine::task::unless;
use crate::{engine, node};

#[derive(Clone, Debug)]
pub struct ServerConfig {
    pub data_dir: PathBuf,
    pub wal_dir: Option<PathBuf>,
    pub network: NetworkConfig,
    pub engine: engine::config::Config,
    pub node: node::Config,
}

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(transparent)]
    Dns(#[from] DnsPortError),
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
        Self::start_for(config, Services)
    }

    pub(super) fn start_for(config: ServerConfig, application: impl Application) -> io::Result<Self> {
        let control = Arc::<Control>::default();
        let server = Self(control.clone());
        std::thread::Builder::new().name("quorate".to_owned()).spawn(move || {
            let folder = config.data_dir.clone();
            let outcome = Fault::catch(|| run(config, &application, &control));
            let outcome = outcome.map_err(|fault| ServerError::Fault { folder, fault }).flatten().map_err(Arc::new);
            control.outcome.modify(|slot| slot.replace(outcome).is_none());
        })?;
        Ok(server)
    }

    /// Resolves once the member has caught up with a leader, or with the error that ended it first.
    pub async fn ready(&self) -> Result<(), Arc<ServerError>> {
        unless(self.0.ready.wait_until(|&ready| ready), self.stopped()).await.unwrap_or(Ok(()))
    }

    /// The same, but a stop that comes first is an error too.
    pub(crate) async fn serving(&self) -> Result<(), String> {
        self.ready().await.map_err(|error| error.to_string())?;
        if self.0.ready.get() { Ok(()) } else { Err("it was stopped before it was ready".to_owned()) }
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

fn run(config: ServerConfig, application: &impl Application, control: &Control) -> Result<(), ServerError> {
    let mut runtime = single_threaded()?;
    let resources = runtime.block_on(async { Resources::take(config) })?;
    loop {
        let workers = Workers::start()?;
        let outcome = runtime.block_on(resources.serve(application, control, workers.spawner()));
        // This waits for disk operations under way, so none of them can overlap a restart.
        drop((workers, runtime));
        match outcome {
            Err(ServerError::Fault { fault, .. }) if fault.leads_to_repair() => runtime = single_threaded()?,
            outcome => return outcome,
        }
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        self.folder.unlock();
    }
}

impl Resources {
    /// Ports come first, so that a member that cannot have them leaves no folder behind.
    fn take(mut config: ServerConfig) -> Result<Self, ServerError> {
        let budgets = memory::budgets();
        config.node.fit(budgets);
        config.engine.limits.fit(budgets);
        let network = Network::take(&config.network)?;
        let failed = |folder: &PathBuf, error| ServerError::Folder { folder: folder.clone(), error };
        let mut folder = DataFolder::open(&config.data_dir).map_err(|error| failed(&config.data_dir, error))?;
        if let Some(left) = staging::unfinished_restore(&config.data_dir) {
            let fault = Fault::UnfinishedRestore(left.display().to_string());
            return Err(ServerError::Fault { folder: config.data_dir, fault });
        }
        if let Some(wal_dir) = &config.wal_dir {
            folder = folder.with_wal_in(wal_dir).map_err(|error| failed(wal_dir, error))?;
        }
        Ok(Self { config, network, folder: Arc::new(folder) })
    }

    async fn serve<T: Application>(
        &self,
        application: &T,
        control: &Control,
        workers: Spawner,
    ) -> Result<(), ServerError> {
        let (config, connections) = (&self.config, self.network.connections(workers.clone()));
        let Some(running) = self.start::<T>(&connections, control).await? else { return Ok(()) };
        let (engine, drain) = (T::engine(&running), || T::drain(&running, &connections));
        application.open(
            &running,
            ServerContext { config, network: &self.network, connections: &connections, workers: &workers },
        )?;
        info!("member {:x} of cluster {:x} has started", engine.id(), engine.cluster_id());
        info!("budgets are shares of {} MiB of memory", memory::budgets().memory_bytes >> 20);

        let announce_ready = async {
            engine.status().wait_until(|status| status.ready).await;
            info!("ready to serve client requests at {}", config.engine.client_urls.join(", "));
            control.ready.update(|ready| *ready = true);
            std::future::pending::<()>().await;
        };
        let stop_on_request = async {
            if unless(announce_ready, control.stop_requested.wait_for(|&stop| stop)).await == Some(Stop::Alone) {
                engine.hand_over().await;
                drain().await;
                return engine.stop().await;
            }
            drain().await;
            control.drained.update(|drained| *drained = true);
            control.cluster_drained.wait_until(|&drained| drained).await;
            engine.stop().await;
        };
        let serving = unless(engine.halt().requested(), stop_on_request);
        if let Some(broken) = unless(serving, connections.failed()).await {
            engine.stop().await;
            return Err(broken.into());
        }
        match engine.stopped().await {
            // It was asked for, so a service manager should not start the member again.
            Err(removed @ Fault::Removed) if engine.status().get().ready => {
                warn!("{removed}");
                drain().await;
                Ok(())
            }
            outcome => outcome.map_err(|fault| self.failed(fault)),
        }
    }

    /// Also opens the peer ports: at once for a member that waits to be invited, and otherwise after its recovery.
    /// Gives nothing if it is told to stop while it waits.
    async fn start<T: Application>(
        &self,
        connections: &Connections,
        control: &Control,
    ) -> Result<Option<T::Running>, ServerError> {
        let (config, network) = (&self.config, &self.network);
        let join_listener = if let Bootstrap::Join { join_listener, .. } = &config.engine.bootstrap {
            join_listener.clone()
        } else {
            JoinListener::default()
        };
        let peer_server = Arc::new(PeerServer { engine: OnceLock::new(), join_listener });
        let serve_peers = || {
            network.make_certificates()?;
            network.peer_ports.iter().try_for_each(|port| {
                let peer_server = peer_server.clone();
                Ok::<_, ServerError>(
                    connections.members.serve(port, move |_, request| peers::handle(peer_server.clone(), request))?,
                )
            })
        };
        let (transport, lost_links) = PeerStreams::new(network.dialing.clone());
        let mut starting = pin!(T::start(config, self.folder.clone(), transport));
        let recovered = unless(peer_server.join_listener.opened(), &mut starting).await;
        let joins = recovered.is_none();
        let started = if joins {
            serve_peers()?;
            unless(control.stop_requested.wait_for(|&stop| stop), starting).await
        } else {
            recovered
        };
        let Some(running) = started.transpose().map_err(|fault| self.failed(fault))? else { return Ok(None) };
        peer_server.engine.get_or_init(|| T::engine(&running).clone());
        tokio::spawn(lost_links.report_to(T::engine(&running).clone()));
        if !joins {
            serve_peers()?;
        }
        Ok(Some(running))
    }

    fn failed(&self, fault: Fault) -> ServerError {
        ServerError::Fault { folder: self.config.data_dir.clone(), fault }
    }
}
