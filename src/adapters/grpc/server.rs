//! Hands gRPC calls to a member.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tonic::Status;
use tonic::body::Body;
use tower::BoxError;

use super::call::{Call, Request};
use super::gzip::Gzip;
use super::metering::{self, OpenCall};
use super::methods::each_method;
use super::terms::Terms;
use super::{arriving, catalog, health, not_found, unary};
use crate::adapters::caller::caller_of;
use crate::adapters::listener::Response;
use crate::adapters::runtime::Tokio;
use crate::node::Node;
use crate::node::reservation::Direction;

/// As in etcd, a message may exceed the request limit by this much before gRPC itself refuses it.
const FRAMING_ALLOWANCE_BYTES: usize = 512 << 10;

/// Serves a call, whether it came as gRPC or the JSON gateway made it.
pub fn handle<B>(node: Node<Tokio>, request: http::Request<B>) -> BoxFuture<'static, Response>
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    let (position, mut request) = (catalog::position(request.uri().path()), request.map(Body::new));
    let method = position.map(|position| (&catalog::METHODS[position], &*node.call_meters()[position]));
    let gzip = || {
        let node = node.clone();
        Gzip {
            message_bytes_max: message_bytes_max(&node),
            reservation: Arc::new(move |direction| node.reservation(direction)),
        }
    };
    match Terms::take(&mut request, method, gzip) {
        Ok(terms) => terms.apply(dispatch(node, position, request)),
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
    let call = OpenCall::begin(node.call_meters()[position].clone());
    HANDLERS[position](node, request, call)
}

type Handler = fn(Node<Tokio>, Request, OpenCall) -> BoxFuture<'static, Response>;

macro_rules! handler {
    (unary $function:ident) => {
        |node, request, call| {
            let (caller, body) = (caller_of(&request), request.into_body());
            Box::pin(async move {
                let outcome = match unary::read(&node, body, &call).await {
                    Ok((input, _reservation)) => node.$function(&caller, input).await.map_err(Status::from),
                    Err(status) => Err(status),
                };
                unary::respond(&node, outcome, call)
            })
        }
    };
    (duplex watch_to_send) => {
        handler!(watch watch_to_send)
    };
    ($shape:ident $function:ident) => {
        |node, request, call| {
            let caller = caller_of(&request);
            metering::measure(call, request, |request| {
                let request = request.map(|body| arriving::counted(body, node.reservation(Direction::Arriving)));
                Call::new(request, message_bytes_max(&node))
                    .$shape(move |input| async move { node.$function(&caller, input).await })
            })
        }
    };
}

macro_rules! route {
    ($($shape:ident $name:ident $path:literal $function:ident($request:ty) -> $response:ty;)*) => {
        /// In the order of [`METHODS`]. Each is boxed, so that a call does not carry the state of the largest method.
        const HANDLERS: &[Handler] = &[$(handler!($shape $function)),*];
    };
}
each_method!(route);

pub(in crate::adapters) fn message_bytes_max(node: &Node<Tokio>) -> usize {
    node.config().request_bytes_max + FRAMING_ALLOWANCE_BYTES
}
