//! gRPC's standard health service. It reports liveness, for the server as a whole.

use futures_util::{FutureExt, StreamExt, stream};
use tonic::Status;

use super::server::{Call, Request};
use crate::adapters::listener::Response;
use crate::adapters::runtime::Tokio;
use crate::node::Node;
use crate::node::health::Check;

pub const CHECK: &str = "/grpc.health.v1.Health/Check";
pub const WATCH: &str = "/grpc.health.v1.Health/Watch";

/// On the wire, the request is one string in field 1 and the response one number there, as prost encodes these types.
type Service = String;
type ServingStatus = i32;

const SERVING: ServingStatus = 1;
const NOT_SERVING: ServingStatus = 2;
const SERVICE_UNKNOWN: ServingStatus = 3;

async fn status(node: &Node<Tokio>) -> ServingStatus {
    let live = node.check(Check::Running).await.is_ok();
    if live && node.stopping().now_or_never().is_none() { SERVING } else { NOT_SERVING }
}

pub async fn check(node: Node<Tokio>, request: Request) -> Response {
    let call = Call::new(&node, request);
    call.unary(move |service: Service| async move {
        if service.is_empty() { Ok(status(&node).await) } else { Err(Status::not_found("unknown service")) }
    })
    .await
}

pub async fn watch(node: Node<Tokio>, request: Request) -> Response {
    let call = Call::new(&node, request);
    call.replies(move |service: Service| async move {
        let first = if service.is_empty() { status(&node).await } else { SERVICE_UNKNOWN };
        let last = (first == SERVING).then_some(Ok(NOT_SERVING));
        let end = node.stopping().map(move |stopped| stream::iter(last.into_iter().chain([Err(stopped)])));
        Ok(stream::iter([Ok(first)]).chain(end.flatten_stream()))
    })
    .await
}
