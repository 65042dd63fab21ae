//! The keys, sessions, catalog and tokens at one point of the log, as plain maps.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use quorate_state::proto::consul::{Check, KeyEntry, Node, Service, Session, Status, Token};

/// What each row counts against the quota beside its encoded size.
const ROW_BYTES: u64 = 64;
pub const NODE_CHECK: &str = "serfHealth";

/// A node's datacenter, and its name in lower case.
pub type NodeName = (String, String);
pub type Keys = BTreeMap<String, KeyEntry>;

pub fn node_name(datacenter: &str, name: &str) -> NodeName {
    (datacenter.to_owned(), name.to_lowercase())
}

/// A node with its services and checks, by their ids.
#[derive(Clone, Default, PartialEq)]
pub struct Entry {
    pub node: Node,
    pub services: BTreeMap<String, Service>,
    pub checks: BTreeMap<String, Check>,
}

impl Entry {
    /// The checks of the whole node and of the service. A copy from the registry does not depend on `serfHealth`.
    pub fn checks_for<'a>(&'a self, service_id: &'a str) -> impl Iterator<Item = &'a Check> {
        let is_copy = !self.services[service_id].registry_key.is_empty();
        let counts = move |check: &&Check| {
            ["", service_id].contains(&&check.service_id[..]) && !(is_copy && check.id == NODE_CHECK)
        };
        self.checks.values().filter(counts)
    }

    pub fn status_of(&self, service_id: &str) -> Status {
        self.checks_for(service_id).map(Check::status).min().unwrap_or(Status::Passing)
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Section {
    pub has_begun: bool,
    /// How far the index has risen above 1, which is that of the empty section.
    pub(super) changes: u64,
    pub keys: Arc<Keys>,
    pub sessions: Arc<BTreeMap<String, Session>>,
    pub nodes: BTreeMap<NodeName, Arc<Entry>>,
    /// The tokens, by the digest of their secret.
    pub tokens: BTreeMap<Bytes, Token>,
}

impl Section {
    /// The index of the latest change.
    pub fn index(&self) -> u64 {
        self.changes + 1
    }

    pub fn service(&self, node: &NodeName, id: &str) -> Option<&Service> {
        self.nodes.get(node)?.services.get(id)
    }

    pub fn check(&self, node: &NodeName, id: &str) -> Option<&Check> {
        self.nodes.get(node)?.checks.get(id)
    }

    pub fn services(&self) -> impl Iterator<Item = (&Entry, &Service)> {
        self.nodes.values().flat_map(|entry| entry.services.values().map(move |service| (&**entry, service)))
    }

    pub fn size_bytes(&self) -> u64 {
        fn total<'a, M: Message + 'a>(rows: impl IntoIterator<Item = &'a M>) -> u64 {
            rows.into_iter().map(|row| ROW_BYTES + row.encoded_len() as u64).sum()
        }
        let of_node =
            |entry: &Arc<Entry>| total([&entry.node]) + total(entry.services.values()) + total(entry.checks.values());
        total(self.keys.values()) + total(self.sessions.values()) + self.nodes.values().map(of_node).sum::<u64>()
    }
}
