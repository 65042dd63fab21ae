//! Countdowns on a replicated clock, for leases, sessions and znodes that expire.
//!
//! The clock moves only by steps in the log, which a leader with a quorum proposes. So every member sees a timer run
//! out at the same point, a new leader goes on where the last one stopped, and time without a leader does not count.
//! A renewal starts counting at the first step whose time was read after the renewal was applied, which is after it
//! was sent. A timer therefore never runs out early by its holder's clock.

use std::collections::{BTreeMap, BTreeSet};

/// One countdown. Its `deadline_ms` is zero until it has started counting. Snapshots store znodes' timers as they are,
/// so the type comes from their schema.
pub use crate::proto::znode::Timer;
use crate::section::StepNeeded;

/// The most time that one step counts. A longer gap means a paused leader, a lost quorum or a clock that jumped.
pub const STEP_MS_MAX: u64 = 500;
/// The most timers that expire in one step. The rest expire in later ones, so that no entry stalls others for long.
const EXPIRIES_PER_STEP_MAX: usize = 1000;

/// A set of timers, one for each key, and the replicated clock that they run on.
pub struct Timers<K> {
    by_key: BTreeMap<K, Timer>,
    /// The timers that have not started counting, ordered by the number of their latest renewal.
    waiting: BTreeSet<(u64, K)>,
    /// The timers that have started counting, ordered by deadline.
    counting: BTreeSet<(u64, K)>,
    clock_ms: u64,
    renewals: u64,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self::at(0, 0)
    }
}

impl<K> Timers<K> {
    pub fn at(clock_ms: u64, renewals: u64) -> Self {
        Self { by_key: BTreeMap::new(), waiting: BTreeSet::new(), counting: BTreeSet::new(), clock_ms, renewals }
    }
}

impl<K: Clone + Ord> Timers<K> {
    pub fn clock_ms(&self) -> u64 {
        self.clock_ms
    }

    pub fn renewals(&self) -> u64 {
        self.renewals
    }

    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    pub fn get(&self, key: &K) -> Option<Timer> {
        self.by_key.get(key).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, Timer)> {
        self.by_key.iter().map(|(key, &timer)| (key, timer))
    }

    pub fn step_needed(&self) -> StepNeeded {
        match self.counting.first() {
            Some(&(deadline_ms, _)) if deadline_ms < self.clock_ms => StepNeeded::Now,
            _ if self.by_key.is_empty() => StepNeeded::No,
            _ => StepNeeded::AtInterval,
        }
    }

    /// Starts the timer for `key`, or restarts it if it is running.
    pub fn start(&mut self, key: K, duration_ms: u64) {
        self.renewals += 1;
        self.insert(key, Timer { duration_ms, deadline_ms: 0, renewal: self.renewals });
    }

    pub fn insert(&mut self, key: K, timer: Timer) {
        self.cancel(&key);
        match timer.deadline_ms {
            0 => self.waiting.insert((timer.renewal, key.clone())),
            deadline_ms => self.counting.insert((deadline_ms, key.clone())),
        };
        self.by_key.insert(key, timer);
    }

    pub fn cancel(&mut self, key: &K) {
        match self.by_key.remove_entry(key) {
            Some((key, Timer { deadline_ms: 0, renewal, .. })) => self.waiting.remove(&(renewal, key)),
            Some((key, Timer { deadline_ms, .. })) => self.counting.remove(&(deadline_ms, key)),
            None => false,
        };
    }

    /// Advances the clock, and lets the first `renewals_seen` renewals start counting. Returns the timers that have run
    /// out, which the caller cancels.
    pub fn step(&mut self, elapsed_ms: u64, renewals_seen: u64) -> Vec<K> {
        self.clock_ms += elapsed_ms.min(STEP_MS_MAX);
        while self.waiting.first().is_some_and(|&(renewal, _)| renewal <= renewals_seen)
            && let Some((_, key)) = self.waiting.pop_first()
        {
            let timer = self.by_key.get_mut(&key).expect("a waiting timer exists");
            timer.deadline_ms = self.clock_ms + timer.duration_ms.max(1);
            self.counting.insert((timer.deadline_ms, key));
        }
        // A timer runs out only strictly past its deadline, since the leader rounds its clock down to milliseconds.
        let overdue = self.counting.iter().take_while(|&&(deadline_ms, _)| deadline_ms < self.clock_ms);
        overdue.take(EXPIRIES_PER_STEP_MAX).map(|(_, key)| key.clone()).collect()
    }
}
