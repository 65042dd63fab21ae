//! The nodes of a B-tree, and how writes split and merge them.

use std::sync::Arc;

use super::row::{FANOUT, Row, StoredKey};
use super::value::{KeyCount, Packer, Value, unpack};

/// A node with long keys is split before it is full, since the first write after a clone copies it.
pub const ROW_BYTES_MAX: usize = if cfg!(test) { 64 } else { 8 << 10 };

#[derive(Clone)]
pub enum Node {
    Leaf(Arc<Row>),
    Branch(Arc<Branch>),
}

#[derive(Clone)]
pub struct Branch {
    /// A key before each child but the first. It is above all keys of earlier children, and above none of that child.
    pub separators: Row,
    pub children: Vec<Subtree>,
}

#[derive(Clone)]
pub struct Subtree {
    pub key_count: KeyCount,
    pub node: Node,
}

/// A subtree, and the separator that comes before it.
pub type Sibling = (Vec<u8>, Subtree);

pub struct Updated {
    before: KeyCount,
    after: KeyCount,
    /// Whether the key is new and the greatest in the subtree.
    pub is_appended: bool,
}

/// The shortest key that is above `left`, and not above `right`.
pub fn separator_between(left: StoredKey, right: StoredKey) -> Vec<u8> {
    right.bytes().take(left.shared_with(right) + 1).collect()
}

impl Subtree {
    pub fn leaf<V: Value>(row: Row) -> Self {
        let counts = row.all().map(|(_, value)| unpack::<V>(value).key_count());
        let key_count = counts.fold(KeyCount::default(), KeyCount::plus);
        Self::counted_leaf(row, key_count)
    }

    pub fn counted_leaf(row: Row, key_count: KeyCount) -> Self {
        Self { key_count, node: Node::Leaf(Arc::new(row)) }
    }

    pub fn branch(separators: Row, children: Vec<Subtree>) -> Self {
        let key_count = children.iter().map(|child| child.key_count).fold(KeyCount::default(), KeyCount::plus);
        Self { key_count, node: Node::Branch(Arc::new(Branch { separators, children })) }
    }

    /// How many keys or children the node has.
    fn len(&self) -> usize {
        match &self.node {
            Node::Leaf(row) => row.len(),
            Node::Branch(branch) => branch.children.len(),
        }
    }

    fn packed_bytes(&self) -> usize {
        match &self.node {
            Node::Leaf(row) => row.packed_bytes(),
            Node::Branch(branch) => branch.separators.packed_bytes(),
        }
    }

    pub fn update<V: Value>(&mut self, key: &[u8], next: impl FnOnce(Option<V>) -> V) -> Updated {
        let updated = match &mut self.node {
            Node::Leaf(row) => {
                let row = Arc::make_mut(row);
                let found = row.search(key);
                let old = found.ok().map(|at| unpack::<V>(row.item(at).1));
                let (new, is_appended) = (next(old), found == Err(row.len()));
                match found {
                    Ok(at) => row.set_value(at, Packer::of(&new).bytes()),
                    Err(at) => row.insert(at, key, Packer::of(&new).bytes()),
                }
                Updated {
                    before: old.map(|old| old.key_count()).unwrap_or_default(),
                    after: new.key_count(),
                    is_appended,
                }
            }
            Node::Branch(branch) => {
                let Branch { separators, children } = Arc::make_mut(branch);
                let at = separators.count_through(key);
                let mut updated = children[at].update(key, next);
                updated.is_appended &= at + 1 == children.len();
                if let Some((separator, sibling)) = children[at].split_if_full::<V>(updated.is_appended) {
                    separators.insert(at, &separator, &[]);
                    children.insert(at + 1, sibling);
                }
                updated
            }
        };
        self.key_count = self.key_count.plus(updated.after);
        self.key_count.alive -= updated.before.alive;
        updated
    }

    /// Splits off a right sibling if the node is over full. After an append it splits near the end, so that keys that
    /// arrive in order leave nearly full nodes behind them.
    pub fn split_if_full<V: Value>(&mut self, is_appended: bool) -> Option<Sibling> {
        let (len, len_min) = (self.len(), if matches!(self.node, Node::Leaf(_)) { 1 } else { 2 });
        if len <= FANOUT && (self.packed_bytes() <= ROW_BYTES_MAX || len < 2 * len_min) {
            return None;
        }
        let at = if is_appended && len > FANOUT { len - 2 } else { len / 2 };
        let (left, sibling) = match &self.node {
            Node::Leaf(row) => {
                let half = |positions| Self::leaf::<V>(Row::of(row.items(positions)));
                (half(0..at), (separator_between(row.item(at - 1).0, row.item(at).0), half(at..len)))
            }
            Node::Branch(branch) => {
                let Branch { separators, children } = &**branch;
                let half =
                    |start, end| Self::branch(Row::of(separators.items(start..end - 1)), children[start..end].into());
                (half(0, at), (separators.item(at - 1).0.to_vec(), half(at, len)))
            }
        };
        *self = left;
        Some(sibling)
    }

    pub fn remove<V: Value>(&mut self, key: &[u8]) -> Option<V> {
        let removed = match &mut self.node {
            Node::Leaf(row) => {
                let at = row.search(key).ok()?;
                let removed = unpack::<V>(row.item(at).1);
                Arc::make_mut(row).remove(at);
                removed
            }
            Node::Branch(branch) => {
                let branch = Arc::make_mut(branch);
                let at = branch.separators.count_through(key);
                let removed = branch.children[at].remove::<V>(key)?;
                branch.merge_if_sparse::<V>(at);
                removed
            }
        };
        self.key_count.alive -= removed.key_count().alive;
        Some(removed)
    }
}

impl Branch {
    /// Drops child `at` if it is empty, or merges it into the child before if both are small.
    fn merge_if_sparse<V: Value>(&mut self, at: usize) {
        let (right, before) = (&self.children[at], at.saturating_sub(1));
        if right.len() > 0 {
            let left = &self.children[before];
            let are_small = left.len() + right.len() <= FANOUT / 2
                && left.packed_bytes() + right.packed_bytes() <= ROW_BYTES_MAX / 2;
            if at == 0 || !are_small {
                return;
            }
            self.children[before] = match (&left.node, &right.node) {
                (Node::Leaf(left), Node::Leaf(right)) => Subtree::leaf::<V>(Row::of(left.all().chain(right.all()))),
                (Node::Branch(left), Node::Branch(right)) => {
                    let separators = left.separators.all().chain([self.separators.item(before)]);
                    let children = [&left.children[..], &right.children].concat();
                    Subtree::branch(Row::of(separators.chain(right.separators.all())), children)
                }
                _ => unreachable!("all leaves are at one depth"),
            };
        }
        self.children.remove(at);
        if !self.children.is_empty() {
            self.separators.remove(before);
        }
    }
}
