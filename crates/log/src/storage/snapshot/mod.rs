//! The snapshot file, for any state machine: a sequence of checksummed blocks.
//!
//! Data blocks come first and are read on demand, by offset. Index blocks follow and are read at start.
//! The last block is the footer, and the file ends with the footer's offset.

mod assembly;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;

pub use self::assembly::{Assembly, intact_blocks};
use super::damage::{Damage, Problem};
use crate::proto::raft::{SnapshotFooter, SnapshotMeta};
use crate::versions::REBUILDS_SINCE;
use crate::{FORMAT_VERSION, LogIndex, checksum, membership, u32_at};

pub const FOLDER: &str = "snap";
const MAGIC: &[u8; 8] = b"QRTSNAPS";
const PREAMBLE_BYTES: usize = 12;
const BLOCK_HEADER_BYTES: usize = 8;
const TRAILER_BYTES: usize = 8;
pub const ROWS_PER_BLOCK: usize = if cfg!(test) { 3 } else { 4096 };
/// A block takes no more rows once it holds this many bytes, since one row can be as large as a request.
pub const BLOCK_BYTES_TARGET: usize = 1 << 20;

/// Takes rows of varying size from `next` until they fill one block.
pub fn next_rows<T: Message>(mut next: impl FnMut() -> Option<T>) -> Vec<T> {
    let (mut rows, mut bytes) = (Vec::new(), 0);
    while rows.len() < ROWS_PER_BLOCK
        && bytes < BLOCK_BYTES_TARGET
        && let Some(row) = next()
    {
        bytes += row.encoded_len();
        rows.push(row);
    }
    rows
}

pub fn path(last: LogIndex) -> String {
    format!("{FOLDER}/{last:016x}.snap")
}

pub fn last_index(file_name: &str) -> Option<LogIndex> {
    let index = u64::from_str_radix(file_name.strip_suffix(".snap")?, 16).ok()?;
    path(LogIndex(index)).ends_with(&format!("/{file_name}")).then_some(LogIndex(index))
}

/// A block's checksum. It covers the offset too, so that an intact block in the wrong place fails.
fn block_checksum(offset: usize, length_and_payload: &[u8]) -> u32 {
    checksum(&[&(offset as u64).to_le_bytes(), length_and_payload])
}

/// The block that `bytes` begin with, if it is intact and belongs at `offset`.
fn first_block(bytes: &[u8], offset: usize) -> Option<&[u8]> {
    let block = bytes.get(..BLOCK_HEADER_BYTES + u32_at(bytes, 4)? as usize)?;
    (u32_at(block, 0)? == block_checksum(offset, &block[4..])).then_some(block)
}

fn preamble(format: u32) -> Vec<u8> {
    [MAGIC.as_slice(), &format.to_le_bytes()].concat()
}

/// Encodes a snapshot. The caller drains it with [`take`](Self::take), so only a piece is ever in memory.
pub struct SnapshotWriter {
    buffer: Vec<u8>,
    format: u32,
    taken: usize,
    index_offset: Option<usize>,
    digest: Box<blake3::Hasher>,
}

impl Default for SnapshotWriter {
    fn default() -> Self {
        Self::new(FORMAT_VERSION)
    }
}

impl SnapshotWriter {
    pub fn new(format: u32) -> Self {
        Self { buffer: preamble(format), format, taken: 0, index_offset: None, digest: Box::default() }
    }

    /// Appends a data block, and returns the offset by which to read it back.
    pub fn data_block(&mut self, message: &impl Message) -> u64 {
        self.data_block_with(|out| message.encode_raw(out))
    }

    /// Appends a data block whose message `encode` writes.
    pub fn data_block_with(&mut self, encode: impl FnOnce(&mut Vec<u8>)) -> u64 {
        assert!(self.index_offset.is_none(), "data blocks come before index blocks");
        self.block(encode) as u64
    }

    pub fn index_block(&mut self, message: &impl Message) {
        let offset = self.block(|out| message.encode_raw(out));
        self.index_offset.get_or_insert(offset);
    }

    /// The offset in the file at which the next block's message will begin.
    pub fn next_message_offset(&self) -> u64 {
        (self.taken + self.buffer.len() + BLOCK_HEADER_BYTES) as u64
    }

    pub fn finish(&mut self, meta: SnapshotMeta) {
        let index_offset = self.index_offset.unwrap_or(self.taken + self.buffer.len()) as u64;
        let digest = (self.format >= REBUILDS_SINCE).then(|| Bytes::copy_from_slice(self.digest.finalize().as_bytes()));
        let footer =
            SnapshotFooter { meta: Some(meta), index_offset, format: self.format, digest: digest.unwrap_or_default() };
        let footer_offset = self.block(|out| footer.encode_raw(out)) as u64;
        self.buffer.extend(footer_offset.to_le_bytes());
    }

    /// Allocates the next piece at once. Growing it step by step leaves the allocator with megabytes on each thread.
    pub fn reserve(&mut self, piece_bytes: usize) {
        self.buffer.reserve_exact(piece_bytes + piece_bytes / 4);
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffer.len()
    }

    pub fn take(&mut self) -> Bytes {
        self.taken += self.buffer.len();
        std::mem::take(&mut self.buffer).into()
    }

    fn block(&mut self, encode: impl FnOnce(&mut Vec<u8>)) -> usize {
        let (start, offset) = (self.buffer.len(), self.taken + self.buffer.len());
        self.buffer.extend([0; BLOCK_HEADER_BYTES]);
        encode(&mut self.buffer);
        let length = u32::try_from(self.buffer.len() - start - BLOCK_HEADER_BYTES).expect("a block is under 4 GiB");
        self.buffer[start + 4..start + BLOCK_HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
        let checksum = block_checksum(offset, &self.buffer[start + 4..]);
        self.buffer[start..start + 4].copy_from_slice(&checksum.to_le_bytes());
        self.digest.update(&self.buffer[start..start + BLOCK_HEADER_BYTES]);
        offset
    }
}

/// A snapshot's bytes, usually a mapped file. Every read verifies its block's checksum.
#[derive(Clone)]
pub struct SnapshotFile {
    name: Arc<str>,
    bytes: Bytes,
    meta: Arc<SnapshotMeta>,
    index_offset: usize,
    footer_offset: usize,
}

impl SnapshotFile {
    /// Opens a snapshot. Only the header and the footer are read, unless the footer is damaged.
    pub fn open(name: &str, bytes: Bytes) -> Result<Self, Damage> {
        let mut file = Self { name: name.into(), bytes, meta: Arc::default(), index_offset: 0, footer_offset: 0 };
        let (body, trailer) = file.bytes.split_last_chunk().ok_or_else(|| file.damage(0, Problem::CutShort))?;
        let format = u32_at(body, MAGIC.len()).filter(|_| body.starts_with(MAGIC));
        let format = format.ok_or_else(|| file.damage(0, Problem::Checksum))?;
        let footer_offset = u64::from_le_bytes(*trailer) as usize;
        let footer = file.footer(footer_offset..body.len());
        // No checksum covers the preamble, so an intact footer overrules it. A later format may have no such footer.
        if footer.as_ref().is_ok_and(|footer| footer.format.max(1) != format) {
            return Err(file.damage(0, Problem::Checksum));
        }
        if format > FORMAT_VERSION {
            return Err(file.damage(0, Problem::LaterFormat(format)));
        }
        let footer = footer?;
        let (meta, index_offset) = (footer.meta.unwrap_or_default(), footer.index_offset as usize);
        let sound = (PREAMBLE_BYTES..=footer_offset).contains(&index_offset)
            && [meta.last, meta.membership_id].iter().flatten().all(|id| id.is_plausible())
            && meta.membership.as_ref().is_none_or(membership::is_well_formed);
        if !sound {
            return Err(file.damage(footer_offset, Problem::Inconsistent));
        }
        (file.meta, file.index_offset, file.footer_offset) = (Arc::new(meta), index_offset, footer_offset);
        Ok(file)
    }

    pub fn meta(&self) -> &SnapshotMeta {
        &self.meta
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn data_block<M: Message + Default>(&self, offset: u64) -> Result<M, Damage> {
        self.decode(offset as usize).map(|(message, _)| message)
    }

    /// The encoded message of a data block.
    pub fn data_bytes(&self, offset: u64) -> Result<&[u8], Damage> {
        self.payload(offset as usize).map(|(payload, _)| payload)
    }

    /// A part of a block, for a reader that has kept a checksum of just that part.
    pub fn verified(&self, offset: u64, length: usize, expected: u32) -> Result<&[u8], Damage> {
        let part = self.bytes.get(offset as usize..).and_then(|rest| rest.get(..length));
        part.filter(|part| checksum(&[part]) == expected).ok_or_else(|| self.damage(offset as usize, Problem::Checksum))
    }

    pub fn read_index<M: Message + Default>(&self, mut visit: impl FnMut(M)) -> Result<(), Damage> {
        self.read_index_with_offsets(|message, _| visit(message))
    }

    /// Gives `visit` each index block, with the offset in the file at which its message begins.
    pub fn read_index_with_offsets<M: Message + Default>(&self, mut visit: impl FnMut(M, u64)) -> Result<(), Damage> {
        let mut offset = self.index_offset;
        while offset < self.footer_offset {
            let (message, next) = self.decode(offset)?;
            visit(message, (offset + BLOCK_HEADER_BYTES) as u64);
            offset = next;
        }
        Ok(())
    }

    /// Verifies about `bytes_max` of blocks from `offset` on, which is zero at first.
    /// Returns the next offset, or `None` at the end.
    pub fn scrub(&self, offset: usize, bytes_max: usize) -> Result<Option<usize>, Damage> {
        let mut next = offset.max(PREAMBLE_BYTES);
        while next <= self.footer_offset {
            next = self.payload(next)?.1;
            if next - offset >= bytes_max && next <= self.footer_offset {
                return Ok(Some(next));
            }
        }
        Self::open(&self.name, self.bytes.clone()).map(|_| None)
    }

    /// The error for an index whose blocks pass their checksums, but do not describe a valid state.
    pub fn inconsistent(&self) -> Damage {
        self.damage(self.index_offset, Problem::Inconsistent)
    }

    fn footer(&self, place: Range<usize>) -> Result<SnapshotFooter, Damage> {
        if !(PREAMBLE_BYTES..place.end).contains(&place.start) {
            return Err(self.damage(place.end, Problem::CutShort));
        }
        if !self.payload(place.start).is_ok_and(|(_, end)| end == place.end) {
            return Err(self.first_damage());
        }
        self.decode(place.start).map(|(footer, _)| footer)
    }

    /// Finds the first damaged block. When the trailer points to no footer, either may be at fault, and only a scan
    /// from the start tells which.
    fn first_damage(&self) -> Damage {
        let mut offset = PREAMBLE_BYTES;
        while offset + TRAILER_BYTES < self.bytes.len()
            && let Ok((_, next)) = self.payload(offset)
        {
            offset = next;
        }
        self.damage(offset, Problem::Checksum)
    }

    fn damage(&self, offset: usize, problem: Problem) -> Damage {
        Damage::new(&*self.name, offset, problem)
    }

    fn decode<M: Message + Default>(&self, offset: usize) -> Result<(M, usize), Damage> {
        let (payload, end) = self.payload(offset)?;
        let message = M::decode(self.bytes.slice_ref(payload));
        Ok((message.map_err(|_| self.damage(offset, Problem::Undecodable))?, end))
    }

    fn payload(&self, offset: usize) -> Result<(&[u8], usize), Damage> {
        let block = self.bytes.get(offset..).and_then(|rest| first_block(rest, offset));
        let block = block.ok_or_else(|| self.damage(offset, Problem::Checksum))?;
        Ok((&block[BLOCK_HEADER_BYTES..], offset + block.len()))
    }
}

/// A point-in-time view of a state machine, which is written to a snapshot while commands go on being applied.
pub trait Frozen: Send + 'static {
    /// Writes the next small part of the state, and returns false once all of it is written.
    fn write_more(&mut self, out: &mut SnapshotWriter) -> Result<bool, Damage>;
}
