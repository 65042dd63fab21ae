//! Drives the scheduler and a store with drawn commands, hosts, reports and pauses, and compares every transaction and
//! status with a model. In the end all troubles cease, and the services have to run.

mod agents;
mod batches;
mod model;
mod operator;
mod records;
mod status;
mod tampering;
mod world;

use std::time::Duration;

use quorate_state::services::keys::Name;
use quorate_state::services::spec::Spec;

use self::agents::{DATACENTERS, ILLNESSES};
use self::world::World;
use super::{Verdict, same};
use crate::dice::Dice;

#[derive(Clone, Copy, Debug)]
enum Event {
    RunAgents,
    Wait,
    Deploy,
    ChangeSpec,
    Sync,
    Control,
    Lock,
    Drain,
    ChangeHost,
    ShrinkHost,
    LoseHost,
    Illness,
    Mishap,
    Tamper,
    ChangeLeader,
}

/// Each world dwells on one theme, since it takes many steps of a few kinds to get deep into updates or moves.
#[derive(Clone, Copy, PartialEq)]
enum Theme {
    Mixed,
    Updates,
    Moves,
}

/// How often each event comes in each theme. A mixed world lacks about half of its events.
const WEIGHTS: [(Event, [usize; 3]); 13] = [
    (Event::Deploy, [5, 6, 0]),
    (Event::ChangeSpec, [3, 1, 1]),
    (Event::Sync, [1, 0, 0]),
    (Event::Control, [5, 1, 1]),
    (Event::Lock, [2, 0, 0]),
    (Event::Drain, [3, 1, 6]),
    (Event::ChangeHost, [2, 0, 0]),
    (Event::ShrinkHost, [2, 0, 1]),
    (Event::LoseHost, [4, 0, 2]),
    (Event::Illness, [2, 1, 4]),
    (Event::Mishap, [4, 2, 1]),
    (Event::Tamper, [3, 0, 0]),
    (Event::ChangeLeader, [1, 0, 0]),
];

pub fn check(seed: u64) -> Result<(), String> {
    let mut dice = Dice::new(seed);
    run_world(Dice::new(dice.roll()), Theme::Mixed, 70)?;
    run_world(Dice::new(dice.roll()), dice.pick(&[Theme::Updates, Theme::Moves]), 120)?;
    if dice.percent(15) { batches::check(dice) } else { Ok(()) }
}

fn run_world(mut dice: Dice, theme: Theme, steps: usize) -> Verdict {
    let is_mixed = theme == Theme::Mixed;
    let mut events = [vec![Event::RunAgents; if is_mixed { 12 } else { 24 }], vec![Event::Wait; 5]].concat();
    let weights = WEIGHTS.into_iter().filter(|_| !is_mixed || dice.percent(60));
    events.extend(weights.flat_map(|(event, weights)| vec![event; weights[theme as usize]]));
    let services = if is_mixed { dice.pick(&[1, 1, 2, 3]) } else { 1 };
    let hosts = if theme == Theme::Moves { dice.pick(&[5, 6, 6, 7]) } else { dice.within(2..5) as usize };
    let mut world = World::new(dice, services, hosts);
    world.cluster_version = world.dice.pick(&[1, 2, 2, 2]);
    for host in world.hosts.clone() {
        world.change_host(&host, if is_mixed { 3 } else { 0 });
    }
    for name in world.services.clone() {
        let mut spec = world.changed_spec(&name, if is_mixed { 6 } else { 2 });
        spec.instances = spec.instances.max(world.dice.within(1..4) as u32);
        spec.resources.millicores = spec.resources.millicores.max(world.dice.pick(&[0, 500, 1000]));
        spec.update.parallel = spec.update.parallel.max(world.dice.pick(&[1, 1, 2]));
        world.apply(vec![spec], false)?;
    }
    for step in 0..steps {
        let event = world.dice.pick(&events);
        world.step(event).map_err(|problem| format!("at step {step}, {event:?}: {problem}"))?;
    }
    world.recover().map_err(|problem| format!("once all troubles have ceased: {problem}"))
}

impl World {
    fn step(&mut self, event: Event) -> Verdict {
        self.cause(event)?;
        match self.dice.below(20) {
            0 | 1 => self.lose_a_plan()?,
            // The scheduler learns of this event together with the next.
            2 | 3 => return self.check_status(),
            _ => self.schedule()?,
        }
        if self.dice.percent(15) { self.check_status() } else { Ok(()) }
    }

    /// Mostly one of `usual`, if there is any, and otherwise any host.
    fn pick_host(&mut self, usual: Vec<Name>) -> Name {
        let is_usual = !usual.is_empty() && self.dice.percent(80);
        self.dice.pick(if is_usual { &usual } else { &self.hosts })
    }

    fn cause(&mut self, event: Event) -> Verdict {
        let (name, places) = (self.dice.pick(&self.services), Vec::from_iter(self.records.schedule.placements.keys()));
        let place = (!places.is_empty()).then(|| self.dice.pick(&places).clone());
        let host = self.pick_host(Vec::from_iter(place.as_ref().map(|place| place.host.clone())));
        let lost = Vec::from_iter(self.hosts.iter().filter(|name| self.records.host(name).is_none()).cloned());
        match event {
            Event::RunAgents => {
                let chance = self.dice.pick(&[50, 80, 100]);
                self.run_agents(chance);
            }
            Event::Wait => {
                let most = self.dice.pick(&[5, 20, 70, 70, 400]);
                let time = Duration::from_secs(self.dice.within(1..most));
                return self.wait(time);
            }
            Event::Deploy => return self.deploy(&name),
            Event::ChangeSpec => {
                let spec = self.changed_spec(&name, 2);
                return self.apply(vec![spec], false);
            }
            Event::Sync => {
                let names = Vec::from_iter(self.services.iter().filter(|_| self.dice.percent(70)).cloned());
                let (specs, prunes) =
                    (names.iter().map(|name| self.changed_spec(name, 0)).collect(), self.dice.percent(70));
                return self.apply(specs, prunes);
            }
            Event::Control => {
                let actions =
                    ["start", "start", "restart", "restart", "scale", "scale", "scale", "pause", "stop", "remove"];
                let action = self.dice.pick(&actions);
                let has_count = (action == "scale") != self.dice.percent(5);
                let count = has_count.then(|| self.dice.pick(&[0, 1, 1, 2, 2, 3, 3, 4, 5, 6, 1_000_001]));
                return self.control(&name, action, count);
            }
            Event::Lock => self.set_lock(!self.records.is_locked),
            Event::Drain if self.dice.percent(35 * self.records.drains.len() as u64) => {
                let host = self.pick_host(self.records.drains.iter().cloned().collect());
                self.set_drain(&host, false);
            }
            Event::Drain => self.set_drain(&host, true),
            Event::ChangeHost => self.change_host(&host, 1),
            Event::ShrinkHost => self.shrink_host(&host),
            Event::LoseHost if self.dice.percent(15 + 30 * lost.len() as u64) => {
                let (host, changes) = (self.pick_host(lost), self.dice.below(2));
                if self.dice.percent(35) {
                    return self.forget(&host);
                }
                self.change_host(&host, changes);
            }
            Event::LoseHost => self.lose_host(&host),
            Event::Illness => self.spread_illness(&name),
            Event::Mishap => match place.filter(|place| self.records.hosts.contains_key(&place.host)) {
                Some(place) if self.dice.percent(40) => self.report_oddity(&place),
                Some(place) => {
                    let illness = self.dice.pick(&ILLNESSES);
                    (0..=self.dice.below(3)).for_each(|_| self.fall_ill(&place, illness));
                }
                None => {}
            },
            Event::Tamper if !self.records.services.contains_key(&name) => return self.deploy(&name),
            Event::Tamper => return self.tamper(&name, &host, place),
            Event::ChangeLeader => self.change_leader(),
        }
        Ok(())
    }

    /// Cures everything, or makes the running version bad, or the hosts to which instances would move.
    fn spread_illness(&mut self, name: &Name) {
        let (illness, schedule) = (self.dice.pick(&ILLNESSES), &self.records.schedule);
        match self.dice.below(5) {
            0 | 1 => self.illnesses.clear(),
            2 => self.illnesses.extend(schedule.rollouts.get(name).map(|rollout| (rollout.target.id.clone(), illness))),
            _ => {
                let idle = self.hosts.iter().filter(|host| schedule.of(name).all(|(place, _)| place.host != **host));
                self.illnesses.extend(idle.map(|host| (host.clone(), illness)));
            }
        }
    }

    /// Whatever has happened, a good version has to come to run on good hosts, and to leave a drained one.
    fn recover(&mut self) -> Verdict {
        self.illnesses.clear();
        self.set_lock(false);
        let drained = self.dice.pick(&self.hosts);
        let mut specs = Vec::from_iter(self.services.iter().map(|name| Spec { instances: 2, ..self.plain_spec(name) }));
        for spec in &mut specs {
            (spec.command, spec.placement.datacenter) = (vec!["good".to_owned()], Some(DATACENTERS[0].to_owned()));
        }
        for number in 0..self.hosts.len().max(5) {
            let name = format!("h{number}").into();
            let host = self.plain_host(&name);
            self.set_host(&name, Some(host));
            self.set_drain(&name, name == drained);
        }
        self.apply(specs, false)?;
        self.services.clone().iter().try_for_each(|name| self.control(name, "start", None))?;
        for _ in 0..20 {
            self.schedule()?;
            let revision = self.store.view().revision();
            self.run_agents(100);
            if self.store.view().revision() > revision {
                continue;
            } else if self.records.schedule.placements.iter().all(|(place, it)| !self.records.is_lost(place, it)) {
                break;
            }
            self.wait(Duration::from_secs(20))?;
        }
        let services = quorate_state::services::status::services(self.store.view(), None).unwrap_or_default();
        same(
            &services,
            services.iter().filter(|it| it.complete && it.instances.len() == 2).count(),
            self.services.len(),
        )?;
        same("how many instances the drained host has", self.records.schedule.on(&drained).count(), 0)
    }
}
