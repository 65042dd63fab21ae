//! Tests the B-tree against a map that remembers whether each key was alive at each revision.

use std::cell::Cell;
use std::collections::BTreeMap;

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;

use super::index::{Index, Version};
use super::key_range::KeyRange;
use crate::Revision;
use crate::btree::Builder;
use crate::testing::cases;
use crate::testing::requests::{key, names, range_end};

#[derive(Clone, Debug)]
enum Step {
    Put(Bytes),
    Delete(Bytes, Bytes),
    /// Compacts, and forgets the deleted keys in a range.
    Forget(Bytes, Bytes),
    Rebuild,
    Query(Bytes, Bytes, i64),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        40 => key().prop_map(Step::Put),
        // Long keys split a node before it is full.
        8 => (key(), key()).prop_map(|(start, end)| Step::Put([&start[..], &[7; 50], &end].concat().into())),
        4 => (key(), range_end()).prop_map(|(key, end)| Step::Delete(key, end)),
        4 => (key(), range_end()).prop_map(|(key, end)| Step::Forget(key, end)),
        1 => Just(Step::Rebuild),
        15 => (key(), range_end(), 0..30i64).prop_map(|(key, end, back)| Step::Query(key, end, back)),
    ]
}

fn after_put(before: Option<Version>, revision: i64) -> Version {
    let alive = before
        .filter(Version::is_alive)
        .unwrap_or(Version { create_revision: Revision(revision), ..Version::default() });
    Version { mod_revision: Revision(revision), count: alive.count + 1, ..alive }
}

#[derive(Clone, Default)]
struct Pair {
    index: Index,
    versions: BTreeMap<Bytes, Vec<Version>>,
    revision: i64,
    compacted: i64,
}

impl Pair {
    fn latest(&self, key: &[u8]) -> Option<Version> {
        self.versions.get(key)?.last().copied()
    }

    fn was_alive(&self, key: &[u8], revision: i64) -> bool {
        self.versions[key].iter().rfind(|version| version.mod_revision <= revision).is_some_and(Version::is_alive)
    }

    fn keys(&self, start: &[u8], end: &[u8], revision: i64, alive: bool) -> Vec<Bytes> {
        let wanted = |key: &&Bytes| names(start, end, key) && self.was_alive(key, revision) == alive;
        self.versions.keys().filter(wanted).cloned().collect()
    }

    fn set(&mut self, key: Bytes, version: Version) {
        let expected = self.latest(&key);
        self.index.update(&key, |before| {
            assert_eq!(before, expected);
            version
        });
        self.versions.entry(key).or_default().push(version);
    }

    fn take(&mut self, step: Step) {
        self.revision += 1;
        match step {
            Step::Put(key) => self.set(key.clone(), after_put(self.latest(&key), self.revision)),
            Step::Delete(start, end) => {
                for key in self.keys(&start, &end, self.revision, true) {
                    self.set(key, Version { mod_revision: Revision(self.revision), ..Version::default() });
                }
            }
            Step::Forget(start, end) => {
                self.compacted = self.revision;
                for key in self.keys(&start, &end, self.revision, false) {
                    assert_eq!(self.index.remove(&key), self.latest(&key));
                    self.versions.remove(&key);
                }
            }
            Step::Rebuild => {
                let mut builder = Builder::default();
                for key in self.versions.keys() {
                    assert!(builder.push(key, self.latest(key).unwrap()) && !builder.push(key, Version::default()));
                }
                self.index = builder.into();
            }
            Step::Query(start, end, back) => self.check(&start, &end, self.compacted.max(self.revision - back)),
        }
    }

    fn check(&self, start: &[u8], end: &[u8], revision: i64) {
        assert_eq!(self.index.get(start).map(|entry| entry.value), self.latest(start));
        let (range, expected) = (KeyRange::new(start, end), self.keys(start, end, revision, true));
        let scanned = self
            .index
            .scan(range.start, range.end, Revision(revision))
            .filter(|entry| self.was_alive(&entry.key.to_vec(), revision));
        assert_eq!(scanned.map(|entry| entry.key.to_vec()).collect::<Vec<_>>(), expected);
        let count = self
            .index
            .count(range, Revision(revision), &|entry| Ok::<_, ()>(self.was_alive(&entry.key.to_vec(), revision)));
        assert_eq!(count, Ok(expected.len() as u64));
    }

    fn check_everything(&self) {
        let key_bytes = self.versions.keys().map(Bytes::len).sum();
        assert_eq!((self.index.key_count(), self.index.key_bytes()), (self.versions.len(), key_bytes));
        (self.compacted..=self.revision).for_each(|revision| self.check(&[], &[0], revision));
        self.versions.keys().for_each(|key| self.check(key, &[], self.revision));
    }
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn agrees_with_a_map_and_leaves_its_clones_alone(earlier in vec(step(), 0..200), later in vec(step(), 0..200)) {
        let mut pair = Pair::default();
        earlier.into_iter().for_each(|step| pair.take(step));
        let frozen = pair.clone();
        later.into_iter().for_each(|step| pair.take(step));
        pair.check_everything();
        frozen.check_everything();
    }
}

#[test]
fn a_count_asks_only_about_keys_that_came_or_went_since() {
    let mut index = Index::default();
    for (revision, number) in (1..).zip((0..1000u32).chain(0..500).chain([5000])) {
        index.update(&number.to_be_bytes(), |before| after_put(before, revision));
    }
    let asked = Cell::new(0);
    let count = index.count(KeyRange::ALL, Revision(1000), &|_| {
        asked.update(|asked| asked + 1);
        Ok::<_, ()>(false)
    });
    assert_eq!((count, asked.get()), (Ok(1000), 1));
}
