//! Checks that the placements follow the user's instance count, and `start`, `stop` and `pause`.

use quorate_state::services::records::TargetState;

use super::decision::Decision;

pub fn is_ignored(decision: &Decision) -> Option<String> {
    makes_an_unwanted_placement(decision).or_else(|| keeps_a_wrong_state(decision)).or_else(|| restarts_some(decision))
}

fn makes_an_unwanted_placement(decision: &Decision) -> Option<String> {
    let ((desired, instances), target) = (decision.wanted(), &decision.rollout.target);
    // An instance has a second placement only while it moves, and an `at_most_one` instance stops before it moves.
    let siblings_max = usize::from(!target.spec.at_most_one);
    let (place, placement) = decision.made().find(|(place, placement)| {
        (desired, placement.instances, &placement.edition) != (TargetState::Run, instances, &target.id)
            || place.id >= instances
            || decision.after.siblings(place).count() > siblings_max
    })?;
    Some(format!("{place:?} is made as {placement:?}, for {instances} instances of {} to {desired:?}", target.id))
}

fn keeps_a_wrong_state(decision: &Decision) -> Option<String> {
    let (desired, instances) = decision.wanted();
    decision.placements(decision.after).find_map(|(place, placement)| {
        let due = if place.id < instances { desired } else { TargetState::Stop };
        let was_stopped = decision.before.placements.get(place).is_some_and(|old| old.want == TargetState::Stop);
        // Under the service lock, a placement on a lost host is left as it is unless it has to stop.
        let is_left = due != TargetState::Stop && decision.seen.is_locked && decision.seen.has_lost(place, placement);
        let is_right = placement.want == TargetState::Stop || (!was_stopped && (placement.want == due || is_left));
        (!is_right).then(|| format!("{place:?} is to {:?}, with {instances} instances to {desired:?}", placement.want))
    })
}

/// With `restart_all_on_instance_change`, a new count stops every instance, and none starts until all have exited.
fn restarts_some(decision: &Decision) -> Option<String> {
    let begins = decision.is_restart_due() && decision.wanted().0 == TargetState::Run && !decision.seen.is_locked;
    if decision.reverts() || !(begins || decision.was_restarting_all()) {
        return None;
    }
    let has_started_one = decision.made().next().is_some();
    let (place, _) = decision.placements(decision.before).find(|(place, _)| {
        decision.after.is_live(place) || (has_started_one && decision.after.placements.contains_key(*place))
    })?;
    Some(format!("{place:?} is left over from before the count changed"))
}
