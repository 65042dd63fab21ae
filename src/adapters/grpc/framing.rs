//! How gRPC marks off a message: a byte that says whether it is compressed, and its length.

use bytes::{BufMut, Bytes};
use prost::Message;

pub const PREFIX_BYTES: usize = 5;

pub fn prefix(length: u32) -> [u8; PREFIX_BYTES] {
    let [a, b, c, d] = length.to_be_bytes();
    [0, a, b, c, d]
}

/// For a message that is known to be below 4 GiB.
pub fn framed(message: &impl Message) -> Bytes {
    framed_with_length(message, message.encoded_len()).into()
}

pub fn framed_with_length(message: &impl Message, length: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + length);
    bytes.put_slice(&prefix(length as u32));
    message.encode_raw(&mut bytes);
    bytes
}
