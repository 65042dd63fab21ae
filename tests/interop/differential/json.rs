//! Sends the random requests to both servers' JSON gateways, in each spelling that the JSON allows.

use prost_reflect::SerializeOptions;
use quorate_state::proto::etcd::*;
use serde_json::Value;

use super::generate::Generator;
use super::server_pair::{ServerPair, both};
use crate::http::comparable;
use crate::support::json::to_json;

const REQUESTS: usize = 2000;
const ROUTES: [&str; 8] = [
    "kv/range",
    "kv/put",
    "kv/deleterange",
    "kv/txn",
    "kv/compaction",
    "lease/grant",
    "lease/revoke",
    "lease/keepalive",
];

fn request(generate: &mut Generator) -> (&'static str, String) {
    let spelling = &SerializeOptions::new()
        .use_proto_field_name(generate.one_in(2))
        .use_enum_numbers(generate.one_in(2))
        .stringify_64_bit_integers(generate.one_in(2))
        .skip_default_fields(!generate.one_in(4));
    let id = generate.lease();
    match generate.below(30) {
        0..8 => (ROUTES[0], to_json(&generate.range(), spelling)),
        8..16 => (ROUTES[1], to_json(&generate.put(), spelling)),
        16..18 => (ROUTES[2], to_json(&generate.delete(), spelling)),
        18..25 => (ROUTES[3], to_json(&generate.txn(), spelling)),
        25 => (ROUTES[4], to_json(&generate.compaction(), spelling)),
        26..28 => (ROUTES[5], to_json(&LeaseGrantRequest { id: if id == 0 { 1 } else { id }, ttl: 3600 }, spelling)),
        28 => (ROUTES[6], to_json(&LeaseRevokeRequest { id }, spelling)),
        _ => (ROUTES[7], to_json(&LeaseKeepAliveRequest { id }, spelling)),
    }
}

#[tokio::test]
async fn both_gateways_give_the_same_answers() {
    let (mut servers, mut generate) = (ServerPair::start().await, Generator::new(super::seed()));
    while servers.requests < REQUESTS {
        servers.requests += 1;
        let (route, body) = request(&mut generate);
        let path = format!("/{}/{route}", generate.pick(&["v3", "v3beta"]));
        let replies = both(servers.members.each_ref(), async |member| member.post(&path, &body).await).await;
        let (status, answer) =
            servers.agreed(&(&path, &body), replies.map(|reply| (reply.status, comparable(reply.json()))));
        if let Value::String(revision) = &answer["header"]["revision"] {
            generate.revision = revision.parse().unwrap();
        }
        servers.note(if status == 200 { route } else { "refusal" });
    }
    println!("{:#?}", servers.seen);
    assert_eq!(servers.seen.len(), ROUTES.len() + 1, "each route has answered, and something was refused");
}
