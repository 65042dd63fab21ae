//! What the keys under `/quorate/` hold, as plain maps.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use quorate_state::Revision;
use quorate_state::services::host_key::PublicKey;
use quorate_state::services::keys::{Name, PlacementId};
use quorate_state::services::records::{Host, LastHost, Placement, Report, Rollout, Service, SpecVersion};

/// The keys that the scheduler writes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Schedule {
    pub rollouts: BTreeMap<Name, Rollout>,
    pub placements: BTreeMap<PlacementId, Placement>,
    pub last_hosts: BTreeMap<(Name, u32), LastHost>,
}

/// A service's key.
pub struct Declaration {
    pub created_at: Revision,
    /// The record and its version, or why it is invalid.
    pub record: Result<(Service, SpecVersion), String>,
}

#[derive(Default)]
pub struct Records {
    pub schedule: Schedule,
    /// When the current scheduler first saw each placement as it is.
    pub seen_at: BTreeMap<PlacementId, Duration>,
    pub known_hosts: BTreeMap<Name, Host>,
    pub services: BTreeMap<Name, Declaration>,
    pub is_locked: bool,
    pub drains: BTreeSet<Name>,
    /// An unreadable record is `None`.
    pub hosts: BTreeMap<Name, Option<Host>>,
    pub reports: BTreeMap<PlacementId, Report>,
    /// The key that has signed each exit.
    pub signers: BTreeMap<PlacementId, PublicKey>,
}

impl Records {
    pub fn service(&self, name: &Name) -> Option<&(Service, SpecVersion)> {
        self.services.get(name)?.record.as_ref().ok()
    }

    pub fn host(&self, name: &Name) -> Option<&Host> {
        self.hosts.get(name)?.as_ref()
    }

    pub fn datacenter_of(&self, host: &Name) -> Option<String> {
        self.host(host).or(self.known_hosts.get(host)).map(|host| host.datacenter.clone())
    }

    /// Whether the agent for which a placement was made is gone. An unreadable record does not show that.
    pub fn is_lost(&self, place: &PlacementId, placement: &Placement) -> bool {
        let is_other =
            |host: &Host| host.agent != placement.agent || placement.key.is_some() && host.key != placement.key;
        self.hosts.get(&place.host).is_none_or(|host| host.as_ref().is_some_and(is_other))
    }
}

impl Schedule {
    pub fn of<'a>(&'a self, service: &'a Name) -> impl Iterator<Item = (&'a PlacementId, &'a Placement)> {
        self.placements.iter().filter(move |(place, _)| place.service == *service)
    }

    pub fn on<'a>(&'a self, host: &'a Name) -> impl Iterator<Item = (&'a PlacementId, &'a Placement)> {
        self.placements.iter().filter(move |(place, _)| place.host == *host)
    }
}

/// The millicores and the bytes of memory that `placements` reserve.
pub fn reserved<'a>(placements: impl Iterator<Item = (&'a PlacementId, &'a Placement)>) -> (u64, u64) {
    let shares = placements.map(|(_, placement)| placement.resources);
    shares.fold((0, 0), |(cpu, memory), share| (cpu + share.millicores, memory + share.memory_bytes))
}

pub fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}
