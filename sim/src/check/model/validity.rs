//! Which requests are invalid whatever the state.

use std::collections::BTreeSet;

use bytes::Bytes;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::*;

use crate::check::applied_changes::covers;
use crate::workload::{Call, steps_of};

const TXN_DEPTH_MAX: usize = 32;

/// Every error that the request deserves. A member may report any one of them.
pub fn errors_in(call: &Call, operations_max: usize) -> Vec<ApiError> {
    let mut errors = Vec::new();
    match call {
        Call::Range(range) => check_step(&Request::RequestRange(range.clone()), &mut errors),
        Call::Put(put) => check_step(&Request::RequestPut(put.clone()), &mut errors),
        Call::Delete(delete) => check_step(&Request::RequestDeleteRange(delete.clone()), &mut errors),
        Call::Txn(txn) => check_txn(txn, operations_max, 1, &mut errors),
        Call::Alarm(alarm) if alarm.action > 2 => errors.push(ApiError::Invalid("unknown alarm or action")),
        _ => {}
    }
    errors
}

fn check_step(step: &Request, errors: &mut Vec<ApiError>) {
    let rules = match step {
        Request::RequestRange(range) => {
            let is_unknown = range.sort_order > 2 || range.sort_target > 4;
            vec![(range.key.is_empty(), ApiError::EmptyKey), (is_unknown, ApiError::InvalidSortOption)]
        }
        Request::RequestPut(put) => vec![
            (put.key.is_empty(), ApiError::EmptyKey),
            (put.ignore_value && !put.value.is_empty(), ApiError::ValueProvided),
            (put.ignore_lease && put.lease != 0, ApiError::LeaseProvided),
        ],
        Request::RequestDeleteRange(delete) => vec![(delete.key.is_empty(), ApiError::EmptyKey)],
        Request::RequestTxn(_) => Vec::new(),
    };
    errors.extend(rules.into_iter().filter_map(|(is_broken, error)| is_broken.then_some(error)));
}

fn check_txn(txn: &TxnRequest, operations_max: usize, depth: usize, errors: &mut Vec<ApiError>) {
    let longest = [txn.compare.len(), txn.success.len(), txn.failure.len()].into_iter().fold(0, usize::max);
    errors.extend((longest > operations_max || depth > TXN_DEPTH_MAX).then_some(ApiError::TooManyOps));
    errors.extend(txn.compare.iter().any(|compare| compare.key.is_empty()).then_some(ApiError::EmptyKey));
    for branch in [&txn.success, &txn.failure] {
        errors.extend(writes_a_key_twice(branch).then_some(ApiError::DuplicateKey));
        for step in branch {
            match &step.request {
                None => errors.push(ApiError::KeyNotFound),
                Some(Request::RequestTxn(nested)) => {
                    check_txn(nested, operations_max.saturating_sub(longest), depth + 1, errors)
                }
                Some(single) => check_step(single, errors),
            }
        }
    }
}

/// Whether two steps of a branch could put one key, or one could put what another deletes. As in etcd, an open-ended
/// delete does not count, nor does one in a later nested transaction than the put.
fn writes_a_key_twice(branch: &[RequestOp]) -> bool {
    let steps = Vec::from_iter(branch.iter().flat_map(|step| &step.request));
    let is_nested = |at: usize| matches!(steps[at], Request::RequestTxn(_));
    let within =
        |at: usize| if let Request::RequestTxn(nested) = steps[at] { steps_of(nested) } else { vec![steps[at]] };
    let (mut puts, mut deletes) = (vec![BTreeSet::<&Bytes>::new(); steps.len()], vec![Vec::new(); steps.len()]);
    for (at, step) in (0..steps.len()).flat_map(|at| std::iter::repeat(at).zip(within(at))) {
        match step {
            Request::RequestPut(put) => _ = puts[at].insert(&put.key),
            Request::RequestDeleteRange(delete) if delete.range_end != [0][..] => deletes[at].push(delete),
            _ => {}
        }
    }
    (0..steps.len()).any(|putter| {
        (0..steps.len()).filter(|&other| other != putter).any(|other| {
            let is_exempt = is_nested(putter) && is_nested(other) && other > putter;
            let is_deleted = |key| deletes[other].iter().any(|delete| covers(&delete.key, &delete.range_end, key));
            puts[putter].iter().any(|key| puts[other].contains(key) || (!is_exempt && is_deleted(key)))
        })
    })
}
