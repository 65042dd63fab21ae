//! Leases, and the keys that end with them.

use std::collections::{BTreeMap, BTreeSet};

use super::index::Key;
use crate::core::LeaseId;
use crate::core::error::ApiError;
use crate::core::proto::store::{LeaseClockStep, LeaseRow};
use crate::core::timers::{Timer, Timers};

pub const TTL_SECONDS_MAX: i64 = 9_000_000_000;

pub struct Lease {
    pub id: LeaseId,
    pub ttl_seconds: i64,
    pub keys: BTreeSet<Key>,
}

#[derive(Default)]
pub struct Leases {
    by_id: BTreeMap<LeaseId, Lease>,
    timers: Timers<LeaseId>,
}

impl Leases {
    pub(super) fn from_rows(rows: Vec<LeaseRow>, clock_ms: u64, renewals: u64) -> Self {
        let mut leases = Self { by_id: BTreeMap::new(), timers: Timers::at(clock_ms, renewals) };
        for LeaseRow { id, ttl_seconds, deadline_ms, renewal } in rows {
            leases.by_id.insert(id, Lease { id, ttl_seconds, keys: BTreeSet::new() });
            leases.timers.insert(id, Timer { duration_ms: ttl_seconds as u64 * 1000, deadline_ms, renewal });
        }
        leases
    }

    pub fn timers(&self) -> &Timers<LeaseId> {
        &self.timers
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

    pub fn ids_from(&self, first: LeaseId) -> impl Iterator<Item = LeaseId> {
        self.by_id.range(first..).map(|(&id, _)| id)
    }

    pub fn rows(&self) -> impl Iterator<Item = LeaseRow> {
        self.timers.iter().map(|(&id, Timer { duration_ms, deadline_ms, renewal })| LeaseRow {
            id,
            ttl_seconds: (duration_ms / 1000) as i64,
            deadline_ms,
            renewal,
        })
    }

    /// Rounded down, and always below the TTL, since some time has passed.
    pub fn remaining_seconds(&self, lease: &Lease) -> i64 {
        match self.timers.get(&lease.id).map_or(0, |timer| timer.deadline_ms) {
            0 => lease.ttl_seconds - 1,
            deadline_ms => (deadline_ms.saturating_sub(self.timers.clock_ms() + 1) / 1000) as i64,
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
            _ => self.by_id.insert(id, Lease { id, ttl_seconds: ttl_seconds.max(1), keys: BTreeSet::new() }),
        };
        self.renew(id).ok_or(ApiError::LeaseNotFound)
    }

    /// Returns the TTL.
    pub(super) fn renew(&mut self, id: LeaseId) -> Option<i64> {
        let ttl_seconds = self.by_id.get(&id)?.ttl_seconds;
        self.timers.start(id, ttl_seconds as u64 * 1000);
        Some(ttl_seconds)
    }

    pub(super) fn remove(&mut self, id: LeaseId) -> Option<Lease> {
        self.timers.cancel(&id);
        self.by_id.remove(&id)
    }

    /// Returns the leases that have now run out.
    pub(super) fn step(&mut self, step: LeaseClockStep) -> Vec<LeaseId> {
        self.timers.step(step.elapsed_ms, step.renewals_seen)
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
}
