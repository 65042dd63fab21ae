//! Tells a client that is slow from one that has stopped.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

/// The last `1 / PARTS` of the timeout has its own timer.
/// So after a pause of this process, what the client has sent meanwhile is read before the client counts as stalled.
const PARTS: u32 = 8;

/// The timer for a client that makes no progress. It allocates nothing until the first wait.
pub(super) struct Stall {
    timeout: Duration,
    timer: Option<Pin<Box<Sleep>>>,
    phase: Phase,
}

enum Phase {
    NotWaiting,
    Waiting,
    LastPart,
}

impl Stall {
    pub fn after(timeout: Duration) -> Self {
        Self { timeout, timer: None, phase: Phase::NotWaiting }
    }

    pub fn note_progress(&mut self) {
        self.phase = Phase::NotWaiting;
    }

    /// Call this while waiting for the client.
    /// It is ready once the timeout has passed without progress, and then restarts.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep(self.timeout)));
        loop {
            let (phase, parts) = match self.phase {
                Phase::NotWaiting => (Phase::Waiting, PARTS - 1),
                Phase::Waiting => {
                    ready!(timer.as_mut().poll(context));
                    (Phase::LastPart, 1)
                }
                Phase::LastPart => return timer.as_mut().poll(context).map(|()| self.phase = Phase::NotWaiting),
            };
            self.phase = phase;
            timer.as_mut().reset(Instant::now() + self.timeout / PARTS * parts);
        }
    }
}
