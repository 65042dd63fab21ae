//! All that the scheduler knows of one service.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::hosts::Hosts;
use crate::core::Revision;
use crate::core::proto::mvcc::KeyValue;
use crate::core::services::keys::{Name, Place};
use crate::core::services::records::{Edition, Fitness, Placement, Report, Rollout, Service, Want};

#[derive(Default)]
pub enum Declared {
    #[default]
    Absent,
    Invalid,
    Valid {
        since: Revision,
        desired: Want,
        instances: u32,
        edition: Edition,
    },
}

impl Declared {
    pub fn read(name: &str, kv: &KeyValue) -> Self {
        match (kv.version > 0).then(|| Service::decode_as(name, &kv.value)) {
            None => Self::Absent,
            Some(Err(_)) => Self::Invalid,
            Some(Ok(service)) => {
                let (desired, instances) = (service.desired, service.spec.instances);
                Self::Valid { since: kv.create_revision, desired, instances, edition: service.edition() }
            }
        }
    }
}

#[derive(Clone)]
pub struct Placed {
    pub placement: Placement,
    /// It has been as it is since before this time.
    pub seen_at: Duration,
}

/// The instances by what they need, as of when each was last looked at.
#[derive(Default)]
pub struct Census {
    pub vacant: BTreeSet<u32>,
    pub outdated: BTreeSet<u32>,
    /// Outdated and unhealthy.
    pub ailing: BTreeSet<u32>,
    /// On the target edition, and either proven or not.
    pub proven: BTreeSet<u32>,
    pub unproven: BTreeSet<u32>,
    pub crashing: BTreeSet<u32>,
    pub misplaced: BTreeSet<u32>,
    /// On two hosts.
    pub moving: BTreeSet<u32>,
}

/// A step of a rollout, and when it began.
pub struct Step {
    pub target: Arc<str>,
    pub updating: BTreeSet<u32>,
    pub began: Duration,
}

#[derive(Default)]
pub struct ServiceState {
    pub name: Name,
    pub declared: Declared,
    /// Of its record, or zero.
    pub revision: Revision,
    pub rollout: Option<Rollout>,
    pub placements: BTreeMap<Place, Placed>,
    pub reports: BTreeMap<Place, Report>,
    pub dirty: BTreeSet<u32>,
    /// Those on lost hosts that are kept while the lock is on.
    pub stranded: BTreeSet<u32>,
    pub census: Census,
    pub step: Option<Step>,
}

impl ServiceState {
    pub fn new(name: Name) -> Self {
        Self { name, ..Self::default() }
    }

    pub fn is_gone(&self) -> bool {
        self.revision == 0 && self.rollout.is_none() && self.placements.is_empty() && self.reports.is_empty()
    }

    pub fn declare(&mut self, declared: Declared, revision: Revision) {
        if (self.revision == 0) != (revision == 0) {
            self.revisit_all();
        }
        (self.declared, self.revision) = (declared, revision);
    }

    /// Returns the one before.
    pub fn set_rollout(&mut self, rollout: Option<Rollout>) -> Option<Rollout> {
        let aim = |rollout: &Option<Rollout>| {
            rollout.as_ref().map(|aim| (aim.desired, aim.instances, aim.is_regrouping, aim.target.clone()))
        };
        let old = std::mem::replace(&mut self.rollout, rollout);
        if aim(&old) != aim(&self.rollout) {
            self.revisit_all();
        }
        old
    }

    /// Returns the one before.
    pub fn set_placement(&mut self, hosts: &mut Hosts, place: Place, placed: Option<Placed>) -> Option<Placed> {
        let old = self.placements.remove(&place);
        let [before, after] = [&old, &placed].map(|each| each.as_ref().map(|each| &each.placement));
        hosts.replace_tenant(&place, before, after);
        self.dirty.insert(place.id);
        self.placements.extend(placed.map(|placed| (place, placed)));
        old
    }

    pub fn set_report(&mut self, place: Place, report: Option<Report>) {
        self.dirty.insert(place.id);
        self.reports.remove(&place);
        self.reports.extend(report.map(|report| (place, report)));
    }

    fn revisit_all(&mut self) {
        let wanted = 0..self.rollout.as_ref().map_or(0, |rollout| rollout.instances);
        self.dirty.append(&mut wanted.chain(self.placements.keys().map(|place| place.id)).collect());
        self.dirty.append(&mut self.census.vacant);
    }

    /// Nothing if that cannot be known, and then the instance stays as it is.
    pub fn want_of(&self, id: u32) -> Option<Want> {
        match &self.rollout {
            _ if self.revision == 0 => Some(Want::Stop),
            Some(rollout) if id >= rollout.instances || rollout.is_regrouping => Some(Want::Stop),
            rollout => rollout.as_ref().map(|rollout| rollout.desired),
        }
    }

    /// The oldest first.
    pub fn placements_of(&self, id: u32) -> impl Iterator<Item = (&Place, &Placed)> {
        self.placements.range(Place::before(&self.name, id)..).take_while(move |(place, _)| place.id == id)
    }

    /// Those that have not been told to stop.
    pub fn live(&self, id: u32) -> impl Iterator<Item = (&Place, &Placement)> {
        self.placements_of(id)
            .map(|(place, placed)| (place, &placed.placement))
            .filter(|live| live.1.want != Want::Stop)
    }

    pub fn reports_of(&self, id: u32) -> impl Iterator<Item = &Report> {
        let reports = self.reports.range(Place::before(&self.name, id)..);
        reports.take_while(move |(place, _)| place.id == id).map(|(_, report)| report)
    }

    pub fn has_healthy(&self, edition: &Edition) -> bool {
        self.placements
            .iter()
            .any(|(place, placed)| placed.placement.edition == edition.id && self.fitness(place) >= Fitness::Healthy)
    }

    pub fn fitness(&self, place: &Place) -> Fitness {
        self.reports.get(place).map(|report| report.fitness).unwrap_or_default()
    }
}
