//! `/v1/health`.

use serde::Serialize;

use super::catalog::check_record::{ShownCheck, name_of};
use super::catalog::records::{ServiceFields, ShownNode, ShownService};
use super::catalog::selection::{Selection, readable_checks, subject};
use super::filter::Shape::{self, List, Record};
use super::query::parse_flag;
use super::{Call, Plan, reply, unserved};
use crate::consul::Refusal;
use crate::consul::catalog::NodeEntry;
use crate::proto::consul::{Check, HttpResponse, Scope, Status};

/// An instance of a service, with the checks of its node and then its own.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ShownHealth<'a> {
    node: ShownNode<'a>,
    service: ShownService<'a>,
    checks: Vec<ShownCheck<'a>>,
}

const HEALTH: Shape =
    Record(&[("Node", ShownNode::SHAPE), ("Service", ServiceFields::SHAPE), ("Checks", List(&ShownCheck::SHAPE))]);

pub fn plan(call: &Call, path: &[&str]) -> Result<Plan, Refusal> {
    let checks = || Selection::of(call, ShownCheck::SHAPE);
    match path {
        ["node", rest @ ..] => Ok(checks_of_node(checks()?, subject(rest, "node name")?)),
        ["checks", rest @ ..] => Ok(checks_of_service(checks()?, subject(rest, "service name")?)),
        ["state", rest @ ..] => Ok(checks_in_state(checks()?, subject(rest, "check state")?.to_lowercase())),
        ["service", rest @ ..] => {
            let (selection, name) = (Selection::of(call, HEALTH)?, subject(rest, "service name")?);
            let only_passing = call.query.filled("passing").map_or(Some(call.query.has("passing")), parse_flag);
            Ok(instances(selection, name, only_passing.ok_or_else(|| Refusal::bad("Invalid value for ?passing"))?))
        }
        ["connect" | "ingress", rest @ ..] => subject(rest, "service name").and(unserved::empty_list(call)),
        _ => Err(unserved::unknown_path()),
    }
}

fn list<'a>(
    selection: &Selection,
    checks: impl IntoIterator<Item = (&'a NodeEntry, &'a Check)>,
) -> Result<HttpResponse, Refusal> {
    let checks = checks.into_iter().map(|(entry, check)| ShownCheck::of(entry, check));
    reply::list(checks.filter(|check| selection.accepts(check)), selection.bytes_max)
}

fn checks_of_node(selection: Selection, name: String) -> Plan {
    Plan::read(Scope::node(&selection.datacenter, &name), move |view, rights| {
        let node = view.catalog().node(&selection.datacenter, &name).into_iter();
        list(&selection, node.flat_map(|entry| readable_checks(entry, rights).map(move |check| (entry, check))))
    })
}

fn checks_of_service(selection: Selection, name: String) -> Plan {
    Plan::read(Scope::service(&selection.datacenter, &name), move |view, rights| {
        let instances = selection.instances(view, rights, &name);
        let mut checks = Vec::from_iter(
            instances.flat_map(|(entry, service)| entry.checks_of(&service.id).map(move |check| (entry, check))),
        );
        checks.sort_by_cached_key(|&(entry, check)| (entry.node().name.to_lowercase(), &check.id));
        list(&selection, checks)
    })
}

fn checks_in_state(selection: Selection, state: String) -> Plan {
    Plan::read(Scope::checks(&selection.datacenter), move |view, rights| {
        let checks =
            selection.nodes(view).flat_map(|entry| readable_checks(entry, rights).map(move |check| (entry, check)));
        list(&selection, checks.filter(|(_, check)| state == "any" || state == name_of(check.status())))
    })
}

fn instances(selection: Selection, name: String, only_passing: bool) -> Plan {
    Plan::read(Scope::service(&selection.datacenter, &name), move |view, rights| {
        let instances = selection.instances(view, rights, &name).filter(|(entry, service)| {
            selection.has_tags(service) && (!only_passing || entry.status_of(&service.id) == Status::Passing)
        });
        let instances = instances.map(|(entry, service)| ShownHealth {
            node: ShownNode::of(entry.node()),
            service: ShownService::of(service),
            checks: entry.checks_for(&service.id).map(|check| ShownCheck::of(entry, check)).collect(),
        });
        reply::list(instances.filter(|instance| selection.accepts(instance)), selection.bytes_max)
    })
}
