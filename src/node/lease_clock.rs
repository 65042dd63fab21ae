//! The leader's part in the time of leases and sessions: it measures, and proposes the steps of the replicated clock.

use std::time::Duration;

use super::Node;
use crate::core::Term;
use crate::core::proto::store::{LeaseClockStep, command::Action};
use crate::core::store::Store;
use crate::core::timers::STEP_MS_MAX;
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
            if self.read(|store| Ok(has_overdue(store))).await != Ok(true) {
                R::sleep_until(Duration::from_millis(counted_to_ms) + STEP_INTERVAL).await;
            }
            // The renewals are read before the time, so all of them were sent before it.
            let renewals = self.read(|store| Ok(renewals(store))).await;
            let since_ms = std::mem::replace(&mut counted_to_ms, now_ms());
            let Ok(Some(seen)) = renewals else { continue };
            let step = Action::LeaseClockStep(LeaseClockStep { elapsed_ms: counted_to_ms - since_ms, ..seen });
            if !self.propose_as_leader(term, step).await {
                R::sleep(STEP_INTERVAL).await;
                counted_to_ms = now_ms();
            }
        }
    }
}

fn has_overdue(store: &Store) -> bool {
    store.leases().timers().has_overdue() || (store.times_znodes() && store.znodes().timers().has_overdue())
}

/// A step of no length, unless there is nothing to time.
fn renewals(store: &Store) -> Option<LeaseClockStep> {
    let (leases, znodes) = (store.leases().timers(), store.znodes().timers());
    let step =
        LeaseClockStep { elapsed_ms: 0, renewals_seen: leases.renewals(), znode_renewals_seen: znodes.renewals() };
    (!leases.is_empty() || !znodes.is_empty()).then_some(step)
}
