//! The clock of leases and sessions. The leader measures time, and proposes it as steps of the replicated clock.

use std::sync::Arc;
use std::time::Duration;

use quorate_engine::fault::Fault;
use quorate_log::Term;
use quorate_rt::Runtime;
use quorate_state::proto::store::ClockStep;
use quorate_state::proto::store::command::Action;
use quorate_state::section::StepNeeded;
use quorate_state::timers::STEP_MS_MAX;

use crate::member::Member;
use crate::member::proposer::Proposer;

const STEP_INTERVAL: Duration = Duration::from_millis(STEP_MS_MAX / 2);

/// The background task that advances all replicated timers while this member leads.
#[derive(Clone)]
pub struct Clock<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) proposer: Arc<Proposer<R>>,
}

impl<R: Runtime> Clock<R> {
    pub(crate) async fn run(self) -> Result<(), Fault> {
        self.member.while_leading(|term| self.propose_steps_in_term(term)).await
    }

    /// Proposes clock steps during `term`, one at a time, so that a leader without a quorum counts no time.
    async fn propose_steps_in_term(&self, term: Term) {
        let now_ms = || R::now().as_millis() as u64;
        let mut counted_to_ms = now_ms();
        loop {
            if self.member.read(|store| Ok(store.plan_step().1)).await != Ok(StepNeeded::Now) {
                R::sleep_until(Duration::from_millis(counted_to_ms) + STEP_INTERVAL).await;
            }
            // Read the renewals before the time, so that all of them were sent before that time.
            let planned = self.member.read(|store| Ok(store.plan_step())).await;
            let since_ms = std::mem::replace(&mut counted_to_ms, now_ms());
            let Ok((seen, StepNeeded::AtInterval | StepNeeded::Now)) = planned else { continue };
            let step = Action::ClockStep(ClockStep { elapsed_ms: counted_to_ms - since_ms, ..seen });
            if !self.proposer.propose_as_leader(term, step).await {
                R::sleep(STEP_INTERVAL).await;
                counted_to_ms = now_ms();
            }
        }
    }
}
