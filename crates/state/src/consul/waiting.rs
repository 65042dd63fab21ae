//! Finds the blocked queries that a change concerns, without visiting the others.

use std::collections::BTreeMap;

use crate::proto::consul::Scope;
use crate::proto::consul::scope::Kind;

/// One value of `T`, such as a signal, for each scope that queries wait on.
pub struct Waiting<T> {
    by_scope: BTreeMap<Scope, T>,
    /// How many of the scopes are prefixes of each length.
    prefix_lengths: BTreeMap<usize, usize>,
}

impl<T> Default for Waiting<T> {
    fn default() -> Self {
        Self { by_scope: BTreeMap::new(), prefix_lengths: BTreeMap::new() }
    }
}

impl<T> Waiting<T> {
    pub fn is_empty(&self) -> bool {
        self.by_scope.is_empty()
    }

    pub fn get(&self, scope: &Scope) -> Option<&T> {
        self.by_scope.get(scope)
    }

    pub fn insert(&mut self, scope: Scope, value: T) {
        self.remove(&scope);
        if scope.kind() == Kind::Prefix {
            *self.prefix_lengths.entry(scope.name.len()).or_default() += 1;
        }
        self.by_scope.insert(scope, value);
    }

    pub fn remove(&mut self, scope: &Scope) -> Option<T> {
        let value = self.by_scope.remove(scope)?;
        if scope.kind() == Kind::Prefix
            && let Some(count) = self.prefix_lengths.remove(&scope.name.len()).filter(|&count| count > 1)
        {
            self.prefix_lengths.insert(scope.name.len(), count - 1);
        }
        Some(value)
    }

    /// Removes the values of `changed`, and of each prefix that covers it.
    pub fn take_concerned(&mut self, changed: &Scope, taken: &mut Vec<T>) {
        taken.extend(self.remove(changed));
        if changed.kind() == Kind::Key {
            let lengths = self.prefix_lengths.range(..=changed.name.len()).map(|(&length, _)| length);
            for prefix in Vec::from_iter(lengths.filter_map(|length| changed.name.get(..length))) {
                taken.extend(self.remove(&Scope::prefix(prefix)));
            }
        }
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = T> + use<T> {
        std::mem::take(self).by_scope.into_values()
    }
}
