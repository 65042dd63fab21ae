//! A copy-on-write B-tree from keys to small values, packed tightly. It indexes etcd's keys and ZooKeeper's znodes.
//!
//! A clone is a frozen view that costs nothing until the original changes. Each subtree knows how many of its keys are
//! alive and when one was last created or deleted, so a range is counted without being walked, at past revisions too.

mod builder;
mod node;
mod row;
mod scan;
mod value;

use std::marker::PhantomData;

pub use self::builder::Builder;
use self::node::{Node, Subtree};
use self::row::Row;
pub use self::row::StoredKey;
pub use self::scan::{Entry, Scan};
use self::scan::{count, positions_in};
use self::value::unpack;
pub use self::value::{KeyCount, Packer, Unpacker, Value};
use crate::Revision;
use crate::keys::key_range::{End, KeyRange};

#[derive(Clone)]
pub struct BTree<V> {
    root: Subtree,
    len: usize,
    key_bytes: usize,
    values: PhantomData<V>,
}

impl<V: Value> Default for BTree<V> {
    fn default() -> Self {
        Self::from(Builder::default())
    }
}

impl<V: Value> From<Builder<V>> for BTree<V> {
    fn from(builder: Builder<V>) -> Self {
        let (len, key_bytes) = (builder.len, builder.key_bytes);
        Self { root: builder.into_root(), len, key_bytes, values: PhantomData }
    }
}

impl<V: Value> BTree<V> {
    /// How many keys the tree holds, alive or not.
    pub fn key_count(&self) -> usize {
        self.len
    }

    /// The total length of those keys.
    pub fn key_bytes(&self) -> usize {
        self.key_bytes
    }

    pub fn get(&self, key: &[u8]) -> Option<Entry<'_, V>> {
        let mut node = &self.root.node;
        loop {
            match node {
                Node::Branch(branch) => node = &branch.children[branch.separators.count_through(key)].node,
                Node::Leaf(row) => {
                    let (key, value) = row.item(row.search(key).ok()?);
                    return Some(Entry { key, value: unpack(value) });
                }
            }
        }
    }

    /// Sets a key's value to what `next` makes of the one before.
    pub fn update(&mut self, key: &[u8], next: impl FnOnce(Option<V>) -> V) {
        let updated = self.root.update(key, |old| {
            if old.is_none() {
                (self.len, self.key_bytes) = (self.len + 1, self.key_bytes + key.len());
            }
            next(old)
        });
        if let Some((separator, sibling)) = self.root.split_if_full::<V>(updated.is_appended) {
            self.root = Subtree::branch(Row::of([(separator[..].into(), &[][..])]), vec![self.root.clone(), sibling]);
        }
    }

    /// Drops a key as if it had never been there, so that it counts at no revision.
    pub fn remove(&mut self, key: &[u8]) -> Option<V> {
        let removed = self.root.remove(key)?;
        (self.len, self.key_bytes) = (self.len - 1, self.key_bytes - key.len());
        while let Node::Branch(branch) = &self.root.node
            && branch.children.len() <= 1
        {
            self.root = branch.children.first().cloned().unwrap_or_else(|| Self::default().root);
        }
        Some(removed)
    }

    /// The entries from `start` to `end` in key order. Some, but not all, keys deleted as of `revision` are left out.
    pub fn scan<'a>(&'a self, start: &[u8], end: End<'a>, revision: Revision) -> Scan<'a, V> {
        let (mut node, mut ancestors) = (&self.root.node, Vec::new());
        loop {
            match node {
                Node::Branch(branch) => {
                    let at = branch.separators.count_through(start);
                    ancestors.push(branch.children[at + 1..].iter());
                    node = &branch.children[at].node;
                }
                Node::Leaf(row) => {
                    return Scan::new(ancestors, row, positions_in(row, KeyRange { start, end }), end, revision);
                }
            }
        }
    }

    /// Counts the keys in `range` alive at `revision`. `was_alive` is called for those created or deleted since.
    pub fn count<E>(
        &self,
        range: KeyRange,
        revision: Revision,
        was_alive: &impl Fn(Entry<V>) -> Result<bool, E>,
    ) -> Result<u64, E> {
        count(&self.root, range, revision, was_alive)
    }
}
