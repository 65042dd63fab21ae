//! One change as it is read from the history, and its protobuf encodings.

use bytes::Bytes;
use prost::encoding::{self, DecodeContext, WireType};

use crate::proto::mvcc::KeyValue;
use crate::{LeaseId, Revision};

/// A put or a deletion. Its key and value are borrowed from a mapped file, which would show damage that strikes after
/// the checksum was verified. So whatever is kept for longer than the borrow, such as a response, is a copy.
#[derive(Clone, Copy, Default)]
pub struct StoredChange<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub create_revision: Revision,
    pub mod_revision: Revision,
    /// The number of puts since the key was created, or zero for a deletion.
    pub version: i64,
    pub lease: LeaseId,
    /// The bytes that a compaction frees once it passes this change, counted from the first change ever.
    pub obsolete_bytes: u64,
    /// The number of the previous change to the same key, or zero.
    pub previous: u64,
    /// The file or log entry that `value` is a part of.
    pub(in crate::keys) value_source: Option<&'a Bytes>,
}

impl<'a> StoredChange<'a> {
    pub fn to_key_value(self) -> KeyValue {
        KeyValue {
            key: Bytes::copy_from_slice(self.key),
            create_revision: self.create_revision.0,
            mod_revision: self.mod_revision.0,
            version: self.version,
            value: Bytes::copy_from_slice(self.value),
            lease: self.lease.0,
        }
    }

    /// The value without a copy, for a later change that keeps it.
    pub(in crate::keys) fn shared_value(self) -> Bytes {
        self.value_source.map_or_else(|| Bytes::copy_from_slice(self.value), |source| source.slice_ref(self.value))
    }

    /// Appends the bytes that the change's [`KeyValue`] has as field `tag` of a message.
    pub(in crate::keys) fn encode_key_value(&self, tag: u32, out: &mut Vec<u8>) {
        let numbers = [self.create_revision.0, self.mod_revision.0, self.version, self.lease.0];
        let heads =
            numbers.map(|number| number as u64).into_iter().chain([self.key, self.value].map(|it| it.len() as u64));
        let head_bytes: usize =
            heads.filter(|&head| head != 0).map(|head| 1 + encoding::encoded_len_varint(head)).sum();
        encoding::encode_key(tag, WireType::LengthDelimited, out);
        encoding::encode_varint((head_bytes + self.key.len() + self.value.len()) as u64, out);
        encode_bytes(1, self.key, out);
        (2..).zip(&numbers[..3]).for_each(|(tag, &number)| encode_number(tag, number as u64, out));
        encode_bytes(5, self.value, out);
        encode_number(6, self.lease.0 as u64, out);
    }

    /// Appends the change as the message `Change`, which is a data block of a snapshot.
    pub(in crate::keys) fn encode(&self, out: &mut Vec<u8>) {
        self.encode_key_value(1, out);
        encode_number(2, self.obsolete_bytes, out);
    }

    /// Reads the message `Change` without copying it.
    pub(super) fn decode(encoded: &'a [u8]) -> Option<Self> {
        let (mut change, mut kv) = (Self::default(), &[][..]);
        read_fields(encoded, |tag, number, bytes| match tag {
            1 => kv = bytes,
            2 => change.obsolete_bytes = number,
            _ => {}
        })?;
        read_fields(kv, |tag, number, bytes| match tag {
            1 => change.key = bytes,
            2 => change.create_revision = Revision(number as i64),
            3 => change.mod_revision = Revision(number as i64),
            4 => change.version = number as i64,
            5 => change.value = bytes,
            6 => change.lease = LeaseId(number as i64),
            _ => {}
        })?;
        Some(change)
    }
}

fn encode_number(tag: u32, number: u64, out: &mut Vec<u8>) {
    if number != 0 {
        encoding::uint64::encode(tag, &number, out);
    }
}

fn encode_bytes(tag: u32, bytes: &[u8], out: &mut Vec<u8>) {
    if !bytes.is_empty() {
        encoding::encode_key(tag, WireType::LengthDelimited, out);
        encoding::encode_varint(bytes.len() as u64, out);
        out.extend_from_slice(bytes);
    }
}

/// Calls `visit` with each field's tag, and with its number or its bytes.
fn read_fields<'a>(mut message: &'a [u8], mut visit: impl FnMut(u32, u64, &'a [u8])) -> Option<()> {
    while !message.is_empty() {
        match encoding::decode_key(&mut message).ok()? {
            (tag, WireType::Varint) => visit(tag, encoding::decode_varint(&mut message).ok()?, &[]),
            (tag, WireType::LengthDelimited) => {
                let length = encoding::decode_varint(&mut message).ok()?.try_into().ok()?;
                visit(tag, 0, message.split_off(..length)?);
            }
            (tag, other) => encoding::skip_field(other, tag, &mut message, DecodeContext::default()).ok()?,
        }
    }
    Some(())
}
