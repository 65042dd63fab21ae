//! A simple model of the store, for the commands that the workloads send. It applies the committed log
//! to produce the true history.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Batch, Entry};
use quorate_state::proto::etcd::alarm_request::AlarmAction;
use quorate_state::proto::etcd::compare::{CompareResult, TargetUnion};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::{Compare, DeleteRangeRequest, PutRequest, TxnRequest};
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{ClockStep, Command};

use super::applied_changes::{AppliedChanges, Change, LEASE_STEP_MAX, covers};
use crate::auth::check::{Rights, Timeline};
use crate::zookeeper::check;
use crate::{LeaseId, Revision};

/// The documented sizes: of an empty store, and of the overhead that each change or lease adds to its key and value.
const EMPTY_BYTES: u64 = 4096;
const OVERHEAD_BYTES: u64 = 64;

fn size_of(kv: &KeyValue) -> u64 {
    (kv.key.len() + kv.value.len()) as u64 + OVERHEAD_BYTES
}

/// Whether any branch of the transaction has a put, also in nested transactions.
fn puts(txn: &TxnRequest) -> bool {
    txn.success.iter().chain(&txn.failure).any(|operation| match &operation.request {
        Some(Request::RequestTxn(nested)) => puts(nested),
        request => matches!(request, Some(Request::RequestPut(_))),
    })
}

struct Lease {
    ttl_ms: u64,
    renewal: u64,
    deadline_ms: Option<u64>,
}

#[derive(Default)]
struct Model {
    applied_changes: AppliedChanges,
    rights: Rights,
    timeline: Timeline,
    znodes: check::model::Timeline,
    keys: BTreeMap<Bytes, KeyValue>,
    leases: BTreeMap<LeaseId, Lease>,
    renewals: u64,
    clock_ms: u64,
    compacted: Revision,
    history_bytes: u64,
    out_of_space: bool,
    alarm_raised_by_hand: bool,
    /// The changes of the revision that is being built.
    written: Vec<KeyValue>,
    now: Duration,
}

pub fn truth_of(log: &[(Entry, Duration)]) -> (AppliedChanges, check::model::Timeline) {
    let model = replay(log);
    (model.applied_changes, model.znodes)
}

pub fn rights_of(log: &[(Entry, Duration)]) -> Timeline {
    replay(log).timeline
}

fn replay(log: &[(Entry, Duration)]) -> Model {
    let mut model = Model::default();
    for (entry, applied_at) in log {
        let Some(Payload::Batch(batch)) = &entry.payload else { continue };
        model.now = *applied_at;
        for command in Batch::decode(batch.clone()).expect("members propose sound batches").commands {
            let (length, command) = (command.len() as u64, Command::decode(command).expect("and sound commands"));
            let action = command.action.expect("with an action");
            if model.rights.allows(command.caller.as_ref(), &action)
                && model.fits_quota(&action, length, command.quota_bytes)
            {
                let fails = model.fails(&action);
                model.apply(action);
                model.commit();
                model.out_of_space &= fails || model.size() >= command.quota_bytes / 5 * 4;
            }
        }
    }
    model
}

impl Model {
    /// Updates the NOSPACE alarm, and returns whether the command may be applied. The alarm is raised when a command
    /// would exceed the quota, and cleared below four fifths of it. Each command carries its own quota, which is
    /// checked before a command that adds data, and after any command that succeeds.
    fn fits_quota(&mut self, action: &Action, length: u64, quota_bytes: u64) -> bool {
        let size = self.size();
        let grows =
            matches!(action, Action::Put(_) | Action::LeaseGrant(_)) || matches!(action, Action::Txn(txn) if puts(txn));
        self.out_of_space &= !grows || size >= quota_bytes / 5 * 4;
        self.out_of_space |= grows && size + length > quota_bytes;
        !(grows && (self.out_of_space || self.alarm_raised_by_hand))
    }

    fn size(&self) -> u64 {
        EMPTY_BYTES + self.history_bytes + self.leases.len() as u64 * OVERHEAD_BYTES
    }

    /// Whether the action fails. Only actions that add no data are considered.
    fn fails(&self, action: &Action) -> bool {
        match action {
            Action::Compact(compaction) => {
                !(self.compacted + 1..=self.applied_changes.revision()).contains(&compaction.revision)
            }
            Action::LeaseRevoke(revoke) => !self.leases.contains_key(&revoke.id),
            _ => false,
        }
    }

    fn compact(&mut self, revision: Revision) {
        if revision > self.compacted && revision <= self.applied_changes.revision() {
            let kvs = self.applied_changes.changes().flat_map(|(_, change)| &change.kvs);
            let kept =
                kvs.filter(|&kv| kv.mod_revision > revision || self.applied_changes.get(&kv.key, revision) == Some(kv));
            (self.history_bytes, self.compacted) = (kept.map(size_of).sum(), revision);
        }
    }

    fn apply(&mut self, action: Action) {
        match action {
            Action::Compact(compaction) => self.compact(compaction.revision),
            Action::Put(put) if put.lease == 0 || self.leases.contains_key(&put.lease) => self.put(&put),
            Action::DeleteRange(delete) => self.delete_range(&delete),
            Action::Txn(txn) => self.txn(&txn),
            Action::LeaseGrant(grant) if !self.leases.contains_key(&grant.id) => {
                self.leases.insert(grant.id, Lease { ttl_ms: grant.ttl as u64 * 1000, renewal: 0, deadline_ms: None });
                self.renew(grant.id);
            }
            Action::Alarm(alarm) if alarm.action() != AlarmAction::Get => {
                self.alarm_raised_by_hand = alarm.action() == AlarmAction::Activate;
            }
            Action::Auth(auth) => {
                self.rights.change(auth.change.expect("a change is named"));
                self.timeline.0.push((self.applied_changes.revision(), self.rights.clone()));
            }
            // Simulated wall clocks are never behind the revision, so the clock alone decides where it skips to.
            Action::Skip(skip) => self.applied_changes.skip_to(skip.wall_clock_ms as Revision * 1000),
            Action::LeaseRenew(renew) => self.renew(renew.id),
            Action::LeaseRevoke(revoke) => self.revoke(revoke.id),
            Action::ClockStep(step) => {
                self.step(step);
                self.znodes.step(step, self.now);
            }
            // No plan has both znodes and a reachable quota, so only an alarm raised by hand refuses znode writes.
            Action::Znodes(command) => self.znodes.apply(command, !self.alarm_raised_by_hand, self.now),
            _ => {}
        }
    }

    fn next_revision(&self) -> Revision {
        self.applied_changes.revision() + 1
    }

    fn commit(&mut self) {
        if !self.written.is_empty() {
            self.history_bytes += self.written.iter().map(size_of).sum::<u64>();
            self.applied_changes.push(Change { kvs: std::mem::take(&mut self.written), known_at: self.now });
        }
    }

    fn put(&mut self, put: &PutRequest) {
        let (old, revision) = (self.keys.get(&put.key), self.next_revision());
        let kv = KeyValue {
            key: put.key.clone(),
            create_revision: old.map_or(revision, |old| old.create_revision),
            mod_revision: revision,
            version: old.map_or(1, |old| old.version + 1),
            value: put.value.clone(),
            lease: put.lease,
        };
        self.keys.insert(put.key.clone(), kv.clone());
        self.written.push(kv);
    }

    fn delete_range(&mut self, delete: &DeleteRangeRequest) {
        self.delete(|kv| covers(&delete.key, &delete.range_end, &kv.key));
    }

    fn delete(&mut self, doomed: impl Fn(&KeyValue) -> bool) {
        let mod_revision = self.next_revision();
        let deleted = self.keys.extract_if(.., |_, kv| doomed(kv));
        self.written.extend(deleted.map(|(key, _)| KeyValue { key, mod_revision, ..KeyValue::default() }));
    }

    fn txn(&mut self, txn: &TxnRequest) {
        let holds = txn.compare.iter().all(|compare| self.holds(compare));
        let branch = if holds { &txn.success } else { &txn.failure };
        let lacks_lease = |put: &PutRequest| put.lease != 0 && !self.leases.contains_key(&put.lease);
        if branch.iter().any(|step| matches!(&step.request, Some(Request::RequestPut(put)) if lacks_lease(put))) {
            return;
        }
        for operation in branch {
            match &operation.request {
                Some(Request::RequestPut(put)) => self.put(put),
                Some(Request::RequestDeleteRange(delete)) => self.delete_range(delete),
                // The workloads nest a transaction only as a branch's sole step, so its comparisons see
                // no earlier write.
                Some(Request::RequestTxn(nested)) => self.txn(nested),
                _ => {}
            }
        }
    }

    fn holds(&self, compare: &Compare) -> bool {
        let holds_for = |kv: &KeyValue| match (compare.result(), &compare.target_union) {
            (CompareResult::Equal, Some(TargetUnion::Value(value))) => kv.version > 0 && kv.value == value,
            (CompareResult::Equal, Some(TargetUnion::Version(version))) => kv.version == *version,
            (CompareResult::Equal, Some(TargetUnion::ModRevision(revision))) => kv.mod_revision == *revision,
            (CompareResult::Greater, Some(TargetUnion::CreateRevision(revision))) => kv.create_revision > *revision,
            _ => unreachable!("no workload makes this comparison"),
        };
        let mut kvs = self.keys.values().filter(|kv| covers(&compare.key, &compare.range_end, &kv.key)).peekable();
        if kvs.peek().is_some() { kvs.all(holds_for) } else { holds_for(&KeyValue::default()) }
    }

    fn renew(&mut self, id: LeaseId) {
        if let Some(lease) = self.leases.get_mut(&id) {
            self.renewals += 1;
            (lease.renewal, lease.deadline_ms) = (self.renewals, None);
        }
    }

    fn revoke(&mut self, id: LeaseId) {
        self.leases.remove(&id);
        self.delete(|kv| kv.lease == id);
        self.commit();
    }

    fn step(&mut self, step: ClockStep) {
        self.clock_ms += step.elapsed_ms.min(LEASE_STEP_MAX.as_millis() as u64);
        for lease in self.leases.values_mut().filter(|lease| lease.renewal <= step.renewals_seen) {
            lease.deadline_ms.get_or_insert(self.clock_ms + lease.ttl_ms);
        }
        let deadlines = self.leases.iter().filter_map(|(&id, lease)| Some((lease.deadline_ms?, id)));
        let mut overdue: Vec<_> = deadlines.filter(|&(deadline_ms, _)| deadline_ms < self.clock_ms).collect();
        overdue.sort_unstable();
        overdue.into_iter().for_each(|(_, id)| self.revoke(id));
    }
}
