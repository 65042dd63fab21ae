//! Checks when sessions are served, and when they end.

use std::time::Duration;

use super::model::Timeline;
use super::{ConnectionRecord, LATENESS_MAX, Verdict, ensure};
use crate::check::applied_changes::LEASE_STEP_MAX;
use crate::leases::check::LeaseBounds;

/// Checks that a recent logged renewal backs each reply, since a reply tells the client that two thirds
/// of its timeout remain.
pub fn check_renewals(record: &ConnectionRecord, timeline: &Timeline, bounds: &LeaseBounds) -> Verdict {
    let third = (record.timeout / 3).div_f64(1.0 - bounds.drift);
    let renewals = timeline.renewed.get(&record.session).map_or(&[][..], Vec::as_slice);
    record.sent.iter().zip(record.answers()).try_for_each(|(&(asked, _), (answered, _))| {
        let renewed = renewals.iter().rfind(|&&at| at <= answered);
        ensure(renewed.is_some_and(|&at| at + third >= asked), "served while renewed", answered, || {
            let ConnectionRecord { session, timeout, .. } = record;
            format!("session {session:x} of {timeout:?} was served at {asked:.3?}, and last renewed at {renewed:.3?}")
        })
    })
}

/// Checks that the session expires neither early nor late. Its ephemeral znodes need no check here: the model deletes
/// them with the session, and all reads and events are checked against the model.
pub fn check_lifetime(connections: &[&ConnectionRecord], timeline: &Timeline, bounds: &LeaseBounds) -> Verdict {
    let last = connections.last().expect("a session is known by its visits");
    let (session, end) = (last.session, timeline.ends.get(&last.session).copied());
    let whole = last.timeout.div_f64(1.0 + bounds.drift);
    if let Some((ended, true)) = end {
        let served = last.sent[..last.answers().count()]
            .last()
            .map(|&(sent, _)| sent.saturating_sub((last.timeout / 3).div_f64(1.0 - bounds.drift)));
        let renewed = served.unwrap_or_default().max(last.began);
        let jumps = bounds.clock_jumps.iter().filter(|&&at| at + 2 * LEASE_STEP_MAX >= renewed && at <= ended).count();
        ensure(ended + LEASE_STEP_MAX * jumps as u32 >= renewed + whole, "session never early", ended, || {
            format!(
                "session {session:x} of {:?} counted as renewed at {renewed:.3?}, and had ended by {ended:.3?}",
                last.timeout
            )
        })?;
    }
    let Some(((fault_free_from, fault_free_until), left)) = bounds.fault_free.zip(last.ended) else { return Ok(()) };
    let due = left.max(fault_free_from) + (last.timeout * 9 / 8).div_f64(1.0 - bounds.drift) + LATENESS_MAX;
    ensure(due >= end.map_or(Duration::MAX, |(ended, _)| ended).min(fault_free_until), "session not late", due, || {
        format!("session {session:x} of {:?} was due by {due:.3?}, and ended at {end:.3?}", last.timeout)
    })
}
