//! `/v1/status`, which names members by the host and port of their peer URLs.

use super::{Call, Plan, Server, reply, unserved};
use crate::consul::Refusal;

pub fn plan(call: &Call, path: &[&str]) -> Result<Plan, Refusal> {
    let response = match path {
        ["leader"] => reply::json(&leader(call)),
        ["peers"] => {
            let servers = call.surroundings.servers();
            reply::json(&Vec::from_iter(servers.iter().filter(|server| server.is_voter).map(address_of)))
        }
        _ => return Err(unserved::unknown_path()),
    };
    call.allow(&["GET"]).map(|()| Plan::Answer(response))
}

/// The leader's address, or an empty text if this member knows of none.
pub fn leader(call: &Call) -> String {
    call.surroundings.servers().iter().find(|server| server.is_leader).map(address_of).unwrap_or_default()
}

fn address_of(Server { host, port, .. }: &Server) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
