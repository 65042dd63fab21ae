//! What a member can afford on its disks.
//!
//! Only a snapshot frees the log, and it needs room beside the last one. So the state may fill half of the member's
//! share of a disk, less a margin for the log between two snapshots.

/// Neither entries nor snapshots take this. It is for votes, and for the record that lets the log be deleted.
pub const FLOOR_BYTES: u64 = 32 << 10;
const MARGIN_BYTES_MAX: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Free or in the reserve, on the disk of the data folder.
    pub available: u64,
    /// The same for the log's disk, if it has one of its own.
    pub log_available: Option<u64>,
    pub snapshot: u64,
    /// What has been written of the next snapshot, and of one from the leader.
    pub unfinished: u64,
    pub incoming: u64,
    /// The segments that are no longer written to.
    pub log: u64,
    /// The part of `log` that only another snapshot can free.
    pub uncovered_log: u64,
    /// Files that a repair has set aside.
    pub damaged: u64,
    /// An estimate.
    pub next_snapshot: u64,
    /// By how much that is smaller than the last one.
    pub shrinkage: u64,
    /// The reserve for the log.
    pub reserve: u64,
}

impl Usage {
    /// The largest snapshot that the member can go on replacing. The state should grow no further.
    pub fn snapshot_bytes_max(&self) -> u64 {
        let lasting = self.share().saturating_sub(self.margin()) / 2;
        // Where no snapshot fits, nothing frees the log, so no more may be added to it.
        let at_once = self.available + self.unfinished + self.damaged + self.shared(self.log - self.uncovered_log);
        match self.log_available {
            Some(available) if available + self.log < self.reserve / 2 * 3 => 0,
            _ if at_once < self.next_snapshot + 2 * FLOOR_BYTES => lasting.min(at_once / 2),
            _ => lasting,
        }
    }

    pub fn snapshot_fits(&self) -> bool {
        self.available + self.unfinished >= self.next_snapshot + 2 * FLOOR_BYTES
    }

    /// Whether the member should free what it can.
    pub fn is_short(&self) -> bool {
        self.headroom() < self.margin() / 4 * 3 || self.log_headroom() < self.log_margin() / 4 * 3
    }

    /// The less room is left, the less a snapshot has to free to be worth it.
    pub fn snapshot_frees_enough(&self) -> bool {
        let is_enough = |freed: u64, headroom: u64, margin: u64| {
            headroom < margin / 4 * 3 && freed >= (margin / 8).min(headroom).max(FLOOR_BYTES)
        };
        let growth = self.next_snapshot.saturating_sub(self.snapshot);
        let freed = (self.shared(self.uncovered_log) + self.shrinkage).saturating_sub(growth);
        is_enough(freed, self.headroom(), self.margin())
            || (self.log_available.is_some() && is_enough(self.uncovered_log, self.log_headroom(), self.log_margin()))
    }

    /// How much log may stay behind a snapshot while the member is short of room.
    pub fn catch_up_bytes(&self) -> u64 {
        (self.log_margin() / 16).min(self.log_headroom() / 4)
    }

    /// Entries of this size leave the next snapshot its room, even if all of them add to the state.
    pub fn entry_bytes_beside_snapshot(&self) -> u64 {
        self.log_headroom().saturating_sub(self.log_margin() / 2) / 2
    }

    /// Renewals and the like may take some of what large entries leave.
    pub fn small_entry_bytes_beside_snapshot(&self) -> u64 {
        self.log_headroom().saturating_sub(2 * FLOOR_BYTES) / 2
    }

    /// Entries of this size fit at all, beside a segment that is zeroed ahead.
    pub fn entry_bytes_max(&self) -> u64 {
        (self.log_available.unwrap_or(self.available) / 8 * 7).saturating_sub(FLOOR_BYTES)
    }

    /// What to keep from other programs on the disk of the data folder.
    pub fn reserve_wanted(&self) -> u64 {
        self.reserve + (self.next_snapshot + self.next_snapshot / 16).saturating_sub(self.unfinished)
    }

    /// All that the member has or could have of the disk of the data folder.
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

    /// Bytes of the log count only if they are on the disk of the data folder.
    fn shared(&self, log_bytes: u64) -> u64 {
        if self.log_available.is_none() { log_bytes } else { 0 }
    }
}
