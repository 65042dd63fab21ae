//! How the model's catalog and the keys of the registry follow each other.

use std::collections::BTreeMap;

use bytes::Bytes;
use quorate_state::proto::consul::node::Origin;
use quorate_state::proto::consul::{Check, Node, Service, Status};
use quorate_state::proto::mvcc::KeyValue;
use serde_json::{Value, json};

use super::Model;
use super::rights::REGISTRY;
use super::section::{Entry, node_name};

impl Model {
    /// Copies the registry's keys among `changed` into the catalog. Returns the writes that then give each service of
    /// Consul's API its record, with `None` for a deletion. `keys` are all live keys.
    pub fn reconcile<'a>(
        &mut self,
        changed: impl Iterator<Item = &'a Bytes>,
        keys: &BTreeMap<Bytes, KeyValue>,
    ) -> Vec<(Bytes, Option<Bytes>)> {
        let mut is_due = self.has_changed;
        for key in changed.filter(|key| key.starts_with(REGISTRY.as_bytes())) {
            if !self.records.contains_key(key) {
                self.copy(&String::from_utf8_lossy(key), keys.get(key));
            }
            is_due = true;
        }
        if !is_due {
            return Vec::new();
        }
        let registered = self.section.services().filter(|(_, service)| service.registry_key.is_empty());
        let records = BTreeMap::from_iter(registered.filter_map(|(entry, service)| record_of(entry, service)));
        let before = std::mem::replace(&mut self.records, records);
        let section = self.section.clone();
        for (_, service) in section.services() {
            if self.records.contains_key(service.registry_key.as_bytes()) {
                self.copy(&service.registry_key, None);
            }
        }
        let all = before.keys().chain(self.records.keys()).map(|key| (key.clone(), self.records.get(key).cloned()));
        let wrong = all.filter(|(key, record)| keys.get(key).map(|kv| &kv.value) != record.as_ref());
        BTreeMap::from_iter(wrong).into_iter().collect()
    }

    fn copy(&mut self, key: &str, record: Option<&KeyValue>) {
        let place = |node: &Node, service: &Service| (node_name(&node.datacenter, &node.name), service.id.clone());
        let old = self.section.services().find(|(_, service)| service.registry_key == key);
        let old = old.map(|(entry, service)| place(&entry.node, service));
        let new = record.and_then(|kv| rows_of(key, serde_json::from_slice(&kv.value).ok()?));
        if let Some((node, id)) = old.filter(|old| new.iter().all(|(node, service, _)| place(node, service) != *old)) {
            self.remove_service(&node, &id);
            self.remove_node_if_unused(&node);
        }
        let Some((node, service, check)) = new else { return };
        let name = node_name(&node.datacenter, &node.name);
        if self.section.nodes.get(&name).is_none_or(|old| old.node.origin() == Origin::Registry) {
            self.put_node(node);
        }
        self.put_service(&name, service);
        self.put_check(&name, check);
    }
}

/// A service's key and record, if its name is a DNS label. The workload's names need no escapes.
fn record_of(entry: &Entry, service: &Service) -> Option<(Bytes, Bytes)> {
    let (Entry { node, .. }, status) = (entry, entry.status_of(&service.id));
    let id = format!("consul:{}@{}", service.id, node.name.to_lowercase());
    let key = format!("{REGISTRY}{}/{}/{id}", service.name.to_lowercase(), node.datacenter);
    let address =
        format!("{}:{}", if service.address.is_empty() { &node.address } else { &service.address }, service.port);
    let details = object(&[
        ("id", json!(service.id)),
        ("name", json!(service.name)),
        ("address", json!(service.address)),
        ("tags", json!(service.tags)),
        ("weights", json!([service.passing_weight, service.warning_weight])),
        ("warning", json!(status == Status::Warning)),
        ("node", json!(node.name)),
        ("node_address", json!(node.address)),
        ("node_meta", json!(node.meta)),
    ]);
    let plain = object(&[
        ("Addr", json!(if status == Status::Critical { "" } else { &address })),
        ("Metadata", json!(json!({ "name": id }).to_string())),
        ("version", json!(1)),
        ("address", json!(address)),
        ("healthy", json!(status != Status::Critical)),
        ("tags", json!(service.tags)),
    ]);
    (!service.name.contains('.')).then(|| (key.into(), format!(r#"{{{plain},"consul":{{{details}}}}}"#).into()))
}

/// The fields of a JSON object in the given order, without its braces.
fn object(fields: &[(&str, Value)]) -> String {
    Vec::from_iter(fields.iter().map(|(name, value)| format!("\"{name}\":{value}"))).join(",")
}

/// The catalog's rows for a record that Consul's API has not written.
fn rows_of(key: &str, record: Value) -> Option<(Node, Service, Check)> {
    let [name, datacenter, instance] = Vec::from_iter(key[REGISTRY.len()..].split('/')).try_into().ok()?;
    let (host, port) = record["address"].as_str()?.rsplit_once(':')?;
    let node = Node {
        datacenter: datacenter.to_owned(),
        name: instance.rsplit_once('@').map_or(host, |(_, node)| node).to_owned(),
        address: host.to_owned(),
        origin: Origin::Registry.into(),
        ..Node::default()
    };
    let service = Service {
        id: format!("{name}:{instance}"),
        name: name.to_owned(),
        tags: serde_json::from_value(record["tags"].clone()).unwrap_or_default(),
        address: host.to_owned(),
        port: port.parse().ok()?,
        meta: serde_json::from_value(record["metadata"].clone()).unwrap_or_default(),
        passing_weight: 1,
        warning_weight: 1,
        registry_key: key.to_owned(),
        ..Service::default()
    };
    let check = Check {
        id: format!("service:{}", service.id),
        name: format!("Service '{name}' check"),
        service_id: service.id.clone(),
        status: (if record["healthy"] == true { Status::Passing } else { Status::Critical }).into(),
        ..Check::default()
    };
    Some((node, service, check))
}
