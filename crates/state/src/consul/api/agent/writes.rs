//! Registrations, updates of checks, and maintenance. Each answers 200 with no body.

use std::net::IpAddr;

use super::check_definition::Definition;
use crate::consul::api::catalog::check_record::{first_status, status_named};
use crate::consul::api::catalog::service_definition::{
    check_address, check_metadata, checked_weights, given_weights, service_of,
};
use crate::consul::api::json::Fields;
use crate::consul::api::query::parse_flag;
use crate::consul::api::{Call, Plan, reply};
use crate::consul::{MEMBERS_SERVICE, NODE_MAINTENANCE, OUTPUT_BYTES_MAX, Refusal, SERVICE_MAINTENANCE_PREFIX};
use crate::proto::consul::command::Kind;
use crate::proto::consul::register::Existing;
use crate::proto::consul::{Check, CheckResult, Deregister, Register, Service, Status, TaggedAddress, UpdateCheck};

/// The most checks in the registration of one service.
const CHECKS_MAX: usize = 128;

fn write(command: Kind) -> Plan {
    Plan::write(command, |_| Ok(reply::empty(200)))
}

fn register(call: &Call, existing: Existing, rest: Register) -> Plan {
    let node = Some(call.surroundings.node().clone());
    write(Kind::Register(Register { node, keeps_node: true, by_agent: true, existing_checks: existing.into(), ..rest }))
}

fn deregistration(call: &Call) -> Deregister {
    let node = call.surroundings.node();
    Deregister {
        datacenter: node.datacenter.clone(),
        node: node.name.clone(),
        must_exist: true,
        ..Deregister::default()
    }
}

pub fn register_service(call: &Call) -> Result<Plan, Refusal> {
    let fields = Fields::of_body(&call.request.body)?;
    let mut service = Service { by_agent: true, ..service_of(&fields, "Name")? };
    if service.name.is_empty() {
        return Err(Refusal::bad("Missing service name"));
    }
    if service.id == MEMBERS_SERVICE {
        return Err(Refusal::bad(format!("the service ID {MEMBERS_SERVICE:?} is reserved for the members")));
    }
    check_address(&service).map_err(Refusal::bad)?;
    if let Some(weights) = given_weights(&fields)? {
        (service.passing_weight, service.warning_weight) =
            checked_weights(weights).map_err(|cause| Refusal::bad(format!("Invalid Weights: {cause}")))?;
    }
    check_metadata(&service).map_err(Refusal::bad)?;
    add_usual_addresses(&mut service);
    let checks = checks_of(&fields, &service)?;
    let removes_other_checks = matches!(call.query.get("replace-existing-checks"), Some("" | "true"));
    Ok(register(
        call,
        Existing::KeepStatus,
        Register { service: Some(service), checks, removes_other_checks, ..Register::default() },
    ))
}

/// Tags an IP address as the service's LAN and WAN address of its family, unless the service has those.
fn add_usual_addresses(service: &mut Service) {
    let Ok(ip) = service.address.parse::<IpAddr>() else { return };
    for tag in if ip.is_ipv4() { ["lan_ipv4", "wan_ipv4"] } else { ["lan_ipv6", "wan_ipv6"] } {
        let usual = TaggedAddress { address: service.address.clone(), port: service.port };
        service.tagged_addresses.entry(tag.to_owned()).or_insert(usual);
    }
}

fn checks_of(fields: &Fields, service: &Service) -> Result<Vec<Check>, Refusal> {
    let listed = fields.objects("Checks")?;
    if listed.len() > CHECKS_MAX {
        return Err(Refusal::bad(format!("a registration has at most {CHECKS_MAX} checks")));
    }
    // Clients send an empty `Check` when they mean none.
    let single = fields.object("Check")?.map(|check| Definition::of(&check, "CheckID")).transpose()?;
    let single = single.filter(|definition| *definition != Definition::default()).map(Ok);
    let definitions = single.into_iter().chain(listed.iter().map(|check| Definition::of(check, "CheckID")));
    let definitions = definitions.collect::<Result<Vec<_>, _>>()?;
    let check = |(at, definition): (usize, &Definition)| {
        let id = match definitions.len() {
            1 => format!("service:{}", service.id),
            _ => format!("service:{}:{}", service.id, at + 1),
        };
        let check = definition.check(id, format!("Service '{}' check", service.name), service.id.clone())?;
        let status = first_status(&definition.status);
        let status = status.ok_or_else(|| Refusal::bad("Status for checks must 'passing', 'warning', 'critical'"))?;
        Ok(Check { status: status.into(), ..check })
    };
    definitions.iter().enumerate().map(check).collect()
}

pub fn register_check(call: &Call) -> Result<Plan, Refusal> {
    let fields = Fields::of_body(&call.request.body)?;
    let definition = Definition::of(&fields, if fields.has("ID") { "ID" } else { "CheckID" })?;
    if definition.name.is_empty() {
        return Err(Refusal::bad("Missing check name"));
    }
    let status = first_status(&definition.status).ok_or_else(|| Refusal::bad("Bad check status"))?;
    let check = definition.check(definition.name.clone(), String::new(), fields.text("ServiceID")?)?;
    let checks = vec![Check { status: status.into(), ..check }];
    Ok(register(call, Existing::KeepStatus, Register { checks, ..Register::default() }))
}

pub fn deregister_service(call: &Call, service_id: String) -> Plan {
    write(Kind::Deregister(Deregister { service_id, ..deregistration(call) }))
}

pub fn deregister_check(call: &Call, check_id: String) -> Plan {
    write(Kind::Deregister(Deregister { check_id, ..deregistration(call) }))
}

/// Removes a node that has stopped reporting.
pub fn force_leave(call: &Call, node: String) -> Plan {
    write(Kind::Deregister(Deregister { node, ..deregistration(call) }))
}

pub fn set_status(call: &Call, check_id: String, status: Status, output: &str) -> Plan {
    let Deregister { datacenter, node, .. } = deregistration(call);
    // What the section would cut off stays out of the log.
    let output = output[..output.floor_char_boundary(OUTPUT_BYTES_MAX)].to_owned();
    let result = Some(CheckResult { check_id, status: status.into(), output, probe: None });
    write(Kind::UpdateCheck(UpdateCheck { datacenter, node, result }))
}

pub fn update_check(call: &Call, check_id: String) -> Result<Plan, Refusal> {
    let fields = Fields::of_body(&call.request.body)?;
    let (name, output) = (fields.text("Status")?, fields.text("Output")?);
    let status = status_named(&name).ok_or_else(|| Refusal::bad(format!("Invalid check status: '{name}'")))?;
    Ok(set_status(call, check_id, status, &output))
}

/// Adds or removes the critical check for maintenance of a service, or of the node if `service_id` is empty.
pub fn maintenance(call: &Call, service_id: String) -> Result<Plan, Refusal> {
    let enable = call.query.get("enable").ok_or_else(|| Refusal::bad("Missing value for enable"))?;
    let is_enabled = parse_flag(enable).ok_or_else(|| Refusal::bad(format!("Invalid value for enable: {enable:?}")))?;
    let (id, name) = match &*service_id {
        "" => (NODE_MAINTENANCE.to_owned(), "Node Maintenance Mode"),
        _ => (format!("{SERVICE_MAINTENANCE_PREFIX}{service_id}"), "Service Maintenance Mode"),
    };
    if !is_enabled {
        return Ok(deregister_check(call, id));
    }
    let notes = call.query.filled("reason").unwrap_or("No reason was given.").to_owned();
    let checks = vec![Check { id, name: name.to_owned(), service_id, notes, by_agent: true, ..Check::default() }];
    Ok(register(call, Existing::Keep, Register { checks, ..Register::default() }))
}
