//! Sessions, which hold locks on keys until their TTL runs out, a check of theirs fails, or they are destroyed.

use std::sync::Arc;

use super::naming::NodeName;
use super::{Consul, Outcome, Refusal, Rights};
use crate::proto::consul::timer_key::Kind;
use crate::proto::consul::{KeyEntry, Scope, Session, Status, TimerKey};

/// Consul ends a session only after twice its TTL, and clients such as Patroni count on that.
const TTL_FACTOR: u64 = 2;
const LOCK_DELAY_MS_MAX: u64 = 60_000;

fn timer_of(id: &str) -> TimerKey {
    TimerKey { kind: Kind::Session.into(), id: id.to_owned(), ..TimerKey::default() }
}

impl Consul {
    pub(super) fn create_session(&mut self, session: &Session, rights: &Rights) -> Result<Outcome, Refusal> {
        let node = self.view.catalog.node(&session.datacenter, &session.node);
        let node = node.ok_or_else(|| Refusal::failed("Missing node registration"))?;
        for id in session.node_checks.iter().chain(&session.service_checks) {
            match node.check(id).map(|check| check.status()) {
                None => return Err(Refusal::failed(format!("Missing check '{id}' registration"))),
                Some(Status::Critical) => return Err(Refusal::failed(format!("Check '{id}' is in critical state"))),
                Some(_) => {}
            }
        }
        if session.id.is_empty() || self.view.session(&session.id).is_some() {
            return Err(Refusal::failed("the session's id is taken; try again"));
        }
        self.view.store_session(Session {
            owner: rights.user.clone(),
            create_index: self.next_index(),
            ..session.clone()
        });
        self.note_change(Scope::sessions());
        self.renew_session(&session.id)
    }

    pub(super) fn renew_session(&mut self, id: &str) -> Result<Outcome, Refusal> {
        let session = self.view.session(id).cloned();
        let session = session.ok_or_else(|| Refusal::not_found(format!("Session id '{id}' not found")))?;
        if session.ttl_ms > 0 {
            self.start_timer(timer_of(id), session.ttl_ms.saturating_mul(TTL_FACTOR));
        }
        Ok(Outcome::Session(Box::new(session)))
    }

    pub(super) fn end_session(&mut self, id: &str) {
        let Some(session) = self.view.remove_session(id) else { return };
        self.timers.cancel(&timer_of(id));
        self.note_change(Scope::sessions());
        let locks = self.view.locks.range((id.to_owned(), String::new())..).take_while(|(holder, _)| holder == id);
        let held: Vec<Arc<KeyEntry>> = locks.filter_map(|(_, key)| self.view.key(key).cloned()).collect();
        let delay_ms = session.lock_delay_ns.div_ceil(1_000_000).min(LOCK_DELAY_MS_MAX);
        for entry in held {
            if delay_ms > 0 {
                self.start_timer(TimerKey::lock_delay(&entry.key), delay_ms);
            }
            if session.deletes_keys {
                self.delete_key(&entry.key);
            } else {
                self.put_key(KeyEntry { session: String::new(), ..KeyEntry::clone(&entry) }, Some(entry));
            }
        }
    }

    /// Ends the sessions that have this check, or all of the node's if `check_id` is empty.
    pub(super) fn end_sessions_of(&mut self, node: &NodeName, check_id: &str) {
        let from_first = self.view.dependents.range((node.clone(), check_id.to_owned(), String::new())..);
        let dependents = from_first.take_while(|(of, check, _)| of == node && check == check_id);
        for id in Vec::from_iter(dependents.map(|(.., id)| id.clone())) {
            self.end_session(&id);
        }
    }
}
