//! Registering and deregistering nodes and services, and the reports with which members and agents keep their nodes alive.

use std::time::Duration;

use prost::Message;

use super::catalog::NodeEntry;
use super::naming::{NodeName, record_key};
use super::{Consul, Refusal, View};
use crate::discovery::registry::names;
use crate::proto::consul::node::Origin;
use crate::proto::consul::register::Existing;
use crate::proto::consul::{Check, Deregister, Node, NodeReport, Register, Scope, Service, Status};

/// The check that passes while a node's member or agent reports. Clients know it by this name.
pub const NODE_CHECK: &str = "serfHealth";
pub const NODE_TTL: Duration = Duration::from_secs(10);
/// A node that has not reported for this long is removed, with its services.
const NODE_REMOVAL_MS: u64 = 72 * 3_600_000;
/// The service that each member with the listener is an instance of.
pub const MEMBERS_SERVICE: &str = "consul";
pub const NODE_MAINTENANCE: &str = "_node_maintenance";
pub const SERVICE_MAINTENANCE_PREFIX: &str = "_service_maintenance:";
const NODE_BYTES_MAX: usize = 8 << 10;
const SERVICE_BYTES_MAX: usize = 16 << 10;
const CHECK_BYTES_MAX: usize = 64 << 10;
/// The most services and checks that can be registered on one node, together.
const NODE_ROWS_MAX: usize = 20_000;

fn check_size(what: &str, row: &impl Message, bytes_max: usize) -> Result<(), Refusal> {
    let refusal = || Refusal::too_large(format!("a {what} takes at most {bytes_max} bytes, with all its fields"));
    (row.encoded_len() <= bytes_max).then_some(()).ok_or_else(refusal)
}

fn check_node(node: Option<&Node>) -> Result<&Node, Refusal> {
    let node = node.filter(|node| !node.name.is_empty()).ok_or_else(|| Refusal::failed("Must provide node"))?;
    names::datacenter(&node.datacenter).map_err(|bad| Refusal::bad(bad.to_string()))?;
    check_size("node", node, NODE_BYTES_MAX).map(|()| node)
}

/// Refuses to change a copy from the registry, which only its own key may change.
fn check_not_copied(entry: Option<&NodeEntry>, service_id: &str) -> Result<(), Refusal> {
    match entry.and_then(|entry| entry.service(service_id)).filter(|service| !service.registry_key.is_empty()) {
        Some(_) => Err(Refusal::bad(format!(
            "the service {service_id:?} belongs to the scheduler or to `quorate register`, and cannot be changed here"
        ))),
        None => Ok(()),
    }
}

/// Refuses to replace or remove a check that Quorate itself keeps.
fn check_not_own(entry: Option<&NodeEntry>, check_id: &str) -> Result<(), Refusal> {
    let Some((entry, check)) = entry.and_then(|entry| Some((entry, entry.check(check_id)?))) else { return Ok(()) };
    if check_id == NODE_CHECK && entry.node().reports() {
        return Err(Refusal::bad(format!("the check {NODE_CHECK:?} follows the node's own reports")));
    }
    check_not_copied(Some(entry), &check.service_id)
}

fn check_agent_has_service(entry: Option<&NodeEntry>, id: &str) -> Result<(), Refusal> {
    let service = entry.and_then(|entry| entry.service(id)).filter(|service| service.by_agent);
    service.map(drop).ok_or_else(|| Refusal::not_found(format!("Unknown service ID {id:?}")))
}

/// Maintenance may be ended even if it has not begun.
fn check_agent_has_check(entry: Option<&NodeEntry>, id: &str) -> Result<(), Refusal> {
    match id.strip_prefix(SERVICE_MAINTENANCE_PREFIX) {
        _ if id == NODE_MAINTENANCE || entry.and_then(|entry| entry.check(id)).is_some_and(|check| check.by_agent) => {
            Ok(())
        }
        Some(service_id) => check_agent_has_service(entry, service_id),
        None => Err(Refusal::not_found(format!("Unknown check ID {id:?}"))),
    }
}

impl Node {
    /// Whether a member or an agent stands behind the node.
    pub fn reports(&self) -> bool {
        matches!(self.origin(), Origin::Agent | Origin::Member)
    }
}

impl View {
    /// The node as `register` leaves it, or `None` if it stays as it is.
    pub(super) fn node_after(&self, register: &Register) -> Option<Node> {
        let new = register.node.clone()?;
        let Some(old) = self.catalog.node(&new.datacenter, &new.name).map(NodeEntry::node) else { return Some(new) };
        let origin = if old.reports() { old.origin } else { new.origin };
        let new = Node { origin, create_index: old.create_index, modify_index: old.modify_index, ..new };
        (!register.keeps_node && !register.by_agent && new != *old).then_some(new)
    }

    /// Whether the node has reported within [`NODE_TTL`].
    pub fn is_alive(&self, node: &Node) -> bool {
        let is_same = |known: &Node| known.reports() && (known.name == node.name || known.origin() == Origin::Member);
        let entry = self.catalog.node(&node.datacenter, &node.name).filter(|entry| is_same(entry.node()));
        entry.and_then(|entry| entry.check(NODE_CHECK)).is_some_and(|check| check.status() == Status::Passing)
    }

    fn check_registration(
        &self,
        name: &NodeName,
        Register { service, checks, by_agent, .. }: &Register,
    ) -> Result<(), Refusal> {
        let entry = self.catalog.named(name);
        let has_service = |id: &str| entry.is_some_and(|entry| entry.service(id).is_some());
        if let Some(service) = service {
            if service.id.is_empty() || service.name.is_empty() {
                return Err(Refusal::failed("Must provide service name with ID"));
            }
            check_size("service", service, SERVICE_BYTES_MAX)?;
            check_not_copied(entry, &service.id)?;
        }
        for check in checks {
            let of = &check.service_id;
            if check.id.is_empty() {
                return Err(Refusal::failed("Must provide check ID or name"));
            } else if !of.is_empty() && !has_service(of) && service.as_ref().is_none_or(|service| service.id != *of) {
                return Err(match by_agent {
                    true => Refusal::not_found(format!("ServiceID {of:?} does not exist")),
                    false => Refusal::failed("failed inserting check: Missing service registration"),
                });
            }
            check_size("check", check, CHECK_BYTES_MAX)?;
            check_not_copied(entry, of).and_then(|()| check_not_own(entry, &check.id))?;
        }
        let new_rows = service.iter().filter(|service| !has_service(&service.id)).count()
            + checks.iter().filter(|check| entry.is_none_or(|entry| entry.check(&check.id).is_none())).count();
        if new_rows > 0 && entry.map_or(0, NodeEntry::row_count) + new_rows > NODE_ROWS_MAX {
            return Err(Refusal::bad(format!("a node has at most {NODE_ROWS_MAX} services and checks")));
        }
        Ok(())
    }
}

impl Consul {
    pub(super) fn register(&mut self, register: &Register) -> Result<(), Refusal> {
        let name = NodeName::of(check_node(register.node.as_ref())?);
        self.view.check_registration(&name, register)?;
        self.view.node_after(register).into_iter().for_each(|node| self.put_node(node));
        if let Some(service) = &register.service {
            // A service stays its agent's if its tags are overridden through the catalog.
            let old = self.view.catalog.named(&name).and_then(|entry| entry.service(&service.id));
            let by_agent = service.by_agent || old.is_some_and(|old| old.by_agent);
            self.put_service(&name, Service { registry_key: String::new(), by_agent, ..service.clone() });
            let is_kept =
                |id: &str| id.starts_with(SERVICE_MAINTENANCE_PREFIX) || register.checks.iter().any(|new| new.id == id);
            for id in self.check_ids_of(&name, &service.id) {
                if register.removes_other_checks && !is_kept(&id) {
                    self.remove_check(&name, &id);
                }
            }
        }
        for new in &register.checks {
            let old = self.view.catalog.named(&name).and_then(|entry| entry.check(&new.id));
            let check = match (old, register.existing_checks()) {
                (Some(_), Existing::Keep) => continue,
                (Some(old), Existing::KeepStatus) => {
                    let (output, latest_output) = (old.output.clone(), old.latest_output.clone());
                    Check { status: old.status, output, latest_output, ..new.clone() }
                }
                _ => Check { latest_output: new.output.clone(), ..new.clone() },
            };
            self.put_check_and_start_ttl(&name, check);
        }
        Ok(())
    }

    pub(super) fn deregister(&mut self, request: &Deregister) -> Result<(), Refusal> {
        let Deregister { datacenter, node, service_id, check_id, must_exist } = request;
        let name = NodeName::new(datacenter, node);
        let entry = self.view.catalog.named(&name);
        if !service_id.is_empty() {
            check_not_copied(entry, service_id)?;
            must_exist.then(|| check_agent_has_service(entry, service_id)).transpose()?;
            self.remove_service(&name, service_id);
        } else if !check_id.is_empty() {
            check_not_own(entry, check_id)?;
            must_exist.then(|| check_agent_has_check(entry, check_id)).transpose()?;
            self.remove_check(&name, check_id);
        } else if *must_exist && !entry.is_some_and(|entry| entry.node().reports()) {
            return Err(Refusal::failed(format!("agent: No node found with name '{node}'")));
        } else if !*must_exist || entry.is_some_and(|entry| !self.view.is_alive(entry.node())) {
            self.remove_node(&name);
        }
        self.remove_node_if_unused(&name);
        Ok(())
    }

    pub(super) fn take_report(&mut self, report: &NodeReport) -> Result<(), Refusal> {
        let node = check_node(report.node.as_ref().filter(|node| node.reports()))?;
        let name = NodeName::of(node);
        if let Some(old) = self.view.catalog.named(&name).map(NodeEntry::node)
            && old.origin == node.origin
            && old.name != node.name
            && self.view.is_alive(old)
        {
            let (old, new) = (&old.name, &node.name);
            return Err(Refusal::failed(format!(
                "the node {new:?} needs another --name: names match in any case, and {old:?} is alive"
            )));
        }
        self.remove_former_nodes(node);
        // A member and an agent of one machine may share a name. The member's record then stands for both.
        let is_a_members = self.view.catalog.named(&name).is_some_and(|old| old.node().origin() == Origin::Member);
        if node.origin() == Origin::Member || !is_a_members {
            self.put_node(node.clone());
        }
        if node.origin() == Origin::Member {
            let (id, port) = (MEMBERS_SERVICE.to_owned(), report.peer_port);
            let service =
                Service { name: id.clone(), id, port, passing_weight: 1, warning_weight: 1, ..Service::default() };
            self.put_service(&name, service);
        }
        let output = "Agent alive and reachable".to_owned();
        let check = Check {
            id: NODE_CHECK.to_owned(),
            name: "Serf Health Status".to_owned(),
            status: Status::Passing.into(),
            latest_output: output.clone(),
            output,
            ttl_ms: NODE_TTL.as_millis() as u64,
            deregister_after_ms: NODE_REMOVAL_MS,
            ..Check::default()
        };
        self.put_check_and_start_ttl(&name, check);
        report.results.iter().for_each(|result| self.take_probe_result(&name, result));
        Ok(())
    }

    /// Removes what `node` has left behind in another datacenter, unless that has services, checks or sessions of
    /// clients. Otherwise one start with the wrong `--datacenter` would make that datacenter exist for days.
    fn remove_former_nodes(&mut self, node: &Node) {
        if node.id.is_empty() {
            return;
        }
        let (catalog, dependents) = (&self.view.catalog, &self.view.dependents);
        let is_unused = |name: &NodeName, entry: &NodeEntry| {
            entry.services().all(|service| service.id == MEMBERS_SERVICE)
                && entry.checks().all(|check| check.id == NODE_CHECK)
                && dependents.get_next(&(name.clone(), String::new(), String::new())).is_none_or(|(of, ..)| of != name)
        };
        let others = catalog
            .datacenters()
            .filter(|other| *other != node.datacenter)
            .map(|other| NodeName::new(other, &node.name));
        let former = others.filter(|name| {
            catalog
                .named(name)
                .is_some_and(|entry| entry.node().id == node.id && entry.node().reports() && is_unused(name, entry))
        });
        Vec::from_iter(former).iter().for_each(|name| self.remove_node(name));
    }

    pub(super) fn put_node(&mut self, mut node: Node) {
        let (name, index) = (NodeName::of(&node), self.next_index());
        let old = self.view.catalog.named(&name).map(NodeEntry::node);
        (node.create_index, node.modify_index) = old.map_or((index, 0), |old| (old.create_index, old.modify_index));
        if old != Some(&node) {
            self.view.catalog.store_node(Node { modify_index: index, ..node });
            self.note_node_changed(&name);
        }
    }

    /// Removes what Consul's API has put on the node. If copies from the registry remain, the node stays for them.
    pub(super) fn remove_node(&mut self, name: &NodeName) {
        let Some(entry) = self.view.catalog.named(name).cloned() else { return };
        self.end_sessions_of(name, "");
        let registered = entry.services().filter(|service| service.registry_key.is_empty());
        registered.for_each(|service| self.remove_service(name, &service.id));
        entry.checks_of("").for_each(|check| self.remove_check(name, &check.id));
        self.put_node(Node { origin: Origin::Registry.into(), ..entry.node().clone() });
        self.remove_node_if_unused(name);
    }

    /// Removes a node that was there only for copies from the registry, once nothing is left on it.
    pub(super) fn remove_node_if_unused(&mut self, name: &NodeName) {
        let is_unused = |entry: &NodeEntry| entry.node().origin() == Origin::Registry && entry.row_count() == 0;
        if self.view.catalog.named(name).is_some_and(is_unused) {
            self.end_sessions_of(name, "");
            self.view.catalog.remove_node(name);
            self.note_node_changed(name);
        }
    }

    pub(super) fn put_service(&mut self, node: &NodeName, mut service: Service) {
        let (old, index) =
            (self.view.catalog.named(node).and_then(|entry| entry.service(&service.id)), self.next_index());
        (service.create_index, service.modify_index) =
            old.map_or((index, 0), |old| (old.create_index, old.modify_index));
        if old != Some(&service) {
            let id = service.id.clone();
            // Another program may have written the service's key. That record is replaced, so its copy has to go.
            let with_key = self.view.catalog.with_record_key(&record_key(node, &service));
            let displaced = with_key.map(|(entry, copy)| (NodeName::of(entry.node()), copy.id.clone()));
            let displaced = displaced.filter(|(its_node, its_id)| (its_node, its_id) != (node, &id));
            displaced.iter().for_each(|(its_node, its_id)| self.remove_service(its_node, its_id));
            // The service may have had another name.
            self.note_service_changed(node, &id);
            self.view.catalog.store_service(node, Service { modify_index: index, ..service });
            self.note_service_changed(node, &id);
            displaced.iter().for_each(|(its_node, _)| self.remove_node_if_unused(its_node));
        }
    }

    pub(super) fn remove_service(&mut self, node: &NodeName, id: &str) {
        self.check_ids_of(node, id).iter().for_each(|check| self.remove_check(node, check));
        self.note_service_changed(node, id);
        self.view.catalog.remove_service(node, id);
    }

    fn check_ids_of(&self, node: &NodeName, service_id: &str) -> Vec<String> {
        let checks = self.view.catalog.named(node).into_iter().flat_map(|entry| entry.checks_of(service_id));
        checks.map(|check| check.id.clone()).collect()
    }

    fn note_node_changed(&mut self, node: &NodeName) {
        self.note_change(Scope::nodes(&node.datacenter));
        self.note_change(Scope::services(&node.datacenter));
        self.note_health_changed(node, "");
    }

    fn note_service_changed(&mut self, node: &NodeName, id: &str) {
        if self.view.catalog.named(node).is_some_and(|entry| entry.service(id).is_some()) {
            self.note_change(Scope::services(&node.datacenter));
            self.note_health_changed(node, id);
        }
    }

    /// Notes a change to what is shown with one service of the node, or with all of them if `service_id` is empty.
    pub(super) fn note_health_changed(&mut self, node: &NodeName, service_id: &str) {
        let mut scopes = vec![Scope::node(&node.datacenter, &node.name), Scope::checks(&node.datacenter)];
        if let Some(entry) = self.view.catalog.named(node) {
            for service in entry.services().take_while(|_| service_id.is_empty()).chain(entry.service(service_id)) {
                scopes.push(Scope::service(&node.datacenter, &service.name));
                self.outdated_records.extend(service.registry_key.is_empty().then(|| record_key(node, service)));
            }
        }
        scopes.into_iter().for_each(|scope| self.note_change(scope));
    }
}
