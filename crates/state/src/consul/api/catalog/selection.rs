//! Which records a read returns, by its `filter`, `tag` and `node-meta`, and by the caller's rights.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::auth::Right;
use crate::consul::api::Call;
use crate::consul::api::filter::{Filter, Shape};
use crate::consul::catalog::NodeEntry;
use crate::consul::{Refusal, Rights, View};
use crate::proto::consul::{Check, Service};

pub struct Selection {
    pub datacenter: String,
    pub bytes_max: usize,
    filter: Filter,
    /// In lower case.
    tags: BTreeSet<String>,
    node_meta: BTreeMap<String, String>,
}

impl Selection {
    /// Reads the parameters of a GET whose filter is for records of `shape`.
    pub fn of(call: &Call, shape: Shape) -> Result<Self, Refusal> {
        call.allow(&["GET"])?;
        let filter = Filter::parse(call.query.get("filter").unwrap_or_default(), shape);
        let pairs = call.query.all("node-meta").map(|pair| pair.split_once(':').unwrap_or((pair, "")));
        Ok(Self {
            datacenter: call.surroundings.datacenter().to_owned(),
            bytes_max: call.surroundings.response_bytes_max(),
            filter: filter.map_err(|cause| Refusal::failed(format!("bad filter: {cause}")))?,
            tags: call.query.all("tag").map(str::to_lowercase).collect(),
            node_meta: pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect(),
        })
    }

    /// Whether the filter accepts the record.
    pub fn accepts(&self, record: &impl Serialize) -> bool {
        self.filter.accepts(|| serde_json::to_value(record).expect("a record has only plain fields"))
    }

    pub fn nodes<'a>(&'a self, view: &'a View) -> impl Iterator<Item = &'a NodeEntry> {
        view.catalog().nodes(&self.datacenter).filter(|entry| self.has_node_meta(entry))
    }

    /// The instances of a service on the selected nodes, whatever their tags.
    pub fn instances<'a>(
        &'a self,
        view: &'a View,
        rights: &Rights,
        name: &str,
    ) -> impl Iterator<Item = (&'a NodeEntry, &'a Service)> + use<'a> {
        let is_readable = rights.to_service(Right::Read, name);
        let instances = view.catalog().instances(&self.datacenter, name).take_while(move |_| is_readable);
        instances.filter(|(entry, _)| self.has_node_meta(entry))
    }

    pub fn has_tags(&self, service: &Service) -> bool {
        self.tags.iter().all(|wanted| service.tags.iter().any(|tag| tag.to_lowercase() == *wanted))
    }

    fn has_node_meta(&self, entry: &NodeEntry) -> bool {
        self.node_meta.iter().all(|(key, value)| entry.node().meta.get(key) == Some(value))
    }
}

pub fn readable_services<'a>(entry: &'a NodeEntry, rights: &'a Rights) -> impl Iterator<Item = &'a Service> {
    entry.services().filter(|service| rights.to_service(Right::Read, &service.name))
}

pub fn readable_checks<'a>(entry: &'a NodeEntry, rights: &'a Rights) -> impl Iterator<Item = &'a Check> {
    let is_readable = |service: &Service| rights.to_service(Right::Read, &service.name);
    entry.checks().filter(move |check| entry.service(&check.service_id).is_none_or(is_readable))
}

/// The name or id that the rest of a path holds. It may have slashes.
pub fn subject(rest: &[&str], what: &str) -> Result<String, Refusal> {
    Some(rest.join("/")).filter(|subject| !subject.is_empty()).ok_or_else(|| Refusal::bad(format!("Missing {what}")))
}
