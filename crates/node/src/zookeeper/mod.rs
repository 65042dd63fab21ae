//! Serves ZooKeeper's clients.

mod admin;
mod buffered_socket;
pub(crate) mod connection_table;
mod handshake;
mod session_task;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use quorate_rt::reservation::{Reservations, Usage};
use quorate_rt::{Runtime, Socket};
use quorate_state::zookeeper::wire::Malformed;

use self::buffered_socket::BufferedSocket;
use crate::auth::logins::Logins;
use crate::member::Member;
use crate::member::proposer::Proposer;

/// The settings for serving ZooKeeper's clients.
#[derive(Clone, Debug)]
pub struct Config {
    /// The lower bound on the session timeout that a client asks for. `timeout_max` is the upper bound.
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
    /// The port that the client connected to.
    pub port: u16,
    /// The subject of the client's certificate, if the listener has verified one.
    pub subject: Option<String>,
    /// The memory that the client's connection has reserved.
    pub usage: Usage,
}

/// Why a connection was closed, where an operator would want to know.
#[derive(Debug, thiserror::Error)]
pub enum CloseReason {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("it has seen zxid {seen:#x}, and this cluster is at {own:#x}; restart it, or raise the zxid")]
    Ahead { seen: i64, own: i64 },
    #[error("its requests or its unread replies and events take up too much memory")]
    OutOfMemory,
}

/// Serves ZooKeeper's protocol, and the Znodes service.
#[derive(Clone)]
pub struct ZooKeeperService<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) logins: Arc<Logins<R>>,
    pub(crate) proposer: Arc<Proposer<R>>,
    pub(crate) reservations: Reservations,
    pub(crate) config: Arc<Config>,
}

impl<R: Runtime> ZooKeeperService<R> {
    /// Resolves when the connection has ended.
    pub async fn serve(&self, socket: Socket, client_info: ClientInfo) -> Result<(), CloseReason> {
        let mut socket = BufferedSocket::new(socket);
        let outcome = match self.handshake(&mut socket, &client_info).await {
            Ok(Some(admitted)) => self.serve_session(&mut socket, admitted, client_info).await,
            other => other.map(drop),
        };
        socket.close::<R>().await;
        outcome
    }
}
