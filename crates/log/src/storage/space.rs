//! How much state and log a member's disks can hold.
//!
//! Only a snapshot frees the log, and it needs disk space beside the previous snapshot.
//! So the state may fill half of the member's share of a disk, less a margin for the log between two snapshots.

/// Disk space that neither entries nor snapshots may use. It is for votes, and for the record that purges the log.
pub const MIN_FREE_BYTES: u64 = 32 << 10;
const MARGIN_BYTES_MAX: u64 = 256 << 20;

/// One measurement of a member's disk usage, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The space that is free or reserved on the data folder's disk.
    pub available: u64,
    /// The space that is free or reserved on the WAL's disk, if the WAL has its own.
    pub log_available: Option<u64>,
    pub snapshot: u64,
    /// How much of this member's next snapshot is written.
    pub unfinished: u64,
    /// How much is written of a snapshot from the leader, of the files that a repair rebuilds, and of spill files.
    pub incoming: u64,
    /// The size of the WAL segments that are no longer written to.
    pub log: u64,
    /// The part of `log` that only another snapshot can free.
    pub uncovered_log: u64,
    /// The size of the files that a repair has moved aside.
    pub damaged: u64,
    /// The estimated size of the next snapshot.
    pub next_snapshot: u64,
    /// How much smaller the next snapshot will be than the current one.
    pub shrinkage: u64,
    /// The disk space to reserve for the log.
    pub reserve: u64,
}

impl Usage {
    /// The largest snapshot that the member has the space to keep replacing. The state should grow no further.
    pub fn snapshot_bytes_max(&self) -> u64 {
        let lasting = self.share().saturating_sub(self.margin()) / 2;
        // If no snapshot fits and none is being written, nothing can free the log, so no more may be added to it.
        let at_once = self.available + self.damaged + self.shared(self.log - self.uncovered_log);
        match self.log_available {
            Some(available) if available + self.log < self.reserve / 2 * 3 => 0,
            _ if self.unfinished == 0 && at_once < self.next_snapshot + 2 * MIN_FREE_BYTES => lasting.min(at_once / 2),
            _ => lasting,
        }
    }

    pub fn snapshot_fits(&self) -> bool {
        self.available + self.unfinished >= self.next_snapshot + 2 * MIN_FREE_BYTES
    }

    /// Whether disk space is short, so that the member should free what it can.
    pub fn is_short(&self) -> bool {
        self.headroom() < self.margin() / 4 * 3 || self.log_headroom() < self.log_margin() / 4 * 3
    }

    /// Whether a snapshot would free enough disk space to be worth taking. The less is left, the less it has to free.
    /// One that doubles the headroom is taken early, since fast writes could use up the margin while it is written.
    pub fn snapshot_frees_enough(&self) -> bool {
        let is_enough = |freed: u64, headroom: u64, margin: u64| {
            let freed_min = if headroom < margin / 4 * 3 { (margin / 8).min(headroom) } else { headroom };
            freed >= freed_min.max(MIN_FREE_BYTES)
        };
        let growth = self.next_snapshot.saturating_sub(self.snapshot);
        let freed = (self.shared(self.uncovered_log) + self.shrinkage).saturating_sub(growth);
        is_enough(freed, self.headroom(), self.margin())
            || (self.log_available.is_some() && is_enough(self.uncovered_log, self.log_headroom(), self.log_margin()))
    }

    /// How much log may be kept behind a snapshot, for lagging followers, while disk space is short.
    pub fn catch_up_bytes(&self) -> u64 {
        (self.log_margin() / 16).min(self.log_headroom() / 4)
    }

    /// How many bytes of entries still leave space for the next snapshot, even if all of them add to the state.
    pub fn entry_bytes_beside_snapshot(&self) -> u64 {
        self.log_headroom().saturating_sub(self.log_margin() / 2) / 2
    }

    /// The larger allowance for small entries such as lease renewals, which may use some of what large entries leave.
    pub fn small_entry_bytes_beside_snapshot(&self) -> u64 {
        self.log_headroom().saturating_sub(2 * MIN_FREE_BYTES) / 2
    }

    /// How many bytes of entries still leave half the margin, for a snapshot from the leader once data is deleted.
    pub fn backlog_bytes_max(&self) -> u64 {
        match self.log_available {
            Some(_) => u64::MAX,
            None => self.available.saturating_sub(self.margin() / 2),
        }
    }

    /// How many bytes of entries fit on the disk at all, beside a segment that is zeroed in advance.
    pub fn entry_bytes_max(&self) -> u64 {
        (self.log_available.unwrap_or(self.available) / 8 * 7).saturating_sub(MIN_FREE_BYTES)
    }

    /// How much space to reserve on the data folder's disk, for the log and the next snapshot.
    pub fn reserve_wanted(&self) -> u64 {
        self.reserve + (self.next_snapshot + self.next_snapshot / 16).saturating_sub(self.unfinished)
    }

    /// The space on the data folder's disk that the member uses or could use.
    fn share(&self) -> u64 {
        self.available + self.snapshot + self.unfinished + self.incoming + self.damaged + self.shared(self.log)
    }

    fn margin(&self) -> u64 {
        (self.share() / 8).min(MARGIN_BYTES_MAX).max(self.reserve)
    }

    fn headroom(&self) -> u64 {
        (self.available + self.unfinished).saturating_sub(self.next_snapshot)
    }

    fn log_margin(&self) -> u64 {
        self.log_available.map_or(self.margin(), |available| ((available + self.log) / 2).min(MARGIN_BYTES_MAX))
    }

    fn log_headroom(&self) -> u64 {
        self.log_available.unwrap_or(self.headroom())
    }

    /// `log_bytes` if the log is on the data folder's disk, and otherwise zero.
    fn shared(&self, log_bytes: u64) -> u64 {
        if self.log_available.is_none() { log_bytes } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1_000_000;

    /// A disk of 1,000 MB, with a snapshot of 100 MB and a state that has grown to 120 MB. Its margin is 125 MB.
    fn with_log(log: u64) -> Usage {
        let (snapshot, next_snapshot, reserve) = (100 * MB, 120 * MB, 8 * MB);
        Usage {
            available: 900 * MB - log,
            snapshot,
            next_snapshot,
            reserve,
            log,
            uncovered_log: log,
            ..Usage::default()
        }
    }

    /// The same, with the log on a disk of its own.
    fn with_log_disk(log: u64, available: u64) -> Usage {
        Usage { available: 900 * MB, log_available: Some(available), ..with_log(log) }
    }

    #[test]
    fn the_state_may_take_half_of_the_disk_less_a_margin_whatever_holds_the_space_now() {
        let plain = with_log(100 * MB);
        let available = plain.available - 50 * MB;
        for usage in [
            plain,
            with_log_disk(100 * MB, MB),
            Usage { available, unfinished: 50 * MB, ..plain },
            Usage { available, incoming: 50 * MB, ..plain },
            Usage { available, damaged: 50 * MB, ..plain },
        ] {
            assert_eq!(usage.snapshot_bytes_max(), 875 * MB / 2, "{usage:?}");
        }
        assert_eq!(Usage { reserve: 200 * MB, ..plain }.snapshot_bytes_max(), 400 * MB);
        assert_eq!(Usage { available: 9800 * MB, ..plain }.snapshot_bytes_max(), (10_000 * MB - (256 << 20)) / 2);
    }

    #[test]
    fn the_state_has_to_shrink_when_no_snapshot_fits_or_the_logs_disk_is_too_small() {
        let fullest = 780 * MB - 2 * MIN_FREE_BYTES;
        assert_eq!((with_log(fullest).snapshot_fits(), with_log(fullest).snapshot_bytes_max()), (true, 875 * MB / 2));
        assert!(
            !with_log(fullest + 1).snapshot_fits() && Usage { unfinished: 1, ..with_log(fullest + 1) }.snapshot_fits()
        );
        assert_eq!(with_log(fullest + 2).snapshot_bytes_max(), 60 * MB + MIN_FREE_BYTES - 1);
        let freeable = Usage { uncovered_log: 830 * MB, damaged: 10 * MB, ..with_log(850 * MB) };
        assert_eq!(freeable.snapshot_bytes_max(), 40 * MB);
        let is_being_freed = Usage { unfinished: 4 * MB, damaged: 0, available: 46 * MB, ..freeable };
        assert_eq!(is_being_freed.snapshot_bytes_max(), 875 * MB / 2);
        let limits = [7 * MB - 1, 7 * MB].map(|available| with_log_disk(5 * MB, available).snapshot_bytes_max());
        assert_eq!(limits, [0, 875 * MB / 2]);
    }

    #[test]
    fn space_is_short_once_a_quarter_of_either_disks_margin_is_used() {
        assert_eq!([686_250_000, 686_250_001].map(|log| with_log(log).is_short()), [false, true]);
        assert_eq!([50 * MB, 50 * MB + 1].map(|log| with_log_disk(log, 80 * MB - log).is_short()), [false, true]);
        let large = |next_snapshot| Usage { next_snapshot, ..with_log_disk(MB, 79 * MB) }.is_short();
        assert_eq!([806_250_000, 806_250_001].map(large), [false, true]);
    }

    #[test]
    fn a_snapshot_is_taken_for_space_if_it_doubles_the_headroom_or_space_is_short_and_it_frees_enough() {
        assert_eq!([400 * MB - 1, 400 * MB].map(|log| with_log(log).snapshot_frees_enough()), [false, true]);
        let frees_little = |log| Usage { uncovered_log: 40 * MB, ..with_log(log) }.snapshot_frees_enough();
        assert_eq!([686_250_000, 686_250_001].map(frees_little), [false, true]);
        // The state has grown by 20 MB, and an eighth of the margin has to be left beyond that.
        let frees = |(uncovered_log, shrinkage)| {
            Usage { uncovered_log, shrinkage, ..with_log(700 * MB) }.snapshot_frees_enough()
        };
        assert_eq!([(35_624_999, 0), (35_625_000, 0), (625_000, 35 * MB)].map(frees), [false, true, true]);
        assert!(Usage { uncovered_log: 21 * MB, ..with_log(779 * MB) }.snapshot_frees_enough());
        let frees = |uncovered_log| Usage { uncovered_log, ..with_log_disk(60 * MB, 20 * MB) }.snapshot_frees_enough();
        assert_eq!([5 * MB - 1, 5 * MB].map(frees), [false, true]);
    }

    #[test]
    fn a_backlog_leaves_half_the_margin_on_the_disk_that_snapshots_are_on() {
        assert_eq!([800 * MB, 850 * MB].map(|log| with_log(log).backlog_bytes_max()), [37_500_000, 0]);
        assert_eq!(with_log_disk(79 * MB, MB).backlog_bytes_max(), u64::MAX);
    }

    #[test]
    fn entries_leave_room_for_the_next_snapshot() {
        let allowances = |usage: Usage| {
            [usage.entry_bytes_beside_snapshot(), usage.small_entry_bytes_beside_snapshot(), usage.entry_bytes_max()]
        };
        assert_eq!(allowances(with_log(580 * MB)), [68_750_000, 100 * MB - MIN_FREE_BYTES, 280 * MB - MIN_FREE_BYTES]);
        let separate = with_log_disk(40 * MB, 40 * MB);
        assert_eq!(allowances(separate), [10 * MB, 20 * MB - MIN_FREE_BYTES, 35 * MB - MIN_FREE_BYTES]);
        assert_eq!([with_log(580 * MB), with_log(776 * MB)].map(|usage| usage.catch_up_bytes()), [7_812_500, MB]);
        assert_eq!(Usage { unfinished: 20 * MB, ..with_log(0) }.reserve_wanted(), 115_500_000);
    }
}
