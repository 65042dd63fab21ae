//! `/metrics` of a proxy.

use http::StatusCode;
use quorate_host::listener::Response;

use super::grpc::ProxyServer;
use crate::http::metrics::page::Page;
use crate::http::metrics::{CONTENT_TYPE, calls, process};
use crate::http::reply;

pub fn page(proxy_server: &ProxyServer) -> Response {
    let (mut page, stats) = (Page::default(), proxy_server.proxy.stats());
    let coalescing = stats.watches - stats.parked - stats.feeds;
    page.gauge("etcd_grpc_proxy_watchers_coalescing_total", "Watches that use another's watch on the cluster.")
        .value(coalescing);
    page.counter("etcd_grpc_proxy_events_coalescing_total", "Events sent that the cluster did not have to send again.")
        .value(stats.events_shared);
    page.gauge("quorate_proxy_watch_streams", "Clients' watch streams.").value(stats.streams);
    page.gauge("quorate_proxy_watches", "Clients' watches.").value(stats.watches);
    page.gauge("quorate_proxy_slow_watches", "Watches that wait for their client to read.").value(stats.parked);
    page.gauge("quorate_proxy_cluster_watches", "The proxy's own watches on the cluster.").value(stats.feeds);
    calls::write(&mut page, &proxy_server.meters);
    process::write(&mut page);
    reply::whole(StatusCode::OK, CONTENT_TYPE, page.text)
}
