//! The JSON gateway. Each request becomes a gRPC call inside the process, so both kinds meet the same checks.

mod json;
mod objects;
mod routes;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::LazyLock;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, Method, StatusCode, Uri};
use http_body::Frame;
use http_body_util::{Full, StreamBody};
use prost_reflect::MessageDescriptor;
use quorate_host::grpc::codec::Raw;
use quorate_host::listener::{OpenEnded, Request, Response};
use quorate_host::runtime::Tokio;
use quorate_node::Node;
use quorate_rt::reservation::{Direction, UNCOUNTED_BYTES};
use quorate_state::error::ApiError;
use tonic::body::Body;
use tonic::{Code, Status, Streaming};

use self::objects::Objects;
pub use self::routes::routes;
use super::{errors, reply};
use crate::grpc::client::announced;
use crate::grpc::server::catalog;
use crate::grpc::server::catalog::{CallKind, METHODS};
use crate::grpc::{schema, server, status_of};

/// How much larger than its message a JSON request may be. Base64 takes four bytes for three, and names and spaces add
/// more.
const JSON_BYTES_PER_MESSAGE_BYTE: usize = 2;

/// The largest response that is converted. JSON is built whole in memory, which takes several times this size.
const RESPONSE_BYTES_MAX: usize = 128 << 20;

/// The HTTP headers that reach the call, and the metadata that each becomes.
const CARRIED_HEADERS: [(&str, &str); 5] = [
    ("grpc-metadata-authorization", "authorization"),
    ("authorization", "authorization"),
    ("grpc-metadata-token", "token"),
    ("grpc-metadata-hasleader", "hasleader"),
    ("grpc-metadata-client-api-version", "client-api-version"),
];

struct Target {
    path: &'static str,
    shape: CallKind,
    is_open_ended: bool,
    request: MessageDescriptor,
    response: MessageDescriptor,
}

/// The gRPC method of each route, or `None` for a route of etcd's whose method is not served.
static TARGETS: LazyLock<HashMap<&str, Option<Target>>> = LazyLock::new(|| {
    let target = |position: usize| {
        let method = &METHODS[position];
        let [request, response] = [method.request, method.response].map(|name| schema::descriptor(&name()));
        Target { path: method.path, shape: method.shape, is_open_ended: method.is_open_ended(), request, response }
    };
    routes().map(|(route, path)| (route, catalog::position(&path).map(target))).collect()
});

/// Serves a JSON request. `route` is the path below `/v3/`.
pub async fn serve(node: Node<Tokio>, route: &str, request: Request) -> Response {
    let served = match TARGETS.get(route) {
        None => Err(Status::not_found("Not Found")),
        Some(_) if request.method() != Method::POST => Err(Status::unimplemented("Method Not Allowed")),
        Some(None) => Err(Status::unimplemented(format!("quorate: /v3/{route} is not served"))),
        Some(Some(target)) if target.shape == CallKind::Unary => target.answer(node, request).await,
        Some(Some(target)) => Ok(target.stream(node, request).await.unwrap_or_else(|status| {
            reply::whole(errors::http_status(status.code()), reply::JSON, errors::line(&status))
        })),
    };
    served.unwrap_or_else(errors::response)
}

impl Target {
    async fn answer(&'static self, node: Node<Tokio>, request: Request) -> Result<Response, Status> {
        let mut responses = self.call(node.clone(), request).await?;
        let response = responses
            .message()
            .await
            .map_err(explain_size)?
            .ok_or_else(|| Status::internal("quorate: the call gave no answer"))?;
        // Read the trailers, since a call that is dropped before its status counts as cancelled.
        responses.trailers().await?;
        Ok(reply::whole(StatusCode::OK, reply::JSON, self.render(node, response, ["", ""]).await?))
    }

    /// Serves a streaming method. Each response is one line and one HTTP chunk, because some clients parse by chunk.
    async fn stream(&'static self, node: Node<Tokio>, request: Request) -> Result<Response, Status> {
        let responses = self.call(node.clone(), request).await?;
        let render = move |response| self.render(node.clone(), response, ["{\"result\":", "}\n"]);
        let mut lines = responses.and_then(render).boxed().fuse();
        // The headers wait for the first response, so that an early refusal has an HTTP status to match.
        let first = lines.try_next().await?;
        let lines = stream::iter(first).chain(lines.map(|line| line.unwrap_or_else(|end| errors::line(&end).into())));
        let chunks = lines.map(|line| Ok::<_, Infallible>(Frame::data(line)));
        let mut response = reply::streamed(StatusCode::OK, reply::JSON, Body::new(StreamBody::new(chunks)));
        if self.is_open_ended {
            response.extensions_mut().insert(OpenEnded);
        }
        Ok(response)
    }

    /// Converts a response to JSON. Memory is reserved for the response while it waits for conversion, and then for the
    /// JSON until the client has read it.
    async fn render(&self, node: Node<Tokio>, response: Bytes, envelope: [&'static str; 2]) -> Result<Bytes, Status> {
        let counted = |bytes: Bytes| match bytes.len() {
            ..=UNCOUNTED_BYTES => Ok(bytes),
            length => node
                .reserve_to_send(length)
                .map(|reservation| reservation.around(bytes))
                .or(Err(ApiError::ResponseDropped)),
        };
        let response = counted(response).map_err(status_of)?;
        counted(json::render(&node, self.response.clone(), response, envelope).await?).map_err(status_of)
    }

    async fn call(&'static self, node: Node<Tokio>, request: Request) -> Result<Streaming<Bytes>, Status> {
        let (head, body) = request.into_parts();
        let objects = Objects::new(
            body,
            server::limits::message_bytes_max(&node).saturating_mul(JSON_BYTES_PER_MESSAGE_BYTE),
            node.clone(),
        );
        // The new request deliberately lacks the certificate's name, since a browser presents a certificate unasked.
        let mut call = http::Request::new(self.requests(objects).await?);
        *call.uri_mut() = Uri::from_static(self.path);
        *call.headers_mut() = metadata(&head.headers);

        let reservation = node.reservation(Direction::Unsent);
        let (head, body) = server::handle(node, call).await.into_parts();
        let body = announced::counted(body, reservation);
        match Status::from_header_map(&head.headers) {
            Some(refusal) if refusal.code() != Code::Ok => Err(refusal),
            _ => Ok(Streaming::new_response(Raw, body, head.status, None, Some(RESPONSE_BYTES_MAX))),
        }
    }

    async fn requests(&'static self, objects: Objects) -> Result<Body, Status> {
        if self.shape != CallKind::Duplex {
            let node = objects.node.clone();
            return Ok(Body::new(Full::new(json::parse(&node, self.request.clone(), objects.only().await?).await?)));
        }
        let frames = stream::try_unfold(objects, move |mut objects| async move {
            let Some(object) = objects.next_of_stream().await? else { return Ok::<_, Status>(None) };
            let node = objects.node.clone();
            Ok(Some((Frame::data(json::parse(&node, self.request.clone(), object).await?), objects)))
        });
        Ok(Body::new(StreamBody::new(frames)))
    }
}

fn explain_size(status: Status) -> Status {
    if status.code() == Code::OutOfRange { json::too_large_to_render() } else { status }
}

fn metadata(headers: &HeaderMap) -> HeaderMap {
    let mut metadata = HeaderMap::new();
    for (header, name) in CARRIED_HEADERS {
        if let Some(value) = headers.get(header) {
            metadata.insert(name, value.clone());
        }
    }
    metadata
}
