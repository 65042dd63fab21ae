//! Accepts connections and serves HTTP on them.

use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::net::{TcpListener, TcpSocket};
use tracing::{debug, warn};

use super::gather;
use super::url::Url;
use crate::engine::signal::Signal;
use crate::engine::task::unless;

/// Kubernetes holds a stream open for every watch, on few connections.
const STREAMS_PER_CONNECTION_MAX: u32 = 1 << 16;
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 16 << 20;
const BACKLOG: u32 = 4096;

pub type Request = http::Request<Incoming>;
pub type Response = http::Response<tonic::body::Body>;

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {url}: {error}; {}", match .error.kind() {
    io::ErrorKind::AddrInUse => "stop the program that has the port, or choose another",
    _ => "give an address of this machine, and a port that this user may open",
})]
pub struct ListenError {
    url: Url,
    error: io::Error,
}

/// A bound port. It outlives a member's restart, during which connections wait.
pub struct Port(std::net::TcpListener);

impl Port {
    /// A name's IPv4 address is preferred, since that is where `localhost` clients look first.
    pub fn bind(url: &Url) -> Result<Self, ListenError> {
        let bound = url.authority().to_socket_addrs().and_then(|addresses| {
            let address = addresses.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::AddrNotAvailable)?;
            let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)?.into_std()
        });
        bound.map(Self).map_err(|error| ListenError { url: url.clone(), error })
    }
}

/// The connections of some ports, which can be drained together.
#[derive(Clone, Default)]
pub struct Listeners {
    connections: Arc<Signal<usize>>,
    draining: Arc<Signal<bool>>,
}

impl Listeners {
    pub fn serve<F>(&self, port: &Port, handle: impl Fn(Request) -> F + Clone + Send + Sync + 'static) -> io::Result<()>
    where
        F: Future<Output = Response> + Send + 'static,
    {
        let (listener, listeners) = (TcpListener::from_std(port.0.try_clone()?)?, self.clone());
        tokio::spawn(async move {
            while let Some(accepted) = unless(listeners.drain_begun(), listener.accept()).await {
                match accepted {
                    Ok((socket, _)) => {
                        socket.set_nodelay(true).ok();
                        listeners.connections.update(|open| *open += 1);
                        tokio::spawn(listeners.clone().serve_connection(socket, handle.clone()));
                    }
                    Err(error) => {
                        warn!("cannot accept a connection: {error}");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                }
            }
        });
        Ok(())
    }

    /// Takes no more requests, and waits for those under way.
    pub async fn drain(&self) {
        self.draining.update(|draining| *draining = true);
        self.connections.wait_until(|&open| open == 0).await;
    }

    async fn drain_begun(&self) {
        self.draining.wait_until(|&draining| draining).await;
    }

    async fn serve_connection<F>(self, socket: tokio::net::TcpStream, handle: impl Fn(Request) -> F + Send + 'static)
    where
        F: Future<Output = Response> + Send + 'static,
    {
        let mut builder = Builder::new(TokioExecutor::new());
        builder
            .http2()
            .timer(TokioTimer::new())
            .max_concurrent_streams(STREAMS_PER_CONNECTION_MAX)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
        let service = hyper::service::service_fn(move |request| {
            futures_util::FutureExt::map(handle(request), Ok::<_, Infallible>)
        });
        let served = gather::drive(socket, async |socket| {
            let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
            if let Some(finished) = unless(self.drain_begun(), connection.as_mut()).await {
                return finished;
            }
            connection.as_mut().graceful_shutdown();
            connection.await
        });
        if let Ok(Err(error)) = served.await {
            debug!("a connection failed: {error}");
        }
        self.connections.update(|open| *open -= 1);
    }
}
