//! Hands gRPC calls to a member.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use prost::Message;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::{Code, Status, Streaming};
use tower::BoxError;

use super::catalog::{self};
use super::codec::Codec;
use super::metering::{self, OpenCall};
use super::methods::each_method;
use super::{health, not_found, unary};
use crate::adapters::caller::caller_of;
use crate::adapters::listener::Response;
use crate::adapters::runtime::Tokio;
use crate::core::error::ApiError;
use crate::node::Node;

/// As in etcd, a message may exceed the request limit by this much before gRPC itself refuses it.
const FRAMING_ALLOWANCE_BYTES: usize = 512 << 10;

pub(super) type Request = http::Request<Body>;

/// Serves a call, whether it came as gRPC or the JSON gateway made it.
pub fn handle<B>(node: Node<Tokio>, request: http::Request<B>) -> BoxFuture<'static, Response>
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    let Some(position) = catalog::position(request.uri().path()) else {
        return match request.uri().path() {
            health::CHECK => health::check(node, request.map(Body::new)).boxed(),
            health::WATCH => health::watch(node, request.map(Body::new)).boxed(),
            _ => std::future::ready(not_found(&request)).boxed(),
        };
    };
    let call = OpenCall::begin(node.call_meters()[position].clone());
    HANDLERS[position](node, request.map(Body::new), call)
}

type Handler = fn(Node<Tokio>, Request, OpenCall) -> BoxFuture<'static, Response>;

macro_rules! handler {
    (unary $function:ident) => {
        |node, request, call| {
            let (caller, body) = (caller_of(&request), request.into_body());
            Box::pin(async move {
                let outcome = match unary::read(&node, body, &call).await {
                    Ok(input) => node.$function(&caller, input).await.map_err(Status::from),
                    Err(status) => Err(status),
                };
                unary::respond(&node, outcome, call)
            })
        }
    };
    ($shape:ident $function:ident) => {
        |node, request, call| {
            let caller = caller_of(&request);
            metering::measure(call, request, |request| {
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

pub(super) struct Call {
    request: Request,
    message_bytes_max: usize,
}

/// Lets a handler that runs once stand in for tonic's reusable services.
pub(super) fn once<In, F>(handler: impl FnOnce(Streaming<In>) -> F) -> impl FnMut(tonic::Request<Streaming<In>>) -> F {
    let mut handler = Some(handler);
    move |request| handler.take().expect("tonic calls a service once for a request")(request.into_inner())
}

impl Call {
    pub(super) fn new(request: Request, message_bytes_max: usize) -> Self {
        Self { request, message_bytes_max }
    }

    fn grpc<Out: Message + 'static, In: Message + Default + 'static>(&self) -> Grpc<Codec<Out, In>> {
        Grpc::new(Codec::default()).max_decoding_message_size(self.message_bytes_max)
    }

    pub(super) async fn unary<In, Out, E, F>(self, serve: impl FnOnce(In) -> F + Send) -> Response
    where
        In: Message + Default + 'static,
        Out: Message + 'static,
        E: Into<Status>,
        F: Future<Output = Result<Out, E>> + Send,
    {
        let handler = once(|input| async move {
            let request = single(input).await?;
            serve(request).await.map(tonic::Response::new).map_err(Into::<Status>::into)
        });
        self.grpc().client_streaming(tower::service_fn(handler), self.request).await
    }

    pub(super) async fn replies<In, Out, S, F>(self, serve: impl FnOnce(In) -> F + Send) -> Response
    where
        In: Message + Default + 'static,
        Out: Message + 'static,
        S: Stream<Item = Result<Out, ApiError>> + Send + 'static,
        F: Future<Output = Result<S, ApiError>> + Send,
    {
        let handler = once(|input| async move {
            Ok::<_, Status>(tonic::Response::new(serve(single(input).await?).await?.map_err(Status::from)))
        });
        self.grpc().streaming(tower::service_fn(handler), self.request).await
    }

    async fn duplex<In, Out, S, F>(self, serve: impl FnOnce(BoxStream<'static, In>) -> F + Send) -> Response
    where
        In: Message + Default + 'static,
        Out: Message + 'static,
        S: Stream<Item = Result<Out, ApiError>> + Send + 'static,
        F: Future<Output = Result<S, ApiError>> + Send,
    {
        let handler = once(|input: Streaming<In>| async move {
            let (requests, guard) = ending_on_bad_request(input);
            let responses = Box::pin(serve(requests).await?.map_err(Status::from));
            Ok::<_, Status>(tonic::Response::new(guard.around(responses)))
        });
        self.grpc().streaming(tower::service_fn(handler), self.request).await
    }
}

/// Why a call's requests have ended early.
#[derive(Clone, Default)]
pub(super) struct BadRequest(Arc<Mutex<Option<Status>>>);

pub(super) fn ending_on_bad_request<In: Send + 'static>(input: Streaming<In>) -> (BoxStream<'static, In>, BadRequest) {
    let failure = BadRequest::default();
    let noted = failure.clone();
    let requests = input.scan((), move |(), message| {
        std::future::ready(message.map_err(|status| *noted.0.lock() = Some(as_etcd_says(status))).ok())
    });
    (requests.boxed(), failure)
}

impl BadRequest {
    /// Ends the call with the reason, after the responses that are ready.
    pub(super) fn around<Out>(
        self,
        mut responses: impl Stream<Item = Result<Out, Status>> + Unpin,
    ) -> impl Stream<Item = Result<Out, Status>> + Unpin {
        futures_util::stream::poll_fn(move |context| match responses.poll_next_unpin(context) {
            response @ std::task::Poll::Ready(Some(Ok(_))) => response,
            other => self.0.lock().take().map_or(other, |status| Some(Err(status)).into()),
        })
    }
}

async fn single<In>(mut input: Streaming<In>) -> Result<In, Status> {
    let message = input.message().await.map_err(as_etcd_says)?;
    // Reading to the end keeps HTTP/2 from resetting a stream that is merely unfinished.
    match (message, input.message().await.map_err(as_etcd_says)?) {
        (Some(message), None) => Ok(message),
        _ => Err(unary::not_one_request()),
    }
}

/// Clients know an oversized message by another code and text than tonic's.
fn as_etcd_says(status: Status) -> Status {
    let numbers: Vec<&str> = status.message().split(' ').filter(|word| word.parse::<usize>().is_ok()).collect();
    match (status.code(), numbers.as_slice()) {
        (Code::OutOfRange, [size, limit]) => unary::too_large(size, limit),
        _ => status,
    }
}
