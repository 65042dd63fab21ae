//! Checks the host and the fencing token of each new placement.

use std::collections::BTreeMap;

use quorate_state::services::keys::{Name, PlacementId};
use quorate_state::services::records::Placement;
use quorate_state::services::spec::{Policy, Spec};

use super::Problem;
use super::decision::Decision;
use super::history::{History, Keys};

/// Why no instance of `spec` may be on `host`, whatever else runs there.
pub fn objection(keys: &Keys, host: &Name, spec: &Spec) -> Option<&'static str> {
    let (Some(record), wanted) = (keys.hosts.get(host), &spec.placement) else { return Some("is lost") };
    let is_named = |own: &String| wanted.fallback.iter().chain([own]).any(|name| *name == record.datacenter);
    if keys.drains.contains(host) {
        Some("is drained")
    } else if !wanted.datacenter.as_ref().is_none_or(is_named) {
        Some("is in another datacenter")
    } else {
        wanted.labels.iter().any(|(key, value)| record.labels.get(key) != Some(value)).then_some("lacks a label")
    }
}

/// Whether `host` has the memory, the CPU and the port for an instance of `spec` next to `others`.
pub fn has_room(keys: &Keys, host: &Name, spec: &Spec, others: &[(&PlacementId, &Placement)]) -> bool {
    let shares = || others.iter().map(|(_, other)| other.resources).chain([spec.resources]);
    let is_port_free = spec.port.is_none() || others.iter().all(|(_, other)| other.port != spec.port);
    keys.hosts.get(host).is_some_and(|record| {
        is_port_free
            && shares().map(|share| share.millicores).sum::<u64>() <= record.capacity.millicores
            && shares().map(|share| share.memory_bytes).sum::<u64>() <= record.capacity.memory_bytes
    })
}

pub fn is_crowded(spec: &Spec, others: &[(&PlacementId, &Placement)]) -> bool {
    spec.placement.policy == Policy::RequireSeparate && others.iter().any(|(other, _)| *other.service == *spec.name)
}

/// The placements of all services on `host`, other than `place`.
pub fn neighbours<'a>(keys: &'a Keys, host: &Name, place: &PlacementId) -> Vec<(&'a PlacementId, &'a Placement)> {
    let others = keys.placements.iter().filter(|(other, _)| other.host == *host && *other != place);
    others.map(|(other, placement)| (other, &**placement)).collect()
}

/// Finds a new placement on a host that its spec or a drain rules out. The host is judged as it is at the commit, since
/// the transaction must fail if the host has changed.
pub fn breaks_a_rule(decision: &Decision) -> Option<String> {
    let (before, spec) = (decision.before, &*decision.rollout.target.spec);
    decision.made().find_map(|(place, placement)| {
        let reason = objection(before, &place.host, spec)
            .or(before.has_lost(place, placement).then_some("has another agent"))
            .or(is_crowded(spec, &neighbours(decision.after, &place.host, place)).then_some("has an instance"))?;
        Some(format!("{place:?} is made with {:?}, though its host {reason}", spec.placement))
    })
}

pub fn overfills(decision: &Decision) -> Option<String> {
    let Decision { before, after, rollout, .. } = decision;
    decision.made().find_map(|(place, _)| {
        let others = neighbours(after, &place.host, place);
        let is_full =
            before.hosts.contains_key(&place.host) && !has_room(before, &place.host, &rollout.target.spec, &others);
        is_full.then(|| format!("{place:?} does not fit beside {others:?}"))
    })
}

/// Finds a placement whose fencing token is not above all earlier ones of its instance, even of a removed service.
pub fn token_falls(history: &History) -> Problem {
    let mut highest = BTreeMap::new();
    history.states.windows(2).filter(|pair| pair[1].is_scheduled).find_map(|pair| {
        let (before, after) = (&pair[0], &pair[1]);
        after.placements.keys().filter(|place| !before.placements.contains_key(*place)).find_map(|place| {
            let earlier = highest.insert((&place.service, place.id), place.token).filter(|&old| old >= place.token)?;
            Some((after.known_at, format!("{place:?} is made after the token {earlier:?}")))
        })
    })
}
