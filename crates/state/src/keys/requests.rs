//! Constructors for the comparisons and operations of transactions.

use bytes::Bytes;

use super::key_range::prefix_end;
use crate::proto::etcd::compare::{CompareTarget, TargetUnion};
use crate::proto::etcd::request_op::Request;
use crate::proto::etcd::{Compare, DeleteRangeRequest, PutRequest, RangeRequest, RequestOp};
use crate::{LeaseId, Revision};

pub fn operations<const N: usize>(requests: [Request; N]) -> Vec<RequestOp> {
    requests.into_iter().map(|request| RequestOp { request: Some(request) }).collect()
}

pub fn created_at(key: Bytes, revision: Revision) -> Compare {
    let (target, target_union) = (CompareTarget::Create.into(), Some(TargetUnion::CreateRevision(revision.0)));
    Compare { key, target, target_union, ..Compare::default() }
}

/// A comparison that holds if the key's mod revision is `revision`. Zero means that the key does not exist.
pub fn modified_at(key: Bytes, revision: Revision) -> Compare {
    let (target, target_union) = (CompareTarget::Mod.into(), Some(TargetUnion::ModRevision(revision.0)));
    Compare { key, target, target_union, ..Compare::default() }
}

pub fn delete(key: Bytes) -> Request {
    Request::RequestDeleteRange(DeleteRangeRequest { key, ..DeleteRangeRequest::default() })
}

/// An operation that puts `value`, or deletes the key if `value` is `None`.
pub fn write(key: Bytes, value: Option<Bytes>, lease: LeaseId) -> RequestOp {
    let put =
        |value| Request::RequestPut(PutRequest { key: key.clone(), value, lease: lease.0, ..PutRequest::default() });
    RequestOp { request: Some(value.map_or_else(|| delete(key.clone()), put)) }
}

pub fn one_key(key: Bytes) -> RangeRequest {
    RangeRequest { key, ..RangeRequest::default() }
}

pub fn with_prefix(prefix: impl Into<Bytes>) -> RangeRequest {
    let key = prefix.into();
    RangeRequest { range_end: prefix_end(&key).into(), key, ..RangeRequest::default() }
}
