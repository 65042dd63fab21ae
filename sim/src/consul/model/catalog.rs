//! What commands and timers do to nodes, services and checks.

use std::sync::Arc;

use quorate_state::proto::consul::node::Origin;
use quorate_state::proto::consul::register::Existing;
use quorate_state::proto::consul::{Check, Deregister, Node, NodeReport, Register, Service, Status, UpdateCheck};

use super::section::{Entry, NODE_CHECK, NodeName, Section, node_name};
use super::timers::Purpose;
use super::{Model, has_failed};

const NODE_TTL_MS: u64 = 10_000;
const NODE_REMOVAL_MS: u64 = 72 * 3_600_000;
const OUTPUT_DELAY_MS: u64 = 5 * 60_000;

/// Gives `$new` the indexes of the row `$old`, and then `$index` if that leaves it different. Says whether it did.
macro_rules! stamp {
    ($new:ident, $old:expr, $index:expr) => {{
        let old = $old;
        ($new.create_index, $new.modify_index) = old.map_or(($index, 0), |old| (old.create_index, old.modify_index));
        (old != Some(&$new)).then(|| $new.modify_index = $index).is_some()
    }};
}

impl Section {
    /// The node as `register` leaves it, unless it stays as it is.
    pub(super) fn node_after(&self, register: &Register) -> Option<Node> {
        let mut new = register.node.clone()?;
        let Some(old) = self.nodes.get(&node_name(&new.datacenter, &new.name)) else { return Some(new) };
        if matches!(old.node.origin(), Origin::Agent | Origin::Member) {
            new.origin = old.node.origin;
        }
        (stamp!(new, Some(&old.node), 0) && !register.keeps_node && !register.by_agent).then_some(new)
    }
}

impl Model {
    pub(super) fn register(&mut self, register: &Register) {
        let node = register.node.as_ref().map(|node| node_name(&node.datacenter, &node.name)).expect("it has a node");
        self.section.node_after(register).into_iter().for_each(|new| self.put_node(new));
        if let Some(service) = &register.service {
            self.put_service(&node, service.clone());
            let is_kept =
                |id: &str| id.starts_with("_service_maintenance:") || register.checks.iter().any(|it| it.id == id);
            self.remove_checks(&node, |old| {
                register.removes_other_checks && old.service_id == service.id && !is_kept(&old.id)
            });
        }
        for new in register.checks.iter().cloned() {
            let check = match (self.section.check(&node, &new.id).cloned(), register.existing_checks()) {
                (Some(_), Existing::Keep) => continue,
                (Some(Check { status, output, latest_output, .. }), Existing::KeepStatus) => {
                    Check { status, output, latest_output, ..new }
                }
                _ => Check { latest_output: new.output.clone(), ..new },
            };
            self.renew_check(&node, check);
        }
    }

    pub(super) fn deregister(&mut self, request: &Deregister) -> Result<(), u32> {
        let node = node_name(&request.datacenter, &request.node);
        match (&request.service_id[..], &request.check_id[..]) {
            ("", "") => self.remove_node(&node),
            ("", id) => self.remove_checks(&node, |check| check.id == id),
            (id, _) if request.must_exist && self.section.service(&node, id).is_none() => return Err(404),
            (id, _) => self.remove_service(&node, id),
        }
        self.remove_node_if_unused(&node);
        Ok(())
    }

    pub(super) fn update_check(&mut self, update: &UpdateCheck) -> Result<(), u32> {
        let (node, result) = (node_name(&update.datacenter, &update.node), update.result.clone().unwrap_or_default());
        match self.section.check(&node, &result.check_id).filter(|check| check.by_agent) {
            None => return Err(404),
            Some(check) if check.ttl_ms == 0 => return Err(500),
            Some(check) => self.renew_check(&node, with_result(check, result.status(), result.output)),
        }
        Ok(())
    }

    pub(super) fn take_report(&mut self, report: &NodeReport) {
        let reporter = report.node.clone().expect("a report has a node");
        let (node, is_member) = (node_name(&reporter.datacenter, &reporter.name), reporter.origin() == Origin::Member);
        self.put_node(reporter);
        if is_member {
            let (id, name, port) = ("consul".to_owned(), "consul".to_owned(), report.peer_port);
            self.put_service(
                &node,
                Service { id, name, port, passing_weight: 1, warning_weight: 1, ..Service::default() },
            );
        }
        let (id, name) = (NODE_CHECK.to_owned(), "Serf Health Status".to_owned());
        let check = Check { id, name, ttl_ms: NODE_TTL_MS, deregister_after_ms: NODE_REMOVAL_MS, ..Check::default() };
        self.renew_check(&node, with_result(&check, Status::Passing, "Agent alive and reachable".to_owned()));
        for result in &report.results {
            if let Some(check) = self.section.check(&node, &result.check_id).filter(|check| check.probe == result.probe)
            {
                self.put_check(&node, with_result(check, result.status(), result.output.clone()));
            }
        }
    }

    pub(super) fn expire_check(&mut self, node: &NodeName, id: &str) {
        let check = self.section.check(node, id).expect("a timer ends with its check");
        let output = match &check.latest_output[..] {
            _ if id == NODE_CHECK => "Agent not live or unreachable".to_owned(),
            "" => "TTL expired".to_owned(),
            last if last.starts_with("TTL expired") => last.to_owned(),
            last => format!("TTL expired (last output before timeout follows): {last}"),
        };
        self.put_check(node, with_result(check, Status::Critical, output));
    }

    pub(super) fn publish_output(&mut self, node: &NodeName, id: &str) {
        let check = self.section.check(node, id).expect("a timer ends with its check");
        self.put_check(node, Check { output: check.latest_output.clone(), ..check.clone() });
    }

    pub(super) fn remove_failed(&mut self, node: &NodeName, id: &str) {
        match &self.section.check(node, id).expect("a timer ends with its check").service_id.clone()[..] {
            "" => self.remove_node(node),
            service_id => self.remove_service(node, service_id),
        }
    }

    fn entry(&mut self, node: &NodeName) -> &mut Entry {
        Arc::make_mut(self.edit().nodes.entry(node.clone()).or_default())
    }

    pub(super) fn put_node(&mut self, mut node: Node) {
        let name = node_name(&node.datacenter, &node.name);
        if stamp!(node, self.section.nodes.get(&name).map(|entry| &entry.node), self.section.index() + 1) {
            (self.entry(&name).node, self.has_changed) = (node, true);
        }
    }

    pub(super) fn put_service(&mut self, node: &NodeName, mut service: Service) {
        if stamp!(service, self.section.service(node, &service.id), self.section.index() + 1) {
            self.entry(node).services.insert(service.id.clone(), service);
            self.has_changed = true;
        }
    }

    fn renew_check(&mut self, node: &NodeName, check: Check) {
        self.timers.restart(Purpose::CheckTtl(node.clone(), check.id.clone()), check.ttl_ms);
        self.put_check(node, check);
    }

    pub(super) fn put_check(&mut self, node: &NodeName, mut check: Check) {
        let (id, old) = (check.id.clone(), self.section.check(node, &check.id));
        // Reads do not show `latest_output`, so it gives no index.
        let shown = old.map(|old| Check { latest_output: check.latest_output.clone(), ..old.clone() });
        self.has_changed |= stamp!(check, shown.as_ref(), self.section.index() + 1);
        if old != Some(&check) {
            let removal_ms = check.deregister_after_ms * u64::from(check.status() == Status::Critical);
            self.timers.keep(Purpose::CheckCritical(node.clone(), id.clone()), removal_ms);
            let delay_ms = OUTPUT_DELAY_MS * u64::from(check.output != check.latest_output);
            self.timers.keep(Purpose::CheckOutput(node.clone(), id.clone()), delay_ms);
            self.entry(node).checks.insert(id, check);
            self.end_sessions(has_failed);
        }
    }

    fn remove_checks(&mut self, node: &NodeName, is_removed: impl Fn(&Check) -> bool) {
        let entry = self.section.nodes.get(node).cloned().unwrap_or_default();
        for check in entry.checks.values().filter(|check| is_removed(check)) {
            for purpose in [Purpose::CheckTtl, Purpose::CheckOutput, Purpose::CheckCritical] {
                self.timers.restart(purpose(node.clone(), check.id.clone()), 0);
            }
            self.has_changed |= self.entry(node).checks.remove(&check.id).is_some();
        }
        self.end_sessions(has_failed);
    }

    pub(super) fn remove_service(&mut self, node: &NodeName, id: &str) {
        if self.section.service(node, id).is_some() {
            self.remove_checks(node, |check| check.service_id == id);
            self.has_changed |= self.entry(node).services.remove(id).is_some();
        }
    }

    /// Leaves only the copies from the registry, and the node for their sake.
    fn remove_node(&mut self, node: &NodeName) {
        let Some(entry) = self.section.nodes.get(node).cloned() else { return };
        self.end_sessions(|_, session| node_name(&session.datacenter, &session.node) == *node);
        let registered = entry.services.values().filter(|service| service.registry_key.is_empty());
        registered.for_each(|service| self.remove_service(node, &service.id));
        self.remove_checks(node, |check| check.service_id.is_empty());
        self.put_node(Node { origin: Origin::Registry.into(), ..entry.node.clone() });
        self.remove_node_if_unused(node);
    }

    pub(super) fn remove_node_if_unused(&mut self, node: &NodeName) {
        let is_unused = |entry: &Arc<Entry>| entry.services.is_empty() && entry.checks.is_empty();
        if self.section.nodes.get(node).is_some_and(|entry| entry.node.origin() == Origin::Registry && is_unused(entry))
        {
            self.change().nodes.remove(node);
            self.end_sessions(has_failed);
        }
    }
}

/// A new output is shown at once only if it comes with a new status.
fn with_result(check: &Check, status: Status, latest_output: String) -> Check {
    let output = if status == check.status() { check.output.clone() } else { latest_output.clone() };
    Check { status: status.into(), output, latest_output, ..check.clone() }
}
