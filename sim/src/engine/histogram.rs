//! Checks a histogram's buckets and sum against its samples.

use std::time::Duration;

use quorate_engine::meters::Histogram;

use super::Verdict;
use crate::check::expect::same;
use crate::dice::Dice;

/// The bounds that alerts on etcd's metrics may name: 1 ms, doubled up to 8.192 s.
fn etcd_bounds() -> impl Iterator<Item = Duration> {
    (0..14).map(|doublings| Duration::from_millis(1 << doublings))
}

pub fn check(seed: u64) -> Verdict {
    let (dice, histogram) = (&mut Dice::new(seed), Histogram::default());
    let mut near_a_bound = || Duration::from_nanos((125_000 << dice.below(20)) + dice.within(0..3) - 1);
    let samples = Vec::from_iter((0..100).map(|_| near_a_bound()));
    samples.iter().for_each(|&sample| histogram.record(sample));
    let mut counted = 0;
    for (bound, count) in histogram.buckets() {
        counted += count as usize;
        let within = samples.iter().filter(|&&sample| bound.is_none_or(|bound| sample <= bound)).count();
        same(format!("the samples up to {bound:?}"), counted, within)?;
    }
    let lacking = etcd_bounds().find(|&wanted| histogram.buckets().all(|(bound, _)| bound != Some(wanted)));
    same(
        "the count, the sum and the lacking bound",
        (counted, histogram.sum(), lacking),
        (samples.len(), samples.iter().sum(), None),
    )
}
