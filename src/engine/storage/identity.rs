//! Keeps the member's record on disk: who it is, how it voted, and whom it has met.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::{RwLock, RwLockReadGuard};

use super::folder::Folder;
use crate::core::member_record::{self, COPIES, Unreadable};
use crate::core::proto::raft::MemberRecord;
use crate::engine::env::Durability;
use crate::engine::fault::Fault;

#[derive(Clone)]
pub struct Identity(Arc<Inner>);

struct Inner {
    folder: Folder,
    durable: RwLock<MemberRecord>,
    writing: tokio::sync::Mutex<()>,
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

    /// Nothing may rely on `record` before the first [`rewrite`](Self::rewrite).
    pub(super) fn new(folder: Folder, record: MemberRecord) -> Self {
        Self(Arc::new(Inner { folder, durable: RwLock::new(record), writing: tokio::sync::Mutex::new(()) }))
    }

    /// Only what is on the disk is ever seen here.
    pub fn record(&self) -> RwLockReadGuard<'_, MemberRecord> {
        self.0.durable.read()
    }

    /// Must not be cancelled while the member goes on, or the next write could overlap this one.
    pub async fn update(&self, change: impl FnOnce(&mut MemberRecord)) -> Result<(), Fault> {
        let _turn = self.0.writing.lock().await;
        let mut record = self.record().clone();
        change(&mut record);
        if record == *self.record() {
            return Ok(());
        }
        record.generation = record.generation.saturating_add(1);
        let bytes = Bytes::from(member_record::encode(&record));
        for name in COPIES {
            let temporary = format!("{name}.tmp");
            self.0.folder.create(&temporary).await?.write(0, bytes.clone(), Durability::Synced).await?;
            self.0.folder.rename(&temporary, name).await?;
        }
        self.0.folder.sync("").await?;
        *self.0.durable.write() = record;
        Ok(())
    }

    /// Mends a copy that is damaged or a step behind.
    pub async fn rewrite(&self) -> Result<(), Fault> {
        self.update(|record| record.generation = record.generation.saturating_add(1)).await
    }
}
