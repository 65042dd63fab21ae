//! Walks and counts a range of a B-tree.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use super::node::{Node, Subtree};
use super::row::{Row, StoredKey};
use super::value::{Value, unpack};
use crate::Revision;
use crate::keys::key_range::{End, KeyRange};

#[derive(Clone, Copy)]
pub struct Entry<'a, V> {
    pub key: StoredKey<'a>,
    pub value: V,
}

/// The positions of a row's keys that lie in `range`. The end is before the start if the range is inverted.
pub fn positions_in(row: &Row, range: KeyRange) -> Range<usize> {
    let start = if range.start.is_empty() { 0 } else { row.count_below(range.start) };
    start..count_admitted(row, range.end)
}

fn count_admitted(row: &Row, end: End) -> usize {
    match end {
        End::Through(last) => row.count_through(last),
        End::Before(end) => row.count_below(end),
        End::Open => row.len(),
    }
}

pub fn count<V: Value, E>(
    subtree: &Subtree,
    range: KeyRange,
    revision: Revision,
    was_alive: &impl Fn(Entry<V>) -> Result<bool, E>,
) -> Result<u64, E> {
    if matches!(range, KeyRange { start: [], end: End::Open }) && subtree.key_count.stable_since <= revision {
        return Ok(subtree.key_count.alive);
    }
    let mut total = 0;
    match &subtree.node {
        Node::Leaf(row) => {
            for (key, value) in row.items(positions_in(row, range)) {
                let value = unpack::<V>(value);
                let now = value.key_count();
                total += if now.stable_since <= revision { now.alive } else { was_alive(Entry { key, value })?.into() };
            }
        }
        Node::Branch(branch) => {
            let first = branch.separators.count_through(range.start);
            let last = count_admitted(&branch.separators, range.end);
            for at in first..=last {
                // Only the first and the last of these children can hold a bound of the range.
                let start = if at == first { range.start } else { &[] };
                let end = if at == last { range.end } else { End::Open };
                total += count(&branch.children[at], KeyRange { start, end }, revision, was_alive)?;
            }
        }
    }
    Ok(total)
}

/// An iterator over the entries of a key range, in key order.
pub struct Scan<'a, V> {
    /// The children that are yet to come at each level.
    ancestors: Vec<slice::Iter<'a, Subtree>>,
    leaf: &'a Row,
    positions: Range<usize>,
    end: End<'a>,
    revision: Revision,
    values: PhantomData<V>,
}

impl<'a, V> Scan<'a, V> {
    pub(super) fn new(
        ancestors: Vec<slice::Iter<'a, Subtree>>,
        leaf: &'a Row,
        positions: Range<usize>,
        end: End<'a>,
        revision: Revision,
    ) -> Self {
        Self { ancestors, leaf, positions, end, revision, values: PhantomData }
    }

    /// Moves on to the next leaf, unless the range has ended in this one.
    fn enter_next_leaf(&mut self) -> Option<()> {
        while self.positions.end == self.leaf.len() {
            let Some(subtree) = self.ancestors.last_mut()?.next() else {
                self.ancestors.pop();
                continue;
            };
            // Skip subtrees of deleted keys: a client's queue leaves long runs of them at its head.
            let are_all_deleted = subtree.key_count.alive == 0 && subtree.key_count.stable_since <= self.revision;
            match &subtree.node {
                _ if are_all_deleted => {}
                Node::Branch(branch) => self.ancestors.push(branch.children.iter()),
                Node::Leaf(row) => {
                    (self.leaf, self.positions) = (row, 0..count_admitted(row, self.end));
                    return Some(());
                }
            }
        }
        None
    }
}

impl<'a, V: Value> Iterator for Scan<'a, V> {
    type Item = Entry<'a, V>;

    #[inline]
    fn next(&mut self) -> Option<Entry<'a, V>> {
        loop {
            if let Some(at) = self.positions.next() {
                let (key, value) = self.leaf.item(at);
                return Some(Entry { key, value: unpack(value) });
            }
            self.enter_next_leaf()?;
        }
    }
}
