//! The routes of a program that embeds a member.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::StatusCode;
use http_body_util::{BodyExt, Full, Limited};
use tonic::body::Body;

use super::reply;
use crate::adapters::listener::{Request, Response};

/// The first parts of the paths that a member serves, or may come to.
pub const RESERVED: [&str; 10] =
    ["v2", "v3", "v3beta", "ui", "health", "livez", "readyz", "version", "metrics", "debug"];

type Handler = dyn Fn(http::Request<Bytes>) -> BoxFuture<'static, http::Response<Bytes>> + Send + Sync;

#[derive(Clone)]
pub struct GuestRoute {
    /// It serves this path, and all below it.
    pub path: String,
    pub handler: Arc<Handler>,
}

impl std::fmt::Debug for GuestRoute {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("GuestRoute").field(&self.path).finish()
    }
}

impl GuestRoute {
    pub fn covers(&self, path: &str) -> bool {
        path.strip_prefix(self.path.trim_end_matches('/')).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    pub async fn serve(&self, request: Request, body_bytes_max: usize) -> Response {
        let (head, body) = request.into_parts();
        let Ok(body) = Limited::new(body, body_bytes_max).collect().await else {
            return reply::text(
                StatusCode::PAYLOAD_TOO_LARGE,
                "quorate: the body is cut short, or beyond --max-request-bytes\n",
            );
        };
        (self.handler)(http::Request::from_parts(head, body.to_bytes())).await.map(|body| Body::new(Full::new(body)))
    }
}
