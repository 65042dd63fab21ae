//! A value that tasks can wait on.
//!
//! tokio's `watch` channel wakes its waiters in an order drawn from a process-wide generator, so a seed would not
//! replay with it.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{RwLock, RwLockReadGuard};
use tokio::sync::Notify;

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

    /// Counts the changes.
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    /// `change` says whether it changed anything.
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

    /// Has every waiter look again.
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

    /// Returns whether the value is now another.
    pub fn update(&self, change: impl FnOnce(&mut T)) -> bool {
        self.modify(|value| {
            let before = value.clone();
            change(value);
            *value != before
        })
    }
}
