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

/// A server takes its application's ports once, and starts the application again after each repair.
pub(crate) trait Application: Send + 'static {
    type Machine: StateMachine;
    type Ports;
    type Running;
    /// The clients' connections of one run.
    type Connections;

    fn take_ports(&self, budget: Budget) -> Result<Self::Ports, ServerError>;

    /// It is called once the data folder is known to be this member's, since self-signed certificates go there.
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

    /// Lets clients in.
    fn open(&self, running: &Self::Running, ports: &Self::Ports, workers: &Spawner) -> io::Result<Self::Connections>;

    /// Resolves if a port stops accepting connections.
    async fn failed(_connections: &Self::Connections) -> ListenError {
        std::future::pending().await
    }

    /// Gives the requests under way their time.
    async fn drain(_running: &Self::Running, _connections: &Self::Connections) {}
}
