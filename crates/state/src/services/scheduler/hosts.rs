//! The scheduler's view of the hosts: what is placed on each, and their order by load.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use crate::Revision;
use crate::services::keys::{Name, PlacementId};
use crate::services::records::{Host, Placement};
use crate::services::spec::Resources;

/// A host's sort key: the used shares of its CPU and memory, then its instance count, then its name. It rises with
/// every placement on the host.
pub type Rank = (u64, usize, Name);

#[derive(Default)]
pub struct HostState {
    pub name: Name,
    /// The host's record, if it has a readable one. With an unreadable one it keeps its instances, and gets no more.
    pub record: Option<Host>,
    /// The copy of the record under `KNOWN_HOSTS`, which outlives the agent's lease.
    pub known: Option<Host>,
    /// The mod revision of the host's key, or zero if the key is gone.
    pub revision: Revision,
    pub is_drained: bool,
    pub used: Resources,
    /// The placements on the host, each with its fixed port, if it has one.
    placement_ids: BTreeMap<PlacementId, Option<u16>>,
}

impl HostState {
    pub fn has_taken(&self, port: u16) -> bool {
        self.placement_ids.values().any(|&taken| taken == Some(port))
    }

    pub fn placements_of_service(&self, service: &Name) -> impl Iterator<Item = &PlacementId> {
        self.placement_ids
            .range(PlacementId::before(service, 0)..)
            .map(|placement| placement.0)
            .take_while(move |placement_id| placement_id.service == *service)
    }

    pub fn instances(&self) -> usize {
        self.placement_ids.len()
    }

    pub fn instances_of(&self, service: &Name) -> usize {
        self.placements_of_service(service).count()
    }

    fn rank(&self, name: &Name) -> Option<Rank> {
        let capacity = self.record.as_ref()?.capacity;
        let share = |used: u64, all: u64| (used.min(all) as f64 / all.max(1) as f64 * 1e9) as u64;
        let load =
            share(self.used.millicores, capacity.millicores) + share(self.used.memory_bytes, capacity.memory_bytes);
        Some((load, self.placement_ids.len(), name.clone()))
    }
}

#[derive(Default)]
pub struct Hosts {
    by_name: BTreeMap<Name, HostState>,
    by_rank: BTreeSet<Rank>,
    may_have_capacity: bool,
}

impl Hosts {
    pub fn get(&self, name: &Name) -> Option<&HostState> {
        self.by_name.get(name)
    }

    /// The hosts that have a record and a rank within `bounds`, least loaded first.
    pub fn ranked(&self, bounds: (Bound<&Rank>, Bound<&Rank>)) -> impl DoubleEndedIterator<Item = (&Rank, &HostState)> {
        self.by_rank.range::<Rank, _>(bounds).map(|rank| (rank, &self.by_name[&rank.2]))
    }

    pub fn all(&self) -> impl Iterator<Item = &HostState> {
        self.by_name.values().filter(|host| host.record.is_some())
    }

    pub fn has_lost(&self, name: &Name, placement: &Placement) -> bool {
        let is_another = |host: &HostState| host.record.as_ref().is_some_and(|record| !placement.is_for(record));
        self.get(name).is_none_or(|host| host.revision == 0 || is_another(host))
    }

    pub fn datacenter_of(&self, name: &Name) -> Option<String> {
        let host = self.get(name)?;
        Some(host.record.as_ref().or(host.known.as_ref())?.datacenter.clone())
    }

    pub fn set_known(&mut self, name: &Name, known: Option<Host>) {
        self.change(name, |host| host.known = known);
    }

    /// Whether anything has happened since the last call that could let another instance fit on a host.
    pub fn take_capacity_freed(&mut self) -> bool {
        std::mem::take(&mut self.may_have_capacity)
    }

    /// Stores a host's record. Returns the placements on that host, which need reconciling.
    pub fn set_record(&mut self, name: &Name, record: Option<Host>, revision: Revision) -> Vec<PlacementId> {
        self.may_have_capacity = true;
        self.change(name, |host| {
            (host.record, host.revision) = (record, revision);
            host.placement_ids.keys().cloned().collect()
        })
    }

    pub fn set_drained(&mut self, name: &Name, is_drained: bool) -> Vec<PlacementId> {
        self.may_have_capacity = true;
        self.change(name, |host| {
            host.is_drained = is_drained;
            host.placement_ids.keys().cloned().collect()
        })
    }

    pub fn replace_placement(&mut self, placement_id: &PlacementId, old: Option<&Placement>, new: Option<&Placement>) {
        self.may_have_capacity |= new.is_none();
        self.change(&placement_id.host, |host| {
            let [old_share, new_share] = [old, new].map(|each| each.map(|each| each.resources).unwrap_or_default());
            host.used = host.used.minus(old_share).plus(new_share);
            match new {
                Some(new) => host.placement_ids.insert(placement_id.clone(), new.port),
                None => host.placement_ids.remove(placement_id),
            }
        });
    }

    /// Calls `look` on the hosts as they would be without the given placement.
    pub fn without<T>(
        &mut self,
        placement_id: &PlacementId,
        placement: &Placement,
        look: impl FnOnce(&Self) -> T,
    ) -> T {
        let may_have_capacity = self.may_have_capacity;
        self.replace_placement(placement_id, Some(placement), None);
        let seen = look(self);
        self.replace_placement(placement_id, None, Some(placement));
        self.may_have_capacity = may_have_capacity;
        seen
    }

    fn change<T>(&mut self, name: &Name, change: impl FnOnce(&mut HostState) -> T) -> T {
        let host = self
            .by_name
            .entry(name.clone())
            .or_insert_with(|| HostState { name: name.clone(), ..HostState::default() });
        host.rank(name).map(|rank| self.by_rank.remove(&rank));
        let outcome = change(host);
        self.by_rank.extend(host.rank(name));
        if host.revision == 0 && host.known.is_none() && !host.is_drained && host.placement_ids.is_empty() {
            self.by_name.remove(name);
        }
        outcome
    }
}
