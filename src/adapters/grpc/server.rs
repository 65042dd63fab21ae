//! Hands gRPC calls to a member.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use prost::Message;
use tonic::server::Grpc;
use tonic::{Code, Status, Streaming};

use super::codec::Codec;
use super::methods::each_method;
use super::not_found;
use crate::adapters::caller::caller_of;
use crate::adapters::listener::{Request, Response};
use crate::adapters::runtime::Tokio;
use crate::core::error::ApiError;
use crate::node::Node;

/// As in etcd, a message may exceed the request limit by this much before gRPC itself refuses it.
const FRAMING_ALLOWANCE_BYTES: usize = 512 << 10;

macro_rules! route {
    ($($shape:ident $name:ident $path:literal $function:ident($request:ty) -> $response:ty;)*) => {
        /// Each arm is boxed, so that a call does not carry the state of the largest method.
        pub fn handle(node: Node<Tokio>, request: Request) -> futures_util::future::BoxFuture<'static, Response> {
            let call = Call::new(&node, request);
            let caller = caller_of(&call.request);
            match call.request.uri().path() {
                $(concat!("/etcdserverpb.", $path) => {
                    call.$shape(move |input| async move { node.$function(&caller, input).await }).boxed()
                })*
                _ => std::future::ready(not_found(&call.request)).boxed(),
            }
        }
    };
}
each_method!(route);

struct Call {
    request: Request,
    message_bytes_max: usize,
}

/// Lets a handler that runs once stand in for tonic's reusable services.
fn once<In, F>(handler: impl FnOnce(Streaming<In>) -> F) -> impl FnMut(tonic::Request<Streaming<In>>) -> F {
    let mut handler = Some(handler);
    move |request| handler.take().expect("tonic calls a service once for a request")(request.into_inner())
}

impl Call {
    fn new(node: &Node<Tokio>, request: Request) -> Self {
        Self { request, message_bytes_max: node.config().request_bytes_max + FRAMING_ALLOWANCE_BYTES }
    }

    fn grpc<Out: Message + 'static, In: Message + Default + 'static>(&self) -> Grpc<Codec<Out, In>> {
        Grpc::new(Codec::default()).max_decoding_message_size(self.message_bytes_max)
    }

    async fn unary<In, Out, F>(self, serve: impl FnOnce(In) -> F + Send) -> Response
    where
        In: Message + Default + 'static,
        Out: Message + 'static,
        F: Future<Output = Result<Out, ApiError>> + Send,
    {
        let handler =
            once(|input| async move { Ok::<_, Status>(tonic::Response::new(serve(single(input).await?).await?)) });
        self.grpc().client_streaming(tower::service_fn(handler), self.request).await
    }

    async fn replies<In, Out, S, F>(self, serve: impl FnOnce(In) -> F + Send) -> Response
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

    /// A request that cannot be read ends the call with the reason.
    async fn duplex<In, Out, S, F>(self, serve: impl FnOnce(BoxStream<'static, In>) -> F + Send) -> Response
    where
        In: Message + Default + 'static,
        Out: Message + 'static,
        S: Stream<Item = Result<Out, ApiError>> + Send + 'static,
        F: Future<Output = Result<S, ApiError>> + Send,
    {
        let handler = once(|input: Streaming<In>| async move {
            let failure = Arc::new(Mutex::new(None));
            let noted = failure.clone();
            let requests = input.scan((), move |(), message| {
                std::future::ready(message.map_err(|status| *noted.lock() = Some(as_etcd_says(status))).ok())
            });
            let mut responses = Box::pin(serve(requests.boxed()).await?.map_err(Status::from));
            Ok::<_, Status>(tonic::Response::new(futures_util::stream::poll_fn(move |context| {
                match responses.poll_next_unpin(context) {
                    response @ std::task::Poll::Ready(Some(_)) => response,
                    waiting => failure.lock().take().map_or(waiting, |status| Some(Err(status)).into()),
                }
            })))
        });
        self.grpc().streaming(tower::service_fn(handler), self.request).await
    }
}

async fn single<In>(mut input: Streaming<In>) -> Result<In, Status> {
    let message = input.message().await.map_err(as_etcd_says)?;
    // Reading to the end keeps HTTP/2 from resetting a stream that is merely unfinished.
    match (message, input.message().await.map_err(as_etcd_says)?) {
        (Some(message), None) => Ok(message),
        _ => Err(Status::internal("grpc: a unary call takes exactly one request")),
    }
}

/// Clients know an oversized message by another code and text than tonic's.
fn as_etcd_says(status: Status) -> Status {
    let numbers: Vec<&str> = status.message().split(' ').filter(|word| word.parse::<usize>().is_ok()).collect();
    match (status.code(), numbers.as_slice()) {
        (Code::OutOfRange, [size, limit]) => {
            Status::resource_exhausted(format!("grpc: received message larger than max ({size} vs. {limit})"))
        }
        _ => status,
    }
}
