//! What etcd's requests do to the keys, in terms of their true history.

use std::cmp::Ordering;

use bytes::Bytes;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::compare::{CompareResult, CompareTarget, TargetUnion};
use quorate_state::proto::etcd::range_request::{SortOrder, SortTarget};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::response_op::Response;
use quorate_state::proto::etcd::*;
use quorate_state::proto::mvcc::KeyValue;

use super::State;
use crate::check::applied_changes::{AppliedChanges, covers};

/// The keys in one state, with the writes of a revision that is being built on it.
pub struct Draft<'a> {
    state: &'a State,
    history: &'a AppliedChanges,
    pub written: Vec<KeyValue>,
    /// The error of a transaction's first read at a bad revision. A put's error comes first, wherever each stands.
    bad_read: Option<ApiError>,
}

impl<'a> Draft<'a> {
    pub fn new(state: &'a State, history: &'a AppliedChanges) -> Self {
        Self { state, history, written: Vec::new(), bad_read: None }
    }

    pub fn range(&self, request: &RangeRequest) -> Result<RangeResponse, ApiError> {
        let mut kvs = match request.revision {
            ..=0 => self.current(&request.key, &request.range_end),
            future if future > self.state.revision => return Err(ApiError::FutureRevision),
            lost if self.state.is_compacted(lost) => return Err(ApiError::Compacted),
            past => self.history.range(&request.key, &request.range_end, past),
        };
        let (count, limit) = (kvs.len() as i64, usize::try_from(request.limit).ok().filter(|&limit| limit > 0));
        let bounds = |kv: &KeyValue| {
            [
                (kv.mod_revision, request.min_mod_revision, request.max_mod_revision),
                (kv.create_revision, request.min_create_revision, request.max_create_revision),
            ]
        };
        // As in etcd, a sort target without an order sorts only the first keys, unless there is a filter.
        let is_unfiltered = bounds(&KeyValue::default()) == [(0, 0, 0); 2];
        if let Some(limit) = limit.filter(|_| request.sort_order() == SortOrder::None && is_unfiltered) {
            kvs.truncate(limit + 1);
        }
        let is_within = |(revision, min, max)| revision >= min && (max == 0 || revision <= max);
        kvs.retain(|kv| !request.count_only && bounds(kv).into_iter().all(is_within));
        kvs.sort_by(|one, other| {
            let order = match request.sort_target() {
                SortTarget::Key => one.key.cmp(&other.key),
                SortTarget::Version => one.version.cmp(&other.version),
                SortTarget::Create => one.create_revision.cmp(&other.create_revision),
                SortTarget::Mod => one.mod_revision.cmp(&other.mod_revision),
                SortTarget::Value => one.value.cmp(&other.value),
            };
            if request.sort_order() == SortOrder::Descend { order.reverse() } else { order }
        });
        let more = limit.is_some_and(|limit| kvs.drain(limit.min(kvs.len())..).len() > 0);
        if request.keys_only {
            kvs.iter_mut().for_each(|kv| kv.value = Bytes::new());
        }
        Ok(RangeResponse { header: self.header(), kvs, more, count })
    }

    /// A put outside a transaction, which looks for its lease before its key.
    pub fn put_alone(&mut self, put: &PutRequest) -> Result<PutResponse, ApiError> {
        self.check_lease(put)?;
        self.put(put)
    }

    pub fn delete(&mut self, delete: &DeleteRangeRequest) -> DeleteRangeResponse {
        let mut prev_kvs = self.current(&delete.key, &delete.range_end);
        let deleted = prev_kvs.len() as i64;
        prev_kvs.iter().for_each(|kv| self.delete_key(kv.key.clone()));
        prev_kvs.retain(|_| delete.prev_kv);
        DeleteRangeResponse { header: self.header(), deleted, prev_kvs }
    }

    pub fn delete_key(&mut self, key: Bytes) {
        self.written.push(KeyValue { key, mod_revision: self.state.revision + 1, ..KeyValue::default() });
    }

    pub fn txn(&mut self, txn: &TxnRequest) -> Result<TxnResponse, ApiError> {
        let response = self.run_branch(txn)?;
        self.bad_read.take().map_or(Ok(response), Err)
    }

    fn run_branch(&mut self, txn: &TxnRequest) -> Result<TxnResponse, ApiError> {
        let succeeded = txn.compare.iter().all(|compare| self.holds(compare));
        let mut responses = Vec::new();
        for request in (if succeeded { &txn.success } else { &txn.failure }).iter().flat_map(|step| &step.request) {
            let response = match request {
                Request::RequestPut(put) => Response::ResponsePut(self.put(put)?),
                Request::RequestDeleteRange(delete) => Response::ResponseDeleteRange(self.delete(delete)),
                Request::RequestTxn(nested) => Response::ResponseTxn(self.run_branch(nested)?),
                Request::RequestRange(range) => {
                    // As in etcd, a negative revision can be compacted here, though not outside a transaction.
                    let is_lost = range.revision < self.state.compacted.min(0);
                    let read = if is_lost { Err(ApiError::Compacted) } else { self.range(range) };
                    Response::ResponseRange(
                        read.map_err(|error| self.bad_read.get_or_insert(error)).unwrap_or_default(),
                    )
                }
            };
            responses.push(ResponseOp { response: Some(response) });
        }
        Ok(TxnResponse { header: Some(ResponseHeader::default()), succeeded, responses })
    }

    fn put(&mut self, put: &PutRequest) -> Result<PutResponse, ApiError> {
        let (old, revision) = (self.current(&put.key, &[]).pop(), self.state.revision + 1);
        let kept = |keeps: bool| old.as_ref().filter(|_| keeps);
        if old.is_none() && (put.ignore_value || put.ignore_lease) {
            return Err(ApiError::KeyNotFound);
        }
        self.check_lease(put)?;
        self.written.push(KeyValue {
            key: put.key.clone(),
            create_revision: old.as_ref().map_or(revision, |old| old.create_revision),
            mod_revision: revision,
            version: old.as_ref().map_or(1, |old| old.version + 1),
            value: kept(put.ignore_value).map_or(&put.value, |old| &old.value).clone(),
            lease: kept(put.ignore_lease).map_or(put.lease, |old| old.lease),
        });
        Ok(PutResponse { header: self.header(), prev_kv: kept(put.prev_kv).cloned() })
    }

    fn check_lease(&self, put: &PutRequest) -> Result<(), ApiError> {
        (put.lease == 0 || self.state.leases.contains_key(&put.lease)).then_some(()).ok_or(ApiError::LeaseNotFound)
    }

    /// Whether a comparison holds for all its keys as they were before the transaction. An operand of another kind than
    /// the target counts as zero, and so does a missing key, except that it has no value to compare. As in etcd, an
    /// unknown target is equal to anything, and an unknown result always holds.
    fn holds(&self, compare: &Compare) -> bool {
        use CompareTarget as Target;
        use TargetUnion as Operand;
        let holds_for = |kv: &KeyValue| {
            let order = match (compare.target(), &compare.target_union) {
                _ if compare.target > 4 => Ordering::Equal,
                (Target::Value, Some(Operand::Value(value))) => kv.value.cmp(value),
                (Target::Version, Some(Operand::Version(number))) => kv.version.cmp(number),
                (Target::Create, Some(Operand::CreateRevision(number))) => kv.create_revision.cmp(number),
                (Target::Mod, Some(Operand::ModRevision(number))) => kv.mod_revision.cmp(number),
                (Target::Lease, Some(Operand::Lease(number))) => kv.lease.cmp(number),
                (target, _) => [kv.version, kv.create_revision, kv.mod_revision, kv.value.len() as i64, kv.lease]
                    [target as usize]
                    .cmp(&0),
            };
            match compare.result() {
                _ if compare.result > 3 => true,
                CompareResult::Equal => order == Ordering::Equal,
                CompareResult::NotEqual => order != Ordering::Equal,
                CompareResult::Greater => order == Ordering::Greater,
                CompareResult::Less => order == Ordering::Less,
            }
        };
        match &self.history.range(&compare.key, &compare.range_end, self.state.revision)[..] {
            [] => compare.target() != Target::Value && holds_for(&KeyValue::default()),
            kvs => kvs.iter().all(holds_for),
        }
    }

    /// The keys of a range with the writes so far, in order.
    fn current(&self, key: &Bytes, range_end: &[u8]) -> Vec<KeyValue> {
        let mut kvs = self.history.range(key, range_end, self.state.revision);
        for change in self.written.iter().filter(|change| covers(key, range_end, &change.key)) {
            kvs.retain(|kv| kv.key != change.key);
            if change.version > 0 {
                kvs.insert(kvs.partition_point(|kv| kv.key < change.key), change.clone());
            }
        }
        kvs
    }

    fn header(&self) -> Option<ResponseHeader> {
        let revision = self.state.revision + i64::from(!self.written.is_empty());
        Some(ResponseHeader { revision, ..ResponseHeader::default() })
    }
}
