//! The pieces of transactions.

use bytes::Bytes;

use super::Revision;
use super::proto::etcd::compare::{CompareTarget, TargetUnion};
use super::proto::etcd::request_op::Request;
use super::proto::etcd::{Compare, DeleteRangeRequest, RequestOp};

pub fn operations<const N: usize>(requests: [Request; N]) -> Vec<RequestOp> {
    requests.into_iter().map(|request| RequestOp { request: Some(request) }).collect()
}

pub fn created_at(key: Bytes, revision: Revision) -> Compare {
    let (target, target_union) = (CompareTarget::Create.into(), Some(TargetUnion::CreateRevision(revision)));
    Compare { key, target, target_union, ..Compare::default() }
}

/// Zero stands for a key that is not there.
pub fn modified_at(key: Bytes, revision: Revision) -> Compare {
    let (target, target_union) = (CompareTarget::Mod.into(), Some(TargetUnion::ModRevision(revision)));
    Compare { key, target, target_union, ..Compare::default() }
}

pub fn delete(key: Bytes) -> Request {
    Request::RequestDeleteRange(DeleteRangeRequest { key, ..DeleteRangeRequest::default() })
}
