//! The routes of a program that embeds a member.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::future::BoxFuture;
use http::StatusCode;
use http_body_util::{BodyExt, Full, Limited};
use quorate_host::listener::{Request, RequestStalled, Response};
use quorate_host::runtime::Tokio;
use quorate_node::Node;
use quorate_rt::reservation::Direction;
use tonic::body::Body;

use super::reply;

type Handler = dyn Fn(http::Request<Bytes>) -> BoxFuture<'static, http::Response<Bytes>> + Send + Sync;

#[derive(Clone)]
pub struct EmbedderRoute {
    /// The route serves this path and all paths below it.
    pub path: String,
    pub handler: Arc<Handler>,
}

impl std::fmt::Debug for EmbedderRoute {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("EmbedderRoute").field(&self.path).finish()
    }
}

impl EmbedderRoute {
    pub fn covers(&self, path: &str) -> bool {
        path.strip_prefix(self.path.trim_end_matches('/')).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    pub async fn serve(&self, node: &Node<Tokio>, request: Request) -> Response {
        let (head, body) = request.into_parts();
        let (mut body, mut bytes) = (Limited::new(body, node.config().request_bytes_max), BytesMut::new());
        let mut reservation = node.reservation(Direction::Arriving);
        while let Some(frame) = body.frame().await {
            let frame = match frame {
                Ok(frame) => frame,
                Err(error) if error.downcast_ref().is_some_and(RequestStalled::caused) => {
                    return reply::text(StatusCode::REQUEST_TIMEOUT, format!("{RequestStalled}\n"));
                }
                Err(_) => {
                    let reason = "quorate: the body is cut short, or beyond --max-request-bytes\n";
                    return reply::text(StatusCode::PAYLOAD_TOO_LARGE, reason);
                }
            };
            bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
            if let Err(refusal) = reservation.grow_to(bytes.capacity()) {
                return reply::text(StatusCode::TOO_MANY_REQUESTS, format!("{refusal}\n"));
            }
        }
        (self.handler)(http::Request::from_parts(head, bytes.freeze())).await.map(|body| Body::new(Full::new(body)))
    }
}
