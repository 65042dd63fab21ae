//! The parts of Consul's API that Quorate does not have. Each answers as a Consul does that has it turned off or has
//! never used it, or else says that it is not served.

use super::{Call, Plan, reply};
use crate::consul::Refusal;
use crate::proto::consul::{HttpResponse, Scope};

pub fn plan(call: &Call, path: &[&str]) -> Result<Plan, Refusal> {
    let is_read = call.request.method == "GET";
    Err(match path {
        ["acl", ..] => Refusal::new(401, "ACL support disabled"),
        ["connect", "ca", ..] | ["discovery-chain", ..] => connect_is_off(),
        ["connect", "intentions"] | ["query"] | ["event", "list"] | ["coordinate", "nodes"] | ["config", _]
            if is_read =>
        {
            return empty_list(call);
        }
        ["coordinate", "datacenters"] if is_read => return Ok(Plan::Answer(reply::json(&[(); 0]))),
        ["coordinate", "node", ..] if is_read => Refusal::not_found(""),
        ["query", ..] if is_read => Refusal::not_found("Query not found"),
        ["config", kind, name] if is_read => {
            let text = format!("Config entry not found for {kind:?} / {name:?}");
            return Ok(unchanging(call, reply::text(404, text)));
        }
        ["connect", ..] => refusal("Connect and its intentions"),
        ["query", ..] => refusal("prepared queries"),
        ["event", ..] => refusal("events"),
        ["coordinate", ..] => refusal("network coordinates"),
        ["config", ..] => refusal("config entries"),
        ["operator", ..] => refusal("/v1/operator; use `quorate status` and `etcdctl member`"),
        ["snapshot"] => refusal("Consul's snapshots; use `quorate snapshot`, which covers Consul's data too"),
        ["peering" | "peerings", ..] => refusal("peering; link clusters with `quorate datacenter join`"),
        ["internal" | "namespace" | "namespaces" | "partition" | "partitions", ..] => {
            refusal(&format!("/v1/{}", path[0]))
        }
        _ => unknown_path(),
    })
}

pub fn empty_list(call: &Call) -> Result<Plan, Refusal> {
    call.allow(&["GET"]).map(|()| unchanging(call, reply::json(&[(); 0])))
}

/// An answer that never changes. It has an index, so a client that watches it blocks, and does not spin.
fn unchanging(call: &Call, response: HttpResponse) -> Plan {
    // No node has an empty name.
    Plan::read(Scope::node(call.surroundings.datacenter(), ""), move |_, _| Ok(response.clone()))
}

pub fn connect_is_off() -> Refusal {
    Refusal::failed("Connect must be enabled in order to use this endpoint")
}

pub fn refusal(what: &str) -> Refusal {
    Refusal::new(501, format!("Quorate does not serve {what}"))
}

pub fn unknown_path() -> Refusal {
    Refusal::not_found("Consul's API has no such path")
}
