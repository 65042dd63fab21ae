//! Restores a data folder from a backup.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use quorate_host::disk::staging;
use quorate_host::disk::staging::StagedFolder;
use quorate_state::backup::restore::{Backup, Files, Plan, Unusable};

use crate::client::Error;

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("cannot read {path:?}: {error}")]
    Read { path: PathBuf, error: io::Error },
    #[error("cannot write {path:?}: {error}")]
    Write { path: PathBuf, error: io::Error },
    #[error("cannot use {path:?}: {problem}")]
    Unusable { path: PathBuf, problem: Unusable },
    #[error("nothing was saved: {0}")]
    Transfer(String),
    #[error("nothing was saved: {0}")]
    NotBegun(#[from] Error),
}

/// Receives progress reports from a long job.
pub trait Progress {
    /// Reports that `done` of `total` bytes are finished. The total may be an estimate.
    fn report(&mut self, done: u64, total: u64);
}

fn cannot_write(path: &Path) -> impl Fn(io::Error) -> BackupError {
    |error| BackupError::Write { path: path.to_owned(), error }
}

fn cannot_use(path: &Path) -> impl Fn(Unusable) -> BackupError {
    |problem| BackupError::Unusable { path: path.to_owned(), problem }
}

/// A backup file that has been read and verified.
pub struct BackupFile {
    path: PathBuf,
    backup: Backup,
}

/// Checks that the WAL folder is empty. A restore writes nothing in it.
pub fn check_empty(folder: &Path) -> Result<(), BackupError> {
    staging::check_empty(folder).map_err(cannot_write(folder))
}

/// A data folder that is being restored. Once claimed, no member takes it for a new one, even if this process dies.
pub struct Target {
    path: PathBuf,
    folder: StagedFolder,
}

impl Target {
    pub fn claim(path: &Path) -> Result<Self, BackupError> {
        Ok(Self { path: path.to_owned(), folder: StagedFolder::create(path).map_err(cannot_write(path))? })
    }
}

impl BackupFile {
    pub fn read(path: &Path, skip_hash_check: bool, mut progress: impl Progress) -> Result<Self, BackupError> {
        let file = staging::map(path).map_err(|error| BackupError::Read { path: path.to_owned(), error })?;
        let (total, mut read) = (file.len() as u64, 0);
        let backup = Backup::read(file, skip_hash_check, |bytes| {
            read += bytes as u64;
            progress.report(read / Backup::PASSES, total);
        });
        Ok(Self { path: path.to_owned(), backup: backup.map_err(cannot_use(path))? })
    }

    pub fn status(&self) -> Result<quorate_state::backup::restore::Status, BackupError> {
        self.backup.status().map_err(cannot_use(&self.path))
    }

    /// Writes a new member's data folder from the backup, and returns the new cluster's id.
    pub fn restore(self, plan: Plan, target: Target, mut progress: impl Progress) -> Result<u64, BackupError> {
        let Target { path, mut folder } = target;
        let (unusable, unwritable) = (cannot_use(&self.path), cannot_write(&path));
        let mut files = Files::new(self.backup, plan, rand::random()).map_err(&unusable)?;
        let (mut snapshot, mut done) = (folder.create_file(&Files::snapshot_path()).map_err(&unwritable)?, 0);
        while let Some(piece) = files.next_snapshot_piece().map_err(&unusable)? {
            snapshot.write_all(&piece).map_err(&unwritable)?;
            done += piece.len() as u64;
            progress.report(done, files.estimated_bytes);
        }
        snapshot.sync_all().map_err(&unwritable)?;
        // The member records come last, since the folder counts as complete once the first of them exists.
        for (path, bytes) in files.records() {
            let mut file = folder.create_file(path).map_err(&unwritable)?;
            file.write_all(&bytes).and_then(|()| file.sync_all()).map_err(&unwritable)?;
        }
        folder.commit().map_err(&unwritable)?;
        Ok(files.cluster_id())
    }
}
