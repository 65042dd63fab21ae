//! Takes up a service's record, and replaces its instances a few at a time.

use std::collections::BTreeSet;

use super::pass::Pass;
use super::service::{Declared, Step};
use crate::core::services::records::{Rejection, Rollout, Want};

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
                    rejected: None,
                    updating: BTreeSet::new(),
                    grouped: instances,
                    is_regrouping: false,
                    shortage: None,
                };
                let mut rollout =
                    Rollout { desired, instances, ..next.filter(|old| old.since == since).unwrap_or_else(fresh) };
                rollout.rejected.take_if(|rejected| rejected.edition != *edition);
                // It has had no time to prove itself, but it is better than nothing to go back to.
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
        let next = next.map(|rollout| self.regrouped(rollout));
        self.set_rollout(next);
    }

    /// It waits for all to be gone, and not for all to be back, since some may never fit.
    fn regrouped(&mut self, mut rollout: Rollout) -> Rollout {
        let is_empty = self.service.placements.is_empty();
        rollout.is_regrouping &= !is_empty;
        if is_empty || !rollout.target.spec.restart_all_on_instance_change {
            rollout.grouped = rollout.instances;
        } else if rollout.grouped != rollout.instances && rollout.desired == Want::Run && !self.is_locked {
            (rollout.grouped, rollout.is_regrouping) = (rollout.instances, true);
            self.rely_on_no_lock();
        }
        rollout
            .updating
            .retain(|&id| id < rollout.instances && rollout.desired != Want::Stop && !rollout.is_regrouping);
        rollout
    }

    pub(super) fn roll_out(&mut self) {
        let Some(mut rollout) = self.starting() else {
            self.service.step = None;
            return;
        };
        let census = &self.service.census;
        rollout.updating.retain(|id| !census.proven.contains(id) || census.outdated.contains(id));
        // Those that are down already cost nothing to replace.
        let mut waiting = census.ailing.iter().chain(&census.outdated);
        while rollout.updating.len() < rollout.target.spec.update.parallel as usize
            && let Some(&id) = waiting.next()
        {
            rollout.updating.insert(id);
        }
        let is_done = rollout.updating.is_empty() && !census.proven.is_empty();
        match rollout.stable.clone() {
            Some(stable) if stable.id == rollout.target.id => self.service.step = None,
            _ if is_done => rollout.stable = Some(rollout.target.clone()),
            Some(stable) => {
                if let Some(reason) = self.failure(&rollout) {
                    let rejected = Some(Rejection { edition: rollout.target, reason });
                    let updating = self.service.rollout.as_ref().map(|old| old.updating.clone()).unwrap_or_default();
                    return self.set_rollout(Some(Rollout { target: stable, rejected, updating, ..rollout }));
                }
            }
            None => {}
        }
        let replaced = rollout.updating.iter().flat_map(|&id| self.service.live(id));
        for place in
            Vec::from_iter(replaced.filter(|(_, old)| old.edition != rollout.target.id).map(|old| old.0.clone()))
        {
            self.set_want(place, Want::Stop);
            self.rely_on_no_lock();
        }
        self.set_rollout(Some(rollout));
    }

    /// Each step has the whole deadline, from when the old instance has gone.
    fn failure(&mut self, rollout: &Rollout) -> Option<String> {
        let service = &mut *self.service;
        let note = |id: u32| {
            service.reports_of(id).filter_map(|report| report.note.as_ref()).last().map(|note| format!(": {note}"))
        };
        if let Some(&id) = service.census.crashing.first() {
            return Some(format!("instance {id} keeps crashing{}", note(id).unwrap_or_default()));
        }
        let Some(&id) = rollout.updating.first().or(service.census.unproven.first()) else {
            service.step = None;
            return None;
        };
        let cause = note(id).or(rollout.shortage.as_ref().map(|shortage| format!(": {shortage}"))).unwrap_or_default();
        let is_stopping = service.placements_of(id).any(|(_, old)| old.placement.edition != rollout.target.id);
        service
            .step
            .take_if(|step| is_stopping || (&step.target, &step.updating) != (&rollout.target.id, &rollout.updating));
        if is_stopping {
            return None;
        }
        let begin = || Step { target: rollout.target.id.clone(), updating: rollout.updating.clone(), began: self.now };
        let deadline = rollout.target.spec.update.deadline;
        let due = service.step.get_or_insert_with(begin).began + deadline;
        if self.now < due {
            self.timers.insert((due, service.name.clone(), None));
            return None;
        }
        Some(format!("instance {id} did not get healthy within {deadline:?}{cause}"))
    }
}
