//! Reserves memory for gRPC responses by the length that their prefixes announce.

use futures_util::StreamExt;
use http_body::Frame;
use http_body_util::{BodyStream, StreamBody};
use quorate_host::grpc::framing::MessageBoundaries;
use quorate_rt::reservation::{Reservation, UNCOUNTED_BYTES};
use quorate_state::error::ApiError;
use tonic::body::Body;

use crate::grpc::status_of;

/// Grows `reservation` to the longest message that `body` announces. tonic allocates a message's whole length when it
/// sees the prefix, and keeps that buffer until the call ends.
pub(crate) fn counted(body: Body, mut reservation: Reservation) -> Body {
    let mut boundaries = MessageBoundaries::default();
    Body::new(StreamBody::new(BodyStream::new(body).map(move |frame| {
        let before = boundaries.longest_announced.max(UNCOUNTED_BYTES);
        frame.as_ref().ok().and_then(Frame::data_ref).inspect(|data| boundaries.pass(data));
        if boundaries.longest_announced > before {
            reservation.grow_to(boundaries.longest_announced).or(Err(ApiError::ResponseDropped)).map_err(status_of)?;
        }
        frame
    })))
}
