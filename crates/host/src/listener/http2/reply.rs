//! Sends one HTTP/2 response, as fast as its client reads it.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;

use bytes::Buf;
use h2::server::SendResponse;
use h2::{Reason, SendStream};
use http::HeaderName;
use http::header::{CONNECTION, CONTENT_LENGTH, TE, TRANSFER_ENCODING, UPGRADE};
use http_body::Body;

use crate::listener::bodies::{Chunk, ResponseBody};
use crate::listener::stall::Stall;
use crate::listener::{Link, Response};

/// The most of the connection's flow-control window that a stream asks for at once, so that all streams get a turn.
const SLICE_BYTES_MAX: usize = 64 << 10;
/// Headers that HTTP/2 forbids. They are removed, since an embedding program's route may set them.
static HTTP1_HEADERS: [HeaderName; 6] = [
    CONNECTION,
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
];

enum Interruption {
    ClientLeft,
    BodyFailed,
    Stalled,
}

impl From<h2::Error> for Interruption {
    fn from(_: h2::Error) -> Self {
        Self::ClientLeft
    }
}

pub(super) async fn send(
    link: &Link,
    response: impl Future<Output = Response>,
    mut responder: SendResponse<Chunk>,
    is_head: bool,
) {
    let response = {
        let mut response = pin!(response);
        // Check for a reset first, so that a call that is already cancelled never starts.
        poll_fn(|context| match responder.poll_reset(context) {
            Poll::Ready(_) => Poll::Ready(None),
            Poll::Pending => response.as_mut().poll(context).map(Some),
        })
        .await
    };
    let Some(response) = response else { return };
    let (mut head, body) = link.unsent.track(response).into_parts();
    HTTP1_HEADERS.iter().for_each(|name| _ = head.headers.remove(name));
    if let Some(length) = body.size_hint().exact().filter(|&length| length > 0) {
        head.headers.insert(CONTENT_LENGTH, length.into());
    }
    let is_empty = is_head || body.is_end_stream();
    let Ok(mut stream) = responder.send_response(http::Response::from_parts(head, ()), is_empty) else { return };
    if is_empty {
        return;
    }
    let stall = (!body.is_open_ended()).then(|| Stall::after(link.listeners.0.tuning.stall_timeout));
    match send_body(body, &mut stream, stall).await {
        Ok(()) | Err(Interruption::ClientLeft) => {}
        Err(Interruption::BodyFailed) => stream.send_reset(Reason::INTERNAL_ERROR),
        Err(Interruption::Stalled) => {
            link.listeners.warn_of_stall(&link.client);
            // The request may have taken effect, and clients would read any other reset code as a refusal.
            stream.send_reset(Reason::CANCEL);
        }
    }
}

async fn send_body(
    mut body: ResponseBody,
    stream: &mut SendStream<Chunk>,
    mut stall: Option<Stall>,
) -> Result<(), Interruption> {
    loop {
        let frame = poll_fn(|context| match Pin::new(&mut body).poll_frame(context) {
            Poll::Ready(frame) => Poll::Ready(frame.transpose().or(Err(Interruption::BodyFailed))),
            Poll::Pending => stream.poll_reset(context).map(|_| Err(Interruption::ClientLeft)),
        });
        let Some(frame) = frame.await? else { return Ok(stream.send_data(Chunk::default(), true)?) };
        let mut chunk = match frame.into_data() {
            Ok(chunk) => chunk,
            Err(frame) => return Ok(stream.send_trailers(frame.into_trailers().unwrap_or_default())?),
        };
        // Give h2 only what the window allows. It would buffer the rest, unseen here, for as long as the client likes.
        while chunk.has_remaining() {
            stream.reserve_capacity(chunk.remaining().min(SLICE_BYTES_MAX));
            let slice = chunk.split_to(capacity(stream, &mut stall).await?.min(chunk.remaining()));
            let is_last = !chunk.has_remaining() && body.is_end_stream();
            stream.send_data(slice, is_last)?;
            if is_last {
                return Ok(());
            }
        }
    }
}

async fn capacity(stream: &mut SendStream<Chunk>, stall: &mut Option<Stall>) -> Result<usize, Interruption> {
    stall.iter_mut().for_each(Stall::note_progress);
    poll_fn(|context| match stream.capacity() {
        0 => match (stream.poll_capacity(context), &mut *stall) {
            (Poll::Ready(Some(capacity)), _) => Poll::Ready(Ok(capacity?)),
            (Poll::Ready(None), _) => Poll::Ready(Err(Interruption::ClientLeft)),
            (Poll::Pending, Some(stall)) => stall.poll(context).map(|()| Err(Interruption::Stalled)),
            (Poll::Pending, None) => Poll::Pending,
        },
        capacity => Poll::Ready(Ok(capacity)),
    })
    .await
}
