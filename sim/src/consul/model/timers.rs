//! The model's timers. Each follows the clock steps of the log, and notes in true time when it began and ended.

use std::collections::BTreeMap;
use std::time::Duration;

use quorate_state::proto::store::ClockStep;

use super::section::NodeName;
use crate::check::applied_changes::LEASE_STEP_MAX;

/// What a timer is for: a session's id, a key, or a check's node and id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Session(String),
    LockDelay(String),
    CheckTtl(NodeName, String),
    CheckOutput(NodeName, String),
    CheckCritical(NodeName, String),
}

/// One countdown, from its start to its expiry, its renewal or its cancellation.
#[derive(Clone, Debug)]
pub struct Countdown {
    pub purpose: Purpose,
    pub duration: Duration,
    pub began: Duration,
    pub ended: Option<Duration>,
    pub has_expired: bool,
    deadline: Option<Duration>,
}

#[derive(Default)]
pub struct Timers {
    /// Every countdown so far. Clock steps count them in this order.
    pub countdowns: Vec<Countdown>,
    /// The position in `countdowns` of each that runs.
    running: BTreeMap<Purpose, usize>,
    clock: Duration,
    /// When a member first applied the current command.
    pub now: Duration,
}

impl Timers {
    pub fn duration_of(&self, purpose: &Purpose) -> Option<Duration> {
        self.running.get(purpose).map(|&at| self.countdowns[at].duration)
    }

    /// Starts a timer afresh, or stops it if `duration_ms` is zero.
    pub fn restart(&mut self, purpose: Purpose, duration_ms: u64) {
        if let Some(at) = self.running.remove(&purpose) {
            self.countdowns[at].ended = Some(self.now);
        }
        if duration_ms > 0 {
            self.running.insert(purpose.clone(), self.countdowns.len());
            let (duration, began) = (Duration::from_millis(duration_ms), self.now);
            self.countdowns.push(Countdown {
                purpose,
                duration,
                began,
                ended: None,
                has_expired: false,
                deadline: None,
            });
        }
    }

    /// Like [`restart`](Self::restart), but a timer that already runs for this long goes on.
    pub fn keep(&mut self, purpose: Purpose, duration_ms: u64) {
        if self.duration_of(&purpose) != Some(Duration::from_millis(duration_ms)) {
            self.restart(purpose, duration_ms);
        }
    }

    pub fn advance(&mut self, step: &ClockStep) {
        self.clock += Duration::from_millis(step.elapsed_ms).min(LEASE_STEP_MAX);
        for &at in self.running.values().filter(|&&at| (at as u64) < step.consul_renewals_seen) {
            let countdown = &mut self.countdowns[at];
            countdown.deadline.get_or_insert(self.clock + countdown.duration);
        }
    }

    /// Ends the timer that is the longest overdue, if any is.
    pub fn expire_next(&mut self) -> Option<Purpose> {
        let counting =
            self.running.iter().filter_map(|(purpose, &at)| Some((self.countdowns[at].deadline?, purpose, at)));
        let (_, purpose, at) = counting.min().filter(|&(deadline, ..)| deadline < self.clock)?;
        let purpose = purpose.clone();
        self.countdowns[at].has_expired = true;
        self.restart(purpose.clone(), 0);
        Some(purpose)
    }
}
