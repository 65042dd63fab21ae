//! Builds a store from another server's data.

use std::collections::BTreeMap;

use crate::auth::Auth;
use crate::keys::ImportError;
use crate::leases::{Leases, TTL_SECONDS_MAX};
use crate::proto::authpb::{Role, User};
use crate::proto::mvcc::KeyValue;
use crate::proto::store::LeaseRow;
use crate::{LeaseId, Revision, Store};

pub struct ImportedLease {
    pub id: LeaseId,
    pub ttl_seconds: i64,
    /// The time that the lease has left. If it is unknown it is zero, and the whole TTL begins again.
    pub remaining_seconds: i64,
}

/// A store that is being built from another server's leases and changes.
#[derive(Default)]
pub struct Import {
    store: Store,
    leases: BTreeMap<LeaseId, LeaseRow>,
}

impl Import {
    pub fn lease(&mut self, lease: ImportedLease) -> Result<(), ImportError> {
        let ImportedLease { id, ttl_seconds, remaining_seconds } = lease;
        if id == 0 || ttl_seconds > TTL_SECONDS_MAX || self.has_lease(id) {
            return Err(ImportError::Lease(id));
        }
        let ttl_seconds = ttl_seconds.max(1);
        // The lease clock of a new store is at zero.
        let deadline_ms = remaining_seconds.clamp(0, ttl_seconds) as u64 * 1000;
        self.leases.insert(id, LeaseRow { id: id.0, ttl_seconds, deadline_ms, renewal: self.leases.len() as u64 + 1 });
        Ok(())
    }

    pub fn has_lease(&self, id: LeaseId) -> bool {
        self.leases.contains_key(&id)
    }

    /// Advances to `revision`, which may have no change that is still retained.
    pub fn reach(&mut self, revision: Revision) -> Result<(), ImportError> {
        self.store.keys.import_revision(revision)
    }

    pub fn change(&mut self, kv: KeyValue) -> Result<(), ImportError> {
        self.store.keys.import_change(kv)
    }

    pub fn finish(self, compacted: Option<Revision>) -> Result<Store, ImportError> {
        let Self { mut store, leases } = self;
        store.keys.finish_import(compacted)?;
        let renewals = leases.len() as u64;
        store.leases = Leases::from_rows(leases.into_values().collect(), 0, renewals);
        store.keys.attach_to(&mut store.leases);
        Ok(store)
    }
}

impl Store {
    /// Replaces the users and roles with those imported from etcd.
    pub fn import_auth(&mut self, enabled: bool, revision: u64, users: Vec<User>, roles: Vec<Role>) {
        self.auth = Auth::imported(enabled, revision, users, &roles);
    }

    /// A store with the same users and roles, and nothing else.
    pub fn with_auth_alone(&self) -> Self {
        Self { auth: self.auth.clone(), ..Self::default() }
    }
}
