//! Snapshot files. A snapshot is valid once it has its final name, which it gets only after it is complete and synced.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use quorate_log::proto::raft::SnapshotMeta;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot;
use quorate_log::storage::snapshot::{SnapshotFile, SnapshotWriter};
use quorate_log::storage::space::MIN_FREE_BYTES;
use quorate_log::versions::format_for;
use quorate_rt::{Durability, Runtime, Volume};

use super::claims::{Claim, Claims};
use super::folder::{Folder, OpenFile};
use super::pace::{Pace, STEP_BYTES};
use super::pages::PageReleaser;
use crate::fault::Fault;
use crate::machine::Frozen;
use crate::meters::Histogram;

pub const OWN_SNAPSHOT_TMP: &str = "snap/own.tmp";
pub const INCOMING: &str = "snap/received.tmp";
pub const SPILL: &str = "snap/spill.tmp";
/// A state may have much to look through before it writes anything, so a step also ends after this long.
const STEP_TIME_MAX: Duration = Duration::from_micros(500);
/// With this much free space, a start does not wait for that of the files which it deletes.
const PLENTY_BYTES: usize = 1 << 30;

/// A complete, synced snapshot that still has a temporary name.
pub struct Staged {
    temporary: String,
    pub file: SnapshotFile,
}

impl Staged {
    pub fn new(written: &OpenFile, length: usize) -> Result<Self, Fault> {
        let bytes = written.view(0..length)?;
        // The file's format is this member's own or the cluster's, so a later format means corruption at its source.
        let opened = SnapshotFile::open(&written.path, bytes.clone()).map_err(Fault::Damaged)?;
        let last = opened.meta().last.unwrap_or_default();
        Ok(Self { temporary: written.path.clone(), file: SnapshotFile::open(&snapshot::path(last.index()), bytes)? })
    }
}

#[derive(Clone)]
pub struct Snapshots {
    folder: Folder,
    current: Arc<Mutex<Option<SnapshotFile>>>,
    adopting: Arc<tokio::sync::Mutex<()>>,
    data_claims: Arc<Claims>,
    /// The same as `data_claims`, unless the WAL has its own disk.
    pub log_claims: Arc<Claims>,
    abandoned: Arc<AtomicBool>,
    pub piece_times: Arc<Histogram>,
}

impl Snapshots {
    pub(super) async fn open(folder: &Folder) -> Result<Self, Fault> {
        let newest = folder.list(snapshot::FOLDER).await?.iter().filter_map(|name| snapshot::last_index(name)).max();
        let current = match newest.map(snapshot::path) {
            Some(path) => Some(SnapshotFile::open(&path, folder.open(&path).await?.1)?),
            None => None,
        };
        let data_claims = Arc::<Claims>::default();
        Ok(Self {
            folder: folder.clone(),
            current: Arc::new(Mutex::new(current)),
            adopting: Arc::default(),
            log_claims: if folder.0.has_separate_wal_volume() { Arc::default() } else { data_claims.clone() },
            data_claims,
            abandoned: Arc::default(),
            piece_times: Arc::default(),
        })
    }

    pub fn current(&self) -> Option<SnapshotFile> {
        self.current.lock().clone()
    }

    /// Keeps the current snapshot from being replaced, until the guard is dropped.
    pub async fn hold_current(&self) -> impl Send + use<'_> {
        self.adopting.lock().await
    }

    pub async fn available_bytes(&self, volume: Volume) -> Result<u64, Fault> {
        self.folder.available_bytes(volume).await
    }

    pub async fn has_space_for(&self, volume: Volume, bytes: usize) -> Result<bool, Fault> {
        Ok(self.available_bytes(volume).await? >= (bytes as u64).saturating_add(2 * MIN_FREE_BYTES))
    }

    /// Claims the space for writing `bytes`, or returns `None` if they would fill the disk.
    pub async fn claim_space(&self, volume: Volume, bytes: usize) -> Result<Option<Claim>, Fault> {
        let claims = if volume == Volume::Log { &self.log_claims } else { &self.data_claims };
        let released = claims.released();
        let usable = self.available_bytes(volume).await?.saturating_sub(2 * MIN_FREE_BYTES);
        Ok(claims.claim(bytes as u64, released.saturating_add(usable)))
    }

    /// Whether a snapshot has been abandoned for lack of disk space since the last call.
    pub fn take_abandoned(&self) -> bool {
        self.abandoned.swap(false, Relaxed)
    }

    /// Removes the superseded and unfinished snapshots that a crash left behind.
    pub(super) async fn tidy<R: Runtime>(&self) -> Result<(), Fault> {
        let current = self.current();
        for name in self.folder.list(snapshot::FOLDER).await? {
            let path = format!("{}/{name}", snapshot::FOLDER);
            let superseded = snapshot::last_index(&name).is_some() && current.iter().all(|file| file.name() != path);
            if superseded || path == OWN_SNAPSHOT_TMP || path == INCOMING || path == SPILL {
                // Freeing gigabytes takes seconds. While the file is open, that waits until it is closed.
                let can_wait = self.has_space_for(Volume::Data, PLENTY_BYTES).await?;
                let held = if can_wait { Some(self.folder.open(&path).await?) } else { None };
                self.folder.remove(&path).await?;
                R::spawn(R::blocking(move || drop(held)));
            }
        }
        Ok(())
    }

    pub async fn create(&self, temporary: &str) -> Result<OpenFile, Fault> {
        self.folder.create(temporary).await
    }

    /// Removes a received snapshot that did not become the current one.
    pub async fn discard_incoming(&self) -> Result<(), Fault> {
        let names = self.folder.list(snapshot::FOLDER).await?;
        let left = names.iter().any(|name| INCOMING.ends_with(&format!("/{name}")));
        if left { self.folder.remove(INCOMING).await } else { Ok(()) }
    }

    /// Writes a snapshot under a temporary name. Each piece is synced, since one large sync would stall the WAL's
    /// syncs. If a piece would fill the disk, it removes the file and returns `None`.
    pub async fn write<R: Runtime, F: Frozen>(
        &self,
        mut frozen: F,
        meta: SnapshotMeta,
        piece_bytes: usize,
        mut pace: Pace,
    ) -> Result<Option<(F, Staged)>, Fault> {
        let file = self.create(OWN_SNAPSHOT_TMP).await?;
        let (mut writer, mut length, mut more) = (SnapshotWriter::new(format_for(meta.cluster_version)), 0, true);
        let (mut releaser, mut synced_length) = (PageReleaser::new(self.folder.clone()), 0);
        let step_bytes = piece_bytes.min(STEP_BYTES);
        while more {
            let step_began = R::now();
            (frozen, writer, releaser, more) = R::blocking(move || {
                writer.reserve(step_bytes);
                let deadline = R::now() + STEP_TIME_MAX;
                while more && writer.buffered_bytes() < step_bytes {
                    let before = writer.buffered_bytes();
                    more = frozen.write_more(&mut writer)?;
                    if writer.buffered_bytes() == before && R::now() > deadline {
                        break;
                    }
                }
                releaser.note_read(writer.buffered_bytes());
                Ok::<_, Damage>((frozen, writer, releaser, more))
            })
            .await?;
            if !more {
                writer.finish(meta.clone());
            }
            let part = writer.take();
            let Some(claim) = self.claim_space(Volume::Data, part.len()).await? else {
                self.folder.remove(OWN_SNAPSHOT_TMP).await?;
                R::blocking(move || drop((file, frozen))).await;
                self.abandoned.store(true, Relaxed);
                return Ok(None);
            };
            let (offset, began) = (length, R::now());
            length += part.len();
            if more && length - synced_length < piece_bytes {
                file.write(offset, part, Durability::Cached).await?;
            } else {
                file.write(offset, part, Durability::Synced).await?;
                self.piece_times.record(R::now() - began);
                synced_length = length;
            }
            drop(claim);
            if more {
                pace.pause_after_step::<R>(step_began, length - offset).await;
            }
        }
        Ok(Some((frozen, Staged::new(&file, length)?)))
    }

    /// Makes `staged` the current snapshot and calls `switch`, unless the current one is at least as recent.
    pub async fn adopt<R: Runtime, T: Send + 'static>(
        &self,
        staged: Staged,
        switch: impl FnOnce(SnapshotFile) -> T + Send + 'static,
    ) -> Result<(), Fault> {
        let _turn = self.adopting.lock().await;
        let index = |file: &SnapshotFile| file.meta().last.unwrap_or_default().index();
        let previous = self.current();
        if previous.as_ref().is_some_and(|previous| index(previous) >= index(&staged.file)) {
            return self.folder.remove(&staged.temporary).await;
        }
        self.folder.rename(&staged.temporary, staged.file.name()).await?;
        self.folder.sync(snapshot::FOLDER).await?;
        *self.current.lock() = Some(staged.file.clone());
        let replaced = R::blocking(move || switch(staged.file)).await;
        if let Some(previous) = &previous {
            self.folder.remove(previous.name()).await?;
        }
        // Unmapping the last view of a large file is what frees its blocks, and that is slow.
        R::spawn(R::blocking(move || drop((replaced, previous))));
        Ok(())
    }
}
