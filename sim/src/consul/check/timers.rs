//! Checks in true time that sessions, checks and lock delays end neither early nor late.
//!
//! Each acknowledged renewal is a command in the log, and a countdown begins when that was first applied. So it begins
//! after the renewal was sent.

use std::time::Duration;

use super::{CHECKS, LOCKS, SESSIONS, Verdict, ensure};
use crate::check::applied_changes::LEASE_STEP_MAX;
use crate::consul::model::timers::{Countdown, Purpose};
use crate::leases::check::{LATENESS_MAX, LeaseBounds};

/// Whether `duration` may have passed on the replicated clock between two true times.
pub fn may_have_passed(duration: Duration, began: Duration, ended: Duration, bounds: &LeaseBounds) -> bool {
    let jumps = bounds.clock_jumps.iter().filter(|&&at| at + 2 * LEASE_STEP_MAX >= began && at <= ended).count();
    ended + LEASE_STEP_MAX * jumps as u32 >= began + duration.div_f64(1.0 + bounds.drift)
}

pub fn check(countdown: &Countdown, bounds: &LeaseBounds) -> Verdict {
    let &Countdown { ref purpose, duration, began, ended, has_expired, .. } = countdown;
    let checker = match purpose {
        Purpose::Session(_) => SESSIONS,
        Purpose::LockDelay(_) => LOCKS,
        _ => CHECKS,
    };
    if let Some(ended) = ended.filter(|_| has_expired) {
        ensure(may_have_passed(duration, began, ended, bounds), checker, ended, || {
            format!("{countdown:.3?} ended early")
        })?;
    }
    let Some((from, until)) = bounds.fault_free else { return Ok(()) };
    let due = began.max(from) + duration.div_f64(1.0 - bounds.drift) + LATENESS_MAX;
    ensure(due >= ended.unwrap_or(until).min(until), checker, due, || format!("{countdown:.3?} was due by {due:.3?}"))
}
