//! Stopping a member's tasks.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use quorate_rt::Runtime;
use quorate_rt::signal::Signal;
use quorate_rt::task::unless;

use crate::fault::Fault;

/// A shared stop signal that ends all of a member's tasks, and keeps the first reason given.
#[derive(Clone, Default)]
pub struct Halt(Arc<Signal<Option<Result<(), Fault>>>>);

impl Halt {
    pub fn request(&self, outcome: Result<(), Fault>) {
        self.0.modify(|first| first.is_none() && first.replace(outcome).is_none());
    }

    pub fn is_requested(&self) -> bool {
        self.0.borrow().is_some()
    }

    pub fn reason(&self) -> Option<Result<(), Fault>> {
        self.0.borrow().clone()
    }

    pub async fn requested(&self) -> Result<(), Fault> {
        self.0.wait_for(Option::clone).await
    }

    /// Spawns a task that runs until the member halts. If the task fails or panics, it halts the member.
    pub fn spawn<R: Runtime>(&self, task: impl Future<Output = Result<(), Fault>> + Send + 'static) {
        let halt = self.clone();
        R::spawn(async move {
            let outcome = unless(halt.requested(), AssertUnwindSafe(task).catch_unwind()).await;
            if let Some(Err(fault)) = outcome.map(|ended| ended.map_err(Fault::of_panic).flatten()) {
                halt.request(Err(fault));
            }
        });
    }
}
