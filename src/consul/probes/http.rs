//! An HTTP request, with the redirects that follow it.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{
    ACCEPT, AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HOST, LOCATION, TRANSFER_ENCODING, UPGRADE, USER_AGENT,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode, Uri};
use quorate_host::tls::Connector;
use quorate_log::url::Url;
use quorate_state::proto::consul::{Probe, Status};
use tower::BoxError;

use super::{OUTPUT_BYTES_MAX, Outcome};
use crate::consul::web;
use crate::http::guard::PROBE_HEADER;

const REDIRECTS_MAX: usize = 10;

/// The parts of an http or https URL.
struct Target {
    server: Url,
    /// The host, with the port if the URL has one.
    host: String,
    /// The path and the query.
    path: String,
    /// The URL's `name:password`.
    login: Option<Vec<u8>>,
}

impl Target {
    fn parse(text: &str) -> Result<Self, BoxError> {
        let bad = "the URL is not of the form http[s]://host[:port][/path]";
        let uri: Uri = text.parse().map_err(|_| bad)?;
        let (tls, usual_port) = match uri.scheme_str() {
            Some("http") => (false, 80),
            Some("https") => (true, 443),
            _ => return Err(bad.into()),
        };
        let authority = uri.authority().ok_or(bad)?;
        let (login, host) = authority.as_str().rsplit_once('@').unzip();
        let host = host.unwrap_or(authority.as_str());
        let port = if host == authority.host() { usual_port } else { authority.port_u16().ok_or(bad)? };
        let name = Some(authority.host()).filter(|name| !name.is_empty()).unwrap_or("localhost");
        Ok(Self {
            server: Url { tls, ..Url::http(name, port) },
            host: host.to_owned(),
            path: format!("{}{}", uri.path(), uri.query().map(|query| format!("?{query}")).unwrap_or_default()),
            login: login.map(|login| percent_encoding::percent_decode_str(login).collect()),
        })
    }

    fn scheme(&self) -> &str {
        if self.server.tls { "https" } else { "http" }
    }

    fn path_without_query(&self) -> &str {
        self.path.split('?').next().unwrap_or_default()
    }

    /// The target that a `Location` header names, which may be relative to this one.
    fn follow(&self, location: &str) -> Result<Self, BoxError> {
        let (scheme, host, path) = (self.scheme(), &self.host, self.path_without_query());
        let has_scheme = location.split(['/', '?', '#']).next().is_some_and(|first| first.contains(':'));
        Self::parse(&match location.as_bytes() {
            _ if has_scheme => location.to_owned(),
            [b'/', b'/', ..] => format!("{scheme}:{location}"),
            [b'/', ..] => format!("{scheme}://{host}{location}"),
            [b'?', ..] => format!("{scheme}://{host}{path}{location}"),
            _ => format!("{scheme}://{host}{}/{location}", path.rsplit_once('/').unwrap_or_default().0),
        })
    }
}

fn method_of(probe: &Probe) -> &str {
    if probe.method.is_empty() { "GET" } else { &probe.method }
}

/// The start of the check's output. Others may read that, so it has neither the URL's login nor its query.
pub fn subject(probe: &Probe) -> String {
    let shown = |target: Target| format!("{}://{}{}", target.scheme(), target.host, target.path_without_query());
    format!("HTTP {} {}", method_of(probe), Target::parse(&probe.target).map_or_else(|_| "check".to_owned(), shown))
}

fn own_headers(probe: &Probe, target: &Target) -> Result<HeaderMap, BoxError> {
    let mut headers = HeaderMap::new();
    for header in &probe.headers {
        headers.try_append(HeaderName::try_from(&header.name)?, HeaderValue::try_from(&header.value)?)?;
    }
    if let Some(login) = target.login.as_ref().filter(|_| !headers.contains_key(AUTHORIZATION)) {
        headers.try_insert(AUTHORIZATION, format!("Basic {}", BASE64_STANDARD.encode(login)).try_into()?)?;
    }
    // With these, a check could pass its body off as a second request, which would lack `PROBE_HEADER`.
    [CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE].iter().for_each(|name| _ = headers.remove(name));
    Ok(headers)
}

pub async fn run(probe: &Probe, tls: &Arc<Connector>) -> Outcome {
    let (mut target, mut method) = (Target::parse(&probe.target)?, Method::try_from(method_of(probe))?);
    let (mut headers, mut body) = (own_headers(probe, &target)?, Bytes::from(probe.body.clone()));
    for _ in 0..=REDIRECTS_MAX {
        let mut request = Request::builder().method(&method).uri(&target.path).body(body.clone())?;
        let sent = request.headers_mut();
        sent.clone_from(&headers);
        sent.try_entry(HOST)?.or_try_insert(target.host.as_str().try_into()?)?;
        // Servers tell Consul's checks from other requests by this name.
        sent.try_entry(USER_AGENT)?.or_try_insert(HeaderValue::from_static("Consul Health Check"))?;
        sent.try_entry(ACCEPT)?.or_try_insert(HeaderValue::from_static("text/plain, text/*, */*"))?;
        sent.try_insert(CONNECTION, HeaderValue::from_static("close"))?;
        sent.try_insert(PROBE_HEADER, HeaderValue::from_static("1"))?;

        let socket = web::connect(&target.server, tls, &probe.tls_server_name, &["http/1.1"]).await?;
        let response = web::exchange(socket, request, OUTPUT_BYTES_MAX).await?;
        let is_redirect = matches!(response.status().as_u16(), 301..=303 | 307 | 308) && !probe.disable_redirects;
        let Some(location) = response.headers().get(LOCATION).filter(|_| is_redirect) else {
            let status = match response.status() {
                status if status.is_success() => Status::Passing,
                StatusCode::TOO_MANY_REQUESTS => Status::Warning,
                _ => Status::Critical,
            };
            return Ok((status, format!("{} Output: {}", response.status(), String::from_utf8_lossy(response.body()))));
        };
        let next = target.follow(location.to_str()?)?;
        // The check's headers may hold credentials, which are meant for one host.
        if next.server.host_name() != target.server.host_name() || (target.server.tls && !next.server.tls) {
            headers.clear();
        }
        if response.status().as_u16() <= 303 && method != Method::HEAD {
            (method, body) = (Method::GET, Bytes::new());
        }
        target = next;
    }
    Err(format!("it redirects more than {REDIRECTS_MAX} times").into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_relative_to_the_url_that_gave_it() {
        let start = Target::parse("https://me:pw@db:8/a/b?c").unwrap();
        for (location, server, path) in [
            ("http://[::1]", "http://[::1]:80", "/"),
            ("//other/x", "https://other:443", "/x"),
            ("/x?to=http://y", "https://db:8", "/x?to=http://y"),
            ("?d", "https://db:8", "/a/b?d"),
            ("x#part", "https://db:8", "/a/x"),
        ] {
            let next = start.follow(location).unwrap();
            assert_eq!((next.server.to_string().as_str(), next.path.as_str(), next.login), (server, path, None));
        }
        assert!(["unix:///run/a", "http://db:99999/"].iter().all(|location| start.follow(location).is_err()));
    }

    #[test]
    fn an_output_shows_no_credentials() {
        let probe = Probe { target: "http://me:sesame@db/health?key=sesame".to_owned(), ..Probe::default() };
        assert_eq!(subject(&probe), "HTTP GET http://db/health");
    }
}
