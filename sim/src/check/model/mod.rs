//! A simple model of the store. It applies the committed log to produce the true history of the keys, each command's
//! outcome, and the rest of the state after each command.

pub mod keys;
mod state;
pub mod validity;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Batch, Entry};
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::*;
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{ClockStep, Command, Identity};
use quorate_state::services::keys::{PLACEMENTS, SKIP};
use quorate_state::services::records::mark;

use self::keys::Draft;
pub use self::state::{Lease, State};
use super::applied_changes::{AppliedChanges, Change, LEASE_STEP_MAX};
use crate::consul::model as consul_model;
use crate::workload::{Answer, steps_of};
use crate::zookeeper::check;
use crate::{LeaseId, Revision};

/// The documented sizes: of an empty store, and of the overhead that each change or lease adds to its key and value.
pub const EMPTY_BYTES: u64 = 4096;
pub const OVERHEAD_BYTES: u64 = 64;
pub const TTL_SECONDS_MAX: i64 = 9_000_000_000;

pub fn size_of(kv: &KeyValue) -> u64 {
    (kv.key.len() + kv.value.len()) as u64 + OVERHEAD_BYTES
}

/// A command in the committed log, with what it should have returned.
pub struct Logged {
    pub at: Duration,
    pub caller: Identity,
    pub action: Action,
    /// The response, if it says more than the revision.
    pub outcome: Result<Option<Answer>, ApiError>,
    pub revision: Revision,
    /// What the section of Consul's API has made of the command, if it got there.
    pub consul: Option<consul_model::Outcome>,
}

/// What the model has made of the committed log.
#[derive(Default)]
pub struct Replay {
    /// The state before the first command, and after each.
    pub states: Vec<State>,
    pub commands: Vec<Logged>,
    pub consul_timers: Vec<consul_model::timers::Countdown>,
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

pub struct Model {
    pub state: State,
    pub applied_changes: AppliedChanges,
    znodes: check::model::Timeline,
    consul: consul_model::Model,
    /// The live keys.
    pub keys: BTreeMap<Bytes, KeyValue>,
    pub renewals: u64,
    pub history_bytes: u64,
}

impl Default for Model {
    fn default() -> Self {
        let state = State { revision: 1, compacted: -1, size_bytes: EMPTY_BYTES, ..State::default() };
        let (applied_changes, znodes, consul, keys) = Default::default();
        Self { state, applied_changes, znodes, consul, keys, renewals: 0, history_bytes: 0 }
    }
}

pub fn truth_of(log: &[(Entry, Duration)]) -> (AppliedChanges, check::model::Timeline, Replay) {
    let mut model = Model::default();
    let mut replay = Replay { states: vec![model.state.clone()], ..Replay::default() };
    for (entry, at) in log {
        let Some(Payload::Batch(batch)) = &entry.payload else { continue };
        (model.state.at, model.consul.timers.now) = (*at, *at);
        for encoded in Batch::decode(batch.clone()).expect("members propose sound batches").commands {
            let (length, command) = (encoded.len() as u64, Command::decode(encoded).expect("and sound commands"));
            let outcome = model.run(&command, length);
            let (caller, action) = (command.caller.unwrap_or_default(), command.action.expect("with an action"));
            let (revision, consul) = (model.state.revision, model.consul.outcome.take());
            replay.commands.push(Logged { at: *at, caller, action, outcome, revision, consul });
            replay.states.push(model.state.clone());
        }
    }
    replay.consul_timers = model.consul.timers.countdowns;
    (model.applied_changes, model.znodes, replay)
}

impl Model {
    /// Applies a command that takes `length` bytes in the log.
    pub fn run(&mut self, command: &Command, length: u64) -> Result<Option<Answer>, ApiError> {
        let outcome = self.execute(command, length);
        (self.state.size_bytes, self.state.revision) = (self.size(), self.applied_changes.revision());
        outcome
    }

    /// Does what restoring a backup with `--bump-revision` does.
    pub fn restore(&mut self, bump: u64) {
        (self.state.nospace, self.state.corrupt) = Default::default();
        if bump > 0 {
            self.state.revision += bump as Revision;
            self.applied_changes.skip_to(self.state.revision);
            self.compact(self.state.revision).expect("the revision is new");
            self.state.size_bytes = self.size();
        }
    }

    pub fn keys_of(&self, lease: LeaseId) -> Vec<Bytes> {
        self.keys.values().filter(|kv| kv.lease == lease).map(|kv| kv.key.clone()).collect()
    }

    /// NOSPACE is raised when a command would exceed the quota that it carries, and cleared below four fifths of that:
    /// before a command that adds data, and after any command that succeeds.
    fn execute(&mut self, command: &Command, length: u64) -> Result<Option<Answer>, ApiError> {
        let action = command.action.as_ref().expect("a command has an action");
        let (keys_of, caller) = (|lease| self.keys_of(lease), command.caller.clone().unwrap_or_default());
        self.state.rights.of(&caller)?.check_action(action, &keys_of)?;
        let changes_data =
            matches!(action, Action::Put(_) | Action::DeleteRange(_) | Action::Txn(_) | Action::Compact(_))
                || matches!(
                    action,
                    Action::LeaseGrant(_) | Action::LeaseRevoke(_) | Action::Znodes(_) | Action::Consul(_)
                );
        if changes_data && self.state.are_all_stopped() {
            return Err(ApiError::Corrupt);
        }
        let grows = match action {
            Action::Txn(txn) => steps_of(txn).into_iter().any(|step| matches!(step, Request::RequestPut(_))),
            Action::Znodes(command) => check::model::adds_data(command),
            Action::Consul(command) => consul_model::adds_data(command),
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
        let revision = self.applied_changes.revision();
        let answer = self.apply(action, &caller)?;
        self.reconcile_registry(revision);
        self.clear_nospace(command.quota_bytes);
        Ok(answer)
    }

    /// Makes the registry and Consul's catalog agree, after a command that began at `revision`.
    fn reconcile_registry(&mut self, revision: Revision) {
        let writes = match (self.state.consul.has_begun, self.consul.section.has_begun) {
            (_, false) => Vec::new(),
            (false, true) => self.consul.reconcile(self.keys.keys(), &self.keys),
            (true, true) => {
                let changes = self.applied_changes.changes_after(revision).flat_map(|change| &change.kvs);
                self.consul.reconcile(changes.map(|kv| &kv.key), &self.keys)
            }
        };
        let write_all = |draft: &mut Draft| {
            for (key, record) in writes {
                match record {
                    Some(value) => _ = draft.put_alone(&PutRequest { key, value, ..PutRequest::default() })?,
                    None => draft.delete_key(key),
                }
            }
            Ok(())
        };
        self.write(write_all).expect("a record needs no lease");
        self.consul.finish(&self.state.consul);
        self.state.consul = self.consul.section.clone();
    }

    fn clear_nospace(&mut self, quota_bytes: u64) {
        if !self.state.nospace.is_empty() && self.size() < quota_bytes / 5 * 4 {
            Arc::make_mut(&mut self.state.nospace).retain(|_, by_request| *by_request);
        }
    }

    fn size(&self) -> u64 {
        let leases = self.state.leases.len() as u64 * OVERHEAD_BYTES;
        EMPTY_BYTES + self.history_bytes + leases + self.znodes.size_bytes() + self.consul.size_bytes
    }

    fn apply(&mut self, action: &Action, caller: &Identity) -> Result<Option<Answer>, ApiError> {
        match action {
            Action::Put(put) => return self.write(|draft| draft.put_alone(put).map(Answer::Put)).map(Some),
            Action::DeleteRange(delete) => {
                return self.write(|draft| Ok(Answer::Delete(draft.delete(delete)))).map(Some);
            }
            Action::Txn(txn) => return self.write(|draft| draft.txn(txn).map(Answer::Txn)).map(Some),
            Action::Compact(compaction) => self.compact(compaction.revision)?,
            Action::LeaseGrant(grant) if grant.id == 0 => return Err(ApiError::LeaseNotFound),
            Action::LeaseGrant(grant) if grant.ttl > TTL_SECONDS_MAX => return Err(ApiError::LeaseTtlTooLarge),
            Action::LeaseGrant(grant) if self.state.leases.contains_key(&grant.id) => {
                return Err(ApiError::LeaseExists);
            }
            &Action::LeaseGrant(LeaseGrantRequest { id, ttl }) => {
                let ttl = ttl.max(1);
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
                return Ok(Some(Answer::Alarm(AlarmResponse {
                    header: None,
                    alarms: self.state.handle_alarm(request),
                })));
            }
            Action::Auth(auth) => {
                Arc::make_mut(&mut self.state.rights).change(auth.change.as_ref().expect("a change is named"))?;
                self.consul.revoke_tokens_without_user(&self.state.rights);
            }
            Action::Skip(skip) => self.skip(skip.wall_clock_ms)?,
            Action::ClockStep(step) => {
                self.step(*step);
                self.znodes.step(*step, self.state.at);
                if !self.state.are_all_stopped() {
                    self.consul.step(step);
                }
            }
            Action::Consul(command) => self.consul.apply(command, &self.state.rights, caller),
            Action::Znodes(command) => self.znodes.apply(command.clone(), self.state.nospace.is_empty(), self.state.at),
            Action::MemberDiffers(differs) => {
                _ = Arc::make_mut(&mut self.state.corrupt).entry(differs.member).or_default()
            }
            Action::Login(_) | Action::ComparisonMark(_) => {}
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
        if revision == self.state.compacted || self.state.is_compacted(revision) {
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

    /// Revisions skip to the clock's microseconds. If that is no step ahead, they skip by 2^32 and its milliseconds.
    fn skip(&mut self, wall_clock_ms: u64) -> Result<(), ApiError> {
        let clock_ms = wall_clock_ms.min((1 << 52) / 1000);
        let after =
            |current: u64| if clock_ms * 1000 > current { clock_ms * 1000 } else { current + (1 << 32) + clock_ms };
        let skipped = self.state.revision + 1..after(self.state.revision as u64) as Revision;
        self.applied_changes.skip_to(skipped.end);
        Arc::make_mut(&mut self.state.skipped).push(skipped);
        Arc::make_mut(&mut self.state.rights).skip(after);
        self.consul.skip(after);
        if self.keys.keys().any(|key| key.starts_with(PLACEMENTS.as_bytes())) {
            self.write(|draft| draft.put_alone(&PutRequest { key: SKIP.into(), value: mark(), ..Default::default() }))?;
        }
        Ok(())
    }

    fn restart_lease(&mut self, id: LeaseId, ttl_seconds: i64) {
        self.renewals += 1;
        Arc::make_mut(&mut self.state.leases)
            .insert(id, Lease { ttl_seconds, renewal: self.renewals, deadline_ms: None });
    }

    fn revoke(&mut self, id: LeaseId) -> Option<()> {
        Arc::make_mut(&mut self.state.leases).remove(&id)?;
        let keys = self.keys_of(id);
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
