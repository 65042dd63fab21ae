//! Counts the items of a message's lists before it is decoded. Each can take two bytes in the message, and a hundred
//! times that in memory.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost_reflect::{Kind, MessageDescriptor};
use quorate_state::error::ApiError;

/// Roughly the memory that one decoded item takes.
pub const ITEM_BYTES: usize = 160;
/// The smallest encoding of a meaningful item: a key of one byte, in a message of its own.
const ENCODED_ITEM_BYTES_MIN: usize = 5;
const ITEMS_ALWAYS_TAKEN: usize = 1024;
/// The deepest nesting that is counted. Decoding refuses anything deeper.
const DEPTH_MAX: usize = 100;

struct Count {
    items: usize,
    items_max: usize,
    txn_operations_max: usize,
}

/// Returns the number of items in a request, or refuses it as soon as it has too many to be valid.
pub fn check(kind: &MessageDescriptor, encoded: &[u8], txn_operations_max: usize) -> Result<usize, ApiError> {
    let items_max = encoded.len() / ENCODED_ITEM_BYTES_MIN + ITEMS_ALWAYS_TAKEN;
    let mut count = Count { items: 0, items_max, txn_operations_max };
    count.walk(kind, encoded, DEPTH_MAX).map(|_| count.items).ok_or_else(|| too_many(kind))
}

pub fn count(kind: &MessageDescriptor, encoded: &[u8]) -> usize {
    let mut count = Count { items: 0, items_max: usize::MAX, txn_operations_max: usize::MAX };
    count.walk(kind, encoded, DEPTH_MAX);
    count.items
}

pub fn is_txn(kind: &MessageDescriptor) -> bool {
    kind.full_name() == "etcdserverpb.TxnRequest"
}

pub fn too_many(kind: &MessageDescriptor) -> ApiError {
    if is_txn(kind) { ApiError::TooManyOps } else { ApiError::Invalid("the request has too many items") }
}

impl Count {
    /// Counts a message's items. Returns how much of the limit on operations it uses, or `None` if it exceeds a limit.
    /// It stops at malformed input, as decoding will.
    fn walk(&mut self, kind: &MessageDescriptor, mut encoded: &[u8], depth_left: usize) -> Option<usize> {
        let (is_txn, mut lengths, mut longest, mut nested) = (is_txn(kind), [0; 4], 0, 0);
        while depth_left > 0
            && let Ok((number, wire_type)) = decode_key(&mut encoded)
        {
            let mut value = encoded;
            if skip_field(wire_type, number, &mut encoded, DecodeContext::default()).is_err() {
                break;
            }
            let Some(field) = kind.get_field(number) else { continue };
            let is_delimited = wire_type == WireType::LengthDelimited;
            let length = if is_delimited { decode_varint(&mut value).unwrap_or(0) as usize } else { 0 };
            if field.is_list() || field.is_map() {
                self.items += if field.is_packed() && is_delimited { length } else { 1 };
            }
            if let Some(list) = lengths.get_mut(number as usize).filter(|_| is_txn) {
                *list += 1;
                longest = longest.max(*list);
            }
            if let (Kind::Message(inner), 1..) = (field.kind(), length) {
                nested = nested.max(self.walk(&inner, value.get(..length)?, depth_left - 1)?);
            }
            if self.items > self.items_max || longest + nested > self.txn_operations_max {
                return None;
            }
        }
        Some(longest + nested)
    }
}
