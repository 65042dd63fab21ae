//! Compares what a store says before and after a command with the model's outcome.

use prost::Message;
use quorate_state::Store;
use quorate_state::command::Response;
use quorate_state::error::{ApiError, StoreError};
use quorate_state::keys::{PostponedReads, ReadAllowance};
use quorate_state::proto::etcd::{CompactionResponse, LeaseRevokeResponse, ResponseHeader};
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::proto::store::Command;
use quorate_state::proto::store::command::Action;

use super::reads::{bytes_of, read_by};
use crate::Revision;
use crate::check::expect::{ensure, same};
use crate::check::model::State;
use crate::dice::Dice;
use crate::workload::Answer;

/// A read of one key is not postponed if it returns at most this much.
const SMALL_READ_BYTES: u64 = 4096;

pub type Outcome = Result<Response, ApiError>;

/// The store's response that goes with the model's answer.
pub fn response_to(action: &Action, answer: Option<Answer>, revision: Revision) -> Response {
    let header = Some(ResponseHeader { revision, ..ResponseHeader::default() });
    match (answer.map(|answer| answer.at(revision)), action) {
        (Some(Answer::Put(response)), _) => Response::Put(response),
        (Some(Answer::Delete(response)), _) => Response::DeleteRange(response),
        (Some(Answer::Txn(response)), _) => Response::Txn(response),
        (Some(Answer::Grant(response)), _) => Response::LeaseGrant(response),
        (Some(Answer::Renew(response)), _) => Response::LeaseRenew(response),
        (Some(Answer::Alarm(response)), _) => Response::Alarm(response),
        (_, Action::Compact(_)) => Response::Compact(CompactionResponse { header }),
        (_, Action::LeaseRevoke(_)) => Response::LeaseRevoke(LeaseRevokeResponse { header }),
        (_, Action::Auth(_)) => Response::Auth(header),
        _ => Response::Done,
    }
}

fn read_in(response: &Response) -> Vec<&KeyValue> {
    match response {
        Response::Txn(txn) => read_by(txn),
        Response::DeleteRange(delete) => delete.prev_kvs.iter().collect(),
        _ => Vec::new(),
    }
}

pub fn check_version(command: &Command) -> Result<(), String> {
    let is_new = matches!(command.action, Some(Action::Skip(_) | Action::MemberDiffers(_) | Action::ComparisonMark(_)));
    let stamps = [1, 2].map(|version| command.clone().for_cluster(|| version).map(|stamped| stamped.version));
    let expected = if is_new { [Err(ApiError::NeedsClusterVersion(2)), Ok(2)] } else { [Ok(0), Ok(0)] };
    same("a command's version in each cluster", stamps, expected)?;
    same("the releases that know a command", [0, 1, 2].map(|it| command.is_known_to(it)), [false, !is_new, true])
}

/// Checks the forecasts by which a member refuses a command for the quota without logging it.
pub fn check_forecasts(store: &Store, before: &State, command: &Command, outcome: &Outcome) -> Result<(), String> {
    let (caller, action) = (command.caller.clone().unwrap_or_default(), command.action.as_ref().expect("it is drawn"));
    let (quota_bytes, is_refused) = (command.quota_bytes, *outcome == Err(ApiError::NoSpace));
    let would_clear = |by_request: &bool| !by_request && before.size_bytes < quota_bytes / 5 * 4;
    same("whether NOSPACE can end", store.can_end_nospace(quota_bytes), before.nospace.values().any(would_clear))?;
    let found = store.refuses_for_space(&caller, action, quota_bytes);
    same("whether NOSPACE refuses a command", found, is_refused && !before.nospace.values().all(would_clear))?;
    let length = command.encoded_len() as u64;
    let found = store.would_pass_quota(&caller, action, quota_bytes - (length - action.encoded_len() as u64));
    same("whether a command passes the quota", found, is_refused && before.size_bytes + length > quota_bytes)
}

/// Applies a command as a member does that has no client to answer.
pub fn apply_silently(store: &mut Store, command: &Command, expected: &Outcome) -> Result<(), String> {
    let keys_read = store.apply(command, false).map(|response| read_in(&response).len());
    same("the keys read for no client", keys_read, expected.as_ref().map(|_| 0).map_err(|error| error.clone().into()))
}

/// A response whose postponed reads are yet to be made.
pub struct Unfinished {
    response: Response,
    reads: PostponedReads,
    expected: Response,
}

/// Applies a command as a member does whose client waits, mostly with an allowance that is about what it reads.
pub fn apply(
    dice: &mut Dice,
    store: &mut Store,
    command: &Command,
    expected: Outcome,
) -> Result<Option<Unfinished>, String> {
    let expected = match expected {
        Ok(expected) if dice.percent(80) => expected,
        expected => return same("an outcome", store.apply(command, true), expected.map_err(Into::into)).map(|()| None),
    };
    let (keys, bytes) = (read_in(&expected).len(), bytes_of(read_in(&expected)));
    let given = ReadAllowance {
        keys: dice.pick(&[0, keys.saturating_sub(1), keys, 10_000]),
        bytes: dice.pick(&[0, bytes.saturating_sub(1), bytes, bytes + 100]),
    };
    let mut left = given;
    let (response, reads) = store.apply_within(command, true, &mut left);
    let response = response.map_err(|error| format!("a command is refused: {error}"))?;
    let read = read_in(&response);
    same("the allowance of bytes left", left.bytes, given.bytes.saturating_sub(bytes_of(read.iter().copied())))?;
    ensure(left.keys <= given.keys.saturating_sub(read.len()), "keys were read free of the allowance")?;
    if matches!(response, Response::DeleteRange(_)) {
        let is_long = keys > given.keys.max(1) || bytes > given.bytes.max(SMALL_READ_BYTES);
        same("whether a deletion's read is postponed", !reads.is_empty(), is_long)?;
    }
    Ok(Some(Unfinished { response, reads, expected }))
}

impl Unfinished {
    pub fn finish(self, dice: &mut Dice) -> Result<(), String> {
        let Self { response, reads, expected } = self;
        let bytes = bytes_of(read_in(&expected)).saturating_sub(bytes_of(read_in(&response)));
        let (bytes_max, expected) = match expected {
            Response::Txn(_) if bytes > 0 && dice.percent(15) => (bytes - 1, Err(ApiError::ResponseLost)),
            Response::DeleteRange(_) if bytes > 0 && dice.percent(15) => (bytes - 1, Err(ApiError::ResponseDropped)),
            expected => (bytes, Ok(expected)),
        };
        same("a completed response", reads.complete(response, bytes_max), expected.map_err(StoreError::from))
    }
}
