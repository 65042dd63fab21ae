//! Everything on a client or metrics port: gRPC is passed on, and the rest is served here.

mod console;
pub mod embedder_routes;
mod gateway;
mod guard;
mod metrics;
mod probes;
mod profile;
pub mod proxy;
mod reply;

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::{ALLOW, ORIGIN};
use http::{HeaderValue, Method, StatusCode, Version};

pub use self::gateway::routes as gateway_routes;
use super::grpc;
use super::listener::{Request, Response};
use super::runtime::Tokio;
use crate::node::Node;
use crate::node::health::{LIVENESS, READINESS};

#[derive(Clone, Debug)]
pub struct Settings {
    /// The origins whose pages may send requests, or `*`.
    pub cors: Vec<String>,
    /// The names by which a plaintext port may be addressed, or `*`.
    pub host_whitelist: Vec<String>,
    pub gateway: bool,
    pub console: bool,
    pub pprof: bool,
    pub embedder_routes: Vec<embedder_routes::EmbedderRoute>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            cors: Vec::new(),
            host_whitelist: Vec::new(),
            gateway: true,
            console: true,
            pprof: false,
            embedder_routes: Vec::new(),
        }
    }
}

/// The kind of port that a request came in on.
#[derive(Clone, Copy, Debug)]
pub struct Surface {
    pub tls: bool,
    pub loopback: bool,
    pub metrics_only: bool,
}

pub fn handle(
    node: Node<Tokio>,
    settings: Arc<Settings>,
    surface: Surface,
    request: Request,
) -> BoxFuture<'static, Response> {
    // No browser speaks HTTP/2 without TLS, or posts without an origin, so this skips no check that could apply to one.
    let from_grpc_client =
        request.version() == Version::HTTP_2 && grpc::is_grpc(&request) && !request.headers().contains_key(ORIGIN);
    if from_grpc_client && !surface.metrics_only {
        return grpc::server::handle(node, request);
    }
    async move {
        let origin = match guard::admit(&settings, surface, &request) {
            Ok(origin) => origin,
            Err(refusal) => return reply::text(refusal.status(), format!("quorate: {refusal}\n")),
        };
        let mut response = route(node, &settings, surface, request).await;
        guard::share_with(origin, response.headers_mut());
        response
    }
    .boxed()
}

async fn route(node: Node<Tokio>, settings: &Settings, surface: Surface, request: Request) -> Response {
    if request.method() == Method::OPTIONS {
        return Response::default();
    }
    if grpc::is_grpc(&request) {
        return if surface.metrics_only {
            grpc::not_found(&request)
        } else {
            grpc::server::handle(node, request).await
        };
    }
    let uri = request.uri().clone();
    let path = uri.path().strip_prefix('/').unwrap_or_default();
    let (first, rest) = path.split_once('/').map_or((path, None), |(first, rest)| (first, Some(rest)));
    let query = Query(uri.query().unwrap_or_default());
    let reads = matches!(*request.method(), Method::GET | Method::HEAD);
    match (first, rest) {
        ("v3" | "v3beta" | "ui", _) if surface.metrics_only => not_found(),
        ("v3" | "v3beta", Some(route)) if settings.gateway => gateway::serve(node, route, request).await,
        ("v3" | "v3beta", Some(_)) => {
            reply::text(StatusCode::NOT_FOUND, "quorate: the JSON gateway is off; see --enable-grpc-gateway\n")
        }
        ("health" | "version" | "metrics", None) | ("livez" | "readyz" | "ui", _) if !reads => {
            let mut response = reply::text(StatusCode::METHOD_NOT_ALLOWED, "Method Not Allowed\n");
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            response
        }
        ("ui", name) if settings.console && settings.gateway => console::serve(name),
        ("ui", _) => reply::text(
            StatusCode::NOT_FOUND,
            "quorate: the console is off; it needs --enable-console and --enable-grpc-gateway\n",
        ),
        ("health", None) => probes::health(&node, query).await,
        ("livez", only) => probes::checks(&node, LIVENESS, only, query).await,
        ("readyz", only) => probes::checks(&node, READINESS, only, query).await,
        ("version", None) => probes::version(),
        ("metrics", None) => metrics::page(node).await,
        ("debug", Some("pprof/profile")) if settings.pprof && reads && !surface.metrics_only => {
            profile::cpu(node.stopping(), query).await
        }
        ("debug", Some(rest)) if rest.starts_with("pprof") => reply::text(
            StatusCode::NOT_FOUND,
            "quorate: the only profile is GET /debug/pprof/profile, on a client port with --enable-pprof\n",
        ),
        _ => match settings
            .embedder_routes
            .iter()
            .filter(|embedder_route| embedder_route.covers(uri.path()))
            .max_by_key(|embedder_route| embedder_route.path.len())
        {
            Some(embedder_route) if !surface.metrics_only => embedder_route.serve(&node, request).await,
            _ => not_found(),
        },
    }
}

fn not_found() -> Response {
    reply::text(StatusCode::NOT_FOUND, "404 page not found\n")
}

/// The words that mean something here need no escapes, so none are decoded.
#[derive(Clone, Copy)]
struct Query<'a>(&'a str);

impl<'a> Query<'a> {
    fn values(self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let pairs = self.0.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        pairs.filter_map(move |(key, value)| (key == name).then_some(value))
    }
}
