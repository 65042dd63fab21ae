//! Which host an instance gets, and when it moves to another.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use quorate_state::services::keys::{Name, PlacementId};
use quorate_state::services::records::InstanceHealth::Proven;
use quorate_state::services::records::TargetState::{Run, Stop};
use quorate_state::services::records::{Host, Placement, Rollout, State};
use quorate_state::services::spec::{Policy, Spec};

use super::super::records::reserved;
use super::{Model, deadline, is_target_stable};

/// What a host is wanted for.
#[derive(Clone, Copy)]
struct Demand<'a> {
    spec: &'a Spec,
    /// If empty, any will do.
    datacenters: &'a [String],
    avoids_failed_hosts: bool,
    /// A placement that will be gone by then.
    replaces: Option<&'a PlacementId>,
}

impl<'a> Demand<'a> {
    fn of(spec: &'a Spec) -> Self {
        Self { spec, datacenters: &[], avoids_failed_hosts: false, replaces: None }
    }
}

fn breach(host: &Host, spec: &Spec) -> Option<&'static str> {
    let wanted = &spec.placement;
    if wanted.datacenter.is_some() && !wanted.datacenter.iter().chain(&wanted.fallback).any(|it| *it == host.datacenter)
    {
        return Some("in another datacenter");
    }
    (!wanted.labels.iter().all(|label| host.labels.iter().any(|has| has == label))).then_some("without the labels")
}

impl Model<'_> {
    pub(super) fn is_overfull(&self, name: &Name) -> bool {
        let (cpu, memory) = reserved(self.plan.schedule.on(name));
        self.records
            .host(name)
            .is_some_and(|host| cpu > host.capacity.millicores || memory > host.capacity.memory_bytes)
    }

    pub(super) fn is_crowded(&self, host: &Name) -> bool {
        self.rollout().is_some_and(|rollout| rollout.target.spec.placement.policy == Policy::RequireSeparate)
            && self.plan.schedule.of(self.name).filter(|(place, _)| place.host == *host).count() > 1
    }

    fn is_off_spec(&self, place: &PlacementId) -> bool {
        let both = self.records.host(&place.host).zip(self.rollout());
        both.is_some_and(|(host, rollout)| breach(host, &rollout.target.spec).is_some())
    }

    pub(super) fn has_to_move(&self, place: &PlacementId) -> bool {
        let is_second = || self.plan.schedule.of(self.name).any(|(other, _)| other.host == place.host && other < place);
        (self.records.drains.contains(&place.host) && self.records.host(&place.host).is_some())
            || self.is_off_spec(place)
            || self.is_overfull(&place.host)
            || (self.is_crowded(&place.host) && is_second())
    }

    pub(super) fn should_try_another_host(&self, id: u32, rollout: &Rollout) -> bool {
        self.live(id).last().is_some_and(|newest| {
            let (report, placement) = (self.report(newest), self.placement(newest));
            let has_moved =
                self.live(id).count() > 1 || self.last_host(id).is_some_and(|last| last.host != newest.host);
            let is_version_good = is_target_stable(rollout) && placement.edition == rollout.target.id;
            let fails = report.fitness != Proven && (report.crashes >= 2 || self.age(newest) >= deadline(rollout));
            report.is_blocked || (has_moved && is_version_good && fails)
        })
    }

    /// The host's place in the order of the spec's policy, or the first objection to it.
    fn rate(&self, name: &Name, host: &Host, demand: Demand) -> Result<(usize, u64, usize), &'static str> {
        let (spec, capacity) = (demand.spec, host.capacity);
        let others = || self.plan.schedule.on(name).filter(|(place, _)| Some(*place) != demand.replaces);
        let ((cpu, memory), own) = (reserved(others()), others().filter(|it| it.0.service == *self.name).count());
        let is_elsewhere = !demand.datacenters.is_empty() && !demand.datacenters.contains(&host.datacenter);
        let objections = [
            (self.records.drains.contains(name), "drained"),
            (is_elsewhere, "in another datacenter, which placement.fallback does not name"),
            (host.refusal.is_some(), "whose agent refuses the cluster, as `quorate status` explains"),
            (
                demand.avoids_failed_hosts && self.memory.failed_hosts.contains_key(name),
                "where an instance has failed to start",
            ),
            (
                spec.placement.policy == Policy::RequireSeparate && own > 0,
                "with an instance already, which require-separate forbids",
            ),
            (cpu + spec.resources.millicores > capacity.millicores, "short of cpu"),
            (memory + spec.resources.memory_bytes > capacity.memory_bytes, "short of memory"),
            (spec.port.is_some() && others().any(|(_, other)| other.port == spec.port), "with the port taken"),
        ];
        match breach(host, spec).or(objections.iter().find(|it| it.0).map(|it| it.1)) {
            Some(objection) => Err(objection),
            // The scenario's capacities make these shares whole numbers.
            None => Ok((
                if spec.placement.policy == Policy::PreferSeparate { own } else { 0 },
                1024 * cpu / capacity.millicores + 1024 * memory / capacity.memory_bytes,
                others().count(),
            )),
        }
    }

    fn fits(&self, name: &Name, demand: Demand) -> bool {
        self.records.host(name).is_some_and(|host| self.rate(name, host, demand).is_ok())
    }

    /// The host for an instance that has last run in the datacenter `last`, or why there is none.
    fn choose(&self, last: Option<String>, demand: Demand) -> Result<Name, String> {
        let wanted = &demand.spec.placement;
        let own = wanted.datacenter.clone().or(last);
        let datacenters =
            &Vec::from_iter(own.iter().flat_map(|own| [own].into_iter().chain(&wanted.fallback)).cloned());
        let (mut fitting, mut objections) = (Vec::new(), BTreeMap::<_, u32>::new());
        for (name, host) in self.records.hosts.iter().filter_map(|(name, host)| Some((name, host.as_ref()?))) {
            match self.rate(name, host, Demand { datacenters, ..demand }) {
                Ok(rating) => fitting.push((datacenters.iter().position(|it| *it == host.datacenter), rating, name)),
                Err(objection) => *objections.entry(objection).or_default() += 1,
            }
        }
        fitting.sort();
        let mut nearest = fitting.iter().take_while(|it| it.0 == fitting[0].0);
        match if wanted.policy == Policy::Pack { nearest.last() } else { nearest.next() } {
            Some(best) => Ok(best.2.clone()),
            None if objections.is_empty() => Err("there is no host; start `quorate agent` on one".to_owned()),
            None => {
                let counted =
                    Vec::from_iter(objections.iter().map(|(objection, count)| format!("{count} {objection}")));
                Err(format!("no host fits: {}", counted.join("; ")))
            }
        }
    }

    fn choose_untried(&self, last: Option<String>, spec: &Spec) -> Result<Name, String> {
        self.choose(last, Demand { avoids_failed_hosts: true, ..Demand::of(spec) })
    }

    fn choose_any(&self, last: Option<String>, spec: &Spec) -> Result<Name, String> {
        self.choose_untried(last.clone(), spec).or_else(|_| self.choose(last, Demand::of(spec)))
    }

    pub(super) fn room_to_replace(&self, place: &PlacementId, spec: &Spec) -> Result<(), String> {
        let demand = Demand { replaces: Some(place), ..Demand::of(spec) };
        if self.fits(&place.host, demand) {
            return Ok(());
        }
        self.choose(self.records.datacenter_of(&place.host), demand).map(drop)
    }

    pub(super) fn place(&mut self) {
        let (mut shortages, mut is_off_spec) = (Vec::new(), false);
        if let Some(rollout) = self.running_rollout() {
            let (before, failing) = (self.writes, self.note_failures(&rollout));
            self.place_missing(&rollout, &mut shortages);
            if self.writes == before {
                self.move_one(&rollout, failing, &mut shortages);
            }
            if self.writes > before {
                return self.plan.needs_no_lock = true;
            }
            shortages.extend(self.update_shortage.take());
            is_off_spec = self.resting().any(|place| self.is_off_spec(&place));
        }
        let shortage = shortages.into_iter().next();
        self.set_rollout(self.rollout().cloned().map(|rollout| Rollout { shortage, is_off_spec, ..rollout }));
    }

    /// The live placements of the instances that are not moving.
    fn resting(&self) -> impl Iterator<Item = PlacementId> {
        self.ids().into_iter().filter(|&id| self.placed(id).count() == 1).flat_map(|id| self.live(id).cloned())
    }

    /// The instances that should be placed. An `at_most_one` instance waits for a process that has lost its placement.
    fn missing(&self, rollout: &Rollout) -> Vec<u32> {
        let has_process = |id| self.reports().any(|(of, report)| of == id && report.state != State::Stopped);
        let is_missing =
            |&id: &u32| self.placed(id).next().is_none() && !(rollout.target.spec.at_most_one && has_process(id));
        (0..rollout.instances).filter(is_missing).collect()
    }

    /// Returns the placements that should leave their hosts. A service tries three hosts, until all its instances are well.
    fn note_failures(&mut self, rollout: &Rollout) -> Vec<PlacementId> {
        let now = self.moment.now;
        let is_well = !self.memory.failed_hosts.is_empty()
            && self.missing(rollout).into_iter().all(|id| self.last_host(id).is_none())
            && self.resting().filter(|it| self.is_proven(it.id) && !self.has_to_move(it)).count()
                == self.plan.schedule.of(self.name).count();
        self.memory.failed_hosts.retain(|_, blocked_until| blocked_until.map_or(!is_well, |until| until > now));
        let ids = self.ids().into_iter().filter(|&id| self.should_try_another_host(id, rollout));
        let failing = Vec::from_iter(ids.filter_map(|id| self.live(id).last().cloned()));
        for place in &failing {
            let blocked_until = self.report(place).is_blocked.then_some(now + Duration::from_secs(60));
            if blocked_until.is_some() || self.memory.failed_hosts.len() < 3 {
                self.memory.failed_hosts.entry(place.host.clone()).or_insert(blocked_until);
            }
        }
        failing.into_iter().filter(|place| self.memory.failed_hosts.contains_key(&place.host)).collect()
    }

    /// First come the instances that return to their hosts, then the others that have run, then new ones.
    fn place_missing(&mut self, rollout: &Rollout, shortages: &mut Vec<String>) {
        let spec = &rollout.target.spec;
        for id in self.missing(rollout) {
            if let Some(host) = self.last_host(id).map(|last| last.host.clone())
                && !matches!(self.memory.failed_hosts.get(&host), Some(Some(_)))
                && self.fits(&host, Demand::of(spec))
            {
                self.start(rollout, id, host);
            }
        }
        let mut missing = self.missing(rollout);
        missing.sort_by_key(|&id| self.last_host(id).is_none());
        for id in missing {
            match self.choose_any(self.last_host(id).and_then(|last| last.datacenter.clone()), spec) {
                Ok(host) => self.start(rollout, id, host),
                Err(shortage) => shortages.push(shortage),
            }
        }
    }

    fn move_one(&mut self, rollout: &Rollout, failing: Vec<PlacementId>, shortages: &mut Vec<String>) {
        let (spec, records) = (&rollout.target.spec, self.records);
        for place in failing {
            match self.choose_untried(records.datacenter_of(&place.host), spec) {
                Ok(_) => return self.set_want(&place, Stop),
                Err(shortage) => shortages.push(shortage),
            }
        }
        let moving = self.ids().into_iter().filter(|&id| self.placed(id).count() > 1).count();
        let has_a_turn = moving + rollout.updating.len() < spec.update.parallel as usize;
        let mut queue = Vec::from_iter(self.resting().filter(|place| self.has_to_move(place)));
        queue.retain(|place| has_a_turn || rollout.updating.contains(&place.id));
        queue.sort_by_key(|place| !rollout.updating.contains(&place.id));
        for place in queue {
            match self.choose_any(records.datacenter_of(&place.host), spec) {
                Ok(_) if spec.at_most_one || self.placement(&place).ttl_seconds.is_some() => {
                    self.set_want(&place, Stop);
                    let updating = &rollout.updating | &BTreeSet::from([place.id]);
                    return self.set_rollout(Some(Rollout { updating, ..rollout.clone() }));
                }
                Ok(host) => return self.start(rollout, place.id, host),
                Err(shortage) => shortages.push(shortage),
            }
        }
    }

    fn start(&mut self, rollout: &Rollout, id: u32, name: Name) {
        let (host, spec) = (self.records.host(&name).expect("a host that fits has a record"), &rollout.target.spec);
        let (ttl_seconds, key) =
            if spec.at_most_one { (Some(host.ttl_seconds), host.key.clone()) } else { (None, None) };
        let placement = Placement {
            want: Run,
            may_finish: false,
            agent: host.agent.clone(),
            edition: rollout.target.id.clone(),
            instances: rollout.instances,
            resources: spec.resources,
            port: spec.port,
            ttl_seconds,
            key,
        };
        let place = PlacementId { service: self.name.clone(), id, token: self.moment.revision + 1, host: name };
        self.set_placement(&place, Some(placement));
    }
}
