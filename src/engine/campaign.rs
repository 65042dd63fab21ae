//! When to call an election.
//!
//! openraft's own timer adds two timeouts together, and allows a vote only the shorter of them to be synced and
//! answered. With this one, a vote has a whole election timeout, so a cluster on slow disks still elects a leader.

use std::time::Duration;

use super::Engine;
use super::env::Runtime;
use super::fault::Fault;
use super::machine::StateMachine;

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    pub(super) async fn run_campaigns(self) -> Result<(), Fault> {
        let (shared, election) = (&self.shared, self.shared.config.timing.election);
        let jitter = || election.mul_f64((R::random() % 1000) as f64 / 3000.0);
        let is_sole_voter = || self.raft.voter_ids().eq([shared.id]);
        let started = R::now();
        self.hear_from_founders().await;
        // Members that start together need not wait for a leader that never was. If there is one, pre-votes fail.
        let mut due = if is_sole_voter() { started } else { R::now() + election / 8 + jitter() };
        if is_sole_voter() && shared.storage.identity.record().vote.is_none() {
            // It may be the wiped founder of a cluster that has grown since, whose members need time to say so.
            due += 4 * shared.config.timing.heartbeat;
        }
        let mut patience = election + jitter();
        loop {
            R::sleep_until(due).await;
            let disturbed = (*shared.last_contact.lock()).max(*shared.last_vote.lock());
            if self.leading_term().is_some() {
                due = R::now() + election;
            } else if shared.is_repairing() {
                if R::now() >= *shared.last_contact.lock() + election {
                    self.greet_those_silent_for(Duration::ZERO);
                }
                due = R::now() + election;
            } else if disturbed > started && R::now() < disturbed + patience {
                due = disturbed + patience;
            } else {
                self.greet_those_silent_for(Duration::ZERO);
                self.raft.trigger().elect(!is_sole_voter()).await.ok();
                // A pre-vote changes nothing, so one that fails is soon repeated.
                (due, patience) = (R::now() + election / 4 + jitter(), election + jitter());
            }
        }
    }
}
