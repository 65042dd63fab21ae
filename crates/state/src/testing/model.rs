//! A reference model of the store, as plain as possible: a whole map for every revision, and nothing ever dropped. It
//! shares no logic with the real store, and takes only requests that pass validation.

use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use prost::Message;

use super::requests::names;
use crate::command::Response;
use crate::error::ApiError;
use crate::proto::etcd::alarm_request::AlarmAction;
use crate::proto::etcd::compare::{CompareResult, CompareTarget, TargetUnion};
use crate::proto::etcd::range_request::{SortOrder, SortTarget};
use crate::proto::etcd::request_op::Request;
use crate::proto::etcd::response_op::Response as Answer;
use crate::proto::etcd::*;
use crate::proto::mvcc::KeyValue;
use crate::proto::store::command::Action;
use crate::proto::store::{ClockStep, Command};

type Keys = BTreeMap<Bytes, KeyValue>;

#[derive(Clone)]
pub struct Lease {
    pub ttl: i64,
    renewal: u64,
    /// The time that the lease has left, or `None` until a clock step has seen the latest renewal.
    pub left_ms: Option<i64>,
}

#[derive(Clone)]
pub struct Model {
    /// The keys at each revision, from revision 1 on.
    states: Vec<Rc<Keys>>,
    /// Every change in order. A deletion has only a key and a revision.
    pub changes: Vec<KeyValue>,
    pub compacted: i64,
    pub leases: BTreeMap<i64, Lease>,
    renewals: u64,
    /// The raised alarms, each with whether a request raised it.
    alarms: BTreeMap<(AlarmType, u64), bool>,
}

impl Default for Model {
    fn default() -> Self {
        let (changes, leases, alarms) = Default::default();
        Self { states: vec![Rc::default()], changes, compacted: -1, leases, renewals: 0, alarms }
    }
}

pub fn weight(kv: &KeyValue) -> usize {
    kv.key.len() + kv.value.len() + 64
}

impl Model {
    pub fn revision(&self) -> i64 {
        self.states.len() as i64
    }

    pub fn at(&self, revision: i64) -> &Keys {
        &self.states[revision as usize - 1]
    }

    pub fn keys_of(&self, lease: i64) -> Vec<Bytes> {
        self.at(self.revision()).values().filter(|kv| kv.lease == lease).map(|kv| kv.key.clone()).collect()
    }

    /// The size that counts against the quota: the keys at the compaction point, every change since, and the leases.
    pub fn size_bytes(&self) -> u64 {
        let since = self.changes.iter().filter(|kv| kv.mod_revision > self.compacted);
        let history: usize = self.at(self.compacted.max(1)).values().chain(since).map(weight).sum();
        (4096 + history + 64 * self.leases.len()) as u64
    }

    pub fn alarms(&self, kind: AlarmType) -> Vec<AlarmMember> {
        let all = self.alarms.keys().map(|&(kind, member_id)| AlarmMember { member_id, alarm: kind as i32 });
        all.filter(|alarm| kind == AlarmType::None || alarm.alarm() == kind).collect()
    }

    pub fn apply(&mut self, command: &Command) -> Result<Response, ApiError> {
        let action = command.action.as_ref().unwrap();
        let exempt = matches!(action, Action::Alarm(_) | Action::LeaseRenew(_) | Action::ClockStep(_));
        if !exempt && !self.alarms(AlarmType::Corrupt).is_empty() {
            return Err(ApiError::Corrupt);
        }
        if matches!(action, Action::Put(_) | Action::LeaseGrant(_)) || matches!(action, Action::Txn(txn) if puts(txn)) {
            self.clear_quota_alarms(command.quota_bytes);
            if self.size_bytes() + command.encoded_len() as u64 > command.quota_bytes {
                self.alarms.entry((AlarmType::Nospace, command.proposer)).or_default();
            }
            if !self.alarms(AlarmType::Nospace).is_empty() {
                return Err(ApiError::NoSpace);
            }
        }
        let mut attempt = self.clone();
        let response = attempt.perform(action)?;
        *self = attempt;
        self.clear_quota_alarms(command.quota_bytes);
        Ok(response)
    }

    pub fn range(&self, request: &RangeRequest) -> Result<RangeResponse, ApiError> {
        let revision = if request.revision > 0 { request.revision } else { self.revision() };
        if revision > self.revision() {
            return Err(ApiError::FutureRevision);
        } else if revision < self.compacted {
            return Err(ApiError::Compacted);
        }
        let mut kvs = self.named(revision, &request.key, &request.range_end);
        let count = kvs.len() as i64;
        let limit = if request.limit > 0 { request.limit as usize } else { kvs.len() };
        let floors = [request.min_mod_revision, request.min_create_revision];
        let ceilings = [request.max_mod_revision, request.max_create_revision];
        if request.sort_order() == SortOrder::None && floors == [0; 2] && ceilings == [0; 2] {
            kvs.truncate(limit + 1);
        }
        kvs.retain(|kv| {
            let revisions = [kv.mod_revision, kv.create_revision];
            (0..2).all(|at| revisions[at] >= floors[at] && (ceilings[at] == 0 || revisions[at] <= ceilings[at]))
        });
        let rank = |kv: &KeyValue| match request.sort_target() {
            SortTarget::Key => (0, kv.key.clone()),
            SortTarget::Value => (0, kv.value.clone()),
            SortTarget::Version => (kv.version, Bytes::new()),
            SortTarget::Create => (kv.create_revision, Bytes::new()),
            SortTarget::Mod => (kv.mod_revision, Bytes::new()),
        };
        match request.sort_order() {
            SortOrder::Descend => kvs.sort_by_key(|kv| std::cmp::Reverse(rank(kv))),
            _ => kvs.sort_by_key(rank),
        }
        kvs.retain(|_| !request.count_only);
        let more = kvs.len() > limit;
        kvs.truncate(limit);
        kvs.iter_mut().filter(|_| request.keys_only).for_each(|kv| kv.value.clear());
        Ok(RangeResponse { header: self.header(), kvs, more, count })
    }

    fn header(&self) -> Option<ResponseHeader> {
        Some(ResponseHeader { revision: self.revision(), ..Default::default() })
    }

    fn named(&self, revision: i64, key: &[u8], range_end: &[u8]) -> Vec<KeyValue> {
        self.at(revision).values().filter(|kv| names(key, range_end, &kv.key)).cloned().collect()
    }

    fn clear_quota_alarms(&mut self, quota_bytes: u64) {
        if self.size_bytes() < quota_bytes / 5 * 4 {
            self.alarms.retain(|_, by_hand| *by_hand);
        }
    }

    fn perform(&mut self, action: &Action) -> Result<Response, ApiError> {
        let before = self.revision();
        Ok(match action {
            Action::Put(put) if put.lease != 0 && !self.leases.contains_key(&put.lease) => {
                Err(ApiError::LeaseNotFound)?
            }
            Action::Put(put) => Response::Put(self.put(put, before + 1)?),
            Action::DeleteRange(delete) => Response::DeleteRange(self.delete(delete, before + 1)),
            Action::Txn(txn) => {
                let mut bad_read = None;
                let response = self.txn(txn, before, &mut bad_read)?;
                bad_read.map_or(Ok(()), Err)?;
                Response::Txn(TxnResponse { header: self.header(), ..response })
            }
            Action::Compact(compaction) if compaction.revision <= self.compacted => Err(ApiError::Compacted)?,
            Action::Compact(compaction) if compaction.revision > before => Err(ApiError::FutureRevision)?,
            Action::Compact(compaction) => {
                self.compacted = compaction.revision;
                Response::Compact(CompactionResponse { header: self.header() })
            }
            Action::LeaseGrant(grant) if grant.id == 0 => Err(ApiError::LeaseNotFound)?,
            Action::LeaseGrant(grant) if grant.ttl > 9_000_000_000 => Err(ApiError::LeaseTtlTooLarge)?,
            Action::LeaseGrant(grant) if self.leases.contains_key(&grant.id) => Err(ApiError::LeaseExists)?,
            &Action::LeaseGrant(LeaseGrantRequest { id, ttl }) => {
                let ttl = self.restart_lease(id, ttl.max(1));
                Response::LeaseGrant(LeaseGrantResponse { header: self.header(), id, ttl, error: String::new() })
            }
            Action::LeaseRevoke(revoke) if !self.leases.contains_key(&revoke.id) => Err(ApiError::LeaseNotFound)?,
            Action::LeaseRevoke(revoke) => {
                self.end_lease(revoke.id);
                Response::LeaseRevoke(LeaseRevokeResponse { header: self.header() })
            }
            &Action::LeaseRenew(LeaseKeepAliveRequest { id }) => {
                let ttl = self.leases.get(&id).map(|lease| lease.ttl).map_or(0, |ttl| self.restart_lease(id, ttl));
                Response::LeaseRenew(LeaseKeepAliveResponse { header: self.header(), id, ttl })
            }
            Action::ClockStep(step) => {
                self.step(step);
                Response::Done
            }
            Action::Alarm(alarm) => Response::Alarm(AlarmResponse { header: self.header(), alarms: self.alarm(alarm) }),
            _ => unreachable!("no generated request is of another kind"),
        })
    }

    fn change(&mut self, kv: KeyValue) {
        if kv.mod_revision > self.revision() {
            self.states.push(self.states.last().unwrap().clone());
        }
        let keys = Rc::make_mut(self.states.last_mut().unwrap());
        match kv.version {
            0 => keys.remove(&kv.key),
            _ => keys.insert(kv.key.clone(), kv.clone()),
        };
        self.changes.push(kv);
    }

    fn put(&mut self, put: &PutRequest, revision: i64) -> Result<PutResponse, ApiError> {
        let old = self.at(self.revision()).get(&put.key).cloned();
        if old.is_none() && (put.ignore_value || put.ignore_lease) {
            return Err(ApiError::KeyNotFound);
        } else if put.lease != 0 && !self.leases.contains_key(&put.lease) {
            return Err(ApiError::LeaseNotFound);
        }
        let fresh = KeyValue { key: put.key.clone(), create_revision: revision, ..Default::default() };
        let mut kv = old.clone().unwrap_or(fresh);
        (kv.mod_revision, kv.version) = (revision, kv.version + 1);
        if !put.ignore_value {
            kv.value = put.value.clone();
        }
        if !put.ignore_lease {
            kv.lease = put.lease;
        }
        self.change(kv);
        Ok(PutResponse { header: self.header(), prev_kv: old.filter(|_| put.prev_kv) })
    }

    fn delete(&mut self, delete: &DeleteRangeRequest, mod_revision: i64) -> DeleteRangeResponse {
        let old = self.named(self.revision(), &delete.key, &delete.range_end);
        old.iter().for_each(|kv| self.change(KeyValue { key: kv.key.clone(), mod_revision, ..Default::default() }));
        let deleted = old.len() as i64;
        DeleteRangeResponse { header: self.header(), deleted, prev_kvs: if delete.prev_kv { old } else { Vec::new() } }
    }

    /// Runs a transaction. A read's error is set aside in `bad_read`, since a put's error wins wherever each stands.
    fn txn(&mut self, txn: &TxnRequest, before: i64, bad_read: &mut Option<ApiError>) -> Result<TxnResponse, ApiError> {
        let succeeded = txn.compare.iter().all(|compare| self.holds(compare, before));
        let mut responses = Vec::new();
        for op in if succeeded { &txn.success } else { &txn.failure } {
            let response = match op.request.as_ref().unwrap() {
                Request::RequestPut(put) => Answer::ResponsePut(self.put(put, before + 1)?),
                Request::RequestDeleteRange(delete) => Answer::ResponseDeleteRange(self.delete(delete, before + 1)),
                Request::RequestTxn(nested) => Answer::ResponseTxn(self.txn(nested, before, bad_read)?),
                Request::RequestRange(range) => {
                    if range.revision > before {
                        bad_read.get_or_insert(ApiError::FutureRevision);
                    } else if range.revision != 0 && range.revision < self.compacted {
                        bad_read.get_or_insert(ApiError::Compacted);
                    }
                    Answer::ResponseRange(self.range(range).unwrap_or_default())
                }
            };
            responses.push(ResponseOp { response: Some(response) });
        }
        Ok(TxnResponse { header: Some(Default::default()), succeeded, responses })
    }

    fn holds(&self, compare: &Compare, revision: i64) -> bool {
        let mut kvs = self.named(revision, &compare.key, &compare.range_end);
        if kvs.is_empty() && compare.target() == CompareTarget::Value {
            return false;
        }
        kvs.resize(kvs.len().max(1), KeyValue::default());
        let mut operand = KeyValue::default();
        match compare.target_union.clone().unwrap() {
            TargetUnion::Version(version) => operand.version = version,
            TargetUnion::CreateRevision(revision) => operand.create_revision = revision,
            TargetUnion::ModRevision(revision) => operand.mod_revision = revision,
            TargetUnion::Value(value) => operand.value = value,
            TargetUnion::Lease(lease) => operand.lease = lease,
        }
        let field = |kv: &KeyValue| match compare.target() {
            CompareTarget::Version => (kv.version, Bytes::new()),
            CompareTarget::Create => (kv.create_revision, Bytes::new()),
            CompareTarget::Mod => (kv.mod_revision, Bytes::new()),
            CompareTarget::Value => (0, kv.value.clone()),
            CompareTarget::Lease => (kv.lease, Bytes::new()),
        };
        kvs.iter().all(|kv| match compare.result() {
            CompareResult::Equal => field(kv) == field(&operand),
            CompareResult::Greater => field(kv) > field(&operand),
            CompareResult::Less => field(kv) < field(&operand),
            CompareResult::NotEqual => field(kv) != field(&operand),
        })
    }

    fn restart_lease(&mut self, id: i64, ttl: i64) -> i64 {
        self.renewals += 1;
        self.leases.insert(id, Lease { ttl, renewal: self.renewals, left_ms: None });
        ttl
    }

    fn end_lease(&mut self, id: i64) {
        self.leases.remove(&id);
        let mod_revision = self.revision() + 1;
        self.keys_of(id).into_iter().for_each(|key| self.change(KeyValue { key, mod_revision, ..Default::default() }));
    }

    fn step(&mut self, step: &ClockStep) {
        let mut ended = Vec::new();
        for (&id, lease) in &mut self.leases {
            lease.left_ms = match lease.left_ms {
                Some(left_ms) => Some(left_ms - step.elapsed_ms.min(500) as i64),
                None => (lease.renewal <= step.renewals_seen).then_some(lease.ttl * 1000),
            };
            ended.extend(lease.left_ms.filter(|&left_ms| left_ms < 0).map(|left_ms| (left_ms, id)));
        }
        ended.sort();
        ended.into_iter().for_each(|(_, id)| self.end_lease(id));
    }

    fn alarm(&mut self, request: &AlarmRequest) -> Vec<AlarmMember> {
        match (request.action(), request.alarm()) {
            (AlarmAction::Get, kind) => return self.alarms(kind),
            (_, AlarmType::None) => return Vec::new(),
            (AlarmAction::Activate, kind) => self.alarms.insert((kind, request.member_id), true),
            (AlarmAction::Deactivate, kind) => self.alarms.remove(&(kind, request.member_id)),
        };
        vec![AlarmMember { member_id: request.member_id, alarm: request.alarm }]
    }
}

fn puts(txn: &TxnRequest) -> bool {
    txn.success.iter().chain(&txn.failure).any(|op| match &op.request {
        Some(Request::RequestTxn(nested)) => puts(nested),
        other => matches!(other, Some(Request::RequestPut(_))),
    })
}
