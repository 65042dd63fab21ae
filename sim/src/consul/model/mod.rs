//! A simple model of the section behind Consul's API. It keeps no index of anything, and looks at all rows to find what
//! follows from a change. It knows only the refusals that the workload can meet.

mod catalog;
pub mod keys;
mod records;
pub mod rights;
pub mod section;
pub mod timers;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use quorate_state::proto::consul::command::Kind;
use quorate_state::proto::consul::key_operation::Verb;
use quorate_state::proto::consul::{Command, KeyEntry, KeyOperation, Session, Status};
use quorate_state::proto::store::{ClockStep, Identity};

use self::keys::{Draft, Results};
use self::rights::Grants;
use self::section::{Section, node_name};
use self::timers::{Purpose, Timers};
use crate::auth::model::Rights;

const LOCK_DELAY_MS_MAX: u64 = 60_000;

/// What a command returns if it is not refused.
#[derive(Clone, Debug)]
pub enum Done {
    Plain,
    Txn(Results),
    Session(Box<Session>),
}

/// What a command returns, or the HTTP status of its refusal.
pub type Outcome = Result<Done, u32>;

pub fn adds_data(command: &Command) -> bool {
    match &command.kind {
        Some(Kind::Txn(txn)) => txn.operations.iter().any(|it| matches!(it.verb(), Verb::Set | Verb::Cas | Verb::Lock)),
        kind => matches!(kind, Some(Kind::CreateSession(_) | Kind::Register(_))),
    }
}

#[derive(Default)]
pub struct Model {
    /// The same allocation for as long as nothing in it changes.
    pub section: Arc<Section>,
    pub timers: Timers,
    pub size_bytes: u64,
    /// The outcome of the current command, if it is for this section.
    pub outcome: Option<Outcome>,
    /// Whether the current command gets an index.
    has_changed: bool,
    /// The records of the services that Consul's API has registered, by their keys in the registry.
    records: BTreeMap<Bytes, Bytes>,
}

impl Model {
    pub fn apply(&mut self, command: &Command, rights: &Rights, caller: &Identity) {
        self.outcome = Some(self.run(command, rights, caller));
    }

    fn run(&mut self, command: &Command, rights: &Rights, caller: &Identity) -> Outcome {
        let kind = command.kind.as_ref().expect("a command has a kind");
        let grants = Grants::of(rights, &self.section, &command.token_digest, caller);
        let user = grants.filter(|grants| grants.allow(kind, &self.section)).ok_or(403_u32)?.user;
        if !self.section.has_begun {
            self.edit().has_begun = true;
        }
        match kind {
            Kind::Begin(_) => {}
            Kind::Txn(txn) => return Ok(Done::Txn(self.txn(&txn.operations))),
            Kind::CreateSession(session) => return self.create_session(Session { owner: user, ..session.clone() }),
            Kind::RenewSession(id) => return self.renew_session(id),
            Kind::DestroySession(id) => self.end_sessions(|_, session| session.id == *id),
            Kind::Register(register) => self.register(register),
            Kind::Deregister(deregister) => self.deregister(deregister)?,
            Kind::UpdateCheck(update) => self.update_check(update)?,
            Kind::Report(report) => self.take_report(report),
            Kind::AddToken(token) if !rights.users.contains_key(&token.user) => return Err(404),
            Kind::AddToken(token) => _ = self.edit().tokens.insert(token.digest.clone(), token.clone()),
            Kind::RevokeToken(id) => self.edit().tokens.retain(|_, token| token.id != *id),
        }
        Ok(Done::Plain)
    }

    pub fn step(&mut self, step: &ClockStep) {
        if self.section.has_begun {
            self.timers.advance(step);
        }
        while let Some(purpose) = self.timers.expire_next() {
            match purpose {
                Purpose::Session(id) => self.end_sessions(|_, session| session.id == id),
                Purpose::LockDelay(_) => {}
                Purpose::CheckTtl(node, id) => self.expire_check(&node, &id),
                Purpose::CheckOutput(node, id) => self.publish_output(&node, &id),
                Purpose::CheckCritical(node, id) => self.remove_failed(&node, &id),
            }
        }
    }

    /// Moves the index to the one that `after` makes of the next.
    pub fn skip(&mut self, after: impl Fn(u64) -> u64) {
        self.edit().changes = after(self.section.index() + 1) - 1;
    }

    pub fn revoke_tokens_without_user(&mut self, rights: &Rights) {
        if self.section.tokens.values().any(|token| !rights.users.contains_key(&token.user)) {
            self.edit().tokens.retain(|_, token| rights.users.contains_key(&token.user));
        }
    }

    /// Ends the command that began with the section `before`.
    pub fn finish(&mut self, before: &Arc<Section>) {
        if std::mem::take(&mut self.has_changed) {
            self.edit().changes += 1;
        }
        if !Arc::ptr_eq(before, &self.section) {
            self.size_bytes = self.section.size_bytes();
        }
    }

    fn edit(&mut self) -> &mut Section {
        Arc::make_mut(&mut self.section)
    }

    /// Like [`edit`](Self::edit), for a change that gives the command an index.
    fn change(&mut self) -> &mut Section {
        self.has_changed = true;
        self.edit()
    }

    fn txn(&mut self, operations: &[KeyOperation]) -> Results {
        let mut draft = Draft::new(&self.section);
        let shown =
            draft.run(operations, |key| self.timers.duration_of(&Purpose::LockDelay(key.to_owned())).is_some())?;
        if draft.has_changed {
            self.change().keys = draft.keys.into();
        }
        Ok(shown)
    }

    fn create_session(&mut self, session: Session) -> Outcome {
        if has_failed(&self.section, &session) {
            return Err(500);
        }
        let (id, create_index) = (session.id.clone(), self.section.index() + 1);
        Arc::make_mut(&mut self.change().sessions).insert(id.clone(), Session { create_index, ..session });
        self.renew_session(&id)
    }

    fn renew_session(&mut self, id: &str) -> Outcome {
        let session = self.section.sessions.get(id).ok_or(404_u32)?;
        self.timers.restart(Purpose::Session(id.to_owned()), 2 * session.ttl_ms);
        Ok(Done::Session(session.clone().into()))
    }

    fn end_sessions(&mut self, ends: impl Fn(&Section, &Session) -> bool) {
        let section = self.section.clone();
        for session in section.sessions.values().filter(|session| ends(&section, session)) {
            self.timers.restart(Purpose::Session(session.id.clone()), 0);
            let mut draft = Draft::new(&self.section);
            for held in section.keys.values().filter(|entry| entry.session == session.id) {
                let delay_ms = session.lock_delay_ns.div_ceil(1_000_000).min(LOCK_DELAY_MS_MAX);
                self.timers.restart(Purpose::LockDelay(held.key.clone()), delay_ms);
                draft.put(KeyEntry { session: String::new(), ..held.clone() });
                draft.delete_where(|key| session.deletes_keys && key == held.key);
            }
            self.change().keys = draft.keys.into();
            Arc::make_mut(&mut self.change().sessions).remove(&session.id);
        }
    }
}

/// Whether the session's node is missing, or one of its checks is missing or critical.
fn has_failed(section: &Section, session: &Session) -> bool {
    let node = node_name(&session.datacenter, &session.node);
    let is_failing = |id: &String| section.check(&node, id).is_none_or(|check| check.status() == Status::Critical);
    !section.nodes.contains_key(&node) || session.node_checks.iter().chain(&session.service_checks).any(is_failing)
}
