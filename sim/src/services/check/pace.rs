//! Checks that an update or a move takes `update.parallel` instances at a time, and waits for each to be healthy.
//!
//! The rules are about the rollout's `updating` set. [`super::stops`] checks that an update stops no serving instance
//! outside that set.

use std::collections::BTreeSet;

use quorate_state::services::keys::PlacementId;
use quorate_state::services::records::InstanceHealth;

use super::decision::Decision;
use super::placing::objection;

pub fn is_too_fast(decision: &Decision) -> Option<String> {
    // A transaction that reverts follows two specs, one after the other.
    if decision.reverts() {
        return None;
    }
    ends_a_turn_early(decision).or_else(|| begins_a_turn_early(decision)).or_else(|| moves_too_many(decision))
}

fn ends_a_turn_early(decision: &Decision) -> Option<String> {
    let mut ended = decision.previous?.updating.difference(&decision.rollout.updating);
    let id = ended.find(|&&id| !decision.is_proven(id) && !decision.is_unwanted(id))?;
    Some(format!("instance {id} counts as replaced before it has been healthy for min_healthy"))
}

fn begins_a_turn_early(decision: &Decision) -> Option<String> {
    let Decision { seen, after, rollout, previous, .. } = decision;
    let (updating, spec) = (&rollout.updating, &*rollout.target.spec);
    let parallel = spec.update.parallel as usize;
    let begun = updating.iter().copied().filter(|id| previous.is_none_or(|old| !old.updating.contains(id)));
    // An `at_most_one` instance also takes a turn to move, since it stops first.
    let has_to_move =
        |id: u32| spec.at_most_one && decision.live(id).any(|(place, _)| objection(seen, &place.host, spec).is_some());
    if begun.clone().next().is_some() && updating.len() > parallel {
        return Some(format!("the instances {updating:?} are replaced at once, with update.parallel = {parallel}"));
    }
    begun.filter(|&id| !has_to_move(id)).find_map(|id| {
        let outdated = decision.live(id).filter(|(place, old)| decision.is_outdated(place, old));
        let Some(health) = outdated.map(|(place, _)| seen.health(place)).min() else {
            return Some(format!("instance {id} is replaced, though it is up to date"));
        };
        let is_in_doubt = |other: &u32| {
            let mut kept = decision.live(*other).filter(|(place, _)| after.is_live(place));
            !updating.contains(other)
                && !decision.is_proven(*other)
                && kept.any(|(place, old)| !decision.is_outdated(place, old))
        };
        let in_doubt = Vec::from_iter((0..rollout.instances).filter(is_in_doubt));
        // A revert does not wait for new instances, and neither does the replacement of an unhealthy one.
        let has_to_wait = rollout.rejected.is_none() && health != InstanceHealth::Unhealthy;
        let replaced = updating.iter().filter(|&&other| !has_to_move(other)).count();
        (has_to_wait && replaced + in_doubt.len() > parallel)
            .then(|| format!("instance {id} is replaced while the new instances {in_doubt:?} are not yet healthy"))
    })
}

/// An instance whose turn it is in an update may move at any time, so it is not counted.
fn moves_too_many(decision: &Decision) -> Option<String> {
    let Decision { after, rollout, .. } = decision;
    let parallel = rollout.target.spec.update.parallel as usize;
    let is_moving =
        |place: &PlacementId| after.siblings(place).next().is_some() && !rollout.updating.contains(&place.id);
    decision.made().find(|&(place, _)| is_moving(place))?;
    let moving = decision.placements(after).filter(|&(place, _)| is_moving(place));
    let moving = BTreeSet::from_iter(moving.map(|(place, _)| place.id));
    (moving.len() > parallel)
        .then(|| format!("the instances {moving:?} move at once, with update.parallel = {parallel}"))
}
