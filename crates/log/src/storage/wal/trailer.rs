//! The last bytes of a WAL write, which stand in for its header and its records if those are damaged.
//!
//! Without them, nobody could tell what a member had acknowledged once its last write was damaged. There are two copies,
//! so a flipped bit leaves one.

use super::Position;
use crate::proto::raft::{LogEnd, LogId};
use crate::u32_at;

/// A term, the number of entries, the write's length and the segment's capacity.
const FIELD_BYTES: usize = 8 + 8 + 4 + 4;
/// The fields, their checksum, and [`LAST_BYTE`].
const COPY_BYTES: usize = FIELD_BYTES + 4 + 1;
pub const BYTES: usize = 2 * COPY_BYTES;
/// No single flipped bit makes this zero, so a write's end can be found in the zeros without its header.
const LAST_BYTE: u8 = 0xff;

#[derive(Clone, Copy)]
pub struct Trailer {
    /// Where the log ends after the write.
    pub end: LogEnd,
    /// The bytes from the start of the write's header to the end of this trailer.
    pub write_bytes: u32,
    /// The size that the segment was created with.
    pub capacity: u32,
}

impl Trailer {
    /// Encodes the trailer of a payload that ends at `payload_end`.
    pub fn encode(&self, payload_end: Position) -> [u8; BYTES] {
        let (term, entries) = self.end.last.map_or((0, 0), |last| (last.term, last.index + 1));
        let mut copy = [LAST_BYTE; COPY_BYTES];
        copy[..8].copy_from_slice(&term.to_le_bytes());
        copy[8..16].copy_from_slice(&entries.to_le_bytes());
        copy[16..20].copy_from_slice(&self.write_bytes.to_le_bytes());
        copy[20..24].copy_from_slice(&self.capacity.to_le_bytes());
        let checksum = payload_end.checksum(&copy[..FIELD_BYTES]);
        copy[FIELD_BYTES..][..4].copy_from_slice(&checksum.to_le_bytes());
        std::array::from_fn(|at| copy[at % COPY_BYTES])
    }

    /// Reads the trailer that ends at `payload_end`, if either copy is intact.
    pub fn decode(segment: &[u8], payload_end: Position) -> Option<Self> {
        let copies = segment.get(payload_end.offset.checked_sub(BYTES)?..payload_end.offset)?;
        copies.chunks(COPY_BYTES).find_map(|copy| {
            let u64_at = |at: usize| copy[at..].first_chunk().copied().map(u64::from_le_bytes);
            let (term, entries) = (u64_at(0)?, u64_at(8)?);
            let end = LogEnd { last: entries.checked_sub(1).map(|index| LogId { term, index }) };
            let trailer = Self { end, write_bytes: u32_at(copy, 16)?, capacity: u32_at(copy, 20)? };
            let is_sound = trailer.encode(payload_end).starts_with(copy);
            (is_sound && end.last.is_none_or(|last| last.is_plausible())).then_some(trailer)
        })
    }
}
