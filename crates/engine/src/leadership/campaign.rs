//! Runs the [`ElectionTimer`].

use std::time::Duration;

use quorate_log::leadership::{ElectionFacts, ElectionStep, ElectionTimer, Turn};
use quorate_rt::Runtime;

use crate::Engine;
use crate::fault::Fault;
use crate::machine::StateMachine;

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    pub(crate) async fn run_campaigns(self) -> Result<(), Fault> {
        // A sole voter must know that it is one, or a wiped founder would not wait to be refused.
        self.raft.await_first_metrics().await;
        let (timing, started) = (self.shared.config.timing, R::now());
        self.await_founders().await;
        let mut timer = ElectionTimer::new(timing, started, R::now(), self.election_facts(), &mut R::random);
        loop {
            R::sleep_until(timer.due()).await;
            let step = timer.handle_timeout(R::now(), self.election_facts(), &mut R::random);
            if step != ElectionStep::Wait {
                self.send_hello_to_silent(Duration::ZERO);
            }
            if let ElectionStep::Campaign { with_pre_vote } = step {
                self.raft.campaign(with_pre_vote).await;
            }
        }
    }

    fn election_facts(&self) -> ElectionFacts {
        let shared = &self.shared;
        let (vote, last_contact) = (shared.storage.identity.record().vote, *shared.last_contact.lock());
        let last_vote = Some(*shared.last_vote.lock()).filter(|at| vote.is_some() || !at.is_zero());
        let (last, voters) = (shared.storage.wal.log().last(), self.raft.voters());
        ElectionFacts {
            is_leader: self.leading_term().is_some(),
            is_sole_voter: voters == [shared.id],
            is_repairing: !self.may_support(last),
            last_contact,
            last_vote,
            turn: vote.filter(|vote| vote.won).and_then(|leader| Turn::of(shared.id, leader.member(), &voters)),
        }
    }
}
