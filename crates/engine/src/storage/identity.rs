//! Keeps the member record on disk: the member's identity, its vote, and the peers that it has met.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::{RwLock, RwLockReadGuard};
use quorate_log::proto::raft::MemberRecord;
use quorate_log::storage::member_record;
use quorate_log::storage::member_record::{COPIES, Unreadable};
use quorate_rt::Durability;

use super::folder::Folder;
use crate::fault::Fault;

/// A shared handle that reads and durably updates the member record.
#[derive(Clone)]
pub struct Identity(Arc<Inner>);

struct Inner {
    folder: Folder,
    durable: RwLock<MemberRecord>,
    /// Serializes the writes, and holds the generation of the last write that was begun.
    writing: tokio::sync::Mutex<u64>,
}

impl Identity {
    pub(super) async fn read(folder: &Folder, names: &[String]) -> Result<Option<MemberRecord>, Fault> {
        let mut copies = [None, None];
        for (copy, name) in copies.iter_mut().zip(COPIES).filter(|(_, name)| names.iter().any(|found| found == name)) {
            *copy = Some(folder.open(name).await?.1);
        }
        member_record::recover([copies[0].as_deref(), copies[1].as_deref()]).map_err(|unreadable| match unreadable {
            Unreadable::Damaged(damage) => Fault::IdentityLost(damage),
            Unreadable::OtherFormat(version) => Fault::OtherFormat(version),
        })
    }

    /// Wraps `record` without writing it, so nothing may rely on it before the first [`rewrite`](Self::rewrite).
    pub(super) fn new(folder: Folder, record: MemberRecord) -> Self {
        Self(Arc::new(Inner { folder, durable: RwLock::new(record), writing: tokio::sync::Mutex::new(0) }))
    }

    /// The record as it is on the disk. A change shows here only once it is synced.
    pub fn record(&self) -> RwLockReadGuard<'_, MemberRecord> {
        self.0.durable.read()
    }

    pub async fn update(&self, change: impl FnOnce(&mut MemberRecord)) -> Result<(), Fault> {
        let mut begun = self.0.writing.lock().await;
        let mut record = self.record().clone();
        change(&mut record);
        if record == *self.record() {
            return Ok(());
        }
        // The I/O of a write that a halt cancelled may still be running, so use other temporary names after one.
        let suffix = if *begun > self.record().generation { "next.tmp" } else { "tmp" };
        record.generation = record.generation.max(*begun).saturating_add(1);
        *begun = record.generation;
        let bytes = Bytes::from(member_record::encode(&record));
        // Write both copies concurrently, since an election waits for this.
        let copies = COPIES.map(async |name| {
            let temporary = format!("{name}.{suffix}");
            self.0.folder.create(&temporary).await?.write(0, bytes.clone(), Durability::Synced).await?;
            self.0.folder.rename(&temporary, name).await
        });
        futures_util::future::try_join_all(copies).await?;
        self.0.folder.sync("").await?;
        *self.0.durable.write() = record;
        Ok(())
    }

    /// Writes both copies again, which repairs a copy that is damaged or a generation behind.
    pub async fn rewrite(&self) -> Result<(), Fault> {
        self.update(|record| record.generation = record.generation.saturating_add(1)).await
    }
}
