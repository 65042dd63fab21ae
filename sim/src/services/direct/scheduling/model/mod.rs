//! A model of the scheduler. It has no index, no timer and no notion of what has changed: it reads all the records each
//! time, and applies the first rule that changes something until none does.

mod instances;
mod placing;
mod updates;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use quorate_state::Revision;
use quorate_state::services::keys::Name;
use quorate_state::services::records::{Report, Rollout, TargetState};

use super::records::{Records, Schedule, set};

/// A version, and those of its instances that have to become healthy.
type Awaited = (Arc<str>, BTreeSet<u32>);

/// What a scheduler remembers of a service, and a new leader does not know.
#[derive(Default)]
pub struct Memory {
    /// The hosts where an instance has failed. One whose port was taken has the time until which it is avoided.
    failed_hosts: BTreeMap<Name, Option<Duration>>,
    /// What an update waits for, and since when.
    step: Option<(Awaited, Duration)>,
    probation: Option<(Arc<str>, Duration)>,
}

/// What the scheduler is told besides the records.
#[derive(Clone, Copy)]
pub struct Moment {
    pub now: Duration,
    pub revision: Revision,
    pub cluster_version: u32,
}

#[derive(Default)]
pub struct Plan {
    pub schedule: Schedule,
    /// Whether the plan must fail if the service lock is set meanwhile.
    pub needs_no_lock: bool,
    /// Whether a placement leaves an overfull or crowded host. The scheduler may take its time to notice that the
    /// instances which are left need not move any more.
    pub relieves_a_host: bool,
    /// Whether that leaves the scheduler a choice in this very plan.
    pub is_ambiguous: bool,
}

pub fn plan(records: &Records, memories: &mut [(Name, Memory)], moment: Moment) -> Plan {
    let mut plan = Plan { schedule: records.schedule.clone(), ..Plan::default() };
    let has_failed_hosts = memories.iter().any(|(_, memory)| !memory.failed_hosts.is_empty());
    let (mut next, no_report) = (0, &Report::default());
    while let Some((name, memory)) = memories.get_mut(next) {
        let plan = &mut plan;
        let mut model = Model { name, records, plan, memory, moment, no_report, writes: 0, update_shortage: None };
        model.apply_rules();
        // Capacity that becomes free goes to the first service in the order of names.
        next = if model.writes > 0 && next > 0 { 0 } else { next + 1 };
    }
    plan.is_ambiguous |= plan.relieves_a_host && has_failed_hosts;
    plan
}

/// The model at work on one service.
struct Model<'a> {
    name: &'a Name,
    records: &'a Records,
    plan: &'a mut Plan,
    memory: &'a mut Memory,
    moment: Moment,
    no_report: &'a Report,
    writes: usize,
    /// Why an outdated instance is kept though it is its turn.
    update_shortage: Option<String>,
}

impl Model<'_> {
    fn apply_rules(&mut self) {
        let rules = [Self::follow_record, Self::tend_instances, Self::update, Self::place];
        while rules.iter().any(|rule| {
            let before = self.writes;
            rule(self);
            self.writes > before
        }) {}
        if !self.exists() && self.rollout().is_none() && self.reports().next().is_none() {
            *self.memory = Memory::default();
        }
    }

    fn exists(&self) -> bool {
        self.records.services.contains_key(self.name)
    }

    fn rollout(&self) -> Option<&Rollout> {
        self.plan.schedule.rollouts.get(self.name)
    }

    /// The rollout, unless the user or a restart of all instances holds back starts.
    fn running_rollout(&self) -> Option<Rollout> {
        let runs = |rollout: &&Rollout| rollout.desired == TargetState::Run && !rollout.is_regrouping;
        self.rollout().filter(runs).filter(|_| self.exists() && !self.records.is_locked).cloned()
    }

    fn set_rollout(&mut self, rollout: Option<Rollout>) {
        self.writes += usize::from(self.rollout() != rollout.as_ref());
        set(&mut self.plan.schedule.rollouts, self.name.clone(), rollout);
    }
}

fn is_target_stable(rollout: &Rollout) -> bool {
    rollout.stable.as_ref().map(|stable| &stable.id) == Some(&rollout.target.id)
}

fn deadline(rollout: &Rollout) -> Duration {
    let update = rollout.target.spec.update;
    let default_ms = rollout.start_ms.map_or(300_000, |ms| 3 * ms) + 2 * update.min_healthy.as_millis() as u64;
    update.deadline.unwrap_or(Duration::from_secs((default_ms / 1000).max(30)))
}
