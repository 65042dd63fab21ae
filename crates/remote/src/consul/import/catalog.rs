//! Reads and writes the entries of external nodes, which are those that no agent stands behind.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use quorate_state::consul::NODE_CHECK;
use serde_json::{Map, Value, json};

use super::keys::text;
use super::server::{Server, Side};
use crate::Error;

const NODE_FIELDS: &[&str] = &["ID", "Node", "Address", "TaggedAddresses", "Meta"];
const SERVICE_FIELDS: &[&str] =
    &["ID", "Service", "Tags", "Address", "TaggedAddresses", "Meta", "Port", "Weights", "EnableTagOverride"];
const CHECK_FIELDS: &[&str] = &["CheckID", "Name", "Status", "Notes", "Output", "ServiceID", "Type", "Definition"];

/// Names a node, or a service or a check on it. Entries sort in an order in which they can be registered.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Entry {
    /// In lower case, since the names of nodes match in any case.
    pub node: String,
    pub part: Part,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Node,
    Service(String),
    Check(String),
}

impl fmt::Display for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.part {
            Part::Node => write!(formatter, "the node {:?}", self.node),
            Part::Service(id) => write!(formatter, "the service {id:?} on {:?}", self.node),
            Part::Check(id) => write!(formatter, "the check {id:?} on {:?}", self.node),
        }
    }
}

#[derive(Default)]
pub(super) struct Catalog {
    /// The fields that are copied of each entry.
    pub entries: BTreeMap<Entry, Value>,
    pub agents: BTreeSet<String>,
    /// How many proxies and gateways of Connect were left out.
    pub proxies: usize,
}

/// The named fields of a record, without those that are empty. Servers write an empty field in different ways.
fn copied(record: &Value, fields: &[&str]) -> Value {
    let is_empty = |value: &Value| [json!(null), json!(""), json!([]), json!({})].contains(value);
    let field = |&name: &&str| match &record[name] {
        Value::Object(definition) if name == "Definition" => {
            let set = definition.iter().filter(|(_, value)| !is_empty(value) && **value != false && **value != "0s");
            (name.to_owned(), Value::Object(set.map(|(name, value)| (name.clone(), value.clone())).collect()))
        }
        value => (name.to_owned(), value.clone()),
    };
    Map::from_iter(fields.iter().map(field).filter(|(_, value)| !is_empty(value))).into()
}

fn escaped(name: &str) -> String {
    name.bytes()
        .map(|byte| if byte.is_ascii_alphanumeric() { char::from(byte).to_string() } else { format!("%{byte:02X}") })
        .collect()
}

impl<S: Server> Side<'_, S> {
    /// Reads the external nodes for which `is_wanted` holds.
    pub(super) async fn read_catalog(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Catalog, Error> {
        let (mut catalog, node_of) = (Catalog::default(), |record: &Value| text(&record["Node"]).to_lowercase());
        let (nodes, checks) = (self.list("/v1/catalog/nodes").await?, self.list("/v1/health/state/any").await?);
        catalog.agents.extend(checks.iter().filter(|check| check["CheckID"] == NODE_CHECK).map(node_of));
        for listed in nodes.iter().filter(|node| !catalog.agents.contains(&node_of(node)) && is_wanted(&node_of(node)))
        {
            let entry = |part| Entry { node: node_of(listed), part };
            catalog.entries.insert(entry(Part::Node), copied(listed, NODE_FIELDS));
            let node = self.get(&format!("/v1/catalog/node/{}", escaped(&text(&listed["Node"])))).await?;
            for service in node["Services"].as_object().into_iter().flat_map(Map::values) {
                if text(&service["Kind"]).is_empty() {
                    catalog.entries.insert(entry(Part::Service(text(&service["ID"]))), copied(service, SERVICE_FIELDS));
                } else {
                    catalog.proxies += 1;
                }
            }
        }
        for check in &checks {
            let (entry, service) = (|part| Entry { node: node_of(check), part }, text(&check["ServiceID"]));
            if catalog.entries.contains_key(&entry(if service.is_empty() {
                Part::Node
            } else {
                Part::Service(service)
            })) {
                catalog.entries.insert(entry(Part::Check(text(&check["CheckID"]))), copied(check, CHECK_FIELDS));
            }
        }
        Ok(catalog)
    }

    /// Registers one entry of `catalog`.
    pub(super) async fn register(&self, entry: &Entry, catalog: &Catalog) -> Result<(), Error> {
        let mut request = catalog.entries[&Entry { node: entry.node.clone(), part: Part::Node }].clone();
        request["NodeMeta"] = request.as_object_mut().and_then(|fields| fields.remove("Meta")).unwrap_or_default();
        match entry.part {
            Part::Node => {}
            Part::Service(_) => request["Service"] = catalog.entries[entry].clone(),
            Part::Check(_) => request["Check"] = catalog.entries[entry].clone(),
        }
        let outcome = self.put("/v1/catalog/register", request).await;
        outcome.map_err(|error| Error::Invalid(format!("cannot copy {entry}: {error}")))
    }
}
