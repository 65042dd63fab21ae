//! The store's section for leases. A lease ends in [`Leases::pass_time`], when a step of the replicated clock passes
//! its deadline, and the store then deletes its keys.

mod image;

use std::collections::{BTreeMap, BTreeSet};

use self::image::{LeasesImage, LeasesLoader};
use crate::LeaseId;
use crate::command::Response;
use crate::error::{ApiError, StoreError};
use crate::keys::key_range::Key;
use crate::proto::etcd::{LeaseGrantResponse, LeaseKeepAliveResponse, LeaseRevokeResponse};
use crate::proto::store::{ClockStep, LeaseRow};
use crate::section::{Context, Image, Loader, Recovery, Section, StepNeeded};
use crate::timers::{Timer, Timers};

pub const TTL_SECONDS_MAX: i64 = 9_000_000_000;
/// The bytes that a lease counts against the quota.
const LEASE_BYTES: u64 = 64;
const LEASE_MEMORY_BYTES: u64 = 256;

pub struct Lease {
    pub id: LeaseId,
    pub ttl_seconds: i64,
    pub keys: BTreeSet<Key>,
}

/// All leases, with their timers on the replicated clock.
#[derive(Default)]
pub struct Leases {
    by_id: BTreeMap<LeaseId, Lease>,
    timers: Timers<LeaseId>,
    ended: Vec<Lease>,
}

impl Leases {
    pub(crate) fn from_rows(rows: Vec<LeaseRow>, clock_ms: u64, renewals: u64) -> Self {
        let mut leases = Self { timers: Timers::at(clock_ms, renewals), ..Self::default() };
        for LeaseRow { id, ttl_seconds, deadline_ms, renewal } in rows {
            leases.by_id.insert(LeaseId(id), Lease { id: LeaseId(id), ttl_seconds, keys: BTreeSet::new() });
            leases.timers.insert(LeaseId(id), Timer { duration_ms: ttl_seconds as u64 * 1000, deadline_ms, renewal });
        }
        leases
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
            id: id.0,
            ttl_seconds: (duration_ms / 1000) as i64,
            deadline_ms,
            renewal,
        })
    }

    /// The time that a lease has left, rounded down. It is always below the TTL, since some time has passed.
    pub fn remaining_seconds(&self, lease: &Lease) -> i64 {
        match self.timers.get(&lease.id).map_or(0, |timer| timer.deadline_ms) {
            0 => lease.ttl_seconds - 1,
            deadline_ms => (deadline_ms.saturating_sub(self.timers.clock_ms() + 1) / 1000) as i64,
        }
    }

    /// Fails unless the lease exists or `id` is zero, which means no lease.
    pub(crate) fn check_exists(&self, id: LeaseId) -> Result<(), ApiError> {
        if id == 0 || self.by_id.contains_key(&id) { Ok(()) } else { Err(ApiError::LeaseNotFound) }
    }

    fn grant(&mut self, id: LeaseId, ttl_seconds: i64) -> Result<i64, ApiError> {
        match id {
            LeaseId(0) => return Err(ApiError::LeaseNotFound),
            _ if ttl_seconds > TTL_SECONDS_MAX => return Err(ApiError::LeaseTtlTooLarge),
            _ if self.by_id.contains_key(&id) => return Err(ApiError::LeaseExists),
            _ => self.by_id.insert(id, Lease { id, ttl_seconds: ttl_seconds.max(1), keys: BTreeSet::new() }),
        };
        self.renew(id).ok_or(ApiError::LeaseNotFound)
    }

    /// Restarts a lease's timer, and returns its TTL. Returns `None` if there is no such lease.
    fn renew(&mut self, id: LeaseId) -> Option<i64> {
        let ttl_seconds = self.by_id.get(&id)?.ttl_seconds;
        self.timers.start(id, ttl_seconds as u64 * 1000);
        Some(ttl_seconds)
    }

    fn end(&mut self, id: LeaseId) -> Option<()> {
        self.timers.cancel(&id);
        self.by_id.remove(&id).map(|lease| self.ended.push(lease))
    }

    /// Takes the leases that the last command has ended. Their keys are yet to be deleted.
    pub(crate) fn take_ended(&mut self) -> Vec<Lease> {
        std::mem::take(&mut self.ended)
    }

    pub(crate) fn move_key(&mut self, key: &[u8], from: LeaseId, to: LeaseId) {
        if from == to {
            return;
        }
        if let Some(lease) = self.by_id.get_mut(&from) {
            lease.keys.remove(key);
        }
        if let Some(lease) = self.by_id.get_mut(&to) {
            lease.keys.insert(key.into());
        }
    }
}

/// A command for the leases section.
pub enum Command {
    Grant { id: LeaseId, ttl_seconds: i64 },
    Renew(LeaseId),
    Revoke(LeaseId),
}

impl Section for Leases {
    type Command<'a> = Command;

    fn apply(&mut self, command: Command, _: Context) -> Result<Response, StoreError> {
        Ok(match command {
            Command::Grant { id, ttl_seconds } => Response::LeaseGrant(LeaseGrantResponse {
                id: id.0,
                ttl: self.grant(id, ttl_seconds)?,
                ..Default::default()
            }),
            Command::Renew(id) => Response::LeaseRenew(LeaseKeepAliveResponse {
                header: None,
                id: id.0,
                ttl: self.renew(id).unwrap_or(0),
            }),
            Command::Revoke(id) => {
                self.end(id).ok_or(ApiError::LeaseNotFound)?;
                Response::LeaseRevoke(LeaseRevokeResponse::default())
            }
        })
    }

    fn since_version(&self) -> u32 {
        1
    }

    fn plan_step(&self, step: &mut ClockStep, _: Context) -> StepNeeded {
        step.renewals_seen = self.timers.renewals();
        self.timers.step_needed()
    }

    fn pass_time(&mut self, step: &ClockStep, _: Context) {
        for id in self.timers.step(step.elapsed_ms, step.renewals_seen) {
            self.end(id);
        }
    }

    fn size_bytes(&self) -> u64 {
        self.len() as u64 * LEASE_BYTES
    }

    fn memory_bytes(&self) -> u64 {
        self.len() as u64 * LEASE_MEMORY_BYTES
    }

    /// Changes nothing: lease ids are random, and a lease goes on with the time that it had left.
    fn recover(&mut self, _: Recovery) -> Result<(), StoreError> {
        Ok(())
    }

    fn freeze(&self) -> Box<dyn Image> {
        Box::new(LeasesImage::of(self))
    }

    fn loader(&mut self) -> Box<dyn Loader + '_> {
        Box::new(LeasesLoader { target: self, rows: Vec::new() })
    }
}
