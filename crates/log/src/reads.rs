//! Linearizable reads wait here, so that one round of ReadIndex serves all that arrived before it began.

use std::collections::VecDeque;
use std::time::Duration;

use crate::LogIndex;

/// The most reads that may wait at once. Further reads are refused.
pub const WAITING_READS_MAX: usize = 1 << 18;

/// The linearizable reads that wait on one member, each with its deadline. `W` is the handle of a waiting caller.
pub struct Reads<W> {
    arrived: VecDeque<(Duration, W)>,
    in_round: VecDeque<(Duration, W)>,
    /// The reads that the leader has confirmed, each with the index that this member must apply first.
    confirmed: VecDeque<(LogIndex, Duration, W)>,
    count_max: usize,
}

impl<W> Default for Reads<W> {
    fn default() -> Self {
        Self::new(WAITING_READS_MAX)
    }
}

impl<W> Reads<W> {
    pub fn new(count_max: usize) -> Self {
        Self { arrived: VecDeque::new(), in_round: VecDeque::new(), confirmed: VecDeque::new(), count_max }
    }

    /// Queues a read, and returns whether it is the first for the next round. Returns the waiter if too many wait.
    pub fn push(&mut self, waiter: W, deadline: Duration) -> Result<bool, W> {
        if self.arrived.len() + self.in_round.len() + self.confirmed.len() >= self.count_max {
            return Err(waiter);
        }
        self.arrived.push_back((deadline, waiter));
        Ok(self.arrived.len() == 1)
    }

    /// Moves the new reads into the round.
    /// Call it before asking the leader for a read index, and again before each retry. Returns false if no read waits.
    pub fn begin_round(&mut self) -> bool {
        self.in_round.append(&mut self.arrived);
        !self.in_round.is_empty()
    }

    /// Takes the leader's read index for the round that was begun last.
    pub fn handle_read_index(&mut self, index: LogIndex) {
        self.confirmed.extend(self.in_round.drain(..).map(|(deadline, waiter)| (index, deadline, waiter)));
    }

    /// Removes and returns the reads whose read index is now applied.
    pub fn handle_applied(&mut self, applied: LogIndex) -> Vec<W> {
        let next = || self.confirmed.pop_front_if(|(index, ..)| *index <= applied).map(|(.., waiter)| waiter);
        std::iter::from_fn(next).collect()
    }

    /// Removes and returns the reads whose deadline has passed.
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::cases;

    #[derive(Clone, Copy, Debug)]
    enum Step {
        Read,
        Commit,
        Apply,
        BeginRound,
        Answer,
        Tick,
    }

    proptest! {
        #![proptest_config(cases(300))]

        #[test]
        fn a_read_sees_all_that_was_committed_before_it_or_times_out(steps in vec(proptest::sample::select(
            &[Step::Read, Step::Commit, Step::Apply, Step::BeginRound, Step::Answer, Step::Tick][..]
        ), 0..200)) {
            let (mut reads, mut waiting) = (Reads::default(), BTreeMap::new());
            let (mut committed, mut applied, mut round, mut now) = (0, 0, None, Duration::ZERO);
            let calm = [Step::BeginRound, Step::Answer].into_iter().chain([Step::Apply; 200]);
            for (id, step) in steps.into_iter().chain(calm).enumerate() {
                match step {
                    Step::Read => {
                        let deadline = now + Duration::from_secs(4);
                        reads.push(id, deadline).unwrap();
                        waiting.insert(id, (committed, deadline));
                    }
                    Step::Commit => committed += 1,
                    Step::Apply => applied = committed.min(applied + 1),
                    // The leader answers with the oldest index allowed: the commit index when the round began.
                    Step::BeginRound => round = reads.begin_round().then_some(committed),
                    Step::Answer => round.take().into_iter().for_each(|index| reads.handle_read_index(LogIndex(index))),
                    Step::Tick => now += Duration::from_secs(1),
                }
                for id in reads.handle_applied(LogIndex(applied)) {
                    assert!(waiting.remove(&id).unwrap().0 <= applied, "a stale read");
                }
                let due = waiting.extract_if(.., |_, (_, deadline)| *deadline <= now).map(|(id, _)| id);
                assert_eq!(reads.handle_timeout(now), due.collect::<Vec<_>>());
            }
            assert_eq!(waiting, BTreeMap::new());
        }
    }

    #[test]
    fn reads_at_every_stage_count_against_the_bound() {
        let mut reads = Reads::default();
        reads.push(0, Duration::MAX).unwrap();
        reads.begin_round();
        reads.handle_read_index(LogIndex(1));
        reads.push(1, Duration::MAX).unwrap();
        reads.begin_round();
        let refused = (2..).find_map(|id| reads.push(id, Duration::MAX).err());
        assert_eq!(refused, Some(WAITING_READS_MAX));
    }
}
