//! A sleep in true time that, unlike madsim's, can be shorter than a millisecond and wakes no task once it is dropped.
//!
//! Most sleeps are timeouts that are dropped. Waking their tasks anyway would cost time, and hide a missing wake-up.

use std::cell::OnceCell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::task::AtomicWaker;
use madsim::time::TimeHandle;

thread_local! {
    static TIME: OnceCell<TimeHandle> = const { OnceCell::new() };
}

/// Makes this thread's simulation the source of true time.
pub(super) fn install() {
    TIME.with(|time| time.set(TimeHandle::current()).ok()).expect("a thread runs one simulation");
}

/// The true time since the run began.
pub fn elapsed() -> Duration {
    TIME.with(|time| time.get().map_or(Duration::ZERO, TimeHandle::elapsed))
}

/// Resolves at a point in true time.
pub struct Timer {
    deadline: Duration,
    /// Set at the first poll, which starts madsim's timer.
    sleeper: Option<Arc<Sleeper>>,
}

/// The task that madsim's timer wakes, if one still waits.
#[derive(Default)]
struct Sleeper(AtomicWaker);

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.0.wake();
    }
}

impl Timer {
    pub fn at(deadline: Duration) -> Self {
        Self { deadline, sleeper: None }
    }
}

impl Future for Timer {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let left = self.deadline.saturating_sub(elapsed());
        if left.is_zero() {
            return Poll::Ready(());
        }
        self.sleeper.get_or_insert_with(|| start(left)).0.register(context.waker());
        Poll::Pending
    }
}

fn start(left: Duration) -> Arc<Sleeper> {
    let (time, sleeper) = (TimeHandle::current(), Arc::<Sleeper>::default());
    let mut sleep = time.sleep(left);
    Pin::new(&mut sleep).reset(time.now_instant() + left);
    // madsim keeps the waker until the deadline, even though its sleep is dropped here.
    let polled = sleep.poll_unpin(&mut Context::from_waker(&Waker::from(sleeper.clone())));
    assert!(polled.is_pending(), "a timer in the future has not fired");
    sleeper
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.sleeper.iter().for_each(|sleeper| drop(sleeper.0.take()));
    }
}
