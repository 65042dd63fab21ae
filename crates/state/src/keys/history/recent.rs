//! The changes since the last snapshot, as chunks of [records](super::record).

use std::sync::Arc;

use bytes::Bytes;
use quorate_log::storage::damage::Damage;
use quorate_log::{LogIndex, checksum};

use super::record::{Place, Record};
use super::{Link, StoredChange};
use crate::log_entry::{LogEntry, damage, offset_in, relocate};
use crate::proto::mvcc::KeyValue;

/// How many changes a chunk holds. A frozen view shares whole chunks, and a later write copies at most one.
const CHUNK_CHANGES: usize = if cfg!(test) { 4 } else { 128 };
/// A chunk begins with the end of each of its records, in two bytes each.
const ENDS_BYTES: usize = 2 * CHUNK_CHANGES;
/// A key or value outside the log entry is copied into its record up to this size, which keeps a chunk under 64 KiB.
const INLINE_BYTES_MAX: usize = if cfg!(test) { 2 } else { 128 };
const USUAL_RECORD_BYTES: usize = 48;

#[derive(Clone, Default)]
pub struct Recent {
    /// The number of the change before the first in `full`.
    origin: u64,
    full: Arc<Vec<Arc<Chunk<Bytes>>>>,
    /// How many of the first chunks in `full` have their records in a file.
    spilled: usize,
    open: Arc<Chunk<Vec<u8>>>,
    open_changes: usize,
}

#[derive(Clone, Default)]
struct Chunk<Records> {
    records: Records,
    sources: Vec<Source>,
    /// The latest log entry that this chunk or an earlier one points into.
    last_entry: LogIndex,
}

/// Bytes that records point into.
#[derive(Clone)]
struct Source {
    bytes: Bytes,
    kind: SourceKind,
    /// The last change that needs them.
    last_change: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SourceKind {
    Entry(LogIndex),
    /// A value that a change has kept, which is a view of the file that held the previous change.
    KeptValue,
    /// One key or value that is in no log entry, such as a key that a range deletion has found.
    Single,
}

impl Chunk<Vec<u8>> {
    fn place<'a>(&mut self, bytes: &'a Bytes, number: u64, entry: Option<&LogEntry>) -> Place<'a> {
        let in_entry = entry.and_then(|(index, whole)| Some((*index, whole, offset_in(whole, bytes)?)));
        let (source, kind, offset) = match in_entry.filter(|_| !bytes.is_empty()) {
            None if bytes.len() <= INLINE_BYTES_MAX => return Place::Inline(bytes),
            None => (bytes, SourceKind::Single, 0),
            Some((index, whole, offset)) => {
                self.last_entry = index;
                (whole, SourceKind::Entry(index), offset)
            }
        };
        match self.sources.last_mut().filter(|last| last.kind == kind && kind != SourceKind::Single) {
            Some(last) => last.last_change = number,
            None => self.sources.push(Source { bytes: source.clone(), kind, last_change: number }),
        }
        Place::Source { position: self.sources.len() - 1, offset, length: bytes.len() }
    }
}

impl Recent {
    pub fn after(origin: u64) -> Self {
        Self { origin, ..Self::default() }
    }

    pub fn end(&self) -> u64 {
        self.origin + (self.full.len() * CHUNK_CHANGES + self.open_changes) as u64 + 1
    }

    pub fn push(&mut self, kv: KeyValue, previous: u64, obsolete_bytes: u64, entry: Option<&LogEntry>) {
        if self.open_changes == CHUNK_CHANGES {
            self.close_chunk();
        }
        let (number, chunk) = (self.end(), Arc::make_mut(&mut self.open));
        if chunk.records.is_empty() {
            chunk.records.reserve(ENDS_BYTES + CHUNK_CHANGES * USUAL_RECORD_BYTES);
            chunk.records.resize(ENDS_BYTES, 0);
        }
        let record = Record {
            create_revision: kv.create_revision(),
            mod_revision: kv.mod_revision(),
            version: kv.version,
            lease: kv.lease(),
            obsolete_bytes,
            previous,
            checksum: checksum(&[&kv.key, &kv.value]),
            key: chunk.place(&kv.key, number, entry),
            value: chunk.place(&kv.value, number, entry),
        };
        record.encode(number, &mut chunk.records);
        let end = u16::try_from(chunk.records.len()).expect("a record is under 512 bytes");
        chunk.records[2 * self.open_changes..][..2].copy_from_slice(&end.to_le_bytes());
        self.open_changes += 1;
    }

    fn close_chunk(&mut self) {
        let Chunk { records, sources, last_entry } = Arc::make_mut(&mut self.open);
        let full =
            Chunk { records: Bytes::copy_from_slice(records), sources: sources.to_vec(), last_entry: *last_entry };
        Arc::make_mut(&mut self.full).push(Arc::new(full));
        records.clear();
        sources.clear();
        self.open_changes = 0;
    }

    pub fn note_value_kept(&mut self) {
        if let Ok((Record { value: Place::Source { position, .. }, .. }, sources)) = self.record(self.end() - 1)
            && sources[position].kind == SourceKind::Single
        {
            Arc::make_mut(&mut self.open).sources[position].kind = SourceKind::KeptValue;
        }
    }

    pub fn link(&self, number: u64) -> Result<Link, Damage> {
        self.record(number).map(|(record, _)| Link { revision: record.mod_revision, previous: record.previous })
    }

    pub fn get(&self, number: u64) -> Result<StoredChange<'_>, Damage> {
        let (record, sources) = self.record(number)?;
        let find = |place| match place {
            Place::Inline(bytes) => Some((bytes, None)),
            Place::Source { position, offset, length } => {
                let source = &sources.get(position)?.bytes;
                Some((source.get(offset..)?.get(..length)?, Some(source)))
            }
        };
        let found = find(record.key).zip(find(record.value));
        let ((key, _), (value, value_source)) =
            found.filter(|((key, _), (value, _))| checksum(&[key, value]) == record.checksum).ok_or_else(damage)?;
        let Record { create_revision, mod_revision, version, lease, obsolete_bytes, previous, .. } = record;
        Ok(StoredChange {
            key,
            value,
            create_revision,
            mod_revision,
            version,
            lease,
            obsolete_bytes,
            previous,
            value_source,
        })
    }

    fn record(&self, number: u64) -> Result<(Record<'_>, &[Source]), Damage> {
        let position = (number - self.origin - 1) as usize;
        let (records, sources): (&[u8], _) = match self.full.get(position / CHUNK_CHANGES) {
            Some(chunk) => (&chunk.records, &chunk.sources),
            None => (&self.open.records, &self.open.sources),
        };
        let end_of = |at: usize| usize::from(u16::from_le_bytes([records[2 * at], records[2 * at + 1]]));
        let at = position % CHUNK_CHANGES;
        let encoded = records.get(at.checked_sub(1).map_or(ENDS_BYTES, end_of)..end_of(at));
        let encoded =
            encoded.filter(|encoded| position / CHUNK_CHANGES >= self.spilled || Record::is_intact(number, encoded));
        Ok((encoded.and_then(Record::decode).ok_or_else(damage)?, sources))
    }

    /// The sources of a chunk. The open chunk follows the full ones.
    fn sources_mut(&mut self, chunk: usize) -> &mut [Source] {
        if chunk < self.full.len() {
            &mut Arc::make_mut(&mut Arc::make_mut(&mut self.full)[chunk]).sources
        } else {
            &mut Arc::make_mut(&mut self.open).sources
        }
    }

    /// Forgets the changes up to `last`.
    pub fn drop_through(&mut self, last: u64) {
        let dropped = ((last - self.origin) as usize / CHUNK_CHANGES).min(self.full.len());
        self.full = Arc::new(self.full[dropped..].to_vec());
        self.origin += (dropped * CHUNK_CHANGES) as u64;
        self.spilled = self.spilled.saturating_sub(dropped);
        // A chunk can take weeks to fill, and each of its sources may be the last view of a deleted file.
        self.sources_mut(0).iter_mut().filter(|source| source.last_change <= last).for_each(|source| {
            (source.bytes, source.kind) = (Bytes::new(), SourceKind::Single);
        });
    }

    pub fn changes_with_kept_values(&self) -> Vec<u64> {
        let sources = self.full.iter().flat_map(|chunk| &chunk.sources).chain(&self.open.sources);
        sources.filter(|source| source.kind == SourceKind::KeptValue).map(|source| source.last_change).collect()
    }

    /// Replaces the view of the value that change `number` has kept.
    pub fn move_kept_value(&mut self, number: u64, value: Bytes) {
        let sources = self.sources_mut((number - self.origin - 1) as usize / CHUNK_CHANGES).iter_mut();
        let mut kept = sources.filter(|source| source.kind == SourceKind::KeptValue);
        kept.find(|source| source.last_change == number).into_iter().for_each(|source| source.bytes = value.clone());
    }

    /// Switches to other views of these entries, which are in order. Each ends with the bytes that were applied.
    pub fn relocate(&mut self, entries: &[LogEntry]) {
        let Some(&(first, _)) = entries.first() else { return };
        for chunk in self.full.partition_point(|chunk| chunk.last_entry < first)..=self.full.len() {
            for source in self.sources_mut(chunk) {
                if let SourceKind::Entry(index) = source.kind {
                    relocate(&mut source.bytes, index, entries);
                }
            }
        }
    }

    pub fn spillable(&self, bytes_min: usize) -> Vec<Bytes> {
        let (in_memory, mut bytes) = (self.full[self.spilled..].iter(), 0);
        let last = in_memory.clone().position(|chunk| {
            bytes += chunk.records.len();
            bytes >= bytes_min
        });
        in_memory.take(last.map_or(0, |last| last + 1)).map(|chunk| chunk.records.clone()).collect()
    }

    /// Switches to `file`, which holds `pieces` in a row. A snapshot may have replaced some of them since they were taken.
    pub fn spill(&mut self, pieces: &[Bytes], file: &Bytes) {
        let mut rest = file.clone();
        for piece in pieces {
            let records = rest.split_to(piece.len());
            if self.full.get(self.spilled).is_some_and(|chunk| chunk.records.as_ptr() == piece.as_ptr()) {
                Arc::make_mut(&mut Arc::make_mut(&mut self.full)[self.spilled]).records = records;
                self.spilled += 1;
            }
        }
    }
}
