//! A client that saves backups while faults strike. Each has to hold the state of some moment during its call.

use bytes::Bytes;
use futures_util::TryStreamExt;
use quorate_log::LogIndex;
use quorate_log::proto::raft::LogId;
use quorate_log::storage::snapshot::SnapshotFile;
use quorate_remote::OwnedTask;
use quorate_state::Store;
use quorate_state::backup::restore::Backup;
use quorate_state::backup::seal::{DIGEST_BYTES, snapshot_in};
use quorate_state::proto::etcd::{SnapshotRequest, SnapshotResponse};
use quorate_state::proto::own::{StaleSnapshotRequest, StaleSnapshotResponse};

use super::saved::Saved;
use crate::check::state_hash::Sample;
use crate::cluster::direct_calls::{ask, rest, root};
use crate::env::runtime::{Sim, dice, elapsed};
use crate::journal::{self, Path};

pub const CHECKER: &str = "true backups";

/// Starts the client. It stops when the task is dropped.
pub fn start() -> OwnedTask {
    OwnedTask::spawn::<Sim>(async {
        loop {
            rest(6000).await;
            if dice(|dice| dice.percent(70)) {
                save().await
            } else {
                save_stale().await
            };
        }
    })
}

fn last_applied() -> LogIndex {
    journal::with(|journal| LogIndex(journal.consensus.applied.len().saturating_sub(1) as u64))
}

async fn save() -> Option<()> {
    let first = last_applied();
    let pieces =
        ask(|node| async move { node.backup.snapshot(&root(), SnapshotRequest {}).await?.try_collect().await });
    let pieces: Vec<SnapshotResponse> = pieces.await.ok()?;
    let file = check(pieces.iter(), first, last_applied())?;
    let revision = pieces.first()?.header?.revision;
    journal::reach(Path::BackupSaved);
    journal::with(|journal| journal.backups.push(Saved { file, revision }));
    Some(())
}

/// A stale backup names its last entry. It can be checked only if that entry has been committed.
async fn save_stale() -> Option<()> {
    let request = StaleSnapshotRequest::default();
    let pieces = ask(|node| async move { node.backup.stale_snapshot(&root(), request).await?.try_collect().await });
    let pieces: Vec<StaleSnapshotResponse> = pieces.await.ok()?;
    let last = pieces.first().map(|first| LogId { term: first.last_term, index: first.last_index })?;
    rest(500).await;
    journal::with(|journal| {
        journal.consensus.applied.get(last.index as usize).filter(|it| it.0.id() == last).map(drop)
    })?;
    journal::reach(Path::StaleBackupSaved);
    check(pieces.iter().flat_map(|each| &each.piece), last.index(), last.index()).map(drop)
}

/// Checks that the pieces make a backup, and has the state in it compared with that at the entries `first` to `last`.
fn check<'a>(pieces: impl Iterator<Item = &'a SnapshotResponse>, first: LogIndex, last: LogIndex) -> Option<Bytes> {
    let file = Bytes::from_iter(pieces.flat_map(|piece| piece.blob.iter().copied()));
    let hash = load(&file).and_then(|store| store.hash().map_err(|error| error.to_string()));
    let hash = hash.map_err(|problem| journal::violate(CHECKER, format!("a backup cannot be read: {problem}"))).ok()?;
    let sample = Sample { checker: CHECKER, source: "a backup".to_owned(), at: elapsed(), indexes: first..=last, hash };
    journal::with(|journal| journal.samples.push(sample));
    Some(file)
}

/// The state in a backup, as it was saved.
pub(super) fn load(file: &Bytes) -> Result<Store, String> {
    Backup::read(file.clone(), false, drop).map_err(|error| error.to_string())?;
    let snapshot = snapshot_in(&file.slice(..file.len() - DIGEST_BYTES)).unwrap_or_default();
    SnapshotFile::open("backup", snapshot).and_then(|file| Store::load(&file)).map_err(|damage| damage.to_string())
}
