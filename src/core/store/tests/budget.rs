//! A transaction of two kilobytes could ask for the whole store a hundred times over, and exhaust a member's memory.

use crate::core::error::ApiError;
use crate::core::proto::etcd::request_op::Request;
use crate::core::proto::etcd::{PutRequest, RequestOp, TxnRequest};
use crate::core::proto::store::{Command, command::Action};
use crate::core::store::Store;
use crate::core::store::txn::READ_BYTES_MAX;

#[test]
fn reads_beyond_the_budget_fail_the_answer_and_change_no_verdict() {
    let command = |action| Command { action: Some(action), quota_bytes: u64::MAX, proposer: 1, caller: None };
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
    assert_eq!(answering.view().read_only_txn(&txn(vec![read.clone(); 2])), Err(ApiError::ResponseTooLarge.into()));

    let writing = command(Action::Txn(txn(vec![read.clone(), read, Request::RequestPut(put)])));
    assert_eq!(answering.apply(&writing, true), Err(ApiError::ResponseLost.into()));
    silent.apply(&writing, false).unwrap();
    assert_eq!((answering.view().revision(), answering.view().hash(0)), (3, silent.view().hash(0)));
}
