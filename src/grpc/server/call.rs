//! Serves a call through tonic. It is used for streaming methods, and for those outside the member's method table.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use prost::Message;
use quorate_host::grpc::codec::Codec;
use quorate_host::listener::Response;
use quorate_state::error::ApiError;
use quorate_state::watch::ResponsePiece;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::{Code, Status, Streaming};

use super::checked::Checked;
use super::{limits, watch};
use crate::grpc::status_of;

pub(crate) type Request = http::Request<Body>;

pub(crate) struct Call {
    request: Request,
    message_bytes_max: usize,
}

/// Lets a handler that runs once stand in for tonic's reusable services.
pub(crate) fn once<In, F>(handler: impl FnOnce(Streaming<In>) -> F) -> impl FnMut(tonic::Request<Streaming<In>>) -> F {
    let mut handler = Some(handler);
    move |request| handler.take().expect("tonic calls a service once for a request")(request.into_inner())
}

impl Call {
    pub(crate) fn new(request: Request, message_bytes_max: usize) -> Self {
        Self { request, message_bytes_max }
    }

    fn grpc<Out: Message + 'static, In: Message + Default + 'static>(&self) -> Grpc<Checked<Codec<Out, In>>> {
        Grpc::new(Checked::new(Codec::default(), self.request.uri().path()))
            .max_decoding_message_size(self.message_bytes_max)
    }

    pub(crate) async fn unary<In, Out, E, F>(self, serve: impl FnOnce(In) -> F + Send) -> Response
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

    pub(crate) async fn replies<In, Out, S, F>(self, serve: impl FnOnce(In) -> F + Send) -> Response
    where
        In: Message + Default + 'static,
        Out: Message + 'static,
        S: Stream<Item = Result<Out, ApiError>> + Send + 'static,
        F: Future<Output = Result<S, ApiError>> + Send,
    {
        let handler = once(|input| async move {
            Ok::<_, Status>(tonic::Response::new(
                serve(single(input).await?).await.map_err(status_of)?.map_err(status_of),
            ))
        });
        self.grpc().streaming(tower::service_fn(handler), self.request).await
    }

    pub(crate) async fn duplex<In, Out, S, F>(self, serve: impl FnOnce(BoxStream<'static, In>) -> F + Send) -> Response
    where
        In: Message + Default + 'static,
        Out: Message + 'static,
        S: Stream<Item = Result<Out, ApiError>> + Send + 'static,
        F: Future<Output = Result<S, ApiError>> + Send,
    {
        let handler = once(|input: Streaming<In>| async move {
            let (requests, guard) = ending_on_bad_request(input);
            let responses = Box::pin(serve(requests).await.map_err(status_of)?.map_err(status_of));
            Ok::<_, Status>(tonic::Response::new(guard.around(responses)))
        });
        self.grpc().streaming(tower::service_fn(handler), self.request).await
    }

    /// Like [`duplex`](Self::duplex), but tonic only decodes the requests, and `watch::body` encodes the responses.
    pub(crate) async fn watch<In, S, F>(self, serve: impl FnOnce(BoxStream<'static, In>) -> F + Send) -> Response
    where
        In: Message + Default + 'static,
        S: Stream<Item = Result<ResponsePiece, ApiError>> + Send + Unpin + 'static,
        F: Future<Output = Result<S, ApiError>> + Send,
    {
        let mut body = None;
        let slot = &mut body;
        let handler = once(|input: Streaming<In>| async move {
            let (requests, guard) = ending_on_bad_request(input);
            *slot = Some(watch::body(guard.around(serve(requests).await.map_err(status_of)?.map_err(status_of))));
            Ok::<_, Status>(tonic::Response::new(futures_util::stream::empty::<Result<(), Status>>()))
        });
        let response = self.grpc().streaming(tower::service_fn(handler), self.request).await;
        response.map(|refusal| body.unwrap_or(refusal))
    }
}

/// Holds the error that ended a call's request stream early, if any did.
#[derive(Clone, Default)]
pub(crate) struct BadRequest(Arc<Mutex<Option<Status>>>);

pub(crate) fn ending_on_bad_request<In: Send + 'static>(input: Streaming<In>) -> (BoxStream<'static, In>, BadRequest) {
    let failure = BadRequest::default();
    let noted = failure.clone();
    let requests = input.scan((), move |(), message| {
        std::future::ready(message.map_err(|status| *noted.0.lock() = Some(with_etcd_size_error(status))).ok())
    });
    (requests.boxed(), failure)
}

impl BadRequest {
    /// Wraps `responses`, so that a bad request ends the call with its error after the responses that are ready.
    pub(crate) fn around<Out>(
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
    let message = input.message().await.map_err(with_etcd_size_error)?;
    // Reading to the end keeps HTTP/2 from resetting a stream that is merely unfinished.
    match (message, input.message().await.map_err(with_etcd_size_error)?) {
        (Some(message), None) => Ok(message),
        _ => Err(limits::not_one_request()),
    }
}

/// Rewrites tonic's error for an oversized message to the code and text that etcd's clients expect.
fn with_etcd_size_error(status: Status) -> Status {
    let numbers: Vec<&str> = status.message().split(' ').filter(|word| word.parse::<usize>().is_ok()).collect();
    match (status.code(), numbers.as_slice()) {
        (Code::OutOfRange, [size, limit]) => limits::too_large(size, limit),
        _ => status,
    }
}
