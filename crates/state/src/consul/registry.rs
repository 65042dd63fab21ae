//! Keeps the catalog and the registry's keys the same. A service that Consul's API has registered is written to a key,
//! and every other key of the registry is copied into the catalog.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Consul;
use super::catalog::NodeEntry;
use super::naming::{NodeName, instance_id};
use crate::discovery::registry::names::{self, Host};
use crate::discovery::registry::{self, Instance, TAGS_MAX};
use crate::proto::consul::node::Origin;
use crate::proto::consul::{Check, Node, Service, Status};

/// What a record holds of a service beside the fields of an [`Instance`]. With it, a copy of the record in a linked
/// cluster gives the same entry in that cluster's catalog.
#[derive(Clone, Serialize, Deserialize)]
struct Details {
    id: String,
    name: String,
    address: String,
    tags: Vec<String>,
    /// The weights while passing and while warning.
    weights: (u32, u32),
    warning: bool,
    node: String,
    node_address: String,
    node_meta: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct WithDetails {
    consul: Details,
}

/// A service as a record, or `None` if the registry cannot hold it, as when its name is no DNS label.
fn record_of(key: &str, entry: &NodeEntry, service: &Service) -> Option<Bytes> {
    let (node, status) = (entry.node(), entry.status_of(&service.id));
    let host = if service.address.is_empty() { &node.address } else { &service.address };
    let address =
        if host.contains(':') { format!("[{host}]:{}", service.port) } else { format!("{host}:{}", service.port) };
    let mut instance =
        Instance::new(service.name.to_lowercase(), address).with_id(instance_id(&NodeName::of(node), service));
    instance.tags = service.tags.iter().filter(|tag| names::tag(tag).is_ok()).take(TAGS_MAX).cloned().collect();
    (instance.metadata, instance.healthy) = (service.meta.clone(), status != Status::Critical);
    let details = Details {
        id: service.id.clone(),
        name: service.name.clone(),
        address: service.address.clone(),
        tags: service.tags.clone(),
        weights: (service.passing_weight, service.warning_weight),
        warning: status == Status::Warning,
        node: node.name.clone(),
        node_address: node.address.clone(),
        node_meta: node.meta.clone(),
    };
    let (plain, details) = (registry::value_of(&instance), serde_json::to_vec(&details).ok()?);
    let record = [plain.strip_suffix(b"}")?, b",\"consul\":", &details, b"}"].concat();
    registry::read(key.as_bytes(), &record).ok().map(|_| record.into())
}

/// The catalog's rows for a record, or `None` if it cannot be read.
fn rows_of(key: &str, record: &[u8]) -> Option<(Node, Service, Check)> {
    let instance = registry::read(key.as_bytes(), record).ok()?;
    let (host, port) = instance.address.rsplit_once(':')?;
    let host = match names::address(&format!("{host}:1")).ok()?.0 {
        Host::Ip(ip) => ip.to_string(),
        Host::Name(name) => name.to_owned(),
    };
    // Whoever may write one service's records must not be able to add instances to another.
    let is_own = |details: &Details| {
        details.name.to_lowercase() == instance.service && !details.id.is_empty() && !details.node.is_empty()
    };
    let given = serde_json::from_slice(record).ok().map(|WithDetails { consul }| consul).filter(is_own);
    let details = given.unwrap_or_else(|| Details {
        id: format!("{}:{}", instance.service, instance.id),
        name: instance.service.clone(),
        address: host.clone(),
        tags: instance.tags.clone(),
        weights: (1, 1),
        warning: false,
        // The scheduler's ids end with the host's name.
        node: instance
            .id
            .rsplit_once('@')
            .map(|(_, name)| name)
            .filter(|name| names::host(name).is_ok())
            .unwrap_or(&host)
            .to_owned(),
        node_address: host.clone(),
        node_meta: BTreeMap::new(),
    });
    let Details { id, name, address, tags, weights: (passing_weight, warning_weight), warning, .. } = details;
    let node = Node {
        datacenter: instance.datacenter,
        name: details.node,
        address: details.node_address,
        meta: details.node_meta,
        origin: Origin::Registry.into(),
        ..Node::default()
    };
    let status = match (instance.healthy, warning) {
        (false, _) => Status::Critical,
        (true, true) => Status::Warning,
        (true, false) => Status::Passing,
    };
    let check = Check {
        id: format!("service:{id}"),
        name: format!("Service '{name}' check"),
        service_id: id.clone(),
        status: status.into(),
        ..Check::default()
    };
    let (port, meta, registry_key) = (port.parse().ok()?, instance.metadata, key.to_owned());
    let service = Service {
        id,
        name,
        tags,
        address,
        port,
        meta,
        passing_weight,
        warning_weight,
        registry_key,
        ..Service::default()
    };
    Some((node, service, check))
}

impl Consul {
    /// Brings the catalog up to date with one key of the registry, whose value is now `record`.
    pub(crate) fn follow_record(&mut self, key: &[u8], record: Option<&[u8]>) {
        let Ok(key) = str::from_utf8(key) else { return };
        let old = match self.view.catalog.with_record_key(key) {
            // The catalog has the original, so the key is written again.
            Some((_, service)) if service.registry_key.is_empty() => {
                self.outdated_records.insert(key.to_owned());
                return;
            }
            old => old.map(|(entry, service)| (NodeName::of(entry.node()), service.id.clone())),
        };
        let new = record.and_then(|record| rows_of(key, record)).filter(|rows| self.has_room_for(rows));
        let place = new.as_ref().map(|(node, service, _)| (NodeName::of(node), service.id.clone()));
        if let Some((node, id)) = old.filter(|old| Some(old) != place.as_ref()) {
            self.remove_service(&node, &id);
            self.remove_node_if_unused(&node);
        }
        let Some((node, service, check)) = new else { return };
        let name = NodeName::of(&node);
        if self.view.catalog.named(&name).is_none_or(|old| old.node().origin() == Origin::Registry) {
            self.put_node(node);
        }
        self.put_service(&name, service);
        self.put_check(&name, check);
    }

    /// Whether the ids of a record's service and check are free on its node, or its own.
    fn has_room_for(&self, (node, service, check): &(Node, Service, Check)) -> bool {
        self.view.catalog.named(&NodeName::of(node)).is_none_or(|entry| {
            entry.service(&service.id).is_none_or(|old| old.registry_key == service.registry_key)
                && entry.check(&check.id).is_none_or(|old| old.service_id == service.id)
        })
    }

    /// Takes the keys of the registry that the current command may have outdated, each with the value that it should have.
    pub(crate) fn take_outdated_records(&mut self) -> Vec<(Bytes, Option<Bytes>)> {
        let with_value = |key: String| match self.view.catalog.with_record_key(&key) {
            Some((_, service)) if !service.registry_key.is_empty() => None,
            found => {
                let record = found.and_then(|(entry, service)| record_of(&key, entry, service));
                Some((key.into(), record))
            }
        };
        std::mem::take(&mut self.outdated_records).into_iter().filter_map(with_value).collect()
    }
}
