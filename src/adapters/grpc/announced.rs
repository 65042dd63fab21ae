//! Counts the responses that are read whole from another call.

use futures_util::StreamExt;
use http_body::Frame;
use http_body_util::{BodyStream, StreamBody};
use tonic::body::Body;

use super::framing::PREFIX_BYTES;
use crate::core::error::ApiError;
use crate::node::room::{Room, UNCOUNTED_BYTES};

/// tonic sets a message's whole length aside when it sees the prefix, and keeps that until the call ends.
pub(in crate::adapters) fn counted(body: Body, mut room: Room) -> Body {
    let mut prefixes = Prefixes::default();
    Body::new(StreamBody::new(BodyStream::new(body).map(move |frame| {
        let longest = frame.as_ref().ok().and_then(Frame::data_ref).map_or(0, |data| prefixes.longest_in(data));
        if longest > UNCOUNTED_BYTES {
            room.grow_to(longest).or(Err(ApiError::ResponseDropped))?;
        }
        frame
    })))
}

#[derive(Default)]
struct Prefixes {
    prefix: Vec<u8>,
    /// Of the current message.
    bytes_to_come: usize,
}

impl Prefixes {
    fn longest_in(&mut self, mut data: &[u8]) -> usize {
        let mut longest = 0;
        while !data.is_empty() {
            let skipped = self.bytes_to_come.min(data.len());
            let taken = (PREFIX_BYTES - self.prefix.len()).min(data.len() - skipped);
            self.prefix.extend_from_slice(&data[skipped..skipped + taken]);
            (data, self.bytes_to_come) = (&data[skipped + taken..], self.bytes_to_come - skipped);
            if let [_, a, b, c, d] = self.prefix[..] {
                self.bytes_to_come = u32::from_be_bytes([a, b, c, d]) as usize;
                longest = longest.max(self.bytes_to_come);
                self.prefix.clear();
            }
        }
        longest
    }
}
