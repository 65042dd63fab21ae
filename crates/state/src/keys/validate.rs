//! The checks that need no state, made before a request is proposed.

use std::collections::BTreeSet;

use super::key_range::{End, KeyRange, RangeSet};
use crate::error::ApiError;
use crate::proto::etcd::range_request::{SortOrder, SortTarget};
use crate::proto::etcd::request_op::Request;
use crate::proto::etcd::{DeleteRangeRequest, PutRequest, RangeRequest, RequestOp, TxnRequest};

/// The deepest nesting of transactions. It is well within protobuf's decoding limit, so that an accepted transaction
/// can be read back from the log.
pub const TXN_DEPTH_MAX: usize = 32;

fn require(condition: bool, otherwise: ApiError) -> Result<(), ApiError> {
    if condition { Ok(()) } else { Err(otherwise) }
}

pub fn range(request: &RangeRequest) -> Result<(), ApiError> {
    require(!request.key.is_empty(), ApiError::EmptyKey)?;
    let known = SortOrder::try_from(request.sort_order).is_ok() && SortTarget::try_from(request.sort_target).is_ok();
    require(known, ApiError::InvalidSortOption)
}

pub fn put(request: &PutRequest) -> Result<(), ApiError> {
    require(!request.key.is_empty(), ApiError::EmptyKey)?;
    require(!request.ignore_value || request.value.is_empty(), ApiError::ValueProvided)?;
    require(!request.ignore_lease || request.lease() == 0, ApiError::LeaseProvided)
}

pub fn delete_range(request: &DeleteRangeRequest) -> Result<(), ApiError> {
    require(!request.key.is_empty(), ApiError::EmptyKey)
}

pub fn txn(request: &TxnRequest, operations_max: usize) -> Result<(), ApiError> {
    shape(request, operations_max, TXN_DEPTH_MAX)?;
    Writes::of(&request.success)?;
    Writes::of(&request.failure).map(drop)
}

/// Checks a transaction's size, depth and operations. A nested transaction's limit is `operations_max` less the length
/// of its parent's longest list.
fn shape(request: &TxnRequest, operations_max: usize, depth_max: usize) -> Result<(), ApiError> {
    let longest = request.compare.len().max(request.success.len()).max(request.failure.len());
    require(longest <= operations_max && depth_max > 0, ApiError::TooManyOps)?;
    require(request.compare.iter().all(|compare| !compare.key.is_empty()), ApiError::EmptyKey)?;
    request.success.iter().chain(&request.failure).try_for_each(|op| match &op.request {
        Some(Request::RequestRange(request)) => range(request),
        Some(Request::RequestPut(request)) => put(request),
        Some(Request::RequestDeleteRange(request)) => delete_range(request),
        Some(Request::RequestTxn(nested)) => shape(nested, operations_max - longest, depth_max - 1),
        None => Err(ApiError::KeyNotFound),
    })
}

/// The keys that a list of operations may put or delete.
#[derive(Default)]
struct Writes<'a> {
    puts: BTreeSet<&'a [u8]>,
    deletes: RangeSet<'a>,
}

impl<'a> Writes<'a> {
    /// Collects the writes, and refuses a key that is put twice, or both put and deleted. As in etcd, an open-ended
    /// delete is exempt, and so is a delete in a later nested transaction than the put.
    fn of(operations: &'a [RequestOp]) -> Result<Self, ApiError> {
        let requests = || operations.iter().filter_map(|op| op.request.as_ref());
        let mut writes = Self::default();
        for request in requests() {
            if let Request::RequestDeleteRange(delete) = request {
                let range = KeyRange::new(&delete.key, &delete.range_end);
                if range.end != End::Open {
                    writes.deletes.insert(range);
                }
            }
        }
        for request in requests() {
            if let Request::RequestTxn(nested) = request {
                let (success, failure) = (Self::of(&nested.success)?, Self::of(&nested.failure)?);
                success.puts.union(&failure.puts).try_for_each(|key| writes.add_put(key))?;
                writes.deletes.extend(success.deletes);
                writes.deletes.extend(failure.deletes);
            }
        }
        for request in requests() {
            if let Request::RequestPut(put) = request {
                writes.add_put(&put.key)?;
            }
        }
        Ok(writes)
    }

    fn add_put(&mut self, key: &'a [u8]) -> Result<(), ApiError> {
        require(self.puts.insert(key) && !self.deletes.contains(key), ApiError::DuplicateKey)
    }
}
