//! The scheduler, which decides what runs where.
//! It is fed every change to the [keys](super::keys), and answers with transactions.
//!
//! Only the changes that it is fed alter its state. Planning applies its writes to the state and then undoes them, so a
//! transaction that fails is simply planned again. The work is incremental: only the instances that a change has
//! touched are reconciled.

mod batch;
mod hosts;
mod id_ranges;
mod instance_sets;
mod pass;
mod placing;
mod rollout;
mod selection;
mod service;
pub mod sorting;
#[cfg(test)]
#[cfg(feature = "member")]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;

use self::batch::{Batch, Undo};
use self::hosts::Hosts;
use self::pass::Pass;
use self::service::{Declared, Placed, ServiceState};
use super::keys;
use super::keys::{KNOWN_HOSTS, Key, Name, PlacementId};
use super::records::{Host, LastHost, Placement, Record, Report, Rollout};
use crate::Revision;
use crate::proto::etcd::TxnRequest;
use crate::proto::mvcc::KeyValue;

#[derive(Default)]
pub struct Scheduler {
    hosts: Hosts,
    services: BTreeMap<Name, ServiceState>,
    is_locked: bool,
    fence: Revision,
    /// The latest store revision that the scheduler has been fed.
    revision: Revision,
    dirty: BTreeSet<Name>,
    /// The services that wait for capacity on some host.
    waiting_for_capacity: BTreeSet<Name>,
    /// When to reconcile a service again, and which of its instances, if any.
    timers: BTreeSet<(Duration, Name, Option<u32>)>,
    /// Writes outside any service's plan: copies of host records, and repairs of scheduler keys that are unreadable.
    pending_writes: BTreeMap<Bytes, Option<Bytes>>,
    pub cluster_version: u32,
    /// How many times an instance has been reconciled. It measures the scheduler's work.
    pub visits: u64,
}

impl Scheduler {
    /// Feeds in the existing keys at first, and after that each change. A deletion has version zero. `now` must be read
    /// after `kvs` has been received.
    pub fn handle_changes(&mut self, kvs: &[KeyValue], now: Duration) {
        for kv in kvs {
            self.revision = self.revision.max(kv.mod_revision());
            self.pending_writes.remove(&kv.key);
            Key::read(&kv.key).into_iter().for_each(|key| self.handle_change(key, kv, now));
        }
    }

    /// Notes the store's revision. New fencing tokens are above it, and so above any that a restore has lost.
    pub fn handle_revision(&mut self, revision: Revision) {
        self.revision = self.revision.max(revision);
    }

    fn handle_change(&mut self, key: Key, kv: &KeyValue, now: Duration) {
        let value = (kv.version > 0).then_some(&kv.value[..]);
        let revision = if kv.version > 0 { kv.mod_revision() } else { Revision(0) };
        match key {
            Key::Fence => self.fence = revision,
            Key::Lock => {
                self.is_locked = value.is_some();
                self.dirty.extend(self.services.keys().cloned());
                self.services.values_mut().for_each(|service| service.dirty.append(&mut service.stranded));
            }
            Key::Service(name) => self.service(&name.into()).declare(Declared::read(name, kv), revision),
            Key::Rollout(name) => match value.map(Rollout::decode).transpose() {
                Ok(rollout) => _ = self.service(&name.into()).set_rollout(rollout),
                Err(_) => {
                    let last = self.service(&name.into()).rollout.as_ref().map(Record::encode);
                    self.pending_writes.insert(kv.key.to_vec().into(), last);
                }
            },
            Key::Placement(placement_id) => match value.map(Placement::decode).transpose() {
                Ok(placement) => {
                    self.set_placement(placement_id, placement.map(|placement| Placed { placement, seen_at: now }))
                }
                Err(_) => {
                    let last = self
                        .service(&placement_id.service)
                        .placements
                        .get(&placement_id)
                        .map(|last| last.placement.encode());
                    self.pending_writes.insert(kv.key.to_vec().into(), last);
                }
            },
            Key::Report(placement_id) => {
                let report = value.and_then(|value| Report::decode(value).ok());
                self.service(&placement_id.service).set_report(placement_id, report);
            }
            Key::Host(name) => {
                let record = value.and_then(|value| Host::decode(value).ok());
                let placement_ids = self.hosts.set_record(&name.into(), record, revision);
                self.mark_dirty(placement_ids);
                self.keep_known(name);
            }
            Key::KnownHost(name) => {
                self.hosts.set_known(&name.into(), value.and_then(|value| Host::decode(value).ok()));
                self.keep_known(name);
            }
            Key::LastHost(name, id) => {
                self.service(&name.into()).set_last_host(id, value.and_then(|value| LastHost::decode(value).ok()));
            }
            Key::Drain(name) => {
                let placement_ids = self.hosts.set_drained(&name.into(), value.is_some());
                self.mark_dirty(placement_ids);
            }
        }
    }

    fn keep_known(&mut self, name: &str) {
        let (Some(host), key) = (self.hosts.get(&name.into()), keys::named(KNOWN_HOSTS, name)) else { return };
        match &host.record {
            Some(_) if host.record == host.known => _ = self.pending_writes.remove(&key),
            Some(record) => _ = self.pending_writes.insert(key, Some(record.encode())),
            None => {}
        }
    }

    fn service(&mut self, name: &Name) -> &mut ServiceState {
        self.dirty.insert(name.clone());
        self.services.entry(name.clone()).or_insert_with(|| ServiceState::new(name.clone()))
    }

    fn set_placement(&mut self, placement_id: PlacementId, placed: Option<Placed>) {
        self.service(&placement_id.service);
        let service = self.services.get_mut(&placement_id.service).expect("it has just been made");
        service.set_placement(&mut self.hosts, placement_id, placed);
    }

    fn mark_dirty(&mut self, placement_ids: Vec<PlacementId>) {
        placement_ids
            .into_iter()
            .for_each(|placement_id| _ = self.service(&placement_id.service).dirty.insert(placement_id.id));
    }

    /// The revision of the last transaction by any scheduler, among the changes that this one has been fed.
    pub fn fence(&self) -> Revision {
        self.fence
    }

    pub fn next_timeout(&self) -> Option<Duration> {
        self.timers.first().map(|timer| timer.0)
    }

    /// Plans the next transaction. `None` means that there is nothing to do until the next change or timeout.
    pub fn plan(&mut self, now: Duration) -> Option<TxnRequest> {
        while self.next_timeout().is_some_and(|due| due <= now) {
            let (_, name, id) = self.timers.pop_first()?;
            self.service(&name).dirty.extend(id);
        }
        let mut batch = Batch::new(self.fence, &self.pending_writes);
        while !batch.is_full() {
            if self.hosts.take_capacity_freed() {
                self.dirty.append(&mut self.waiting_for_capacity);
            }
            let Some(name) = self.dirty.pop_first() else { break };
            self.reconcile(name, &mut batch, now);
        }
        let (txn, undos) = batch.finish();
        for undo in undos.into_iter().rev() {
            match undo {
                Undo::Placement(placement_id, placed) => self.set_placement(placement_id, placed),
                Undo::Rollout(name, rollout) => _ = self.service(&name).set_rollout(rollout.map(|rollout| *rollout)),
                Undo::LastHost(name, id, last) => _ = self.service(&name).set_last_host(id, last),
            }
        }
        txn
    }

    fn reconcile(&mut self, name: Name, batch: &mut Batch, now: Duration) {
        let Self { hosts, services, timers, visits, is_locked, .. } = self;
        let Some(service) = services.get_mut(&name) else { return };
        let (is_locked, token, cluster_version) = (*is_locked, self.revision + 1, self.cluster_version);
        Pass { service, hosts, batch, timers, visits, is_locked, token, cluster_version, now, update_shortage: None }
            .run();
        if service.rollout.as_ref().is_some_and(|rollout| rollout.shortage.is_some()) {
            self.waiting_for_capacity.insert(name.clone());
        }
        if batch.is_full() {
            self.dirty.insert(name);
        } else if service.is_gone() {
            services.remove(&name);
        }
    }
}
