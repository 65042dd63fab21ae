//! Leases, and the replicated clock that they run on.
//!
//! The clock moves only by steps in the log, which a leader with a quorum proposes. So every member ends a lease at
//! the same point, a new leader goes on where the last one stopped, and time without a leader does not count.
//! A renewal starts counting at the first step whose time was read after the renewal was applied, which is after it
//! was sent. A lease therefore never ends early by its holder's clock.

use std::collections::{BTreeMap, BTreeSet};

use super::index::Key;
use crate::core::LeaseId;
use crate::core::error::ApiError;
use crate::core::proto::store::{LeaseClockStep, LeaseRow};

pub const TTL_SECONDS_MAX: i64 = 9_000_000_000;
/// A longer gap between steps means a paused leader, a lost quorum or a clock that jumped, and is not counted.
pub const STEP_MS_MAX: u64 = 500;
/// The rest end at the next steps, so that one entry never stalls the others for long.
const EXPIRIES_PER_STEP_MAX: usize = 1000;

pub struct Lease {
    pub row: LeaseRow,
    pub keys: BTreeSet<Key>,
}

#[derive(Default)]
pub struct Leases {
    by_id: BTreeMap<LeaseId, Lease>,
    /// By the number of their latest renewal, the leases that have not started counting.
    waiting: BTreeSet<(u64, LeaseId)>,
    /// By deadline, the others.
    counting: BTreeSet<(u64, LeaseId)>,
    clock_ms: u64,
    renewals: u64,
}

impl Leases {
    pub(super) fn from_rows(rows: Vec<LeaseRow>, clock_ms: u64, renewals: u64) -> Self {
        let mut leases = Self { clock_ms, renewals, ..Self::default() };
        rows.into_iter().for_each(|row| leases.insert(Lease { row, keys: BTreeSet::new() }));
        leases
    }

    pub fn clock_ms(&self) -> u64 {
        self.clock_ms
    }

    pub fn renewals(&self) -> u64 {
        self.renewals
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn get(&self, id: LeaseId) -> Option<&Lease> {
        self.by_id.get(&id)
    }

    pub fn rows(&self) -> impl Iterator<Item = LeaseRow> {
        self.by_id.values().map(|lease| lease.row)
    }

    pub fn has_overdue(&self) -> bool {
        self.counting.first().is_some_and(|&(deadline_ms, _)| deadline_ms < self.clock_ms)
    }

    /// Rounded down, and always below the TTL, since some time has passed.
    pub fn remaining_seconds(&self, lease: &Lease) -> i64 {
        match lease.row.deadline_ms {
            0 => lease.row.ttl_seconds - 1,
            deadline_ms => (deadline_ms.saturating_sub(self.clock_ms + 1) / 1000) as i64,
        }
    }

    /// Zero stands for no lease.
    pub(super) fn check_exists(&self, id: LeaseId) -> Result<(), ApiError> {
        if id == 0 || self.by_id.contains_key(&id) { Ok(()) } else { Err(ApiError::LeaseNotFound) }
    }

    pub(super) fn grant(&mut self, id: LeaseId, ttl_seconds: i64) -> Result<i64, ApiError> {
        match id {
            0 => return Err(ApiError::LeaseNotFound),
            _ if ttl_seconds > TTL_SECONDS_MAX => return Err(ApiError::LeaseTtlTooLarge),
            _ if self.by_id.contains_key(&id) => return Err(ApiError::LeaseExists),
            _ => self.renewals += 1,
        }
        let row = LeaseRow { id, ttl_seconds: ttl_seconds.max(1), deadline_ms: 0, renewal: self.renewals };
        self.insert(Lease { row, keys: BTreeSet::new() });
        Ok(row.ttl_seconds)
    }

    /// Returns the TTL.
    pub(super) fn renew(&mut self, id: LeaseId) -> Option<i64> {
        let Lease { row, keys } = self.remove(id)?;
        self.renewals += 1;
        self.insert(Lease { row: LeaseRow { deadline_ms: 0, renewal: self.renewals, ..row }, keys });
        Some(row.ttl_seconds)
    }

    pub(super) fn remove(&mut self, id: LeaseId) -> Option<Lease> {
        let lease = self.by_id.remove(&id)?;
        self.waiting.remove(&(lease.row.renewal, id));
        self.counting.remove(&(lease.row.deadline_ms, id));
        Some(lease)
    }

    /// Returns the leases that have now run out.
    pub(super) fn step(&mut self, step: LeaseClockStep) -> Vec<LeaseId> {
        self.clock_ms += step.elapsed_ms.min(STEP_MS_MAX);
        for (_, id) in self.waiting.extract_if(..=(step.renewals_seen, LeaseId::MAX), |_| true) {
            let row = &mut self.by_id.get_mut(&id).expect("a waiting lease exists").row;
            row.deadline_ms = self.clock_ms + row.ttl_seconds as u64 * 1000;
            self.counting.insert((row.deadline_ms, id));
        }
        // Strictly past the deadline, since the leader rounds its clock down to milliseconds.
        let overdue = self.counting.range(..(self.clock_ms, LeaseId::MIN));
        overdue.take(EXPIRIES_PER_STEP_MAX).map(|&(_, id)| id).collect()
    }

    pub(super) fn move_key(&mut self, key: &Key, from: LeaseId, to: LeaseId) {
        if from == to {
            return;
        }
        if let Some(lease) = self.by_id.get_mut(&from) {
            lease.keys.remove(key);
        }
        if let Some(lease) = self.by_id.get_mut(&to) {
            lease.keys.insert(key.clone());
        }
    }

    fn insert(&mut self, lease: Lease) {
        let LeaseRow { id, deadline_ms, renewal, .. } = lease.row;
        if deadline_ms == 0 {
            self.waiting.insert((renewal, id));
        } else {
            self.counting.insert((deadline_ms, id));
        }
        self.by_id.insert(id, lease);
    }
}
