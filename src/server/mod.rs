//! Runs an engine on its own threads, with its peer ports and data folder. It restarts by itself to repair damage.

pub mod application;
mod peer_ports;

use std::io;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use futures_util::future::{join_all, select};
use quorate_engine::config::Bootstrap;
use quorate_engine::fault::Fault;
use quorate_engine::{AfterStop, JoinListener};
use quorate_host::disk::{DataFolder, OpenError, staging};
use quorate_host::listener::{Budget, BudgetError, ListenError, Listeners};
use quorate_host::peers::{PeerServer, PeerStreams};
use quorate_host::tls::TlsError;
use quorate_host::workers::{Spawner, Workers, single_threaded};
use quorate_host::{memory, peers};
use quorate_rt::signal::Signal;
use quorate_rt::task::unless;
use tracing::info;

pub(crate) use self::application::Application;
pub use self::peer_ports::PeerConfig;
use self::peer_ports::PeerPorts;

#[derive(Clone, Debug)]
pub struct ServerConfig {
    pub data_dir: PathBuf,
    pub wal_dir: Option<PathBuf>,
    pub peers: PeerConfig,
    pub engine: quorate_engine::config::Config,
}

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error("{0}")]
    Dns(String),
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
    /// Only this member stops, and the cluster goes on without it.
    Alone,
    /// All members stop. None is left to take over leadership, and each keeps voting until the others have drained too.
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

/// What a server holds from its start to its end, through any repairs.
struct Resources<T: Application> {
    config: ServerConfig,
    peers: PeerPorts,
    ports: T::Ports,
    folder: Arc<DataFolder>,
}

impl Server {
    pub(crate) fn start(config: ServerConfig, application: impl Application) -> io::Result<Self> {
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

    /// Like [`ready`](Self::ready), but also fails if the member is stopped before it is ready.
    pub(crate) async fn serving(&self) -> Result<(), String> {
        self.ready().await.map_err(|error| error.to_string())?;
        if self.0.ready.get() { Ok(()) } else { Err("it was stopped before it was ready".to_owned()) }
    }

    /// Asks the member to transfer its leadership, finish the requests in flight, and stop.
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

    /// Resolves once the member has stopped, and its ports and data folder are free.
    pub async fn stopped(&self) -> Result<(), Arc<ServerError>> {
        self.0.outcome.wait_for(Option::clone).await
    }
}

fn run(config: ServerConfig, application: &impl Application, control: &Control) -> Result<(), ServerError> {
    let mut runtime = single_threaded()?;
    let resources = runtime.block_on(async { Resources::take(config, application) })?;
    loop {
        let workers = Workers::start()?;
        let outcome = runtime.block_on(resources.serve(application, control, workers.spawner()));
        // Dropping the runtime waits for disk operations in flight, so none of them can overlap a restart.
        drop((workers, runtime));
        match outcome? {
            AfterStop::Exit => return Ok(()),
            AfterStop::Restart(_) => runtime = single_threaded()?,
            AfterStop::Fail(fault) => {
                return Err(ServerError::Fault { folder: resources.config.data_dir.clone(), fault });
            }
        }
    }
}

impl<T: Application> Drop for Resources<T> {
    fn drop(&mut self) {
        self.folder.unlock();
    }
}

impl<T: Application> Resources<T> {
    /// Binds the ports and opens the data folder. Ports come first, so that a failure to bind leaves no folder behind.
    fn take(mut config: ServerConfig, application: &T) -> Result<Self, ServerError> {
        config.engine.limits.fit(memory::budgets());
        let budget = Budget::of_this_process()?;
        let (peers, ports) = (PeerPorts::take(&config.peers, budget)?, application.take_ports(budget)?);
        let failed = |folder: &PathBuf, error| ServerError::Folder { folder: folder.clone(), error };
        let mut folder = DataFolder::open(&config.data_dir).map_err(|error| failed(&config.data_dir, error))?;
        if let Some(left) = staging::unfinished_restore(&config.data_dir) {
            let fault = Fault::UnfinishedRestore(left.display().to_string());
            return Err(ServerError::Fault { folder: config.data_dir, fault });
        }
        if let Some(wal_dir) = &config.wal_dir {
            folder = folder.with_wal_in(wal_dir).map_err(|error| failed(wal_dir, error))?;
        }
        Ok(Self { config, peers, ports, folder: Arc::new(folder) })
    }

    async fn serve(&self, application: &T, control: &Control, workers: Spawner) -> Result<AfterStop, ServerError> {
        let (config, peer_listeners) = (&self.config, self.peers.listeners());
        let running = match self.start(application, &peer_listeners, control).await? {
            Some(Ok(running)) => running,
            Some(Err(fault)) => return Ok(AfterStop::of(Err(fault), false)),
            None => return Ok(AfterStop::Exit),
        };
        let connections = application.open(&running, &self.ports, &workers)?;
        let (engine, drain) = (T::engine(&running), || T::drain(&running, &connections));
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
                return engine.shut_down(drain()).await;
            }
            drain().await;
            control.drained.update(|drained| *drained = true);
            control.cluster_drained.wait_until(|&drained| drained).await;
            engine.stop().await;
        };
        let serving = unless(engine.halt().requested(), stop_on_request);
        let (peers_failed, clients_failed) = (pin!(peer_listeners.failed()), pin!(T::failed(&connections)));
        if let Some(broken) = unless(serving, select(peers_failed, clients_failed)).await {
            engine.stop().await;
            return Err(broken.factor_first().0.into());
        }
        Ok(engine.finished(drain()).await)
    }

    /// Starts the application, and opens the peer ports: at once for a member that waits to be invited, and otherwise
    /// after recovery. Returns `None` if it is told to stop while it waits.
    async fn start(
        &self,
        application: &T,
        peer_listeners: &Listeners,
        control: &Control,
    ) -> Result<Option<Result<T::Running, Fault>>, ServerError> {
        let config = &self.config;
        let join_listener = if let Bootstrap::Join { join_listener, .. } = &config.engine.bootstrap {
            join_listener.clone()
        } else {
            JoinListener::default()
        };
        let peer_server = Arc::new(PeerServer { engine: OnceLock::new(), join_listener });
        let serve_peers = || {
            T::make_certificates(&self.ports)?;
            self.peers.make_certificates()?;
            self.peers.ports.iter().try_for_each(|port| {
                let peer_server = peer_server.clone();
                Ok::<_, ServerError>(
                    peer_listeners.serve(port, move |_, request| peers::handle(peer_server.clone(), request))?,
                )
            })
        };
        let (transport, lost_links) = PeerStreams::new(self.peers.dialing.clone());
        let mut starting = pin!(application.start(config.engine.clone(), self.folder.clone(), transport));
        let recovered = unless(peer_server.join_listener.opened(), &mut starting).await;
        let joins = recovered.is_none();
        let started = if joins {
            serve_peers()?;
            unless(control.stop_requested.wait_for(|&stop| stop), starting).await
        } else {
            recovered
        };
        let Some(Ok(running)) = started else { return Ok(started) };
        peer_server.engine.get_or_init(|| T::engine(&running).clone());
        tokio::spawn(lost_links.report_to(T::engine(&running).clone()));
        if !joins {
            serve_peers()?;
        }
        Ok(Some(Ok(running)))
    }
}
