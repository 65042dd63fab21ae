//! Wraps the disk, so that errors name the file and the operation.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use quorate_log::storage::{snapshot, wal};
use quorate_rt::{Disk, Durability, File, Volume};

use crate::fault::Fault;

pub(super) const DATA_FOLDERS: [&str; 2] = [wal::FOLDER, snapshot::FOLDER];
pub(super) const DAMAGED_PREFIX: &str = "damaged-";
/// The suffix of a damaged segment that had to stay on the WAL's own disk.
pub(super) const DAMAGED_SUFFIX: &str = ".damaged";

/// The suffix that a damaged segment gets if it cannot be moved from the WAL's own disk to `folder`.
pub(super) fn suffix_in_place(folder: &str) -> String {
    format!(".{folder}{DAMAGED_SUFFIX}")
}

/// Whether a file is one of the member's. The WAL's folder may be the root of a file system, with other things in it.
pub(super) fn is_data(name: &str) -> bool {
    [".wal", ".snap", ".tmp"].iter().any(|suffix| name.ends_with(suffix))
}

#[derive(Clone)]
pub struct Folder(pub Arc<dyn Disk>);

pub struct OpenFile {
    pub path: String,
    file: Arc<dyn File>,
}

fn failed_to(action: &'static str, path: &str) -> impl FnOnce(io::Error) -> Fault {
    move |error| Fault::Io { action, path: if path.is_empty() { "." } else { path }.to_owned(), error: Arc::new(error) }
}

impl Folder {
    pub async fn list(&self, folder: &str) -> Result<Vec<String>, Fault> {
        let mut names = self.0.list(folder).await.map_err(failed_to("list", folder))?;
        names.sort();
        Ok(names)
    }

    pub async fn create_folder(&self, folder: &str) -> Result<(), Fault> {
        self.0.create_folder(folder).await.map_err(failed_to("create", folder))
    }

    pub async fn sync(&self, folder: &str) -> Result<(), Fault> {
        self.0.sync_folder(folder).await.map_err(failed_to("sync", folder))
    }

    pub async fn create(&self, path: &str) -> Result<OpenFile, Fault> {
        let file = self.0.create(path).await.map_err(failed_to("create", path))?;
        Ok(OpenFile { path: path.to_owned(), file })
    }

    /// Opens a file, and returns it with a view of its whole contents.
    pub async fn open(&self, path: &str) -> Result<(OpenFile, Bytes), Fault> {
        let (file, length) = self.0.open(path).await.map_err(failed_to("open", path))?;
        let file = OpenFile { path: path.to_owned(), file };
        let bytes = file.view(0..length)?;
        Ok((file, bytes))
    }

    pub async fn rename(&self, from: &str, to: &str) -> Result<(), Fault> {
        self.0.rename(from, to).await.map_err(failed_to("rename", from))
    }

    pub async fn remove(&self, path: &str) -> Result<(), Fault> {
        self.0.remove(path).await.map_err(failed_to("remove", path))
    }

    /// Drops all mapped pages. It blocks.
    pub fn release_pages(&self) {
        self.0.release_log_pages();
        self.0.release_snapshot_pages();
    }

    /// Whether a file exists. `path` has to be inside a subfolder.
    pub async fn has(&self, path: &str) -> Result<bool, Fault> {
        let (folder, name) = path.rsplit_once('/').unwrap_or_default();
        Ok(self.list(folder).await?.iter().any(|found| found == name))
    }

    /// The disk space that is free or reserved on `volume`. A WAL without its own disk is on the data folder's.
    pub async fn available_bytes(&self, volume: Volume) -> Result<u64, Fault> {
        let volume = if self.0.has_separate_wal_volume() { volume } else { Volume::Data };
        let space = self.0.space(volume).await.map_err(failed_to("measure", ""))?;
        Ok(space.free_bytes + space.reserved_bytes)
    }
}

impl OpenFile {
    pub async fn write(&self, offset: usize, data: Bytes, durability: Durability) -> Result<(), Fault> {
        self.file.write(offset, data, durability).await.map_err(failed_to("write", &self.path))
    }

    pub fn view(&self, range: Range<usize>) -> Result<Bytes, Fault> {
        self.file.view(range).map_err(failed_to("map", &self.path))
    }
}
