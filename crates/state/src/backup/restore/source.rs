//! Reads a backup of Quorate or etcd, and verifies all of it.

use bytes::Bytes;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::SnapshotFile;
use quorate_log::{FORMAT_VERSION, u32_at};
use sha2::{Digest, Sha256};

use crate::backup::etcd_file;
use crate::backup::seal::{DIGEST_BYTES, has_backup_length, snapshot_in};
use crate::error::StoreError;
use crate::{Revision, Store};

const MAGIC: &[u8] = b"QRTSNAPS";
/// What error messages call the file. Only the caller knows its path.
const NAME: &str = "it";
const STEP_BYTES: usize = 4 << 20;

/// Why a backup cannot be read or restored.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("it is empty")]
    Empty,
    #[error("it is no snapshot of Quorate or etcd")]
    Foreign,
    #[error("it has format {0}, and this release reads formats up to {FORMAT_VERSION}")]
    OtherFormat(u32),
    #[error(
        "it does not end with a SHA-256, so it is cut short or was copied from a data folder; \
         for such a copy, give --skip-hash-check"
    )]
    NoDigest,
    #[error("it is damaged: its SHA-256 does not match")]
    WrongDigest,
    #[error(transparent)]
    Damaged(#[from] Damage),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Etcd(#[from] etcd_file::Unreadable),
    #[error("--bump-revision would take its revision, {0}, or its zxid out of range")]
    BumpTooLarge(Revision),
}

/// A backup that has been verified and loaded into a store.
pub struct Backup {
    pub(super) store: Store,
    /// The SHA-256 computed from the file's content, whatever digest the file ends with.
    pub(super) checksum: [u8; DIGEST_BYTES],
    file_bytes: u64,
}

/// A summary of a backup's contents.
#[derive(Debug, PartialEq, Eq)]
pub struct Status {
    /// The hash that HashKV returns once the backup is restored.
    pub hash: u32,
    pub revision: Revision,
    pub keys: i64,
    pub file_bytes: u64,
}

impl Backup {
    /// How many passes [`read`](Self::read) makes over the file. Its progress counts the bytes of each pass.
    pub const PASSES: u64 = 2;

    /// Verifies and loads a backup. The store shares `file`. `progress` is told each further count of bytes read.
    pub fn read(file: Bytes, skip_hash_check: bool, mut progress: impl FnMut(usize)) -> Result<Self, Unusable> {
        let ours = file.starts_with(MAGIC);
        if file.is_empty() {
            return Err(Unusable::Empty);
        } else if !ours && !etcd_file::is_bbolt_file(&file) {
            return Err(Unusable::Foreign);
        }
        // One in 512 snapshots without a digest happens to have the length of a backup with one.
        let sealed = has_backup_length(file.len()) && !(ours && SnapshotFile::open(NAME, file.clone()).is_ok());
        if !sealed && !skip_hash_check {
            return Err(Unusable::NoDigest);
        }
        let (content, mut hasher) = (file.slice(..file.len() - if sealed { DIGEST_BYTES } else { 0 }), Sha256::new());
        for step in content.chunks(STEP_BYTES) {
            hasher.update(step);
            progress(step.len());
        }
        let checksum: [u8; DIGEST_BYTES] = hasher.finalize().into();
        if !skip_hash_check && !file.ends_with(&checksum) {
            return Err(Unusable::WrongDigest);
        }
        let store = match (ours, sealed) {
            (true, true) => load(snapshot_in(&content).unwrap_or(content), progress)?,
            (true, false) => load(content, progress)?,
            (false, _) => etcd_file::read(content, progress)?,
        };
        Ok(Self { store, checksum, file_bytes: file.len() as u64 })
    }

    pub fn status(&self) -> Result<Status, Unusable> {
        let view = self.store.view();
        let (hash, keys) = (view.hash(Revision(0))?.hash, view.key_count()?);
        Ok(Status { hash, revision: view.revision(), keys, file_bytes: self.file_bytes })
    }
}

fn load(snapshot: Bytes, mut progress: impl FnMut(usize)) -> Result<Store, Unusable> {
    if let Some(format) = u32_at(&snapshot, MAGIC.len()).filter(|&format| format > FORMAT_VERSION) {
        return Err(Unusable::OtherFormat(format));
    }
    let (file, mut offset) = (SnapshotFile::open(NAME, snapshot)?, 0);
    while let Some(next) = file.scrub(offset, STEP_BYTES)? {
        progress(next - offset);
        offset = next;
    }
    Ok(Store::load(&file)?)
}
