//! What reads see of the section. A clone is cheap, and later commands do not change it.

use std::ops::Bound;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

use super::catalog::Catalog;
use super::indexes::Indexes;
use super::naming::NodeName;
use super::usage::Usage;
use crate::proto::consul::scope::Kind;
use crate::proto::consul::{KeyEntry, Scope, Session, Token};

/// A read of more rows or bytes than these is done on another thread.
const SMALL_READ_ROWS_MAX: usize = 64;
const SMALL_READ_BYTES_MAX: usize = 64 << 10;

/// The keys, sessions, catalog and tokens at one point of the log.
#[derive(Clone, Default)]
pub struct View {
    pub(super) has_begun: bool,
    pub(super) indexes: Indexes,
    pub(super) keys: OrdMap<Arc<str>, Arc<KeyEntry>>,
    /// Each session's id, with each key that it holds.
    pub(super) locks: OrdSet<(String, String)>,
    pub(super) sessions: OrdMap<String, Arc<Session>>,
    /// A node, the id of one of its checks or else nothing, and the id of a session that ends with that check or node.
    pub(super) dependents: OrdSet<(NodeName, String, String)>,
    pub(super) catalog: Catalog,
    /// The tokens, by the digest of their secret.
    pub(super) tokens: OrdMap<Vec<u8>, Arc<Token>>,
    /// The usage of the keys and sessions.
    pub(super) usage: Usage,
}

impl View {
    /// Whether the section has had a command. Until then the catalog lacks the registry's instances.
    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    pub fn key(&self, key: &str) -> Option<&Arc<KeyEntry>> {
        self.keys.get(key)
    }

    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    /// The keys from `first` on, in order.
    pub fn keys_from(&self, first: &str) -> impl Iterator<Item = &Arc<KeyEntry>> + use<'_> {
        self.keys.range::<_, Arc<str>>((Bound::Included(Arc::from(first)), Bound::Unbounded)).map(|(_, entry)| entry)
    }

    pub fn keys_under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a Arc<KeyEntry>> {
        self.keys_from(prefix).take_while(move |entry| entry.key.starts_with(prefix))
    }

    pub fn session(&self, id: &str) -> Option<&Session> {
        self.sessions.get(id).map(Arc::as_ref)
    }

    pub fn sessions(&self) -> impl Iterator<Item = &Session> {
        self.sessions.values().map(Arc::as_ref)
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn tokens(&self) -> impl Iterator<Item = &Token> {
        self.tokens.values().map(Arc::as_ref)
    }

    /// The index of the latest change in `scope`. It never falls, and is never zero.
    pub fn index_of(&self, scope: &Scope) -> u64 {
        let index = match scope.kind() {
            Kind::Key => self.key(&scope.name).map_or_else(|| self.indexes.of(scope), |entry| entry.modify_index),
            Kind::Prefix if scope.name.is_empty() => self.indexes.of(scope),
            Kind::Prefix => {
                let written = self.keys_under(&scope.name).map(|entry| entry.modify_index);
                written.fold(self.indexes.of_deletions_under(&scope.name), u64::max)
            }
            _ => self.indexes.of(scope),
        };
        index.max(self.indexes.lowest())
    }

    /// Whether reading `scope` may take long enough to hold up other requests.
    pub fn is_large(&self, scope: &Scope) -> bool {
        let is_over = |sizes: &mut dyn Iterator<Item = usize>| {
            let (rows, bytes) =
                sizes.take(SMALL_READ_ROWS_MAX + 1).fold((0, 0), |(rows, bytes), size| (rows + 1, bytes + size));
            rows > SMALL_READ_ROWS_MAX || bytes > SMALL_READ_BYTES_MAX
        };
        let Scope { datacenter, name, .. } = scope;
        match scope.kind() {
            Kind::Key => false,
            Kind::Prefix => {
                is_over(&mut self.keys_under(name).map(|entry| entry.value.len()))
                    || is_over(&mut self.indexes.deletions_under(name).map(|_| 0))
            }
            Kind::Sessions => self.sessions.len() > SMALL_READ_ROWS_MAX,
            Kind::Service => is_over(&mut self.catalog.instances(datacenter, name).map(|_| 0)),
            Kind::Node => {
                self.catalog.node(datacenter, name).is_some_and(|node| node.row_count() > SMALL_READ_ROWS_MAX)
            }
            Kind::Nodes | Kind::Services | Kind::Checks => self.catalog.usage.rows > SMALL_READ_ROWS_MAX as u64,
        }
    }

    /// Tokens count nothing: they have a limit of their own, so that they can be made under NOSPACE.
    pub(super) fn usage(&self) -> Usage {
        Usage { rows: self.usage.rows + self.catalog.usage.rows, bytes: self.usage.bytes + self.catalog.usage.bytes }
    }

    /// Stores a key's entry as it is, or removes the key.
    pub(super) fn store_key(&mut self, key: &str, entry: Option<Arc<KeyEntry>>) {
        let old = match (&entry, self.keys.get_mut(key)) {
            (Some(entry), Some(stored)) => Some(std::mem::replace(stored, entry.clone())),
            (Some(entry), None) => self.keys.insert(key.into(), entry.clone()),
            (None, _) => self.keys.remove(key),
        };
        let lock = |entry: &KeyEntry| (!entry.session.is_empty()).then(|| (entry.session.clone(), key.to_owned()));
        if let Some(old) = old {
            self.usage.remove(&*old);
            lock(&old).inspect(|lock| _ = self.locks.remove(lock));
        }
        if let Some(entry) = entry {
            self.usage.add(&*entry);
            self.locks.extend(lock(&entry));
        }
    }

    /// Stores a session whose id is new.
    pub(super) fn store_session(&mut self, session: Session) {
        self.usage.add(&session);
        self.dependents.extend(dependencies_of(&session));
        self.sessions.insert(session.id.clone(), Arc::new(session));
    }

    pub(super) fn remove_session(&mut self, id: &str) -> Option<Arc<Session>> {
        let session = self.sessions.remove(id)?;
        self.usage.remove(&*session);
        dependencies_of(&session).for_each(|dependency| _ = self.dependents.remove(&dependency));
        Some(session)
    }
}

fn dependencies_of(session: &Session) -> impl Iterator<Item = (NodeName, String, String)> {
    let checks = session.node_checks.iter().chain(&session.service_checks).cloned().chain([String::new()]);
    checks.map(|check| (NodeName::new(&session.datacenter, &session.node), check, session.id.clone()))
}
