//! The keys in order, each with its latest change: a copy-on-write B-tree.
//!
//! A clone is a frozen view that costs nothing until the original changes. Each subtree knows how many of its keys are
//! alive and when one was last created or deleted, so a range is counted without being walked, at past revisions too.

use std::ops::Deref;
use std::slice;
use std::sync::Arc;

use super::key_prefixes::KeyPrefixes;
use super::key_range::{End, Key, KeyRange};
use crate::{LeaseId, Revision};

const FANOUT: usize = if cfg!(test) { 4 } else { 32 };
/// The memory that an entry takes beside its key's bytes.
const ENTRY_BYTES: usize = 104;

/// One change of a key, without its value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Version {
    /// The change's number in the history.
    pub change: u64,
    pub create_revision: Revision,
    pub mod_revision: Revision,
    /// etcd's `version`: the number of puts since the key was created, or zero for a deletion.
    pub count: i64,
    pub lease: LeaseId,
    pub value_bytes: u32,
}

impl Version {
    pub fn is_alive(&self) -> bool {
        self.count > 0
    }

    fn key_count(&self) -> KeyCount {
        let stable_since = if self.is_alive() { self.create_revision } else { self.mod_revision };
        KeyCount { alive: self.is_alive().into(), stable_since }
    }
}

/// A key in the index, with its latest change.
#[derive(Clone, Debug)]
pub struct Entry {
    pub key: Key,
    pub latest: Version,
}

/// A count of live keys. `alive` is correct at every revision from `stable_since` on.
#[derive(Clone, Copy, Default)]
struct KeyCount {
    alive: u64,
    stable_since: Revision,
}

#[derive(Clone)]
enum Node {
    Leaf(Row<Entry>),
    Branch(Row<Subtree>),
}

/// A node's items in order. It holds one more than `FANOUT` just before it is split.
#[derive(Clone)]
struct Row<T> {
    items: Vec<T>,
    key_prefixes: KeyPrefixes<{ FANOUT + 1 }>,
}

trait Keyed {
    /// How many of a row's first items are left out of the search by key.
    const KEYLESS_ITEMS: usize;

    fn key(&self) -> &[u8];
}

impl Keyed for Entry {
    const KEYLESS_ITEMS: usize = 0;

    fn key(&self) -> &[u8] {
        &self.key
    }
}

impl Keyed for Subtree {
    /// The first child needs no key: it takes every key below the second child's floor.
    const KEYLESS_ITEMS: usize = 1;

    fn key(&self) -> &[u8] {
        &self.floor
    }
}

impl<T> Deref for Row<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items
    }
}

impl<T: Keyed> Row<T> {
    fn new(items: Vec<T>) -> Self {
        let prefixed = items.get(T::KEYLESS_ITEMS..).unwrap_or_default();
        Self { key_prefixes: KeyPrefixes::of(prefixed.len(), |at| prefixed[at].key()), items }
    }

    fn search(&self, key: &[u8]) -> Result<usize, usize> {
        self.key_prefixes.search(key, |at| self.items[at + T::KEYLESS_ITEMS].key())
    }

    fn insert(&mut self, at: usize, item: T) {
        // Grow in small steps, since doubling would leave much of the index's memory empty.
        if self.items.len() == self.items.capacity() {
            self.items.reserve_exact(4);
        }
        self.items.insert(at, item);
        self.key_prefixes.handle_insert(at - T::KEYLESS_ITEMS, |at| self.items[at + T::KEYLESS_ITEMS].key());
    }

    fn rearrange<U>(&mut self, change: impl FnOnce(&mut Vec<T>) -> U) -> U {
        let result = change(&mut self.items);
        *self = Self::new(std::mem::take(&mut self.items));
        result
    }

    fn split_off(&mut self, at: usize) -> Self {
        Self::new(self.rearrange(|items| {
            let right = items.split_off(at);
            items.shrink_to_fit();
            right
        }))
    }
}

impl Row<Subtree> {
    fn child_for(&self, key: &[u8]) -> usize {
        self.search(key).map_or_else(|smaller| smaller, |equal| equal + 1)
    }
}

#[derive(Clone)]
struct Subtree {
    /// A lower bound: no key in this subtree is smaller, and every key in the subtrees before it is.
    floor: Key,
    key_count: KeyCount,
    node: Arc<Node>,
}

/// The B-tree of keys. It holds live keys, and deleted ones until compaction passes their deletion.
#[derive(Clone)]
pub struct Index {
    root: Subtree,
    /// About how much memory the index takes, including its keys.
    bytes: usize,
}

impl Default for Index {
    fn default() -> Self {
        Self { root: Subtree::new(Node::Leaf(Row::new(Vec::new()))), bytes: 0 }
    }
}

impl Index {
    pub fn from_sorted(entries: Vec<Entry>) -> Self {
        fn level<T: Keyed>(items: Vec<T>, node: fn(Row<T>) -> Node) -> Vec<Subtree> {
            let mut items = items.into_iter().peekable();
            let next_group = || items.peek().is_some().then(|| items.by_ref().take(FANOUT).collect());
            std::iter::from_fn(next_group).map(|group| Subtree::new(node(Row::new(group)))).collect()
        }
        let bytes = entries.iter().map(|entry| entry.key.len() + ENTRY_BYTES).sum();
        let mut subtrees = level(entries, Node::Leaf);
        while subtrees.len() > 1 {
            subtrees = level(subtrees, Node::Branch);
        }
        subtrees.pop().map_or_else(Self::default, |root| Self { root, bytes })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn get(&self, key: &[u8]) -> Option<&Entry> {
        let mut node = &*self.root.node;
        loop {
            match node {
                Node::Branch(children) => node = &children[children.child_for(key)].node,
                Node::Leaf(entries) => return entries.search(key).ok().map(|at| &entries[at]),
            }
        }
    }

    /// Sets a key's latest version to what `next` makes of the one before. Returns the key as stored.
    pub fn update(&mut self, key: &[u8], next: impl FnOnce(Option<Version>) -> Version) -> Key {
        let updated = self.root.update(key, |latest| {
            self.bytes += if latest.is_none() { key.len() + ENTRY_BYTES } else { 0 };
            next(latest)
        });
        if let Some(sibling) = self.root.split_if_full(updated.appended) {
            let first = Subtree { floor: Key::default(), ..self.root.clone() };
            self.root = Subtree::new(Node::Branch(Row::new(vec![first, sibling])));
        }
        updated.key
    }

    /// Drops a key whose deletion is compacted away, which changes no count that can still be asked for.
    pub fn forget(&mut self, key: &[u8]) {
        self.bytes -= self.get(key).map_or(0, |_| key.len() + ENTRY_BYTES);
        self.root.forget(key);
        while let Node::Branch(children) = &*self.root.node
            && children.len() <= 1
        {
            self.root = children.first().cloned().unwrap_or_else(|| Self::default().root);
        }
    }

    /// The entries in `range` in key order. Some, but not all, of the keys deleted as of `revision` are left out.
    pub fn scan<'a>(&'a self, range: KeyRange<'a>, revision: Revision) -> Scan<'a> {
        let mut scan = Scan { ancestors: Vec::new(), leaf: [].iter(), end: range.end, revision };
        scan.descend(&self.root.node, range.start);
        scan
    }

    /// Counts the keys in `range` alive at `revision`. `was_alive` is called for those created or deleted since.
    pub fn count<E>(
        &self,
        range: KeyRange,
        revision: Revision,
        was_alive: &impl Fn(&Entry) -> Result<bool, E>,
    ) -> Result<u64, E> {
        self.root.count(range, revision, was_alive)
    }
}

struct Updated {
    key: Key,
    before: KeyCount,
    after: KeyCount,
    /// Whether the key is new and the greatest in the subtree.
    appended: bool,
}

impl Subtree {
    fn new(node: Node) -> Self {
        let add = |a: KeyCount, b: KeyCount| KeyCount {
            alive: a.alive + b.alive,
            stable_since: a.stable_since.max(b.stable_since),
        };
        let (floor, key_count) = match &node {
            Node::Leaf(entries) => (
                entries.first().map(|first| &first.key),
                entries.iter().map(|entry| entry.latest.key_count()).reduce(add),
            ),
            Node::Branch(children) => {
                (children.first().map(|first| &first.floor), children.iter().map(|child| child.key_count).reduce(add))
            }
        };
        Self {
            floor: floor.cloned().unwrap_or_default(),
            key_count: key_count.unwrap_or_default(),
            node: Arc::new(node),
        }
    }

    fn len(&self) -> usize {
        match &*self.node {
            Node::Leaf(entries) => entries.len(),
            Node::Branch(children) => children.len(),
        }
    }

    fn update(&mut self, key: &[u8], next: impl FnOnce(Option<Version>) -> Version) -> Updated {
        let updated = match Arc::make_mut(&mut self.node) {
            Node::Leaf(entries) => match entries.search(key) {
                Ok(at) => {
                    let Entry { key, latest } = &mut entries.items[at];
                    let before = latest.key_count();
                    *latest = next(Some(*latest));
                    Updated { key: key.clone(), before, after: latest.key_count(), appended: false }
                }
                Err(at) => {
                    let (key, latest, appended) = (Key::from(key), next(None), at == entries.len());
                    entries.insert(at, Entry { key: key.clone(), latest });
                    Updated { key, before: KeyCount::default(), after: latest.key_count(), appended }
                }
            },
            Node::Branch(children) => {
                let at = children.child_for(key);
                let mut updated = children.items[at].update(key, next);
                if at == 0 && key < &*children[0].floor {
                    children.items[0].floor = updated.key.clone();
                }
                updated.appended &= at + 1 == children.len();
                if let Some(sibling) = children.items[at].split_if_full(updated.appended) {
                    children.insert(at + 1, sibling);
                }
                updated
            }
        };
        self.key_count.alive = self.key_count.alive + updated.after.alive - updated.before.alive;
        self.key_count.stable_since = self.key_count.stable_since.max(updated.after.stable_since);
        updated
    }

    /// Splits off a right sibling if the node is over full. After an append it splits near the end, so that keys that
    /// arrive in order leave nearly full nodes behind them.
    fn split_if_full(&mut self, appended: bool) -> Option<Subtree> {
        if self.len() <= FANOUT {
            return None;
        }
        let at = if appended { FANOUT - 1 } else { FANOUT / 2 };
        let sibling = Subtree::new(match Arc::make_mut(&mut self.node) {
            Node::Leaf(entries) => Node::Leaf(entries.split_off(at)),
            Node::Branch(children) => Node::Branch(children.split_off(at)),
        });
        self.key_count.alive -= sibling.key_count.alive;
        Some(sibling)
    }

    fn forget(&mut self, key: &[u8]) {
        match Arc::make_mut(&mut self.node) {
            Node::Leaf(entries) => {
                if let Ok(at) = entries.search(key) {
                    assert!(
                        !entries.rearrange(|items| items.remove(at)).latest.is_alive(),
                        "a live key was dropped from the index"
                    );
                }
            }
            Node::Branch(children) => {
                let at = children.child_for(key);
                children.items[at].forget(key);
                if children[at].len() == 0 {
                    children.rearrange(|items| items.remove(at));
                } else if at > 0 && children[at - 1].len() + children[at].len() <= FANOUT / 2 {
                    let right = children.rearrange(|items| items.remove(at));
                    children.items[at - 1].merge_right(&right);
                }
            }
        }
    }

    fn merge_right(&mut self, right: &Subtree) {
        self.key_count.alive += right.key_count.alive;
        self.key_count.stable_since = self.key_count.stable_since.max(right.key_count.stable_since);
        match (Arc::make_mut(&mut self.node), &*right.node) {
            (Node::Leaf(left), Node::Leaf(right)) => left.rearrange(|items| items.extend_from_slice(right)),
            (Node::Branch(left), Node::Branch(right)) => left.rearrange(|items| items.extend_from_slice(right)),
            _ => unreachable!("all leaves are at one depth"),
        }
    }

    fn count<E>(
        &self,
        range: KeyRange,
        revision: Revision,
        was_alive: &impl Fn(&Entry) -> Result<bool, E>,
    ) -> Result<u64, E> {
        if range == KeyRange::ALL && self.key_count.stable_since <= revision {
            return Ok(self.key_count.alive);
        }
        let mut total = 0;
        match &*self.node {
            Node::Leaf(entries) => {
                let from_start = &entries[entries.search(range.start).unwrap_or_else(|at| at)..];
                for entry in from_start.iter().take_while(|entry| range.end.admits(&entry.key)) {
                    let key_count = entry.latest.key_count();
                    total +=
                        if key_count.stable_since <= revision { key_count.alive } else { was_alive(entry)?.into() };
                }
            }
            Node::Branch(children) => {
                let first = children.child_for(range.start);
                let end = children.partition_point(|child| range.end.admits(&child.floor)).max(first + 1);
                for (at, child) in children.iter().enumerate().take(end).skip(first) {
                    // Only the first and the last of these children can hold a bound of the range.
                    let start = if at == first { range.start } else { &[] };
                    let end = if at + 1 == end { range.end } else { End::Open };
                    total += child.count(KeyRange { start, end }, revision, was_alive)?;
                }
            }
        }
        Ok(total)
    }
}

/// An iterator over the entries of a key range, in key order.
pub struct Scan<'a> {
    ancestors: Vec<slice::Iter<'a, Subtree>>,
    leaf: slice::Iter<'a, Entry>,
    end: End<'a>,
    revision: Revision,
}

impl<'a> Scan<'a> {
    fn descend(&mut self, mut node: &'a Node, start: &[u8]) {
        loop {
            match node {
                Node::Branch(children) => {
                    let at = children.child_for(start);
                    self.ancestors.push(children[at + 1..].iter());
                    node = &children[at].node;
                }
                Node::Leaf(entries) => return self.enter(&entries[entries.search(start).unwrap_or_else(|at| at)..]),
            }
        }
    }

    /// Goes on with those of a leaf's entries that are in the range. Mostly one key shows that, which spares reading each.
    fn enter(&mut self, entries: &'a [Entry]) {
        let is_admitted = |entry: &Entry| self.end.admits(&entry.key);
        let end =
            if entries.last().is_none_or(is_admitted) { entries.len() } else { entries.partition_point(is_admitted) };
        self.leaf = entries[..end].iter();
    }
}

impl<'a> Iterator for Scan<'a> {
    type Item = &'a Entry;

    fn next(&mut self) -> Option<&'a Entry> {
        loop {
            if let Some(entry) = self.leaf.next() {
                return Some(entry);
            }
            let Some(subtree) = self.ancestors.last_mut()?.next() else {
                self.ancestors.pop();
                continue;
            };
            if !self.end.admits(&subtree.floor) {
                return None;
            }
            // Skip subtrees of deleted keys: a client's queue leaves long runs of them at its head.
            let all_deleted = subtree.key_count.alive == 0 && subtree.key_count.stable_since <= self.revision;
            match &*subtree.node {
                _ if all_deleted => {}
                Node::Branch(children) => self.ancestors.push(children.iter()),
                Node::Leaf(entries) => self.enter(entries),
            }
        }
    }
}
