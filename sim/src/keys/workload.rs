//! Reads, puts and transactions on pairs of keys, which a transaction changes together.

use bytes::Bytes;
use quorate_state::keys::key_range::prefix_end;
use quorate_state::proto::etcd::compare::{CompareTarget, TargetUnion};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::response_op::Response;
use quorate_state::proto::etcd::{Compare, DeleteRangeRequest, PutRequest, RangeRequest, RequestOp, TxnRequest};

use crate::workload::{Answer, Call, Client, Intent, Pair, Target};

fn key(pair: Pair, side: usize) -> Bytes {
    format!("r/{pair}/{side}").into()
}

pub fn side_of(key: &[u8]) -> usize {
    usize::from(key.ends_with(b"1"))
}

pub fn prefix(prefix: impl Into<Bytes>) -> RangeRequest {
    let key = prefix.into();
    RangeRequest { range_end: prefix_end(&key).into(), key, ..RangeRequest::default() }
}

impl Intent {
    pub fn call(&self, pair: Pair) -> Call {
        let read = prefix(format!("r/{pair}/"));
        let put =
            |side, value: &Bytes| PutRequest { key: key(pair, side), value: value.clone(), ..PutRequest::default() };
        let (expected, value, keeps_first) = match self {
            Intent::Read => return Call::Range(read),
            Intent::Put { side, value } => return Call::Put(PutRequest { prev_kv: true, ..put(*side, value) }),
            Intent::Swap { expected, value, keeps_first } => (expected, value, *keeps_first),
        };
        let (target, operand) = match expected {
            Some(expected) => (CompareTarget::Value, TargetUnion::Value(expected.clone())),
            None => (CompareTarget::Version, TargetUnion::Version(0)),
        };
        let first = match keeps_first {
            true => Request::RequestPut(put(0, value)),
            false => Request::RequestDeleteRange(DeleteRangeRequest { key: key(pair, 0), ..Default::default() }),
        };
        let operation = |request| RequestOp { request: Some(request) };
        Call::Txn(TxnRequest {
            compare: vec![Compare {
                target: target.into(),
                key: key(pair, 0),
                target_union: Some(operand),
                ..Default::default()
            }],
            success: [Request::RequestRange(read.clone()), first, Request::RequestPut(put(1, value))]
                .map(operation)
                .into(),
            failure: vec![operation(Request::RequestRange(read))],
        })
    }
}

pub(crate) async fn run<T: Target>(mut client: Client<T>) {
    let mix = client.workload.mix.clone();
    // What the first key of each pair held when this client last saw it.
    let mut last_seen = vec![None; mix.register_pairs];
    // Some clients only read, so that a member which accepts no writes still gets reads.
    let write_percent = client.dice.pick(&[0, 30, 60, 60, 90]).max(if client.id == 1 { 60 } else { 0 });
    while client.is_working() {
        let pair = client.dice.below(mix.register_pairs);
        let result = match (client.dice.percent(write_percent), client.dice.percent(50)) {
            (false, false) => other_read(&mut client).await,
            (writes, plain) => {
                let intent = match (writes, plain) {
                    (false, _) => Intent::Read,
                    (true, true) => Intent::Put { side: client.dice.below(2), value: client.fresh_value() },
                    (true, false) => {
                        let (expected, keeps_first) = (last_seen[pair].clone(), client.dice.percent(70));
                        Intent::Swap { expected, value: client.fresh_value(), keeps_first }
                    }
                };
                let result = client.perform(intent.call(pair), Some((pair, intent.clone()))).await;
                result.iter().for_each(|answer| learn(&intent, answer, &mut last_seen[pair]));
                result
            }
        };
        if result.is_err() || client.dice.percent(25) {
            client.rest(mix.rest).await;
        }
        if client.dice.percent(if result.is_err() { 70 } else { 15 }) {
            client.switch_member();
        }
    }
}

/// Makes a random range read, which may be serializable, have a limit, or be at a past revision.
async fn other_read<T: Target>(client: &mut Client<T>) -> Result<Answer, crate::workload::Failure> {
    let past = (client.latest_revision() - client.dice.within(0..40) as i64).max(1);
    let request = RangeRequest {
        serializable: client.dice.percent(70),
        limit: client.dice.pick(&[0, 1, 3]),
        revision: client.dice.pick(&[0, 0, past]),
        ..prefix(client.dice.pick(&["r/", "r/0/", "l/"]))
    };
    client.call(Call::Range(request)).await
}

fn learn(intent: &Intent, answer: &Answer, first: &mut Option<Bytes>) {
    let range = match (intent, answer) {
        (Intent::Put { side: 0, value }, _) => return *first = Some(value.clone()),
        (Intent::Swap { value, keeps_first, .. }, Answer::Txn(txn)) if txn.succeeded => {
            return *first = keeps_first.then(|| value.clone());
        }
        (_, Answer::Txn(txn)) => match txn.responses.first().and_then(|first| first.response.as_ref()) {
            Some(Response::ResponseRange(range)) => range,
            _ => return,
        },
        (_, Answer::Range(range)) => range,
        _ => return,
    };
    *first = range.kvs.iter().find(|kv| side_of(&kv.key) == 0).map(|kv| kv.value.clone());
}
