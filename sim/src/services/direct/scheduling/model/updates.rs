//! Which version a service runs, whose turn it is in an update, and when a version is reverted.

use std::collections::BTreeSet;
use std::time::Duration;

use quorate_state::Revision;
use quorate_state::services::records::InstanceHealth::Unhealthy;
use quorate_state::services::records::TargetState::{Run, Stop};
use quorate_state::services::records::{Rejection, Rollout, Service, SpecVersion};

use super::{Model, deadline, is_target_stable};

fn first_rollout(since: Revision, service: &Service, version: &SpecVersion) -> Rollout {
    Rollout {
        since,
        desired: service.desired,
        instances: service.spec.instances,
        grouped: service.spec.instances,
        target: version.clone(),
        stable: None,
        earlier: Vec::new(),
        rejected: None,
        updating: BTreeSet::new(),
        start_ms: None,
        shortage: None,
        listens: false,
        is_regrouping: false,
        is_off_spec: false,
    }
}

fn probation(rollout: &Rollout) -> Duration {
    rollout.target.spec.update.probation.unwrap_or(Duration::from_secs(5 * 60))
}

impl Model<'_> {
    pub(super) fn follow_record(&mut self) {
        let has_placements = self.plan.schedule.of(self.name).next().is_some();
        let mut rollout = self.rollout().filter(|_| self.exists() || has_placements).cloned();
        if let Some((service, version)) = self.records.service(self.name) {
            let since = self.records.services[self.name].created_at;
            rollout.take_if(|old| old.since != since);
            self.take_up(rollout.get_or_insert_with(|| first_rollout(since, service, version)), service, version);
        }
        if let Some(rollout) = &mut rollout {
            let restarts_all = has_placements && rollout.target.spec.restart_all_on_instance_change;
            let may_restart = rollout.desired == Run && !self.records.is_locked;
            let begins = restarts_all && may_restart && rollout.grouped != rollout.instances;
            self.plan.needs_no_lock |= begins;
            rollout.is_regrouping = begins || (rollout.is_regrouping && has_placements);
            if begins || !restarts_all {
                rollout.grouped = rollout.instances;
            }
            let kept = if rollout.desired == Stop || rollout.is_regrouping { 0 } else { rollout.instances };
            rollout.updating.retain(|&id| id < kept);
        }
        self.set_rollout(rollout);
    }

    fn take_up(&self, rollout: &mut Rollout, service: &Service, version: &SpecVersion) {
        let stays_reverted = rollout.rejected.as_ref().is_some_and(|rejected| rejected.edition == *version);
        let is_new = !stays_reverted && version.id != rollout.target.id;
        if is_new || service.desired != rollout.desired {
            self.record_starts(rollout);
        }
        (rollout.desired, rollout.instances) = (service.desired, service.spec.instances);
        rollout.listens &= service.desired != Stop;
        if stays_reverted {
            return;
        }
        let mut placed = self.plan.schedule.of(self.name);
        let has_served =
            placed.any(|(place, it)| it.edition == rollout.target.id && self.report(place).fitness != Unhealthy);
        let old = std::mem::replace(&mut rollout.target, version.clone());
        rollout.rejected = None;
        if is_target_stable(rollout) {
            rollout.stable = Some(version.clone());
        } else if is_new && has_served {
            rollout.stable.get_or_insert(old);
        }
    }

    fn record_starts(&self, rollout: &mut Rollout) {
        if let Some(slowest) = self.reports().map(|(_, report)| report.start_ms).max().flatten() {
            rollout.start_ms = Some(slowest);
        }
        let healthy = Vec::from_iter(self.reports().map(|(_, report)| report).filter(|it| it.fitness != Unhealthy));
        if !healthy.is_empty() {
            rollout.listens = healthy.iter().all(|report| report.is_listed);
        }
    }

    pub(super) fn update(&mut self) {
        self.update_shortage = None;
        let Some(mut rollout) = self.running_rollout() else {
            (self.memory.step, self.memory.probation) = (None, None);
            return;
        };
        let turns = self.turns(&rollout);
        if !is_target_stable(&rollout) && turns.is_empty() && self.is_update_done() {
            self.record_starts(&mut rollout);
            return self.set_rollout(Some(made_stable(Rollout { updating: turns, ..rollout })));
        }
        let mut history = rollout.earlier.iter().chain(&rollout.stable).rev();
        let previous = history.nth(usize::from(is_target_stable(&rollout))).cloned();
        let Some((previous, reason)) = self.judge(&rollout, &turns, previous) else {
            return self.replace(Rollout { updating: turns, ..rollout });
        };
        let failed = std::mem::replace(&mut rollout.target, previous.clone());
        match &mut rollout.rejected {
            Some(first) => first.reason += &format!("; then version {}: {reason}", failed.id),
            None => rollout.rejected = Some(Rejection { edition: failed, reason }),
        }
        rollout.earlier.retain(|version| version.id != previous.id);
        self.set_rollout(Some(Rollout { stable: Some(previous), listens: false, ..rollout }));
    }

    fn is_update_done(&self) -> bool {
        let ids = self.ids();
        ids.iter().any(|&id| self.is_proven(id)) && ids.iter().all(|&id| self.live(id).all(|it| !self.is_outdated(it)))
    }

    /// The instances whose turn it is to be replaced.
    fn turns(&self, rollout: &Rollout) -> BTreeSet<u32> {
        let outdated = |id| self.live(id).filter(|place| self.is_outdated(place));
        let goes_on = |id: &u32| outdated(*id).next().is_some() || !self.is_proven(*id);
        let (mut turns, ids) = (BTreeSet::from_iter(rollout.updating.iter().copied().filter(goes_on)), self.ids());
        let delays = |id: &&u32| rollout.rejected.is_none() && !turns.contains(id) && self.is_in_doubt(**id);
        let in_doubt = ids.iter().filter(delays).count();
        let is_down = |id| outdated(id).any(|place| self.report(place).fitness == Unhealthy);
        let mut queue = Vec::from_iter(ids.into_iter().filter(|&id| outdated(id).next().is_some()));
        queue.sort_by_key(|&id| !is_down(id));
        for id in queue {
            if turns.len() + if is_down(id) { 0 } else { in_doubt } < rollout.target.spec.update.parallel as usize {
                turns.insert(id);
            }
        }
        turns
    }

    /// Ends a probation that is over, and stops the outdated instances whose turn it is.
    fn replace(&mut self, mut rollout: Rollout) {
        let on_probation = (is_target_stable(&rollout) && !rollout.earlier.is_empty()).then_some(&rollout.target.id);
        let (now, known) = (self.moment.now, self.memory.probation.take());
        self.memory.probation = on_probation.map(|id| known.filter(|it| it.0 == *id).unwrap_or((id.clone(), now)));
        if self.memory.step.is_none()
            && self.memory.probation.as_ref().is_some_and(|it| now - it.1 >= probation(&rollout))
        {
            rollout.earlier.clear();
        }
        let live = rollout.updating.iter().flat_map(|&id| self.live(id));
        for place in Vec::from_iter(live.filter(|place| self.is_outdated(place)).cloned()) {
            let is_needed = self.report(&place).fitness != Unhealthy && self.live(place.id).count() == 1;
            if is_needed && let Err(shortage) = self.room_to_replace(&place, &rollout.target.spec) {
                self.update_shortage.get_or_insert(shortage);
            } else {
                self.set_want(&place, Stop);
                self.plan.needs_no_lock = true;
            }
        }
        self.set_rollout(Some(rollout));
    }

    /// The version to revert to and the reason, if the target has failed.
    fn judge(
        &mut self,
        rollout: &Rollout,
        turns: &BTreeSet<u32>,
        previous: Option<SpecVersion>,
    ) -> Option<(SpecVersion, String)> {
        let (step, previous) = (self.memory.step.take(), previous?);
        let (ids, is_on_probation) = (self.ids(), is_target_stable(rollout));
        let period = if is_on_probation { "within update.probation, " } else { "" };
        let reports = |id| self.reports().filter(move |(of, _)| *of == id).map(|(_, report)| report);
        let note = |id| reports(id).filter_map(|report| report.note.clone()).last();
        let explained = |cause: Option<String>| cause.map(|cause| format!(": {cause}")).unwrap_or_default();
        if let Some(&id) = ids.iter().find(|&&id| self.keeps_failing(id, is_on_probation)) {
            let failure = if reports(id).any(|it| it.lapses > it.crashes) { "falling ill" } else { "crashing" };
            let reason = format!("{period}instance {id} keeps {failure}{}", explained(note(id)));
            self.memory.step = step;
            return Some((previous, reason));
        }
        let mut in_doubt = ids.iter().filter(|&&id| self.is_in_doubt(id));
        let &id = match is_on_probation {
            true => in_doubt.find(|&&id| !self.should_try_another_host(id, rollout))?,
            false => turns.first().or(in_doubt.next())?,
        };
        // The deadline counts from the old instance's exit.
        if !self.is_in_doubt(id) && self.placed(id).count() > self.live(id).count() {
            return None;
        }
        let awaited = (rollout.target.id.clone(), turns | &[id].into());
        let began = step.filter(|step| step.0 == awaited).map_or(self.moment.now, |step| step.1);
        let failure = (self.moment.now - began >= deadline(rollout)).then(|| {
            let cause = explained(note(id).filter(|_| self.is_in_doubt(id)).or(rollout.shortage.clone()));
            let within = deadline(rollout);
            format!("{period}update.deadline has passed: instance {id} did not get healthy within {within:?}{cause}")
        });
        self.memory.step = Some((awaited, began));
        Some((previous, failure?))
    }

    /// While an instance moves, only crashes during the update count against the version.
    fn keeps_failing(&self, id: u32, is_on_probation: bool) -> bool {
        self.current(id).map(|place| self.report(place)).any(|report| {
            (!is_on_probation && report.crashes >= 2)
                || (self.placed(id).count() == 1 && report.crashes.max(report.lapses) >= 3)
        })
    }
}

/// Makes the target the stable version. The oldest version to revert to is kept, and the two latest.
fn made_stable(mut rollout: Rollout) -> Rollout {
    let (target, last) = (rollout.target.clone(), rollout.stable.take());
    let is_return = rollout.earlier.iter().any(|version| version.id == target.id);
    let last = last.filter(|last| !is_return && last.spec.id(0) != target.spec.id(0));
    let mut earlier =
        Vec::from_iter(rollout.earlier.drain(..).take_while(|version| version.id != target.id).chain(last));
    match earlier.len() {
        _ if probation(&rollout).is_zero() => earlier.clear(),
        4 => _ = earlier.remove(1),
        _ => {}
    }
    Rollout { stable: Some(target), earlier, ..rollout }
}
