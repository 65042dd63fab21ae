//! Lets a scenario read and change a disk's files directly, with no delay and no fault.

use std::collections::BTreeMap;

use bytes::Bytes;
use quorate_rt::Volume;

use super::SimDisk;
use super::contents::{Inode, Name, parent};

impl SimDisk {
    /// The length of each file, by its path.
    pub fn lengths(&self) -> BTreeMap<String, u64> {
        self.map_files(|inode| inode.cached.len() as u64)
    }

    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        self.map_files(|inode| inode.cached.clone())
    }

    /// The synced writes to a file, in order, without those that are all zeros.
    pub fn writes_to(&self, path: &str) -> Vec<Bytes> {
        let contents = &self.state.lock().contents;
        let Some(Inode { stored, synced_writes, .. }) = contents.stored_file(path) else { return Vec::new() };
        synced_writes.iter().map(|write| Bytes::copy_from_slice(&stored[write.clone()])).collect()
    }

    /// How often the WAL's mapped pages have been released.
    pub fn page_releases(&self) -> usize {
        self.state.lock().page_releases
    }

    /// Creates or replaces a file durably, and its folder too.
    pub fn put_file(&self, path: &str, bytes: &[u8]) {
        let is_on_log_volume = self.volume_of(path) == Volume::Log;
        let contents = &mut self.state.lock().contents;
        if !parent(path).is_empty() {
            contents.change_name(None, Some(parent(path)), Name::Folder);
        }
        let id = contents.create(path, is_on_log_volume);
        contents.inodes[id].write(0, bytes);
        contents.inodes[id].sync();
        contents.sync_all_names();
    }

    pub fn delete_file(&self, path: &str) {
        let contents = &mut self.state.lock().contents;
        contents.sync_all_names();
        contents.names.remove(path);
        contents.stored_names.remove(path);
    }

    fn map_files<T>(&self, read: impl Fn(&Inode) -> T) -> BTreeMap<String, T> {
        let contents = &self.state.lock().contents;
        let file = |(path, name): (&String, &Name)| match name {
            Name::File(id) => Some((path.clone(), read(&contents.inodes[*id]))),
            Name::Folder => None,
        };
        contents.names.iter().filter_map(file).collect()
    }
}
