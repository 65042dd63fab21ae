//! A stopped member's files, read without changing any.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;

use bytes::Bytes;
use quorate_host::disk::staging;
use quorate_log::peers::keys::file::COPIES as KEY_COPIES;
use quorate_log::storage::member_record::COPIES;
use quorate_log::storage::{snapshot, wal};

pub struct FolderFiles {
    /// The files' contents, by their paths in the data folder.
    pub files: BTreeMap<String, Bytes>,
    /// A lock on the folder, so that no member can start on it meanwhile.
    _lock: File,
}

impl FolderFiles {
    pub fn of(data_dir: &Path, wal_dir: Option<&Path>) -> io::Result<Self> {
        let lock = File::open(data_dir)?;
        lock.try_lock_shared().map_err(|error| match error {
            TryLockError::WouldBlock => {
                io::Error::other("a member is running on it; stop that, or use `quorate status`")
            }
            TryLockError::Error(error) => error,
        })?;
        let mut paths: Vec<_> =
            COPIES.iter().chain(&KEY_COPIES).map(|&name| (name.to_owned(), data_dir.join(name))).collect();
        let log = wal_dir
            .filter(|&folder| folder.canonicalize().ok() != data_dir.canonicalize().ok())
            .map_or_else(|| data_dir.join(wal::FOLDER), Path::to_owned);
        for (name, folder) in [(wal::FOLDER, log), (snapshot::FOLDER, data_dir.join(snapshot::FOLDER))] {
            for entry in folder.is_dir().then(|| fs::read_dir(&folder)).transpose()?.into_iter().flatten() {
                let entry = entry?;
                paths.push((format!("{name}/{}", entry.file_name().to_string_lossy()), entry.path()));
            }
        }
        let files =
            paths.into_iter().filter(|(_, path)| path.is_file()).map(|(name, path)| Ok((name, staging::map(&path)?)));
        Ok(Self { files: files.collect::<io::Result<_>>()?, _lock: lock })
    }
}
