//! Carries a client's calls over gRPC.

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt};
use http::uri::PathAndQuery;
use parking_lot::Mutex;
use quorate_host::grpc::codec::Raw;
use quorate_host::grpc::root_cause;
use quorate_log::url::Url;
use quorate_remote::link::{CallMetadata, Failure, Link, Responses};
use quorate_rt::reservation::{Direction, Reservation, Usage};
use quorate_state::methods;
use tonic::Status;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::metadata::MetadataValue;

use super::announced;
use super::connection::{Dialer, Http2Connection};
use crate::grpc::status_of;

const CONNECTIONS_MAX: usize = 128;

/// The `Link` for gRPC. It keeps a connection to each server that it has called.
pub struct GrpcLink {
    dialer: Dialer,
    connections: Mutex<BTreeMap<String, Arc<Http2Connection>>>,
    /// The limit on the total size of the responses that are being read.
    reading_bytes_max: Option<usize>,
    usage: Usage,
}

impl GrpcLink {
    pub fn new(dialer: Dialer, reading_bytes_max: Option<usize>) -> Arc<Self> {
        Arc::new(Self { dialer, connections: Mutex::default(), reading_bytes_max, usage: Usage::default() })
    }
}

impl Link for GrpcLink {
    fn call(&self, server: &Url, head: CallMetadata, requests: BoxStream<'static, Bytes>) -> Responses {
        let mut connections = self.connections.lock();
        if connections.len() > CONNECTIONS_MAX {
            connections.clear();
        }
        let new_connection = || Arc::new(Http2Connection::new(server.clone(), None, self.dialer.clone()));
        let http2 = connections.entry(server.to_string()).or_insert_with(new_connection).clone();
        // Watches are exempt from the limit, since their events come in fragments.
        let bytes_max = self.reading_bytes_max.filter(|_| head.path != methods::WATCH.path);
        let reservation =
            bytes_max.map(|max| Reservation::new(Direction::Unsent, max, self.usage.clone(), Usage::default()));
        open(http2, head, requests, reservation).try_flatten_stream().map_err(failure_of).boxed()
    }
}

async fn open(
    http2: Arc<Http2Connection>,
    head: CallMetadata,
    requests: BoxStream<'static, Bytes>,
    mut reservation: Option<Reservation>,
) -> Result<tonic::Streaming<Bytes>, Status> {
    let mut request = tonic::Request::new(requests);
    if head.needs_leader {
        request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
    }
    if let Some(token) = head.token {
        let token = MetadataValue::try_from(&*token);
        let mut token = token.map_err(|_| status_of(quorate_state::error::ApiError::InvalidToken))?;
        token.set_sensitive(true);
        request.metadata_mut().insert("token", token);
    }
    let service = tower::service_fn(move |request| {
        let (http2, reservation) = (http2.clone(), reservation.take());
        let counted = |body| reservation.into_iter().fold(Body::new(body), announced::counted);
        async move { http2.send(request).await.map(|response| response.map(counted)) }
    });
    let mut grpc = Grpc::new(service).max_decoding_message_size(usize::MAX);
    Ok(grpc.streaming(request, PathAndQuery::from_static(head.path), Raw).await?.into_inner())
}

/// Classifies a status as the server's answer or a local failure. Only a status made on this side has a source.
fn failure_of(status: Status) -> Failure {
    let ours = std::iter::successors(status.source(), |&cause| cause.source()).find_map(|cause| cause.downcast_ref());
    match (ours, status.source()) {
        (Some(failure), _) => Failure::clone(failure),
        (None, Some(cause)) => Failure::Broken(root_cause(cause)),
        (None, None) => Failure::Status { code: status.code().into(), message: status.message().to_owned() },
    }
}
