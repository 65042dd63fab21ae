//! What a server runs on its engine: a whole member, or an embedder's state machine.

use std::io;
use std::sync::Arc;

use quorate_engine::Engine;
use quorate_engine::config::Config;
use quorate_engine::fault::Fault;
use quorate_engine::machine::StateMachine;
use quorate_host::listener::{Budget, ListenError};
use quorate_host::runtime::Tokio;
use quorate_host::workers::Spawner;
use quorate_rt::{Disk, Transport};

use super::ServerError;

/// What a server runs. The server binds its ports once, and starts the application again after each repair.
pub(crate) trait Application: Send + 'static {
    type Machine: StateMachine;
    type Ports;
    type Running;
    /// The clients' connections, from one start of the application to the next.
    type Connections;

    fn take_ports(&self, budget: Budget) -> Result<Self::Ports, ServerError>;

    /// Creates any self-signed certificates. They go in the data folder, so this is called only once that is known to
    /// be this member's.
    fn make_certificates(_ports: &Self::Ports) -> Result<(), ServerError> {
        Ok(())
    }

    async fn start(
        &self,
        engine: Config,
        disk: Arc<dyn Disk>,
        transport: Arc<dyn Transport>,
    ) -> Result<Self::Running, Fault>;

    fn engine(running: &Self::Running) -> &Engine<Tokio, Self::Machine>;

    /// Starts accepting client connections.
    fn open(&self, running: &Self::Running, ports: &Self::Ports, workers: &Spawner) -> io::Result<Self::Connections>;

    /// Resolves if a port stops accepting connections.
    async fn failed(_connections: &Self::Connections) -> ListenError {
        std::future::pending().await
    }

    /// Gives the requests in flight time to finish.
    async fn drain(_running: &Self::Running, _connections: &Self::Connections) {}
}
