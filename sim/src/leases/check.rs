//! Checks that a lease never expires early by its holder's clock, nor much too late once faults have ended.

use std::collections::BTreeMap;
use std::time::Duration;

use super::workload::key_of;
use crate::LeaseId;
use crate::check::applied_changes::{AppliedChanges, LEASE_STEP_MAX};
use crate::check::{Violation, violation};
use crate::workload::{Answer, Call, History};

/// How late a lease may expire. Its renewal and its expiry each wait for a step of the lease clock to commit.
pub(crate) const LATENESS_MAX: Duration = Duration::from_millis(1500);

/// The clock errors and the fault-free period of a run, which bound when a lease or session may expire.
#[derive(Clone, Debug, Default)]
pub struct LeaseBounds {
    /// How much faster or slower than true time a member's clock may run, as a fraction.
    pub drift: f64,
    /// The times at which a member's clock jumped. Each jump may shorten a lease by up to `LEASE_STEP_MAX`.
    pub clock_jumps: Vec<Duration>,
    /// The start and end of a period without faults, if there was one.
    pub fault_free: Option<(Duration, Duration)>,
}

#[derive(Default)]
struct GrantedLease {
    ttl: Duration,
    /// The index in the history of the last acknowledged grant or renewal.
    renewed: Option<usize>,
    /// When the last grant or attempted renewal ended.
    last_tried: Duration,
    revoked: bool,
}

pub(crate) fn check(
    history: &History,
    applied_changes: &AppliedChanges,
    bounds: &LeaseBounds,
) -> Result<(), Violation> {
    for (id, holding) in granted_leases(history) {
        let (Some(renewed), false) = (holding.renewed, holding.revoked) else { continue };
        let versions = applied_changes.versions(&key_of(id));
        let Some(last) = versions.last() else { continue };
        let ended =
            applied_changes.change(last.mod_revision).filter(|_| last.version == 0).map(|change| change.known_at);
        let sent = history.operations[renewed].began;

        // A jump shortly before the renewal can still count in the lease clock's next step.
        let jumps =
            |until| bounds.clock_jumps.iter().filter(|&&at| at + 2 * LEASE_STEP_MAX >= sent && at <= until).count();
        if let Some(ended) = ended
            && ended + LEASE_STEP_MAX * (jumps(ended) as u32) < sent + holding.ttl.div_f64(1.0 + bounds.drift)
        {
            let message =
                format!("lease {id} of {:?} was renewed at {sent:.3?} and had ended by {ended:.3?}", holding.ttl);
            return violation("lease never early", history, &[renewed], message);
        }
        if let Some((fault_free_from, fault_free_until)) = bounds.fault_free {
            let due = holding.last_tried.max(fault_free_from) + holding.ttl.div_f64(1.0 - bounds.drift) + LATENESS_MAX;
            if due < ended.unwrap_or(Duration::MAX).min(fault_free_until) {
                let message = format!("lease {id} of {:?} was due by {due:.3?}, and ended at {ended:.3?}", holding.ttl);
                return violation("lease not late", history, &[renewed], message);
            }
        }
    }
    Ok(())
}

fn granted_leases(history: &History) -> BTreeMap<LeaseId, GrantedLease> {
    let mut granted_leases = BTreeMap::<LeaseId, GrantedLease>::new();
    for (at, operation) in history.operations.iter().enumerate() {
        let (id, ttl) = match (&operation.call, &operation.result) {
            (Call::Grant(grant), Ok(Answer::Grant(answer))) => (grant.id, answer.ttl),
            (Call::Renew(renew), Ok(Answer::Renew(answer))) => (renew.id, answer.ttl),
            (Call::Renew(renew), _) => (renew.id, 0),
            (Call::Revoke(revoke), _) => {
                granted_leases.entry(revoke.id).or_default().revoked = true;
                continue;
            }
            _ => continue,
        };
        let holding = granted_leases.entry(id).or_default();
        holding.last_tried = operation.ended;
        if ttl > 0 {
            (holding.ttl, holding.renewed) = (Duration::from_secs(ttl as u64), Some(at));
        }
    }
    granted_leases
}
