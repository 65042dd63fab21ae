//! Translates between HTTP and the messages of Consul's API, for the ports of both members and agents.

use std::io;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::future::{Either, ready};
use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, AUTHORIZATION, CONTENT_LENGTH, CONTENT_SECURITY_POLICY, VARY,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use http_body::Body;
use http_body_util::BodyExt;
use quorate_host::listener::{ConnectionInfo, Listeners, Port, Request, RequestBody, RequestStalled, Response};
use quorate_rt::connection::Connection;
use quorate_rt::reservation::{Direction, Reservation, UNCOUNTED_BYTES};
use quorate_state::consul::api::BODY_BYTES_MAX;
use quorate_state::error::ApiError;
use quorate_state::proto::consul::http_response::Content;
use quorate_state::proto::consul::{Header, HttpRequest, HttpResponse};

use crate::http::{ListenerKind, Settings, guard, reply};

pub const TOKEN: HeaderName = HeaderName::from_static("x-consul-token");
const INDEX: HeaderName = HeaderName::from_static("x-consul-index");
const KNOWN_LEADER: HeaderName = HeaderName::from_static("x-consul-knownleader");
const LAST_CONTACT: HeaderName = HeaderName::from_static("x-consul-lastcontact");

/// What answers the requests of one connection.
pub trait Backend: Send + Sync + 'static {
    fn reservation(&self, direction: Direction) -> Reservation;
    fn call(&self, request: HttpRequest) -> impl Future<Output = HttpResponse> + Send;
}

/// Serves Consul's API, and nothing else, on `port`.
pub fn serve<B: Backend>(
    listeners: &Listeners,
    port: &Port,
    settings: Arc<Settings>,
    backend_for: impl Fn(Arc<Connection>) -> B + Clone + Send + Sync + 'static,
) -> io::Result<()> {
    listeners.serve(port, move |ConnectionInfo { tls, loopback, connection }, request: Request| {
        let origin = match guard::admit(&settings, ListenerKind { tls, loopback, metrics_only: false }, &request) {
            Ok(Some(origin)) if request.method() == Method::OPTIONS => {
                return Either::Left(ready(with_cors(text(StatusCode::OK, ""), Some(origin))));
            }
            Ok(origin) => origin,
            Err(refusal) => return Either::Left(ready(text(refusal.status(), format!("quorate: {refusal}")))),
        };
        // The head is dropped here, so that a blocked query does not pin the buffer into which it was read.
        let (head, body) = request.into_parts();
        let announced_bytes = head.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        if announced_bytes.is_some_and(|bytes: u64| bytes > BODY_BYTES_MAX as u64) {
            return Either::Left(ready(with_cors(too_large(), origin)));
        }
        let mut request = HttpRequest {
            method: head.method.as_str().to_owned(),
            path: head.uri.path().to_owned(),
            query: head.uri.query().unwrap_or_default().to_owned(),
            token: token_in(&head.headers),
            ..HttpRequest::default()
        };
        let (backend, is_read) = (backend_for(connection), head.method.is_safe());
        let body = (!body.is_end_stream()).then_some(body);
        Either::Right(async move {
            if let Some(body) = body {
                match read(body, &backend).await {
                    Ok(bytes) => request.body = bytes,
                    Err(refusal) => return with_cors(*refusal, origin),
                }
            }
            let response = backend.call(request).await;
            with_cors(translate(response, is_read, &backend), origin)
        })
    })
}

fn token_in(headers: &HeaderMap) -> String {
    let bearer = || {
        let (scheme, token) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(token)
    };
    let token = headers.get(TOKEN).map(HeaderValue::as_bytes).filter(|token| !token.is_empty()).or_else(bearer);
    String::from_utf8_lossy(token.unwrap_or_default().trim_ascii()).into_owned()
}

async fn read(mut body: RequestBody, backend: &impl Backend) -> Result<Bytes, Box<Response>> {
    let (mut bytes, mut reservation) = (BytesMut::new(), None);
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|status| match RequestStalled::caused(&status) {
            true => text(StatusCode::REQUEST_TIMEOUT, RequestStalled.to_string()),
            false => text(StatusCode::BAD_REQUEST, status.message().to_owned()),
        })?;
        let data = frame.into_data().unwrap_or_default();
        if bytes.len() + data.len() > BODY_BYTES_MAX {
            return Err(too_large().into());
        }
        bytes.extend_from_slice(&data);
        if bytes.capacity() > UNCOUNTED_BYTES {
            let reservation = reservation.get_or_insert_with(|| backend.reservation(Direction::Arriving));
            let refusal = |cause| text(StatusCode::TOO_MANY_REQUESTS, format!("quorate: {cause}"));
            reservation.grow_to(bytes.capacity()).map_err(refusal)?;
        }
    }
    Ok(match reservation {
        Some(reservation) => reservation.around(bytes),
        None => bytes.freeze(),
    })
}

fn translate(answer: HttpResponse, is_read: bool, backend: &impl Backend) -> Response {
    let (content, mut body) = (answer.content(), answer.body);
    if body.len() > UNCOUNTED_BYTES {
        let mut reservation = backend.reservation(Direction::Unsent);
        if reservation.grow_to(body.len()).is_err() {
            // Clients repeat a request that gets 429, and a write has taken effect by now.
            let status = if is_read { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::INTERNAL_SERVER_ERROR };
            return text(status, ApiError::ResponseDropped.to_string());
        }
        body = reservation.around(body);
    }
    let status = u16::try_from(answer.status).ok().and_then(|status| StatusCode::from_u16(status).ok());
    let status = status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let mut response = match content {
        Content::Json => reply::whole(status, reply::JSON, body),
        Content::Text => text(status, body),
    };
    let headers = response.headers_mut();
    if answer.index != 0 {
        headers.insert(INDEX, answer.index.into());
        headers.insert(KNOWN_LEADER, HeaderValue::from_static(if answer.known_leader { "true" } else { "false" }));
        headers.insert(LAST_CONTACT, answer.last_contact_ms.into());
    }
    for Header { name, value } in answer.headers {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            headers.append(name, value);
        }
    }
    response
}

/// A response that a browser shows as text, and runs nothing of, whatever a client has stored.
fn text(status: StatusCode, body: impl Into<Bytes>) -> Response {
    let mut response = reply::text(status, body);
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    response
}

fn too_large() -> Response {
    text(StatusCode::PAYLOAD_TOO_LARGE, format!("Request body too large, max size: {BODY_BYTES_MAX} bytes"))
}

fn with_cors(mut response: Response, origin: Option<HeaderValue>) -> Response {
    if let Some(origin) = origin {
        let headers = response.headers_mut();
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        for (name, value) in [
            (VARY, "origin"),
            (ACCESS_CONTROL_ALLOW_METHODS, "GET, PUT, POST, DELETE, OPTIONS"),
            (ACCESS_CONTROL_ALLOW_HEADERS, "accept, content-type, authorization, x-consul-token"),
            (ACCESS_CONTROL_EXPOSE_HEADERS, "x-consul-index, x-consul-knownleader, x-consul-lastcontact"),
        ] {
            headers.insert(name, HeaderValue::from_static(value));
        }
    }
    response
}
