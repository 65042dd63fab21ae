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

/// The source of the error that a request's body gives when nothing has come for the stall timeout. A reader that
/// expects silence may read on.
#[derive(Debug, thiserror::Error)]
#[error("quorate: the rest of the request did not arrive within --client-stall-timeout")]
pub struct RequestStalled;

impl RequestStalled {
    pub fn caused(status: &Status) -> bool {
        status.source().is_some_and(|cause| cause.is::<Self>())
    }

    /// The same error, but final for every reader.
    pub fn refusal() -> Status {
        Status::unavailable(Self.to_string())
    }
}

pub struct RequestBody {
    source: Source,
    stall: Stall,
}

pub(super) enum Source {
    Http1(Incoming),
    Http2(Inbox),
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
        };
        if polled.is_ready() {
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
        }
    }
}

/// Among a response's extensions, it lets the client leave the response unread for as long as it likes. That is for
/// streams without an end, such as watches, which bound their own backlog.
#[derive(Clone, Copy)]
pub struct OpenEnded;

/// Knows whether a connection holds any part of a response that must not stall. Each such part has a marker.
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
