//! All that the scheduler knows of one service.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::hosts::Hosts;
use super::id_ranges::IdRanges;
use super::instance_sets::InstanceSets;
use crate::Revision;
use crate::proto::mvcc::KeyValue;
use crate::services::keys::{Name, PlacementId};
use crate::services::records::{
    InstanceHealth, LastHost, Placement, Report, Rollout, Service, SpecVersion, TargetState,
};

/// What the service's record says, if there is a readable one.
#[derive(Default)]
pub enum Declared {
    #[default]
    Absent,
    Invalid,
    Valid {
        since: Revision,
        desired: TargetState,
        instances: u32,
        edition: SpecVersion,
    },
}

impl Declared {
    pub fn read(name: &str, kv: &KeyValue) -> Self {
        match (kv.version > 0).then(|| Service::decode_as(name, &kv.value)) {
            None => Self::Absent,
            Some(Err(_)) => Self::Invalid,
            Some(Ok(service)) => {
                let (desired, instances) = (service.desired, service.spec.instances);
                Self::Valid { since: kv.create_revision(), desired, instances, edition: service.edition() }
            }
        }
    }
}

/// A placement, and when the scheduler saw it.
#[derive(Clone)]
pub struct Placed {
    pub placement: Placement,
    /// When the scheduler saw this value of the placement. The write that stored it happened earlier.
    pub seen_at: Duration,
}

/// A step of a rollout, and when it began.
pub struct Step {
    pub target: Arc<str>,
    pub awaited: BTreeSet<u32>,
    pub began: Duration,
}

#[derive(Default)]
pub struct ServiceState {
    pub name: Name,
    pub declared: Declared,
    /// The mod revision of the service's record, or zero if there is no record.
    pub revision: Revision,
    pub rollout: Option<Rollout>,
    pub placements: BTreeMap<PlacementId, Placed>,
    pub reports: BTreeMap<PlacementId, Report>,
    pub last_hosts: BTreeMap<u32, LastHost>,
    /// The hosts on which an instance has failed to start. If its port was taken, with the time to try the host again.
    pub failed_hosts: BTreeMap<Name, Option<Duration>>,
    pub dirty: BTreeSet<u32>,
    /// The instances on lost hosts, whose placements are kept while the service lock is on.
    pub stranded: BTreeSet<u32>,
    pub instance_sets: InstanceSets,
    pub step: Option<Step>,
    /// The version on probation, and when this scheduler first saw it so.
    pub probation: Option<(Arc<str>, Duration)>,
}

impl ServiceState {
    pub fn new(name: Name) -> Self {
        Self { name, ..Self::default() }
    }

    pub fn is_gone(&self) -> bool {
        let has_instances = !self.placements.is_empty() || !self.reports.is_empty() || !self.last_hosts.is_empty();
        self.revision == 0 && self.rollout.is_none() && !has_instances
    }

    pub fn declare(&mut self, declared: Declared, revision: Revision) {
        let comes_or_goes = (self.revision == 0) != (revision == 0);
        (self.declared, self.revision) = (declared, revision);
        if comes_or_goes {
            self.mark_all_dirty();
        }
    }

    /// Stores the rollout, and returns the previous one.
    pub fn set_rollout(&mut self, rollout: Option<Rollout>) -> Option<Rollout> {
        let aim = |rollout: &Option<Rollout>| {
            let aim = rollout.as_ref()?;
            Some((aim.desired, aim.instances, aim.is_regrouping, aim.target.clone(), aim.has_stable_target()))
        };
        let old = std::mem::replace(&mut self.rollout, rollout);
        if aim(&old) != aim(&self.rollout) {
            self.mark_all_dirty();
        }
        old
    }

    /// Stores or removes a placement, and returns the previous one.
    pub fn set_placement(
        &mut self,
        hosts: &mut Hosts,
        placement_id: PlacementId,
        placed: Option<Placed>,
    ) -> Option<Placed> {
        let old = self.placements.remove(&placement_id);
        let [before, after] = [&old, &placed].map(|each| each.as_ref().map(|each| &each.placement));
        hosts.replace_placement(&placement_id, before, after);
        self.dirty.insert(placement_id.id);
        self.placements.extend(placed.map(|placed| (placement_id, placed)));
        old
    }

    pub fn set_report(&mut self, placement_id: PlacementId, report: Option<Report>) {
        self.dirty.insert(placement_id.id);
        self.reports.remove(&placement_id);
        self.reports.extend(report.map(|report| (placement_id, report)));
    }

    /// Stores or removes an instance's last host, and returns the previous one.
    pub fn set_last_host(&mut self, id: u32, last: Option<LastHost>) -> Option<LastHost> {
        self.dirty.insert(id);
        match last {
            Some(last) => self.last_hosts.insert(id, last),
            None => self.last_hosts.remove(&id),
        }
    }

    /// Marks every instance that has a record as dirty. An id with no record is simply vacant, and needs no visit.
    fn mark_all_dirty(&mut self) {
        let running = self.rollout.as_ref().filter(|_| self.desired_state_of(0) == Some(TargetState::Run));
        self.instance_sets.vacant = IdRanges::below(running.map_or(0, |rollout| rollout.instances));
        let placed = self.placements.keys().chain(self.reports.keys()).map(|placement_id| placement_id.id);
        self.dirty.append(&mut placed.chain(self.last_hosts.keys().copied()).collect());
    }

    /// The instance's desired state. `None` if the service has no known rollout, and the instance is then left alone.
    pub fn desired_state_of(&self, id: u32) -> Option<TargetState> {
        match &self.rollout {
            _ if self.revision == 0 => Some(TargetState::Stop),
            Some(rollout) if id >= rollout.instances || rollout.is_regrouping => Some(TargetState::Stop),
            rollout => rollout.as_ref().map(|rollout| rollout.desired),
        }
    }

    /// The instance's placements, oldest first.
    pub fn placements_of(&self, id: u32) -> impl Iterator<Item = (&PlacementId, &Placed)> {
        self.placements
            .range(PlacementId::before(&self.name, id)..)
            .take_while(move |(placement_id, _)| placement_id.id == id)
    }

    /// The instance's placements whose desired state is not `Stop`.
    pub fn live(&self, id: u32) -> impl Iterator<Item = (&PlacementId, &Placement)> {
        self.placements_of(id)
            .map(|(placement_id, placed)| (placement_id, &placed.placement))
            .filter(|live| live.1.want != TargetState::Stop)
    }

    pub fn reports_of(&self, id: u32) -> impl Iterator<Item = &Report> {
        let reports = self.reports.range(PlacementId::before(&self.name, id)..);
        reports.take_while(move |(placement_id, _)| placement_id.id == id).map(|(_, report)| report)
    }

    pub fn has_healthy(&self, edition: &SpecVersion) -> bool {
        self.placements.iter().any(|(placement_id, placed)| {
            placed.placement.edition == edition.id && self.fitness(placement_id) >= InstanceHealth::Healthy
        })
    }

    pub fn is_outdated(&self, placement_id: &PlacementId, placement: &Placement) -> bool {
        self.rollout.as_ref().is_some_and(|rollout| placement.edition != rollout.target.id)
            || self.reports.get(placement_id).is_some_and(|report| report.needs_restart)
    }

    /// Copies `start_ms` and `listens` from the reports into the rollout,
    /// since reports are deleted with their instances.
    pub fn note_starts(&self, rollout: &mut Rollout) {
        rollout.start_ms = self.reports.values().filter_map(|report| report.start_ms).max().or(rollout.start_ms);
        let healthy = self.reports.values().filter(|report| report.fitness >= InstanceHealth::Healthy);
        rollout.listens = healthy.map(|report| report.is_listed).min().unwrap_or(rollout.listens);
    }

    pub fn fitness(&self, placement_id: &PlacementId) -> InstanceHealth {
        self.reports.get(placement_id).map(|report| report.fitness).unwrap_or_default()
    }
}
