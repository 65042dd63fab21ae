//! Hands gRPC calls to the proxy, with their messages still encoded.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{BoxFuture, ready};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::{Status, Streaming};

use super::catalog::{self, METHODS, Shape};
use super::codec::Raw;
use super::metering::{self, OpenCall};
use super::server::{ending_on_bad_request, once};
use super::{health, not_found};
use crate::adapters::caller::caller_of;
use crate::adapters::listener::{Request, Response};
use crate::adapters::runtime::Tokio;
use crate::node::meters::CallMeter;
use crate::remote::link::{Failure, Head};
use crate::remote::proxy::Proxy;

/// What all of a proxy's connections share.
pub struct Front {
    pub proxy: Proxy<Tokio>,
    pub meters: Vec<Arc<CallMeter>>,
    request_bytes_max: usize,
}

impl Front {
    pub fn new(proxy: Proxy<Tokio>, request_bytes_max: usize) -> Arc<Self> {
        Arc::new(Self { proxy, meters: METHODS.iter().map(|_| Arc::default()).collect(), request_bytes_max })
    }

    pub fn handle_grpc(&self, request: Request) -> BoxFuture<'static, Response> {
        let (proxy, request) = (self.proxy.clone(), request.map(Body::new));
        let Some(position) = catalog::position(request.uri().path()) else {
            return match request.uri().path() {
                health::CHECK => health::check(proxy, request).boxed(),
                health::WATCH => health::watch(proxy, request).boxed(),
                _ => ready(not_found(&request)).boxed(),
            };
        };
        let caller = caller_of(&request);
        let token = caller.token.map(|token| token.0.into());
        let head = Head { path: METHODS[position].path, token, needs_leader: caller.needs_leader };
        let mut grpc = Grpc::new(Raw).max_decoding_message_size(self.request_bytes_max);
        let handler = once(async move |input: Streaming<Bytes>| {
            let (requests, guard) = ending_on_bad_request(input);
            let mut responses = guard.around(proxy.call(head, requests).map_err(status_of));
            // Some clients wait for the headers before they send on a stream. Others retry only if none came.
            let first = if METHODS[position].shape == Shape::Duplex { None } else { responses.try_next().await? };
            Ok::<_, Status>(tonic::Response::new(futures_util::stream::iter(first.map(Ok)).chain(responses)))
        });
        let serve = |request| async move { grpc.streaming(tower::service_fn(handler), request).await };
        metering::measure(OpenCall::begin(self.meters[position].clone()), request, serve)
    }
}

fn status_of(failure: Failure) -> Status {
    match failure {
        Failure::Status { code, message } => Status::new(code.into(), message),
        Failure::NotSent(cause) => Status::unavailable(format!("quorate: the proxy has sent nothing: {cause}")),
        Failure::Broken(cause) => Status::unavailable(format!("quorate: the proxy has lost its member: {cause}")),
    }
}
