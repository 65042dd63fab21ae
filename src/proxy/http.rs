//! Routes the requests on a proxy's ports: gRPC is passed on, and health and metrics are served here.

use std::sync::Arc;

use http::{Method, Version};
use quorate_host::listener::{Request, Response};
use quorate_rt::reservation::Usage;

use super::grpc::ProxyServer;
use super::metrics;
use crate::http::{ListenerKind, Query, Settings, decoded_path, guard, not_found, probes, profile, reply};

pub async fn handle(
    proxy_server: Arc<ProxyServer>,
    settings: Arc<Settings>,
    listener_kind: ListenerKind,
    usage: Usage,
    request: Request,
) -> Response {
    if let Err(refusal) = guard::admit(&settings, listener_kind, &request) {
        return reply::text(refusal.status(), "quorate: the proxy takes no requests from web pages\n");
    }
    if quorate_host::grpc::is_grpc(&request) {
        let is_served = request.version() == Version::HTTP_2 && !listener_kind.metrics_only;
        return if is_served {
            proxy_server.handle_grpc(usage, request).await
        } else {
            quorate_host::grpc::not_found(&request)
        };
    }
    let (uri, proxy) = (request.uri().clone(), &proxy_server.proxy);
    match &*decoded_path(&uri) {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => not_found(),
        "/health" => probes::verdict(proxy.check_health().await),
        "/proxy/health" => probes::verdict(if proxy.is_stopping() { Err("the proxy is stopping") } else { Ok(()) }),
        "/metrics" | "/proxy/metrics" => metrics::page(&proxy_server),
        "/debug/pprof/profile" if settings.pprof && !listener_kind.metrics_only => {
            profile::cpu(proxy.stopping(), Query::of(&uri)).await
        }
        _ => not_found(),
    }
}
