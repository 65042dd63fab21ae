//! An HTTP/2 connection to one server. It can tell whether the server may have seen a request that failed.

use std::error::Error;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use quorate_host::grpc::root_cause;
use quorate_host::net::dial;
use quorate_host::tls::Connector;
use quorate_log::url::Url;
use quorate_remote::link::Failure;
use quorate_rt::Socket;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{Mutex, oneshot};
use tonic::body::Body;

/// The TLS settings and timeouts for connecting to servers.
#[derive(Clone)]
pub struct Dialer {
    pub tls: Arc<Connector>,
    /// The time limit for connecting, up to the server's first bytes of HTTP/2.
    pub timeout: Duration,
    /// The silence after which a server with calls in flight is pinged, and how long it may take to answer.
    pub ping: Option<(Duration, Duration)>,
}

/// An HTTP/2 connection that connects when needed. Once it is dropped, calls in flight finish, and then it closes.
pub struct Http2Connection {
    url: Url,
    tls_name: String,
    dialer: Dialer,
    sender: Mutex<Option<SendRequest<Body>>>,
}

impl Http2Connection {
    pub fn new(url: Url, tls_name: Option<&str>, dialer: Dialer) -> Self {
        Self { tls_name: tls_name.unwrap_or(url.host_name()).to_owned(), url, dialer, sender: Mutex::default() }
    }

    /// Sends a request whose URI is only a path, connecting first if needed.
    pub async fn send(&self, mut request: http::Request<Body>) -> Result<http::Response<Incoming>, Failure> {
        let mut uri = request.uri().clone().into_parts();
        uri.scheme = Some(if self.url.tls { http::uri::Scheme::HTTPS } else { http::uri::Scheme::HTTP });
        uri.authority = dial::authority(&self.url).parse().ok();
        *request.uri_mut() = uri.try_into().map_err(|error| Failure::NotSent(root_cause(&error)))?;
        let connected = tokio::time::timeout(self.dialer.timeout, self.connected()).await;
        let connected = connected.unwrap_or_else(|_| Err(io::Error::other("no connection in time")));
        let mut sender = connected.map_err(|error| Failure::NotSent(root_cause(&error)))?;
        sender.try_send_request(request).await.map_err(|mut failure| {
            let (is_returned, error) = (failure.take_message().is_some(), failure.into_error());
            // A graceful GOAWAY or a REFUSED_STREAM promises that the server has not begun the call, and never will.
            let declined = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>()).is_some_and(|cause| {
                cause.is_remote()
                    && cause.reason()
                        == Some(if cause.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM })
            });
            if is_returned || declined {
                Failure::NotSent(root_cause(&error))
            } else {
                Failure::Broken(root_cause(&error))
            }
        })
    }

    async fn connected(&self) -> io::Result<SendRequest<Body>> {
        let mut slot = self.sender.lock().await;
        if let Some(sender) = slot.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        let mut socket = dial::plain(&self.url).await?;
        if self.url.tls {
            socket = self.dialer.tls.connect(&self.tls_name, socket).await?;
        }
        let mut builder = Builder::new(TokioExecutor::new());
        // Calls whose responses nobody reads must not use up the window of the others.
        builder.initial_connection_window_size(i32::MAX as u32);
        // h2 counts each late answer to a call that has timed out as an error, and would close the connection for them.
        builder.max_local_error_reset_streams(None);
        if let Some((interval, timeout)) = self.dialer.ping {
            builder.timer(TokioTimer::new()).keep_alive_interval(interval).keep_alive_timeout(timeout);
        }
        let (heard, hearing) = oneshot::channel();
        let socket = TokioIo::new(FirstReadReporter { socket, heard: Some(heard) });
        let (sender, connection) = builder.handshake(socket).await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        // Wait for the server's first bytes: the kernel accepts connections even for one that is frozen or exiting.
        hearing.await.unwrap_or_else(|_| Err(io::ErrorKind::ConnectionAborted.into()))?;
        Ok(slot.insert(sender).clone())
    }
}

/// A socket that reports the outcome of its first read.
struct FirstReadReporter {
    socket: Socket,
    heard: Option<oneshot::Sender<io::Result<()>>>,
}

impl AsyncRead for FirstReadReporter {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (before, outcome) = (buffer.filled().len(), ready!(Pin::new(&mut self.socket).poll_read(context, buffer)));
        if let Some(heard) = self.heard.take() {
            let verdict = match &outcome {
                Ok(()) if buffer.filled().len() > before => Ok(()),
                Ok(()) => Err(io::Error::other("it closed the connection")),
                Err(error) => Err(io::Error::other(error.to_string())),
            };
            heard.send(verdict).ok();
        }
        Poll::Ready(outcome)
    }
}

impl AsyncWrite for FirstReadReporter {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
