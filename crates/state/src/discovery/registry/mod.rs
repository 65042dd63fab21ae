//! The instances of services, and the keys that hold them.

mod catalog;
pub mod names;
mod record;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use quorate_log::membership::DEFAULT_DATACENTER;
use quorate_log::url::{Location, Url};

pub use self::catalog::{Catalog, Change, Unreadable};
pub use self::names::BadInput;
pub use self::record::{PREFIX, VALUE_BYTES_MAX, datacenter_of, key_of, keys_of, read, value_of};
use crate::proto::own::Member;

/// The reserved service name that resolves to the cluster's members.
pub const MEMBERS_SERVICE: &str = "quorate";
pub const TAGS_MAX: usize = 64;
pub const METADATA_ENTRIES_MAX: usize = 64;
/// How the id of an instance begins if Consul's API has registered it.
pub const CONSUL_ID_PREFIX: &str = "consul:";

/// One server of a service.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Instance {
    /// The service's name, which is a DNS label in lower case.
    pub service: String,
    /// The datacenter's name, which is a DNS label in lower case.
    pub datacenter: String,
    /// Identifies the instance among those of the same service and datacenter.
    pub id: String,
    /// `host:port`, with brackets around an IPv6 address.
    pub address: String,
    /// Tags by which a DNS query can select the instance.
    pub tags: Vec<String>,
    /// Facts about the instance, by name. Consul's API shows them as the service's `Meta`.
    pub metadata: BTreeMap<String, String>,
    /// The name in the instance's TLS certificate, if it differs from the host in `address`.
    pub tls_name: Option<String>,
    /// Whether the instance passes its health check. Lookups return only healthy instances.
    pub healthy: bool,
}

impl Instance {
    /// A healthy instance in `dc1`, whose id is its address.
    pub fn new(service: impl Into<String>, address: impl Into<String>) -> Self {
        let (service, address, datacenter) = (service.into(), address.into(), DEFAULT_DATACENTER.to_owned());
        let (tags, metadata) = (Vec::new(), BTreeMap::new());
        Self { service, datacenter, id: address.clone(), address, tags, metadata, tls_name: None, healthy: true }
    }

    /// Sets the instance's datacenter.
    pub fn in_datacenter(self, datacenter: impl Into<String>) -> Self {
        Self { datacenter: datacenter.into(), ..self }
    }

    /// Sets the instance's id.
    pub fn with_id(self, id: impl Into<String>) -> Self {
        Self { id: id.into(), ..self }
    }

    /// Adds a tag to the instance.
    pub fn with_tag(mut self, tag: impl Into<String>) -> Self {
        self.tags.push(tag.into());
        self
    }

    /// Sets one entry of the instance's metadata.
    pub fn with_metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// Sets the name that the instance's TLS certificate has.
    pub fn with_tls_name(self, name: impl Into<String>) -> Self {
        Self { tls_name: Some(name.into()), ..self }
    }
}

/// Validates an instance that is to be stored.
pub fn check(instance: &Instance) -> Result<(), BadInput> {
    check_fields(instance)?;
    if value_of(instance).len() > VALUE_BYTES_MAX {
        let reason = format!("with its tags and metadata, its record is longer than {VALUE_BYTES_MAX} bytes");
        return Err(BadInput::new("instance", &instance.id, reason));
    }
    Ok(())
}

/// Whether the instance has a port. Only Consul's API can register one without, whose address then ends in `:0`.
pub fn has_port(instance: &Instance) -> bool {
    !(instance.id.starts_with(CONSUL_ID_PREFIX) && instance.address.ends_with(":0"))
}

/// The host and the port of an instance. The port is zero if it has none.
pub fn host_and_port(instance: &Instance) -> Result<(names::Host<'_>, u16), BadInput> {
    match instance.address.strip_suffix(":0").filter(|_| !has_port(instance)) {
        Some(host) => Ok((names::host_of(host, &instance.address)?, 0)),
        None => names::address(&instance.address),
    }
}

fn check_fields(instance: &Instance) -> Result<(), BadInput> {
    names::service(&instance.service)?;
    names::datacenter(&instance.datacenter)?;
    host_and_port(instance)?;
    names::id(&instance.id)?;
    if let Some(extra) = instance.tags.get(TAGS_MAX) {
        return Err(BadInput::new("tag", extra, format!("an instance can have {TAGS_MAX} tags")));
    }
    instance.tags.iter().try_for_each(|tag| names::tag(tag))?;
    if let Some(extra) = instance.metadata.keys().nth(METADATA_ENTRIES_MAX) {
        return Err(BadInput::new("metadata key", extra, format!("an instance can have {METADATA_ENTRIES_MAX}")));
    }
    instance.metadata.iter().try_for_each(|(key, value)| names::metadata(key, value))?;
    instance.tls_name.iter().try_for_each(|name| names::tls_name(name))
}

/// A member as an instance. `None` for a learner, which serves no clients, or a member with no TCP client URL.
pub fn instance_of(member: &Member) -> Option<Instance> {
    let mut urls = member.client_urls.iter().filter_map(|url| url.parse::<Url>().ok());
    let url = urls.find(|url| matches!(url.location, Location::Tcp { .. })).filter(|_| !member.is_learner)?;
    let instance = Instance::new(MEMBERS_SERVICE, url.location.to_string());
    Some(instance.with_id(format!("{:x}", member.id)).in_datacenter(&member.datacenter))
}
