//! Refuses requests from web pages, unless the operator has allowed their origin.
//!
//! A page can post to any address, so withholding the response is not enough: the request must not run. A page can also
//! point its own name at this machine (DNS rebinding), and then its reads carry no origin, only that name as the host.
//!
//! The HTTP probe of a Consul check is alike: a stranger chooses the request, and a trusted address sends it.

use std::net::IpAddr;

use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN, HOST, ORIGIN, USER_AGENT,
    VARY,
};
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use quorate_host::grpc::is_grpc;
use quorate_host::listener::Request;

use super::{ListenerKind, Settings};

const ANY: &str = "*";
/// Every HTTP probe has this header, whatever its check says.
pub const PROBE_HEADER: HeaderName = HeaderName::from_static("quorate-probe");

/// Why a request was refused.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("requests from the origin {0:?} are refused; name it in --cors to allow them")]
    Origin(HeaderValue),
    #[error("requests for the host {0:?} are refused; name it in --host-whitelist, or use TLS")]
    Host(String),
    #[error("a health check may only make a plain GET or HEAD request here")]
    Probe,
}

impl Refusal {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Origin(_) | Self::Probe => StatusCode::FORBIDDEN,
            Self::Host(_) => StatusCode::MISDIRECTED_REQUEST,
        }
    }
}

/// Checks a request's `Host` and `Origin`. Returns the origin to allow in the CORS headers, if one is needed.
pub fn admit(
    settings: &Settings,
    listener_kind: ListenerKind,
    request: &Request,
) -> Result<Option<HeaderValue>, Refusal> {
    let only_reads = || matches!(*request.method(), Method::GET | Method::HEAD) && !is_grpc(request);
    if request.headers().contains_key(PROBE_HEADER) && !only_reads() {
        return Err(Refusal::Probe);
    }
    let host = host_of(request);
    if !accepts_host(&settings.host_whitelist, listener_kind, &host, request.headers()) {
        return Err(Refusal::Host(host));
    }
    match request.headers().get(ORIGIN).cloned() {
        Some(origin) if is_own_page(settings, listener_kind, request, &origin) => Ok(None),
        Some(origin) if !settings.cors.iter().any(|allowed| names_origin(allowed, &origin)) => {
            Err(Refusal::Origin(origin))
        }
        origin => Ok(origin),
    }
}

/// Whether the page was served from this port, as the console is. Another site's page can fake that by pointing its own
/// name here, so a name counts only under TLS or on the host whitelist.
fn is_own_page(settings: &Settings, listener_kind: ListenerKind, request: &Request, origin: &HeaderValue) -> bool {
    let Some(authority) = authority_of(request) else { return false };
    let (host, scheme) = (unbracketed(authority.host()), if listener_kind.tls { "https" } else { "http" });
    let is_listed = settings.host_whitelist.iter().any(|name| unbracketed(name).eq_ignore_ascii_case(host));
    let is_genuine =
        listener_kind.tls || is_listed || host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok();
    is_genuine && origin.as_bytes().eq_ignore_ascii_case(format!("{scheme}://{authority}").as_bytes())
}

pub fn add_cors_headers(origin: Option<HeaderValue>, headers: &mut HeaderMap) {
    headers.insert(VARY, HeaderValue::from_static("origin"));
    if let Some(origin) = origin {
        let allowed = "accept, content-type, authorization, grpc-metadata-hasleader, grpc-metadata-token";
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST, OPTIONS"));
        headers.insert(ACCESS_CONTROL_ALLOW_HEADERS, HeaderValue::from_static(allowed));
    }
}

/// Whether a `--cors` entry matches `origin`. etcd makes operators write the port, but browsers omit a default port.
fn names_origin(allowed: &str, origin: &HeaderValue) -> bool {
    let allowed = allowed.trim_end_matches('/');
    let usual_port = if allowed.starts_with("https:") { ":443" } else { ":80" };
    let spellings = [allowed, allowed.strip_suffix(usual_port).unwrap_or(allowed)];
    allowed == ANY || spellings.iter().any(|spelling| spelling.as_bytes().eq_ignore_ascii_case(origin.as_bytes()))
}

fn accepts_host(whitelist: &[String], listener_kind: ListenerKind, host: &str, headers: &HeaderMap) -> bool {
    let listed = |name: &String| name == ANY || unbracketed(name).eq_ignore_ascii_case(host);
    if listener_kind.tls || whitelist.iter().any(listed) {
        return true;
    }
    // As in etcd, the whitelist does not apply to a metrics port, which probes reach by any address.
    if !whitelist.is_empty() && !listener_kind.metrics_only {
        return false;
    }
    let is_local = host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    !listener_kind.loopback || is_local || !is_from_browser(headers)
}

fn is_from_browser(headers: &HeaderMap) -> bool {
    headers.contains_key(ORIGIN)
        || headers.contains_key("sec-fetch-site")
        || headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"Mozilla/"))
}

/// Returns the request's host without the port, or an empty string if it has no valid one.
fn host_of(request: &Request) -> String {
    authority_of(request).map(|authority| unbracketed(authority.host()).to_owned()).unwrap_or_default()
}

fn authority_of(request: &Request) -> Option<Authority> {
    let from_header = || Authority::try_from(request.headers().get(HOST)?.as_bytes()).ok();
    request.uri().authority().cloned().or_else(from_header)
}

fn unbracketed(host: &str) -> &str {
    host.trim_matches(['[', ']'])
}
