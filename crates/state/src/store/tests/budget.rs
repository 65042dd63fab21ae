//! Tests of the limits on a transaction's reads. Without them, a transaction of two kilobytes could ask for the whole
//! store a hundred times over, and exhaust a member's memory.

use proptest::collection::vec;
use proptest::prelude::*;

use crate::error::ApiError;
use crate::keys::requests::write;
use crate::keys::{KEYS_VISITED_MAX, READ_BYTES_MAX, ReadAllowance};
use crate::proto::etcd::compare::{CompareResult, CompareTarget};
use crate::proto::etcd::request_op::Request;
use crate::proto::etcd::{Compare, PutRequest, RangeRequest, RequestOp, TxnRequest};
use crate::proto::store::Command;
use crate::proto::store::command::Action;
use crate::testing::requests::{ValueKind, resolve_revisions};
use crate::testing::{cases, command, put};
use crate::{LeaseId, Revision, Store};

#[test]
fn reads_beyond_the_budget_fail_the_answer_and_change_no_verdict() {
    let command = |action| Command { action: Some(action), quota_bytes: u64::MAX, proposer: 1, ..Command::default() };
    let put =
        PutRequest { key: "k".into(), value: vec![0; READ_BYTES_MAX as usize * 2 / 3].into(), ..PutRequest::default() };
    let txn = |requests: Vec<Request>| TxnRequest {
        success: requests.into_iter().map(|request| RequestOp { request: Some(request) }).collect(),
        ..TxnRequest::default()
    };
    let read = Request::RequestRange(super::everything_at(0));
    let (mut answering, mut silent) = (Store::default(), Store::default());
    for store in [&mut answering, &mut silent] {
        store.apply(&command(Action::Put(put.clone())), true).unwrap();
    }

    assert!(answering.view().read_only_txn(&txn(vec![read.clone()])).is_ok());
    assert_eq!(answering.view().read_only_txn_up_to(&txn(vec![read.clone()]), 1024), Ok(None));
    assert_eq!(answering.view().read_only_txn(&txn(vec![read.clone(); 2])), Err(ApiError::ResponseTooLarge.into()));

    let writing = command(Action::Txn(txn(vec![read.clone(), read, Request::RequestPut(put)])));
    assert_eq!(answering.apply(&writing, true), Err(ApiError::ResponseLost.into()));
    silent.apply(&writing, false).unwrap();
    assert_eq!(
        (answering.view().revision().0, answering.view().hash(Revision(0))),
        (3, silent.view().hash(Revision(0)))
    );
}

/// Without this limit, one legal transaction could visit all keys 77,000 times, on every member, while nothing else was
/// applied.
#[test]
fn comparisons_and_filters_that_visit_too_many_keys_are_refused() {
    let mut store = Store::default();
    (0..128).for_each(|key| _ = store.apply(&put(format!("k{key}"), "v"), false).unwrap());
    let result = CompareResult::Greater.into();
    let all_exist = Compare { key: "k".into(), range_end: "l".into(), result, ..Compare::default() };
    let mut compare_so_often = |count| {
        let success = vec![write("done".into(), Some("".into()), LeaseId(0))];
        let txn = TxnRequest { compare: vec![all_exist.clone(); count], success, failure: Vec::new() };
        let verdict = store.apply(&Command { action: Some(Action::Txn(txn)), ..put("", "") }, false);
        (verdict.map(drop), store.view().revision())
    };
    assert_eq!(compare_so_often(KEYS_VISITED_MAX / 128 + 1), (Err(ApiError::ComparesTooMuch.into()), Revision(129)));
    assert_eq!(compare_so_often(KEYS_VISITED_MAX / 128), (Ok(()), Revision(130)));

    let finds_none = RangeRequest { min_mod_revision: 1000, ..super::everything_at(0) };
    let success = vec![RequestOp { request: Some(Request::RequestRange(finds_none)) }; KEYS_VISITED_MAX / 128];
    let verdict = store.view().read_only_txn(&TxnRequest { success, ..TxnRequest::default() });
    assert_eq!(verdict, Err(ApiError::ResponseTooLarge.into()));
}

#[test]
fn comparing_a_long_value_counts_as_visiting_many_keys() {
    let mut store = Store::default();
    store.apply(&put("k", vec![0; 64 * (KEYS_VISITED_MAX / 4 - 1)]), false).unwrap();
    let (target, result) = (CompareTarget::Value.into(), CompareResult::NotEqual.into());
    let is_not_empty = Compare { key: "k".into(), target, result, ..Compare::default() };
    let verdicts = [4, 5].map(|count| {
        let txn = TxnRequest { compare: vec![is_not_empty.clone(); count], ..TxnRequest::default() };
        store.view().read_only_txn(&txn).map(|response| response.succeeded)
    });
    assert_eq!(verdicts, [Ok(true), Err(ApiError::ComparesTooMuch.into())]);
}

proptest! {
    #![proptest_config(cases(100))]

    #[test]
    fn reads_that_are_left_for_later_give_the_same_answers(actions in vec(ValueKind::Sensible.action(), 1..100)) {
        let (mut at_once, mut later, mut answers) = (Store::default(), Store::default(), Vec::new());
        for mut action in actions {
            resolve_revisions(&mut action, at_once.view().revision().0);
            let (command, mut none) = (command(action), ReadAllowance { keys: 0, bytes: 0 });
            answers.push((at_once.apply(&command, true), later.apply_within(&command, true, &mut none)));
        }
        for (expected, (response, reads)) in answers {
            assert_eq!(response.and_then(|response| reads.complete(response, u64::MAX)), expected);
        }
    }
}
