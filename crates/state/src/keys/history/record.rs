//! The short record of a recent change: its numbers, and where its key and value are.
//!
//! A record never outlives the process, so its layout is no part of the storage format.

use prost::encoding::{decode_varint, encode_varint};
use quorate_log::checksum;

use crate::{LeaseId, Revision};

const CHECKSUM_BYTES: usize = 4;

/// Where a key or a value is.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    /// The record holds these bytes itself.
    Inline(&'a [u8]),
    /// A part of one of the sources of the record's chunk.
    Source { position: usize, offset: usize, length: usize },
}

pub struct Record<'a> {
    pub create_revision: Revision,
    pub mod_revision: Revision,
    pub version: i64,
    pub lease: LeaseId,
    pub obsolete_bytes: u64,
    pub previous: u64,
    /// The checksum of the key and the value.
    pub checksum: u32,
    pub key: Place<'a>,
    pub value: Place<'a>,
}

/// A record's own checksum. It depends on the change's number, so that an intact record in the wrong place fails.
fn checksum_of(number: u64, body: &[u8]) -> [u8; CHECKSUM_BYTES] {
    (checksum(&[body]) ^ number as u32).to_le_bytes()
}

impl<'a> Record<'a> {
    pub fn encode(&self, number: u64, out: &mut Vec<u8>) {
        let start = out.len();
        let signed = [self.create_revision.0, self.mod_revision.0, self.version, self.lease.0];
        signed.into_iter().for_each(|field| encode_varint(field as u64, out));
        [self.obsolete_bytes, self.previous].into_iter().for_each(|field| encode_varint(field, out));
        out.extend(self.checksum.to_le_bytes());
        [self.key, self.value].into_iter().for_each(|place| place.encode(out));
        out.extend(checksum_of(number, &out[start..]));
    }

    /// Whether a record that is read from a file is as it was written.
    pub fn is_intact(number: u64, encoded: &[u8]) -> bool {
        encoded.split_last_chunk().is_some_and(|(body, stored)| checksum_of(number, body) == *stored)
    }

    #[inline]
    pub fn decode(mut body: &'a [u8]) -> Option<Self> {
        let mut next = || decode_varint(&mut body).ok();
        Some(Self {
            create_revision: Revision(next()? as i64),
            mod_revision: Revision(next()? as i64),
            version: next()? as i64,
            lease: LeaseId(next()? as i64),
            obsolete_bytes: next()?,
            previous: next()?,
            checksum: u32::from_le_bytes(body.split_off(..CHECKSUM_BYTES)?.try_into().ok()?),
            key: Place::decode(&mut body)?,
            value: Place::decode(&mut body)?,
        })
    }
}

impl<'a> Place<'a> {
    /// Encodes the length, and then either zero and the bytes, or the source counted from one and the offset.
    fn encode(self, out: &mut Vec<u8>) {
        match self {
            Self::Inline(bytes) => {
                [bytes.len(), 0].into_iter().for_each(|field| encode_varint(field as u64, out));
                out.extend_from_slice(bytes);
            }
            Self::Source { position, offset, length } => {
                [length, position + 1, offset].into_iter().for_each(|field| encode_varint(field as u64, out));
            }
        }
    }

    #[inline]
    fn decode(body: &mut &'a [u8]) -> Option<Self> {
        let mut next = || usize::try_from(decode_varint(body).ok()?).ok();
        match (next()?, next()?.checked_sub(1)) {
            (length, Some(position)) => Some(Self::Source { position, offset: next()?, length }),
            (length, None) => body.split_off(..length).map(Self::Inline),
        }
    }
}
