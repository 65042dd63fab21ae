//! An instance as a key and a JSON value.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize};

use super::{Instance, check_fields, names};
use crate::keys::key_range::prefix_end;

pub const PREFIX: &str = "/quorate/registry/";
const VERSION: u32 = 1;
pub const VALUE_BYTES_MAX: usize = 64 << 10;

/// An instance's stored JSON. etcd's `naming/endpoints` resolver reads the first two fields, and ignores the rest.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    /// The address for etcd's resolver. Empty for an unhealthy instance, since that resolver has no notion of health.
    #[serde(rename = "Addr")]
    offered_address: String,
    /// JSON within a string, as etcd's proxy writes it. Go's gRPC uses it in map keys, where an object is not allowed.
    #[serde(rename = "Metadata", skip_deserializing)]
    etcd_metadata: String,
    /// The version of the format. Zero in a record that etcd's own library wrote.
    version: u32,
    address: String,
    healthy: bool,
    /// The tags that are short words. A reader of protocol version 1 skips a record with any other tag here.
    tags: Vec<String>,
    /// The whole list, if `tags` lacks some.
    #[serde(skip_serializing_if = "Option::is_none")]
    all_tags: Option<Vec<String>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "table_or_nothing")]
    metadata: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tls_name: Option<String>,
}

/// Other programs write records too, and may use the field `metadata` for anything.
fn table_or_nothing<'de, D: Deserializer<'de>>(field: D) -> Result<BTreeMap<String, String>, D::Error> {
    Ok(serde_json::from_value(serde_json::Value::deserialize(field)?).unwrap_or_default())
}

/// The key range of a service's instances, as its start and end.
pub fn keys_of(service: &str) -> (Bytes, Bytes) {
    let start = format!("{PREFIX}{service}/").into_bytes();
    (start.clone().into(), prefix_end(&start).into())
}

pub fn key_of(instance: &Instance) -> Bytes {
    format!("{PREFIX}{}/{}/{}", instance.service, instance.datacenter, instance.id).into()
}

/// The datacenter of the record at `key`, or `None` if no record can have that key.
pub fn datacenter_of(key: &[u8]) -> Option<&str> {
    let (_, rest) = str::from_utf8(key).ok()?.strip_prefix(PREFIX)?.split_once('/')?;
    Some(rest.split_once('/').map_or(quorate_log::membership::DEFAULT_DATACENTER, |(datacenter, _)| datacenter))
}

pub fn value_of(instance: &Instance) -> Bytes {
    let Instance { id, address, healthy, tags: all_tags, metadata, tls_name, .. } = instance.clone();
    let tags: Vec<_> = all_tags.iter().filter(|tag| names::is_short_word(tag)).cloned().collect();
    let all_tags = (all_tags.len() > tags.len()).then_some(all_tags);
    let etcd_metadata = serde_json::json!({ "name": id }).to_string();
    let offered_address = if healthy { address.clone() } else { String::new() };
    let record = Record {
        offered_address,
        etcd_metadata,
        version: VERSION,
        address,
        healthy,
        tags,
        all_tags,
        metadata,
        tls_name,
    };
    serde_json::to_vec(&record).expect("a record has only plain fields").into()
}

pub fn read(key: &[u8], value: &[u8]) -> Result<Instance, String> {
    let key = str::from_utf8(key).or(Err("its key is not text"))?;
    let (service, rest) = key.strip_prefix(PREFIX).and_then(|rest| rest.split_once('/')).ok_or("it has no service")?;
    if value.len() > VALUE_BYTES_MAX {
        return Err(format!("it is longer than {VALUE_BYTES_MAX} bytes"));
    }
    let record: Record = serde_json::from_slice(value).map_err(|error| format!("it is no record in JSON: {error}"))?;
    let (datacenter, id) = match (record.version, rest.split_once('/')) {
        (0..=VERSION, Some(parts)) => parts,
        (0..=VERSION, None) => (quorate_log::membership::DEFAULT_DATACENTER, rest),
        (version, _) => return Err(format!("it has version {version}, and this program reads up to {VERSION}")),
    };
    let mut instance = match record {
        Record { version: 0, offered_address, .. } => Instance::new(service, offered_address),
        Record { address, healthy, tags, all_tags, metadata, tls_name, .. } => {
            Instance { healthy, tags: all_tags.unwrap_or(tags), metadata, tls_name, ..Instance::new(service, address) }
        }
    };
    instance = instance.in_datacenter(datacenter).with_id(id);
    check_fields(&instance).map_err(|bad| bad.to_string())?;
    if !rest.contains('/') {
        // No other id contains a slash, so this one cannot collide with the record at `dc1/<id>`.
        instance.id.insert(0, '/');
    }
    Ok(instance)
}
