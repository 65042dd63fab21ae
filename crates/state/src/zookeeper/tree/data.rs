//! Where the znodes' data is. Beyond a few [`Copies`], it stays in the log or the snapshot, and the tree holds only a
//! [`Data`] for each znode.
//!
//! Each write of data gets an address, in a space that only grows and means nothing outside this process. A new
//! snapshot takes over all addresses up to some point, so the files change without the tree being touched.

use std::sync::Arc;

use bytes::Bytes;
use imbl::OrdMap;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::SnapshotFile;
use quorate_log::{LogIndex, checksum};

use super::copies::{Copies, SlotId};
use crate::log_entry::{LogEntry, damage, offset_in, relocate};

/// What finds and verifies one znode's data.
#[derive(Clone, Copy, Debug, Default)]
pub struct Data {
    pub address: u64,
    pub length: u32,
    pub checksum: u32,
    pub copy: Option<SlotId>,
}

/// Bytes that data lies in. An address is the source's start plus an offset in them.
#[derive(Clone)]
pub enum Source {
    Entry(LogIndex, Bytes),
    /// The snapshot that the tree was loaded from.
    Snapshot(Arc<SnapshotFile>),
}

impl Source {
    fn bytes(&self) -> &Bytes {
        match self {
            Self::Entry(_, commands) => commands,
            Self::Snapshot(file) => file.bytes(),
        }
    }
}

/// The data in a snapshot that this member has written.
pub struct Archive {
    pub file: SnapshotFile,
    /// Each address in order, with its offset in the file.
    pub offsets: Vec<(u64, u64)>,
    /// The first address that is later than the snapshot.
    pub end: u64,
}

#[derive(Clone, Default)]
pub struct DataFiles {
    archive: Option<Arc<Archive>>,
    /// The sources of later addresses, by their start.
    sources: OrdMap<u64, Source>,
    /// The source that the next data is likely to lie in.
    pub current: Option<Source>,
    /// Data that is copied has no source, so the copy stays at least until a snapshot has it.
    pub copies: Copies,
    end: u64,
    /// The end of the last data that lies in a source.
    sources_end: u64,
}

impl DataFiles {
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Adds `data` to a tree of `tree_bytes`.
    pub fn add(&mut self, data: &[u8], tree_bytes: u64) -> Data {
        if data.is_empty() {
            return Data::default();
        }
        let copy = self.copies.offer(self.end, data, tree_bytes);
        let address = if copy.is_some() { self.end } else { self.add_to_sources(data) };
        self.end = address + data.len() as u64;
        Data { address, length: data.len() as u32, checksum: checksum(&[data]), copy }
    }

    /// Notes that no znode has this data any more.
    pub fn forget(&mut self, data: Option<Data>) {
        if let Some(Data { address, copy: Some(id), .. }) = data {
            self.copies.remove(id, address);
        }
    }

    /// Notes where `data` is, and returns its address. It is copied only if it lies outside the current source.
    fn add_to_sources(&mut self, data: &[u8]) -> u64 {
        let found = self.current.as_ref().and_then(|source| Some((source, offset_in(source.bytes(), data)? as u64)));
        let address = match (found, self.sources.get_max()) {
            (Some((source, offset)), Some((start, last)))
                if source.bytes().as_ptr() == last.bytes().as_ptr()
                    && source.bytes().len() == last.bytes().len()
                    && start + offset >= self.end =>
            {
                start + offset
            }
            (Some((source, offset)), _) => {
                self.sources.insert(self.end, source.clone());
                self.end + offset
            }
            (None, _) => {
                // No entry has this index, so the copy is never relocated.
                self.sources.insert(self.end, Source::Entry(LogIndex::MAX, Bytes::copy_from_slice(data)));
                self.end
            }
        };
        self.sources_end = address + data.len() as u64;
        address
    }

    /// A verified copy of the data. A view would show damage that strikes the file later.
    pub fn read(&self, Data { address, length, checksum: expected, copy }: Data) -> Result<Bytes, Damage> {
        if let Some(copy) = copy.and_then(|id| self.copies.get(id, address)) {
            return Ok(Bytes::copy_from_slice(copy));
        }
        let length = length as usize;
        let verified = match (self.archive.as_deref().filter(|archive| address < archive.end), length) {
            (_, 0) => &[],
            (Some(Archive { file, offsets, .. }), _) => {
                let at = offsets.binary_search_by_key(&address, |&(address, _)| address);
                file.verified(offsets[at.map_err(|_| file.inconsistent())?].1, length, expected)?
            }
            (None, _) => match self.sources.get_prev(&address).ok_or_else(damage)? {
                (start, Source::Snapshot(file)) => file.verified(address - start, length, expected)?,
                (start, Source::Entry(_, commands)) => {
                    let part = commands.get((address - start) as usize..).and_then(|rest| rest.get(..length));
                    part.filter(|part| checksum(&[part]) == expected).ok_or_else(damage)?
                }
            },
        };
        Ok(Bytes::copy_from_slice(verified))
    }

    /// Switches to other views of these entries, which are in order.
    pub fn relocate(&mut self, entries: &[LogEntry]) {
        let Some(&(first, _)) = entries.first() else { return };
        let latest = self.sources.iter().rev().map_while(|(&start, source)| match source {
            Source::Entry(index, commands) if *index >= first => Some((start, *index, commands.clone())),
            _ => None,
        });
        for (start, index, mut commands) in Vec::from_iter(latest) {
            relocate(&mut commands, index, entries);
            self.sources.insert(start, Source::Entry(index, commands));
        }
    }

    /// Switches to `archive` for all the data that it holds, and releases the files that served it before.
    pub fn rebase(&mut self, archive: Archive, tree_bytes: u64) {
        let first = self.sources.get_prev(&archive.end).map_or(archive.end, |(&start, _)| start);
        let later = self.sources.range(first..).filter(|_| self.sources_end > archive.end);
        self.sources = later.map(|(&start, source)| (start, source.clone())).collect();
        self.copies.drop_if_outgrown(archive.end, tree_bytes);
        self.archive = Some(Arc::new(archive));
    }
}
