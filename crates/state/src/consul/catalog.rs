//! The catalog's nodes, services and checks, and the ways to look them up.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

use super::NODE_CHECK;
use super::naming::{NodeName, record_key};
use super::usage::Usage;
use crate::proto::consul::row::Kind;
use crate::proto::consul::{Check, Node, Service, Status};

/// A node, with its services and checks in the order of their ids.
#[derive(Clone)]
pub struct NodeEntry {
    node: Arc<Node>,
    services: OrdMap<String, Arc<Service>>,
    checks: OrdMap<String, Arc<Check>>,
    /// Each check's service id and its own id.
    checks_by_service: OrdSet<(String, String)>,
}

impl NodeEntry {
    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn service(&self, id: &str) -> Option<&Service> {
        self.services.get(id).map(Arc::as_ref)
    }

    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.services.values().map(Arc::as_ref)
    }

    pub fn check(&self, id: &str) -> Option<&Check> {
        self.checks.get(id).map(Arc::as_ref)
    }

    pub fn checks(&self) -> impl Iterator<Item = &Check> {
        self.checks.values().map(Arc::as_ref)
    }

    /// The checks of one service, or those of the whole node if `service_id` is empty.
    pub fn checks_of<'a>(&'a self, service_id: &'a str) -> impl Iterator<Item = &'a Check> {
        let from_first = self.checks_by_service.range((service_id.to_owned(), String::new())..);
        from_first.take_while(move |(service, _)| service == service_id).filter_map(|(_, id)| self.check(id))
    }

    /// The checks of the whole node, and then those of the service. A copy from the registry has a lease, and is alive
    /// whether or not its host serves Consul's API, so `serfHealth` does not count for it.
    pub fn checks_for<'a>(&'a self, service_id: &'a str) -> impl Iterator<Item = &'a Check> {
        let is_copy = self.service(service_id).is_some_and(|service| !service.registry_key.is_empty());
        self.checks_of("").filter(move |check| !is_copy || check.id != NODE_CHECK).chain(self.checks_of(service_id))
    }

    /// The worst status among the [checks for](Self::checks_for) a service.
    pub fn status_of(&self, service_id: &str) -> Status {
        self.checks_for(service_id).map(Check::status).min().unwrap_or(Status::Passing)
    }

    /// How many services and checks the node has.
    pub fn row_count(&self) -> usize {
        self.services.len() + self.checks.len()
    }
}

/// The nodes of all datacenters.
#[derive(Clone, Default)]
pub struct Catalog {
    nodes: OrdMap<NodeName, NodeEntry>,
    /// Each service's name in lower case, its node and its id.
    instances: OrdSet<(String, NodeName, String)>,
    /// The node and the id of the service that each key of the registry stands for.
    by_record_key: OrdMap<String, (NodeName, String)>,
    pub(super) usage: Usage,
}

impl Catalog {
    pub fn node(&self, datacenter: &str, name: &str) -> Option<&NodeEntry> {
        self.named(&NodeName::new(datacenter, name))
    }

    pub fn nodes<'a>(&'a self, datacenter: &'a str) -> impl Iterator<Item = &'a NodeEntry> {
        let from_first = self.nodes.range(NodeName::new(datacenter, "")..);
        from_first.take_while(move |(name, _)| name.datacenter == datacenter).map(|(_, entry)| entry)
    }

    /// The instances of the service `name`, which matches in any case, by node and then by id.
    pub fn instances<'a>(
        &'a self,
        datacenter: &'a str,
        name: &str,
    ) -> impl Iterator<Item = (&'a NodeEntry, &'a Service)> + use<'a> {
        let name = name.to_lowercase();
        let from_first = self.instances.range((name.clone(), NodeName::new(datacenter, ""), String::new())..);
        let own = from_first.take_while(move |(service, node, _)| *service == name && node.datacenter == datacenter);
        own.filter_map(|(_, node, id)| self.named(node).and_then(|entry| Some((entry, entry.service(id)?))))
    }

    /// The datacenters that have a node, in order.
    pub fn datacenters(&self) -> impl Iterator<Item = &str> {
        let first_from = |from: &str| self.nodes.get_next(&NodeName::new(from, "")).map(|(name, _)| &*name.datacenter);
        std::iter::successors(first_from(""), move |last| first_from(&format!("{last}\0")))
    }

    /// Whether the instance that this key of the registry stands for has a critical check, its node's included.
    pub fn is_failing(&self, record_key: &[u8]) -> bool {
        let found = str::from_utf8(record_key).ok().and_then(|key| self.with_record_key(key));
        found.is_some_and(|(entry, service)| entry.status_of(&service.id) == Status::Critical)
    }

    pub(super) fn named(&self, name: &NodeName) -> Option<&NodeEntry> {
        self.nodes.get(name)
    }

    pub(super) fn with_record_key(&self, key: &str) -> Option<(&NodeEntry, &Service)> {
        let (node, id) = self.by_record_key.get(key)?;
        self.named(node).and_then(|entry| Some((entry, entry.service(id)?)))
    }

    pub(super) fn store_node(&mut self, node: Node) {
        self.usage.add(&node);
        let (name, node) = (NodeName::of(&node), Arc::new(node));
        match self.nodes.get_mut(&name) {
            Some(entry) => self.usage.remove(&*std::mem::replace(&mut entry.node, node)),
            None => {
                let (services, checks, checks_by_service) = Default::default();
                self.nodes.insert(name, NodeEntry { node, services, checks, checks_by_service });
            }
        }
    }

    /// Removes a node that has no services or checks.
    pub(super) fn remove_node(&mut self, name: &NodeName) {
        self.nodes.remove(name).inspect(|entry| self.usage.remove(&*entry.node));
    }

    pub(super) fn store_service(&mut self, node: &NodeName, service: Service) {
        self.remove_service(node, &service.id);
        let Some(entry) = self.nodes.get_mut(node) else { return };
        self.usage.add(&service);
        self.instances.insert((service.name.to_lowercase(), node.clone(), service.id.clone()));
        self.by_record_key.insert(record_key(node, &service), (node.clone(), service.id.clone()));
        entry.services.insert(service.id.clone(), Arc::new(service));
    }

    /// Removes a service, and leaves its checks.
    pub(super) fn remove_service(&mut self, node: &NodeName, id: &str) {
        let Some(service) = self.nodes.get_mut(node).and_then(|entry| entry.services.remove(id)) else { return };
        self.usage.remove(&*service);
        self.instances.remove(&(service.name.to_lowercase(), node.clone(), service.id.clone()));
        self.by_record_key.remove(&record_key(node, &service));
    }

    pub(super) fn store_check(&mut self, node: &NodeName, check: Check) {
        self.remove_check(node, &check.id);
        let Some(entry) = self.nodes.get_mut(node) else { return };
        self.usage.add(&check);
        entry.checks_by_service.insert((check.service_id.clone(), check.id.clone()));
        entry.checks.insert(check.id.clone(), Arc::new(check));
    }

    pub(super) fn remove_check(&mut self, node: &NodeName, id: &str) -> Option<Arc<Check>> {
        let entry = self.nodes.get_mut(node)?;
        let check = entry.checks.remove(id)?;
        self.usage.remove(&*check);
        entry.checks_by_service.remove(&(check.service_id.clone(), check.id.clone()));
        Some(check)
    }

    /// Each node, followed by its services and then its checks.
    pub(super) fn into_rows(self) -> impl Iterator<Item = Kind> + Send {
        self.nodes.into_iter().flat_map(|(_, NodeEntry { node, services, checks, .. })| {
            let services = services.into_iter().map(|(_, service)| Kind::Service(Arc::unwrap_or_clone(service)));
            let checks = checks.into_iter().map(|(_, check)| Kind::Check(Arc::unwrap_or_clone(check)));
            [Kind::Node(Arc::unwrap_or_clone(node))].into_iter().chain(services).chain(checks)
        })
    }
}
