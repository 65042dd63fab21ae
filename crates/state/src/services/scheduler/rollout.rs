//! Rolling updates: follows a service's record, replaces its instances a few at a time, and reverts bad versions.

use std::collections::BTreeSet;

use super::pass::Pass;
use super::service::{Declared, Step};
use crate::services::records::{InstanceHealth, Rejection, Rollout, SpecVersion, TargetState};

/// How many versions are kept to revert to. Beyond that, the oldest and the most recent ones are kept.
const EARLIER_MAX: usize = 3;

impl Pass<'_> {
    pub(super) fn follow_record(&mut self) {
        let mut next = self.service.rollout.clone();
        match &self.service.declared {
            Declared::Absent if self.service.placements.is_empty() => next = None,
            Declared::Absent | Declared::Invalid => {}
            &Declared::Valid { since, desired, instances, ref edition } => {
                let fresh = || Rollout {
                    since,
                    desired,
                    instances,
                    target: edition.clone(),
                    stable: None,
                    earlier: Vec::new(),
                    start_ms: None,
                    listens: false,
                    rejected: None,
                    updating: BTreeSet::new(),
                    grouped: instances,
                    is_regrouping: false,
                    shortage: None,
                    is_off_spec: false,
                };
                let mut rollout = next.filter(|old| old.since == since).unwrap_or_else(fresh);
                rollout.rejected.take_if(|rejected| rejected.edition != *edition);
                if rollout.desired != desired || (rollout.rejected.is_none() && rollout.target.id != edition.id) {
                    self.service.note_starts(&mut rollout);
                }
                (rollout.desired, rollout.instances) = (desired, instances);
                // Stopping a service clears `listens`,
                // which is how users turn a server into a worker that does not listen.
                rollout.listens &= desired != TargetState::Stop;
                // The replaced target had no time to become stable, but it is a better revert target than none.
                if rollout.stable.is_none()
                    && rollout.target.id != edition.id
                    && self.service.has_healthy(&rollout.target)
                {
                    rollout.stable = Some(rollout.target.clone());
                }
                if rollout.rejected.is_none() {
                    rollout
                        .stable
                        .iter_mut()
                        .filter(|stable| stable.id == edition.id)
                        .for_each(|stable| *stable = edition.clone());
                    rollout.target = edition.clone();
                }
                next = Some(rollout);
            }
        }
        let next = next.map(|rollout| self.apply_restart_all(rollout));
        self.set_rollout(next);
    }

    /// Implements `restart_all_on_instance_change`. The restart ends once all instances have exited, and does not wait
    /// for all to be back, since some may never fit.
    fn apply_restart_all(&mut self, mut rollout: Rollout) -> Rollout {
        let is_empty = self.service.placements.is_empty();
        rollout.is_regrouping &= !is_empty;
        if is_empty || !rollout.target.spec.restart_all_on_instance_change {
            rollout.grouped = rollout.instances;
        } else if rollout.grouped != rollout.instances && rollout.desired == TargetState::Run && !self.is_locked {
            (rollout.grouped, rollout.is_regrouping) = (rollout.instances, true);
            self.rely_on_no_lock();
        }
        rollout
            .updating
            .retain(|&id| id < rollout.instances && rollout.desired != TargetState::Stop && !rollout.is_regrouping);
        rollout
    }

    pub(super) fn roll_out(&mut self) {
        self.update_shortage = None;
        let Some(mut rollout) = self.starting() else {
            (self.service.step, self.service.probation) = (None, None);
            return;
        };
        self.choose_next(&mut rollout);
        let instance_sets = &self.service.instance_sets;
        let is_done =
            rollout.updating.is_empty() && instance_sets.outdated.is_empty() && !instance_sets.proven.is_empty();
        if is_done && !rollout.has_stable_target() {
            self.service.note_starts(&mut rollout);
            return self.set_rollout(Some(stabilised(rollout)));
        }
        let revert_target = if rollout.has_stable_target() { rollout.earlier.last() } else { rollout.stable.as_ref() };
        match revert_target.cloned() {
            None => self.service.step = None,
            Some(revert_target) => {
                if let Some(reason) = self.failure(&rollout) {
                    let updating = self.service.rollout.as_ref().map(|old| old.updating.clone()).unwrap_or_default();
                    return self.set_rollout(Some(reverted(Rollout { updating, ..rollout }, revert_target, reason)));
                }
            }
        }
        if self.has_passed_probation(&rollout) {
            rollout.earlier.clear();
        }
        let replaced = rollout.updating.iter().flat_map(|&id| self.service.live(id));
        for placement_id in Vec::from_iter(
            replaced.filter(|(placement_id, old)| self.service.is_outdated(placement_id, old)).map(|old| old.0.clone()),
        ) {
            if self.service.fitness(&placement_id) == InstanceHealth::Unhealthy
                || self.has_capacity_to_replace(&placement_id, &rollout)
            {
                self.set_desired_state(placement_id, TargetState::Stop);
                self.rely_on_no_lock();
            }
        }
        self.set_rollout(Some(rollout));
    }

    fn choose_next(&self, rollout: &mut Rollout) {
        let (instance_sets, parallel) = (&self.service.instance_sets, rollout.target.spec.update.parallel as usize);
        rollout.updating.retain(|id| !instance_sets.proven.contains(id) || instance_sets.outdated.contains(id));
        // A new instance that has turned unhealthy delays an update as a starting one does. A revert does not wait.
        let is_reverting = rollout.rejected.is_some();
        let in_doubt =
            instance_sets.unproven.difference(&rollout.updating).take(if is_reverting { 0 } else { parallel }).count();
        // Unhealthy instances go first, since replacing them costs no availability.
        for (ids, room) in
            [(&instance_sets.outdated_unhealthy, parallel), (&instance_sets.outdated, parallel - in_doubt)]
        {
            let mut waiting = ids.iter();
            while rollout.updating.len() < room
                && let Some(&id) = waiting.next()
            {
                rollout.updating.insert(id);
            }
        }
    }

    /// Whether the target version's probation has ended. A new leader restarts the probation's timer.
    fn has_passed_probation(&mut self, rollout: &Rollout) -> bool {
        let (service, is_on_probation) =
            (&mut *self.service, rollout.has_stable_target() && !rollout.earlier.is_empty());
        service.probation.take_if(|(edition, _)| !is_on_probation || *edition != rollout.target.id);
        if !is_on_probation {
            return false;
        }
        let (_, began) = service.probation.get_or_insert_with(|| (rollout.target.id.clone(), self.now));
        let due = began.saturating_add(rollout.target.spec.update.probation());
        if self.now < due {
            self.timers.insert((due, service.name.clone(), None));
        }
        self.now >= due && service.step.is_none()
    }

    /// Why the target version must be reverted, if it must. Each step of the update gets the whole deadline, counted
    /// from when the old instance has exited.
    fn failure(&mut self, rollout: &Rollout) -> Option<String> {
        let service = &mut *self.service;
        let note = |id: u32| {
            service.reports_of(id).filter_map(|report| report.note.as_ref()).last().map(|note| format!(": {note}"))
        };
        let when = if rollout.has_stable_target() { "within update.probation, " } else { "" };
        if let Some(&id) = service.instance_sets.crashing.first() {
            let has_lapsed = service.reports_of(id).any(|report| report.lapses > report.crashes);
            let failing = if has_lapsed { "keeps falling ill" } else { "keeps crashing" };
            return Some(format!("{when}instance {id} {failing}{}", note(id).unwrap_or_default()));
        }
        // After the update, an instance that may be failing because of its host does not count against the version.
        let (updating, instance_sets) =
            (rollout.updating.first().filter(|_| !rollout.has_stable_target()), &service.instance_sets);
        let is_judged = |id: &&u32| !rollout.has_stable_target() || !instance_sets.failing.contains(id);
        let Some(&id) = updating.or_else(|| instance_sets.unproven.iter().find(is_judged)) else {
            service.step = None;
            return None;
        };
        // Ignore the note of an old instance that is kept for lack of capacity: it does not explain the delay.
        let note = note(id).filter(|_| service.instance_sets.unproven.contains(&id));
        let cause = note.or(rollout.shortage.as_ref().map(|shortage| format!(": {shortage}"))).unwrap_or_default();
        let is_stopping = service.placements_of(id).any(|(_, old)| old.placement.want == TargetState::Stop);
        let is_stopping = is_stopping && !service.instance_sets.unproven.contains(&id);
        let awaited = rollout.updating.iter().copied().chain([id]).collect();
        service.step.take_if(|step| is_stopping || (&step.target, &step.awaited) != (&rollout.target.id, &awaited));
        if is_stopping {
            return None;
        }
        let begin = || Step { target: rollout.target.id.clone(), awaited, began: self.now };
        let deadline = rollout.deadline();
        let due = service.step.get_or_insert_with(begin).began.saturating_add(deadline);
        if self.now < due {
            self.timers.insert((due, service.name.clone(), None));
            return None;
        }
        Some(format!("{when}update.deadline has passed: instance {id} did not get healthy within {deadline:?}{cause}"))
    }
}

/// Makes the target the stable version, once every instance runs it, and so begins its probation.
fn stabilised(mut rollout: Rollout) -> Rollout {
    let (target, earlier) = (&rollout.target, &mut rollout.earlier);
    match (rollout.stable.replace(target.clone()), earlier.iter().position(|each| each.id == target.id)) {
        _ if target.spec.update.probation().is_zero() => earlier.clear(),
        // The user has gone back to an earlier version, so the versions after it are no longer revert targets.
        (_, Some(at)) => earlier.truncate(at),
        // A version that differs only by a restart is no revert target, since reverting would fix nothing.
        (Some(last), None) if last.spec.id(0) != target.spec.id(0) => earlier.push(last),
        _ => {}
    }
    if earlier.len() > EARLIER_MAX {
        earlier.remove(1);
    }
    rollout
}

/// Reverts the rollout to `revert_target`.
/// The rejection always names the version that the user applied, even if an earlier revert has failed too.
fn reverted(mut rollout: Rollout, revert_target: SpecVersion, reason: String) -> Rollout {
    rollout.earlier.retain(|each| each.id != revert_target.id);
    let rejected = Some(match rollout.rejected {
        Some(first) => {
            Rejection { reason: format!("{}; then version {}: {reason}", first.reason, rollout.target.id), ..first }
        }
        None => Rejection { edition: rollout.target, reason },
    });
    Rollout { target: revert_target.clone(), stable: Some(revert_target), rejected, listens: false, ..rollout }
}
