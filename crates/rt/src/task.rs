//! Timeouts and races between futures.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use pin_project_lite::pin_project;

use crate::Runtime;

pin_project! {
    /// A future that yields `None` if `interrupt` finishes first. It polls in a fixed order, so simulations replay.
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

/// Runs `future` unless `interrupt` finishes first, in which case the result is `None`.
pub fn unless<F: Future, I: Future>(interrupt: I, future: F) -> Unless<F, I> {
    Unless { future, interrupt }
}

pub fn within<R: Runtime, F: Future>(limit: Duration, future: F) -> Unless<F, R::Sleep> {
    unless(R::sleep(limit), future)
}

/// Yields once, so that other tasks that are ready run first.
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
