//! The figures about disk space that one measurement cannot show, and that have to be estimated.

use std::collections::VecDeque;
use std::time::Duration;

use quorate_log::LogIndex;
use quorate_log::storage::space::{MIN_FREE_BYTES, Usage};
use quorate_log::storage::wal::SECTOR_BYTES;

/// How long a removed file's space may take to show as free.
/// It must be unmapped first, and some file systems are slow after that.
const FREEING_TIME: Duration = Duration::from_secs(2);
/// After a snapshot has been abandoned, the next waits this long unless more disk space becomes available.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

/// How much of the closed segments is taken by `count` entries of `bytes` in all, in a log of `log_bytes` of entries.
pub fn bytes_in_segments(bytes: u64, count: u64, segment_bytes: u64, log_bytes: u64) -> u64 {
    // A segment's end stays unused if the next write does not fit there, which wastes up to half of a small one.
    let percent = (100 * segment_bytes / log_bytes.max(1)).min(200);
    (bytes + count * SECTOR_BYTES as u64).max(bytes * percent / 100).min(segment_bytes)
}

/// Whether a snapshot would free any space to speak of.
pub fn snapshot_frees_some(usage: &Usage) -> bool {
    usage.log + usage.snapshot > usage.next_snapshot + MIN_FREE_BYTES
        && usage.uncovered_log + usage.shrinkage > MIN_FREE_BYTES
}

/// The state that is carried from one measurement of disk space to the next.
#[derive(Default)]
pub struct MeasurementHistory {
    /// The current snapshot's index, and the most that it can shrink by.
    /// An estimate that is too low must not look like shrinkage, or snapshots would follow each other without end.
    snapshot: Option<(Option<LogIndex>, u64)>,
    /// The highest estimate of the next snapshot's size since one was last taken or abandoned.
    estimate_peak: u64,
    removed: VecDeque<(Duration, u64)>,
    /// When a snapshot was abandoned, with the available space and the estimated snapshot size at that time.
    abandoned: Option<(Duration, u64, u64)>,
    snapshot_bytes_max: Option<u64>,
}

impl MeasurementHistory {
    /// How much smaller the next snapshot will be than the current one, which ends at `covered`.
    pub fn shrinkage(&mut self, covered: Option<LogIndex>, snapshot_bytes: u64, estimate: u64) -> u64 {
        self.estimate_peak = self.estimate_peak.max(estimate);
        let (index, bytes) = self.snapshot.get_or_insert((covered, snapshot_bytes));
        if *index != covered {
            (*index, *bytes) = (covered, snapshot_bytes.min(std::mem::replace(&mut self.estimate_peak, estimate)));
        }
        bytes.saturating_sub(estimate)
    }

    /// The limit on snapshots that follows `current`. Space that is still being freed keeps it from falling.
    pub fn snapshot_bytes_max(&mut self, now: Duration, usage: &Usage, removed_bytes: u64, current: u64) -> u64 {
        self.removed.retain(|&(at, _)| now < at + FREEING_TIME);
        self.removed.push_back((now, removed_bytes));
        let freed: u64 = self.removed.iter().map(|&(_, bytes)| bytes).sum();
        let log_available = usage.log_available.map(|available| available + freed);
        let once_freed = Usage { available: usage.available + freed, log_available, ..*usage }.snapshot_bytes_max();
        // A file that is removed during a measurement counts twice, so a rise needs two measurements in a row.
        let measured = usage.snapshot_bytes_max();
        let confirmed = self.snapshot_bytes_max.replace(measured).map_or(measured, |before| before.min(measured));
        confirmed.max(once_freed.min(current))
    }

    pub fn note_abandoned_snapshot(&mut self, now: Duration, usage: &Usage) {
        // The state may have shrunk since that snapshot began, which has to count as a gain.
        let estimate = std::mem::replace(&mut self.estimate_peak, usage.next_snapshot).max(usage.next_snapshot);
        self.abandoned = Some((now, usage.available, estimate));
    }

    pub fn may_try_again(&mut self, now: Duration, usage: &Usage) -> bool {
        self.abandoned.take_if(|&mut (at, available, estimate)| {
            let gained = (usage.available + estimate).saturating_sub(available + usage.next_snapshot);
            now >= at + RETRY_INTERVAL || gained > (usage.next_snapshot / 8).max(MIN_FREE_BYTES)
        });
        self.abandoned.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    #[test]
    fn entries_take_their_padding_or_their_share_of_the_segments() {
        assert_eq!(bytes_in_segments(1000, 10, 100_000, 100_000), 1000 + 10 * SECTOR_BYTES as u64);
        assert_eq!(bytes_in_segments(40_000, 2, 150_000, 100_000), 60_000);
        assert_eq!(bytes_in_segments(40_000, 2, 900_000, 100_000), 80_000);
        assert_eq!(bytes_in_segments(40_000, 2, 30_000, 100_000), 30_000);
        assert_eq!(bytes_in_segments(0, 0, 30_000, 0), 0);
    }

    #[test]
    fn a_snapshot_frees_space_if_it_is_smaller_than_the_files_and_not_just_the_same_again() {
        let frees = |next_snapshot, shrinkage| {
            let (log, snapshot, uncovered_log) = (MIB, 2 * MIB, MIN_FREE_BYTES - 100);
            snapshot_frees_some(&Usage { log, snapshot, uncovered_log, next_snapshot, shrinkage, ..Usage::default() })
        };
        assert_eq!([99, 100, 101].map(|shrinkage| frees(MIB, shrinkage)), [false, false, true]);
        assert_eq!([1, 0].map(|less| frees(3 * MIB - MIN_FREE_BYTES - less, MIB)), [true, false]);
    }

    #[test]
    fn only_a_fall_of_the_estimate_counts_as_shrinkage() {
        let mut history = MeasurementHistory::default();
        let mut shrinkage = |index, bytes, estimate| history.shrinkage(Some(LogIndex(index)), bytes, estimate);
        assert_eq!(shrinkage(1, 900, 600), 300);
        assert_eq!(shrinkage(2, 900, 600), 0);
        assert_eq!(shrinkage(2, 900, 400), 200);
        assert_eq!(shrinkage(3, 500, 400), 100);
        assert_eq!(shrinkage(4, 500, 400), 0);
    }

    #[test]
    fn the_limit_waits_for_removed_files_on_either_disk_and_rises_only_once_confirmed() {
        let roomy = Usage { available: 80 * MIB, log_available: Some(20 * MIB), reserve: 8 * MIB, ..Usage::default() };
        let high = roomy.snapshot_bytes_max();
        for tight in [Usage { available: 70 * MIB, ..roomy }, Usage { log_available: Some(10 * MIB), ..roomy }] {
            let (mut history, low) = (MeasurementHistory::default(), tight.snapshot_bytes_max());
            assert!(low < high);
            assert_eq!(history.snapshot_bytes_max(at(5), &tight, 10 * MIB, high), high);
            assert_eq!(history.snapshot_bytes_max(at(6), &tight, 0, high), high);
            assert_eq!(history.snapshot_bytes_max(at(7), &tight, 0, high), low);
            assert_eq!(history.snapshot_bytes_max(at(8), &roomy, 0, low), low);
            assert_eq!(history.snapshot_bytes_max(at(9), &roomy, 0, low), high);
        }
        let still_short = Usage { log_available: Some(10 * MIB), ..roomy };
        assert_eq!(MeasurementHistory::default().snapshot_bytes_max(at(0), &still_short, MIB, high), 0);
    }

    /// Regression: data was deleted while the snapshot was written, and the member kept its whole log for a minute.
    #[test]
    fn a_state_that_shrank_during_an_abandoned_snapshot_is_tried_once_more() {
        let (mut history, usage) = (MeasurementHistory::default(), Usage { next_snapshot: MIB, ..Usage::default() });
        history.shrinkage(None, 0, 8 * MIB);
        let tries = [5, 6].map(|seconds| {
            history.shrinkage(None, 0, MIB);
            history.note_abandoned_snapshot(at(seconds), &usage);
            history.may_try_again(at(seconds), &usage)
        });
        assert_eq!(tries, [true, false]);
    }

    #[test]
    fn an_abandoned_snapshot_waits_for_a_minute_or_an_eighth_more_room() {
        let may_try = |seconds, available, next_snapshot| {
            let mut history = MeasurementHistory::default();
            history
                .note_abandoned_snapshot(at(5), &Usage { available: MIB, next_snapshot: 8 * MIB, ..Usage::default() });
            history.may_try_again(at(seconds), &Usage { available, next_snapshot, ..Usage::default() })
        };
        assert_eq!([may_try(64, MIB, 8 * MIB), may_try(65, MIB, 8 * MIB)], [false, true]);
        assert_eq!([may_try(6, 2 * MIB, 8 * MIB), may_try(6, 2 * MIB + 1, 8 * MIB)], [false, true]);
        assert_eq!([may_try(6, MIB, 15 * MIB / 2), may_try(6, MIB, 7 * MIB)], [false, true]);
    }
}
