//! Saves a backup, from a server or from a stopped member's folder.
//!
//! An existing file is replaced only by a complete backup. Dropping a future leaves no partial file.

use std::path::Path;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::join_all;
use quorate_engine::check_may_start;
use quorate_engine::fault::Fault;
use quorate_host::disk::staging::StagedFile;
use quorate_node::backup::{Backup, check_source};
use quorate_remote::backup::BackupStream;
use quorate_remote::link::Failure;
use quorate_state::backup::inspection::inspect;
use quorate_state::backup::seal::DigestCheck;

use super::folder_files::FolderFiles;
use super::restore::{BackupError, Progress};
use crate::client::{ClientBuilder, Error};

/// How long a server may send nothing before the transfer from it is abandoned.
const SILENCE_MAX: Duration = Duration::from_secs(120);
/// How long each server has to confirm that it is current. `TIMEOUT_BEFORE_STALE` applies if a stale backup will do.
const TIMEOUT: Duration = Duration::from_secs(30);
const TIMEOUT_BEFORE_STALE: Duration = Duration::from_secs(3);

/// Whether a quorum confirmed that a saved backup is current.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Age {
    Current,
    MaybeStale,
}

fn cannot_write(path: &Path) -> impl Fn(std::io::Error) -> BackupError {
    |error| BackupError::Write { path: path.to_owned(), error }
}

async fn from_server<T>(time_limit: Duration, answer: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let silent = |_| Err(Failure::Broken(format!("it sent nothing for {time_limit:?}")));
    tokio::time::timeout(time_limit, answer).await.unwrap_or_else(silent)
}

/// Tries each server for a current backup. Failing that, `allow_stale` takes one from the server whose log is furthest.
pub async fn save(
    cluster: ClientBuilder,
    path: &Path,
    allow_stale: bool,
    mut progress: impl Progress,
) -> Result<Age, BackupError> {
    // The keepalive is long because a slow disk on this side also delays the answers to pings.
    let client = cluster.keepalive(SILENCE_MAX, SILENCE_MAX).build()?.0;
    let (servers, mut failures) = (client.servers(), Vec::new());
    let time_limit = if allow_stale { TIMEOUT_BEFORE_STALE } else { TIMEOUT };
    for server in &servers {
        let file = StagedFile::create(path).map_err(cannot_write(path))?;
        let begun = async {
            let route = from_server(time_limit, client.route_if_current(server)).await?;
            from_server(SILENCE_MAX, route.backup()).await
        };
        match receive(begun.await, file, &mut progress).await.map_err(cannot_write(path))? {
            Ok(()) => return Ok(Age::Current),
            Err(failure) => failures.push((server, failure)),
        }
    }
    if allow_stale {
        let begun = join_all(servers.iter().map(|server| from_server(SILENCE_MAX, client.stale_backup(server)))).await;
        let mut offers: Vec<_> = servers.iter().zip(begun).collect();
        offers.sort_by_key(|(_, begun)| std::cmp::Reverse(begun.as_ref().ok().map(|pieces| pieces.last_entry)));
        failures.clear();
        for (server, begun) in offers {
            let file = StagedFile::create(path).map_err(cannot_write(path))?;
            match receive(begun, file, &mut progress).await.map_err(cannot_write(path))? {
                Ok(()) => return Ok(Age::MaybeStale),
                Err(failure) => failures.push((server, failure)),
            }
        }
    }
    let list = Vec::from_iter(failures.iter().map(|(server, failure)| format!("{server}: {failure}"))).join(", ");
    Err(if failures.iter().all(|(_, failure)| matches!(failure, Failure::NotSent(_))) {
        Error::Unavailable(format!("cannot reach {list}")).into()
    } else if !allow_stale && failures.iter().any(|(_, failure)| failure.may_lack_quorum()) {
        BackupError::Transfer(format!("{list}; if the quorum is lost, --allow-stale saves what a survivor has"))
    } else {
        BackupError::Transfer(list)
    })
}

/// Writes a server's backup to `file`. The outer error is local. The inner one is the server's, so another may succeed.
async fn receive(
    begun: Result<BackupStream, Failure>,
    mut file: StagedFile,
    progress: &mut impl Progress,
) -> std::io::Result<Result<(), Failure>> {
    let mut pieces = match begun {
        Ok(pieces) => pieces.stream,
        Err(failure) => return Ok(Err(failure)),
    };
    let (mut check, mut done) = (DigestCheck::default(), 0);
    loop {
        let piece = match from_server(SILENCE_MAX, pieces.try_next()).await {
            Ok(Some(piece)) => piece,
            Ok(None) if check.holds() => return file.commit().map(Ok),
            Ok(None) => return Ok(Err(Failure::Broken("what it sent does not end with its SHA-256".to_owned()))),
            Err(failure) => return Ok(Err(failure)),
        };
        check.update(&piece.blob);
        file.write(&piece.blob)?;
        done += piece.blob.len() as u64;
        progress.report(done, done.saturating_add(piece.remaining_bytes));
    }
}

/// A stopped member's state with its whole log applied. Every checksum is verified first, and no file is changed.
pub struct StoppedMember {
    backup: Backup,
    _folder_files: FolderFiles,
}

impl StoppedMember {
    pub fn read(data_dir: &Path, wal_dir: Option<&Path>) -> Result<Self, BackupError> {
        let unfit = |problem: &dyn ToString| BackupError::Transfer(format!("{data_dir:?}: {}", problem.to_string()));
        let folder_files = FolderFiles::of(data_dir, wal_dir).map_err(|error| unfit(&error))?;
        let inspection = inspect(&folder_files.files).map_err(|problem| unfit(&problem))?;
        match check_may_start(&inspection.record) {
            Ok(()) | Err(Fault::Removed | Fault::Displaced(_)) => {}
            Err(fault) => return Err(unfit(&fault)),
        }
        let store = inspection.store.ok_or_else(|| unfit(&"it belongs to another program's state machine"))?;
        check_source(&store, inspection.record.member_id(), inspection.log.1).map_err(|problem| unfit(&problem))?;
        Ok(Self { backup: Backup::of(&store, inspection.record.cluster_version), _folder_files: folder_files })
    }

    pub async fn save(mut self, path: &Path, mut progress: impl Progress) -> Result<(), BackupError> {
        let (mut file, mut done) = (StagedFile::create(path).map_err(cannot_write(path))?, 0);
        while let Some(piece) = self.backup.next_piece().map_err(|damage| BackupError::Transfer(damage.to_string()))? {
            file.write(&piece).map_err(cannot_write(path))?;
            done += piece.len() as u64;
            progress.report(done, done + self.backup.remaining_bytes());
            tokio::task::yield_now().await;
        }
        file.commit().map_err(cannot_write(path))
    }
}
