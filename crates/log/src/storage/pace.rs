//! How long background work, such as a snapshot or a backup, pauses between its steps to leave the machine to writes.

use std::time::Duration;

/// While the WAL is being written for at least a third of the time, a pause is this many times as long as its step.
const PAUSE_FACTOR: u32 = 15;
const BUSY_PARTS: u32 = 3;

/// What background work knows after one of its steps.
#[derive(Clone, Copy, Debug)]
pub struct StepFacts {
    pub step: Duration,
    /// The time since the step before ended, and for how much of it the WAL was being written.
    pub elapsed: Duration,
    pub wal_busy: Duration,
    /// What the work has produced so far, and how much the log has grown meanwhile.
    pub done_bytes: u64,
    pub log_growth_bytes: u64,
}

impl StepFacts {
    /// An idle member does not pause. Nor does work that is less than twice as fast as the log grows: until it ends, no
    /// log can be purged and no old file freed.
    pub fn pause(&self, heartbeat: Duration) -> Duration {
        if self.elapsed.is_zero() || self.log_growth_bytes > self.done_bytes / 2 {
            return Duration::ZERO;
        }
        let load = (self.wal_busy * BUSY_PARTS).div_duration_f64(self.elapsed).min(1.0);
        (self.step * PAUSE_FACTOR).min(heartbeat / 4).mul_f64(load)
    }
}
