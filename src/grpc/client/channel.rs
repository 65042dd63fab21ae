//! Sends gRPC calls to whichever instance of a service a subscription prefers.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use http_body::Frame;
use hyper::body::Incoming;
use parking_lot::Mutex;
use quorate_host::runtime::Tokio;
use quorate_host::tls::Connector;
use quorate_log::url::Url;
use quorate_remote::discovery::resolver::{CallError, Subscription};
use quorate_remote::link::Failure;
use quorate_state::discovery::registry::Instance;
use quorate_state::discovery::resolver::blame::CallOutcome;
use tonic::body::Body;
use tonic::{Code, Status};
use tower::BoxError;

use super::connection::{Dialer, Http2Connection};
use super::replay::Recording;

const DIAL_TIMEOUT: Duration = Duration::from_secs(3);

/// A gRPC channel to the instances of a service, for a tonic client to use in place of tonic's own channel. Clones
/// share one connection.
///
/// New calls go to the preferred instance, and calls in flight finish where they began. A call is retried on the next
/// instance only if the last one cannot have seen it. Any other failure is returned to the caller, and moves later
/// calls to another instance.
#[derive(Clone)]
pub struct Channel(Arc<Shared>);

struct Shared {
    subscription: Subscription<Tokio>,
    dialer: Dialer,
    has_tls: bool,
    current: Mutex<Option<(Arc<Instance>, Arc<Http2Connection>)>>,
}

impl Channel {
    pub(crate) fn new(subscription: Subscription<Tokio>, tls: Option<Arc<Connector>>) -> Self {
        // gRPC servers by default drop a client that pings, so rely on TCP keepalive instead.
        let (has_tls, dialer) =
            (tls.is_some(), Dialer { tls: tls.unwrap_or_default(), timeout: DIAL_TIMEOUT, ping: None });
        Self(Arc::new(Shared { subscription, dialer, has_tls, current: Mutex::default() }))
    }

    fn connection_to(&self, server: &Arc<Instance>) -> Result<Arc<Http2Connection>, String> {
        let mut current = self.0.current.lock();
        let is_same =
            |(old, _): &&(Arc<Instance>, _)| (&old.address, &old.tls_name) == (&server.address, &server.tls_name);
        if let Some((_, http2)) = current.as_ref().filter(is_same) {
            return Ok(Arc::clone(http2));
        }
        let url = format!("http://{}", server.address).parse::<Url>().map_err(|bad| bad.to_string())?;
        let http2 =
            Http2Connection::new(Url { tls: self.0.has_tls, ..url }, server.tls_name.as_deref(), self.0.dialer.clone());
        Ok(current.insert((server.clone(), Arc::new(http2))).1.clone())
    }

    async fn send(self, request: http::Request<Body>) -> Result<http::Response<ResponseBody>, BoxError> {
        let (head, body) = request.into_parts();
        let (channel, head, recording) = (&self, &head, &Recording::of(body));
        let sent = self.0.subscription.call(timeout_in(&head.headers).unwrap_or(Duration::MAX), |server| {
            let body = recording.replay().ok_or("its request is too large to send again")?;
            let request = http::Request::from_parts(head.clone(), body);
            Ok(async move { channel.connection_to(&server).map_err(Failure::NotSent)?.send(request).await })
        });
        let (server, response) = sent.await.map_err(|error| match error {
            CallError::TimedOut => Status::deadline_exceeded("no answer within the call's timeout"),
            CallError::Unavailable(reason) => Status::unavailable(reason),
        })?;
        let (head, incoming) = response.into_parts();
        let body = ResponseBody { incoming, channel: self.clone(), server };
        body.report(if head.status.is_success() {
            CallOutcome::Answered(code_in(&head.headers))
        } else {
            CallOutcome::Broken
        });
        Ok(http::Response::from_parts(head, body))
    }
}

impl<B> tower::Service<http::Request<B>> for Channel
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = http::Response<ResponseBody>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        Box::pin(self.clone().send(request.map(Body::new)))
    }
}

/// Parses the `grpc-timeout` header. tonic leaves it to the channel to enforce `Request::set_timeout`.
fn timeout_in(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let nanos = match unit {
        "H" => 3_600_000_000_000,
        "M" => 60_000_000_000,
        "S" => 1_000_000_000,
        "m" => 1_000_000,
        "u" => 1000,
        "n" => 1,
        _ => return None,
    };
    Duration::from_nanos(nanos).checked_mul(count.parse().ok()?)
}

fn code_in(headers: &HeaderMap) -> i32 {
    headers.get(Status::GRPC_STATUS).map_or(0, |code| Code::from_bytes(code.as_bytes()).into())
}

/// The body of a response received through a [`Channel`].
pub struct ResponseBody {
    incoming: Incoming,
    channel: Channel,
    server: Arc<Instance>,
}

impl ResponseBody {
    fn report(&self, end: CallOutcome) {
        self.channel.0.subscription.report(&self.server, end);
    }
}

impl http_body::Body for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = ready!(Pin::new(&mut self.incoming).poll_frame(context));
        match &frame {
            Some(Ok(frame)) => self.report(CallOutcome::Answered(frame.trailers_ref().map_or(0, code_in))),
            Some(Err(_)) => self.report(CallOutcome::Broken),
            None => {}
        }
        Poll::Ready(frame.map(|frame| frame.map_err(BoxError::from)))
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_end_stream()
    }
}
