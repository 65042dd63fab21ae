//! A call of gRPC's standard health service.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::uri::PathAndQuery;
use prost::Message;
use quorate_host::grpc::codec::Raw;
use quorate_host::grpc::describe;
use quorate_host::tls::Connector;
use quorate_state::proto::consul::{Probe, Status};
use tonic::client::Grpc;

use super::{OUTPUT_BYTES_MAX, Outcome, server};
use crate::grpc::client::connection::{Dialer, Http2Connection};
use crate::grpc::server::health::{CHECK, SERVING};

pub async fn run(probe: &Probe, tls: &Arc<Connector>) -> Outcome {
    let (address, service) = probe.target.split_once('/').unwrap_or((&probe.target, ""));
    let tls_name = Some(probe.tls_server_name.as_str()).filter(|name| !name.is_empty());
    // The probe's own timeout covers connecting.
    let dialer = Dialer { tls: tls.clone(), timeout: Duration::MAX, ping: None };
    let connection = Arc::new(Http2Connection::new(server(address, probe.use_tls)?, tls_name, dialer));
    let sending = tower::service_fn(move |request| {
        let connection = connection.clone();
        async move { connection.send(request).await }
    });
    // The request is one string in field 1, and the response one number in field 1. prost encodes these types just so.
    let request = tonic::Request::new(Bytes::from(service.to_owned().encode_to_vec()));
    let mut grpc = Grpc::new(sending).max_decoding_message_size(OUTPUT_BYTES_MAX);
    let response = grpc.unary(request, PathAndQuery::from_static(CHECK), Raw).await;
    let response = response.map_err(|status| format!("{:?}: {}", status.code(), describe(&status)))?;
    Ok(match i32::decode(response.into_inner())? {
        SERVING => (Status::Passing, "success".to_owned()),
        other => (Status::Critical, format!("it is not serving (status {other})")),
    })
}
