//! What a member still answers while it applies a long command.

use std::time::Duration;

use quorate_state::methods::{LEASE_GRANT, LEASE_LEASES, STATUS, TXN};
use quorate_state::proto::etcd::compare::CompareResult;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::{
    Compare, LeaseGrantRequest, LeaseLeasesRequest, RangeRequest, StatusRequest, TxnRequest,
};

use super::{fill, txn};
use crate::support::cluster::Member;
use crate::support::logins::{CHEAP_HASHES, enable_auth};
use crate::support::requests::{pair, prefix};
use crate::support::wait::in_time;

/// Regression: `Status` waited for the command that was being applied, so a busy member looked dead.
#[tokio::test]
async fn status_answers_while_a_command_is_applied() {
    const ANSWERS: usize = 16;
    const TRIES: usize = 20;
    let member = Member::start_sole(&[CHEAP_HASHES]).await;
    let root = enable_auth(&member.client().await).await;
    fill(&root, 4096, 8, 0).await;
    let RangeRequest { key, range_end, .. } = prefix("k/");
    let all_exist = Compare { key, range_end, result: CompareResult::Greater.into(), ..Compare::default() };
    let compares = Request::RequestTxn(TxnRequest { compare: vec![all_exist; 64], ..TxnRequest::default() });
    let long = txn(std::iter::repeat_n(compares, 63).chain([Request::RequestPut(pair("done", ""))]));

    for _ in 0..TRIES {
        let before = root.call(STATUS, StatusRequest {}).await.unwrap().raft_index;
        let asking = async {
            let mut answers = 0;
            loop {
                let status = root.call(STATUS, StatusRequest {}).await.unwrap();
                answers += usize::from(status.raft_index > before && status.raft_applied_index == before);
                if answers == ANSWERS || status.raft_applied_index > before {
                    return answers;
                }
                // The command may be committed a moment before the member begins to apply it.
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        };
        if in_time("a command", futures_util::future::join(root.call(TXN, long.clone()), asking)).await.1 == ANSWERS {
            return;
        }
    }
    panic!("Status has never gone on answering during a command");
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
