//! Tests the interval tree against a plain list.

use std::cell::Cell;
use std::cmp::Ordering;
use std::sync::Arc;

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::testing::cases;
use crate::testing::requests::{key, names, range_end};
use crate::watch::matcher::{Matcher, OwnedRange};

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn finds_exactly_the_watches_that_hold_a_key(
        steps in vec((key(), range_end(), proptest::option::weighted(0.4, any::<Index>()), key()), 1..120),
    ) {
        let (mut matcher, mut list) = (Matcher::default(), Vec::<(usize, Bytes, Bytes)>::new());
        for (id, (start, end, removal, probe)) in steps.into_iter().enumerate() {
            // A watch that is behind is not in the tree, and is removed from it all the same when it is cancelled.
            matcher.remove(&OwnedRange::new(&start, &end), id);
            matcher.insert(Arc::new(OwnedRange::new(&start, &end)), id);
            list.push((id, start, end));
            if let Some(removal) = removal {
                let (id, start, end) = list.remove(removal.index(list.len()));
                matcher.remove(&OwnedRange::new(&start, &end), id);
            }
            let mut found = Vec::new();
            matcher.find(&probe, &mut found);
            found.sort();
            let expected = list.iter().filter(|(_, start, end)| names(start, end, &probe)).map(|(id, ..)| *id);
            assert_eq!(found, expected.collect::<Vec<_>>());
            assert_eq!(matcher.is_empty(), list.is_empty());
        }
    }
}

/// A watch that counts how often it is ordered against another.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Counted<'a>(usize, &'a Cell<usize>);

impl Ord for Counted<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.1.set(self.1.get() + 1);
        self.0.cmp(&other.0)
    }
}

impl PartialOrd for Counted<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[test]
fn the_tree_stays_shallow_when_watches_come_in_order() {
    let (mut matcher, comparisons, range) = (Matcher::default(), Cell::new(0), Arc::new(OwnedRange::new(b"k", b"")));
    (0..1000).chain((1000..2000).rev()).for_each(|id| matcher.insert(range.clone(), Counted(id, &comparisons)));
    assert!(comparisons.get() < 2000 * 40, "{} comparisons", comparisons.get());
}
