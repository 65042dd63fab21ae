//! Brings one service nearer to its rollout: instance by instance, then by filling and moving.

use std::collections::BTreeSet;
use std::time::Duration;

use super::batch::{Batch, Undo};
use super::hosts::Hosts;
use super::selection::{self, Demand, Selection};
use super::service::{Placed, ServiceState};
use crate::core::Revision;
use crate::core::services::keys::{self, DRAINS, HOSTS, LOCK, Name, PLACEMENTS, Place, ROLLOUTS, SERVICES};
use crate::core::services::records::{Fitness, Placement, Record, Rollout, State, Want};
use crate::core::services::spec::Policy;

/// It allows for an agent's clock that is a tenth slow, and ours a tenth fast.
const WAIT_PER_TERM: f64 = 1.25;
/// An edition that crashes so often before it has proven itself is given up.
const CRASHES_MAX: u32 = 2;

pub struct Pass<'a> {
    pub service: &'a mut ServiceState,
    pub hosts: &'a mut Hosts,
    pub batch: &'a mut Batch,
    pub timers: &'a mut BTreeSet<(Duration, Name, Option<u32>)>,
    pub visits: &'a mut u64,
    pub is_locked: bool,
    pub token: Revision,
    pub now: Duration,
}

impl Pass<'_> {
    /// After any change it begins again, so each stage sees a census that is true.
    pub fn run(mut self) {
        let stages = [Self::follow_record, Self::visit_dirty, Self::roll_out, Self::find_hosts];
        let mut remaining = stages.iter();
        while let Some(stage) = remaining.next().filter(|_| !self.batch.is_full()) {
            let before = self.batch.changes();
            stage(&mut self);
            if self.batch.changes() > before {
                self.batch.guard(keys::named(SERVICES, &self.service.name), self.service.revision);
                remaining = stages.iter();
            }
        }
    }

    pub(super) fn set_rollout(&mut self, rollout: Option<Rollout>) {
        if rollout != self.service.rollout {
            let (name, value) = (self.service.name.clone(), rollout.as_ref().map(Record::encode));
            let old = self.service.set_rollout(rollout).map(Box::new);
            self.batch.write(keys::named(ROLLOUTS, &name), value, Undo::Rollout(name, old));
        }
    }

    fn set_placement(&mut self, place: Place, placement: Option<Placement>) {
        let value = placement.as_ref().map(Record::encode);
        let placed = placement.map(|placement| Placed { placement, seen_at: self.now });
        let old = self.service.set_placement(self.hosts, place.clone(), placed);
        self.batch.write(place.key(PLACEMENTS), value, Undo::Placement(place, old));
    }

    pub(super) fn set_want(&mut self, place: Place, want: Want) {
        let placement = self.service.placements[&place].placement.clone();
        if placement.want != want && placement.want != Want::Stop {
            self.set_placement(place, Some(Placement { want, ..placement }));
        }
    }

    /// For a start, or for a stop that needs one.
    pub(super) fn rely_on_no_lock(&mut self) {
        self.batch.guard(LOCK.into(), 0);
    }

    /// The rollout, if instances may be started for it now.
    pub(super) fn starting(&self) -> Option<Rollout> {
        let may_start = !self.is_locked && self.service.revision != 0;
        self.service
            .rollout
            .clone()
            .filter(|rollout| may_start && rollout.desired == Want::Run && !rollout.is_regrouping)
    }

    fn visit_dirty(&mut self) {
        while !self.batch.is_full()
            && let Some(id) = self.service.dirty.pop_first()
        {
            *self.visits += 1;
            for (place, placed) in
                Vec::from_iter(self.service.placements_of(id).map(|(place, placed)| (place.clone(), placed.clone())))
            {
                self.tend(place, placed);
            }
            self.finish_move(id);
            self.count(id);
        }
    }

    fn tend(&mut self, place: Place, Placed { placement, seen_at }: Placed) {
        let has_exited = self.service.reports.get(&place).is_some_and(|report| report.state == State::Stopped);
        let is_lost = self.hosts.has_lost(&place.host, &placement);
        match (placement.want, placement.term_seconds) {
            (Want::Stop, _) if has_exited => self.set_placement(place, None),
            // Nothing could replace it, and its host may be back.
            (Want::Run | Want::Pause, None)
                if is_lost && self.is_locked && self.service.want_of(place.id) != Some(Want::Stop) =>
            {
                self.service.stranded.insert(place.id);
            }
            (_, None) if is_lost => self.set_placement(place, None),
            // No read since `seen_at` has found it wanted, whatever has become of the host's lease.
            (Want::Stop, Some(term)) if is_lost => {
                match seen_at + Duration::from_secs(term.into()).mul_f64(WAIT_PER_TERM) {
                    due if due <= self.now => self.set_placement(place, None),
                    due => _ = self.timers.insert((due, place.service, Some(place.id))),
                }
            }
            _ if is_lost || has_exited => self.set_want(place, Want::Stop),
            _ => self.service.want_of(place.id).into_iter().for_each(|want| self.set_want(place.clone(), want)),
        }
    }

    /// The older of two stays until the newer is healthy, unless there is no point in waiting.
    fn finish_move(&mut self, id: u32) {
        let [older, newer, ..] = &Vec::from_iter(self.service.live(id).map(|(place, _)| place.clone()))[..] else {
            return;
        };
        let is_healthy = |place| self.service.fitness(place) >= Fitness::Healthy;
        if self.is_misplaced(newer) || !(self.is_misplaced(older) || is_healthy(newer)) {
            self.set_want(newer.clone(), Want::Stop);
        } else if is_healthy(newer) || !is_healthy(older) {
            self.set_want(older.clone(), Want::Stop);
        }
    }

    fn is_misplaced(&self, place: &Place) -> bool {
        let (Some(host), Some(rollout)) = (self.hosts.get(&place.host), &self.service.rollout) else { return false };
        let has_shrunk = host.record.as_ref().is_some_and(|record| !host.used.is_within(record.capacity));
        let wanted = &rollout.target.spec.placement;
        let is_crowded =
            wanted.policy == Policy::RequireSeparate && host.places_of(&place.service).next() != Some(place);
        has_shrunk || is_crowded || selection::mismatch(host, wanted).is_some()
    }

    fn count(&mut self, id: u32) {
        let service = &*self.service;
        let (target, placed) =
            (service.rollout.as_ref().map(|rollout| &rollout.target), service.placements_of(id).count());
        let any = |is_current: bool, holds: &dyn Fn(&Place) -> bool| {
            service.live(id).any(|(place, live)| {
                target.is_some_and(|target| (live.edition == target.id) == is_current) && holds(place)
            })
        };
        let is_proven = |place: &Place| service.fitness(place) == Fitness::Proven;
        let keeps_crashing =
            |place: &Place| service.reports.get(place).is_some_and(|report| report.crashes >= CRASHES_MAX);
        // Somebody has deleted a placement, and its process is yet to be stopped.
        let has_stray = || {
            target.is_some_and(|target| target.spec.at_most_one)
                && service.reports_of(id).any(|report| report.state != State::Stopped)
        };
        let vacant = placed == 0 && service.want_of(id) == Some(Want::Run) && !has_stray();
        let (outdated, ailing) =
            (any(false, &|_| true), any(false, &|place| service.fitness(place) == Fitness::Unhealthy));
        let (proven, unproven) = (any(true, &is_proven), any(true, &|place| !is_proven(place)));
        let crashing = any(true, &|place| !is_proven(place) && keeps_crashing(place));
        let misplaced = placed == 1 && service.live(id).any(|(place, _)| self.is_misplaced(place));

        let census = &mut self.service.census;
        for (ids, belongs) in [
            (&mut census.vacant, vacant),
            (&mut census.outdated, outdated),
            (&mut census.ailing, ailing),
            (&mut census.proven, proven),
            (&mut census.unproven, unproven),
            (&mut census.crashing, crashing),
            (&mut census.misplaced, misplaced),
            (&mut census.moving, placed > 1),
        ] {
            _ = if belongs { ids.insert(id) } else { ids.remove(&id) };
        }
    }

    fn find_hosts(&mut self) {
        let mut shortage = None;
        if let Some(rollout) = self.starting() {
            let (name, before) = (self.service.name.clone(), self.batch.changes());
            let demand = Demand { service: &name, spec: &rollout.target.spec };
            let selection = &mut *selection::by_policy(demand.spec.placement.policy);
            let fitted =
                self.fill(&rollout, &demand, selection).and_then(|()| self.relocate(&rollout, &demand, selection));
            if self.batch.changes() > before {
                return self.rely_on_no_lock();
            }
            shortage = fitted.is_none().then(|| demand.shortage(self.hosts));
        }
        self.set_rollout(self.service.rollout.clone().map(|rollout| Rollout { shortage, ..rollout }));
    }

    /// Gives nothing if one did not fit. Those that a rollout has stopped get their room back first.
    fn fill(&mut self, rollout: &Rollout, demand: &Demand, selection: &mut dyn Selection) -> Option<()> {
        while !self.batch.is_full() {
            let vacant = &self.service.census.vacant;
            let Some(&id) = rollout.updating.intersection(vacant).next().or(vacant.first()) else { break };
            self.place(rollout, id, selection.select(self.hosts, demand)?);
            self.service.census.vacant.remove(&id);
        }
        Some(())
    }

    /// The new one starts first, unless there may be only one.
    fn relocate(&mut self, rollout: &Rollout, demand: &Demand, selection: &mut dyn Selection) -> Option<()> {
        let census = &self.service.census;
        let is_busy = census.moving.len() + rollout.updating.len() >= demand.spec.update.parallel as usize;
        // One that a rollout waits for is down anyway, and its host may be the reason.
        let ids =
            rollout.updating.intersection(&census.misplaced).chain(census.misplaced.iter().take_while(|_| !is_busy));
        // Enough others may have left a host that had shrunk.
        let next = ids.flat_map(|&id| self.service.live(id)).find(|(place, _)| self.is_misplaced(place));
        let Some((place, old)) = next.filter(|_| self.service.dirty.is_empty()) else { return Some(()) };
        let (id, place, old) = (place.id, place.clone(), old.clone());
        let host = selection.select(self.hosts, demand)?;
        if old.term_seconds.is_none() && !demand.spec.at_most_one {
            self.place(rollout, id, host);
        } else {
            self.set_want(place, Want::Stop);
            let updating = rollout.updating.iter().copied().chain([id]).collect();
            self.set_rollout(Some(Rollout { updating, ..rollout.clone() }));
        }
        Some(())
    }

    fn place(&mut self, rollout: &Rollout, id: u32, name: Name) {
        let host = self.hosts.get(&name).expect("a host that was selected exists");
        let (record, spec) =
            (host.record.as_ref().expect("a host that was selected has a record"), &rollout.target.spec);
        let placement = Placement {
            want: Want::Run,
            agent: record.agent.clone(),
            edition: rollout.target.id.clone(),
            instances: rollout.instances,
            resources: spec.resources,
            port: spec.port,
            term_seconds: spec.at_most_one.then_some(record.ttl_seconds),
        };
        self.batch.guard(keys::named(HOSTS, &name), host.revision);
        self.batch.guard(keys::named(DRAINS, &name), 0);
        self.set_placement(
            Place { service: self.service.name.clone(), id, token: self.token, host: name },
            Some(placement),
        );
    }
}
