//! Applies puts, deletions and compactions, and accounts for the space that they take and free.

use bytes::Bytes;
use quorate_log::storage::damage::Damage;

use super::index::Version;
use super::key_range::{Key, KeyRange};
use super::space::key_row_bytes;
use super::{CHANGE_OVERHEAD_BYTES, Keys, StoredChange, size_of};
use crate::Revision;
use crate::discovery::registry;
use crate::error::{ApiError, StoreError};
use crate::leases::Leases;
use crate::proto::etcd::{
    CompactionResponse, DeleteRangeRequest, DeleteRangeResponse, PutRequest, PutResponse, RangeRequest,
};

/// How many compacted deletions leave the index with each command, so that no command pays for all of them.
const SWEEP_KEYS_MAX: usize = 256;

impl PutRequest {
    pub(super) fn keeps_value_or_lease(&self) -> bool {
        self.ignore_value || self.ignore_lease
    }
}

impl Keys {
    pub(super) fn check_kept_key_exists(&self, put: &PutRequest) -> Result<(), ApiError> {
        if put.keeps_value_or_lease() && self.view.alive(&put.key).is_none() {
            Err(ApiError::KeyNotFound)
        } else {
            Ok(())
        }
    }

    pub(super) fn put(
        &mut self,
        put: &PutRequest,
        revision: Revision,
        has_waiting_client: bool,
        leases: &mut Leases,
    ) -> Result<PutResponse, Damage> {
        let wants_old = put.keeps_value_or_lease() || (put.prev_kv && has_waiting_client);
        let old = wants_old.then(|| self.view.alive(&put.key)).flatten();
        let old = old.map(|old| self.view.history.get(old.change)).transpose()?;
        let value = old.filter(|_| put.ignore_value).map_or_else(|| put.value.clone(), StoredChange::shared_value);
        let lease = old.filter(|_| put.ignore_lease).map_or(put.lease(), |old| old.lease);
        let prev_kv = old.filter(|_| put.prev_kv).map(StoredChange::to_key_value);
        self.record(put.key.clone(), value, leases, |alive| Version {
            create_revision: alive.map_or(revision, |alive| alive.create_revision),
            mod_revision: revision,
            count: alive.map_or(1, |alive| alive.count + 1),
            lease,
            ..Version::default()
        });
        if put.ignore_value {
            self.view.history.note_value_kept();
        }
        Ok(PutResponse { header: self.view.header(), prev_kv })
    }

    pub(super) fn delete_range(
        &mut self,
        delete: &DeleteRangeRequest,
        revision: Revision,
        has_waiting_client: bool,
        leases: &mut Leases,
    ) -> Result<DeleteRangeResponse, StoreError> {
        let previous =
            || RangeRequest { key: delete.key.clone(), range_end: delete.range_end.clone(), ..Default::default() };
        let prev_kvs = match &mut self.postponing {
            _ if !(delete.prev_kv && has_waiting_client) => Vec::new(),
            Some(postponing) => postponing.read(&self.view, &previous())?.unwrap_or_default().kvs,
            None => self.view.range(&previous())?.kvs,
        };
        let matching = self.view.alive_in(KeyRange::new(&delete.key, &delete.range_end));
        let matching: Vec<_> = matching.map(|entry| entry.key.to_vec().into()).collect();
        let deleted = matching.len() as i64;
        matching.into_iter().for_each(|key| self.delete(key, revision, leases));
        Ok(DeleteRangeResponse { header: self.view.header(), deleted, prev_kvs })
    }

    /// Deletes the keys of a lease that has ended, in one revision.
    pub(crate) fn delete_all(&mut self, keys: impl IntoIterator<Item = Key>, leases: &mut Leases) {
        let revision = self.view.revision + 1;
        keys.into_iter().for_each(|key| self.delete(key, revision, leases));
    }

    /// Puts each key that has a value and deletes the others, which must exist, in one revision.
    pub(crate) fn write_all(&mut self, writes: Vec<(Bytes, Option<Bytes>)>, leases: &mut Leases) -> Result<(), Damage> {
        let revision = self.view.revision + 1;
        for (key, value) in writes {
            match value {
                Some(value) => {
                    _ = self.put(&PutRequest { key, value, ..PutRequest::default() }, revision, false, leases)?
                }
                None => self.delete(key[..].into(), revision, leases),
            }
        }
        Ok(())
    }

    fn delete(&mut self, key: Key, revision: Revision, leases: &mut Leases) {
        let deletion = Version { mod_revision: revision, ..Version::default() };
        self.record(Bytes::from_owner(key.clone()), Bytes::new(), leases, |_| deletion);
        self.deletions.push_back((revision, key));
    }

    /// Records one change in the index, the history, the leases and the space totals. `next` makes the key's new
    /// version, and is given the current one if the key is alive.
    fn record(&mut self, key: Bytes, value: Bytes, leases: &mut Leases, next: impl FnOnce(Option<Version>) -> Version) {
        let change = self.view.history.end();
        let value_bytes = value.len() as u32;
        let (mut before, mut after) = Default::default();
        self.view.index.update(&key, |latest| {
            before = latest.unwrap_or_default();
            after = Version { change, value_bytes, ..next(latest.filter(Version::is_alive)) };
            after
        });
        if key.starts_with(registry::PREFIX.as_bytes()) {
            self.registry_changes.push(key.clone());
        }
        leases.move_key(&key, before.lease, after.lease);

        match (before.is_alive(), after.is_alive()) {
            (false, true) => self.key_row_bytes += key_row_bytes(key.len()),
            (true, false) => self.key_row_bytes -= key_row_bytes(key.len()),
            _ => {}
        }
        let kv = after.with(key, value);
        self.space.written_bytes += size_of(&kv);
        if before.is_alive() {
            self.space.obsolete_bytes += kv.key.len() as u64 + u64::from(before.value_bytes) + CHANGE_OVERHEAD_BYTES;
        }
        if !after.is_alive() {
            self.space.obsolete_bytes += size_of(&kv);
        }
        *(if after.is_alive() { &mut self.puts_applied } else { &mut self.deletes_applied }) += 1;
        self.view.revision = after.mod_revision;
        self.view.history.push(kv, before.change, self.space.obsolete_bytes, self.entry.as_ref());
    }

    /// Moves the compaction point, and drops no data. The next snapshot leaves out what lies before that point.
    pub(super) fn compact(&mut self, revision: Revision) -> Result<CompactionResponse, StoreError> {
        if revision == self.view.compacted || self.view.compacted_until(revision).is_some() {
            return Err(ApiError::Compacted.into());
        }
        if revision > self.view.revision {
            return Err(ApiError::FutureRevision.into());
        }
        let history = &self.view.history;
        let (first_kept, last_passed) = (history.since(revision)?.start, history.since(revision + 1)?.start - 1);
        if history.link(last_passed)?.is_some() {
            self.space.freed_bytes = history.get(last_passed)?.obsolete_bytes;
        }
        (self.view.compacted, self.compacted_changes) = (revision, first_kept - 1);
        Ok(CompactionResponse { header: self.view.header() })
    }

    pub(crate) fn sweep_deletions(&mut self) {
        for _ in 0..SWEEP_KEYS_MAX {
            let compacted = self.view.compacted;
            let Some((revision, key)) = self.deletions.pop_front_if(|(at, _)| *at <= compacted) else { return };
            let latest = self.view.index.get(&key).map(|entry| entry.value);
            if latest.is_some_and(|latest| !latest.is_alive() && latest.mod_revision == revision) {
                self.view.index.remove(&key);
            }
        }
    }
}
