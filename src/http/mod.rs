//! Routes the requests on client and metrics ports: gRPC goes to the gRPC server, and the rest is served here.

mod console;
pub mod embedder_routes;
mod errors;
mod gateway;
pub(crate) mod guard;
pub(crate) mod metrics;
pub(crate) mod probes;
pub(crate) mod profile;
pub(crate) mod reply;

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::{ALLOW, ORIGIN};
use http::{HeaderValue, Method, StatusCode, Uri, Version};
use quorate_host::listener::{Request, Response};
use quorate_host::runtime::Tokio;
use quorate_node::Node;
use quorate_node::cluster::health::{LIVENESS, READINESS};

pub use self::gateway::routes as gateway_routes;
use crate::grpc;

#[derive(Clone, Copy)]
enum Route {
    Gateway,
    Console,
    ConsoleFile,
    Health,
    Liveness,
    Readiness,
    Version,
    Metrics,
    Profile,
    OtherProfile,
}

impl Route {
    /// Whether `--listen-metrics-urls` answers it too. Those ports may have weaker protection than the client ports.
    fn is_on_metrics_ports(self) -> bool {
        use Route::*;
        matches!(self, Health | Liveness | Readiness | Version | Metrics | Profile | OtherProfile)
    }
}

/// The member's own HTTP paths. `{*rest}` does not match an empty rest, so such paths have a line of their own.
const ROUTES: &[(&str, Route)] = &[
    ("/v3/", Route::Gateway),
    ("/v3/{*rest}", Route::Gateway),
    ("/v3beta/", Route::Gateway),
    ("/v3beta/{*rest}", Route::Gateway),
    ("/ui", Route::Console),
    ("/ui/", Route::ConsoleFile),
    ("/ui/{*rest}", Route::ConsoleFile),
    ("/health", Route::Health),
    ("/livez", Route::Liveness),
    ("/livez/{*rest}", Route::Liveness),
    ("/readyz", Route::Readiness),
    ("/readyz/{*rest}", Route::Readiness),
    ("/version", Route::Version),
    ("/metrics", Route::Metrics),
    ("/debug/pprof/profile", Route::Profile),
    ("/debug/pprof", Route::OtherProfile),
    ("/debug/pprof/", Route::OtherProfile),
    ("/debug/pprof/{*rest}", Route::OtherProfile),
];

static ROUTER: LazyLock<matchit::Router<Route>> = LazyLock::new(|| {
    let mut router = matchit::Router::new();
    ROUTES.iter().for_each(|&(path, route)| router.insert(path, route).expect("no two routes conflict"));
    router
});

/// Which HTTP features a port serves, and to which origins and hosts.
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
pub struct ListenerKind {
    pub tls: bool,
    pub loopback: bool,
    pub metrics_only: bool,
}

pub fn handle(
    node: Node<Tokio>,
    settings: Arc<Settings>,
    listener_kind: ListenerKind,
    request: Request,
) -> BoxFuture<'static, Response> {
    // No browser speaks HTTP/2 without TLS, or posts without an origin, so this skips no check that could apply to one.
    let from_grpc_client = request.version() == Version::HTTP_2
        && quorate_host::grpc::is_grpc(&request)
        && !request.headers().contains_key(ORIGIN);
    if from_grpc_client && !listener_kind.metrics_only {
        return grpc::server::handle(node, request);
    }
    async move {
        let origin = match guard::admit(&settings, listener_kind, &request) {
            Ok(origin) => origin,
            Err(refusal) => return reply::text(refusal.status(), format!("quorate: {refusal}\n")),
        };
        let mut response = route(node, &settings, listener_kind, request).await;
        guard::add_cors_headers(origin, response.headers_mut());
        response
    }
    .boxed()
}

async fn route(node: Node<Tokio>, settings: &Settings, listener_kind: ListenerKind, request: Request) -> Response {
    if request.method() == Method::OPTIONS {
        return Response::default();
    }
    if quorate_host::grpc::is_grpc(&request) {
        return if listener_kind.metrics_only {
            quorate_host::grpc::not_found(&request)
        } else {
            grpc::server::handle(node, request).await
        };
    }
    let uri = request.uri().clone();
    let (path, query) = (decoded_path(&uri), Query::of(&uri));
    let Ok(matched) = ROUTER.at(&path) else {
        let covering = settings.embedder_routes.iter().filter(|route| route.covers(&path));
        return match covering.max_by_key(|route| route.path.len()) {
            Some(route) if !listener_kind.metrics_only => route.serve(&node, request).await,
            // Consul's clients would take a 404 for a store with no keys.
            _ if path.starts_with("/v1/") => reply::text(
                StatusCode::NOT_IMPLEMENTED,
                "quorate: Consul's API is not on this port; see --listen-consul-urls\n",
            ),
            _ => not_found(),
        };
    };
    let (rest, reads) = (matched.params.get("rest"), matches!(*request.method(), Method::GET | Method::HEAD));
    match matched.value {
        route if listener_kind.metrics_only && !route.is_on_metrics_ports() => not_found(),
        Route::Gateway if settings.gateway => gateway::serve(node, rest.unwrap_or_default(), request).await,
        Route::Gateway => {
            reply::text(StatusCode::NOT_FOUND, "quorate: the JSON gateway is off; see --enable-grpc-gateway\n")
        }
        Route::Profile if settings.pprof && reads && !listener_kind.metrics_only => {
            profile::cpu(node.member.stopping(), query).await
        }
        Route::Profile | Route::OtherProfile => reply::text(
            StatusCode::NOT_FOUND,
            "quorate: the only profile is GET /debug/pprof/profile, on a client port with --enable-pprof\n",
        ),
        // Every route below this one is for GET and HEAD only.
        _ if !reads => {
            let mut response = reply::text(StatusCode::METHOD_NOT_ALLOWED, "Method Not Allowed\n");
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            response
        }
        Route::Console | Route::ConsoleFile if !(settings.console && settings.gateway) => reply::text(
            StatusCode::NOT_FOUND,
            "quorate: the console is off; it needs --enable-console and --enable-grpc-gateway\n",
        ),
        Route::Console => console::serve(None),
        Route::ConsoleFile => console::serve(Some(rest.unwrap_or_default())),
        Route::Health => probes::health(&node, query).await,
        Route::Liveness => probes::checks(&node, LIVENESS, rest, query).await,
        Route::Readiness => probes::checks(&node, READINESS, rest, query).await,
        Route::Version => probes::version(),
        Route::Metrics => metrics::page(node).await,
    }
}

/// Whether a path belongs to the member, now or possibly later, so that no embedder may route it.
pub(crate) fn is_reserved(path: &str) -> bool {
    let first_part = |path| str::split(path, '/').nth(1);
    ROUTES.iter().map(|&(own, _)| own).chain(["/v2"]).any(|own| first_part(own) == first_part(path))
}

pub(crate) fn not_found() -> Response {
    reply::text(StatusCode::NOT_FOUND, "404 page not found\n")
}

pub(crate) fn decoded_path(uri: &Uri) -> Cow<'_, str> {
    percent_encoding::percent_decode_str(uri.path()).decode_utf8_lossy()
}

/// A URL's query string.
#[derive(Clone, Copy)]
pub(crate) struct Query<'a>(&'a str);

impl<'a> Query<'a> {
    pub fn of(uri: &'a Uri) -> Self {
        Self(uri.query().unwrap_or_default())
    }

    fn values(self, name: &'a str) -> impl Iterator<Item = Cow<'a, str>> {
        form_urlencoded::parse(self.0.as_bytes()).filter_map(move |(key, value)| (key == name).then_some(value))
    }
}
