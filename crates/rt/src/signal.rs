//! A value that tasks can wait on.
//!
//! tokio's `watch` channel wakes its waiters in an order drawn from a process-wide random generator, so a simulation
//! that used it could not be replayed from its seed.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{RwLock, RwLockReadGuard};
use tokio::sync::Notify;

/// A shared value that wakes waiting tasks when it changes, in a deterministic order.
#[derive(Default)]
pub struct Signal<T> {
    value: RwLock<T>,
    version: AtomicU64,
    changed: Notify,
}

impl<T> Signal<T> {
    pub fn new(value: T) -> Self {
        Self { value: RwLock::new(value), version: AtomicU64::new(0), changed: Notify::new() }
    }

    pub fn borrow(&self) -> RwLockReadGuard<'_, T> {
        self.value.read()
    }

    /// How many times the value has changed.
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    /// Edits the value in place. `change` returns whether it changed anything, and waiters are woken only if so.
    pub fn modify(&self, change: impl FnOnce(&mut T) -> bool) -> bool {
        let mut value = self.value.write();
        let changed = change(&mut value);
        if changed {
            self.version.fetch_add(1, Ordering::Release);
            drop(value);
            self.wake();
        }
        changed
    }

    /// Wakes every waiter to check its condition again.
    pub fn wake(&self) {
        self.changed.notify_waiters();
    }

    pub async fn wait_for<U>(&self, mut found: impl FnMut(&T) -> Option<U>) -> U {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = found(&self.borrow()) {
                return found;
            }
            changed.await;
        }
    }

    pub async fn wait_until(&self, mut holds: impl FnMut(&T) -> bool) {
        self.wait_for(|value| holds(value).then_some(())).await;
    }
}

impl<T: Clone + PartialEq> Signal<T> {
    pub fn get(&self) -> T {
        self.borrow().clone()
    }

    /// Edits the value, and returns whether it differs from before. Waiters are woken only if it does.
    pub fn update(&self, change: impl FnOnce(&mut T)) -> bool {
        self.modify(|value| {
            let before = value.clone();
            change(value);
            *value != before
        })
    }
}
