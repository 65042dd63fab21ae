//! The leader's part in lease time: it measures, and proposes the steps of the replicated clock.

use std::time::Duration;

use super::Node;
use crate::core::Term;
use crate::core::proto::store::{LeaseClockStep, command::Action};
use crate::core::store::leases::STEP_MS_MAX;
use crate::engine::env::Runtime;
use crate::engine::fault::Fault;

const STEP_INTERVAL: Duration = Duration::from_millis(STEP_MS_MAX / 2);

impl<R: Runtime> Node<R> {
    pub(super) async fn run_lease_clock(self) -> Result<(), Fault> {
        self.while_leading(|term| self.step_through(term)).await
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
