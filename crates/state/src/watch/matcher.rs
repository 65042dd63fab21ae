//! Finds the watches whose range holds a key, without visiting the others: an interval tree on a treap.

use std::sync::Arc;

use quorate_log::checksum;

use crate::keys::key_range::{End, KeyRange};

/// A range that owns its bytes, so that a watch never pins a network buffer.
#[derive(Debug)]
pub struct OwnedRange {
    key: Box<[u8]>,
    range_end: Box<[u8]>,
}

impl OwnedRange {
    pub fn new(key: &[u8], range_end: &[u8]) -> Self {
        Self { key: key.into(), range_end: range_end.into() }
    }

    pub fn bytes(&self) -> usize {
        self.key.len() + self.range_end.len()
    }

    pub fn keys(&self) -> KeyRange<'_> {
        KeyRange::new(&self.key, &self.range_end)
    }
}

type Tree<T> = Option<Box<Node<T>>>;

struct Node<T> {
    range: Arc<OwnedRange>,
    watch: T,
    priority: u32,
    /// The range in this subtree that ends last.
    furthest: Arc<OwnedRange>,
    left: Tree<T>,
    right: Tree<T>,
}

/// An interval tree of watches, which finds those whose range holds a key.
pub struct Matcher<T> {
    root: Tree<T>,
    inserted: u64,
    removed: u64,
}

impl<T> Default for Matcher<T> {
    fn default() -> Self {
        Self { root: None, inserted: 0, removed: 0 }
    }
}

impl<T: Ord + Copy> Matcher<T> {
    pub fn is_empty(&self) -> bool {
        self.root.is_none()
    }

    pub fn count(&self) -> usize {
        (self.inserted - self.removed) as usize
    }

    pub fn insert(&mut self, range: Arc<OwnedRange>, watch: T) {
        self.inserted += 1;
        // A checksum alone is linear in its input, and would leave the tree lopsided for keys that come in order.
        let priority = checksum(&[&self.inserted.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes()]);
        let (before, after) = split(self.root.take(), &|node| node.order() < (&range.key, watch));
        let node = Node { furthest: range.clone(), range, watch, priority, left: None, right: None };
        self.root = join(join(before, Some(Box::new(node))), after);
    }

    pub fn remove(&mut self, range: &OwnedRange, watch: T) {
        let (before, rest) = split(self.root.take(), &|node| node.order() < (&range.key, watch));
        let (found, after) = split(rest, &|node| node.order() == (&range.key, watch));
        self.removed += u64::from(found.is_some());
        self.root = join(before, after);
    }

    pub fn find(&self, key: &[u8], found: &mut Vec<T>) {
        find(&self.root, key, found);
    }
}

impl<T: Copy> Node<T> {
    fn order(&self) -> (&[u8], T) {
        (&self.range.key, self.watch)
    }

    fn reach(&self) -> End<'_> {
        self.furthest.keys().end
    }

    fn refreshed(mut self: Box<Self>) -> Tree<T> {
        let mut furthest = &self.range;
        for child in [&self.left, &self.right].into_iter().flatten() {
            if furthest.keys().end.later(child.reach()) == child.reach() {
                furthest = &child.furthest;
            }
        }
        self.furthest = furthest.clone();
        Some(self)
    }
}

fn find<T: Copy>(tree: &Tree<T>, key: &[u8], found: &mut Vec<T>) {
    let Some(node) = tree.as_ref().filter(|node| node.reach().admits(key)) else { return };
    find(&node.left, key, found);
    if *node.range.key <= *key {
        if node.range.keys().end.admits(key) {
            found.push(node.watch);
        }
        find(&node.right, key, found);
    }
}

fn split<T: Copy>(tree: Tree<T>, goes_left: &impl Fn(&Node<T>) -> bool) -> (Tree<T>, Tree<T>) {
    let Some(mut node) = tree else { return (None, None) };
    if goes_left(&node) {
        let (middle, right) = split(node.right.take(), goes_left);
        node.right = middle;
        (node.refreshed(), right)
    } else {
        let (left, middle) = split(node.left.take(), goes_left);
        node.left = middle;
        (left, node.refreshed())
    }
}

fn join<T: Copy>(left: Tree<T>, right: Tree<T>) -> Tree<T> {
    match (left, right) {
        (Some(mut left), Some(right)) if left.priority >= right.priority => {
            left.right = join(left.right.take(), Some(right));
            left.refreshed()
        }
        (Some(left), Some(mut right)) => {
            right.left = join(Some(left), right.left.take());
            right.refreshed()
        }
        (left, right) => left.or(right),
    }
}
