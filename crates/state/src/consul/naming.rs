//! What identifies a node in the catalog, and a service in the registry.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::discovery::registry;
use crate::proto::consul::{Node, Service};

const ID_PREFIX: &str = "consul:";
/// What is escaped in the parts of a key, beside all that is not ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'/').add(b'%').add(b'@').add(b'#');
/// A longer part of a key is replaced by its hash.
const PART_BYTES_MAX: usize = 240;

/// What identifies a node: its datacenter, and its name in lower case.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NodeName {
    pub datacenter: String,
    pub name: String,
}

impl NodeName {
    pub fn new(datacenter: &str, name: &str) -> Self {
        Self { datacenter: datacenter.to_owned(), name: name.to_lowercase() }
    }

    pub fn of(node: &Node) -> Self {
        Self::new(&node.datacenter, &node.name)
    }
}

fn key_part(text: &str) -> String {
    let escaped = utf8_percent_encode(text, ESCAPED).to_string();
    if escaped.len() <= PART_BYTES_MAX { escaped } else { format!("#{}", blake3::hash(text.as_bytes())) }
}

pub(super) fn instance_id(node: &NodeName, service: &Service) -> String {
    format!("{ID_PREFIX}{}@{}", key_part(&service.id), key_part(&node.name))
}

/// The key of the registry that stands for a service. No two services have the same.
pub(super) fn record_key(node: &NodeName, service: &Service) -> String {
    if !service.registry_key.is_empty() {
        return service.registry_key.clone();
    }
    let name = key_part(&service.name.to_lowercase());
    format!("{}{name}/{}/{}", registry::PREFIX, node.datacenter, instance_id(node, service))
}
