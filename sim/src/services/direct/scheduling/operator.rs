//! What an operator does. Each command's answer and writes are checked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use quorate_state::proto::own::ControlRequest;
use quorate_state::services::edits::Edit;
use quorate_state::services::hosts;
use quorate_state::services::keys::{DRAINS, LOCK, Name, SERVICES, named};
use quorate_state::services::records::TargetState::{Pause, Run, Stop};
use quorate_state::services::records::{Record, Service, SpecVersion, mark};
use quorate_state::services::spec::{Constraints, Policy, Spec};

use super::super::spec_files::default_spec;
use super::super::{Verdict, refused, same};
use super::agents::{DATACENTERS, ILLNESSES};
use super::records::Declaration;
use super::world::{World, writes};

fn version_of(service: &Service) -> SpecVersion {
    let spec = Spec { instances: 0, ..service.spec.clone() };
    SpecVersion { id: spec.id(service.restarts).into(), spec: Arc::new(spec) }
}

impl World {
    /// A service's port never changes, so a host whose port is taken has no other instance of the service.
    pub fn plain_spec(&self, name: &Name) -> Spec {
        let number = self.services.iter().position(|it| it == name).unwrap_or_default();
        let port = self.hosts.len().is_multiple_of(3).then_some(80 + number as u16 / 2);
        Spec { port, ..default_spec(name, "serve") }
    }

    /// The service's spec with `count` drawn changes.
    pub fn changed_spec(&mut self, name: &Name, count: usize) -> Spec {
        let mut spec = self.records.service(name).map_or_else(|| self.plain_spec(name), |it| it.0.spec.clone());
        let dice = &mut self.dice;
        let policies = [Policy::Balance, Policy::Pack, Policy::PreferSeparate, Policy::RequireSeparate];
        for _ in 0..count {
            match dice.below(16) {
                0..3 => spec.instances = dice.within(1..6) as u32,
                3 | 4 => spec.resources.millicores = 500 * dice.within(0..4),
                5 => spec.resources.memory_bytes = dice.within(0..4) << 29,
                6 | 7 => spec.placement.policy = dice.pick(&policies),
                8 => spec.placement.datacenter = dice.percent(50).then(|| dice.pick(&DATACENTERS).to_owned()),
                9 => spec.placement.fallback = (0..dice.below(3)).map(|_| dice.pick(&DATACENTERS).to_owned()).collect(),
                10 if dice.percent(50) => spec.placement.labels = [("disk".to_owned(), "ssd".to_owned())].into(),
                10 => spec.placement = Constraints::default(),
                11 => spec.update.parallel = dice.within(1..4) as u32,
                12 => spec.update.deadline = dice.percent(70).then(|| Duration::from_secs(dice.within(5..60))),
                13 => {
                    spec.update.probation = dice.pick(&[None, Some(0), Some(20), Some(3600)]).map(Duration::from_secs)
                }
                14 => spec.at_most_one ^= true,
                _ => spec.restart_all_on_instance_change ^= true,
            }
        }
        spec
    }

    /// Applies a new command, which may be a bad one, or goes back to an earlier command.
    pub fn deploy(&mut self, name: &Name) -> Verdict {
        let changes = usize::from(self.dice.percent(25));
        let command = vec![format!("serve{}", self.dice.below(6))];
        let mut spec = Spec { command, ..self.changed_spec(name, changes) };
        spec.at_most_one ^= self.dice.percent(15);
        self.apply(vec![spec], false)?;
        if let Some((_, version)) = self.records.service(name).filter(|_| self.dice.percent(25)) {
            self.illnesses.insert(version.id.clone(), self.dice.pick(&ILLNESSES));
        }
        Ok(())
    }

    pub fn apply(&mut self, specs: Vec<Spec>, prunes: bool) -> Verdict {
        let specs = BTreeMap::from_iter(specs.into_iter().map(|spec| (spec.name.clone(), spec)));
        let edit = Edit::apply(self.store.view(), &specs, prunes);
        if prunes && specs.is_empty() {
            return refused("pruning everything", edit, "there is no spec");
        }
        let (edit, mut wanted) = (edit.map_err(|error| format!("apply fails: {error:?}"))?, Vec::new());
        for (spec, change) in specs.values().zip(&edit.changes) {
            let name = Name::from(&spec.name[..]);
            let rollout =
                self.records.schedule.rollouts.get(&name).filter(|_| self.records.services.contains_key(&name));
            let old = self.records.service(&name).map(|(old, _)| (old.desired, old.restarts));
            let (desired, restarts) = old.unwrap_or((rollout.map_or(Run, |rollout| rollout.desired), 0));
            let service = Service { desired, restarts, spec: spec.clone() };
            let rejection = rollout.and_then(|it| it.rejected.as_ref()).filter(|it| it.edition == version_of(&service));
            let is_noted = |note: &String| rejection.is_some_and(|it| note.ends_with(&it.reason));
            same(change, Vec::from_iter(change.notes.iter().map(is_noted)), Vec::from_iter(rejection.map(|_| true)))?;
            wanted.push((name, Some(service)));
        }
        let others = self.records.services.keys().filter(|name| prunes && !specs.contains_key(&name[..]));
        wanted.extend(others.map(|name| (name.clone(), None)));
        same("whether apply answers for each spec", edit.changes.len() >= specs.len(), true)?;
        self.commit_edit(edit, wanted)
    }

    pub fn control(&mut self, name: &Name, action: &str, instances: Option<u32>) -> Verdict {
        let request = ControlRequest { name: name.to_string(), action: action.to_owned(), instances };
        let (edit, placed) = (Edit::control(self.store.view(), &request), self.records.schedule.of(name).count());
        let mut service = self.records.service(name).map(|(service, _)| service.clone());
        match (action, instances, &mut service) {
            ("remove", ..) if placed == 0 => service = None,
            ("remove", ..) if placed == 1 => return refused(request, edit, "has 1 instance running"),
            ("remove", ..) => return refused(request, edit, &format!("has {placed} instances running")),
            (.., None) if self.records.services.contains_key(name) => return refused(request, edit, "is invalid"),
            (.., None) => return refused(request, edit, "unknown service"),
            ("start", None, Some(service)) => service.desired = Run,
            ("pause", None, Some(service)) => service.desired = Pause,
            ("stop", None, Some(service)) => service.desired = Stop,
            ("restart", None, Some(service)) => (service.desired, service.restarts) = (Run, service.restarts + 1),
            ("scale", Some(1_000_001..), _) => return refused(request, edit, "can have 1000000 instances"),
            ("scale", Some(count), Some(service)) => service.spec.instances = count,
            _ => return refused(request, edit, "the action is"),
        }
        self.commit_edit(edit.map_err(|error| format!("{request:?} fails: {error:?}"))?, vec![(name.clone(), service)])
    }

    /// Checks that an edit reports, guards and writes just what leaves the services as `wanted`, and commits it.
    fn commit_edit(&mut self, edit: Edit, wanted: Vec<(Name, Option<Service>)>) -> Verdict {
        let (mut changes, mut expected_writes, revision) = (Vec::new(), Vec::new(), self.store.view().revision() + 1);
        for (name, service) in wanted {
            let (old, key) = (self.records.services.remove(&name), named(SERVICES, &name));
            let change = match (old.as_ref().map(|old| &old.record), &service) {
                (None, None) => "absent",
                (None, Some(_)) => "created",
                (Some(_), None) => "removed",
                (Some(Ok((old, _))), Some(new)) if old == new => "unchanged",
                (Some(_), Some(_)) => "updated",
            };
            if !["absent", "unchanged"].contains(&change) {
                expected_writes.push((key, service.as_ref().map(Record::encode)));
            }
            let record = service.map(|service| (service.clone(), version_of(&service)));
            changes.push((name.to_string(), change, record.as_ref().map(|it| it.1.id.to_string()).unwrap_or_default()));
            let created_at = old.map_or(revision, |old| old.created_at);
            self.records.services.extend(record.map(|record| (name, Declaration { created_at, record: Ok(record) })));
        }
        let reported = edit.changes.iter().map(|it| (it.name.clone(), &it.change[..], it.version.clone()));
        same("what an edit reports", reported.collect(), changes)?;
        let guarded = Vec::from_iter(edit.txn.compare.iter().map(|guard| &guard.key));
        same("what an edit guards", guarded, expected_writes.iter().map(|(key, _)| key).collect())?;
        let written = writes(&edit.txn).map(|(key, value)| (key.clone(), value.cloned()));
        same("what an edit writes", written.collect(), expected_writes)?;
        same("whether an edit's guards hold", self.commit(edit.txn), true)
    }

    pub fn set_lock(&mut self, is_locked: bool) {
        self.write(LOCK.into(), is_locked.then(mark));
        self.records.is_locked = is_locked;
    }

    pub fn set_drain(&mut self, host: &Name, is_drained: bool) {
        self.write(named(DRAINS, host), is_drained.then(mark));
        _ = if is_drained { self.records.drains.insert(host.clone()) } else { self.records.drains.remove(host) };
    }

    pub fn forget(&mut self, host: &Name) -> Verdict {
        let (txn, records) = (hosts::forget_txn(self.store.view(), host), &mut self.records);
        let has_key = records.hosts.contains_key(host);
        if records.host(host).is_some() {
            return refused("forgetting a host", txn, "has an agent");
        } else if records.schedule.on(host).next().is_some() {
            return refused("forgetting a host", txn, "still has instances");
        } else if !has_key && !records.known_hosts.contains_key(host) && !records.drains.contains(host) {
            return refused("forgetting a host", txn, "unknown host");
        } else if !has_key {
            records.known_hosts.remove(host);
            records.drains.remove(host);
        }
        let txn = txn.map_err(|error| format!("{host} is not forgotten: {error:?}"))?;
        same("whether a host is forgotten", self.commit(txn), !has_key)
    }
}
