//! The gRPC code that is shared by the peer port and the client API.

pub mod codec;
pub mod framing;

use std::error::Error;

use bytes::Bytes;
use futures_util::StreamExt;
use http_body::Frame;
use http_body_util::{BodyStream, StreamBody};
use tonic::Status;
use tonic::body::Body;

use self::framing::MessageBoundaries;
use crate::listener::{RequestStalled, Response};

/// Describes a status by its root cause, which tonic's own message often leaves out.
pub fn describe(status: &Status) -> String {
    status.source().map_or_else(|| status.message().escape_debug().to_string(), root_cause)
}

pub fn is_grpc<B>(request: &http::Request<B>) -> bool {
    request
        .headers()
        .get(http::header::CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

pub fn not_found<B>(request: &http::Request<B>) -> Response {
    if is_grpc(request) {
        return Status::unimplemented(format!("unknown method {}", request.uri().path())).into_http();
    }
    let mut response = Response::default();
    *response.status_mut() = http::StatusCode::NOT_FOUND;
    response
}

pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&cause| cause.source()).last().unwrap_or(error).to_string()
}

/// Wraps a request body so that the stall timeout applies only in the middle of a message, and not between messages.
pub fn allow_idle_between_messages(body: impl http_body::Body<Data = Bytes, Error = Status> + Send + 'static) -> Body {
    let mut gauge = MessageBoundaries::default();
    Body::new(StreamBody::new(BodyStream::new(body).filter(move |frame| {
        frame.as_ref().ok().and_then(Frame::data_ref).inspect(|data| gauge.pass(data));
        std::future::ready(!gauge.is_between_messages() || !frame.as_ref().is_err_and(RequestStalled::caused))
    })))
}
