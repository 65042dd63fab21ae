//! Handles gzip for gRPC. Requests are inflated before anything else reads them, so every check sees their true size.

use std::io::{Read, Write};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use futures_util::stream::try_unfold;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use quorate_host::grpc::framing::{MessageBoundaries, PREFIX_BYTES, prefix};
use quorate_host::runtime::Tokio;
use quorate_rt::Runtime;
use quorate_rt::reservation::{Direction, Reservation, UNCOUNTED_BYTES};
use tokio::sync::Semaphore;
use tonic::Status;
use tonic::body::Body;

use super::limits::too_large;
use crate::grpc::status_of;

const COMPRESSED: u8 = 1;
/// Larger messages are inflated or deflated on another thread, so that no other connection waits for them.
const INLINE_BYTES_MAX: usize = 32 << 10;
/// Limits concurrent gzip jobs. That bounds the memory of messages being inflated, which have no reservation yet.
static PERMITS: Semaphore = Semaphore::const_new(4);
/// The sizes of the responses that are compressed, which gRPC allows message by message. A shorter one would gain
/// nothing, and a longer one would be held in memory twice.
const DEFLATED_BYTES: std::ops::RangeInclusive<usize> = 256..=8 << 20;

#[derive(Clone)]
pub(crate) struct Gzip {
    pub message_bytes_max: usize,
    pub reservation: Arc<dyn Fn(Direction) -> Reservation + Send + Sync>,
}

impl Gzip {
    pub fn inflating(self, body: Body) -> Body {
        let messages = try_unfold((self, body, Bytes::new()), |(gzip, mut body, mut unread)| async move {
            let Some((message, _reservation)) = gzip.next_message(&mut body, &mut unread).await? else {
                return Ok(None);
            };
            let message = if message[0] == COMPRESSED { gzip.inflate(message).await? } else { message };
            Ok::<_, Status>(Some((Frame::data(message), (gzip, body, unread))))
        });
        Body::new(StreamBody::new(messages))
    }

    /// Reads the next whole message, including its gRPC prefix.
    async fn next_message(&self, body: &mut Body, unread: &mut Bytes) -> Result<Option<(Bytes, Reservation)>, Status> {
        let (mut message, mut reservation) = (Vec::new(), (self.reservation)(Direction::Arriving));
        loop {
            let wanted = match length_in(&message) {
                Some(length) if length > self.message_bytes_max => {
                    return Err(too_large(length, self.message_bytes_max));
                }
                Some(length) if message.len() == PREFIX_BYTES + length => {
                    return Ok(Some((message.into(), reservation)));
                }
                length => PREFIX_BYTES + length.unwrap_or(0) - message.len(),
            };
            if unread.is_empty() {
                match body.frame().await {
                    Some(frame) => *unread = frame?.into_data().unwrap_or_default(),
                    None if message.is_empty() => return Ok(None),
                    None => return Err(Status::internal("grpc: the request ends in the middle of a message")),
                }
            }
            message.extend_from_slice(&unread.split_to(wanted.min(unread.len())));
            if message.len() > UNCOUNTED_BYTES {
                reservation.grow_to(message.capacity()).map_err(status_of)?;
            }
        }
    }

    async fn inflate(&self, message: Bytes) -> Result<Bytes, Status> {
        let bytes_max = self.message_bytes_max;
        if message.len() <= INLINE_BYTES_MAX
            && let Some(inflated) = inflate_up_to(&message, bytes_max.min(INLINE_BYTES_MAX))?
        {
            return Ok(inflated);
        }
        on_blocking_thread(move || inflate_up_to(&message, bytes_max)).await?.ok_or_else(|| {
            let words = "grpc: received message after decompression larger than max";
            Status::resource_exhausted(format!("{words} {bytes_max}"))
        })
    }

    pub fn deflating(self, body: Body) -> Body {
        let frames =
            try_unfold((self, body, MessageBoundaries::default()), |(gzip, mut body, mut boundaries)| async move {
                let Some(frame) = body.frame().await.transpose()? else { return Ok(None) };
                let frame = match frame.into_data() {
                    Ok(data) => Frame::data(gzip.deflate(data, &mut boundaries).await),
                    Err(trailers) => trailers,
                };
                Ok::<_, Status>(Some((frame, (gzip, body, boundaries))))
            });
        Body::new(StreamBody::new(frames))
    }

    /// Compresses a chunk of whole messages. A message that comes in pieces is left as it is, since it is sent before
    /// its compressed length could be known.
    async fn deflate(&self, chunk: Bytes, boundaries: &mut MessageBoundaries) -> Bytes {
        let begins_whole = boundaries.is_between_messages();
        boundaries.pass(&chunk);
        if !begins_whole || !boundaries.is_between_messages() || !DEFLATED_BYTES.contains(&chunk.len()) {
            return chunk;
        }
        let whole = chunk.clone();
        let work = move || deflate_each(&whole);
        let deflated = if chunk.len() <= INLINE_BYTES_MAX { work() } else { on_blocking_thread(work).await };
        let mut reservation = (self.reservation)(Direction::Unsent);
        deflated
            .filter(|bytes| reservation.grow_to(bytes.capacity()).is_ok())
            .map_or(chunk, |bytes| reservation.around(bytes))
    }
}

fn length_in(message: &[u8]) -> Option<usize> {
    Some(message.get(1..PREFIX_BYTES)?.get_u32() as usize)
}

async fn on_blocking_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    // The closure holds the permit, because it keeps running even if the client leaves.
    let turn = PERMITS.acquire().await;
    Tokio::blocking(move || (work(), drop(turn)).0).await
}

/// Inflates a message; input and output both have the gRPC prefix. Returns `None` as soon as it exceeds `bytes_max`.
fn inflate_up_to(message: &[u8], bytes_max: usize) -> Result<Option<Bytes>, Status> {
    let mut inflated = vec![0; PREFIX_BYTES];
    let outcome = MultiGzDecoder::new(&message[PREFIX_BYTES..]).take(bytes_max as u64 + 1).read_to_end(&mut inflated);
    let length =
        outcome.map_err(|error| Status::internal(format!("grpc: failed to read decompressed data: {error}")))?;
    inflated[..PREFIX_BYTES].copy_from_slice(&prefix(length as u32));
    Ok((length <= bytes_max).then(|| inflated.into_boxed_slice().into()))
}

fn deflate_each(mut messages: &[u8]) -> Option<Vec<u8>> {
    let mut chunk = Vec::new();
    while !messages.is_empty() {
        let message = messages.split_off(..PREFIX_BYTES + length_in(messages)?)?;
        if !DEFLATED_BYTES.contains(&message.len()) {
            chunk.extend_from_slice(message);
            continue;
        }
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        let deflated = encoder.write_all(&message[PREFIX_BYTES..]).and_then(|()| encoder.finish()).ok()?;
        if PREFIX_BYTES + deflated.len() < message.len() {
            chunk.push(COMPRESSED);
            chunk.extend_from_slice(&(deflated.len() as u32).to_be_bytes());
            chunk.extend_from_slice(&deflated);
        } else {
            chunk.extend_from_slice(message);
        }
    }
    Some(chunk)
}
