//! The last bytes of a WAL write, which say where the log ends after it.
//!
//! Without them, nobody could tell what a member had acknowledged once its last write was damaged. There are two copies,
//! so a flipped bit leaves one.

use super::Position;
use crate::proto::raft::{LogEnd, LogId};

/// A term, the number of entries, a checksum, and [`LAST_BYTE`].
const COPY_BYTES: usize = 8 + 8 + 4 + 1;
pub const BYTES: usize = 2 * COPY_BYTES;
/// No single flipped bit makes this zero, so a write's end can be found in the zeros without its header.
const LAST_BYTE: u8 = 0xff;

/// Encodes the trailer of a payload that ends at `payload_end`.
pub fn encode(end: LogEnd, payload_end: Position) -> [u8; BYTES] {
    let (term, entries) = end.last.map_or((0, 0), |last| (last.term, last.index + 1));
    let mut copy = [LAST_BYTE; COPY_BYTES];
    copy[..8].copy_from_slice(&term.to_le_bytes());
    copy[8..16].copy_from_slice(&entries.to_le_bytes());
    let checksum = payload_end.checksum(&copy[..16]);
    copy[16..20].copy_from_slice(&checksum.to_le_bytes());
    std::array::from_fn(|at| copy[at % COPY_BYTES])
}

/// Reads the trailer that ends at `payload_end`, if either copy is intact.
pub fn decode(segment: &[u8], payload_end: Position) -> Option<LogEnd> {
    let trailer = segment.get(payload_end.offset.checked_sub(BYTES)?..payload_end.offset)?;
    trailer.chunks(COPY_BYTES).find_map(|copy| {
        let (term, entries) = (u64::from_le_bytes(*copy.first_chunk()?), u64::from_le_bytes(*copy[8..].first_chunk()?));
        let end = LogEnd { last: entries.checked_sub(1).map(|index| LogId { term, index }) };
        (encode(end, payload_end).starts_with(copy) && end.last.is_none_or(|last| last.is_plausible())).then_some(end)
    })
}
