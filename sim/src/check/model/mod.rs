//! A simple model of the store. It applies the committed log to produce the true history of the keys, each command's
//! outcome, and the rest of the state after each command.

pub mod keys;
pub mod validity;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Batch, Entry};
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::alarm_request::AlarmAction;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::*;
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{ClockStep, Command, Identity};

use self::keys::Draft;
use super::applied_changes::{AppliedChanges, Change, LEASE_STEP_MAX};
use crate::auth::model::Rights;
use crate::workload::{Answer, steps_of};
use crate::zookeeper::check;
use crate::{LeaseId, Revision};

/// The documented sizes: of an empty store, and of the overhead that each change or lease adds to its key and value.
const EMPTY_BYTES: u64 = 4096;
const OVERHEAD_BYTES: u64 = 64;
const TTL_SECONDS_MAX: i64 = 9_000_000_000;

fn size_of(kv: &KeyValue) -> u64 {
    (kv.key.len() + kv.value.len()) as u64 + OVERHEAD_BYTES
}

#[derive(Clone)]
pub struct Lease {
    pub ttl_seconds: i64,
    renewal: u64,
    deadline_ms: Option<u64>,
}

/// All of the state but the keys and the znodes, at one point of the log.
#[derive(Clone)]
pub struct State {
    /// When a member first applied that point.
    pub at: Duration,
    pub revision: Revision,
    pub compacted: Revision,
    pub size_bytes: u64,
    pub leases: Arc<BTreeMap<LeaseId, Lease>>,
    clock_ms: u64,
    /// The NOSPACE alarms by member, each with whether a request raised it.
    nospace: Arc<BTreeMap<u64, bool>>,
    pub rights: Arc<Rights>,
}

impl State {
    pub fn seconds_left(&self, lease: &Lease) -> i64 {
        let left_ms = lease.deadline_ms.map_or(lease.ttl_seconds as u64 * 1000, |deadline| deadline - self.clock_ms);
        (left_ms.saturating_sub(1) / 1000) as i64
    }

    pub fn alarms(&self, kind: AlarmType) -> Vec<AlarmMember> {
        let members = self.nospace.keys().filter(|_| kind != AlarmType::Corrupt);
        members.map(|&member_id| AlarmMember { member_id, alarm: AlarmType::Nospace.into() }).collect()
    }
}

/// A command in the committed log, with what it should have returned.
pub struct Logged {
    pub at: Duration,
    pub caller: Identity,
    pub action: Action,
    /// The response, if it says more than the revision.
    pub outcome: Result<Option<Answer>, ApiError>,
    pub revision: Revision,
}

/// What the model has made of the committed log.
#[derive(Default)]
pub struct Replay {
    /// The state before the first command, and after each.
    pub states: Vec<State>,
    pub commands: Vec<Logged>,
}

impl Replay {
    /// The states that a read may have seen which ran from `began` to `ended`.
    pub fn states_during(&self, began: Duration, ended: Duration) -> &[State] {
        let first = self.states.partition_point(|state| state.at < began).saturating_sub(1);
        &self.states[first..self.states.partition_point(|state| state.at <= ended)]
    }

    pub fn commands_during(&self, began: Duration, ended: Duration) -> &[Logged] {
        let first = self.commands.partition_point(|command| command.at < began);
        &self.commands[first..self.commands.partition_point(|command| command.at <= ended)]
    }
}

struct Model {
    state: State,
    applied_changes: AppliedChanges,
    znodes: check::model::Timeline,
    keys: BTreeMap<Bytes, KeyValue>,
    renewals: u64,
    history_bytes: u64,
}

pub fn truth_of(log: &[(Entry, Duration)]) -> (AppliedChanges, check::model::Timeline, Replay) {
    let (leases, nospace, rights) = Default::default();
    let (at, size_bytes) = (Duration::ZERO, EMPTY_BYTES);
    let state = State { at, revision: 1, compacted: -1, size_bytes, leases, clock_ms: 0, nospace, rights };
    let mut replay = Replay { states: vec![state.clone()], commands: Vec::new() };
    let (applied_changes, znodes, keys) = Default::default();
    let mut model = Model { state, applied_changes, znodes, keys, renewals: 0, history_bytes: 0 };
    for (entry, at) in log {
        let Some(Payload::Batch(batch)) = &entry.payload else { continue };
        model.state.at = *at;
        for encoded in Batch::decode(batch.clone()).expect("members propose sound batches").commands {
            let (length, command) = (encoded.len() as u64, Command::decode(encoded).expect("and sound commands"));
            let outcome = model.execute(&command, length);
            (model.state.size_bytes, model.state.revision) = (model.size(), model.applied_changes.revision());
            let (caller, action) = (command.caller.unwrap_or_default(), command.action.expect("with an action"));
            replay.commands.push(Logged { at: *at, caller, action, outcome, revision: model.state.revision });
            replay.states.push(model.state.clone());
        }
    }
    (model.applied_changes, model.znodes, replay)
}

impl Model {
    /// NOSPACE is raised when a command would exceed the quota that it carries, and cleared below four fifths of that:
    /// before a command that adds data, and after any command that succeeds.
    fn execute(&mut self, command: &Command, length: u64) -> Result<Option<Answer>, ApiError> {
        let action = command.action.as_ref().expect("a command has an action");
        let keys_of = |lease| self.keys.values().filter(|kv| kv.lease == lease).map(|kv| kv.key.clone()).collect();
        self.state.rights.of(&command.caller.clone().unwrap_or_default())?.check_action(action, &keys_of)?;
        let grows = match action {
            Action::Txn(txn) => steps_of(txn).into_iter().any(|step| matches!(step, Request::RequestPut(_))),
            Action::Znodes(command) => check::model::adds_data(command),
            _ => matches!(action, Action::Put(_) | Action::LeaseGrant(_)),
        };
        if grows {
            self.clear_nospace(command.quota_bytes);
            if self.size() + length > command.quota_bytes {
                Arc::make_mut(&mut self.state.nospace).entry(command.proposer).or_default();
            }
            if !self.state.nospace.is_empty() && !matches!(action, Action::Znodes(_)) {
                return Err(ApiError::NoSpace);
            }
        }
        let answer = self.apply(action)?;
        self.clear_nospace(command.quota_bytes);
        Ok(answer)
    }

    fn clear_nospace(&mut self, quota_bytes: u64) {
        if !self.state.nospace.is_empty() && self.size() < quota_bytes / 5 * 4 {
            Arc::make_mut(&mut self.state.nospace).retain(|_, by_request| *by_request);
        }
    }

    fn size(&self) -> u64 {
        EMPTY_BYTES + self.history_bytes + self.state.leases.len() as u64 * OVERHEAD_BYTES + self.znodes.size_bytes()
    }

    fn apply(&mut self, action: &Action) -> Result<Option<Answer>, ApiError> {
        match action {
            Action::Put(put) => return self.write(|draft| draft.put_alone(put).map(Answer::Put)).map(Some),
            Action::DeleteRange(delete) => {
                return self.write(|draft| Ok(Answer::Delete(draft.delete(delete)))).map(Some);
            }
            Action::Txn(txn) => return self.write(|draft| draft.txn(txn).map(Answer::Txn)).map(Some),
            Action::Compact(compaction) => self.compact(compaction.revision)?,
            Action::LeaseGrant(grant) if grant.ttl > TTL_SECONDS_MAX => return Err(ApiError::LeaseTtlTooLarge),
            Action::LeaseGrant(grant) if self.state.leases.contains_key(&grant.id) => {
                return Err(ApiError::LeaseExists);
            }
            &Action::LeaseGrant(LeaseGrantRequest { id, ttl }) => {
                self.restart_lease(id, ttl);
                return Ok(Some(Answer::Grant(LeaseGrantResponse { id, ttl, ..Default::default() })));
            }
            &Action::LeaseRenew(LeaseKeepAliveRequest { id }) => {
                let ttl = self.state.leases.get(&id).map(|lease| lease.ttl_seconds);
                ttl.inspect(|&ttl| self.restart_lease(id, ttl));
                return Ok(Some(Answer::Renew(LeaseKeepAliveResponse { header: None, id, ttl: ttl.unwrap_or(0) })));
            }
            Action::LeaseRevoke(revoke) => self.revoke(revoke.id).ok_or(ApiError::LeaseNotFound)?,
            Action::Alarm(request) => {
                return Ok(Some(Answer::Alarm(AlarmResponse { header: None, alarms: self.alarm(request) })));
            }
            Action::Auth(auth) => {
                Arc::make_mut(&mut self.state.rights).change(auth.change.as_ref().expect("a change is named"))?;
            }
            // Simulated wall clocks are never behind the revision, so the clock alone decides where it skips to.
            Action::Skip(skip) => self.applied_changes.skip_to(skip.wall_clock_ms as Revision * 1000),
            Action::ClockStep(step) => {
                self.step(*step);
                self.znodes.step(*step, self.state.at);
            }
            Action::Znodes(command) => self.znodes.apply(command.clone(), self.state.nospace.is_empty(), self.state.at),
            Action::Login(_) | Action::MemberDiffers(_) | Action::ComparisonMark(_) => {}
        }
        Ok(None)
    }

    /// Makes one revision of whatever `change` writes, unless it fails.
    fn write<T>(&mut self, change: impl FnOnce(&mut Draft) -> Result<T, ApiError>) -> Result<T, ApiError> {
        self.state.revision = self.applied_changes.revision();
        let mut draft = Draft::new(&self.state, &self.applied_changes);
        let (result, kvs) = (change(&mut draft)?, draft.written);
        for kv in &kvs {
            self.history_bytes += size_of(kv);
            if kv.version > 0 {
                self.keys.insert(kv.key.clone(), kv.clone())
            } else {
                self.keys.remove(&kv.key)
            };
        }
        if !kvs.is_empty() {
            self.applied_changes.push(Change { kvs, known_at: self.state.at });
        }
        Ok(result)
    }

    fn compact(&mut self, revision: Revision) -> Result<(), ApiError> {
        if revision <= self.state.compacted {
            return Err(ApiError::Compacted);
        } else if revision > self.applied_changes.revision() {
            return Err(ApiError::FutureRevision);
        }
        let kvs = self.applied_changes.changes().flat_map(|(_, change)| &change.kvs);
        let is_kept = |kv: &&KeyValue| {
            kv.mod_revision > revision || self.applied_changes.get(&kv.key, revision).is_some_and(|kept| kept == *kv)
        };
        (self.history_bytes, self.state.compacted) = (kvs.filter(is_kept).map(size_of).sum(), revision);
        Ok(())
    }

    fn alarm(&mut self, request: &AlarmRequest) -> Vec<AlarmMember> {
        match (request.action(), request.alarm()) {
            (AlarmAction::Get, kind) => return self.state.alarms(kind),
            (_, AlarmType::None) => return Vec::new(),
            // No run raises CORRUPT by request, and any other cause is a violation.
            (_, AlarmType::Corrupt) => {}
            (AlarmAction::Activate, _) => _ = Arc::make_mut(&mut self.state.nospace).insert(request.member_id, true),
            (AlarmAction::Deactivate, _) => _ = Arc::make_mut(&mut self.state.nospace).remove(&request.member_id),
        }
        vec![AlarmMember { member_id: request.member_id, alarm: request.alarm }]
    }

    fn restart_lease(&mut self, id: LeaseId, ttl_seconds: i64) {
        self.renewals += 1;
        Arc::make_mut(&mut self.state.leases)
            .insert(id, Lease { ttl_seconds, renewal: self.renewals, deadline_ms: None });
    }

    fn revoke(&mut self, id: LeaseId) -> Option<()> {
        Arc::make_mut(&mut self.state.leases).remove(&id)?;
        let keys = Vec::from_iter(self.keys.values().filter(|kv| kv.lease == id).map(|kv| kv.key.clone()));
        let delete_all = |draft: &mut Draft| {
            keys.into_iter().for_each(|key| draft.delete_key(key));
            Ok(())
        };
        self.write(delete_all).ok()
    }

    fn step(&mut self, step: ClockStep) {
        self.state.clock_ms += step.elapsed_ms.min(LEASE_STEP_MAX.as_millis() as u64);
        let (clock_ms, leases) = (self.state.clock_ms, Arc::make_mut(&mut self.state.leases));
        for lease in leases.values_mut().filter(|lease| lease.renewal <= step.renewals_seen) {
            lease.deadline_ms.get_or_insert(clock_ms + lease.ttl_seconds as u64 * 1000);
        }
        let deadlines = leases.iter().filter_map(|(&id, lease)| Some((lease.deadline_ms?, id)));
        let mut overdue: Vec<_> = deadlines.filter(|&(deadline_ms, _)| deadline_ms < clock_ms).collect();
        overdue.sort_unstable();
        overdue.into_iter().for_each(|(_, id)| _ = self.revoke(id));
    }
}
