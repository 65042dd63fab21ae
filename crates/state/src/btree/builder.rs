//! Builds a B-tree from keys that come in order, which is several times as quick as inserting them.

use std::marker::PhantomData;

use super::node::{ROW_BYTES_MAX, Sibling, Subtree, separator_between};
use super::row::{FANOUT, Row};
use super::value::{KeyCount, Packer, Value};

pub struct Builder<V> {
    leaves: Vec<Sibling>,
    /// The keys and values of the next leaf in a row, and where each key and each value ends.
    bytes: Vec<u8>,
    ends: Vec<[usize; 2]>,
    key_count: KeyCount,
    /// The separator before the next leaf.
    separator: Vec<u8>,
    last_key: Vec<u8>,
    pub(super) len: usize,
    pub(super) key_bytes: usize,
    values: PhantomData<V>,
}

impl<V> Default for Builder<V> {
    fn default() -> Self {
        let (leaves, bytes, ends, key_count, separator, last_key) = Default::default();
        Self { leaves, bytes, ends, key_count, separator, last_key, len: 0, key_bytes: 0, values: PhantomData }
    }
}

impl<V: Value> Builder<V> {
    /// Adds a key, unless it is out of order. Returns whether it did.
    #[must_use]
    pub fn push(&mut self, key: &[u8], value: V) -> bool {
        if self.len > 0 && key <= &self.last_key[..] {
            return false;
        }
        if self.ends.len() == FANOUT || (self.len > 0 && self.bytes.len() + key.len() > ROW_BYTES_MAX) {
            self.close_leaf();
            self.separator = separator_between(self.last_key[..].into(), key.into());
        }
        self.bytes.extend_from_slice(key);
        let key_end = self.bytes.len();
        self.bytes.extend_from_slice(Packer::of(&value).bytes());
        self.ends.push([key_end, self.bytes.len()]);
        key.clone_into(&mut self.last_key);
        self.key_count = self.key_count.plus(value.key_count());
        (self.len, self.key_bytes) = (self.len + 1, self.key_bytes + key.len());
        true
    }

    fn close_leaf(&mut self) {
        let mut next = 0;
        let items = self.ends.drain(..).map(|[key_end, end]| {
            let start = std::mem::replace(&mut next, end);
            (self.bytes[start..key_end].into(), &self.bytes[key_end..end])
        });
        let leaf = Subtree::counted_leaf(Row::of(items), std::mem::take(&mut self.key_count));
        self.leaves.push((std::mem::take(&mut self.separator), leaf));
        self.bytes.clear();
    }

    pub(super) fn into_root(mut self) -> Subtree {
        self.close_leaf();
        let mut level = self.leaves;
        while level.len() > 1 {
            let mut rest = level.into_iter().peekable();
            level = Vec::from_iter(std::iter::from_fn(|| next_branch(&mut rest)));
        }
        level.remove(0).1
    }
}

fn next_branch(rest: &mut std::iter::Peekable<impl Iterator<Item = Sibling>>) -> Option<Sibling> {
    let (before, first) = rest.next()?;
    let (mut separators, mut children, mut bytes) = (Vec::new(), vec![first], 0);
    while let Some((separator, child)) = rest.next_if(|_| children.len() < FANOUT && bytes <= ROW_BYTES_MAX) {
        bytes += separator.len();
        separators.push(separator);
        children.push(child);
    }
    Some((before, Subtree::branch(Row::of(separators.iter().map(|key| (key[..].into(), &[][..]))), children)))
}
