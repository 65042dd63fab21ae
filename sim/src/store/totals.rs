//! Counts what a store has to keep, from the model's history, and compares the store's own accounts with that.

use std::collections::BTreeSet;

use quorate_state::Store;
use quorate_state::proto::mvcc::KeyValue;

use super::reads::bytes_of;
use crate::Revision;
use crate::check::expect::{ensure, same};
use crate::check::model::{Model, OVERHEAD_BYTES};

/// What members reckon for the memory of a key beside twice its bytes and of a lease, and for a change's row in a snapshot.
const KEY_MEMORY_BYTES: u64 = 72;
const LEASE_MEMORY_BYTES: u64 = 256;
const CHANGE_ROW_BYTES: u64 = 20;

pub fn changes_from(model: &Model, first: Revision) -> impl Iterator<Item = &KeyValue> {
    model.applied_changes.changes().filter(move |&(revision, _)| revision >= first).flat_map(|(_, change)| &change.kvs)
}

/// Whether a compaction at `compacted` keeps a change.
pub fn is_retained(model: &Model, kv: &KeyValue, compacted: Revision) -> bool {
    kv.mod_revision >= compacted || model.applied_changes.get(&kv.key, compacted) == Some(kv)
}

pub struct Totals {
    pub changes: usize,
    pub puts: usize,
    pub retained_changes: usize,
    /// The live keys, and those whose deletion is not compacted.
    pub indexed_keys: usize,
    memory_bytes: u64,
    snapshot_bytes: u64,
    freed_bytes: u64,
}

impl Totals {
    pub fn of(model: &Model) -> Self {
        let (state, all) = (&model.state, || changes_from(model, 0));
        let deletions = changes_from(model, state.compacted + 1).filter(|kv| kv.version == 0);
        let deleted = BTreeSet::from_iter(deletions.map(|kv| &kv.key).filter(|&key| !model.keys.contains_key(key)));
        let index_bytes: u64 =
            model.keys.keys().chain(deleted.iter().copied()).map(|key| 2 * key.len() as u64 + KEY_MEMORY_BYTES).sum();
        let key_row_bytes: u64 = model.keys.keys().map(|key| key.len() as u64 + OVERHEAD_BYTES).sum();
        let change_row_bytes = changes_from(model, state.compacted).count() as u64 * CHANGE_ROW_BYTES;
        Self {
            changes: all().count(),
            puts: all().filter(|kv| kv.version > 0).count(),
            retained_changes: all().filter(|kv| is_retained(model, kv, state.compacted)).count(),
            indexed_keys: model.keys.len() + deleted.len(),
            memory_bytes: index_bytes + state.leases.len() as u64 * LEASE_MEMORY_BYTES,
            snapshot_bytes: state.size_bytes + key_row_bytes + change_row_bytes,
            freed_bytes: bytes_of(all()) - model.history_bytes,
        }
    }

    /// Until `is_swept`, the store's index may still hold keys whose deletion is compacted.
    pub fn compare_estimates(&self, store: &Store, is_swept: bool) -> Result<(), String> {
        same("a snapshot's estimated size", store.snapshot_bytes(), self.snapshot_bytes)?;
        let memory_bytes =
            (self.memory_bytes + store.view().history().memory_bytes() as u64).min(4 * store.size_bytes());
        if is_swept {
            same("the estimate of memory", store.memory_bytes(), memory_bytes)
        } else {
            ensure(store.memory_bytes() >= memory_bytes, "the estimate of memory is too low")
        }
    }

    pub fn compare_freed_bytes(&self, store: &Store) -> Result<(), String> {
        same("the bytes that compactions have freed", store.keys().freed_bytes(), self.freed_bytes)
    }
}
