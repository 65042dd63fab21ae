//! The contents of a disk and of its page cache, and which unsynced changes survive a power cut.

use std::cell::UnsafeCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use quorate_rt::Volume;

use crate::dice::Dice;

pub const SECTOR_BYTES: usize = 512;

pub type InodeId = usize;

/// What a directory entry refers to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Name {
    Folder,
    File(InodeId),
}

/// An atomic change to directory entries: a creation has no `from`, and a removal has no `to`.
struct NameChange {
    from: Option<String>,
    to: Option<String>,
    name: Name,
}

/// A file's contents, both in the page cache and as stored on disk.
#[derive(Default)]
pub struct Inode {
    pub is_on_log_volume: bool,
    pub cached: Vec<u8>,
    pub stored: Vec<u8>,
    dirty_sectors: BTreeSet<usize>,
    /// The ranges of the synced writes, not counting writes that are all zeros.
    pub synced_writes: Vec<Range<usize>>,
    last_write: Option<Range<usize>>,
    /// Each piece of damage: its offset, and the bytes that were there before.
    pub damage: Vec<(usize, Vec<u8>)>,
    mappings: Vec<(usize, Weak<Mapping>)>,
}

/// A disk's files and directory entries, both as cached and as stored.
#[derive(Default)]
pub struct DiskContents {
    pub inodes: Vec<Inode>,
    pub names: BTreeMap<String, Name>,
    pub stored_names: BTreeMap<String, Name>,
    unsynced_changes: Vec<NameChange>,
    /// The size of the reserve on each `Volume`.
    pub reserved_bytes: [u64; 2],
}

pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

fn id_of(name: &Name) -> Option<InodeId> {
    if let Name::File(id) = name { Some(*id) } else { None }
}

impl NameChange {
    fn apply(&self, names: &mut BTreeMap<String, Name>) {
        if let Some(from) = self.from.as_ref().filter(|from| names.get(*from) == Some(&self.name)) {
            names.remove(from);
        }
        if let Some(to) = &self.to {
            names.insert(to.clone(), self.name);
        }
    }
}

impl DiskContents {
    pub fn change_name(&mut self, from: Option<&str>, to: Option<&str>, name: Name) {
        let change = NameChange { from: from.map(str::to_owned), to: to.map(str::to_owned), name };
        change.apply(&mut self.names);
        self.unsynced_changes.push(change);
    }

    pub fn create(&mut self, path: &str, is_on_log_volume: bool) -> InodeId {
        self.inodes.push(Inode { is_on_log_volume, ..Inode::default() });
        self.change_name(None, Some(path), Name::File(self.inodes.len() - 1));
        self.inodes.len() - 1
    }

    pub fn sync_folder(&mut self, folder: &str) {
        let touches = |change: &mut NameChange| change.from.iter().chain(&change.to).any(|path| parent(path) == folder);
        self.unsynced_changes.extract_if(.., touches).for_each(|change| change.apply(&mut self.stored_names));
    }

    pub fn sync_all_names(&mut self) {
        self.unsynced_changes.drain(..).for_each(|change| change.apply(&mut self.stored_names));
    }

    /// The size of the files that have no name and no mapping, and that a power cut could bring back.
    pub fn bytes_being_removed(&self) -> u64 {
        let earlier = self.stored_names.values().chain(self.unsynced_changes.iter().map(|change| &change.name));
        let removed = earlier.filter(|name| !self.names.values().any(|current| current == *name));
        let inodes = BTreeSet::from_iter(removed.filter_map(id_of)).into_iter().map(|id| &self.inodes[id]);
        inodes.filter(|inode| !inode.is_mapped()).map(|inode| inode.cached.len() as u64).sum()
    }

    /// Simulates a power cut: each unsynced sector and directory change is kept or lost independently.
    pub fn cut_power(&mut self, dice: &mut Dice) {
        let kept_percent = dice.pick(&[0, 30, 50, 80]);
        for change in std::mem::take(&mut self.unsynced_changes) {
            if dice.percent(kept_percent) {
                change.apply(&mut self.stored_names);
            }
        }
        let folders = self.stored_names.clone();
        self.stored_names.retain(|path, _| parent(path).is_empty() || folders.contains_key(parent(path)));
        self.names = self.stored_names.clone();
        for inode in &mut self.inodes {
            inode.write_back(|| dice.percent(kept_percent));
            inode.cached.clone_from(&inode.stored);
        }
    }

    /// The disk space in use. A file counts for as long as it has a name or a memory mapping.
    pub fn used_bytes(&self, volume: Volume) -> u64 {
        let named: BTreeSet<InodeId> = self.names.values().filter_map(id_of).collect();
        let kept = self.inodes.iter().enumerate().filter(|(id, inode)| named.contains(id) || inode.is_mapped());
        let kept = kept.filter(|(_, inode)| inode.volume() == volume);
        self.reserved_bytes[volume as usize] + kept.map(|(_, inode)| inode.cached.len() as u64).sum::<u64>()
    }

    /// A copy of the stored data without the page cache, as an image of the whole disk would hold.
    pub fn stored_copy(&self) -> Self {
        let mut copy = Self { names: self.stored_names.clone(), ..Self::default() };
        copy.names.retain(|path, _| parent(path).is_empty() || self.stored_names.contains_key(parent(path)));
        for name in copy.names.values_mut() {
            let Name::File(id) = name else { continue };
            let Inode { is_on_log_volume, stored, synced_writes, damage, .. } = &self.inodes[*id];
            let (cached, stored) = (stored.clone(), stored.clone());
            *id = copy.inodes.len();
            copy.inodes.push(Inode {
                is_on_log_volume: *is_on_log_volume,
                cached,
                stored,
                synced_writes: synced_writes.clone(),
                damage: damage.clone(),
                ..Inode::default()
            });
        }
        copy.stored_names = copy.names.clone();
        copy
    }

    pub fn stored_file(&self, path: &str) -> Option<&Inode> {
        match self.stored_names.get(path)? {
            Name::File(inode) => Some(&self.inodes[*inode]),
            Name::Folder => None,
        }
    }
}

impl Inode {
    pub fn volume(&self) -> Volume {
        if self.is_on_log_volume { Volume::Log } else { Volume::Data }
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        let end = offset + data.len();
        self.cached.resize(self.cached.len().max(end), 0);
        self.cached[offset..end].copy_from_slice(data);
        self.dirty_sectors.extend(offset / SECTOR_BYTES..end.div_ceil(SECTOR_BYTES));
        if data.iter().any(|&byte| byte != 0) {
            self.last_write = Some(offset..end);
        }
    }

    pub fn sync(&mut self) {
        self.write_back(|| true);
        let write = self.last_write.take().filter(|write| self.synced_writes.last() != Some(write));
        self.synced_writes.extend(write);
    }

    /// Stores the dirty sectors that `lands` picks. The rest become clean too, as in Linux after a failed sync.
    pub fn write_back(&mut self, mut lands: impl FnMut() -> bool) {
        for sector in std::mem::take(&mut self.dirty_sectors).into_iter().filter(|_| lands()) {
            let bytes = sector * SECTOR_BYTES..self.cached.len().min((sector + 1) * SECTOR_BYTES);
            self.stored.resize(self.stored.len().max(bytes.end), 0);
            self.stored[bytes.clone()].copy_from_slice(&self.cached[bytes]);
        }
    }

    pub fn map(&mut self, range: Range<usize>) -> Option<Bytes> {
        let mapping = Arc::new(Mapping(UnsafeCell::new(self.cached.get(range.clone())?.into())));
        self.mappings.retain(|(_, other)| other.strong_count() > 0);
        self.mappings.push((range.start, Arc::downgrade(&mapping)));
        Some(Bytes::from_owner(Mapped(mapping)))
    }

    pub fn is_mapped(&self) -> bool {
        self.mappings.iter().any(|(_, mapping)| mapping.strong_count() > 0)
    }

    pub fn is_corrupt(&self) -> bool {
        !self.damage.is_empty()
    }

    /// Damages stored bytes. Live mappings show that too, as they do once the kernel has reread the page.
    pub fn corrupt(&mut self, offset: usize, bytes: &[u8]) {
        self.damage.push((offset, self.stored[offset..offset + bytes.len()].to_vec()));
        self.overwrite(offset, bytes);
    }

    /// Takes back the last damage. No member may have run since.
    pub fn undo_corruption(&mut self) {
        self.damage.pop().inspect(|(offset, bytes)| self.overwrite(*offset, bytes));
    }

    /// The stored bytes as they would be without damage.
    pub fn undamaged(&self) -> Vec<u8> {
        let mut bytes = self.stored.clone();
        self.damage.iter().rev().for_each(|(offset, before)| bytes[*offset..][..before.len()].copy_from_slice(before));
        bytes
    }

    fn overwrite(&mut self, offset: usize, bytes: &[u8]) {
        self.stored[offset..][..bytes.len()].copy_from_slice(bytes);
        self.cached[offset..][..bytes.len()].copy_from_slice(bytes);
        for (start, mapping) in self.mappings.iter().filter_map(|(start, weak)| Some((*start, weak.upgrade()?))) {
            // SAFETY: a simulation has one thread, and faults strike between the polls of members' tasks. The memory
            // stays allocated and in place; a member only finds another value there, just as with a real mapping.
            let mapped = unsafe { &mut *mapping.0.get() };
            for (at, &byte) in (offset..).zip(bytes) {
                at.checked_sub(start).and_then(|at| mapped.get_mut(at)).into_iter().for_each(|old| *old = byte);
            }
        }
    }
}

struct Mapping(UnsafeCell<Box<[u8]>>);

// SAFETY: a mapping never leaves the thread of its simulation.
unsafe impl Sync for Mapping {}

struct Mapped(Arc<Mapping>);

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the only writer is `overwrite`, which does not run while a member does.
        unsafe { &*self.0.0.get() }
    }
}
