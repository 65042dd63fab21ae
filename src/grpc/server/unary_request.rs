//! Reads the one request of a unary call.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use http::HeaderMap;
use http_body_util::BodyExt;
use prost::Name;
use quorate_host::grpc::framing::PREFIX_BYTES;
use quorate_host::listener::BodyWindow;
use quorate_host::runtime::Tokio;
use quorate_node::Node;
use quorate_rt::reservation::{Direction, Reservation, UNCOUNTED_BYTES};
use quorate_rt::uploads::{Turn, UNQUEUED_BYTES_MAX, Upload, UploadError};
use quorate_state::error::ApiError;
use tonic::Status;
use tonic::body::Body;

use super::call::Request;
use super::items;
use super::items::ITEM_BYTES;
use super::limits::{message_bytes_max, not_one_request, too_large};
use super::metering::OpenCall;
use crate::grpc::{schema, status_of};

/// What a long request holds until it is answered.
#[derive(Default)]
pub(crate) struct Held {
    reservation: Option<Reservation>,
    _turn: Option<Turn>,
}

/// A request as it arrives.
pub(crate) struct UnaryRequest {
    body: Body,
    /// The first chunk, which is mostly the only one and then is never copied, or else all chunks so far.
    first: Bytes,
    joined: BytesMut,
    has_ended: bool,
    held: Held,
    /// How a write waits for its turn if it is large. Other calls never do, since they may last for any time.
    queueing: Option<Queueing>,
}

struct Queueing {
    window: Option<BodyWindow>,
    deadline: Option<Duration>,
}

/// A request, with the member and the call that it is for.
struct Reading<'a>(&'a mut UnaryRequest, &'a Node<Tokio>, &'a OpenCall);

impl UnaryRequest {
    pub fn of(request: Request) -> Self {
        let (first, joined, held) = Default::default();
        Self { body: request.into_body(), first, joined, has_ended: false, held, queueing: None }
    }

    pub fn of_write(mut request: Request) -> Self {
        let queueing = Queueing { window: request.extensions_mut().remove(), deadline: deadline_in(request.headers()) };
        Self { queueing: Some(queueing), ..Self::of(request) }
    }

    pub async fn read<In: Name + Default>(mut self, node: &Node<Tokio>, call: &OpenCall) -> Result<(In, Held), Status> {
        let mut reading = Reading(&mut self, node, call);
        let length = loop {
            let length = reading.read_chunk().await?;
            if length.is_some() || reading.0.has_ended {
                break length.ok_or_else(not_one_request)?;
            }
        };
        if length > UNQUEUED_BYTES_MAX && reading.0.queueing.is_some() {
            Box::pin(reading.finish_in_turn(length)).await?;
        }
        // Reading to the end keeps HTTP/2 from resetting a stream that is merely unfinished.
        while reading.read_more().await? {}
        let mut message = if self.joined.is_empty() { self.first } else { self.joined.freeze() };
        if message.len() != length {
            return Err(not_one_request());
        }
        message.advance(PREFIX_BYTES);
        if message.len() > UNCOUNTED_BYTES {
            let kind = schema::descriptor(&In::full_name());
            let items = items::check(&kind, &message, node.config().txn_operations_max).map_err(status_of)?;
            if items * ITEM_BYTES > UNCOUNTED_BYTES {
                self.held.grow_to(node, message.len() + items * ITEM_BYTES)?;
            }
        }
        let malformed = |error| Status::internal(format!("grpc: error unmarshalling request: {error}"));
        Ok((In::decode(message).map_err(malformed)?, self.held))
    }
}

impl Held {
    fn grow_to(&mut self, node: &Node<Tokio>, bytes: usize) -> Result<(), Status> {
        self.reservation.get_or_insert_with(|| node.reservation(Direction::Arriving)).grow_to(bytes).map_err(status_of)
    }
}

impl Reading<'_> {
    /// Reads one more chunk. Returns the message's length with its prefix, once that has arrived.
    async fn read_chunk(&mut self) -> Result<Option<usize>, Status> {
        let Self(UnaryRequest { body, first, joined, has_ended, held, .. }, node, call) = self;
        let frame = body.frame().await.transpose()?;
        *has_ended = frame.is_none() || http_body::Body::is_end_stream(body);
        let chunk = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
        call.received(chunk.len());
        if first.is_empty() && joined.is_empty() {
            *first = chunk;
        } else if !chunk.is_empty() {
            joined.extend_from_slice(&std::mem::take(first));
            joined.extend_from_slice(&chunk);
        }
        if first.len() + joined.len() > UNCOUNTED_BYTES && !*has_ended {
            held.grow_to(node, first.len() + joined.capacity())?;
        }
        check_prefix(if joined.is_empty() { first } else { joined }, message_bytes_max(node))
    }

    async fn finish_in_turn(&mut self, length: usize) -> Result<(), Status> {
        let (node, deadline) = (self.1, self.0.queueing.as_ref().and_then(|queueing| queueing.deadline));
        self.0.held.grow_to(node, self.0.first.len() + self.0.joined.capacity())?;
        self.0.held._turn = node.receive_large_write(self, length, deadline).await.map_err(|error| match error {
            UploadError::Overloaded => status_of(ApiError::TooManyRequests),
            UploadError::Failed(status) => status,
        })?;
        Ok(())
    }

    fn window(&self) -> Option<&BodyWindow> {
        self.0.queueing.as_ref()?.window.as_ref()
    }
}

impl Upload for Reading<'_> {
    type Error = Status;

    async fn read_more(&mut self) -> Result<bool, Status> {
        if !self.0.has_ended {
            self.read_chunk().await?;
        }
        Ok(!self.0.has_ended)
    }

    fn pause(&mut self, start_bytes: usize) {
        self.window().inspect(|window| window.pause(start_bytes));
    }

    fn resume(&mut self) {
        self.window().inspect(|window| window.resume());
    }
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

/// The time that the client gives the call. gRPC writes it as up to eight digits and a unit.
fn deadline_in(headers: &HeaderMap) -> Option<Duration> {
    let (unit, digits) = headers.get("grpc-timeout")?.as_bytes().split_last()?;
    let unit = match unit {
        b'H' => Duration::from_secs(3600),
        b'M' => Duration::from_secs(60),
        b'S' => Duration::from_secs(1),
        b'm' => Duration::from_millis(1),
        b'u' => Duration::from_micros(1),
        b'n' => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * str::from_utf8(digits).ok()?.parse::<u32>().ok()?)
}
