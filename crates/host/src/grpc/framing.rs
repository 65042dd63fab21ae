//! gRPC's message framing: each message has a prefix with a compression flag and its length.

use bytes::{BufMut, Bytes};
use prost::Message;

pub const PREFIX_BYTES: usize = 5;

pub fn prefix(length: u32) -> [u8; PREFIX_BYTES] {
    let [a, b, c, d] = length.to_be_bytes();
    [0, a, b, c, d]
}

/// Encodes a message with its prefix. The message must be smaller than 4 GiB.
pub fn framed(message: &impl Message) -> Bytes {
    let length = message.encoded_len();
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + length);
    bytes.put_slice(&prefix(length as u32));
    message.encode_raw(&mut bytes);
    bytes.into()
}

/// Tracks where gRPC messages begin and end in a byte stream, however the stream is cut into chunks.
#[derive(Default)]
pub struct MessageBoundaries {
    /// How many bytes of the current message have arrived, including its prefix.
    arrived: usize,
    /// The current message's length, as far as its prefix has arrived.
    length: u32,
    pub longest: usize,
    /// The greatest length that any prefix has announced, which is known before the message has arrived.
    pub longest_announced: usize,
}

impl MessageBoundaries {
    pub fn is_between_messages(&self) -> bool {
        self.arrived == 0
    }

    pub fn pass(&mut self, mut data: &[u8]) {
        while let Some(&byte) = data.first() {
            let taken = if self.arrived < PREFIX_BYTES {
                // The first byte is the compression flag, which the four length bytes shift out again.
                self.length = self.length << 8 | u32::from(byte);
                1
            } else {
                data.len().min(PREFIX_BYTES + self.length as usize - self.arrived)
            };
            (data, self.arrived) = (&data[taken..], self.arrived + taken);
            self.longest = self.longest.max(self.arrived);
            if self.arrived == PREFIX_BYTES {
                self.longest_announced = self.longest_announced.max(self.length as usize);
            }
            if self.arrived == PREFIX_BYTES + self.length as usize {
                self.arrived = 0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_message_is_found_however_the_bytes_are_cut() {
        let bytes = [0, 300, 7, 0, 256].map(|length| [&prefix(length)[..], &vec![0xff; length as usize]].concat());
        for chunk_bytes in 1..40 {
            let mut gauge = MessageBoundaries::default();
            bytes.concat().chunks(chunk_bytes).for_each(|chunk| gauge.pass(chunk));
            assert_eq!(
                (gauge.longest, gauge.longest_announced, gauge.arrived),
                (305, 300, 0),
                "in chunks of {chunk_bytes}"
            );
        }
    }
}
