//! The etcd v3 API over gRPC.

pub(super) mod announced;
mod arriving;
mod call;
pub(super) mod catalog;
pub mod channel;
pub mod codec;
pub(super) mod framing;
mod gzip;
mod health;
pub(super) mod items;
pub mod link;
mod metering;
pub mod pipe;
pub mod proxy;
mod replay;
pub mod server;
mod terms;
mod unary;
mod watch;

use std::error::Error;

use tonic::Status;

pub(super) use self::arriving::silent_between_messages;
use super::listener::Response;
use crate::core::error::ApiError;
pub use crate::core::methods;

impl From<ApiError> for Status {
    fn from(error: ApiError) -> Self {
        Status::new((error.code() as i32).into(), error.to_string())
    }
}

/// The root cause, which tonic's own message often leaves out.
pub fn describe(status: &Status) -> String {
    status.source().map_or_else(|| status.message().escape_debug().to_string(), pipe::root_cause)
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
