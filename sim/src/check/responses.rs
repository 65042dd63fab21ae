//! Checks every response, and every refusal, against the model of the committed log.
//!
//! A write has to match a command that was logged during the call. A read has to match a state that was in force then,
//! or for a serializable read, at any time before.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::alarm_request::AlarmAction;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::*;
use quorate_state::proto::store::Identity;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::identity::Proof;

use super::applied_changes::AppliedChanges;
use super::model::keys::Draft;
use super::model::{Logged, Replay, State, validity};
use super::{Violation, violation};
use crate::run::plan::Setup;
use crate::workload::{Answer, Call, Failure, History, Login, Operation, steps_of};
use crate::{LeaseId, auth};

/// A member may refuse a request above this size for the quota, even if it then fails to raise NOSPACE.
const SMALL_REQUEST_BYTES_MAX: usize = 4 << 10;

/// Compares one run's calls with its model.
pub struct Responses<'a> {
    pub history: &'a History,
    pub applied_changes: &'a AppliedChanges,
    pub replay: &'a Replay,
    pub setup: &'a Setup,
}

/// What a client was told: an answer whose header has only the revision, or the text of a refusal.
type Told<'a> = Result<Answer, &'a str>;

impl Responses<'_> {
    pub fn check(&self) -> Result<(), Violation> {
        for (at, operation) in self.history.operations.iter().enumerate() {
            let told = match &operation.result {
                // The membership checker judges these.
                _ if operation.call.is_about_members() => continue,
                Ok(answer) => Ok(answer.clone().at(answer.header().revision)),
                Err(Failure::Refused(reason)) if !is_about_the_member(reason, &operation.login) => Err(&reason[..]),
                Err(_) => continue,
            };
            if !self.explains(operation, &told) {
                let checker = if self.needs_rights(operation, &told) { "permissions" } else { "true responses" };
                let drawn = Operation { is_drawn: true, ..operation.clone() };
                return violation(checker, self.history, &[at], format!("nothing in the log explains {drawn}"));
            }
        }
        self.check_at_most_once()
    }

    fn explains(&self, operation: &Operation, told: &Told) -> bool {
        let errors = validity::errors_in(&operation.call, self.setup.node.txn_operations_max);
        let is_told = |error: &ApiError| told.as_ref().is_err_and(|reason| *reason == error.to_string());
        if !errors.is_empty() {
            return errors.iter().any(is_told);
        }
        let action = action_of(&operation.call);
        let began = if operation.call.is_linearizable() { operation.began } else { Duration::ZERO };
        let states = self.replay.states_during(began, operation.ended);
        let Some(action) = action else {
            let named = told.as_ref().ok().map(|answer| answer.header().revision).filter(|&revision| revision > 0);
            let mut possible = states.iter().rev().filter(|state| named.is_none_or(|named| named == state.revision));
            return possible.any(|state| match self.read(operation, state, told) {
                Ok(answer) => {
                    told.as_ref().is_ok_and(|told| answer.is_none_or(|answer| answer.at(state.revision) == *told))
                }
                Err(error) => is_told(&error),
            });
        };
        let is_refused_early = |state: &State| {
            let keys_of = |lease| self.keys_of(lease, state);
            let allowed = self.rights_of(operation, state).and_then(|rights| rights.check_action(&action, &keys_of));
            let lacks_space =
                !state.alarms(AlarmType::Nospace).is_empty() || action.encoded_len() > SMALL_REQUEST_BYTES_MAX;
            allowed.is_err_and(|error| is_told(&error)) || (lacks_space && is_told(&ApiError::NoSpace))
        };
        let is_too_large = action.encoded_len() > self.setup.node.request_bytes_max;
        let is_outcome = |logged: &Logged| match (&logged.outcome, told) {
            (Ok(answer), Ok(told)) => {
                told.header().revision == logged.revision
                    && answer.clone().is_none_or(|answer| answer.at(logged.revision) == *told)
            }
            (outcome, _) => outcome.as_ref().is_err_and(is_told),
        };
        let mut logged = self.replay.commands_during(operation.began, operation.ended).iter();
        (is_too_large && is_told(&ApiError::RequestTooLarge))
            || (!is_too_large && logged.any(|logged| is_outcome(logged) && self.is_made_of(logged, operation, &action)))
            || (told.is_err() && states.iter().any(is_refused_early))
    }

    /// Whether a command is what a member should make of the call.
    fn is_made_of(&self, logged: &Logged, operation: &Operation, action: &Action) -> bool {
        let own = self.identity_of(operation);
        let is_same_action = match (action, &logged.action) {
            // The member picks an id if there is none, and a TTL that lasts through an election.
            (Action::LeaseGrant(asked), Action::LeaseGrant(made)) => {
                let ttl_min = (self.setup.timing.election.as_secs_f64() * 1.5).ceil() as i64;
                (asked.id == made.id || (asked.id == 0 && made.id > 0)) && made.ttl == asked.ttl.max(ttl_min)
            }
            (Action::Auth(_), Action::Auth(made)) => auth::check::is_made_of(made, &operation.call),
            (asked, made) => asked == made,
        };
        let is_forgotten = own.proof() == Proof::Token && logged.caller.proof() == Proof::BadToken;
        is_same_action
            && (is_forgotten || (logged.caller.user == own.user && logged.caller.auth_revision <= own.auth_revision))
    }

    /// What a call that is not logged returns in `state`. `None` stands for any answer.
    fn read(&self, operation: &Operation, state: &State, told: &Told) -> Result<Option<Answer>, ApiError> {
        let (rights, mut draft) = (self.rights_of(operation, state), Draft::new(state, self.applied_changes));
        let keys_of = |lease| self.keys_of(lease, state);
        Ok(Some(match &operation.call {
            Call::Range(range) => {
                rights?.check_read(&range.key, &range.range_end)?;
                Answer::Range(draft.range(range)?)
            }
            Call::Txn(txn) => {
                rights?.check_action(&Action::Txn(txn.clone()), &keys_of)?;
                Answer::Txn(draft.txn(txn)?)
            }
            &Call::TimeToLive(LeaseTimeToLiveRequest { id, keys: wants_keys }) => {
                let (rights, keys) = (rights?, if wants_keys { keys_of(id) } else { Vec::new() });
                keys.iter().try_for_each(|key| rights.check_read(key, &[]))?;
                let lease = state.leases.get(&id);
                let (ttl, granted_ttl) = lease.map_or((-1, 0), |lease| (state.seconds_left(lease), lease.ttl_seconds));
                Answer::TimeToLive(LeaseTimeToLiveResponse { header: None, id, ttl, granted_ttl, keys })
            }
            Call::Leases(_) => {
                let rights = rights?;
                state.leases.keys().flat_map(|&id| keys_of(id)).try_for_each(|key| rights.check_read(&key, &[]))?;
                let leases = state.leases.keys().map(|&id| LeaseStatus { id }).collect();
                Answer::Leases(LeaseLeasesResponse { header: None, leases })
            }
            Call::Alarm(alarm) => {
                Answer::Alarm(AlarmResponse { header: None, alarms: rights.map(|_| state.alarms(alarm.alarm()))? })
            }
            Call::Status(_) => match told {
                // A member that has not caught up goes by the auth changes in its log, which may never be committed.
                Ok(Answer::Status(status)) if status.header.unwrap_or_default().revision == 0 => return Ok(None),
                Ok(Answer::Status(status)) => {
                    let size = rights.map(|_| state.size_bytes as i64)?;
                    Answer::Status(StatusResponse { db_size: size, db_size_in_use: size, ..status.clone() })
                }
                _ => return rights.map(|_| None),
            },
            Call::HashAll(_) => return rights?.check_root().map(|()| None),
            Call::Hash(HashKvRequest { revision }) if *revision > state.revision => {
                return Err(ApiError::FutureRevision);
            }
            Call::Hash(HashKvRequest { revision })
                if (1..state.revision).contains(revision) && *revision <= state.compacted =>
            {
                return Err(ApiError::Compacted);
            }
            Call::Hash(_) => return Ok(None),
            call => return auth::check::read(call, &operation.login, rights, &state.rights),
        }))
    }

    fn keys_of(&self, lease: LeaseId, state: &State) -> Vec<Bytes> {
        let is_live = state.leases.contains_key(&lease);
        let all = is_live.then(|| self.applied_changes.range(&vec![0].into(), &[0], state.revision));
        all.into_iter().flatten().filter(|kv| kv.lease == lease).map(|kv| kv.key).collect()
    }

    fn identity_of(&self, operation: &Operation) -> Identity {
        auth::check::identity_of(&operation.login, self.history, self.replay)
    }

    fn rights_of<'s>(&self, operation: &Operation, state: &'s State) -> Result<auth::model::Access<'s>, ApiError> {
        state.rights.of(&self.identity_of(operation))
    }

    /// Whether permissions are what a wrong response is about.
    fn needs_rights(&self, operation: &Operation, told: &Told) -> bool {
        let is_denial = told.as_ref().is_err_and(|reason| *reason == ApiError::PermissionDenied.to_string());
        operation.login != Login::ROOT || is_denial
    }

    /// Checks that no drawn write took effect more often than clients may have had it succeed.
    fn check_at_most_once(&self) -> Result<(), Violation> {
        let encode = |action: &Action| {
            let mut encoded = Vec::new();
            action.encode(&mut encoded);
            encoded
        };
        let is_write = |action: &Action| matches!(action, Action::Put(_) | Action::DeleteRange(_) | Action::Txn(_));
        let mut allowed = BTreeMap::<Vec<u8>, (usize, usize)>::new();
        for (at, operation) in self.history.operations.iter().enumerate().filter(|(_, operation)| operation.is_drawn) {
            if let Some(action) = action_of(&operation.call).filter(is_write) {
                let may_have_written = !matches!(operation.result, Err(Failure::Refused(_)));
                allowed.entry(encode(&action)).or_insert((at, 0)).1 += usize::from(may_have_written);
            }
        }
        for logged in self.replay.commands.iter().filter(|logged| logged.outcome.is_ok() && is_write(&logged.action)) {
            let Some((at, left)) = allowed.get_mut(&encode(&logged.action)) else { continue };
            if *left == 0 {
                let message = format!("{} took effect too often", self.history.operations[*at]);
                return violation("at most once", self.history, &[*at], message);
            }
            *left -= 1;
        }
        Ok(())
    }
}

/// Whether a refusal says nothing about the state. Tokens live in memory, so a member may have forgotten one.
fn is_about_the_member(reason: &str, login: &Login) -> bool {
    let is = |error: ApiError| reason == error.to_string();
    reason == "connection refused"
        || [ApiError::NoLeader, ApiError::TooManyRequests, ApiError::NotForLearner].into_iter().any(is)
        || (is(ApiError::InvalidToken) && matches!(login, Login::Token { .. }))
}

/// The command that a call asks for, if it goes through the log.
fn action_of(call: &Call) -> Option<Action> {
    let is_read = |step: &Request| matches!(step, Request::RequestRange(_));
    Some(match call {
        Call::Put(put) => Action::Put(put.clone()),
        Call::Delete(delete) => Action::DeleteRange(delete.clone()),
        Call::Txn(txn) if !steps_of(txn).into_iter().all(is_read) => Action::Txn(txn.clone()),
        Call::Compact(compaction) => Action::Compact(*compaction),
        Call::Grant(grant) => Action::LeaseGrant(*grant),
        Call::Revoke(revoke) => Action::LeaseRevoke(*revoke),
        Call::Renew(renew) => Action::LeaseRenew(*renew),
        Call::Alarm(alarm) if alarm.action() != AlarmAction::Get => Action::Alarm(*alarm),
        call => return auth::check::is_change(call).then(|| Action::Auth(Default::default())),
    })
}
