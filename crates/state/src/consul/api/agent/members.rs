//! Quorate's members and agents, shown as the servers and clients in Consul's gossip.

use serde_json::{Value, json};

use crate::consul::MEMBERS_SERVICE;
use crate::consul::api::{Call, Plan, reply, status};
use crate::proto::consul::node::Origin;
use crate::proto::consul::{Node, Scope};

/// The release of Consul whose API is followed. Clients compare it to decide what they may ask for.
const API_VERSION: &str = "1.20.0";
const REVISION: &str = concat!("quorate-", env!("CARGO_PKG_VERSION"));
/// Serf's numbers for the states of a member.
const ALIVE: u8 = 1;
const FAILED: u8 = 4;

fn shown(node: &Node, name: &str, port: u32, is_alive: bool) -> Value {
    let role = if node.origin() == Origin::Member { "consul" } else { "node" };
    let build = format!("{API_VERSION}:{REVISION}");
    json!({
        "Name": name,
        "Addr": node.address,
        "Port": port,
        "Tags": { "build": build, "dc": node.datacenter, "id": node.id, "role": role, "segment": "", "vsn": "2" },
        "Status": if is_alive { ALIVE } else { FAILED },
        "ProtocolMin": 1, "ProtocolMax": 5, "ProtocolCur": 2,
        "DelegateMin": 2, "DelegateMax": 5, "DelegateCur": 4,
    })
}

/// `/v1/agent/self`. It needs no leader, since clients ask for it before anything else.
pub fn own(call: &Call) -> Plan {
    let node = call.surroundings.node();
    let is_server = node.origin() == Origin::Member;
    let server = call.surroundings.servers().into_iter().find(|server| is_server && server.name == node.name);
    let (port, is_leader) = server.map_or((0, false), |server| (server.port, server.is_leader));
    Plan::Answer(reply::json(&json!({
        "Config": {
            "Datacenter": node.datacenter,
            "PrimaryDatacenter": node.datacenter,
            "NodeName": node.name,
            "NodeID": node.id,
            "Revision": REVISION,
            "Server": is_server,
            "Version": API_VERSION,
        },
        "DebugConfig": { "Datacenter": node.datacenter, "NodeName": node.name, "ConnectEnabled": false },
        "Coord": null,
        "Member": shown(node, &node.name, port.into(), true),
        "Stats": {
            "build": { "revision": REVISION, "version": API_VERSION },
            "consul": {
                "leader": is_leader.to_string(),
                "leader_addr": status::leader(call),
                "server": is_server.to_string(),
            },
        },
        "Meta": node.meta,
    })))
}

/// Lists the nodes that report in this datacenter. With `?wan` it lists the members among them, in all datacenters.
pub fn list(call: &Call) -> Plan {
    let (own, is_wan) = (call.surroundings.node().datacenter.clone(), call.query.filled("wan").is_some());
    let bytes_max = call.surroundings.response_bytes_max();
    Plan::read_without_index(Scope::nodes(&own), move |view, _| {
        let datacenters = view.catalog().datacenters().filter(|&datacenter| is_wan || datacenter == own);
        let entries = datacenters.flat_map(|datacenter| view.catalog().nodes(datacenter));
        let entries =
            entries.filter(|entry| entry.node().reports() && (!is_wan || entry.node().origin() == Origin::Member));
        let members = entries.map(|entry| {
            let (node, port) = (entry.node(), entry.service(MEMBERS_SERVICE).map_or(0, |service| service.port));
            let name = if is_wan { format!("{}.{}", node.name, node.datacenter) } else { node.name.clone() };
            shown(node, &name, port, view.is_alive(node))
        });
        reply::list(members, bytes_max)
    })
}
