//! The framing of the write-ahead log.
//!
//! A segment is a sequence of writes. Each starts on a sector boundary, so that no write touches a sector holding an
//! earlier one, and none is begun before the previous one is synced. Recovery relies on those two facts.

mod recovery;
mod scan;
mod trailer;

#[cfg(test)]
mod tests;

use bytes::Bytes;
use prost::Message;

pub use self::recovery::{Recovered, Tail, recover};
pub use self::scan::scan;
use self::trailer::Trailer;
use crate::proto::raft::wal_record::Record;
use crate::proto::raft::{LogEnd, WalRecord, WalWrite};
use crate::{checksum, u32_at};

pub const SECTOR_BYTES: usize = 512;
/// What a member is given in place of a sector that cannot be read. It must pass neither for the zeros of unused space
/// nor, by accident, for part of a value such as a run of `ff`.
pub const UNREADABLE_SECTOR: [u8; SECTOR_BYTES] = {
    const PATTERN: &[u8] = b"QRTUNRD\xff";
    let (mut sector, mut at) = ([0; SECTOR_BYTES], 0);
    while at < SECTOR_BYTES {
        sector[at] = PATTERN[at % PATTERN.len()];
        at += 1;
    }
    sector
};
pub const FOLDER: &str = "wal";
const HEADER_BYTES: usize = 16;
/// The last format version that changed the layout of writes.
const HEADER_FORMAT: u32 = 1;

pub const OWNER_SUFFIX: &str = ".owner";

/// The name of the empty file that marks which data folder a WAL belongs to.
pub fn owner_mark(folder_id: u64) -> String {
    format!("{folder_id:016x}{OWNER_SUFFIX}")
}

pub fn segment_path(number: u64) -> String {
    format!("{FOLDER}/{number:016x}.wal")
}

pub fn segment_number(file_name: &str) -> Option<u64> {
    let number = u64::from_str_radix(file_name.strip_suffix(".wal")?, 16).ok()?;
    segment_path(number).ends_with(&format!("/{file_name}")).then_some(number)
}

/// Where a write belongs. It seeds the header's checksum, so that a misdirected sector, another member's file, or a
/// user's value made to look like a header never passes for a write.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub folder_id: u64,
    pub segment: u64,
    pub offset: usize,
}

impl Position {
    fn checksum(&self, fields: &[u8]) -> u32 {
        let offset = self.offset as u64;
        checksum(&[&self.folder_id.to_le_bytes(), &self.segment.to_le_bytes(), &offset.to_le_bytes(), fields])
    }
}

/// The records that go to the disk together in one write.
pub struct Write {
    payload: WalWrite,
    end_after: LogEnd,
}

impl Write {
    /// `end_after` is where the log ends once the records are applied to it.
    pub fn new(records: impl IntoIterator<Item = Record>, end_after: LogEnd) -> Self {
        let records = records.into_iter().map(|record| WalRecord { record: Some(record) }).collect();
        // The trailer depends on the write's position, so `encode` fills it in.
        Self { payload: WalWrite { records, trailer: Bytes::from_static(&[0; trailer::BYTES]) }, end_after }
    }

    /// The bytes that the write takes in a segment, including its header and padding.
    pub fn length(&self) -> usize {
        (HEADER_BYTES + self.payload.encoded_len()).next_multiple_of(SECTOR_BYTES)
    }

    /// Encodes the write for its place in a segment that was created with `capacity` bytes.
    pub fn encode(&self, position: Position, capacity: usize) -> Bytes {
        let mut bytes = Vec::with_capacity(self.length());
        bytes.resize(HEADER_BYTES, 0);
        self.payload.encode(&mut bytes).expect("a vector grows as needed");
        let payload_end = Position { offset: position.offset + bytes.len(), ..position };
        let write_bytes = u32::try_from(bytes.len()).expect("the log's backlog is bounded far below 4 GiB");
        let capacity = u32::try_from(capacity).unwrap_or(u32::MAX);
        bytes.truncate(bytes.len() - trailer::BYTES);
        bytes.extend(Trailer { end: self.end_after, write_bytes, capacity }.encode(payload_end));
        let (header, payload) = bytes.split_at_mut(HEADER_BYTES);
        let length = write_bytes - HEADER_BYTES as u32;
        header[4..8].copy_from_slice(&HEADER_FORMAT.to_le_bytes());
        header[8..12].copy_from_slice(&length.to_le_bytes());
        header[12..].copy_from_slice(&checksum(&[payload]).to_le_bytes());
        let header_checksum = position.checksum(&header[4..]);
        header[..4].copy_from_slice(&header_checksum.to_le_bytes());
        bytes.resize(bytes.len().next_multiple_of(SECTOR_BYTES), 0);
        bytes.into()
    }
}

/// The records of a write that was just encoded, borrowing from `written`.
pub fn records_of(written: &Bytes) -> Option<impl Iterator<Item = Record> + use<>> {
    let length = u32_at(written, 8)? as usize;
    written.get(HEADER_BYTES..HEADER_BYTES + length).and_then(|payload| decode(written.slice_ref(payload)))
}

fn decode(payload: Bytes) -> Option<impl Iterator<Item = Record> + use<>> {
    Some(WalWrite::decode(payload).ok()?.records.into_iter().filter_map(|record| record.record))
}

/// The header at `position`, if it is valid.
fn header_at(segment: &[u8], position: Position) -> Option<&[u8]> {
    let header = segment.get(position.offset..position.offset + HEADER_BYTES)?;
    let sound = u32_at(header, 4)? == HEADER_FORMAT && u32_at(header, 0)? == position.checksum(&header[4..]);
    sound.then_some(header)
}

/// Where the payload of the write at `position` ends, if its header is valid. That may be beyond the segment's end.
fn payload_end(segment: &[u8], position: Position) -> Option<usize> {
    Some(position.offset + HEADER_BYTES + u32_at(header_at(segment, position)?, 8)? as usize)
}

/// Whether every sector of a write at `position` has reached the disk. If such a write is broken, it is damaged and not
/// torn: segments are zeroed in advance, so a sector that a power cut kept from the disk reads as zeros.
fn has_all_its_sectors(segment: &[u8], position: Position) -> bool {
    let rest = segment.get(position.offset..).unwrap_or_default();
    match payload_end(segment, position) {
        // Without a header only the first sector is known to be the write's. Fewer bytes are a stray flip in the zeros.
        None => rest.iter().take(SECTOR_BYTES).filter(|&&byte| byte != 0).count() > HEADER_BYTES,
        Some(end) => {
            end.next_multiple_of(SECTOR_BYTES) <= segment.len()
                && segment[end - 1] != 0
                && segment[position.offset..end].chunks(SECTOR_BYTES).all(|sector| sector.iter().any(|&byte| byte != 0))
        }
    }
}

/// Whether a later sector shows a write that began after the one at `position`, or cannot be read and so may hide one.
/// No write begins before the previous one is synced, so a broken write at `position` is then damaged and not torn.
fn may_be_followed(segment: &[u8], position: Position) -> bool {
    let sectors = (0..).step_by(SECTOR_BYTES).zip(segment.chunks(SECTOR_BYTES));
    sectors.filter(|&(offset, sector)| offset > position.offset && !is_zeroed(sector)).any(|(offset, sector)| {
        let used = Position { offset: offset + used_bytes(sector), ..position };
        let began_later = |trailer: Trailer| used.offset > position.offset + trailer.write_bytes as usize;
        sector == UNREADABLE_SECTOR
            || header_at(segment, Position { offset, ..position }).is_some()
            || Trailer::decode(segment, used).is_some_and(began_later)
    })
}

fn is_zeroed(sector: &[u8]) -> bool {
    sector == &[0; SECTOR_BYTES][..sector.len()]
}

/// The length without the zeros at the end.
fn used_bytes(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)
}

/// The payload of the write at `position` and the offset of the next write, if the write is intact.
fn write_at(segment: &Bytes, position: Position) -> Option<(Bytes, usize)> {
    let (start, end) = (position.offset + HEADER_BYTES, payload_end(segment, position)?);
    let next = end.next_multiple_of(SECTOR_BYTES);
    let whole = next <= segment.len() && u32_at(segment, position.offset + 12)? == checksum(&[&segment[start..end]]);
    whole.then(|| (segment.slice(start..end), next))
}
