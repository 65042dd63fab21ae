//! When to call an election.
//!
//! openraft's own timer adds two timeouts together, and gives a vote only the shorter of them to be synced and
//! answered. This timer gives a vote a whole election timeout, so a cluster on slow disks still elects a leader.

use std::time::Duration;

use super::{Timing, Turn};

pub struct ElectionTimer {
    timing: Timing,
    started: Duration,
    /// The election timeout, plus this round's jitter.
    timeout: Duration,
    due: Duration,
}

/// What a member knows when its election timer fires.
#[derive(Clone, Copy, Debug, Default)]
pub struct ElectionFacts {
    pub is_leader: bool,
    pub is_sole_voter: bool,
    /// The member may have lost entries that it acknowledged, so it must not become a candidate.
    pub is_repairing: bool,
    /// When the member last heard from a leader, or when it started if it has heard from none.
    pub last_contact: Duration,
    /// When the member last began or finished saving a vote, if it ever has.
    pub last_vote: Option<Duration>,
    /// The member's turn to replace the leader that it follows. Once it has voted for another, it has none.
    pub turn: Option<Turn>,
}

/// What a member does when its election timer fires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElectionStep {
    Wait,
    /// The member cannot be a candidate, so it only sends hello messages.
    /// They tell its peers where it is, and it learns whether it has been removed.
    SendHellos,
    Campaign {
        with_pre_vote: bool,
    },
}

/// A random delay of up to a third of the election timeout.
fn jitter(timing: Timing, random: &mut impl FnMut() -> u64) -> Duration {
    timing.election.mul_f64((random() % 1000) as f64 / 3000.0)
}

impl ElectionTimer {
    /// Creates the timer. `now` is later than `started` if the member has first waited for the other founding members.
    pub fn new(
        timing: Timing,
        started: Duration,
        now: Duration,
        facts: ElectionFacts,
        random: &mut impl FnMut() -> u64,
    ) -> Self {
        let due = match facts {
            // This may be the wiped founder of a cluster that has grown since, whose members need time to refuse it.
            ElectionFacts { is_sole_voter: true, last_vote: None, .. } => started + 4 * timing.heartbeat,
            ElectionFacts { is_sole_voter: true, .. } => started,
            // Members that start together have no leader to wait for. If there is one, their pre-votes fail.
            _ => now + timing.election / 8 + jitter(timing, random),
        };
        Self { timing, started, timeout: timing.election + jitter(timing, random), due }
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub fn due(&self) -> Duration {
        self.due
    }

    pub fn handle_timeout(
        &mut self,
        now: Duration,
        facts: ElectionFacts,
        random: &mut impl FnMut() -> u64,
    ) -> ElectionStep {
        let election = self.timing.election;
        let last_activity = facts.last_contact.max(facts.last_vote.unwrap_or_default());
        let timeout = facts.turn.map_or(self.timeout, |turn| self.timeout_in(turn));
        if facts.is_leader || facts.is_repairing {
            self.due = now + election;
            let is_cut_off = !facts.is_leader && now >= facts.last_contact + election;
            if is_cut_off { ElectionStep::SendHellos } else { ElectionStep::Wait }
        } else if last_activity > self.started && now < last_activity + timeout {
            self.due = last_activity + timeout;
            ElectionStep::Wait
        } else {
            // A pre-vote changes nothing, so one that fails is soon repeated.
            self.due = now + election / 4 + jitter(self.timing, random);
            self.timeout = election + jitter(self.timing, random);
            ElectionStep::Campaign { with_pre_vote: !facts.is_sole_voter }
        }
    }

    /// Random timeouts often fall within one round of votes of each other, and a split vote costs another timeout.
    /// Turns are spread over the same range. The first comes when the sooner of two random timeouts does on average, so
    /// a pause of the leader is no more likely to depose it.
    fn timeout_in(&self, turn: Turn) -> Duration {
        let election = self.timing.election;
        let (first, last) = (election + election / 9, election + election / 3);
        let step = (election / 6).min((last - first) / turn.survivors.saturating_sub(1).max(1));
        first + step * turn.position
    }
}
