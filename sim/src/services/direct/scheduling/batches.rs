//! Checks that the scheduler splits much work into full transactions of a bounded size, and does little work otherwise.

use quorate_state::services::records::{Host, Report, TargetState};
use quorate_state::services::spec::Spec;
use quorate_state::services::status;

use super::super::{Verdict, same};
use super::world::{World, writes};
use crate::dice::Dice;

const BATCH_BYTES: usize = 512 << 10;
/// A placement holds its agent's id, so with a long id a few dozen of them fill a transaction.
const AGENT_ID_BYTES: usize = 16 << 10;

pub fn check(mut dice: Dice) -> Verdict {
    let instances = dice.within(33..80) as u32;
    let mut world = World::new(dice, 1, 2);
    let name = world.services[0].clone();
    for host in world.hosts.clone() {
        let record = Host { agent: "a".repeat(AGENT_ID_BYTES).into(), ..world.plain_host(&host) };
        world.set_host(&host, Some(record));
    }
    world.apply(vec![Spec { instances, ..world.plain_spec(&name) }], false)?;
    commit_all(&mut world)?;
    if world.dice.percent(50) {
        world.control(&name, "pause", None)?;
        commit_all(&mut world)?;
    }
    let desired = world.records.service(&name).map_or(TargetState::Stop, |(service, _)| service.desired);
    let placements = status::placements(world.store.view(), None).unwrap_or_default();
    let found = Vec::from_iter(placements.iter().map(|(place, placement)| (place.id, placement.want)));
    same("the instances", found, (0..instances).map(|id| (id, desired)).collect())?;

    let (visits, place) = (world.scheduler.visits, world.dice.pick(&Vec::from_iter(placements.keys())));
    world.set_report(place, Some(Report::default()));
    commit_all(&mut world)?;
    same("how many instances one report has the scheduler visit", world.scheduler.visits - visits, 1)
}

fn commit_all(world: &mut World) -> Verdict {
    let mut sizes = Vec::new();
    while sizes.len() < 9
        && let Some(txn) = world.plan()
    {
        sizes.push(writes(&txn).map(|(key, value)| key.len() + value.map_or(0, |value| value.len())).sum::<usize>());
        same("whether the scheduler's guards hold", world.commit(txn), true)?;
    }
    let (last, full) = (sizes.last().copied().unwrap_or_default(), &sizes[..sizes.len().saturating_sub(1)]);
    let bounds = BATCH_BYTES - 1000..BATCH_BYTES + AGENT_ID_BYTES + 1000;
    same(
        ("whether these sizes are right", &sizes),
        last < bounds.end && full.iter().all(|it| bounds.contains(it)),
        true,
    )
}
