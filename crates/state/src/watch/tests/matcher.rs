//! Tests the interval tree against a plain list.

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
