//! The leader's part in lease time: it measures, and proposes the steps of the replicated clock.

use std::time::Duration;

use super::Node;
use crate::core::Term;
use crate::core::proto::store::{LeaseClockStep, command::Action};
use crate::core::store::leases::STEP_MS_MAX;
use crate::engine::env::Runtime;
use crate::engine::fault::Fault;
use crate::engine::task::unless;

const STEP_INTERVAL: Duration = Duration::from_millis(STEP_MS_MAX / 2);

impl<R: Runtime> Node<R> {
    pub(super) async fn run_lease_clock(self) -> Result<(), Fault> {
        let (status, id) = (self.engine().status(), Some(self.engine().id()));
        loop {
            // With an entry of its own term applied, every earlier leader's step is in the past.
            let leading = |status: &crate::engine::Status| status.leader == id && status.applied_term == status.term;
            let term = status.wait_for(|status| leading(status).then_some(status.term)).await;
            unless(status.wait_until(|status| !leading(status) || status.term != term), self.step_through(term)).await;
        }
    }

    /// One step is on its way at a time, so a leader without a quorum counts nothing.
    async fn step_through(&self, term: Term) {
        let now_ms = || R::now().as_millis() as u64;
        let mut counted_to_ms = now_ms();
        loop {
            if self.read(|store| Ok(store.leases().has_overdue())).await != Ok(true) {
                R::sleep_until(Duration::from_millis(counted_to_ms) + STEP_INTERVAL).await;
            }
            // The renewals are read before the time, so all of them were sent before it.
            let renewals = self.read(|store| Ok((!store.leases().is_empty()).then(|| store.leases().renewals()))).await;
            let since_ms = std::mem::replace(&mut counted_to_ms, now_ms());
            let Ok(Some(renewals_seen)) = renewals else { continue };
            let step = Action::LeaseClockStep(LeaseClockStep { elapsed_ms: counted_to_ms - since_ms, renewals_seen });
            if !self.engine().propose_as_leader(term, self.command(step)).await {
                R::sleep(STEP_INTERVAL).await;
                counted_to_ms = now_ms();
            }
        }
    }
}
