//! How much history to keep, and when to compact the rest.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Revision;

/// The longest time between compactions. As in etcd, a long retention is enforced hourly, and a retention in revisions
/// every five minutes.
const PERIOD_MAX: Duration = Duration::from_secs(3600);
const REVISIONS_PERIOD: Duration = Duration::from_secs(300);
const SAMPLES_PER_PERIOD: u32 = 10;
const SAMPLE_INTERVAL_MIN: Duration = Duration::from_millis(50);
/// The most samples kept, which cover two years. With a longer retention, more history is kept than was asked for.
const SAMPLES_MAX: usize = 1 << 18;

/// How much history automatic compaction keeps. The amount is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    Time(Duration),
    Revisions(u64),
}

/// Decides when to compact, and up to where. Every member keeps one, so that a new leader knows each revision's age.
pub struct Compactor {
    retention: Retention,
    /// Pairs of a time and a revision that had been reached by then, oldest first.
    samples: VecDeque<(Duration, Revision)>,
    due: Duration,
}

impl Compactor {
    pub fn new(retention: Retention, now: Duration) -> Self {
        let mut compactor = Self { retention, samples: VecDeque::new(), due: now };
        compactor.due += compactor.period();
        compactor
    }

    pub fn sample_interval(&self) -> Duration {
        (self.period() / SAMPLES_PER_PERIOD).max(SAMPLE_INTERVAL_MIN)
    }

    /// Records the current revision, which must be read before `now`. If a compaction is due, returns the revision to
    /// compact to, on every call until [`handle_compacted`](Self::handle_compacted).
    pub fn handle_sample(&mut self, now: Duration, revision: Revision) -> Option<Revision> {
        let point = match self.retention {
            Retention::Revisions(kept) => Revision(revision.0.saturating_sub_unsigned(kept)),
            Retention::Time(kept) => {
                if self.samples.len() < SAMPLES_MAX && self.samples.back().is_none_or(|&(_, last)| last < revision) {
                    self.samples.push_back((now, revision));
                }
                let old_enough = self.samples.partition_point(|&(at, _)| now - at >= kept);
                self.samples.drain(..old_enough.checked_sub(1)?);
                self.samples[0].1
            }
        };
        (now >= self.due && point > 1).then_some(point)
    }

    pub fn handle_compacted(&mut self, now: Duration) {
        self.due = now + self.period();
    }

    fn period(&self) -> Duration {
        match self.retention {
            Retention::Time(kept) => kept.min(PERIOD_MAX),
            Retention::Revisions(_) => REVISIONS_PERIOD,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a compactor with one revision a second. Returns the time and the revision of each compaction.
    fn compactions(retention: Retention, seconds: u64) -> Vec<(u64, i64)> {
        let mut compactor = Compactor::new(retention, Duration::ZERO);
        let samples = (0..=seconds).step_by(compactor.sample_interval().as_secs() as usize).filter_map(|second| {
            let point = compactor.handle_sample(Duration::from_secs(second), Revision(100 + second as i64))?;
            compactor.handle_compacted(Duration::from_secs(second));
            Some((second, point.0))
        });
        samples.collect()
    }

    #[test]
    fn what_is_younger_than_the_retention_stays() {
        let time = |seconds| Retention::Time(Duration::from_secs(seconds));
        assert_eq!(compactions(time(60), 180), [(60, 100), (120, 160), (180, 220)]);
        assert_eq!(compactions(time(7200), 11_000), [(7200, 100), (10_800, 3700)]);
    }

    #[test]
    fn so_do_the_last_revisions() {
        assert_eq!(compactions(Retention::Revisions(500), 900), [(420, 20), (720, 320)]);
        assert_eq!(compactions(Retention::Revisions(u64::MAX), 900), []);
    }
}
