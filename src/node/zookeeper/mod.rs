//! Serves ZooKeeper's clients.

mod admin;
mod greeting;
mod line;
mod session_task;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use self::line::Line;
use super::Node;
use crate::core::znode::clients::{Clients, ConnectionId};
use crate::core::znode::wire::Malformed;
use crate::engine::env::{Runtime, Socket};

#[derive(Clone, Debug)]
pub struct Config {
    /// A session's timeout is what its client asks for, within these.
    pub timeout_min: Duration,
    pub timeout_max: Duration,
    pub frame_bytes_max: usize,
    /// `user:digest` of the login to which no ACL applies.
    pub super_digest: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        let (timeout_min, timeout_max) = (Duration::from_secs(4), Duration::from_secs(40));
        Self { timeout_min, timeout_max, frame_bytes_max: (1 << 20) - 1, super_digest: None }
    }
}

/// What a listener knows of a client.
#[derive(Clone, Debug, Default)]
pub struct ClientInfo {
    pub address: Option<SocketAddr>,
    /// The one that it came to.
    pub port: u16,
    /// Of its certificate, if that has been verified.
    pub subject: Option<String>,
}

/// Why a connection was closed, where an operator would want to know.
#[derive(Debug, thiserror::Error)]
pub enum CloseReason {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("it has seen zxid {seen:#x}, and this cluster is at {own:#x}; restart it, or raise the zxid")]
    Ahead { seen: i64, own: i64 },
    #[error("its requests or its unread replies and events take up too much memory")]
    NoRoom,
}

/// A member's connections, each with the means to wake its task.
#[derive(Default)]
pub(super) struct ConnectionTable {
    pub clients: Clients,
    notifiers: BTreeMap<ConnectionId, Arc<Notify>>,
}

impl ConnectionTable {
    pub fn wake_due(&mut self) {
        self.clients.take_due().iter().filter_map(|id| self.notifiers.get(id)).for_each(|notify| notify.notify_one());
    }
}

impl<R: Runtime> Node<R> {
    /// Resolves when the connection has ended.
    pub async fn serve_zookeeper(&self, socket: Socket, client_info: ClientInfo) -> Result<(), CloseReason> {
        let mut line = Line::new(socket);
        let outcome = match self.greet(&mut line, &client_info).await {
            Ok(Some(admitted)) => self.serve_session(&mut line, admitted, client_info).await,
            other => other.map(drop),
        };
        line.close::<R>().await;
        outcome
    }
}
