//! What goes on while a long command is applied.

use std::cell::Cell;

use quorate::adapters::grpc::methods::{LEASE_GRANT, LEASE_LEASES, STATUS, TXN};
use quorate::core::proto::etcd::compare::CompareResult;
use quorate::core::proto::etcd::request_op::Request;
use quorate::core::proto::etcd::{
    Compare, LeaseGrantRequest, LeaseLeasesRequest, RangeRequest, StatusRequest, TxnRequest,
};

use super::{fill, txn};
use crate::support::cluster::Member;
use crate::support::logins::{CHEAP_HASHES, enable_auth};
use crate::support::requests::{pair, prefix};
use crate::support::wait::in_time;

/// `Status` waited for the command that was being applied, so a busy member looked dead.
#[tokio::test]
async fn status_answers_while_a_command_is_applied() {
    const ANSWERS: usize = 4;
    let member = Member::start_sole(&[CHEAP_HASHES]).await;
    let root = enable_auth(&member.client().await).await;
    fill(&root, 2048, 8, 0).await;
    let RangeRequest { key, range_end, .. } = prefix("k/");
    let all_exist = Compare { key, range_end, result: CompareResult::Greater.into(), ..Compare::default() };
    let compares = Request::RequestTxn(TxnRequest { compare: vec![all_exist; 64], ..TxnRequest::default() });
    let long = txn(std::iter::repeat_n(compares, 32).chain([Request::RequestPut(pair("done", ""))]));

    let is_seen = Cell::new(false);
    let writing = async {
        while !is_seen.get() {
            root.call(TXN, long.clone()).await.ok();
        }
    };
    let asking = async {
        let (mut index, mut answers) = (0, 0);
        while answers < ANSWERS {
            let status = root.call(STATUS, StatusRequest {}).await.unwrap();
            let is_applying = status.raft_index > status.raft_applied_index;
            answers = if is_applying && status.raft_applied_index == index { answers + 1 } else { 0 };
            index = status.raft_applied_index;
        }
        is_seen.set(true);
    };
    in_time("several answers during one command", futures_util::future::join(writing, asking)).await;
}

#[tokio::test]
async fn leases_that_are_listed_in_several_pages_come_once_each() {
    let member = Member::start_sole(&[]).await;
    let (client, ids) = (member.client().await, Vec::from_iter((-1100..1100).filter(|&id| id != 0)));
    let grants = ids.iter().map(|&id| client.call(LEASE_GRANT, LeaseGrantRequest { id, ttl: 3600 }));
    futures_util::future::try_join_all(grants).await.unwrap();
    let listed = client.call(LEASE_LEASES, LeaseLeasesRequest {}).await.unwrap().leases;
    assert_eq!(Vec::from_iter(listed.iter().map(|lease| lease.id)), ids);
}
