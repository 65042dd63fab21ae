//! Accepts connections and serves HTTP or another protocol on them.

mod bodies;
mod budget;
mod http2;
mod opening;
mod port;
mod raw;
mod stall;
mod throttle;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use quorate_rt::Socket;
use quorate_rt::connection::{Connection, LocalClient};
use quorate_rt::signal::Signal;
use quorate_rt::task::unless;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};
use tower::BoxError;
use tracing::{debug, warn};

pub use self::bodies::{OpenEnded, RequestBody, RequestStalled};
use self::bodies::{Source, Unsent};
pub use self::budget::{Budget, BudgetError, raise_descriptor_limit};
pub use self::http2::inbox::BodyWindow;
use self::opening::{Opened, PortProtocols};
use self::port::{Accepted, Origin};
pub use self::port::{ListenError, Port};
use self::throttle::Throttle;
use crate::net::write_buffer;
use crate::tls::{Acceptor, ClientCertNames};
use crate::workers::Spawner;

/// The default limit on a connection's streams.
/// It is high because Kubernetes holds a stream open for every watch, on few connections.
pub const STREAMS_PER_CONNECTION_MAX: u32 = 1 << 16;
/// How long an HTTP/1 connection may take to send its next request's headers. The time does not run during a response.
const HEADERS_TIMEOUT: Duration = Duration::from_secs(120);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// The least time between two warnings. Anyone who connects can cause them, and must not be able to flood the log.
const WARNING_INTERVAL_MIN: Duration = Duration::from_secs(1);

pub type Request = http::Request<RequestBody>;
pub type Response = http::Response<tonic::body::Body>;

/// How a request reached the member.
#[derive(Clone, Debug)]
pub struct ConnectionInfo {
    pub tls: bool,
    /// The request came to a loopback address or a Unix socket.
    pub loopback: bool,
    /// The state that all requests of the connection share.
    pub connection: Arc<Connection>,
}

/// The timeouts and limits of a listener's connections.
#[derive(Clone, Copy, Debug)]
pub struct ListenerSettings {
    /// How long a client has from the accept to its first bytes of HTTP, including the TLS handshake.
    pub opening_timeout: Duration,
    /// The silence after which an HTTP/2 connection is pinged.
    pub ping_interval: Option<Duration>,
    pub ping_timeout: Duration,
    pub streams_max: u32,
    /// How long a client may go without sending more of a request, or without reading more of a response.
    pub stall_timeout: Duration,
}

impl Default for ListenerSettings {
    fn default() -> Self {
        Self {
            opening_timeout: Duration::from_secs(30),
            ping_interval: Some(Duration::from_secs(2 * 3600)),
            ping_timeout: Duration::from_secs(20),
            streams_max: STREAMS_PER_CONNECTION_MAX,
            stall_timeout: Duration::from_secs(60),
        }
    }
}

/// Serves a group of ports, whose connections share one limit and can be drained together.
#[derive(Clone)]
pub struct Listeners(Arc<Shared>);

struct Shared {
    tuning: ListenerSettings,
    tls: Option<Arc<Acceptor>>,
    spawner: Spawner,
    connections_max: usize,
    permits: Arc<Semaphore>,
    connections: Signal<usize>,
    draining: Signal<bool>,
    failure: Mutex<Option<ListenError>>,
    failed: Notify,
    last_warning: Mutex<Option<Instant>>,
}

impl Listeners {
    pub fn new(tuning: ListenerSettings, tls: Option<Arc<Acceptor>>, connections_max: usize, spawner: Spawner) -> Self {
        Self(Arc::new(Shared {
            tuning,
            tls,
            spawner,
            connections_max,
            permits: Arc::new(Semaphore::new(connections_max)),
            connections: Signal::default(),
            draining: Signal::default(),
            failure: Mutex::default(),
            failed: Notify::new(),
            last_warning: Mutex::default(),
        }))
    }

    pub fn serve<H, F>(&self, port: &Port, handle: H) -> io::Result<()>
    where
        H: Fn(ConnectionInfo, Request) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Response> + Send + 'static,
    {
        let listeners = self.clone();
        self.accept(port, move |opened, origin| {
            let (listeners, handle) = (listeners.clone(), handle.clone());
            async move { listeners.serve_http(opened, origin, handle).await }
        })
    }

    /// Serves a protocol other than HTTP, with the same TLS and connection limit. A failure is logged as a warning.
    pub fn serve_sockets<H, F, E>(&self, port: &Port, protocol: &'static str, handle: H) -> io::Result<()>
    where
        H: Fn(Socket, Option<SocketAddr>, ClientCertNames) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: std::fmt::Display,
    {
        let listeners = self.clone();
        self.accept(port, move |opened, Origin { address, .. }| {
            let (listeners, served) = (listeners.clone(), handle(Box::new(opened.socket), address, opened.certified));
            async move {
                if let Err(fault) = served.await {
                    listeners.warn(format_args!("closed a {protocol} connection from {}: {fault}", describe(address)));
                }
            }
        })
    }

    fn accept<S, F>(&self, port: &Port, serve: S) -> io::Result<()>
    where
        S: Fn(Opened, Origin) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = ()> + Send + 'static,
    {
        let protocols =
            PortProtocols { takes_plain: port.takes_plain, tls: self.0.tls.clone().filter(|_| port.takes_tls) };
        if port.takes_tls && protocols.tls.is_none() {
            return Err(io::Error::other(format!("{} has no certificate", port.url)));
        }
        let (accepting, url, listeners) = (port.register()?, port.url.clone(), self.clone());
        tokio::spawn(async move {
            let accept_all = async {
                loop {
                    match accepting.accept().await {
                        Ok(accepted) => {
                            let permit = listeners.take_permit().await;
                            listeners.0.spawner.spawn(listeners.clone().serve_connection(
                                permit,
                                protocols.clone(),
                                accepted,
                                serve.clone(),
                            ));
                        }
                        Err(error) if is_permanent_accept_error(&error) => return error,
                        Err(error) => {
                            listeners.warn(format_args!("cannot accept a connection at {url}: {error}"));
                            tokio::time::sleep(ACCEPT_PAUSE).await;
                        }
                    }
                }
            };
            if let Some(error) = unless(listeners.drain_begun(), accept_all).await {
                *listeners.0.failure.lock() = Some(ListenError { url, error });
                listeners.0.failed.notify_one();
            }
        });
        Ok(())
    }

    /// Resolves if one of the ports fails permanently, and can accept no more connections.
    pub async fn failed(&self) -> ListenError {
        loop {
            self.0.failed.notified().await;
            if let Some(failure) = self.0.failure.lock().take() {
                return failure;
            }
        }
    }

    /// Stops accepting requests, and waits for those under way.
    pub async fn drain(&self) {
        self.0.draining.update(|draining| *draining = true);
        self.0.connections.wait_until(|&open| open == 0).await;
    }

    async fn drain_begun(&self) {
        self.0.draining.wait_until(|&draining| draining).await;
    }

    /// Waits until another connection is allowed. At the limit, new connections wait in the system's listen backlog.
    async fn take_permit(&self) -> OwnedSemaphorePermit {
        if self.0.permits.available_permits() == 0 {
            let open = self.0.connections_max;
            self.warn(format_args!("{open} connections are open, so new ones wait; raise the limit on open files"));
        }
        let permit = self.0.permits.clone().acquire_owned().await.expect("the semaphore is never closed");
        self.0.connections.update(|open| *open += 1);
        permit
    }

    fn warn(&self, message: std::fmt::Arguments<'_>) {
        let mut last = self.0.last_warning.lock();
        if last.is_some_and(|last| last.elapsed() < WARNING_INTERVAL_MIN) {
            debug!("{message}");
        } else {
            *last = Some(Instant::now());
            warn!("{message}");
        }
    }

    fn warn_of_stall(&self, client: &str) {
        self.warn(format_args!("gave up on a response that {client} has stopped reading; see --client-stall-timeout"));
    }

    async fn serve_connection<F: Future<Output = ()>>(
        self,
        _permit: OwnedSemaphorePermit,
        protocols: PortProtocols,
        accepted: Accepted,
        serve: impl FnOnce(Opened, Origin) -> F,
    ) {
        let (remote, Accepted { socket, origin }) = (accepted.origin.address, accepted);
        let opening = async { protocols.open(socket.register()?, remote.map(|remote| remote.ip())).await };
        match unless(self.drain_begun(), timeout(self.0.tuning.opening_timeout, opening)).await {
            Some(Ok(Ok(opened))) => serve(opened, origin).await,
            Some(Ok(Err(error))) if error.kind() == io::ErrorKind::InvalidData => {
                self.warn(format_args!("refused a connection from {}: {error}", describe(remote)));
            }
            // Health probes connect and close without sending anything, so this is no warning.
            _ => debug!("a connection ended before its first request"),
        }
        self.0.connections.update(|open| *open -= 1);
    }

    async fn serve_http<H, F>(&self, opened: Opened, origin: Origin, handle: H)
    where
        H: Fn(ConnectionInfo, Request) -> F + Send + Sync + 'static,
        F: Future<Output = Response> + Send + 'static,
    {
        let (is_http2, Opened { socket, tls, certified }) = (opened.is_http2(), opened);
        let Origin { address: remote, loopback, local_end } = origin;
        let local_client =
            local_end.filter(|_| certified.subject.is_none()).map(|end| Arc::new(end) as Arc<dyn LocalClient>);
        let info = ConnectionInfo {
            tls,
            loopback,
            connection: Arc::new(Connection { local_client, ..Connection::default() }),
        };
        let handle = move |mut request: Request| {
            if let Some(name) = &certified.common_name {
                request.extensions_mut().insert(name.clone());
            }
            handle(info.clone(), request)
        };
        let (throttle, unsent, client) = (Throttle::new(), Unsent::default(), describe(remote));
        let link = Arc::new(Link { listeners: self.clone(), throttle, unsent, client });
        let connection = write_buffer::drive(link.throttle.around(socket), |socket| {
            if is_http2 {
                http2::serve(socket, link.clone(), handle).map(|served| served.map_err(BoxError::from)).boxed()
            } else {
                serve_http1(socket, link.clone(), handle).map(|served| served.map_err(BoxError::from)).boxed()
            }
        });
        match link.throttle.drive(self.0.tuning.stall_timeout, &link.unsent, connection).await {
            Some(Ok(Err(error))) => debug!("a connection failed: {error}"),
            Some(_) => {}
            None => self.warn_of_stall(&link.client),
        }
    }
}

/// What the requests of one connection share.
struct Link {
    listeners: Listeners,
    throttle: Throttle,
    unsent: Unsent,
    /// The client's address, as log messages show it.
    client: String,
}

async fn serve_http1<S, F>(socket: S, link: Arc<Link>, handle: impl Fn(Request) -> F) -> hyper::Result<()>
where
    S: AsyncRead + AsyncWrite + Unpin,
    F: Future<Output = Response>,
{
    let (shared, stall_timeout) = (link.clone(), link.listeners.0.tuning.stall_timeout);
    let service = hyper::service::service_fn(move |request: http::Request<Incoming>| {
        let unsent = shared.unsent.clone();
        handle(request.map(|body| RequestBody::new(Source::Http1(body), stall_timeout)))
            .map(move |response| Ok::<_, Infallible>(unsent.track(response)))
    });
    let mut builder = http1::Builder::new();
    // Without `writev`, hyper copies each response into its own buffer, which no memory budget accounts for.
    builder.timer(TokioTimer::new()).header_read_timeout(HEADERS_TIMEOUT).writev(true);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
    if let Some(finished) = unless(link.listeners.drain_begun(), connection.as_mut()).await {
        return finished;
    }
    connection.as_mut().graceful_shutdown();
    connection.await
}

fn describe(remote: Option<SocketAddr>) -> String {
    remote.map_or_else(|| "a socket file".to_owned(), |remote| remote.ip().to_string())
}

/// Whether an error of `accept` is permanent. The others concern one connection, or a temporary shortage.
fn is_permanent_accept_error(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EBADF | libc::EINVAL | libc::ENOTSOCK))
}
