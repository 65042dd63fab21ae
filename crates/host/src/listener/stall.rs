//! Tells a client that is slow from one that has stopped.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

/// The last such part of the time is timed apart. So after a pause of this process, what the client has sent
/// meanwhile is read before it is judged.
const PARTS: u32 = 8;

/// Times a wait for the client. It costs nothing until there is one.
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

    /// Call it while waiting. It is ready once the timeout has passed without progress, and then starts anew.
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
