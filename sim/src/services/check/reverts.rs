//! Checks that a version is reverted if it keeps failing, and otherwise only once it is overdue.

use std::time::Duration;

use quorate_state::services::keys::PlacementId;
use quorate_state::services::records::{InstanceHealth, Placement, Rollout, SpecVersion, TargetState};

use super::decision::Decision;
use super::history::{History, Keys};

const CRASHES_MAX: u32 = 2;
const CRASHES_ON_PROBATION_MAX: u32 = 3;
const LAPSES_MAX: u32 = 3;
const FASTEST_CLOCK_RATE: f64 = 1.1;

pub fn is_wrong(decision: &Decision, history: &History, clock_jumps: &[Duration]) -> Option<String> {
    keeps_a_failed_version(decision).or_else(|| reverts_without_cause(decision, history, clock_jumps))
}

fn is_stable(rollout: &Rollout, version: &SpecVersion) -> bool {
    rollout.stable.as_ref().is_some_and(|stable| stable.id == version.id)
}

fn keeps_failing(seen: &Keys, place: &PlacementId, is_on_probation: bool) -> bool {
    let crashes_max = if is_on_probation { CRASHES_ON_PROBATION_MAX } else { CRASHES_MAX };
    seen.reports.get(place).is_some_and(|report| report.crashes >= crashes_max || report.lapses >= LAPSES_MAX)
}

fn keeps_a_failed_version(decision: &Decision) -> Option<String> {
    let Decision { seen, after, rollout, .. } = decision;
    let is_on_probation = is_stable(rollout, &rollout.target);
    let has_earlier_version = if is_on_probation { !rollout.earlier.is_empty() } else { rollout.stable.is_some() };
    if !has_earlier_version || seen.is_locked || decision.wanted().0 != TargetState::Run {
        return None;
    }
    // An instance that is moving may fail because of its new host.
    let (place, _) = decision.placements(after).find(|(place, placement)| {
        keeps_failing(seen, place, is_on_probation)
            && after.is_live(place)
            && !decision.is_outdated(place, placement)
            && after.siblings(place).next().is_none()
    })?;
    Some(format!("version {} is kept, though {place:?} reports {:?}", rollout.target.id, seen.reports[place]))
}

fn reverts_without_cause(decision: &Decision, history: &History, clock_jumps: &[Duration]) -> Option<String> {
    let rejected = decision.rollout.rejected.as_ref().filter(|_| decision.reverts())?;
    let is_revert_target = |version: &SpecVersion| version.id == decision.rollout.target.id;
    let Some(previous) = decision
        .previous
        .filter(|old| old.stable.iter().chain(&old.earlier).chain([&old.target]).any(is_revert_target))
    else {
        return Some(format!("it is reverted to {}, which is no earlier version", decision.rollout.target.id));
    };
    // If the version that was reverted to fails as well, the rejection stays and its reason grows.
    let (failed, reason) = match previous.rejected.as_ref().filter(|first| first.edition == rejected.edition) {
        Some(first) => (&previous.target, rejected.reason.strip_prefix(&first.reason).unwrap_or_default()),
        None => (&rejected.edition, &rejected.reason[..]),
    };
    let has_cause = if reason.contains("update.deadline") {
        has_an_unready_instance(decision, failed) && could_be_overdue(decision, failed, history, clock_jumps)
    } else {
        decision.placements(decision.before).any(|(place, old)| {
            old.edition == failed.id && keeps_failing(decision.seen, place, is_stable(previous, failed))
        })
    };
    (!has_cause).then(|| format!("version {} is reverted, but it is not true that {reason}", failed.id))
}

fn has_an_unready_instance(decision: &Decision, version: &SpecVersion) -> bool {
    let seen = decision.seen;
    let is_ready = |(place, old): (&PlacementId, &Placement)| {
        let report = seen.reports.get(place);
        old.edition == version.id
            && report.is_some_and(|report| report.fitness == InstanceHealth::Proven && !report.needs_restart)
            && !seen.has_lost(place, old)
    };
    (0..decision.rollout.instances).any(|id| decision.live(id).next().is_none() || !decision.live(id).all(is_ready))
}

/// Whether the deadline can have passed on the leader's clock since the version's command was first applied.
fn could_be_overdue(decision: &Decision, version: &SpecVersion, history: &History, clock_jumps: &[Duration]) -> bool {
    let has_it = |keys: &&Keys| {
        let record = keys.services.get(decision.service).and_then(Option::as_ref);
        record.is_some_and(|record| record.spec.command == version.spec.command)
    };
    history.states.iter().find(has_it).is_some_and(|first| {
        let (period, deadline) = (first.known_at..=decision.after.known_at, version.spec.update.deadline);
        period.contains(&(first.known_at + deadline.unwrap_or_default().div_f64(FASTEST_CLOCK_RATE)))
            || clock_jumps.iter().any(|jump| period.contains(jump))
    })
}
