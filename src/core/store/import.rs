//! Builds a store from another server's history, and readies a store for a new cluster.

use std::collections::BTreeMap;

use super::alarms::Alarms;
use super::index::Version;
use super::leases::{Leases, TTL_SECONDS_MAX};
use super::{CHANGE_OVERHEAD_BYTES, Store, size_of};
use crate::core::error::StoreError;
use crate::core::key_range::KeyRange;
use crate::core::proto::mvcc::KeyValue;
use crate::core::proto::raft::LogId;
use crate::core::proto::store::LeaseRow;
use crate::core::znode::ZXID_RAISE_MAX;
use crate::core::{LeaseId, Revision};

/// Leaves room to count on from there.
pub const REVISION_MAX: Revision = (LogId::COUNT_MAX / 2) as Revision;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Contradiction {
    #[error("revision {0} is out of order or out of range")]
    Revision(Revision),
    #[error("a change at revision {0} contradicts its key's history")]
    Change(Revision),
    #[error("lease {0:x} is invalid, or listed twice")]
    Lease(LeaseId),
    #[error("a value changed while it was being read")]
    Unstable,
}

pub struct ImportedLease {
    pub id: LeaseId,
    pub ttl_seconds: i64,
    /// Zero if it is unknown. The whole TTL then begins again.
    pub remaining_seconds: i64,
}

#[derive(Default)]
pub struct Import {
    store: Store,
    leases: BTreeMap<LeaseId, LeaseRow>,
}

impl Import {
    pub fn lease(&mut self, lease: ImportedLease) -> Result<(), Contradiction> {
        let ImportedLease { id, ttl_seconds, remaining_seconds } = lease;
        if id == 0 || ttl_seconds > TTL_SECONDS_MAX || self.has_lease(id) {
            return Err(Contradiction::Lease(id));
        }
        let ttl_seconds = ttl_seconds.max(1);
        // The lease clock of a new store is at zero.
        let deadline_ms = remaining_seconds.clamp(0, ttl_seconds) as u64 * 1000;
        self.leases.insert(id, LeaseRow { id, ttl_seconds, deadline_ms, renewal: self.leases.len() as u64 + 1 });
        Ok(())
    }

    pub fn has_lease(&self, id: LeaseId) -> bool {
        self.leases.contains_key(&id)
    }

    /// Moves on to a revision, which may have changed nothing that is still known.
    pub fn reach(&mut self, revision: Revision) -> Result<(), Contradiction> {
        if !(self.store.view.revision..=REVISION_MAX).contains(&revision) {
            return Err(Contradiction::Revision(revision));
        }
        self.store.view.revision = revision;
        Ok(())
    }

    /// Takes the next change with its numbers as they are, since the versions before it may be compacted away.
    pub fn change(&mut self, kv: KeyValue) -> Result<(), Contradiction> {
        let KeyValue { create_revision, mod_revision, version: count, lease, .. } = kv;
        self.reach(mod_revision)?;
        if !(0..=REVISION_MAX).contains(&count) || (count > 0 && !(1..=mod_revision).contains(&create_revision)) {
            return Err(Contradiction::Change(mod_revision));
        }
        let Store { view, space, deletions, .. } = &mut self.store;
        let (change, value_bytes) = (view.history.end(), kv.value.len() as u32);
        let mut before = Version::default();
        let key = view.index.update(&kv.key, |latest| {
            before = latest.unwrap_or_default();
            Version { change, create_revision, mod_revision, count, lease, value_bytes }
        });
        space.written_bytes += size_of(&kv);
        if before.is_alive() {
            space.obsolete_bytes += key.len() as u64 + u64::from(before.value_bytes) + CHANGE_OVERHEAD_BYTES;
        }
        if count == 0 {
            space.obsolete_bytes += size_of(&kv);
            deletions.push_back((mod_revision, key));
        }
        view.history.push(kv, before.change, space.obsolete_bytes);
        Ok(())
    }

    pub fn finish(mut self, compacted: Option<Revision>) -> Result<Store, Contradiction> {
        if let Some(compacted) = compacted.filter(|&compacted| compacted >= 0) {
            // If the last changes were deletions and have been compacted away, only this tells of their revision.
            self.reach(compacted.max(self.store.view.revision))?;
            self.store.compact(compacted).map_err(|_| Contradiction::Unstable)?;
        }
        let Self { mut store, leases } = self;
        let renewals = leases.len() as u64;
        store.leases = Leases::from_rows(leases.into_values().collect(), 0, renewals);
        for entry in store.view.alive_in(KeyRange::ALL) {
            store.leases.move_key(&entry.key, 0, entry.latest.lease);
            store.key_row_bytes += super::image::key_row_bytes(&entry.key);
        }
        Ok(store)
    }
}

impl Store {
    /// They name members of the old cluster, and speak of its disks.
    pub fn drop_alarms(&mut self) {
        self.alarms = Alarms::default();
    }

    /// Returns false if that would be too far.
    pub fn skip_zxids(&mut self, count: u64) -> bool {
        let zxid = self.znodes.zxid().checked_add_unsigned(count).filter(|&zxid| zxid <= ZXID_RAISE_MAX);
        zxid.map(|zxid| self.znodes.skip_to(zxid)).is_some()
    }

    /// Jumps to a later revision, and compacts all before it.
    pub fn skip_to(&mut self, revision: Revision) -> Result<(), StoreError> {
        self.view.revision = self.view.revision.max(revision);
        self.compact(revision).map(drop)
    }
}
