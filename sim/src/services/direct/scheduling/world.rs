//! A scheduler on a store. Each transaction that it plans is compared with the model's plan.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use quorate_state::command::Response;
use quorate_state::keys::requests::{one_key, with_prefix, write};
use quorate_state::proto::etcd::TxnRequest;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::store::Command;
use quorate_state::proto::store::command::Action;
use quorate_state::services::host_key::HostKey;
use quorate_state::services::keys::{DRAINS, FENCE, HOSTS, Key, LOCK, Name, ROOT, SERVICES, directs_hosts, named};
use quorate_state::services::records::Record;
use quorate_state::services::scheduler::Scheduler;
use quorate_state::{LeaseId, Revision, Store};

use super::super::{Verdict, same};
use super::model::{self, Memory, Moment, Plan};
use super::records::{Records, Schedule, set};
use crate::dice::Dice;

/// No change takes the scheduler more transactions than this.
const TRANSACTIONS_MAX: usize = 8;

#[derive(Clone, Copy)]
pub enum Illness {
    Hangs,
    Crashes,
    Lapses,
    PortIsTaken,
}

pub struct World {
    pub dice: Dice,
    pub store: Store,
    pub records: Records,
    pub scheduler: Scheduler,
    pub cluster_version: u32,
    pub services: Vec<Name>,
    pub hosts: Vec<Name>,
    pub host_keys: BTreeMap<Name, HostKey>,
    /// What ails the instances of a version, or on a host.
    pub illnesses: BTreeMap<Arc<str>, Illness>,
    memories: Vec<(Name, Memory)>,
    /// The revision up to which the scheduler has been fed.
    fed: Revision,
    now: Duration,
}

impl World {
    pub fn new(dice: Dice, services: usize, hosts: usize) -> Self {
        let names = |stem: &str, count| Vec::from_iter((0..count).map(|number| format!("{stem}{number}").into()));
        let mut world = Self {
            dice,
            store: Store::default(),
            records: Records::default(),
            scheduler: Scheduler::default(),
            cluster_version: 2,
            services: names("s", services),
            hosts: names("h", hosts),
            host_keys: BTreeMap::new(),
            illnesses: BTreeMap::new(),
            memories: Vec::new(),
            fed: Revision(0),
            now: Duration::ZERO,
        };
        world.change_leader();
        world
    }

    /// Returns whether the transaction's guards held.
    pub fn commit(&mut self, txn: TxnRequest) -> bool {
        let command = Command { action: Some(Action::Txn(txn)), quota_bytes: u64::MAX, ..Command::default() };
        matches!(self.store.apply(&command, true), Ok(Response::Txn(txn)) if txn.succeeded)
    }

    pub fn write(&mut self, key: Bytes, value: Option<Bytes>) {
        self.commit(TxnRequest { success: vec![write(key, value, LeaseId(0))], ..TxnRequest::default() });
    }

    pub fn read(&self, key: Bytes) -> Option<Bytes> {
        Some(self.store.view().range(&one_key(key)).ok()?.kvs.pop()?.value)
    }

    pub fn change_leader(&mut self) {
        let listed = self.store.view().range(&with_prefix(ROOT)).expect("the store is intact");
        (self.scheduler, self.fed) = (Scheduler::default(), self.store.view().revision());
        self.scheduler.handle_revision(self.fed);
        self.scheduler.handle_changes(&listed.kvs, self.now);
        self.memories = self.services.iter().map(|name| (name.clone(), Memory::default())).collect();
        self.records.seen_at.values_mut().for_each(|time| *time = self.now);
    }

    /// Feeds the scheduler what has changed, and lets it plan.
    pub fn plan(&mut self) -> Option<TxnRequest> {
        let view = self.store.view();
        let changes =
            view.history().since(self.fed + 1).expect("the store is intact").map(|number| view.history().kv(number));
        self.scheduler.handle_changes(&changes.collect::<Result<Vec<_>, _>>().expect("the store is intact"), self.now);
        (self.fed, self.scheduler.cluster_version) = (view.revision(), self.cluster_version);
        self.scheduler.plan(self.now)
    }

    /// Lets the scheduler work until it rests.
    pub fn schedule(&mut self) -> Verdict {
        let mut is_model_at_rest = false;
        for _ in 0..TRANSACTIONS_MAX {
            let txn = self.plan();
            if txn.is_none() && is_model_at_rest {
                let is_overdue = self.scheduler.next_timeout().is_some_and(|due| due <= self.now);
                return same("whether a timeout is overdue", is_overdue, false);
            }
            let (plan, written) = self.compare(txn.as_ref())?;
            if let Some(txn) = txn {
                self.note_commit(&txn, written)?;
                same("whether the scheduler's guards hold", self.commit(txn), true)?;
            }
            let mut hosts = self.records.hosts.iter().filter_map(|(name, host)| Some((name, host.as_ref()?)));
            hosts.try_for_each(|(name, host)| same("a known host", self.records.known_hosts.get(name), Some(host)))?;
            is_model_at_rest = !plan.relieves_a_host;
            if plan.relieves_a_host {
                self.change_leader();
            }
        }
        Err("the scheduler keeps writing".to_owned())
    }

    /// Lets the scheduler plan a transaction that is never committed.
    pub fn lose_a_plan(&mut self) -> Verdict {
        let txn = self.plan();
        if self.compare(txn.as_ref())?.0.relieves_a_host {
            self.change_leader();
        }
        Ok(())
    }

    /// Lets time pass, and wakes the scheduler when it has asked for it, and sometimes just before.
    pub fn wait(&mut self, time: Duration) -> Verdict {
        let end = self.now + time;
        while self.now < end {
            let due = self.scheduler.next_timeout().unwrap_or(end).min(end);
            let early = due.saturating_sub(Duration::from_millis(self.dice.percent(20).into()));
            self.now = if early > self.now { early } else { due };
            self.schedule()?;
        }
        Ok(())
    }

    /// Returns the model's plan, and the schedule that the transaction leaves.
    fn compare(&mut self, txn: Option<&TxnRequest>) -> Result<(Plan, Schedule), String> {
        let moment = Moment { now: self.now, revision: self.fed, cluster_version: self.cluster_version };
        let (plan, before) = (model::plan(&self.records, &mut self.memories, moment), &self.records.schedule);
        let mut after = before.clone();
        let mut needed = BTreeSet::from_iter(txn.map(|_| Bytes::from(FENCE)));
        for (key, value) in txn.into_iter().flat_map(writes) {
            let read = Key::read(key);
            same((key, "directs hosts"), directs_hosts(key), !matches!(read, Some(Key::KnownHost(_))))?;
            match read {
                Some(Key::Rollout(name)) => set(&mut after.rollouts, name.into(), decode(value)?),
                Some(Key::LastHost(name, id)) => set(&mut after.last_hosts, (name.into(), id), decode(value)?),
                Some(Key::Placement(place)) => set(&mut after.placements, place, decode(value)?),
                Some(Key::KnownHost(_) | Key::Fence) => {}
                _ => return Err(format!("the scheduler writes {key:?}")),
            }
        }
        if plan.is_ambiguous {
            return Ok((plan, after));
        } else if after != plan.schedule {
            let is_vague = self.services.len() > 1;
            let [found, expected] = [&after, &plan.schedule].map(|schedule| changes(before, schedule, is_vague));
            same("what the scheduler writes", found, expected)?;
        }
        needed.extend(plan.needs_no_lock.then(|| LOCK.into()));
        for (place, _) in after.placements.iter().filter(|(place, new)| before.placements.get(place) != Some(new)) {
            needed.insert(named(SERVICES, &place.service));
            if !before.placements.contains_key(place) {
                needed.extend([HOSTS, DRAINS].map(|prefix| named(prefix, &place.host)));
            }
        }
        txn.iter().flat_map(|txn| &txn.compare).for_each(|guard| _ = needed.remove(&guard.key));
        same("the missing guards", needed, BTreeSet::new()).map(|()| (plan, after))
    }

    fn note_commit(&mut self, txn: &TxnRequest, written: Schedule) -> Verdict {
        self.records.schedule = written;
        for (key, value) in writes(txn) {
            match Key::read(key) {
                Some(Key::Placement(place)) => set(&mut self.records.seen_at, place, value.map(|_| self.now)),
                Some(Key::KnownHost(name)) => set(&mut self.records.known_hosts, name.into(), decode(value)?),
                _ => {}
            }
        }
        Ok(())
    }
}

/// The keys that a transaction writes, each with its value unless it is deleted.
pub fn writes(txn: &TxnRequest) -> impl Iterator<Item = (&Bytes, Option<&Bytes>)> {
    txn.success.iter().filter_map(|operation| match operation.request.as_ref()? {
        Request::RequestPut(put) => Some((&put.key, Some(&put.value))),
        Request::RequestDeleteRange(delete) => Some((&delete.key, None)),
        _ => None,
    })
}

fn decode<T: Record>(value: Option<&Bytes>) -> Result<Option<T>, String> {
    value.map(|value| T::decode(value)).transpose()
}

/// Describes how two schedules differ. With `is_vague`, it leaves out why no host fits, since the scheduler does not
/// reword that when another service takes capacity.
fn changes(before: &Schedule, after: &Schedule, is_vague: bool) -> Vec<String> {
    fn of<K: Ord + std::fmt::Debug, V: PartialEq + std::fmt::Debug>(
        old: &BTreeMap<K, V>,
        new: &BTreeMap<K, V>,
    ) -> Vec<String> {
        let keys = BTreeSet::from_iter(old.keys().chain(new.keys())).into_iter();
        keys.filter(|key| old.get(key) != new.get(key)).map(|key| format!("{key:?} = {:?}", new.get(key))).collect()
    }
    let [old, new] = [before, after].map(|schedule| {
        let mut rollouts = schedule.rollouts.clone();
        for rollout in rollouts.values_mut().filter(|_| is_vague) {
            for text in rollout.shortage.iter_mut().chain(rollout.rejected.as_mut().map(|it| &mut it.reason)) {
                text.truncate(text.find("fits:").unwrap_or(text.len()));
            }
        }
        rollouts
    });
    [of(&before.placements, &after.placements), of(&before.last_hosts, &after.last_hosts), of(&old, &new)].concat()
}
