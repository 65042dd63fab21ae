//! Saves a backup from a server, and restores a data folder from one.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::TryStreamExt;

use super::client::{ClientBuilder, Error};
use crate::adapters::staging::{self, StagedFile, StagedFolder};
use crate::core::backup::SealCheck;
use crate::core::restore::{Backup, Files, Plan, Unusable};
use crate::remote::link::Failure;

/// A server that sends nothing for this long is given up on.
const SILENCE_MAX: Duration = Duration::from_secs(120);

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

/// Is told how far a long job has come.
pub trait Progress {
    /// Both count bytes, and the total may be an estimate.
    fn report(&mut self, done: u64, total: u64);
}

fn cannot_write(path: &Path) -> impl Fn(io::Error) -> BackupError {
    |error| BackupError::Write { path: path.to_owned(), error }
}

fn cannot_use(path: &Path) -> impl Fn(Unusable) -> BackupError {
    |problem| BackupError::Unusable { path: path.to_owned(), problem }
}

async fn from_server<T>(answer: impl Future<Output = T>) -> Result<T, BackupError> {
    let silent = |_| BackupError::Transfer(format!("the server sent nothing for {SILENCE_MAX:?}"));
    tokio::time::timeout(SILENCE_MAX, answer).await.map_err(silent)
}

/// A file at `path` is replaced only by a whole backup. Dropping the future leaves nothing behind.
pub async fn save(cluster: ClientBuilder, path: &Path, mut progress: impl Progress) -> Result<(), BackupError> {
    // A slow disk on this side holds up the answers to pings too.
    let client = cluster.keepalive(SILENCE_MAX, SILENCE_MAX).build()?;
    let mut file = StagedFile::create(path).map_err(cannot_write(path))?;
    let mut pieces = from_server(client.0.backup()).await??;
    let (mut check, mut done) = (SealCheck::default(), 0);
    let broken = |failure: Failure| BackupError::Transfer(failure.to_string());
    while let Some(piece) = from_server(pieces.try_next()).await?.map_err(broken)? {
        check.update(&piece.blob);
        file.write(&piece.blob).map_err(cannot_write(path))?;
        done += piece.blob.len() as u64;
        progress.report(done, done.saturating_add(piece.remaining_bytes));
    }
    if !check.holds() {
        return Err(BackupError::Transfer("what the server sent does not end with its SHA-256".to_owned()));
    }
    file.commit().map_err(cannot_write(path))
}

/// A backup that has been read and found sound.
pub struct BackupFile {
    path: PathBuf,
    backup: Backup,
}

/// For the folder of the log, in which a restore writes nothing.
pub fn check_empty(folder: &Path) -> Result<(), BackupError> {
    staging::check_empty(folder).map_err(cannot_write(folder))
}

/// A data folder that is being restored. From here on no member takes it for a new one, whenever this process dies.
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

    pub fn status(&self) -> Result<crate::core::restore::Status, BackupError> {
        self.backup.status().map_err(cannot_use(&self.path))
    }

    /// Returns the new cluster's id.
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
        // The records come last: with the first of them the folder counts as whole.
        for (path, bytes) in files.records() {
            let mut file = folder.create_file(path).map_err(&unwritable)?;
            file.write_all(&bytes).and_then(|()| file.sync_all()).map_err(&unwritable)?;
        }
        folder.commit().map_err(&unwritable)?;
        Ok(files.cluster_id())
    }
}
