//! The metrics of clients' calls, under the names and labels of Go's gRPC metrics.

use std::sync::Arc;

use quorate_node::cluster::meters::{API_VERSIONS, CallMeter, STATUS_CODES};

use super::page::Page;
use crate::grpc::server::catalog::{CallKind, Listing, METHODS};

const CODE_NAMES: [&str; STATUS_CODES] = [
    "OK",
    "Canceled",
    "Unknown",
    "InvalidArgument",
    "DeadlineExceeded",
    "NotFound",
    "AlreadyExists",
    "PermissionDenied",
    "ResourceExhausted",
    "FailedPrecondition",
    "Aborted",
    "OutOfRange",
    "Unimplemented",
    "Internal",
    "Unavailable",
    "DataLoss",
    "Unauthenticated",
];

pub fn write(page: &mut Page, meters: &[Arc<CallMeter>]) {
    let methods: Vec<_> = METHODS.iter().map(labels).zip(meters).collect();
    page.counter("grpc_server_started_total", "Calls begun, over gRPC or the JSON gateway.");
    methods.iter().for_each(|(labels, meter)| page.labelled(labels, meter.started.get()));

    // Zeros are written too, since `rate()` misses the first errors of a series that begins with them.
    page.counter("grpc_server_handled_total", "Calls ended, by status.");
    for (labels, meter) in &methods {
        for (code, handled) in CODE_NAMES.iter().zip(&meter.handled) {
            page.labelled(&format!("grpc_code=\"{code}\",{labels}"), handled.get());
        }
    }

    page.histogram("grpc_server_handling_seconds", "Time from the start of a call to its status.");
    let used = methods.iter().filter(|(_, meter)| meter.started.get() > 0);
    used.for_each(|(labels, meter)| page.times(labels, &meter.handling_times));

    page.counter(
        "etcd_server_client_requests_total",
        "Calls begun, by the version of etcd's API that the client names.",
    );
    for (kind, is_unary) in [("unary", true), ("stream", false)] {
        let of_kind = METHODS.iter().zip(meters).filter(|(listing, _)| (listing.shape == CallKind::Unary) == is_unary);
        for minor in 0..=API_VERSIONS {
            let calls: u64 = of_kind.clone().map(|(_, meter)| meter.by_api_version[minor].get()).sum();
            let version = if minor < API_VERSIONS { format!("3.{minor}") } else { "unknown".to_owned() };
            if calls > 0 || minor == API_VERSIONS {
                page.labelled(&format!("client_api_version=\"{version}\",type=\"{kind}\""), calls);
            }
        }
    }

    page.counter("etcd_network_client_grpc_received_bytes_total", "Bytes of gRPC messages from clients.")
        .value(meters.iter().map(|meter| meter.received_bytes.get()).sum::<u64>());
    page.counter("etcd_network_client_grpc_sent_bytes_total", "Bytes of gRPC messages to clients.")
        .value(meters.iter().map(|meter| meter.sent_bytes.get()).sum::<u64>());
}

fn labels(listing: &Listing) -> String {
    let (service, method) = listing.path.trim_start_matches('/').split_once('/').unwrap_or_default();
    let kind = match listing.shape {
        CallKind::Unary => "unary",
        CallKind::Replies => "server_stream",
        CallKind::Duplex => "bidi_stream",
    };
    format!("grpc_method=\"{method}\",grpc_service=\"{service}\",grpc_type=\"{kind}\"")
}
