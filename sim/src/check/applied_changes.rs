//! The true history of the keys, revision by revision.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use quorate_state::proto::mvcc::KeyValue;

use crate::Revision;

/// The documented limit on how far the lease clock advances in one step.
pub const LEASE_STEP_MAX: Duration = Duration::from_millis(500);

const FIRST_WRITE: Revision = 2;

/// What one revision changed.
#[derive(Clone, Debug)]
pub struct Change {
    /// The keys that changed. A deletion has version zero.
    pub kvs: Vec<KeyValue>,
    /// A time by which the change had happened.
    pub known_at: Duration,
}

/// The true history of the keys, which the checkers compare responses with.
#[derive(Default)]
pub struct AppliedChanges {
    changes: BTreeMap<Revision, Change>,
    /// How many revisions have been written or skipped.
    spent: Revision,
    versions: BTreeMap<Bytes, Vec<KeyValue>>,
}

pub fn covers(key: &[u8], range_end: &[u8], candidate: &[u8]) -> bool {
    match range_end {
        [] => candidate == key,
        [0] => candidate >= key,
        end => candidate >= key && candidate < end,
    }
}

impl AppliedChanges {
    pub fn revision(&self) -> Revision {
        FIRST_WRITE + self.spent - 1
    }

    pub fn skip_to(&mut self, revision: Revision) {
        self.spent += revision - self.revision();
    }

    /// Appends `change` as the next revision.
    pub fn push(&mut self, change: Change) {
        change.kvs.iter().for_each(|kv| self.versions.entry(kv.key.clone()).or_default().push(kv.clone()));
        self.spent += 1;
        self.changes.insert(self.revision(), change);
    }

    pub fn change(&self, revision: Revision) -> Option<&Change> {
        self.changes.get(&revision)
    }

    pub fn changes(&self) -> impl Iterator<Item = (Revision, &Change)> {
        self.changes.iter().map(|(&revision, change)| (revision, change))
    }

    pub fn changes_after(&self, revision: Revision) -> impl Iterator<Item = &Change> {
        self.changes.range(revision + 1..).map(|(_, change)| change)
    }

    pub fn versions(&self, key: &[u8]) -> &[KeyValue] {
        self.versions.get(key).map_or(&[], Vec::as_slice)
    }

    pub fn get(&self, key: &[u8], revision: Revision) -> Option<&KeyValue> {
        let versions = self.versions(key);
        versions[..versions.partition_point(|kv| kv.mod_revision <= revision)].last().filter(|kv| kv.version > 0)
    }

    pub fn range(&self, key: &Bytes, range_end: &[u8], revision: Revision) -> Vec<KeyValue> {
        let keys = self.versions.range(key.clone()..).map(|(key, _)| key);
        keys.take_while(|candidate| covers(key, range_end, candidate))
            .filter_map(|key| self.get(key, revision))
            .cloned()
            .collect()
    }
}
