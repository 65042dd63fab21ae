//! Collects the scheduler's writes into one transaction, with guards on the keys that they rely on.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::service::Placed;
use crate::keys::requests::{modified_at, write};
use crate::proto::etcd::TxnRequest;
use crate::services::keys::{FENCE, Name, PlacementId};
use crate::services::records::{LastHost, Rollout, mark};
use crate::{LeaseId, Revision};

/// The size at which a batch is full: about 1,500 placements, which delay other writes by some milliseconds.
const BATCH_BYTES: usize = 512 << 10;

/// The previous value of something that planning has changed in the scheduler's state.
pub enum Undo {
    Placement(PlacementId, Option<Placed>),
    Rollout(Name, Option<Box<Rollout>>),
    LastHost(Name, u32, Option<LastHost>),
}

/// The writes and guards of the transaction being planned.
#[derive(Default)]
pub struct Batch {
    guards: BTreeMap<Bytes, Revision>,
    writes: BTreeMap<Bytes, Option<Bytes>>,
    undos: Vec<Undo>,
    bytes: usize,
}

impl Batch {
    pub fn new(fence: Revision, pending_writes: &BTreeMap<Bytes, Option<Bytes>>) -> Self {
        let mut batch = Self::default();
        batch.guard(FENCE.into(), fence);
        for (key, value) in pending_writes {
            if batch.is_full() {
                break;
            }
            batch.set(key.clone(), value.clone());
        }
        batch
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= BATCH_BYTES
    }

    pub fn changes(&self) -> usize {
        self.undos.len()
    }

    /// Makes the transaction conditional on `key` being last modified at `revision`. Zero requires that it is absent.
    pub fn guard(&mut self, key: Bytes, revision: Revision) {
        let key_bytes = key.len();
        self.bytes += self.guards.insert(key, revision).map_or(key_bytes, |_| 0);
    }

    pub fn write(&mut self, key: Bytes, value: Option<Bytes>, undo: Undo) {
        self.set(key, value);
        self.undos.push(undo);
    }

    fn set(&mut self, key: Bytes, value: Option<Bytes>) {
        self.bytes += key.len() + value.as_ref().map_or(0, Bytes::len);
        self.writes.insert(key, value);
    }

    pub fn finish(self) -> (Option<TxnRequest>, Vec<Undo>) {
        let txn = (!self.writes.is_empty()).then(|| {
            let compare = self.guards.into_iter().map(|(key, revision)| modified_at(key, revision)).collect();
            let writes = self.writes.into_iter().chain([(FENCE.into(), Some(mark()))]);
            TxnRequest {
                compare,
                success: writes.map(|(key, value)| write(key, value, LeaseId(0))).collect(),
                failure: Vec::new(),
            }
        });
        (txn, self.undos)
    }
}
