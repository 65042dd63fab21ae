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
    /// How much of this member's next snapshot is written. `incoming` is the same for a snapshot from the leader.
    pub unfinished: u64,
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
        // If no snapshot fits, nothing can free the log, so no more may be added to it.
        let at_once = self.available + self.unfinished + self.damaged + self.shared(self.log - self.uncovered_log);
        match self.log_available {
            Some(available) if available + self.log < self.reserve / 2 * 3 => 0,
            _ if at_once < self.next_snapshot + 2 * MIN_FREE_BYTES => lasting.min(at_once / 2),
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
    pub fn snapshot_frees_enough(&self) -> bool {
        let is_enough = |freed: u64, headroom: u64, margin: u64| {
            headroom < margin / 4 * 3 && freed >= (margin / 8).min(headroom).max(MIN_FREE_BYTES)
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
