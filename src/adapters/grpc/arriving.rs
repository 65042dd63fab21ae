//! Counts the buffer in which tonic gathers a stream's requests.

use futures_util::StreamExt;
use http_body::Frame;
use http_body_util::{BodyStream, StreamBody};
use tonic::Status;
use tonic::body::Body;

use super::framing::PREFIX_BYTES;
use crate::node::room::{Room, UNCOUNTED_BYTES};

/// The buffer keeps the size of the longest message for as long as the stream lasts, and so does its room.
pub(super) fn counted(body: Body, mut room: Room) -> Body {
    let mut gauge = Gauge::default();
    Body::new(StreamBody::new(BodyStream::new(body).map(move |frame| {
        let before = gauge.longest.max(UNCOUNTED_BYTES);
        frame.as_ref().ok().and_then(Frame::data_ref).inspect(|data| gauge.pass(data));
        if gauge.longest > before { room.grow_to(gauge.longest).map_err(Status::from).and(frame) } else { frame }
    })))
}

/// Follows the framing, wherever chunks happen to end.
#[derive(Default)]
struct Gauge {
    /// Of the current message, with its prefix.
    arrived: usize,
    /// What its prefix has said so far.
    length: u32,
    longest: usize,
}

impl Gauge {
    fn pass(&mut self, mut data: &[u8]) {
        while let Some(&byte) = data.first() {
            let taken = if self.arrived < PREFIX_BYTES {
                // The first byte, a flag, is shifted out again.
                self.length = self.length << 8 | u32::from(byte);
                1
            } else {
                data.len().min(PREFIX_BYTES + self.length as usize - self.arrived)
            };
            (data, self.arrived) = (&data[taken..], self.arrived + taken);
            self.longest = self.longest.max(self.arrived);
            if self.arrived == PREFIX_BYTES + self.length as usize {
                self.arrived = 0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::grpc::framing::prefix;

    #[test]
    fn the_longest_message_is_found_however_the_bytes_are_cut() {
        let bytes = [0, 300, 7, 0, 256].map(|length| [&prefix(length)[..], &vec![0xff; length as usize]].concat());
        for chunk_bytes in 1..40 {
            let mut gauge = Gauge::default();
            bytes.concat().chunks(chunk_bytes).for_each(|chunk| gauge.pass(chunk));
            assert_eq!((gauge.longest, gauge.arrived), (305, 0), "in chunks of {chunk_bytes}");
        }
    }
}
