//! Linearizable reads wait here, so that one round of ReadIndex serves all that arrived before it began.

use std::collections::VecDeque;
use std::time::Duration;

use super::LogIndex;

/// Beyond this many, reads are refused.
pub const WAITING_READS_MAX: usize = 1 << 18;

/// `W` stands for whoever waits. Each is held with its deadline.
pub struct Reads<W> {
    arrived: VecDeque<(Duration, W)>,
    in_round: VecDeque<(Duration, W)>,
    /// With the index that this member must apply first.
    confirmed: VecDeque<(LogIndex, Duration, W)>,
}

impl<W> Default for Reads<W> {
    fn default() -> Self {
        Self { arrived: VecDeque::new(), in_round: VecDeque::new(), confirmed: VecDeque::new() }
    }
}

impl<W> Reads<W> {
    /// Hands the waiter back if there are too many.
    pub fn push(&mut self, waiter: W, deadline: Duration) -> Result<(), W> {
        if self.arrived.len() + self.in_round.len() + self.confirmed.len() >= WAITING_READS_MAX {
            return Err(waiter);
        }
        self.arrived.push_back((deadline, waiter));
        Ok(())
    }

    /// Call it before asking the leader, and again before each retry. Returns false if nobody waits.
    pub fn begin_round(&mut self) -> bool {
        self.in_round.append(&mut self.arrived);
        !self.in_round.is_empty()
    }

    /// The leader answered the round that was begun last.
    pub fn handle_read_index(&mut self, index: LogIndex) {
        self.confirmed.extend(self.in_round.drain(..).map(|(deadline, waiter)| (index, deadline, waiter)));
    }

    /// Returns the reads that may go ahead.
    pub fn handle_applied(&mut self, applied: LogIndex) -> Vec<W> {
        let next = || self.confirmed.pop_front_if(|(index, ..)| *index <= applied).map(|(.., waiter)| waiter);
        std::iter::from_fn(next).collect()
    }

    /// Returns the reads whose time is up.
    pub fn handle_timeout(&mut self, now: Duration) -> Vec<W> {
        let mut expired = Vec::new();
        while let Some((.., waiter)) = self.confirmed.pop_front_if(|(_, deadline, _)| *deadline <= now) {
            expired.push(waiter);
        }
        for queue in [&mut self.in_round, &mut self.arrived] {
            while let Some((_, waiter)) = queue.pop_front_if(|(deadline, _)| *deadline <= now) {
                expired.push(waiter);
            }
        }
        expired
    }
}
