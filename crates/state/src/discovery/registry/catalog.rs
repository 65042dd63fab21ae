//! Turns lists and changes of keys into changes of instances.

use std::collections::BTreeMap;

use super::{Instance, read};
use crate::proto::mvcc::KeyValue;

/// A change to the registered instances.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Put(Instance),
    Remove { service: String, datacenter: String, id: String },
}

/// A record that is skipped because it cannot be parsed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("skipping the record \"{}\": {reason}", .key.escape_ascii())]
pub struct Unreadable {
    pub key: Vec<u8>,
    pub reason: String,
}

/// The last known registry records, by key. It reports an unreadable record once, however often it is listed.
#[derive(Default)]
pub struct Catalog {
    records: BTreeMap<Vec<u8>, Result<Instance, String>>,
}

impl Catalog {
    pub fn handle_list(&mut self, kvs: &[KeyValue]) -> (Vec<Change>, Vec<Unreadable>) {
        let mut latest: BTreeMap<_, _> = self.records.keys().map(|key| (key.clone(), None)).collect();
        latest.extend(kvs.iter().map(|kv| (kv.key.to_vec(), Some(&kv.value[..]))));
        self.update(latest)
    }

    /// Applies changed keys, in which a deletion has version zero. Returns the changes and newly unreadable records.
    pub fn handle_changes(&mut self, kvs: &[KeyValue]) -> (Vec<Change>, Vec<Unreadable>) {
        self.update(kvs.iter().map(|kv| (kv.key.to_vec(), (kv.version > 0).then_some(&kv.value[..]))).collect())
    }

    fn update(&mut self, latest: BTreeMap<Vec<u8>, Option<&[u8]>>) -> (Vec<Change>, Vec<Unreadable>) {
        let (mut changes, mut unreadable) = (Vec::new(), Vec::new());
        for (key, value) in latest {
            let (before, after) = (self.records.remove(&key), value.map(|value| read(&key, value)));
            if before != after {
                if let Some(Err(reason)) = after.clone() {
                    unreadable.push(Unreadable { key: key.clone(), reason });
                }
                changes.extend(match (before, &after) {
                    (_, Some(Ok(instance))) => Some(Change::Put(instance.clone())),
                    (Some(Ok(Instance { service, datacenter, id, .. })), _) => {
                        Some(Change::Remove { service, datacenter, id })
                    }
                    _ => None,
                });
            }
            self.records.extend(after.map(|after| (key, after)));
        }
        (changes, unreadable)
    }
}
