//! The true history of the service records, parsed once for all checkers.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use quorate_state::proto::mvcc::KeyValue;
use quorate_state::services::keys::{Key, Name, PlacementId};
use quorate_state::services::records::{
    Host, InstanceHealth, Placement, Record, Report, Rollout, Service, TargetState,
};
use quorate_state::services::spec::Spec;

use super::Process;
use crate::Revision;
use crate::check::applied_changes::AppliedChanges;

/// The service records at one revision.
#[derive(Clone, Default)]
pub struct Keys {
    pub revision: Revision,
    pub known_at: Duration,
    /// Whether the scheduler wrote this revision.
    pub is_scheduled: bool,
    /// An invalid record is `None`.
    pub services: BTreeMap<Name, Option<Rc<Service>>>,
    pub rollouts: BTreeMap<Name, Rc<Rollout>>,
    pub placements: BTreeMap<PlacementId, Rc<Placement>>,
    pub reports: BTreeMap<PlacementId, Rc<Report>>,
    pub hosts: BTreeMap<Name, Rc<Host>>,
    pub drains: BTreeSet<Name>,
    pub is_locked: bool,
}

/// What happened to one placement, from its creation on.
pub struct PlacementLife {
    pub placement: Rc<Placement>,
    /// The spec of the placement's version.
    pub spec: Arc<Spec>,
    pub was_paused: bool,
    /// When its agent first reported it as healthy for `min_healthy`.
    pub proven_at: Option<Duration>,
    pub stopped_at: Option<Duration>,
    /// When it stopped allowing the TTL of an `at_most_one` instance to be renewed.
    pub revoked_at: Option<Duration>,
}

pub struct History {
    /// The empty store, and then each revision that changed a service record.
    pub states: Vec<Keys>,
    pub lives: BTreeMap<PlacementId, PlacementLife>,
}

fn parse<T: Record>(kv: &KeyValue) -> Option<Rc<T>> {
    serde_json::from_slice(&kv.value).ok().map(Rc::new)
}

fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

impl Keys {
    fn apply(&mut self, key: Key, kv: &KeyValue) {
        let exists = kv.version > 0;
        match key {
            Key::Fence => self.is_scheduled = true,
            Key::Lock => self.is_locked = exists,
            Key::Service(name) => set(&mut self.services, name.into(), exists.then(|| parse(kv))),
            Key::Rollout(name) => set(&mut self.rollouts, name.into(), parse(kv)),
            Key::Placement(place) => set(&mut self.placements, place, parse(kv)),
            Key::Report(place) => set(&mut self.reports, place, parse(kv)),
            Key::Host(name) => set(&mut self.hosts, name.into(), parse(kv)),
            Key::Drain(name) if exists => _ = self.drains.insert(name.into()),
            Key::Drain(name) => _ = self.drains.remove(name),
            Key::LastHost(..) | Key::KnownHost(_) => {}
        }
    }

    /// Whether the placement exists, and has not been told to stop.
    pub fn is_live(&self, place: &PlacementId) -> bool {
        self.placements.get(place).is_some_and(|placement| placement.want != TargetState::Stop)
    }

    /// The placements of the instance that `place` belongs to, other than `place` itself.
    pub fn siblings(&self, place: &PlacementId) -> impl Iterator<Item = &PlacementId> {
        let is_same_instance = move |other: &PlacementId| other.service == place.service && other.id == place.id;
        self.placements.keys().filter(move |&other| other != place && is_same_instance(other))
    }

    pub fn health(&self, place: &PlacementId) -> InstanceHealth {
        self.reports.get(place).map_or(InstanceHealth::Unhealthy, |report| report.fitness)
    }

    /// Whether the agent that the placement was made for no longer holds its host's record.
    pub fn has_lost(&self, place: &PlacementId, placement: &Placement) -> bool {
        let is_another =
            |host: &Rc<Host>| host.agent != placement.agent || (placement.key.is_some() && placement.key != host.key);
        self.hosts.get(&place.host).is_none_or(is_another)
    }
}

impl History {
    pub fn read(applied_changes: &AppliedChanges) -> Self {
        let mut history = Self { states: vec![Keys::default()], lives: BTreeMap::new() };
        for (revision, change) in applied_changes.changes() {
            let changed = Vec::from_iter(change.kvs.iter().filter_map(|kv| Some((Key::read(&kv.key)?, kv))));
            if let Some(last) = history.states.last().filter(|_| !changed.is_empty()) {
                let mut keys = Keys { revision, known_at: change.known_at, is_scheduled: false, ..last.clone() };
                changed.into_iter().for_each(|(key, kv)| keys.apply(key, kv));
                history.push(keys);
            }
        }
        history
    }

    fn push(&mut self, keys: Keys) {
        for (place, placement) in &keys.placements {
            let target = keys.rollouts.get(&place.service).map(|rollout| &rollout.target);
            if let Some(target) = target.filter(|target| target.id == placement.edition)
                && !self.lives.contains_key(place)
            {
                let (placement, spec) = (placement.clone(), target.spec.clone());
                let (was_paused, proven_at, stopped_at, revoked_at) = Default::default();
                let life = PlacementLife { placement, spec, was_paused, proven_at, stopped_at, revoked_at };
                self.lives.insert(place.clone(), life);
            }
        }
        let earlier = self.states.last().into_iter().flat_map(|last| last.placements.keys());
        for place in earlier.chain(keys.placements.keys()) {
            let (Some(life), now) = (self.lives.get_mut(place), keys.placements.get(place)) else { continue };
            let note = |time: &mut Option<Duration>, holds: bool| *time = time.or(holds.then_some(keys.known_at));
            let is_stopped = now.is_none_or(|now| now.want == TargetState::Stop);
            life.was_paused |= now.is_some_and(|now| now.want == TargetState::Pause);
            note(&mut life.proven_at, keys.health(place) == InstanceHealth::Proven);
            note(&mut life.stopped_at, is_stopped);
            note(&mut life.revoked_at, is_stopped && now.is_none_or(|now| !now.may_finish));
        }
        self.states.push(keys);
    }

    /// Each placement that had a process, with its processes in the order of their starts.
    pub fn runs<'a>(&'a self, processes: &'a [Process]) -> Vec<Run<'a>> {
        let mut runs = BTreeMap::<_, Run>::new();
        for process in processes {
            let place = PlacementId {
                service: process.service.as_str().into(),
                id: process.id as u32,
                token: quorate_state::Revision(process.token),
                host: format!("h{}", process.host).into(),
            };
            if let Some(life) = self.lives.get(&place) {
                runs.entry(place).or_insert_with(|| Run { life, processes: Vec::new() }).processes.push(process);
            }
        }
        runs.into_values().collect()
    }
}

/// A placement, and the processes that agents started for it.
pub struct Run<'a> {
    pub life: &'a PlacementLife,
    pub processes: Vec<&'a Process>,
}
