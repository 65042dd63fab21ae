//! Reads a service from a registration. The callers differ in what they do about bad weights and metadata.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::consul::Refusal;
use crate::consul::api::json::Fields;
use crate::proto::consul::{Service, TaggedAddress};

const METADATA_PAIRS_MAX: usize = 64;
const METADATA_KEY_BYTES_MAX: usize = 128;
const METADATA_VALUE_BYTES_MAX: usize = 512;
const RESERVED_PREFIX: &str = "consul-";

/// Reads all but the weights, which it sets to 1. The service's name is in the field `name_field`.
pub fn service_of(fields: &Fields, name_field: &str) -> Result<Service, Refusal> {
    check_served(fields)?;
    let (id, name) = (fields.text("ID")?, fields.text(name_field)?);
    let mut tagged_addresses = BTreeMap::new();
    for (tag, at) in fields.value::<BTreeMap<String, Map<String, Value>>>("TaggedAddresses")? {
        let at = Fields::from(at);
        tagged_addresses
            .insert(tag, TaggedAddress { address: at.text("Address")?, port: at.value::<u16>("Port")?.into() });
    }
    Ok(Service {
        id: if id.is_empty() { name.clone() } else { id },
        name,
        tags: fields.texts("Tags")?,
        address: fields.text("Address")?,
        port: fields.value::<u16>("Port")?.into(),
        meta: fields.map("Meta")?,
        tagged_addresses,
        passing_weight: 1,
        warning_weight: 1,
        enable_tag_override: fields.value("EnableTagOverride")?,
        ..Service::default()
    })
}

fn check_served(fields: &Fields) -> Result<(), Refusal> {
    let connect = fields.object("Connect")?.unwrap_or_default();
    if !fields.text("Kind")?.is_empty() || connect.has("SidecarService") || connect.value("Native")? {
        Err(Refusal::bad("Quorate does not serve Connect, so a service can have no Kind, sidecar or Connect.Native"))
    } else if !fields.text("SocketPath")?.is_empty() || !fields.objects("Ports")?.is_empty() {
        Err(Refusal::bad("Quorate does not serve SocketPath and Ports; give the service an Address and one Port"))
    } else {
        Ok(())
    }
}

/// The weights while passing and while warning, if the service names any.
pub fn given_weights(fields: &Fields) -> Result<Option<(i64, i64)>, Refusal> {
    fields.object("Weights")?.map(|weights| Ok((weights.value("Passing")?, weights.value("Warning")?))).transpose()
}

pub fn checked_weights((passing, warning): (i64, i64)) -> Result<(u32, u32), &'static str> {
    match (u16::try_from(passing), u16::try_from(warning)) {
        _ if passing < 1 => Err("Passing must be greater than 0"),
        _ if warning < 0 => Err("Warning must not be negative"),
        (Ok(passing), Ok(warning)) => Ok((passing.into(), warning.into())),
        _ => Err("a weight is at most 65535"),
    }
}

/// Refuses the address that stands for every interface, which no client can connect to.
pub fn check_address(service: &Service) -> Result<(), &'static str> {
    if matches!(&*service.address, "0.0.0.0" | "::" | "[::]") { Err("Invalid service address") } else { Ok(()) }
}

pub fn check_metadata(service: &Service) -> Result<(), String> {
    if service.meta.len() > METADATA_PAIRS_MAX {
        return Err(format!("Invalid Service Meta: it has more than {METADATA_PAIRS_MAX} pairs"));
    }
    for (key, value) in &service.meta {
        let fault = if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        {
            "must consist of letters, digits, - and _".to_owned()
        } else if key.len() > METADATA_KEY_BYTES_MAX {
            format!("is longer than {METADATA_KEY_BYTES_MAX} bytes")
        } else if key.starts_with(RESERVED_PREFIX) {
            format!("begins with {RESERVED_PREFIX}, which is reserved")
        } else if value.len() > METADATA_VALUE_BYTES_MAX {
            format!("has a value of more than {METADATA_VALUE_BYTES_MAX} bytes")
        } else {
            continue;
        };
        return Err(format!("Invalid Service Meta: the key {key:?} {fault}"));
    }
    Ok(())
}
