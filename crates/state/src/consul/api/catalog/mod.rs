//! `/v1/catalog`. Its records and their selection serve `/v1/health` and `/v1/agent` too.

pub(super) mod check_record;
pub(super) mod records;
mod register;
pub(super) mod selection;
pub(super) mod service_definition;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use self::records::{ServiceFields, ShownInstance, ShownNode, ShownService};
use self::selection::{Selection, readable_services, subject};
use super::{Call, Plan, reply, unserved};
use crate::consul::Refusal;
use crate::proto::consul::Scope;

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct NodeWith<'a, Services> {
    node: Option<ShownNode<'a>>,
    services: Services,
}

pub fn plan(call: &Call, path: &[&str]) -> Result<Plan, Refusal> {
    match path {
        ["register"] => register::register(call),
        ["deregister"] => register::deregister(call),
        ["datacenters"] => call.allow(&["GET"]).map(|()| Plan::Answer(reply::json(&call.surroundings.datacenters()))),
        ["nodes"] => Ok(nodes(Selection::of(call, ShownNode::SHAPE)?)),
        ["services"] => Ok(services(Selection::of(call, ShownInstance::SHAPE)?)),
        ["service", rest @ ..] => {
            Ok(service(Selection::of(call, ShownInstance::SHAPE)?, subject(rest, "service name")?))
        }
        [route @ ("node" | "node-services"), rest @ ..] => {
            Ok(node(Selection::of(call, ServiceFields::SHAPE)?, subject(rest, "node name")?, *route == "node"))
        }
        ["connect" | "gateway-services", rest @ ..] => subject(rest, "service name").and(unserved::empty_list(call)),
        _ => Err(unserved::unknown_path()),
    }
}

fn nodes(selection: Selection) -> Plan {
    Plan::read(Scope::nodes(&selection.datacenter), move |view, _| {
        let nodes = selection.nodes(view).map(|entry| ShownNode::of(entry.node()));
        reply::list(nodes.filter(|node| selection.accepts(node)), selection.bytes_max)
    })
}

/// Lists each service's name with the tags of all its instances.
fn services(selection: Selection) -> Plan {
    Plan::read(Scope::services(&selection.datacenter), move |view, rights| {
        let mut tags = BTreeMap::<&str, BTreeSet<&String>>::new();
        for entry in selection.nodes(view) {
            for service in readable_services(entry, rights) {
                if selection.accepts(&ShownInstance::of(entry.node(), service)) {
                    tags.entry(&service.name).or_default().extend(&service.tags);
                }
            }
        }
        reply::object(tags, selection.bytes_max)
    })
}

fn service(selection: Selection, name: String) -> Plan {
    Plan::read(Scope::service(&selection.datacenter, &name), move |view, rights| {
        let instances = selection.instances(view, rights, &name).filter(|(_, service)| selection.has_tags(service));
        let instances = instances.map(|(entry, service)| ShownInstance::of(entry.node(), service));
        reply::list(instances.filter(|instance| selection.accepts(instance)), selection.bytes_max)
    })
}

/// Shows a node with its services, which are either a map by id or a list.
fn node(selection: Selection, name: String, is_by_id: bool) -> Plan {
    Plan::read(Scope::node(&selection.datacenter, &name), move |view, rights| {
        let entry = view.catalog().node(&selection.datacenter, &name);
        let services = entry.into_iter().flat_map(|entry| readable_services(entry, rights));
        let services = services.map(|service| (&service.id, ShownService::of(service)));
        let services = services.filter(|(_, service)| selection.accepts(service));
        let node = entry.map(|entry| ShownNode::of(entry.node()));
        let response = if is_by_id {
            reply::json(&entry.map(|_| NodeWith { node, services: BTreeMap::from_iter(services) }))
        } else {
            reply::json(&NodeWith { node, services: Vec::from_iter(services.map(|(_, service)| service)) })
        };
        reply::check_size(response.body.len(), selection.bytes_max).map(|()| response)
    })
}
