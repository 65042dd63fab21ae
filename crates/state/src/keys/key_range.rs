//! The keys that a request names with `key` and `range_end`.

use std::collections::BTreeMap;
use std::ops::Bound;

/// A key as the leases and the list of deletions hold it.
pub type Key = std::sync::Arc<[u8]>;

/// A range of keys, from `start` inclusive to `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyRange<'a> {
    pub start: &'a [u8],
    pub end: End<'a>,
}

/// Where a range stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End<'a> {
    Through(&'a [u8]),
    Before(&'a [u8]),
    Open,
}

impl<'a> KeyRange<'a> {
    pub const ALL: KeyRange<'static> = KeyRange { start: &[], end: End::Open };

    /// The range that a request names. An empty `range_end` means `key` alone, and a zero byte every key from `key` on.
    pub fn new(key: &'a [u8], range_end: &'a [u8]) -> Self {
        let end = match range_end {
            [] => End::Through(key),
            [0] => End::Open,
            end => End::Before(end),
        };
        Self { start: key, end }
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.start <= key && self.end.admits(key)
    }

    pub fn is_empty(&self) -> bool {
        !self.end.admits(self.start)
    }

    pub fn single_key(&self) -> Option<&'a [u8]> {
        matches!(self.end, End::Through(key) if key == self.start).then_some(self.start)
    }
}

impl End<'_> {
    pub fn admits(&self, key: &[u8]) -> bool {
        match *self {
            End::Through(last) => key <= last,
            End::Before(end) => key < end,
            End::Open => true,
        }
    }

    /// Whichever of the two ends admits more keys.
    pub fn later(self, other: Self) -> Self {
        match other {
            End::Through(key) | End::Before(key) if self.admits(key) => self,
            End::Before(key) if self == End::Before(key) => self,
            _ => other,
        }
    }
}

/// The `range_end` that selects every key beginning with `prefix`.
pub fn prefix_end(prefix: &[u8]) -> Vec<u8> {
    match prefix.iter().rposition(|&byte| byte < 0xff) {
        Some(last) => [&prefix[..last], &[prefix[last] + 1]].concat(),
        None => vec![0],
    }
}

/// A union of ranges. A request can hold many thousands, too many to try one by one.
#[derive(Default)]
pub struct RangeSet<'a> {
    disjoint: BTreeMap<&'a [u8], End<'a>>,
}

impl<'a> RangeSet<'a> {
    pub fn insert(&mut self, range: KeyRange<'a>) {
        if range.is_empty() {
            return;
        }
        let start = self.covering(range.start).unwrap_or(range.start);
        let mut end = range.end;
        while let Some((&next, &next_end)) = self.disjoint.range::<&[u8], _>(start..).next()
            && end.admits(next)
        {
            self.disjoint.remove(next);
            end = end.later(next_end);
        }
        self.disjoint.insert(start, end);
    }

    pub fn extend(&mut self, other: Self) {
        other.disjoint.into_iter().for_each(|(start, end)| self.insert(KeyRange { start, end }));
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.covering(key).is_some()
    }

    fn covering(&self, key: &[u8]) -> Option<&'a [u8]> {
        let (&start, end) = self.disjoint.range::<[u8], _>((Bound::Unbounded, Bound::Included(key))).next_back()?;
        end.admits(key).then_some(start)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::cases;
    use crate::testing::requests::{key, names, range_end};

    proptest! {
        #![proptest_config(cases(500))]

        #[test]
        fn a_set_holds_what_any_of_its_ranges_holds(ranges in vec((key(), range_end()), 0..10), probes in vec(key(), 40)) {
            let mut halves = [RangeSet::default(), RangeSet::default()];
            for (at, (key, end)) in ranges.iter().enumerate() {
                halves[at % 2].insert(KeyRange::new(key, end));
            }
            let [mut set, other] = halves;
            set.extend(other);
            for probe in probes.iter().chain(ranges.iter().flat_map(|(key, end)| [key, end])) {
                assert_eq!(set.contains(probe), ranges.iter().any(|(key, end)| names(key, end, probe)), "{probe:?}");
            }
        }

        #[test]
        fn a_prefix_range_holds_the_keys_that_begin_with_it(prefix in key(), suffix in key(), other in key()) {
            let end = prefix_end(&prefix);
            let range = KeyRange::new(&prefix, &end);
            assert!(range.contains(&[&prefix[..], &suffix].concat()));
            assert_eq!(range.contains(&other), other.starts_with(&prefix));
        }
    }
}
