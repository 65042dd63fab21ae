//! Builds HTTP responses with an explicit content type and `nosniff`, so that no browser mistakes one for a page.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, StatusCode};
use http_body_util::Full;
use quorate_host::listener::Response;
use tonic::body::Body;

pub const JSON: &str = "application/json";

pub fn streamed(status: StatusCode, content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub fn whole(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    streamed(status, content_type, Body::new(Full::new(body.into())))
}

pub fn text(status: StatusCode, body: impl Into<Bytes>) -> Response {
    whole(status, "text/plain; charset=utf-8", body)
}

pub fn json(status: StatusCode, body: &serde_json::Value) -> Response {
    whole(status, JSON, body.to_string())
}
