//! Which hosts can take an instance, and which of them each policy picks.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use super::hosts::{HostState, Hosts, Rank};
use crate::services::keys::Name;
use crate::services::records::Host;
use crate::services::spec::{Constraints, Policy, Spec};

/// An agent has no more ports than this to assign. The limit also bounds the cost of a mistyped instance count.
const INSTANCES_PER_HOST_MAX: usize = 10_000;

/// Why the spec's datacenter or labels rule out `host`, if they do.
pub fn violation(host: &Host, wanted: &Constraints) -> Option<&'static str> {
    let is_allowed = |own: &String| *own == host.datacenter || wanted.fallback.contains(&host.datacenter);
    if !wanted.datacenter.as_ref().is_none_or(is_allowed) {
        Some("in another datacenter")
    } else {
        wanted.labels.iter().any(|(key, value)| host.labels.get(key) != Some(value)).then_some("without the labels")
    }
}

/// Why `host` cannot have the service's instances whatever its capacity: the spec rules it out, or it is drained.
pub fn mismatch(host: &HostState, wanted: &Constraints) -> Option<&'static str> {
    violation(host.record.as_ref()?, wanted).or(host.is_drained.then_some("drained"))
}

/// The requirements for placing one more instance of a service.
struct PlacementRequest<'a> {
    service: &'a Name,
    spec: &'a Spec,
    /// The acceptable datacenters. If empty, any that the spec allows.
    datacenters: &'a [String],
    avoided: Option<&'a BTreeSet<Name>>,
}

impl PlacementRequest<'_> {
    fn reason_unsuitable(&self, host: &HostState) -> Option<&'static str> {
        let (Spec { resources, placement, port, .. }, record) = (self.spec, host.record.as_ref()?);
        let used = host.used.plus(*resources);
        mismatch(host, placement).or_else(|| {
            if !self.datacenters.is_empty() && !self.datacenters.contains(&record.datacenter) {
                Some("in another datacenter, which placement.fallback does not name")
            } else if record.refusal.is_some() {
                Some("whose agent refuses the cluster, as `quorate status` explains")
            } else if self.avoided.is_some_and(|avoided| avoided.contains(&host.name)) {
                Some("where an instance has failed to start")
            } else if placement.policy == Policy::RequireSeparate && host.instances_of(self.service) > 0 {
                Some("with an instance already, which require-separate forbids")
            } else if used.millicores > record.capacity.millicores {
                Some("short of cpu")
            } else if used.memory_bytes > record.capacity.memory_bytes {
                Some("short of memory")
            } else if host.instances() >= INSTANCES_PER_HOST_MAX {
                Some("with as many instances as a host can have")
            } else {
                port.is_some_and(|port| host.has_taken(port)).then_some("with the port taken")
            }
        })
    }

    fn fits(&self, host: &HostState) -> bool {
        host.record.is_some() && self.reason_unsuitable(host).is_none()
    }
}

/// What a search covers: a datacenter (`None` for all), and whether to avoid hosts where the service has failed.
type Scope = (Option<String>, bool);

/// Finds hosts for several instances of one service in a row.
pub struct Search {
    service: Name,
    spec: Arc<Spec>,
    failed: BTreeSet<Name>,
    /// The policy's progress in each scope. It becomes `None` on finding no host, and that scope is not searched again.
    selections: BTreeMap<Scope, Option<Box<dyn Selection>>>,
    /// The scope of the first search that found no host.
    unmet: Option<Scope>,
}

impl Search {
    pub fn new(service: Name, spec: Arc<Spec>, failed: BTreeSet<Name>) -> Self {
        Self { service, spec, failed, selections: BTreeMap::new(), unmet: None }
    }

    pub fn fits(&self, hosts: &Hosts, name: &Name) -> bool {
        let demand = PlacementRequest { service: &self.service, spec: &self.spec, datacenters: &[], avoided: None };
        hosts.get(name).is_some_and(|host| demand.fits(host))
    }

    /// Picks a host for an instance that last ran in datacenter `last`. Hosts where the service has failed come last.
    pub fn select(&mut self, hosts: &Hosts, last: Option<&str>) -> Option<Name> {
        let untried = if self.failed.is_empty() { None } else { self.find(hosts, last, true) };
        untried.or_else(|| self.find(hosts, last, false)).or_else(|| self.give_up(last, false))
    }

    pub fn select_untried(&mut self, hosts: &Hosts, last: Option<&str>) -> Option<Name> {
        self.find(hosts, last, true).or_else(|| self.give_up(last, true))
    }

    fn give_up(&mut self, last: Option<&str>, avoids: bool) -> Option<Name> {
        self.unmet.get_or_insert_with(|| (last.map(str::to_owned), avoids));
        None
    }

    /// The datacenters to search, in order. Empty means any.
    fn datacenters(&self, last: Option<&str>) -> Vec<String> {
        let Constraints { datacenter, fallback, .. } = &self.spec.placement;
        let own = datacenter.as_deref().or(last);
        own.map(|own| [&[own.to_owned()], &fallback[..]].concat()).unwrap_or_default()
    }

    fn find(&mut self, hosts: &Hosts, last: Option<&str>, avoids: bool) -> Option<Name> {
        let named = self.datacenters(last);
        let any = named.is_empty().then_some(None);
        named.into_iter().map(Some).chain(any).find_map(|datacenter| {
            let (datacenters, avoided) = (datacenter.as_slice(), avoids.then_some(&self.failed));
            let demand = PlacementRequest { service: &self.service, spec: &self.spec, datacenters, avoided };
            let fresh = || Some(by_policy(self.spec.placement.policy));
            let selection = self.selections.entry((datacenter.clone(), avoids)).or_insert_with(fresh);
            let found = selection.as_mut()?.select(hosts, &demand);
            selection.take_if(|_| found.is_none());
            found
        })
    }

    /// Explains why an instance found no host, or `None` if every instance found one.
    pub fn shortage(&self, hosts: &Hosts) -> Option<String> {
        let (last, avoids) = self.unmet.as_ref()?;
        let (datacenters, avoided) = (&self.datacenters(last.as_deref()), avoids.then_some(&self.failed));
        let (demand, mut counts) = (
            PlacementRequest { service: &self.service, spec: &self.spec, datacenters, avoided },
            BTreeMap::<_, usize>::new(),
        );
        hosts
            .all()
            .filter_map(|host| demand.reason_unsuitable(host))
            .for_each(|reason_unsuitable| *counts.entry(reason_unsuitable).or_default() += 1);
        Some(
            match Vec::from_iter(counts.iter().map(|(reason_unsuitable, count)| format!("{count} {reason_unsuitable}")))
                .join("; ")
            {
                causes if causes.is_empty() => "there is no host; start `quorate agent` on one".to_owned(),
                causes => format!("no host fits: {causes}"),
            },
        )
    }
}

/// A placement policy. Hosts only get fuller during a search, so a host that was skipped need not be checked again.
trait Selection {
    fn select(&mut self, hosts: &Hosts, demand: &PlacementRequest) -> Option<Name>;
}

fn by_policy(policy: Policy) -> Box<dyn Selection> {
    match policy {
        Policy::Balance | Policy::RequireSeparate => Box::<Balance>::default(),
        Policy::Pack => Box::<Pack>::default(),
        Policy::PreferSeparate => Box::<PreferSeparate>::default(),
    }
}

/// Picks the least loaded host.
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
    fn select(&mut self, hosts: &Hosts, demand: &PlacementRequest) -> Option<Name> {
        self.find(hosts, |host| demand.fits(host))
    }
}

/// Picks the most loaded host.
#[derive(Default)]
struct Pack {
    filling: Option<Rank>,
}

impl Selection for Pack {
    fn select(&mut self, hosts: &Hosts, demand: &PlacementRequest) -> Option<Name> {
        if !self.filling.as_ref().and_then(|rank| hosts.get(&rank.2)).is_some_and(|host| demand.fits(host)) {
            let bounds = (Unbounded, self.filling.as_ref().map_or(Unbounded, Excluded));
            let rank = hosts.ranked(bounds).rfind(|(_, host)| demand.fits(host))?.0.clone();
            self.filling = Some(rank);
        }
        self.filling.as_ref().map(|rank| rank.2.clone())
    }
}

/// Picks the least loaded of the hosts that have the fewest instances of the service.
#[derive(Default)]
struct PreferSeparate {
    fewest: usize,
    balance: Balance,
}

impl Selection for PreferSeparate {
    fn select(&mut self, hosts: &Hosts, demand: &PlacementRequest) -> Option<Name> {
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
