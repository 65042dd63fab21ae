//! The keys that a role may read or write, as a union of ranges.

use crate::keys::key_range::{End, KeyRange};

/// The exclusive end of a span of keys. Being exclusive, it leaves no key between spans that touch.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Limit {
    Before(Vec<u8>),
    Open,
}

/// A set of keys, as sorted spans that neither overlap nor touch.
#[derive(Clone, Default)]
pub struct Grants(Vec<(Vec<u8>, Limit)>);

impl<'a> FromIterator<KeyRange<'a>> for Grants {
    fn from_iter<I: IntoIterator<Item = KeyRange<'a>>>(ranges: I) -> Self {
        let limit = |end| match end {
            End::Through(last) => Limit::Before([last, &[0]].concat()),
            End::Before(end) => Limit::Before(end.to_vec()),
            End::Open => Limit::Open,
        };
        let ranges = ranges.into_iter().filter(|range| !range.is_empty());
        let mut spans: Vec<_> = ranges.map(|range| (range.start.to_vec(), limit(range.end))).collect();
        spans.sort();
        spans.dedup_by(|(start, limit), (_, earlier_limit)| {
            let joins = !matches!(earlier_limit, Limit::Before(end) if end < start);
            if joins && limit > earlier_limit {
                std::mem::swap(limit, earlier_limit);
            }
            joins
        });
        Self(spans)
    }
}

impl Grants {
    /// The end of the span that holds `key`.
    fn reach(&self, key: &[u8]) -> Option<&Limit> {
        let (_, limit) = self.0[..self.0.partition_point(|(start, _)| **start <= *key)].last()?;
        Some(limit).filter(|limit| !matches!(limit, Limit::Before(end) if **end <= *key))
    }
}

/// Whether every key of `range` is in one of the sets in `all`. An empty range counts as its start key.
pub fn cover<'a>(all: impl Iterator<Item = &'a Grants> + Clone, range: KeyRange) -> bool {
    let mut uncovered = range.start;
    loop {
        match all.clone().filter_map(|grants| grants.reach(uncovered)).max() {
            None => return false,
            Some(Limit::Before(end)) if range.end.admits(end) => uncovered = end,
            Some(_) => return true,
        }
    }
}
