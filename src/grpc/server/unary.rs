//! Unary calls. Nearly all calls are unary, so they take a shorter path than tonic's.
//!
//! Under `quorate bench get --keys 1000` on two cores, one member spends 7.6 µs of CPU on a get this way, and 9.5 µs
//! through tonic (medians of five runs). It also lets a large range be sent in pieces, and its memory be reserved.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes, BytesMut};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use prost::{Message, Name};
use quorate_host::grpc::framing::{PREFIX_BYTES, framed_with_length, prefix};
use quorate_host::listener::Response;
use quorate_host::runtime::Tokio;
use quorate_node::Node;
use quorate_node::keys::ranges::RangeResult;
use quorate_rt::reservation::{Direction, Reservation, UNCOUNTED_BYTES};
use quorate_state::error::ApiError;
use tonic::body::Body;
use tonic::{Code, Status};

use super::items;
use super::items::ITEM_BYTES;
use super::limits::{message_bytes_max, not_one_request, too_large};
use super::metering::OpenCall;
use crate::grpc::{schema, status_of};

/// Reads and decodes the request. A long one comes with a memory reservation, to be held until it is answered.
pub(crate) async fn read<In: Name + Default>(
    node: &Node<Tokio>,
    mut body: Body,
    call: &OpenCall,
) -> Result<(In, Option<Reservation>), Status> {
    // Reading to the end keeps HTTP/2 from resetting a stream that is merely unfinished.
    let (mut first, mut joined, mut reservation) = (Bytes::new(), BytesMut::new(), None::<Reservation>);
    while !http_body::Body::is_end_stream(&body)
        && let Some(frame) = body.frame().await
    {
        let chunk = frame?.into_data().unwrap_or_default();
        call.received(chunk.len());
        if first.is_empty() && joined.is_empty() {
            first = chunk;
        } else if !chunk.is_empty() {
            joined.extend_from_slice(&std::mem::take(&mut first));
            joined.extend_from_slice(&chunk);
        }
        if first.len() + joined.len() > UNCOUNTED_BYTES && !http_body::Body::is_end_stream(&body) {
            reservation
                .get_or_insert_with(|| node.reservation(Direction::Arriving))
                .grow_to(first.len() + joined.capacity())
                .map_err(status_of)?;
        }
        check_prefix(if joined.is_empty() { &first } else { &joined }, message_bytes_max(node))?;
    }
    let mut message = if joined.is_empty() { first } else { joined.freeze() };
    if check_prefix(&message, usize::MAX)? != Some(message.len()) {
        return Err(not_one_request());
    }
    message.advance(PREFIX_BYTES);
    if message.len() > UNCOUNTED_BYTES {
        let items = items::check(&schema::descriptor(&In::full_name()), &message, node.config().txn_operations_max)
            .map_err(status_of)?;
        if items * ITEM_BYTES > UNCOUNTED_BYTES {
            reservation
                .get_or_insert_with(|| node.reservation(Direction::Arriving))
                .grow_to(message.len() + items * ITEM_BYTES)
                .map_err(status_of)?;
        }
    }
    In::decode(message)
        .map(|request| (request, reservation))
        .map_err(|error| Status::internal(format!("grpc: error unmarshalling request: {error}")))
}

/// Checks the gRPC prefix, and returns the message's length including that prefix. Returns `None` until it has arrived.
fn check_prefix(received: &[u8], message_bytes_max: usize) -> Result<Option<usize>, Status> {
    let Some(&[compressed, a, b, c, d]) = received.first_chunk::<PREFIX_BYTES>() else { return Ok(None) };
    match u32::from_be_bytes([a, b, c, d]) as usize {
        _ if compressed != 0 => Err(Status::internal("grpc: compressed flag set with identity or empty encoding")),
        length if length > message_bytes_max => Err(too_large(length, message_bytes_max)),
        length if received.len() > PREFIX_BYTES + length => Err(not_one_request()),
        length => Ok(Some(PREFIX_BYTES + length)),
    }
}

pub(crate) fn respond(node: &Node<Tokio>, outcome: Result<impl Answer, Status>, mut call: OpenCall) -> Response {
    match outcome.and_then(|answer| answer.into_body(node, &call).map_err(status_of)) {
        Ok(body) => {
            call.end(Code::Ok);
            let mut response = Response::new(body);
            response.headers_mut().insert(CONTENT_TYPE, const { HeaderValue::from_static("application/grpc") });
            response
        }
        Err(status) => {
            call.end(status.code());
            status.into_http()
        }
    }
}

/// The result of a unary method, which can be encoded as a response body.
pub(crate) trait Answer {
    fn into_body(self, node: &Node<Tokio>, call: &OpenCall) -> Result<Body, ApiError>;
}

impl<M: Message> Answer for M {
    /// Encodes the response. The request may have changed something, so a lack of memory must not read as a refusal.
    fn into_body(self, node: &Node<Tokio>, call: &OpenCall) -> Result<Body, ApiError> {
        whole(&self, &[], node, call).or(Err(ApiError::ResponseDropped))
    }
}

/// The response to a Range call, which is sent piece by piece if it is large.
pub(super) struct RangeAnswer(pub RangeResult);

impl Answer for RangeAnswer {
    fn into_body(self, node: &Node<Tokio>, call: &OpenCall) -> Result<Body, ApiError> {
        let (encoded_bytes, pieces) = match self.0 {
            RangeResult::Whole(response) => return whole(&response.rest, &response.kvs, node, call),
            RangeResult::InPieces { encoded_bytes, pieces } => (encoded_bytes, pieces),
        };
        call.sent(PREFIX_BYTES + encoded_bytes);
        let prefix = stream::iter([Ok(prefix(encoded_bytes as u32).to_vec())]);
        let data =
            prefix.chain(pieces.map_ok(|piece| piece.encode_to_vec())).map_ok(|bytes| Frame::data(Bytes::from(bytes)));
        // A failure in the middle of a message can only reset the stream.
        let frames = data.map_err(status_of).chain(stream::iter([Ok(Frame::trailers(success()))]));
        Ok(Body::new(StreamBody::new(frames)))
    }
}

/// The body for `message`, with `more_fields` of it that are encoded already.
fn whole(message: &impl Message, more_fields: &[u8], node: &Node<Tokio>, call: &OpenCall) -> Result<Body, ApiError> {
    let length = message.encoded_len() + more_fields.len();
    let reservation = (length > UNCOUNTED_BYTES).then(|| node.reserve_to_send(length)).transpose()?;
    call.sent(PREFIX_BYTES + length);
    let mut bytes = framed_with_length(message, length);
    bytes.extend_from_slice(more_fields);
    let data = match reservation {
        Some(reservation) => reservation.around(bytes),
        None => bytes.into(),
    };
    Ok(Body::new(OneMessage { data: Some(data), finished: false }))
}

fn success() -> HeaderMap {
    HeaderMap::from_iter([(Status::GRPC_STATUS, const { HeaderValue::from_static("0") })])
}

struct OneMessage {
    data: Option<Bytes>,
    finished: bool,
}

impl http_body::Body for OneMessage {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        Poll::Ready(match self.data.take() {
            Some(data) => Some(Ok(Frame::data(data))),
            None => (!std::mem::replace(&mut self.finished, true)).then(|| Ok(Frame::trailers(success()))),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.finished
    }
}
