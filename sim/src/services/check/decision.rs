//! Presents each transaction of the scheduler to the checkers, one service at a time.
//!
//! The scheduler plans from the keys at some revision since its previous transaction, and the history does not say
//! which. So a transaction breaks a rule only if it does so whichever of those revisions the scheduler saw.

use quorate_state::services::keys::{Name, PlacementId};
use quorate_state::services::records::{InstanceHealth, Placement, Rollout, TargetState};

use super::Problem;
use super::history::{History, Keys};

/// What one transaction of the scheduler did to one service, which may be nothing.
pub struct Decision<'a> {
    pub service: &'a Name,
    /// The keys as the scheduler may have seen them. Those that it writes itself are the same as in `before`.
    pub seen: &'a Keys,
    pub before: &'a Keys,
    pub after: &'a Keys,
    /// The service's rollout after the transaction.
    pub rollout: &'a Rollout,
    /// Its rollout before the transaction, unless that was of an earlier service of the same name.
    pub previous: Option<&'a Rollout>,
}

/// Finds the first transaction of the scheduler that `rule` complains of.
pub fn find(history: &History, rule: impl Fn(&Decision) -> Option<String>) -> Problem {
    let mut last_written = 0;
    history.states.iter().enumerate().filter(|(_, after)| after.is_scheduled).find_map(|(at, after)| {
        let candidates = &history.states[std::mem::replace(&mut last_written, at)..at];
        let before = candidates.last()?;
        after.rollouts.iter().find_map(|(service, rollout)| {
            let previous = before.rollouts.get(service).map(|old| &**old).filter(|old| old.since == rollout.since);
            let judge = |seen| rule(&Decision { service, seen, before, after, rollout, previous });
            let complaints: Vec<_> = candidates.iter().rev().map(judge).collect::<Option<_>>()?;
            Some((after.known_at, format!("at revision {}, for {service}: {}", after.revision, complaints[0])))
        })
    })
}

impl<'a> Decision<'a> {
    /// The service's placements in `keys`.
    pub fn placements(&self, keys: &'a Keys) -> impl Iterator<Item = (&'a PlacementId, &'a Placement)> {
        let own = keys.placements.iter().filter(|(place, _)| place.service == *self.service);
        own.map(|(place, placement)| (place, &**placement))
    }

    /// The placements that the transaction makes.
    pub fn made(&self) -> impl Iterator<Item = (&'a PlacementId, &'a Placement)> {
        self.placements(self.after).filter(|(place, _)| !self.before.placements.contains_key(*place))
    }

    /// The placements of instance `id` that had not been told to stop before the transaction.
    pub fn live(&self, id: u32) -> impl Iterator<Item = (&'a PlacementId, &'a Placement)> {
        self.placements(self.before).filter(move |(place, old)| place.id == id && old.want != TargetState::Stop)
    }

    pub fn is_outdated(&self, place: &PlacementId, placement: &Placement) -> bool {
        placement.edition != self.rollout.target.id
            || self.seen.reports.get(place).is_some_and(|report| report.needs_restart)
    }

    /// Whether instance `id` runs the target version, and has been healthy for `min_healthy`.
    pub fn is_proven(&self, id: u32) -> bool {
        self.live(id)
            .any(|(place, old)| !self.is_outdated(place, old) && self.seen.health(place) == InstanceHealth::Proven)
    }

    pub fn reverts(&self) -> bool {
        let rejected = self.rollout.rejected.as_ref();
        rejected.is_some() && rejected != self.previous.and_then(|previous| previous.rejected.as_ref())
    }

    /// Whether `restart_all_on_instance_change` calls for a restart that has not begun yet.
    pub fn is_restart_due(&self) -> bool {
        self.rollout.target.spec.restart_all_on_instance_change
            && self.previous.is_some_and(|previous| previous.grouped != self.rollout.instances)
    }

    pub fn was_restarting_all(&self) -> bool {
        self.previous.is_some_and(|previous| previous.is_regrouping)
    }

    /// The desired state and instance count that the user has asked for. An invalid record changes neither.
    pub fn wanted(&self) -> (TargetState, u32) {
        match self.seen.services.get(self.service) {
            None => (TargetState::Stop, 0),
            Some(Some(record)) => (record.desired, record.spec.instances),
            Some(None) => {
                let last = self.previous.unwrap_or(self.rollout);
                (last.desired, last.instances)
            }
        }
    }

    /// Whether instance `id` is to be stopped for a reason other than an update or a move.
    pub fn is_unwanted(&self, id: u32) -> bool {
        let (desired, instances) = self.wanted();
        desired == TargetState::Stop || id >= instances || self.is_restart_due() || self.was_restarting_all()
    }
}
