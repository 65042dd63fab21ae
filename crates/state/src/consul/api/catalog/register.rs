//! `/v1/catalog/register` and `/v1/catalog/deregister`, for nodes and services that no member or agent looks after.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::check_record::{first_status, show_duration};
use super::service_definition::{check_address, check_metadata, checked_weights, given_weights, service_of};
use crate::consul::Refusal;
use crate::consul::api::json::Fields;
use crate::consul::api::{Call, Plan, reply};
use crate::proto::consul::command::Kind;
use crate::proto::consul::{Check, Deregister, Node, Register, Service};

pub fn register(call: &Call) -> Result<Plan, Refusal> {
    let (fields, datacenter, name) = node_named_in(call)?;
    let (id, address, keeps_node) =
        (fields.text("ID")?, fields.text("Address")?, fields.value::<bool>("SkipNodeUpdate")?);
    if address.is_empty() && !keeps_node {
        return Err(Refusal::failed("Must provide address if SkipNodeUpdate is not set"));
    }
    if !id.is_empty() && !is_uuid(&id) {
        return Err(Refusal::failed("Bad node ID: it is not a UUID"));
    }
    let service = fields.object("Service")?.as_ref().map(external_service).transpose()?;
    let checks = fields.objects("Checks")?.into_iter().chain(fields.object("Check")?);
    let checks = checks.map(|check| external_check(&check, &name)).collect::<Result<_, _>>()?;
    let (tagged_addresses, meta) = (fields.map("TaggedAddresses")?, fields.map("NodeMeta")?);
    let node = Some(Node { datacenter, name, id, address, tagged_addresses, meta, ..Node::default() });
    let register = Register { node, keeps_node, service, checks, ..Register::default() };
    Ok(Plan::write(Kind::Register(register), |_| Ok(reply::json(&true))))
}

pub fn deregister(call: &Call) -> Result<Plan, Refusal> {
    let (fields, datacenter, node) = node_named_in(call)?;
    let (service_id, check_id) = (fields.text("ServiceID")?, fields.text("CheckID")?);
    let deregister = Deregister { datacenter, node, service_id, check_id, ..Deregister::default() };
    Ok(Plan::write(Kind::Deregister(deregister), |_| Ok(reply::json(&true))))
}

/// The request's body, and the datacenter and the name of its node.
fn node_named_in(call: &Call) -> Result<(Fields, String, String), Refusal> {
    call.allow(&["PUT"])?;
    let fields = Fields::of_body(&call.request.body)?;
    let (named, node) = (fields.text("Datacenter")?.to_lowercase(), fields.text("Node")?);
    let datacenter = call.surroundings.datacenter();
    if !named.is_empty() && named != datacenter {
        // Only the datacenter in the query has been checked for whether this cluster may write to it.
        return Err(match call.surroundings.datacenters().contains(&named) {
            true => Refusal::bad(format!("the body names the datacenter {named}, so the URL needs ?dc={named}")),
            false => Refusal::failed("No path to datacenter"),
        });
    }
    if node.is_empty() { Err(Refusal::failed("Must provide node")) } else { Ok((fields, datacenter.to_owned(), node)) }
}

fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}

fn external_service(fields: &Fields) -> Result<Service, Refusal> {
    let mut service = service_of(fields, "Service")?;
    check_address(&service).map_err(Refusal::failed)?;
    check_metadata(&service).map_err(Refusal::failed)?;
    // Consul's Go client sends weights of zero if it is given none.
    if let Some(Ok(weights)) = given_weights(fields)?.map(checked_weights) {
        (service.passing_weight, service.warning_weight) = weights;
    }
    Ok(service)
}

fn external_check(fields: &Fields, node: &str) -> Result<Check, Refusal> {
    let (id, name, own_node) = (fields.text("CheckID")?, fields.text("Name")?, fields.text("Node")?);
    if !own_node.is_empty() && own_node.to_lowercase() != node.to_lowercase() {
        return Err(Refusal::failed(format!("check node {own_node:?} does not match node {node:?}")));
    }
    let status = first_status(&fields.text("Status")?).ok_or_else(|| Refusal::bad("Bad check status"))?;
    let definition = definition_of(&fields.object("Definition")?.unwrap_or_default())?;
    let is_run =
        |kind: &&str| definition.contains_key(*kind) && (*kind == "TTL" || definition.contains_key("Interval"));
    let implied_type = || ["GRPC", "HTTP", "TTL", "TCP"].into_iter().find(is_run).unwrap_or_default().to_lowercase();
    Ok(Check {
        id: if id.is_empty() { name.clone() } else { id },
        name,
        service_id: fields.text("ServiceID")?,
        status: status.into(),
        notes: fields.text("Notes")?,
        output: fields.text("Output")?,
        external_type: Some(fields.text("Type")?).filter(|given| !given.is_empty()).unwrap_or_else(implied_type),
        external_definition: if definition.is_empty() { String::new() } else { Value::from(definition).to_string() },
        ..Check::default()
    })
}

/// The fields of a `Definition` that are set, as they are shown to the outside program that runs the check.
fn definition_of(fields: &Fields) -> Result<Map<String, Value>, Refusal> {
    let mut all = vec![("Header", json!(fields.value::<BTreeMap<String, Vec<String>>>("Header")?))];
    for name in ["HTTP", "Method", "Body", "TCP", "UDP", "GRPC", "TLSServerName"] {
        all.push((name, fields.text(name)?.into()));
    }
    for name in ["TLSSkipVerify", "DisableRedirects", "TCPUseTLS", "GRPCUseTLS"] {
        all.push((name, fields.value::<bool>(name)?.into()));
    }
    let duration = |name| fields.duration(name).map(|given| given.filter(|duration| !duration.is_zero()));
    for name in ["Interval", "Timeout", "DeregisterCriticalServiceAfter"] {
        all.push((name, duration(name)?.map(show_duration).into()));
    }
    all.push(("TTL", duration("TTL")?.map(|ttl| ttl.as_nanos().min(i64::MAX as u128) as u64).into()));
    let unset = [json!(null), json!(""), json!(false), json!({})];
    Ok(all.into_iter().filter(|(_, value)| !unset.contains(value)).map(|(name, value)| (name.into(), value)).collect())
}
