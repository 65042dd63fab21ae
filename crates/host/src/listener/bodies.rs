//! The bodies of requests and responses, in either version of HTTP.

use std::error::Error;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use tonic::Status;

use super::Response;
use super::http2::inbox::Inbox;
use super::stall::Stall;

/// The cause of the error that a request body yields when nothing has arrived for the stall timeout.
/// A reader that expects silence may keep reading.
#[derive(Debug, thiserror::Error)]
#[error("quorate: the rest of the request did not arrive within --client-stall-timeout")]
pub struct RequestStalled;

impl RequestStalled {
    pub fn caused(status: &Status) -> bool {
        status.source().is_some_and(|cause| cause.is::<Self>())
    }

    /// A status with this error's message but not its cause, so that no reader keeps reading after it.
    pub fn refusal() -> Status {
        Status::unavailable(Self.to_string())
    }
}

/// The body of an HTTP/1 or HTTP/2 request, which yields an error if the client stalls.
pub struct RequestBody {
    source: Source,
    stall: Stall,
}

pub(super) enum Source {
    Http1(Incoming),
    Http2(Inbox),
    /// A short HTTP/2 body that came with its headers, until it is read.
    Whole(Option<Bytes>),
}

impl RequestBody {
    pub(super) fn new(source: Source, stall_timeout: Duration) -> Self {
        Self { source, stall: Stall::after(stall_timeout) }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let polled = match &mut self.source {
            Source::Http1(body) => Pin::new(body)
                .poll_frame(context)
                .map_err(|error| Status::invalid_argument(format!("quorate: cannot read the body: {error}"))),
            Source::Http2(inbox) => inbox.poll_take(context).map_ok(Frame::data),
            Source::Whole(bytes) => Poll::Ready(bytes.take().map(|bytes| Ok(Frame::data(bytes)))),
        };
        if polled.is_ready() || matches!(&self.source, Source::Http2(inbox) if inbox.is_paused()) {
            self.stall.note_progress();
            return polled;
        }
        self.stall.poll(context).map(|()| {
            let mut status = RequestStalled::refusal();
            status.set_source(Arc::new(RequestStalled));
            Some(Err(status))
        })
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Http1(body) => body.is_end_stream(),
            Source::Http2(inbox) => inbox.is_finished(),
            Source::Whole(bytes) => bytes.is_none(),
        }
    }
}

/// A response extension that exempts the response from the stall timeout, so the client may leave it unread.
/// It is for endless streams, such as watches, which bound their own backlog.
#[derive(Clone, Copy)]
pub struct OpenEnded;

/// Tracks whether a connection holds unsent chunks of a response to which the stall timeout applies.
/// Each such chunk holds a weak reference to it.
#[derive(Clone, Default)]
pub(super) struct Unsent(Arc<()>);

impl Unsent {
    fn marker(&self) -> Weak<()> {
        Arc::downgrade(&self.0)
    }

    pub fn is_any(&self) -> bool {
        Arc::weak_count(&self.0) > 0
    }

    pub fn track(&self, response: Response) -> http::Response<ResponseBody> {
        let unsent = response.extensions().get::<OpenEnded>().is_none().then(|| self.clone());
        response.map(|body| ResponseBody { body, unsent })
    }
}

pub(super) struct ResponseBody {
    body: tonic::body::Body,
    unsent: Option<Unsent>,
}

impl ResponseBody {
    pub fn is_open_ended(&self) -> bool {
        self.unsent.is_none()
    }
}

impl Body for ResponseBody {
    type Data = Chunk;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Chunk>, Status>>> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        polled.map_ok(|frame| frame.map_data(|bytes| Chunk { bytes, marker: self.unsent.as_ref().map(Unsent::marker) }))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[derive(Default)]
pub(super) struct Chunk {
    bytes: Bytes,
    marker: Option<Weak<()>>,
}

impl Chunk {
    pub fn split_to(&mut self, length: usize) -> Self {
        Self { bytes: self.bytes.split_to(length), marker: self.marker.clone() }
    }
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}
