//! Classifies a service's instances into the sets of `InstanceSets`.

use super::pass::Pass;
use super::selection;
use crate::services::keys::PlacementId;
use crate::services::records::{InstanceHealth, Rollout, State, TargetState};
use crate::services::spec::Policy;

/// A new instance that crashes this many times during an update or a move has failed.
const CRASHES_MAX: u32 = 2;

/// The crash limit after an update. It allows one more, since someone may be killing instances by hand.
const CRASHES_ON_PROBATION_MAX: u32 = 3;

const LAPSES_MAX: u32 = 3;

impl Pass<'_> {
    pub(super) fn is_misplaced(&self, placement_id: &PlacementId) -> bool {
        let (Some(host), Some(rollout)) = (self.hosts.get(&placement_id.host), &self.service.rollout) else {
            return false;
        };
        let has_shrunk = host.record.as_ref().is_some_and(|record| !host.used.is_within(record.capacity));
        let wanted = &rollout.target.spec.placement;
        let is_crowded = wanted.policy == Policy::RequireSeparate
            && host.placements_of_service(&placement_id.service).next() != Some(placement_id);
        has_shrunk || is_crowded || selection::mismatch(host, wanted).is_some()
    }

    /// A port that an instance now serves on is no longer taken, so its host may have the instance again.
    fn clear_blocked_hosts(&mut self, id: u32) {
        let service = &mut *self.service;
        let port = service.rollout.as_ref().and_then(|rollout| rollout.target.spec.port);
        let on_that_port = service.live(id).filter(|(_, placement)| placement.port == port);
        let proven = on_that_port.filter(|(placed, _)| service.fitness(placed) == InstanceHealth::Proven);
        for host in Vec::from_iter(proven.map(|(placed, _)| placed.host.clone())) {
            service.failed_hosts.retain(|failed, until| *failed != host || until.is_none());
        }
    }

    pub(super) fn count(&mut self, id: u32) {
        self.clear_blocked_hosts(id);
        let failing = self.is_failing(id);
        let (service, placed) = (&*self.service, self.service.placements_of(id).count());
        let rollout = service.rollout.as_ref();
        let any = |is_current: bool, holds: &dyn Fn(&PlacementId) -> bool| {
            let mut live = service.live(id).filter(|_| rollout.is_some());
            live.any(|(placement_id, live)| {
                service.is_outdated(placement_id, live) != is_current && holds(placement_id)
            })
        };
        let is_proven = |placement_id: &PlacementId| service.fitness(placement_id) == InstanceHealth::Proven;
        let crashes = |placement_id: &PlacementId| service.reports.get(placement_id).map_or(0, |report| report.crashes);
        // A running instance without a placement: someone has deleted the placement, and the process has yet to stop.
        let has_stray = || {
            rollout.is_some_and(|rollout| rollout.target.spec.at_most_one)
                && service.reports_of(id).any(|report| report.state != State::Stopped)
        };
        let is_wanted = placed == 0 && service.desired_state_of(id) == Some(TargetState::Run) && !has_stray();
        let has_last_host = service.last_hosts.contains_key(&id);
        let (outdated, outdated_unhealthy) = (
            any(false, &|_| true),
            any(false, &|placement_id| service.fitness(placement_id) == InstanceHealth::Unhealthy),
        );
        let proven = any(true, &is_proven);
        let unproven = !proven && any(true, &|_| true);
        let crashing = if rollout.is_some_and(Rollout::has_stable_target) {
            placed == 1 && any(true, &|placement_id| crashes(placement_id) >= CRASHES_ON_PROBATION_MAX)
        } else {
            any(true, &|placement_id| crashes(placement_id) >= CRASHES_MAX)
        };
        let lapses = |placement_id: &PlacementId| service.reports.get(placement_id).map_or(0, |report| report.lapses);
        let crashing = crashing || (placed == 1 && any(true, &|placement_id| lapses(placement_id) >= LAPSES_MAX));
        let misplaced = placed == 1 && service.live(id).any(|(placement_id, _)| self.is_misplaced(placement_id));

        let instance_sets = &mut self.service.instance_sets;
        instance_sets.vacant.set(id, is_wanted && !has_last_host);
        for (ids, belongs) in [
            (&mut instance_sets.displaced, is_wanted && has_last_host),
            (&mut instance_sets.outdated, outdated),
            (&mut instance_sets.outdated_unhealthy, outdated_unhealthy),
            (&mut instance_sets.proven, proven),
            (&mut instance_sets.unproven, unproven),
            (&mut instance_sets.crashing, crashing),
            (&mut instance_sets.failing, failing),
            (&mut instance_sets.misplaced, misplaced),
            (&mut instance_sets.moving, placed > 1),
        ] {
            _ = if belongs { ids.insert(id) } else { ids.remove(&id) };
        }
    }

    /// Whether the instance should try another host. Unless its port is taken, that holds only for an instance that has
    /// just come from another host, since any other may have its files on this one.
    fn is_failing(&mut self, id: u32) -> bool {
        let service = &*self.service;
        let (Some(rollout), Some((placement_id, placement))) = (&service.rollout, service.live(id).last()) else {
            return false;
        };
        let report = service.reports.get(placement_id);
        if report.is_some_and(|report| report.is_blocked) {
            return true;
        }
        let is_new_here = service.live(id).count() > 1
            || service.last_hosts.get(&id).is_some_and(|last| last.host != placement_id.host);
        let should_be_well = rollout.has_stable_target() && placement.edition == rollout.target.id;
        if !is_new_here
            || !should_be_well
            || placement.want != TargetState::Run
            || service.fitness(placement_id) == InstanceHealth::Proven
        {
            return false;
        }
        let due = service.placements[placement_id].seen_at.saturating_add(rollout.deadline());
        if self.now < due {
            self.timers.insert((due, service.name.clone(), Some(id)));
        }
        self.now >= due || report.is_some_and(|report| report.crashes >= CRASHES_MAX)
    }
}
