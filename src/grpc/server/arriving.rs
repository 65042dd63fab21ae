//! Reserves memory for a stream's requests as they arrive.

use futures_util::StreamExt;
use http_body::Frame;
use http_body_util::{BodyStream, StreamBody};
use quorate_host::grpc::framing::MessageBoundaries;
use quorate_rt::reservation::{Reservation, UNCOUNTED_BYTES};
use tonic::body::Body;

use crate::grpc::status_of;

/// Grows `reservation` with the buffer in which tonic gathers requests. That buffer, and so the reservation, keeps the
/// size of the longest message for as long as the stream lasts.
pub(crate) fn counted(body: Body, mut reservation: Reservation) -> Body {
    let mut boundaries = MessageBoundaries::default();
    Body::new(StreamBody::new(BodyStream::new(body).map(move |frame| {
        let before = boundaries.longest.max(UNCOUNTED_BYTES);
        frame.as_ref().ok().and_then(Frame::data_ref).inspect(|data| boundaries.pass(data));
        if boundaries.longest > before {
            reservation.grow_to(boundaries.longest).map_err(status_of).and(frame)
        } else {
            frame
        }
    })))
}
