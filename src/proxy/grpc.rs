//! Hands gRPC calls to the proxy, with their messages still encoded.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{BoxFuture, ready};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use http_body::Frame;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use quorate_host::grpc::codec::Raw;
use quorate_host::grpc::not_found;
use quorate_host::listener::{Request, Response};
use quorate_host::runtime::Tokio;
use quorate_log::memory::budgets::Budgets;
use quorate_node::cluster::meters::CallMeter;
use quorate_remote::NOT_PASSED_ON;
use quorate_remote::link::{CallMetadata, Failure};
use quorate_remote::proxy::Proxy;
use quorate_rt::reservation::{Direction, Reservation, UNCOUNTED_BYTES, Usage};
use quorate_state::error::ApiError;
use quorate_state::methods;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::{Status, Streaming};

use crate::grpc::server::call::{ending_on_bad_request, once};
use crate::grpc::server::caller::caller_of;
use crate::grpc::server::catalog::{CallKind, METHODS};
use crate::grpc::server::checked::Checked;
use crate::grpc::server::gzip::Gzip;
use crate::grpc::server::metering::OpenCall;
use crate::grpc::server::options::CallOptions;
use crate::grpc::server::{arriving, catalog, health, metering, watch};

/// What all of a proxy's connections share.
pub struct ProxyServer {
    pub proxy: Proxy<Tokio>,
    pub meters: Vec<Arc<CallMeter>>,
    request_bytes_max: usize,
    /// The memory budget for requests in flight, and separately for responses that clients have yet to read.
    held_bytes_max: usize,
    usage: Usage,
}

impl ProxyServer {
    pub fn new(proxy: Proxy<Tokio>, request_bytes_max: usize, budgets: Budgets) -> Arc<Self> {
        Arc::new(Self {
            proxy,
            meters: METHODS.iter().map(|_| Arc::default()).collect(),
            request_bytes_max,
            held_bytes_max: budgets.unsent_bytes().max(budgets.arriving_bytes(request_bytes_max)),
            usage: Usage::default(),
        })
    }

    pub fn handle_grpc(&self, connection: Usage, request: Request) -> BoxFuture<'static, Response> {
        let (position, mut request) = (catalog::position(request.uri().path()), request.map(Body::new));
        let (all, held_bytes_max) = (self.usage.clone(), self.held_bytes_max);
        let reservation = move |direction| Reservation::new(direction, held_bytes_max, all.clone(), connection.clone());
        let method = position.map(|position| (&METHODS[position], &*self.meters[position]));
        let gzip = || Gzip { message_bytes_max: self.request_bytes_max, reservation: Arc::new(reservation.clone()) };
        match CallOptions::take(&mut request, method, gzip) {
            Ok(call_options) => call_options.apply(self.dispatch(position, request, reservation)),
            Err(refusal) => ready(refusal.into_http()).boxed(),
        }
    }

    fn dispatch(
        &self,
        position: Option<usize>,
        request: http::Request<Body>,
        reservation: impl Fn(Direction) -> Reservation + Send + 'static,
    ) -> BoxFuture<'static, Response> {
        let proxy = self.proxy.clone();
        let Some(position) = position else {
            return match request.uri().path() {
                health::CHECK => health::check(proxy, request).boxed(),
                health::WATCH => health::watch(proxy, request).boxed(),
                _ => ready(not_found(&request)).boxed(),
            };
        };
        let caller = caller_of(&request, None);
        let token = caller.token.map(|token| token.0.into());
        let head = CallMetadata { path: METHODS[position].path, token, needs_leader: caller.needs_leader };
        let mut grpc = Grpc::new(Checked::new(Raw, head.path)).max_decoding_message_size(self.request_bytes_max);
        let watch_body = Arc::<Mutex<Option<Body>>>::default();
        let slot = watch_body.clone();
        let handler = once(async move |input: Streaming<Bytes>| {
            let (requests, guard) = ending_on_bad_request(input);
            if head.path == methods::WATCH.path {
                *slot.lock() = Some(watch::body(guard.around(proxy.watch(head, requests).map_err(status_of))));
                return Ok(tonic::Response::new(futures_util::stream::empty().boxed()));
            }
            let mut responses = guard.around(proxy.call(head, requests).map_err(status_of));
            // Duplex clients may wait for the headers before they send. Other clients retry only if no headers came, so
            // theirs wait for the first response.
            let first = if METHODS[position].shape == CallKind::Duplex { None } else { responses.try_next().await? };
            Ok::<_, Status>(tonic::Response::new(futures_util::stream::iter(first.map(Ok)).chain(responses).boxed()))
        });
        let serve = move |request: http::Request<Body>| async move {
            let request = request.map(|body| arriving::counted(body, reservation(Direction::Arriving)));
            // Duplex responses need no reservation: the proxy's watch hub bounds watches, and renewals are small.
            if METHODS[position].shape == CallKind::Duplex {
                let response = grpc.streaming(tower::service_fn(handler), request).await;
                return response.map(|body| watch_body.lock().take().unwrap_or(body));
            }
            let response = grpc.streaming(tower::service_fn(handler), request).await;
            response.map(|body| unsent(body, move || reservation(Direction::Unsent)))
        };
        metering::measure(OpenCall::begin(self.meters[position].clone()), request, serve)
    }
}

/// Reserves memory for each large response. One that does not fit is replaced by trailers with an error.
fn unsent(body: Body, reservation: impl Fn() -> Reservation + Send + 'static) -> Body {
    if http_body::Body::is_end_stream(&body) {
        return body;
    }
    Body::new(body.map_frame(move |frame| match frame.into_data() {
        Ok(data) if data.len() > UNCOUNTED_BYTES => {
            let mut reservation = reservation();
            match reservation.grow_to(data.len()) {
                Ok(()) => Frame::data(reservation.around(data)),
                Err(_) => Frame::trailers(
                    crate::grpc::status_of(ApiError::ResponseDropped).into_http::<()>().into_parts().0.headers,
                ),
            }
        }
        Ok(data) => Frame::data(data),
        Err(trailers) => trailers,
    }))
}

fn status_of(failure: Failure) -> Status {
    match failure {
        Failure::Status { code, message } => Status::new(code.into(), message),
        Failure::NotSent(cause) => Status::unavailable(format!("{NOT_PASSED_ON}{cause}")),
        Failure::Broken(cause) => Status::unavailable(format!("quorate: the proxy has lost its member: {cause}")),
    }
}
