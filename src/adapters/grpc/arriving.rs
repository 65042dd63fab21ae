//! Follows a stream's requests as they arrive.

use bytes::Bytes;
use futures_util::StreamExt;
use http_body::Frame;
use http_body_util::{BodyStream, StreamBody};
use tonic::Status;
use tonic::body::Body;

use super::framing::Gauge;
use crate::adapters::listener::Silence;
use crate::node::reservation::{Reservation, UNCOUNTED_BYTES};

/// Counts the buffer in which tonic gathers them. It keeps the size of the longest message for as long as the stream
/// lasts, and so does its room.
pub(super) fn counted(body: Body, mut reservation: Reservation) -> Body {
    let mut gauge = Gauge::default();
    Body::new(StreamBody::new(BodyStream::new(body).map(move |frame| {
        let before = gauge.longest.max(UNCOUNTED_BYTES);
        frame.as_ref().ok().and_then(Frame::data_ref).inspect(|data| gauge.pass(data));
        if gauge.longest > before { reservation.grow_to(gauge.longest).map_err(Status::from).and(frame) } else { frame }
    })))
}

/// Lets the client be silent for any time, except in the middle of a message.
pub fn silent_between_messages(body: impl http_body::Body<Data = Bytes, Error = Status> + Send + 'static) -> Body {
    let mut gauge = Gauge::default();
    Body::new(StreamBody::new(BodyStream::new(body).filter(move |frame| {
        frame.as_ref().ok().and_then(Frame::data_ref).inspect(|data| gauge.pass(data));
        std::future::ready(!gauge.is_between_messages() || !frame.as_ref().is_err_and(Silence::caused))
    })))
}
