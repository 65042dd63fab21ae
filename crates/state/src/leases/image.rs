//! The leases in a snapshot. Which keys belong to each is stored with the keys.

use quorate_log::proto::raft::LogId;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{ROWS_PER_BLOCK, SnapshotFile, SnapshotWriter};

use super::{Leases, TTL_SECONDS_MAX};
use crate::error::StoreError;
use crate::proto::store::{IndexBlock, LeaseRow, Summary};
use crate::section::{Image, Loader, hash_of};

/// A frozen copy of the leases and their clock, to be saved or hashed.
pub struct LeasesImage {
    rows: std::vec::IntoIter<LeaseRow>,
    clock_ms: u64,
    renewals: u64,
}

impl LeasesImage {
    pub fn of(leases: &Leases) -> Self {
        let rows = Vec::from_iter(leases.rows()).into_iter();
        Self { rows, clock_ms: leases.timers.clock_ms(), renewals: leases.timers.renewals() }
    }
}

impl Image for LeasesImage {
    fn save_more(&mut self, out: &mut SnapshotWriter, summary: &mut Summary) -> Result<bool, Damage> {
        (summary.lease_clock_ms, summary.renewals) = (self.clock_ms, self.renewals);
        let leases = Vec::from_iter(self.rows.by_ref().take(ROWS_PER_BLOCK));
        if !leases.is_empty() {
            out.index_block(&IndexBlock { leases, ..IndexBlock::default() });
        }
        Ok(self.rows.len() > 0)
    }

    fn hash(self: Box<Self>) -> Result<u32, StoreError> {
        Ok(hash_of([self.clock_ms, self.renewals, hash_of(self.rows).into()]))
    }
}

/// Collects leases from a snapshot's index, and fills `target` with them.
pub struct LeasesLoader<'a> {
    pub target: &'a mut Leases,
    pub rows: Vec<LeaseRow>,
}

impl Loader for LeasesLoader<'_> {
    fn read_block(&mut self, block: &mut IndexBlock, _: &SnapshotFile, _: u64) {
        self.rows.append(&mut block.leases);
    }

    fn finish(self: Box<Self>, summary: &Summary, _: &SnapshotFile) -> Option<()> {
        let Self { target, rows } = *self;
        let is_sound = summary.lease_clock_ms.max(summary.renewals) < LogId::COUNT_MAX
            && rows.is_sorted_by(|a, b| a.id < b.id)
            && rows.iter().all(|row| row.id != 0 && (1..=TTL_SECONDS_MAX).contains(&row.ttl_seconds));
        is_sound.then(|| *target = Leases::from_rows(rows, summary.lease_clock_ms, summary.renewals))
    }
}
