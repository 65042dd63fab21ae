//! The web console's files. They hold no data: the page reads all of that through the JSON gateway.

use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, LOCATION, REFERRER_POLICY};
use http::{HeaderValue, StatusCode};
use quorate_host::listener::Response;

use super::{not_found, reply};

/// The name and content of each file in `assets/`.
const ASSETS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/console.rs"));

/// The content security policy. It requires trusted types and allows no policy for them, so no text can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

/// Serves the console file `name`, which is the path after `/ui/`. With `None`, it redirects `/ui` to `/ui/`.
pub fn serve(name: Option<&str>) -> Response {
    let Some(name) = name.map(|name| if name.is_empty() { "index.html" } else { name }) else {
        let mut response = reply::text(StatusCode::TEMPORARY_REDIRECT, "");
        response.headers_mut().insert(LOCATION, HeaderValue::from_static("ui/"));
        return response;
    };
    let Some(&(_, content)) = ASSETS.iter().find(|&&(known, _)| known == name) else { return not_found() };
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => return not_found(),
    };
    let mut response = reply::whole(StatusCode::OK, content_type, content);
    for (name, value) in
        [(CONTENT_SECURITY_POLICY, POLICY), (CACHE_CONTROL, "no-cache"), (REFERRER_POLICY, "same-origin")]
    {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
