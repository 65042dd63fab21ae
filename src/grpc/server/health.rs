//! gRPC's standard health service. It reports liveness, for the server as a whole.

use futures_util::{FutureExt, StreamExt, stream};
use quorate_host::listener::Response;
use quorate_host::runtime::Tokio;
use quorate_node::Node;
use quorate_node::cluster::health::Check;
use quorate_remote::proxy::Proxy;
use quorate_state::error::ApiError;
use tonic::Status;

use super::call::{Call, Request};

pub const CHECK: &str = "/grpc.health.v1.Health/Check";
pub const WATCH: &str = "/grpc.health.v1.Health/Watch";

/// The request is one string in field 1, and the response one number in field 1. prost encodes these types just so.
type Service = String;
type ServingStatus = i32;

pub const SERVING: ServingStatus = 1;
const NOT_SERVING: ServingStatus = 2;
const SERVICE_UNKNOWN: ServingStatus = 3;

const REQUEST_BYTES_MAX: usize = 4 << 10;

/// The server whose health is reported: a member or a proxy.
pub trait Subject: Send + Sync + 'static {
    fn is_live(&self) -> impl Future<Output = bool> + Send;
    fn stopped(&self) -> impl Future<Output = ApiError> + Send;
}

impl Subject for Node<Tokio> {
    async fn is_live(&self) -> bool {
        self.health.check(Check::Running).await.is_ok()
    }

    async fn stopped(&self) -> ApiError {
        self.member.stopping().await
    }
}

impl Subject for Proxy<Tokio> {
    async fn is_live(&self) -> bool {
        true
    }

    async fn stopped(&self) -> ApiError {
        self.stopping().await;
        ApiError::Stopped
    }
}

async fn status(subject: &impl Subject) -> ServingStatus {
    if subject.is_live().await && subject.stopped().now_or_never().is_none() { SERVING } else { NOT_SERVING }
}

pub async fn check(subject: impl Subject, request: Request) -> Response {
    let call = Call::new(request, REQUEST_BYTES_MAX);
    call.unary(move |service: Service| async move {
        if service.is_empty() { Ok(status(&subject).await) } else { Err(Status::not_found("unknown service")) }
    })
    .await
}

pub async fn watch(subject: impl Subject, request: Request) -> Response {
    let call = Call::new(request, REQUEST_BYTES_MAX);
    call.replies(move |service: Service| async move {
        let first = if service.is_empty() { status(&subject).await } else { SERVICE_UNKNOWN };
        let last = (first == SERVING).then_some(Ok(NOT_SERVING));
        let end = async move { stream::iter(last.into_iter().chain([Err(subject.stopped().await)])) };
        Ok(stream::iter([Ok(first)]).chain(end.flatten_stream()))
    })
    .await
}
