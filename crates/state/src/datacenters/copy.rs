//! A linked cluster's registry as it has been received, and the transactions that store it.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use prost::Message;

use super::export::is_in;
use super::links::{LINKS_MAX, StoredLink};
use crate::discovery::registry::VALUE_BYTES_MAX;
use crate::error::StoreError;
use crate::keys::View;
use crate::keys::requests::{one_key, write};
use crate::proto::etcd::TxnRequest;
use crate::proto::own::{Link, RegistryChange};
use crate::units::show_size;

const BYTES_MAX: u64 = 32 << 20;
/// What a record counts for beside its key and value.
const RECORD_OVERHEAD_BYTES: usize = 128;
/// The size at which a transaction is cut. A larger change is stored in several steps.
const TXN_BYTES: usize = 256 << 10;

/// The key that says which datacenters a copy holds in full. It is under the copy's lease, so it goes with the records.
/// It sorts after them, so it is written last.
fn marker_key(link: &Link) -> Bytes {
    format!("quorate-links/copies/{:016x}", link.id).into()
}

/// Whether `view` has a whole copy of the link's datacenters.
pub fn is_whole(view: &View, link: &Link) -> Result<bool, StoreError> {
    Ok(view.range(&one_key(marker_key(link)))?.kvs.iter().any(|kv| kv.value == link.label()))
}

/// The keys that a link's lease should hold.
pub struct RegistryCopy {
    stored: StoredLink,
    keys: BTreeMap<Bytes, Bytes>,
    /// The keys that may differ in the store.
    unsaved: BTreeSet<Bytes>,
    bytes: u64,
    bytes_max: u64,
}

impl RegistryCopy {
    /// An empty copy. Its limit is such that the copies of all links together take at most half of the quota.
    pub fn new(stored: StoredLink, quota_bytes: u64) -> Self {
        let marker = marker_key(&stored.link);
        Self {
            keys: [(marker.clone(), stored.link.label().into())].into(),
            unsaved: [marker].into(),
            stored,
            bytes: 0,
            bytes_max: BYTES_MAX.min(quota_bytes / (2 * LINKS_MAX as u64)),
        }
    }

    /// Takes changes from the other cluster. Any that is not of a record in one of its datacenters is dropped.
    pub fn handle_changes(&mut self, changes: Vec<RegistryChange>) -> Result<(), String> {
        let size = |key: &Bytes, value: &Bytes| (key.len() + value.len() + RECORD_OVERHEAD_BYTES) as u64;
        for change in changes.into_iter().filter(|change| is_in(&self.stored.link.datacenters, &change.key)) {
            // Copied, so that no record keeps a whole network buffer alive.
            let key = Bytes::copy_from_slice(&change.key);
            let old = self.keys.remove(&key);
            self.bytes -= old.as_ref().map_or(0, |old| size(&key, old));
            if let Some(value) = change.value.filter(|value| value.len() <= VALUE_BYTES_MAX) {
                self.bytes += size(&key, &value);
                self.keys.insert(key.clone(), Bytes::copy_from_slice(&value));
            } else if old.is_none() {
                continue;
            }
            self.unsaved.insert(key);
            if self.bytes > self.bytes_max || (self.unsaved.len() * RECORD_OVERHEAD_BYTES) as u64 > 4 * self.bytes_max {
                return Err(format!(
                    "its registry is larger than the {} that a copy may take",
                    show_size(self.bytes_max)
                ));
            }
        }
        Ok(())
    }

    /// Takes the keys that the lease holds from an earlier copy, so that those which are gone get deleted.
    pub fn handle_earlier_keys(&mut self, keys: impl IntoIterator<Item = Bytes>) {
        self.unsaved.extend(keys);
    }

    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    pub fn is_saved(&self) -> bool {
        self.unsaved.is_empty()
    }

    /// The next transaction that brings `view` closer to this copy, if they differ. It fails if the link has changed.
    pub fn plan(&mut self, view: &View) -> Result<Option<TxnRequest>, StoreError> {
        let (link, mut success, mut saved, mut bytes) = (&self.stored.link, Vec::new(), Vec::new(), 0);
        for key in &self.unsaved {
            let found = view.range(&one_key(key.clone()))?.kvs.pop();
            // A key under another lease is not this link's to delete.
            let held = found.filter(|kv| kv.lease() == link.lease()).map(|kv| kv.value);
            if held.as_ref() == self.keys.get(key) {
                saved.push(key.clone());
                continue;
            }
            let operation = write(key.clone(), self.keys.get(key).cloned(), link.lease());
            bytes += operation.encoded_len();
            success.push(operation);
            if bytes >= TXN_BYTES {
                break;
            }
        }
        saved.iter().for_each(|key| _ = self.unsaved.remove(key));
        let compare = vec![self.stored.guard()];
        Ok((!success.is_empty()).then_some(TxnRequest { compare, success, failure: Vec::new() }))
    }
}
