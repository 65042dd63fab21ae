//! Which hosts can take an instance, and which of them each policy picks.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use super::hosts::{HostState, Hosts, Rank};
use crate::core::services::keys::Name;
use crate::core::services::spec::{Constraints, Policy, Spec};

/// One more instance of a service.
pub struct Demand<'a> {
    pub service: &'a Name,
    pub spec: &'a Spec,
}

/// Why no instance belongs on this host, however much room it has.
pub fn mismatch(host: &HostState, wanted: &Constraints) -> Option<&'static str> {
    let record = host.record.as_ref()?;
    if wanted.datacenter.as_ref().is_some_and(|datacenter| *datacenter != record.datacenter) {
        Some("in another datacenter")
    } else if wanted.labels.iter().any(|(key, value)| record.labels.get(key) != Some(value)) {
        Some("without the labels")
    } else {
        host.is_drained.then_some("drained")
    }
}

impl Demand<'_> {
    fn obstacle(&self, host: &HostState) -> Option<&'static str> {
        let (Spec { resources, placement, port, .. }, capacity) = (self.spec, host.record.as_ref()?.capacity);
        let used = host.used.plus(*resources);
        mismatch(host, placement).or_else(|| {
            if placement.policy == Policy::RequireSeparate && host.instances_of(self.service) > 0 {
                Some("with an instance already, which require-separate forbids")
            } else if used.millicores > capacity.millicores {
                Some("short of cpu")
            } else if used.memory_bytes > capacity.memory_bytes {
                Some("short of memory")
            } else {
                port.is_some_and(|port| host.has_taken(port)).then_some("with the port taken")
            }
        })
    }

    fn fits(&self, host: &HostState) -> bool {
        self.obstacle(host).is_none()
    }

    pub fn shortage(&self, hosts: &Hosts) -> String {
        let mut counts = BTreeMap::<_, usize>::new();
        hosts
            .all()
            .filter_map(|host| self.obstacle(host))
            .for_each(|obstacle| *counts.entry(obstacle).or_default() += 1);
        match Vec::from_iter(counts.iter().map(|(obstacle, count)| format!("{count} {obstacle}"))).join("; ") {
            causes if causes.is_empty() => "there is no host; start `quorate agent` on one".to_owned(),
            causes => format!("no host fits: {causes}"),
        }
    }
}

/// Picks hosts for a run of instances of one service. Hosts only get fuller meanwhile, so one that has been passed over
/// need not be looked at again.
pub trait Selection {
    fn select(&mut self, hosts: &Hosts, demand: &Demand) -> Option<Name>;
}

pub fn by_policy(policy: Policy) -> Box<dyn Selection> {
    match policy {
        Policy::Balance | Policy::RequireSeparate => Box::<Balance>::default(),
        Policy::Pack => Box::<Pack>::default(),
        Policy::PreferSeparate => Box::<PreferSeparate>::default(),
    }
}

/// The least loaded host.
#[derive(Default)]
struct Balance {
    passed: Option<Rank>,
}

impl Balance {
    fn find(&mut self, hosts: &Hosts, suits: impl Fn(&HostState) -> bool) -> Option<Name> {
        let bounds = (self.passed.as_ref().map_or(Unbounded, Excluded), Unbounded);
        let rank = hosts.ranked(bounds).find(|(_, host)| suits(host))?.0.clone();
        Some(self.passed.insert(rank).2.clone())
    }
}

impl Selection for Balance {
    fn select(&mut self, hosts: &Hosts, demand: &Demand) -> Option<Name> {
        self.find(hosts, |host| demand.fits(host))
    }
}

/// The most loaded host.
#[derive(Default)]
struct Pack {
    filling: Option<Rank>,
}

impl Selection for Pack {
    fn select(&mut self, hosts: &Hosts, demand: &Demand) -> Option<Name> {
        if !self.filling.as_ref().and_then(|rank| hosts.get(&rank.2)).is_some_and(|host| demand.fits(host)) {
            let bounds = (Unbounded, self.filling.as_ref().map_or(Unbounded, Excluded));
            let rank = hosts.ranked(bounds).rfind(|(_, host)| demand.fits(host))?.0.clone();
            self.filling = Some(rank);
        }
        self.filling.as_ref().map(|rank| rank.2.clone())
    }
}

/// The least loaded of the hosts that have the fewest of the service's instances.
#[derive(Default)]
struct PreferSeparate {
    fewest: usize,
    balance: Balance,
}

impl Selection for PreferSeparate {
    fn select(&mut self, hosts: &Hosts, demand: &Demand) -> Option<Name> {
        loop {
            let suits = |host: &HostState| host.instances_of(demand.service) <= self.fewest && demand.fits(host);
            if let found @ Some(_) = self.balance.find(hosts, suits) {
                return found;
            }
            let fewest =
                hosts.all().filter(|host| demand.fits(host)).map(|host| host.instances_of(demand.service)).min()?;
            *self = Self { fewest, balance: Balance::default() };
        }
    }
}
