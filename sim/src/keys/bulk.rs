//! A client that writes, reads and deletes more than a thousand keys at a time.
//!
//! Only that many give the index a third level, and make a member postpone a write's reads. The keys lie among those of
//! the other drawn requests, which therefore meet them too.

use std::time::Duration;

use bytes::Bytes;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::*;

use crate::LeaseId;
use crate::dice::Dice;
use crate::workload::grammar::Grammar;
use crate::workload::{Call, Client, Target};

const KEYS: usize = 1300;
/// A transaction takes at most 128 steps, so the puts are spread over nested ones.
const PUTS_PER_TXN: usize = 100;
const LEASE: LeaseId = 2;
/// An upper bound on the bytes that one of this client's commands, or its events, can add to a queue.
pub const ITEM_BYTES_MAX: usize = 300 * KEYS;

pub(crate) async fn run<T: Target>(mut client: Client<T>) {
    while client.is_working() {
        let (latest, is_full) = (client.latest_revision(), client.dice.percent(70));
        let grammar = &mut Grammar { dice: &mut client.dice, latest };
        let lease = if grammar.dice.percent(25) { LEASE } else { 0 };
        let mut calls = vec![Call::Grant(LeaseGrantRequest { id: LEASE, ttl: 3 })];
        calls.push(Call::Txn(fill(if is_full { 1 } else { 7 }, lease)));
        calls.extend((0..10).map(|_| draw_call(grammar)));
        for call in calls {
            if client.is_working() && client.call_drawn(call).await.1.is_err() {
                client.switch_member();
            }
            client.rest(Duration::from_millis(500)).await;
        }
    }
}

fn key(number: usize) -> Bytes {
    format!("~b/{number:04}").into()
}

fn txn(steps: impl IntoIterator<Item = Request>) -> TxnRequest {
    let success = steps.into_iter().map(|step| RequestOp { request: Some(step) }).collect();
    TxnRequest { success, ..TxnRequest::default() }
}

fn fill(stride: usize, lease: LeaseId) -> TxnRequest {
    let put =
        |number: usize| PutRequest { key: key(number), value: vec![number as u8].into(), lease, ..Default::default() };
    let puts = Vec::from_iter((0..KEYS).step_by(stride).map(put).map(Request::RequestPut));
    txn(puts.chunks(PUTS_PER_TXN).map(|chunk| Request::RequestTxn(txn(chunk.to_vec()))))
}

fn span(dice: &mut Dice) -> (Bytes, Bytes) {
    let (start, length) = if dice.percent(50) { (dice.below(100), KEYS) } else { (dice.below(KEYS), dice.below(600)) };
    (key(start), key(start + length + 1))
}

fn range(grammar: &mut Grammar) -> RangeRequest {
    let ((key, range_end), limit) = (span(grammar.dice), grammar.dice.pick(&[0, 0, 3, 500]));
    RangeRequest { key, range_end, limit, ..grammar.range() }
}

fn draw_call(grammar: &mut Grammar) -> Call {
    let (key, range_end) = span(grammar.dice);
    let delete = DeleteRangeRequest { key, range_end, prev_kv: grammar.dice.percent(70) };
    let put = PutRequest { key: "~c".into(), prev_kv: true, ..PutRequest::default() };
    let [first, last] = [(); 2].map(|()| Request::RequestRange(range(grammar)));
    match grammar.dice.below(10) {
        0 => Call::Delete(delete),
        1 => Call::Txn(txn([first, Request::RequestTxn(txn([Request::RequestDeleteRange(delete)])), last])),
        2..5 => Call::Txn(txn([Request::RequestTxn(txn([first, Request::RequestPut(put)])), last])),
        _ => Call::Range(range(grammar)),
    }
}
