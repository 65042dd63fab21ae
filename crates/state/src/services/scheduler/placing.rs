//! Finds hosts for instances that have none, and for instances that have to move.

use std::time::Duration;

use super::pass::Pass;
use super::selection;
use super::selection::Search;
use crate::Revision;
use crate::services::keys;
use crate::services::keys::{DRAINS, HOSTS, Name, PlacementId};
use crate::services::records::{Placement, Rollout, TargetState};

/// After failures on this many hosts an instance stays where it is, since it may just be slow to start.
const FAILED_HOSTS_MAX: usize = 3;
const BLOCKED_HOST_PAUSE: Duration = Duration::from_secs(60);

impl Pass<'_> {
    pub(super) fn find_hosts(&mut self) {
        let (mut shortage, mut is_off_spec) = (None, false);
        if let Some(rollout) = self.starting() {
            let (leaving, before) = (self.note_failed_hosts(), self.batch.changes());
            let failed = self.service.failed_hosts.keys().cloned().collect();
            let search = &mut Search::new(self.service.name.clone(), rollout.target.spec.clone(), failed);
            self.fill(&rollout, search);
            if self.batch.changes() == before {
                self.leave_failed_host(leaving, search);
            }
            if self.batch.changes() == before {
                self.relocate(&rollout, search);
            }
            if self.batch.changes() > before {
                return self.rely_on_no_lock();
            }
            shortage = search.shortage(self.hosts).or(self.update_shortage.take());
            let mut placement_ids = self.service.instance_sets.misplaced.iter().flat_map(|&id| self.service.live(id));
            is_off_spec = placement_ids.any(|(placement_id, _)| {
                let host = self.hosts.get(&placement_id.host).and_then(|host| host.record.as_ref());
                host.is_some_and(|host| selection::violation(host, &rollout.target.spec.placement).is_some())
            });
        }
        self.set_rollout(self.service.rollout.clone().map(|rollout| Rollout { shortage, is_off_spec, ..rollout }));
    }

    /// Whether some host could take the instance's replacement. A serving instance is not stopped otherwise.
    pub(super) fn has_capacity_to_replace(&mut self, placement_id: &PlacementId, rollout: &Rollout) -> bool {
        if self.service.live(placement_id.id).count() > 1 {
            return true;
        }
        let mut search = Search::new(self.service.name.clone(), rollout.target.spec.clone(), Default::default());
        let shortage = self.hosts.without(placement_id, &self.service.placements[placement_id].placement, |hosts| {
            if !search.fits(hosts, &placement_id.host) {
                search.select(hosts, hosts.datacenter_of(&placement_id.host).as_deref());
            }
            search.shortage(hosts)
        });
        let has_room = shortage.is_none();
        self.update_shortage = self.update_shortage.take().or(shortage);
        has_room
    }

    /// Updates the service's `failed_hosts`, and returns the placements whose instances should try another host.
    fn note_failed_hosts(&mut self) -> Vec<PlacementId> {
        let (service, now) = (&mut *self.service, self.now);
        let instance_sets = &service.instance_sets;
        let is_settled =
            instance_sets.unproven.is_empty() && instance_sets.moving.is_empty() && instance_sets.misplaced.is_empty();
        let is_settled =
            is_settled && instance_sets.displaced.is_empty() && instance_sets.proven.len() == service.placements.len();
        service.failed_hosts.retain(|_, until| until.map_or(!is_settled, |until| now < until));
        let newest = instance_sets.failing.iter().filter_map(|&id| Some(service.live(id).last()?.0.clone()));
        let mut leaving = Vec::from_iter(newest);
        leaving.retain(|placement_id| {
            let is_blocked = service.reports.get(placement_id).is_some_and(|report| report.is_blocked);
            if is_blocked || service.failed_hosts.len() < FAILED_HOSTS_MAX {
                service
                    .failed_hosts
                    .entry(placement_id.host.clone())
                    .or_insert(is_blocked.then(|| now + BLOCKED_HOST_PAUSE));
            }
            service.failed_hosts.contains_key(&placement_id.host)
        });
        self.timers.extend(service.failed_hosts.values().flatten().map(|&until| (until, service.name.clone(), None)));
        leaving
    }

    /// Places the instances that have no placement. Those that can return to their last host go first, so that no other
    /// instance takes that capacity.
    fn fill(&mut self, rollout: &Rollout, search: &mut Search) {
        for goes_back in [true, false] {
            let mut next = 0;
            while !self.batch.is_full()
                && let Some(&id) = self.service.instance_sets.displaced.range(next..).next()
            {
                let last = &self.service.last_hosts[&id];
                let is_blocked = self.service.failed_hosts.get(&last.host).is_some_and(Option::is_some);
                let host = if goes_back {
                    Some(last.host.clone()).filter(|host| !is_blocked && search.fits(self.hosts, host))
                } else {
                    search.select(self.hosts, last.datacenter.as_deref())
                };
                host.into_iter().for_each(|host| self.place(rollout, id, host));
                next = id + 1;
            }
        }
        while !self.batch.is_full()
            && let Some(id) = self.service.instance_sets.vacant.first()
            && let Some(host) = search.select(self.hosts, None)
        {
            self.place(rollout, id, host);
        }
    }

    /// Stops the first of `leaving` for which there is an untried host. Its instance is then placed like any other.
    fn leave_failed_host(&mut self, leaving: Vec<PlacementId>, search: &mut Search) {
        for placement_id in leaving {
            if search.select_untried(self.hosts, self.hosts.datacenter_of(&placement_id.host).as_deref()).is_some() {
                return self.set_desired_state(placement_id, TargetState::Stop);
            }
        }
    }

    /// Moves one misplaced instance. The new copy starts first, except with `at_most_one`.
    fn relocate(&mut self, rollout: &Rollout, search: &mut Search) {
        let (instance_sets, spec) = (&self.service.instance_sets, &rollout.target.spec);
        let is_busy = instance_sets.moving.len() + rollout.updating.len() >= spec.update.parallel as usize;
        // An instance that the update waits for may always move: it is down anyway, possibly because of its host.
        let ids = rollout
            .updating
            .intersection(&instance_sets.misplaced)
            .chain(instance_sets.misplaced.iter().take_while(|_| !is_busy));
        // Check again: enough other instances may have left a host whose capacity had shrunk.
        let mut misplaced =
            ids.flat_map(|&id| self.service.live(id)).filter(|(placement_id, _)| self.is_misplaced(placement_id));
        let next = misplaced.find_map(|(placement_id, old)| {
            let host = search.select(self.hosts, self.hosts.datacenter_of(&placement_id.host).as_deref())?;
            Some((placement_id.clone(), old.ttl_seconds.is_some() || spec.at_most_one, host))
        });
        drop(misplaced);
        match next {
            Some((placement_id, false, host)) => self.place(rollout, placement_id.id, host),
            Some((placement_id, true, _)) => {
                let updating = rollout.updating.iter().copied().chain([placement_id.id]).collect();
                self.set_desired_state(placement_id, TargetState::Stop);
                self.set_rollout(Some(Rollout { updating, ..rollout.clone() }));
            }
            None => {}
        }
    }

    fn place(&mut self, rollout: &Rollout, id: u32, name: Name) {
        let host = self.hosts.get(&name).expect("a host that was selected exists");
        let (record, spec) =
            (host.record.as_ref().expect("a host that was selected has a record"), &rollout.target.spec);
        let placement = Placement {
            want: TargetState::Run,
            agent: record.agent.clone(),
            edition: rollout.target.id.clone(),
            instances: rollout.instances,
            resources: spec.resources,
            port: spec.port,
            ttl_seconds: spec.at_most_one.then_some(record.ttl_seconds),
            key: record.key.clone().filter(|_| spec.at_most_one),
            may_finish: false,
        };
        self.batch.guard(keys::named(HOSTS, &name), host.revision);
        self.batch.guard(keys::named(DRAINS, &name), Revision(0));
        self.service.instance_sets.vacant.set(id, false);
        self.service.instance_sets.displaced.remove(&id);
        self.set_placement(
            PlacementId { service: self.service.name.clone(), id, token: self.token, host: name },
            Some(placement),
        );
    }
}
