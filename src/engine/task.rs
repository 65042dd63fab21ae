//! Timeouts, races and the end of a member's tasks.

use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use pin_project_lite::pin_project;

use super::env::Runtime;
use super::fault::Fault;
use super::signal::Signal;

pin_project! {
    /// Yields nothing if `interrupt` comes first. The order of polling is fixed, as replay requires.
    pub struct Unless<F, I> {
        #[pin]
        future: F,
        #[pin]
        interrupt: I,
    }
}

impl<F: Future, I: Future> Future for Unless<F, I> {
    type Output = Option<F::Output>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        match this.future.poll(context) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => this.interrupt.poll(context).map(|_| None),
        }
    }
}

pub fn unless<F: Future, I: Future>(interrupt: I, future: F) -> Unless<F, I> {
    Unless { future, interrupt }
}

pub fn within<R: Runtime, F: Future>(limit: Duration, future: F) -> Unless<F, R::Sleep> {
    unless(R::sleep(limit), future)
}

/// Lets the tasks that are ready have their turn first.
pub async fn yield_now() {
    let mut has_yielded = false;
    let turn = std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    });
    turn.await;
}

/// Ends all of a member's tasks, and keeps the first reason given.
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

    /// The task runs until the member halts, and halts it by failing.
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
