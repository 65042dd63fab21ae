//! Admits entries to the log while the disk has space for them, and delays them while space is being freed.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use quorate_log::storage::wal::SECTOR_BYTES;
use quorate_rt::signal::Signal;
use tokio::sync::Notify;

use super::claims::{Claim, Claims};
use super::{ReservingDisk, Storage};

const SMALL_ENTRY_BYTES_MAX: u64 = 4 << 10;
/// How long space counts as short after the leader's snapshot was refused. The leader offers it again within this time.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(5);

/// What the last measurement of disk space tells the maintenance task to do.
#[derive(Clone, Copy, Default)]
pub struct SpacePlan {
    pub snapshot_fits: bool,
    pub snapshot_needed: bool,
    /// Whether a snapshot or a purge is about to free space.
    pub is_freeing: bool,
    /// While disk space is short, the most log that may be kept behind the snapshot.
    pub catch_up_bytes: Option<u64>,
}

/// How many bytes of entries may be appended before the next measurement.
pub(super) struct Allowance {
    pub(super) large: u64,
    pub(super) small: u64,
    /// The lower limit for the claims of large, committed entries that exceed `large`. Several can be unwritten at once.
    pub(super) backlog_limit: u64,
    /// The limit for the claims on the WAL's disk.
    pub(super) claims_limit: u64,
    /// One entry may exceed the allowance, unless space is being freed already. It may be the deletion that frees some.
    pub(super) may_exceed: bool,
}

/// Entries that ask for disk space.
#[derive(Clone, Copy)]
pub struct Demand {
    pub bytes: usize,
    /// Committed entries must leave room for a snapshot. More of them may follow than the disk holds, and then only the
    /// leader's snapshot can bring the member up to date.
    pub is_committed: bool,
}

/// Admits entries to the log according to the last measurement of disk space.
pub struct FreeSpace {
    pub disk: ReservingDisk,
    pub(super) claims: Arc<Claims>,
    pub(super) space_plan: Mutex<SpacePlan>,
    pub(super) allowance: Mutex<Allowance>,
    /// Held by the first of the entries that wait for disk space, so that they keep their order.
    queue: tokio::sync::Mutex<()>,
    pub(super) measured: Notify,
    pub(super) snapshot_bytes_max: Signal<u64>,
    pub(super) snapshot_requested: AtomicBool,
    pub(super) refused_until: Mutex<Duration>,
}

impl FreeSpace {
    pub fn new(disk: ReservingDisk, storage: &Storage) -> Self {
        let claims = storage.snapshots.log_claims.clone();
        let (space_plan, queue, measured, snapshot_requested, refused_until) = Default::default();
        let allowance =
            Mutex::new(Allowance { large: 0, small: 0, backlog_limit: 0, claims_limit: u64::MAX, may_exceed: true });
        let snapshot_bytes_max = Signal::new(u64::MAX);
        Self {
            disk,
            claims,
            space_plan,
            allowance,
            queue,
            measured,
            snapshot_bytes_max,
            snapshot_requested,
            refused_until,
        }
    }

    pub fn space_plan(&self) -> SpacePlan {
        *self.space_plan.lock()
    }

    pub fn take_snapshot_request(&self) -> bool {
        self.snapshot_requested.swap(false, Relaxed)
    }

    /// Notes that the leader's snapshot was refused because it did not fit on the disk.
    pub fn note_refusal(&self, now: Duration) {
        *self.refused_until.lock() = now + REFUSAL_TIMEOUT;
    }

    /// Claims the space for the entries, if they may be appended at once. Only small ones may overtake those
    /// that are waiting.
    pub fn admit(&self, demand: Demand) -> Option<Claim> {
        let is_its_turn = demand.bytes as u64 <= SMALL_ENTRY_BYTES_MAX || self.queue.try_lock().is_ok();
        if is_its_turn { self.take(demand) } else { None }
    }

    pub async fn wait_for(&self, demand: Demand) -> Claim {
        let _turn = self.queue.lock().await;
        loop {
            let measured = self.measured.notified();
            if let Some(claim) = self.take(demand) {
                return claim;
            }
            measured.await;
        }
    }

    fn take(&self, demand: Demand) -> Option<Claim> {
        let (claim, has_exceeded) = self.allowance.lock().spend(demand, &self.claims)?;
        if has_exceeded {
            self.disk.space_changed().notify_one();
        }
        Some(claim)
    }
}

impl Allowance {
    /// Claims the space for the entries. Also returns whether they exceed the allowance, so that it has to be renewed.
    fn spend(&mut self, Demand { bytes, is_committed }: Demand, claims: &Arc<Claims>) -> Option<(Claim, bool)> {
        let (is_small, cost) = (bytes as u64 <= SMALL_ENTRY_BYTES_MAX, (bytes + SECTOR_BYTES) as u64);
        let exceeds = cost > if is_small { self.small } else { self.large };
        if exceeds && !self.may_exceed {
            return None;
        }
        let is_backlog = exceeds && is_committed && !is_small;
        let limit = if is_backlog { self.claims_limit.min(self.backlog_limit) } else { self.claims_limit };
        let claim = claims.claim(cost, limit)?;
        self.may_exceed &= !exceeds;
        (self.large, self.small) = (self.large.saturating_sub(cost), self.small.saturating_sub(cost));
        Some((claim, exceeds))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each demand, given by its cost, is admitted, and then whether it exceeds the allowance.
    fn spend<const N: usize>(backlog_limit: u64, is_committed: bool, costs: [usize; N]) -> [Option<bool>; N] {
        let mut allowance =
            Allowance { large: 10_000, small: 22_000, backlog_limit, claims_limit: 30_000, may_exceed: true };
        let claims = Arc::default();
        costs.map(|cost| Some(allowance.spend(Demand { bytes: cost - SECTOR_BYTES, is_committed }, &claims)?.1))
    }

    #[test]
    fn one_demand_may_exceed_the_allowance_and_small_ones_have_more() {
        let admitted = spend(0, false, [10_000, 10_000, 5000, 2000, 2000]);
        assert_eq!(admitted, [Some(false), Some(true), None, Some(false), None]);
    }

    #[test]
    fn a_committed_backlog_has_a_lower_limit_than_the_disk() {
        assert_eq!(spend(20_000, true, [20_001, 20_000]), [None, Some(true)]);
        assert_eq!(spend(20_000, false, [30_001, 30_000]), [None, Some(true)]);
        assert_eq!(spend(0, true, [10_000]), [Some(false)]);
    }
}
