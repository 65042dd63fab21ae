//! The keys of one B-tree node with their values, packed into one buffer. The prefix that all keys share is stored once.

use std::cmp::Ordering;
use std::ops::Range;

/// The most items that a node keeps. A row holds one more just before it is split.
pub const FANOUT: usize = if cfg!(test) { 4 } else { 31 };
const SLOTS: usize = FANOUT + 1;
/// A full buffer grows by this much more than it needs. Doubling would leave much of the tree's memory empty.
const SPARE_BYTES: usize = 48;

/// A key as a row holds it, in two parts.
#[derive(Clone, Copy)]
pub struct StoredKey<'a> {
    prefix: &'a [u8],
    suffix: &'a [u8],
}

impl<'a> From<&'a [u8]> for StoredKey<'a> {
    fn from(key: &'a [u8]) -> Self {
        Self { prefix: &[], suffix: key }
    }
}

impl<'a> StoredKey<'a> {
    pub fn length(self) -> usize {
        self.prefix.len() + self.suffix.len()
    }

    pub fn bytes(self) -> impl Iterator<Item = u8> + 'a {
        self.prefix.iter().chain(self.suffix).copied()
    }

    pub fn to_vec(self) -> Vec<u8> {
        [self.prefix, self.suffix].concat()
    }

    /// Appends a part of the key to `out`.
    pub fn copy_to(self, part: Range<usize>, out: &mut Vec<u8>) {
        let split = self.prefix.len();
        out.extend_from_slice(&self.prefix[part.start.min(split)..part.end.min(split)]);
        out.extend_from_slice(&self.suffix[part.start.saturating_sub(split)..part.end.saturating_sub(split)]);
    }

    /// The length of the prefix that both keys share.
    pub fn shared_with(self, other: Self) -> usize {
        self.bytes().zip(other.bytes()).take_while(|(own, theirs)| own == theirs).count()
    }
}

/// A key, and a value of at most 255 bytes.
pub type Item<'a> = (StoredKey<'a>, &'a [u8]);

/// Items in the order of their keys.
#[derive(Clone)]
pub struct Row {
    /// The shared prefix. Then, for each item, the rest of its key, its value, and the value's length in one byte.
    bytes: Vec<u8>,
    prefix_bytes: u32,
    len: u32,
    /// The first four bytes after the prefix of each key, so that a search reads few keys. Free slots hold the maximum.
    heads: [u32; SLOTS],
    ends: [u32; SLOTS],
}

fn head(suffix: &[u8]) -> u32 {
    u32::from_be_bytes(std::array::from_fn(|at| suffix.get(at).copied().unwrap_or(0)))
}

impl Row {
    pub fn of<'a>(items: impl IntoIterator<Item = Item<'a>>) -> Self {
        let items = Vec::from_iter(items);
        let shared = items.first().zip(items.last()).map_or(0, |(first, last)| first.0.shared_with(last.0));
        let item_bytes: usize = items.iter().map(|(key, value)| key.length() - shared + value.len() + 1).sum();
        let mut row = Self {
            bytes: Vec::with_capacity(shared + item_bytes),
            prefix_bytes: shared as u32,
            len: items.len() as u32,
            heads: [u32::MAX; SLOTS],
            ends: [0; SLOTS],
        };
        items.first().inspect(|(key, _)| key.copy_to(0..shared, &mut row.bytes));
        for (at, (key, value)) in items.into_iter().enumerate() {
            let start = row.bytes.len();
            key.copy_to(shared..key.length(), &mut row.bytes);
            row.heads[at] = head(&row.bytes[start..]);
            row.bytes.extend_from_slice(value);
            row.bytes.push(value.len() as u8);
            row.ends[at] = row.bytes.len() as u32;
        }
        row
    }

    pub fn len(&self) -> usize {
        self.len as usize
    }

    pub fn packed_bytes(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn item(&self, at: usize) -> Item<'_> {
        let last = self.ends[at] as usize - 1;
        let value_start = last - usize::from(self.bytes[last]);
        let key = StoredKey { prefix: self.prefix(), suffix: &self.bytes[self.start(at)..value_start] };
        (key, &self.bytes[value_start..last])
    }

    pub fn items(&self, positions: Range<usize>) -> impl Iterator<Item = Item<'_>> {
        positions.map(|at| self.item(at))
    }

    pub fn all(&self) -> impl Iterator<Item = Item<'_>> {
        self.items(0..self.len())
    }

    /// Finds `key`, with the same result as a slice's `binary_search`.
    pub fn search(&self, key: &[u8]) -> Result<usize, usize> {
        let Some(suffix) = key.strip_prefix(self.prefix()) else {
            return Err(if key < self.prefix() { 0 } else { self.len() });
        };
        let wanted = head(suffix);
        let mut low = self.heads.iter().map(|&head| u32::from(head < wanted)).sum::<u32>() as usize;
        let mut high = low + self.heads[low..self.len()].iter().take_while(|&&head| head == wanted).count();
        while low < high {
            let middle = (low + high) / 2;
            match self.item(middle).0.suffix.cmp(suffix) {
                Ordering::Less => low = middle + 1,
                Ordering::Greater => high = middle,
                Ordering::Equal => return Ok(middle),
            }
        }
        Err(low)
    }

    /// How many keys are less than `key`.
    pub fn count_below(&self, key: &[u8]) -> usize {
        self.search(key).unwrap_or_else(|below| below)
    }

    /// How many keys are less than or equal to `key`.
    pub fn count_through(&self, key: &[u8]) -> usize {
        self.search(key).map_or_else(|below| below, |equal| equal + 1)
    }

    pub fn insert(&mut self, at: usize, key: &[u8], value: &[u8]) {
        let len = self.len();
        let Some(suffix) = key.strip_prefix(self.prefix()).filter(|_| len > 0) else {
            return *self = Self::of(self.items(0..at).chain([(key.into(), value)]).chain(self.items(at..len)));
        };
        let start = self.start(at);
        self.heads.copy_within(at..len, at + 1);
        self.ends.copy_within(at..len, at + 1);
        (self.heads[at], self.ends[at], self.len) = (head(suffix), start as u32, self.len + 1);
        self.replace_end_of(at, 0, &[suffix, value, &[value.len() as u8]]);
    }

    pub fn set_value(&mut self, at: usize, value: &[u8]) {
        self.replace_end_of(at, self.item(at).1.len() + 1, &[value, &[value.len() as u8]]);
    }

    pub fn remove(&mut self, at: usize) {
        *self = Self::of(self.items(0..at).chain(self.items(at + 1..self.len())));
    }

    fn prefix(&self) -> &[u8] {
        &self.bytes[..self.prefix_bytes as usize]
    }

    fn start(&self, at: usize) -> usize {
        at.checked_sub(1).map_or(self.prefix_bytes, |before| self.ends[before]) as usize
    }

    /// Replaces the last `old_bytes` of an item with `parts`, and moves the items after it.
    fn replace_end_of(&mut self, at: usize, old_bytes: usize, parts: &[&[u8]]) {
        let (end, new_bytes) = (self.ends[at] as usize, parts.iter().map(|part| part.len()).sum::<usize>());
        let mut start = end - old_bytes;
        if new_bytes != old_bytes {
            let (before, after) = (self.bytes.len(), self.bytes.len() + new_bytes - old_bytes);
            if after > self.bytes.capacity() {
                self.bytes.reserve_exact(after - before + SPARE_BYTES);
            }
            self.bytes.resize(before.max(after), 0);
            self.bytes.copy_within(end..before, start + new_bytes);
            self.bytes.truncate(after);
            self.ends[at..self.len as usize]
                .iter_mut()
                .for_each(|end| *end = *end + new_bytes as u32 - old_bytes as u32);
        }
        for part in parts {
            self.bytes[start..start + part.len()].copy_from_slice(part);
            start += part.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::cases;

    /// Keys made of few distinct bytes, zero among them, so that long prefixes and equal heads are common.
    fn key() -> impl Strategy<Value = Vec<u8>> {
        (0..7usize, vec(prop::sample::select(&[0u8, 1, 255][..]), 0..7))
            .prop_map(|(ones, rest)| [vec![1; ones], rest].concat())
    }

    proptest! {
        #![proptest_config(cases(500))]

        #[test]
        fn it_holds_and_finds_what_a_map_does(
            writes in vec((key(), vec(any::<u8>(), 0..5)), 0..20),
            probes in vec(key(), 12),
        ) {
            let (mut map, mut row) = (BTreeMap::new(), Row::of([]));
            for (key, value) in writes.iter().cloned() {
                if row.len() == SLOTS {
                    map.remove(&row.item(value.len()).0.to_vec());
                    row.remove(value.len());
                }
                match row.search(&key) {
                    Ok(at) => row.set_value(at, &value),
                    Err(at) => row.insert(at, &key, &value),
                }
                map.insert(key, value);
                assert!(row.all().map(|(key, value)| (key.to_vec(), value.to_vec())).eq(map.clone()));
                for probe in probes.iter().chain(writes.iter().map(|(key, _)| key)) {
                    assert_eq!(row.search(probe), Vec::from_iter(map.keys()).binary_search(&probe), "{probe:?}");
                }
            }
        }
    }
}
