//! What the operations of a transaction do to Consul's keys.

use bytes::Bytes;
use quorate_state::proto::consul::key_operation::Verb;
use quorate_state::proto::consul::{KeyEntry, KeyOperation};

use super::section::{Keys, Section};

/// Why an operation failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    Unmet,
    NoSuchSession,
}

/// The entries that a transaction shows, or the position of each operation that failed.
pub type Results = Result<Vec<KeyEntry>, Vec<(usize, Failure)>>;

pub fn is_read(operation: &KeyOperation) -> bool {
    use Verb::*;
    matches!(operation.verb(), Get | GetOrEmpty | GetTree | CheckIndex | CheckSession | CheckNotExists)
}

/// The keys with the writes of a transaction so far.
pub struct Draft<'a> {
    pub keys: Keys,
    pub has_changed: bool,
    section: &'a Section,
}

impl<'a> Draft<'a> {
    pub fn new(section: &'a Section) -> Self {
        Self { keys: Keys::clone(&section.keys), has_changed: false, section }
    }

    /// `is_delayed` says whether a key is under a lock delay.
    pub fn run(&mut self, operations: &[KeyOperation], is_delayed: impl Fn(&str) -> bool) -> Results {
        let (mut shown, mut failures) = (Vec::new(), Vec::new());
        for (at, operation) in operations.iter().enumerate() {
            match self.run_one(operation, is_delayed(&operation.key)) {
                Ok(entries) if matches!(operation.verb(), Verb::Get | Verb::GetOrEmpty | Verb::GetTree) => {
                    shown.extend(entries)
                }
                Ok(entries) => shown.extend(entries.into_iter().map(|entry| KeyEntry { value: Bytes::new(), ..entry })),
                Err(failure) => failures.push((at, failure)),
            }
        }
        if failures.is_empty() { Ok(shown) } else { Err(failures) }
    }

    fn run_one(&mut self, operation: &KeyOperation, is_delayed: bool) -> Result<Vec<KeyEntry>, Failure> {
        let KeyOperation { key, index, session, .. } = operation;
        let exists = self.keys.contains_key(key);
        let old = self.keys.get(key).cloned().unwrap_or(KeyEntry { key: key.clone(), ..KeyEntry::default() });
        let (has_index, is_holder) = (old.modify_index == *index, old.session == *session);
        let is_met = match operation.verb() {
            Verb::Set | Verb::GetOrEmpty | Verb::GetTree | Verb::Delete | Verb::DeleteTree => true,
            Verb::Lock if is_delayed => false,
            Verb::Lock if !self.section.sessions.contains_key(session) => return Err(Failure::NoSuchSession),
            Verb::Lock => is_holder || old.session.is_empty(),
            Verb::Unlock | Verb::CheckSession => exists && is_holder,
            Verb::Cas => has_index,
            Verb::Get => exists,
            Verb::CheckIndex => exists && has_index,
            Verb::CheckNotExists => !exists,
            Verb::DeleteCas => !exists || has_index,
        };
        let written = KeyEntry { value: operation.value.clone(), flags: operation.flags, ..old.clone() };
        Ok(match operation.verb() {
            _ if !is_met => return Err(Failure::Unmet),
            Verb::Set | Verb::Cas => vec![self.put(KeyEntry { lock_index: 0, ..written })],
            Verb::Lock => {
                let lock_index = old.lock_index + u64::from(!is_holder);
                vec![self.put(KeyEntry { session: session.clone(), lock_index, ..written })]
            }
            Verb::Unlock => vec![self.put(KeyEntry { session: String::new(), ..written })],
            Verb::Get | Verb::GetOrEmpty | Verb::CheckIndex | Verb::CheckSession => vec![old],
            Verb::GetTree => self.keys.values().filter(|entry| entry.key.starts_with(key)).cloned().collect(),
            Verb::CheckNotExists => Vec::new(),
            Verb::Delete | Verb::DeleteCas => self.delete_where(|other| other == key),
            Verb::DeleteTree => self.delete_where(|other| other.starts_with(key)),
        })
    }

    /// Stores an entry that has the indexes of the one that it replaces, or none.
    pub fn put(&mut self, mut entry: KeyEntry) -> KeyEntry {
        if self.keys.get(&entry.key) != Some(&entry) {
            (entry.modify_index, self.has_changed) = (self.section.index() + 1, true);
            if entry.create_index == 0 {
                entry.create_index = entry.modify_index;
            }
            self.keys.insert(entry.key.clone(), entry.clone());
        }
        entry
    }

    /// Returns what a deletion shows, which is nothing.
    pub fn delete_where(&mut self, is_deleted: impl Fn(&str) -> bool) -> Vec<KeyEntry> {
        self.has_changed |= self.keys.extract_if(.., |key, _| is_deleted(key)).count() > 0;
        Vec::new()
    }
}
