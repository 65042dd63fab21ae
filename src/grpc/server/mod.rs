//! Dispatches gRPC calls to a member's services.

pub(crate) mod arriving;
pub(crate) mod call;
pub mod caller;
pub(crate) mod catalog;
pub(crate) mod checked;
pub(crate) mod gzip;
pub(crate) mod health;
pub(crate) mod items;
pub(crate) mod limits;
pub(crate) mod metering;
pub(crate) mod options;
pub(crate) mod unary;
mod unary_request;
pub(crate) mod watch;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use quorate_host::grpc::not_found;
use quorate_host::listener::Response;
use quorate_host::runtime::Tokio;
use quorate_node::Node;
use quorate_rt::reservation::Direction;
use quorate_state::methods::each_method;
use tonic::body::Body;
use tower::BoxError;

use self::call::{Call, Request};
use self::caller::caller_of;
use self::gzip::Gzip;
use self::limits::message_bytes_max;
use self::metering::OpenCall;
use self::options::CallOptions;
use self::unary_request::UnaryRequest;
use crate::grpc::status_of;

/// Serves a call, whether it came as gRPC or the JSON gateway made it.
pub fn handle<B>(node: Node<Tokio>, request: http::Request<B>) -> BoxFuture<'static, Response>
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    let (position, mut request) = (catalog::position(request.uri().path()), request.map(Body::new));
    let method = position.map(|position| (&catalog::METHODS[position], &*node.meters.call_meters()[position]));
    let gzip = || {
        let node = node.clone();
        Gzip {
            message_bytes_max: message_bytes_max(&node),
            reservation: Arc::new(move |direction| node.reservation(direction)),
        }
    };
    match CallOptions::take(&mut request, method, gzip) {
        Ok(call_options) => call_options.apply(dispatch(node, position, request)),
        Err(refusal) => std::future::ready(refusal.into_http()).boxed(),
    }
}

fn dispatch(node: Node<Tokio>, position: Option<usize>, request: Request) -> BoxFuture<'static, Response> {
    let Some(position) = position else {
        return match request.uri().path() {
            health::CHECK => health::check(node, request).boxed(),
            health::WATCH => health::watch(node, request).boxed(),
            _ => std::future::ready(not_found(&request)).boxed(),
        };
    };
    let call = OpenCall::begin(node.meters.call_meters()[position].clone());
    HANDLERS[position](node, request, call)
}

type Handler = fn(Node<Tokio>, Request, OpenCall) -> BoxFuture<'static, Response>;

macro_rules! handler {
    (unary kv.range_to_send) => {
        handler!(UnaryRequest::of, kv.range_to_send, unary::range_answer)
    };
    (unary kv.put) => {
        handler!(UnaryRequest::of_write, kv.put, unary::plain_answer)
    };
    (unary kv.txn) => {
        handler!(UnaryRequest::of_write, kv.txn, unary::plain_answer)
    };
    (unary $service:ident.$function:ident) => {
        handler!(UnaryRequest::of, $service.$function, unary::plain_answer)
    };
    (UnaryRequest::$begin:ident, $service:ident.$function:ident, $answer:path) => {
        |node, request, call| {
            let answer = $answer(&request);
            let (caller, request) = (caller_of(&request, node.connection()), UnaryRequest::$begin(request));
            Box::pin(async move {
                let outcome = match request.read(&node, &call).await {
                    Ok((input, _held)) => node.$service.$function(&caller, input).await.map(answer).map_err(status_of),
                    Err(status) => Err(status),
                };
                unary::respond(&node, outcome, call)
            })
        }
    };
    (duplex watches.watch_to_send) => {
        handler!(watch watches.watch_to_send)
    };
    ($shape:ident $service:ident.$function:ident) => {
        |node, request, call| {
            let caller = caller_of(&request, node.connection());
            metering::measure(call, request, |request| {
                let request = request.map(|body| arriving::counted(body, node.reservation(Direction::Arriving)));
                Call::new(request, message_bytes_max(&node))
                    .$shape(move |input| async move { node.$service.$function(&caller, input).await })
            })
        }
    };
}

macro_rules! route {
    ($($shape:ident $name:ident $path:literal $service:ident.$function:ident($request:ty) -> $response:ty;)*) => {
        /// The handlers, in the order of [`METHODS`]. Each future is boxed, so that a call does not carry the state of
        /// the largest method.
        const HANDLERS: &[Handler] = &[$(handler!($shape $service.$function)),*];
    };
}
each_method!(route);
