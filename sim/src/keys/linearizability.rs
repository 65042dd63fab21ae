//! The linearizability checker. For each pair of keys, it searches for an order that explains every response.
//!
//! The workload's transactions compare one key of a pair and write both, so each pair is checked as one object.
//! The true history, `AppliedChanges`, is what the members' committed log did to the keys.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use porcupine_rs::Model;
use quorate_state::proto::etcd::response_op::Response;
use quorate_state::proto::mvcc::KeyValue;

use super::check::revisions_by_value;
use super::workload::side_of;
use crate::check::applied_changes::AppliedChanges;
use crate::check::{Violation, violation};
use crate::workload::{Answer, Failure, History, Intent, Operation, Pair};

type Values = [Option<Bytes>; 2];

/// What the client learned from an operation. From a write with an unknown outcome it learned nothing.
#[derive(Clone, Debug)]
enum Seen {
    Nothing,
    Replaced(Option<Bytes>),
    /// Both values before the operation, and whether the operation wrote.
    Both(Values, bool),
}

#[derive(Clone)]
struct Registers;

impl Model for Registers {
    type State = Values;
    type Op = (Intent, Seen);
    type Metadata = ();

    fn init() -> Values {
        Values::default()
    }

    fn step(state: &Values, (intent, seen): &(Intent, Seen)) -> (bool, Values) {
        let mut next = state.clone();
        let (writes, replaced) = match intent {
            Intent::Read => (false, None),
            Intent::Put { side, value } => (true, next[*side].replace(value.clone())),
            Intent::Swap { expected, .. } if state[0] != *expected => (false, None),
            Intent::Swap { value, keeps_first, .. } => {
                next = [keeps_first.then(|| value.clone()), Some(value.clone())];
                (true, None)
            }
        };
        let explained = match seen {
            Seen::Nothing => writes,
            Seen::Replaced(value) => *value == replaced,
            Seen::Both(values, wrote) => values == state && *wrote == writes,
        };
        (explained, next)
    }
}

/// Checks that the operations on each pair of keys are linearizable. A write with an unknown outcome is left out if the
/// true history lacks it, and otherwise must fall between its call and its time in that history. Both rules only make
/// the check stricter.
pub fn check(history: &History, applied_changes: &AppliedChanges) -> Result<(), Violation> {
    let revisions = revisions_by_value(applied_changes);
    let mut pairs = BTreeMap::<Pair, Vec<(usize, porcupine_rs::Operation<Registers>)>>::new();
    for (at, operation) in history.operations.iter().enumerate() {
        let Some((pair, intent)) = operation.intent.clone() else { continue };
        let (seen, ended) = match &operation.result {
            Ok(answer) => (seen_in(answer), operation.ended),
            Err(Failure::Refused(_)) => continue,
            Err(Failure::Unknown(_)) => {
                let revision = operation.call.value_written().and_then(|value| revisions.get(value));
                let Some(change) = revision.and_then(|found| applied_changes.change(found[0])) else { continue };
                (Seen::Nothing, change.known_at)
            }
        };
        pairs.entry(pair).or_default().push((at, timed(operation, ended, (intent, seen))));
    }
    for (pair, operations) in pairs {
        let (positions, operations): (Vec<_>, Vec<_>) = operations.into_iter().unzip();
        if !porcupine_rs::check_operations(&operations) {
            return violation(
                "linearizability",
                history,
                &positions,
                format!("no order explains register pair {pair}"),
            );
        }
    }
    Ok(())
}

fn timed(operation: &Operation, ended: Duration, op: (Intent, Seen)) -> porcupine_rs::Operation<Registers> {
    let (call_time, return_time) = (operation.began.as_nanos() as i64, ended.max(operation.began).as_nanos() as i64);
    porcupine_rs::Operation { client_id: None, call_time, return_time, op, metadata: None }
}

fn seen_in(answer: &Answer) -> Seen {
    let values =
        |kvs: &[KeyValue]| [0, 1].map(|side| kvs.iter().find(|kv| side_of(&kv.key) == side).map(|kv| kv.value.clone()));
    match answer {
        Answer::Range(range) => Seen::Both(values(&range.kvs), false),
        Answer::Put(put) => Seen::Replaced(put.prev_kv.as_ref().map(|kv| kv.value.clone())),
        Answer::Txn(txn) => match txn.responses.first().and_then(|first| first.response.as_ref()) {
            Some(Response::ResponseRange(range)) => Seen::Both(values(&range.kvs), txn.succeeded),
            _ => unreachable!("both branches of a swap begin with a read"),
        },
        _ => unreachable!("registers are only read, put and swapped"),
    }
}
