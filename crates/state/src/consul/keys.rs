//! Operations on Consul's keys, alone or in a transaction. A single write is a transaction of one operation.

use std::sync::Arc;

use bytes::Bytes;

use super::{Consul, View};
use crate::proto::consul::key_operation::Verb;
use crate::proto::consul::{KeyEntry, KeyOperation, Scope, TimerKey};

pub const KEY_BYTES_MAX: usize = 4 << 10;
pub const VALUE_BYTES_MAX: usize = 512 << 10;
/// The most keys that the reads of one transaction return. Other commands wait while they are listed.
const RESULTS_MAX: usize = 10_000;

/// The entries that a transaction has read or written, or else every operation that failed.
pub type TxnOutcome = Result<Vec<KeyResult>, Vec<(usize, OperationFailure)>>;

#[derive(Clone, Debug, PartialEq)]
pub struct KeyResult {
    pub entry: Arc<KeyEntry>,
    /// Only the operations that get a key show its value.
    pub shows_value: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OperationFailure {
    /// The operation's condition does not hold, to which a single write answers `false`.
    Unmet(String),
    Invalid(String),
}

use OperationFailure::{Invalid, Unmet};

impl KeyOperation {
    pub fn only_reads(&self) -> bool {
        !self.stores() && !matches!(self.verb(), Verb::Unlock | Verb::Delete | Verb::DeleteTree | Verb::DeleteCas)
    }

    /// Whether the operation may add a key. A release is left out, so that locks can be given up under NOSPACE.
    pub fn stores(&self) -> bool {
        matches!(self.verb(), Verb::Set | Verb::Cas | Verb::Lock)
    }

    pub fn covers_tree(&self) -> bool {
        matches!(self.verb(), Verb::GetTree | Verb::DeleteTree)
    }
}

impl TimerKey {
    pub(super) fn lock_delay(key: &str) -> Self {
        Self { kind: crate::proto::consul::timer_key::Kind::LockDelay.into(), id: key.to_owned(), ..Self::default() }
    }
}

/// Runs every operation, also after one has failed.
fn run_all(
    operations: &[KeyOperation],
    mut run: impl FnMut(&KeyOperation, &mut Vec<KeyResult>) -> Result<(), OperationFailure>,
) -> TxnOutcome {
    let mut results = Vec::new();
    let numbered = operations.iter().enumerate();
    let failures =
        Vec::from_iter(numbered.filter_map(|(at, operation)| Some((at, run(operation, &mut results).err()?))));
    if failures.is_empty() { Ok(results) } else { Err(failures) }
}

impl View {
    /// Runs a transaction whose operations [only read](KeyOperation::only_reads).
    pub fn read_txn(&self, operations: &[KeyOperation]) -> TxnOutcome {
        run_all(operations, |operation, results| self.read(operation, results))
    }

    fn read(&self, operation: &KeyOperation, results: &mut Vec<KeyResult>) -> Result<(), OperationFailure> {
        let KeyOperation { key, index, session, .. } = operation;
        let verb = operation.verb();
        let entry = match (verb, self.key(key)) {
            (Verb::GetTree, _) => {
                let room = RESULTS_MAX.saturating_sub(results.len());
                let mut entries = self.keys_under(key).cloned();
                results.extend(entries.by_ref().take(room).map(|entry| KeyResult { entry, shows_value: true }));
                let too_many =
                    || Invalid(format!("a transaction returns at most {RESULTS_MAX} keys; list them with ?recurse"));
                return entries.next().map_or(Ok(()), |_| Err(too_many()));
            }
            (Verb::CheckNotExists, None) => return Ok(()),
            (Verb::CheckNotExists, Some(_)) => Err(format!("key {key:?} exists")),
            (Verb::GetOrEmpty, None) => Ok(Arc::new(KeyEntry { key: key.clone(), ..KeyEntry::default() })),
            (Verb::CheckIndex, None) => Err(format!("failed to check index, key {key:?} doesn't exist")),
            (Verb::CheckSession, None) => Err(format!("failed to check session, key {key:?} doesn't exist")),
            (_, None) => Err(format!("key {key:?} doesn't exist")),
            (Verb::CheckIndex, Some(entry)) if entry.modify_index != *index => Err(format!(
                "failed index check for key {key:?}, current modify index {} != {index}",
                entry.modify_index
            )),
            (Verb::CheckSession, Some(entry)) if entry.session != *session => {
                Err(format!("failed session check for key {key:?}, current session {:?} != {session:?}", entry.session))
            }
            (_, Some(entry)) => Ok(entry.clone()),
        };
        results.push(KeyResult {
            entry: entry.map_err(Unmet)?,
            shows_value: matches!(verb, Verb::Get | Verb::GetOrEmpty),
        });
        Ok(())
    }
}

impl Consul {
    pub(super) fn txn(&mut self, operations: &[KeyOperation]) -> TxnOutcome {
        // One operation fails before it changes anything, and a copy of the view would make it copy what it changes.
        let before = (operations.len() > 1).then(|| (self.view.clone(), self.changed.len()));
        let outcome = run_all(operations, |operation, results| self.run_operation(operation, results));
        if let Some((view, changes)) = before.filter(|_| outcome.is_err()) {
            self.view = view;
            self.changed.truncate(changes);
        }
        outcome
    }

    fn run_operation(
        &mut self,
        operation: &KeyOperation,
        results: &mut Vec<KeyResult>,
    ) -> Result<(), OperationFailure> {
        let KeyOperation { key, index, session, .. } = operation;
        let old = self.view.key(key).cloned();
        let (holder, lock_index) = old.as_ref().map_or(("", 0), |old| (&old.session, old.lock_index));
        let is_stale = old.as_ref().map_or(0, |old| old.modify_index) != *index;
        let (holder, lock_index) = match operation.verb() {
            Verb::Cas if is_stale => return Err(Unmet(format!("failed to set key {key:?}, index is stale"))),
            // As in Consul, a plain write keeps the holder, and yet resets the count of holds.
            Verb::Set | Verb::Cas => (holder, 0),
            Verb::Lock | Verb::Unlock if session.is_empty() => return Err(Invalid("missing session".to_owned())),
            Verb::Lock => {
                self.check_lockable(key, holder, session)?;
                (session.as_str(), lock_index + u64::from(holder != session))
            }
            Verb::Unlock if holder == session => ("", lock_index),
            Verb::Unlock => {
                return Err(Unmet(format!(
                    "failed to unlock key {key:?}, lock isn't held, or is held by another session"
                )));
            }
            Verb::DeleteCas if old.is_some() && is_stale => {
                return Err(Unmet(format!("failed to delete key {key:?}, index is stale")));
            }
            Verb::Delete | Verb::DeleteCas => {
                self.delete_key(key);
                return Ok(());
            }
            Verb::DeleteTree => {
                Vec::from_iter(self.view.keys_under(key).cloned()).iter().for_each(|entry| self.delete_key(&entry.key));
                return Ok(());
            }
            _ => return self.view.read(operation, results),
        };
        // The copy keeps no file of the log mapped.
        let (value, flags) = (Bytes::copy_from_slice(&operation.value), operation.flags);
        let entry =
            KeyEntry { key: key.clone(), value, flags, session: holder.to_owned(), lock_index, ..KeyEntry::default() };
        results.push(KeyResult { entry: self.put_key(entry, old), shows_value: false });
        Ok(())
    }

    fn check_lockable(&self, key: &str, holder: &str, session: &str) -> Result<(), OperationFailure> {
        if self.timers.get(&TimerKey::lock_delay(key)).is_some() {
            Err(Unmet(format!("failed to lock key {key:?} due to lock delay")))
        } else if self.view.session(session).is_none() {
            Err(Invalid(format!("invalid session {session:?}")))
        } else if !holder.is_empty() && holder != session {
            Err(Unmet(format!("failed to lock key {key:?}, lock is already held")))
        } else {
            Ok(())
        }
    }

    /// Gives `entry` its indexes and stores it, unless `old` is the same. Returns what is stored.
    pub(super) fn put_key(&mut self, mut entry: KeyEntry, old: Option<Arc<KeyEntry>>) -> Arc<KeyEntry> {
        let index = self.next_index();
        (entry.create_index, entry.modify_index) =
            old.as_ref().map_or((index, 0), |old| (old.create_index, old.modify_index));
        if let Some(old) = old.filter(|old| **old == entry) {
            return old;
        }
        let entry = Arc::new(KeyEntry { modify_index: index, ..entry });
        self.view.store_key(&entry.key, Some(entry.clone()));
        self.view.indexes.record(Scope::prefix(""), index);
        self.changed.push(Scope::key(&entry.key));
        entry
    }

    pub(super) fn delete_key(&mut self, key: &str) {
        if self.view.key(key).is_some() {
            self.view.store_key(key, None);
            self.view.indexes.record(Scope::prefix(""), self.next_index());
            self.note_change(Scope::key(key));
        }
    }
}
