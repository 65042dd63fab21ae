//! Checks that the scheduler stops a serving instance, or gives up a placement, only for a documented reason.

use quorate_state::services::keys::{Name, PlacementId};
use quorate_state::services::records::{InstanceHealth, State};

use super::decision::Decision;
use super::placing::{has_room, is_crowded, neighbours, objection};

pub fn is_needless(decision: &Decision) -> Option<String> {
    let Decision { seen, before, after, .. } = decision;
    decision.placements(before).find_map(|(place, old)| {
        let has_exited = seen.reports.get(place).is_some_and(|report| report.state == State::Stopped);
        let complaint = if has_exited || seen.has_lost(place, old) {
            None
        } else if !after.placements.contains_key(place) {
            Some("is given up before its exit")
        } else if before.is_live(place) && !after.is_live(place) && seen.health(place) == InstanceHealth::Proven {
            judge_stop(decision, place)
        } else {
            None
        };
        complaint.map(|complaint| format!("{place:?} {complaint}"))
    })
}

/// What is wrong with stopping a placement that has been healthy for `min_healthy`, if anything.
fn judge_stop(decision: &Decision, place: &PlacementId) -> Option<&'static str> {
    let sibling = decision.live(place.id).map(|(other, _)| other).find(|&other| other != place);
    let has_its_turn = decision.rollout.updating.contains(&place.id);
    match sibling {
        _ if decision.is_unwanted(place.id) || decision.reverts() => None,
        // A move can be called off at any time, which stops the newer placement.
        Some(other) if other.token < place.token => None,
        Some(other) if has_its_turn || decision.seen.health(other) == InstanceHealth::Proven => None,
        Some(_) => Some("is stopped before its successor has been healthy for min_healthy"),
        None if !has_its_turn => Some("is stopped out of turn"),
        None if decision.seen.hosts.keys().any(|host| could_replace(decision, place, host)) => None,
        None => Some("is stopped while no host could take its replacement"),
    }
}

/// Whether `host` could take the replacement of `place` at any point of the transaction.
fn could_replace(decision: &Decision, place: &PlacementId, host: &Name) -> bool {
    let (seen, spec) = (decision.seen, &*decision.rollout.target.spec);
    let mut others = neighbours(decision.before, host, place);
    others.retain(|(other, _)| decision.after.placements.contains_key(*other));
    objection(seen, host, spec).is_none() && !is_crowded(spec, &others) && has_room(seen, host, spec, &others)
}
