//! The same random requests go to real Consul and to Quorate, and have to get the same answers.
//!
//! `QUORATE_SEED` picks another run. Each difference that docs/consul-api.md lists is either one of the `allowances`,
//! or one of the `examples`, which the random requests avoid because the two servers would then hold different data.

mod allowances;
mod examples;
mod generate;
mod indexes;
mod server_pair;

use std::collections::BTreeSet;

use serde_json::json;

use self::generate::{Generator, Request, either};
use self::server_pair::ServerPair;

const REQUESTS: usize = 3000;
const DEFAULT_SEED: u64 = 1;

/// The answers that a run must produce, each as the method, the route, and the status or the kind of body.
const EXPECTED: &[&str] = &[
    "GET kv: 404",
    "GET kv: data",
    "PUT kv: true",
    "PUT kv: false",
    "PUT kv: 500",
    "DELETE kv: true",
    "PUT txn: data",
    "PUT txn: 409",
    "PUT session/create: data",
    "PUT session/create: 500",
    "PUT session/renew: data",
    "PUT session/renew: 404",
    "GET session/info: data",
    "GET session/list: data",
    "GET session/node: data",
    "PUT agent/service: empty",
    "PUT agent/service: 400",
    "PUT agent/service: 404",
    "PUT agent/check: empty",
    "PUT agent/check: 404",
    "PUT agent/maintenance: empty",
    "GET agent/services: data",
    "GET agent/service: data",
    "GET agent/checks: data",
    "GET agent/health: 503",
    "PUT catalog/register: true",
    "PUT catalog/register: 500",
    "PUT catalog/deregister: true",
    "GET catalog/nodes: data",
    "GET catalog/node: data",
    "GET catalog/node-services: data",
    "GET catalog/services: data",
    "GET catalog/service: data",
    "GET health/node: data",
    "GET health/checks: data",
    "GET health/state: data",
    "GET health/service: data",
    "GET health/service: empty",
    "GET health/service: 500",
];

#[tokio::test]
async fn consul_and_quorate_give_the_same_answers() {
    let seed = std::env::var("QUORATE_SEED").map_or(DEFAULT_SEED, |seed| seed.parse().expect("a seed is a number"));
    println!("QUORATE_SEED={seed}");
    let servers = ServerPair::start().await;
    let mut run = Run { generate: Generator::new(seed, servers.closed_port.address()), servers };
    for goal in [REQUESTS / 2, REQUESTS] {
        while run.servers.requests < goal {
            run.step().await;
        }
        run.servers.restart_quorate().await;
        run.compare_state().await;
    }
    examples::check_all(&mut run.servers).await;

    let ServerPair { seen, allowed, .. } = &run.servers;
    println!("{seen:#?}");
    let unseen = Vec::from_iter(EXPECTED.iter().filter(|kind| !seen.contains_key(**kind)));
    assert!(unseen.is_empty(), "never seen: {unseen:?}");
    assert_eq!(*allowed, documented_differences(), "the differences that were seen, and those that the docs list");
}

/// The bold names in the docs' table of differences.
fn documented_differences() -> BTreeSet<&'static str> {
    let (_, table) = include_str!("../../../../docs/consul-api.md").split_once("## Differences from Consul").unwrap();
    table.lines().filter_map(|line| line.strip_prefix("| **")?.split("**").next()).collect()
}

struct Run {
    servers: ServerPair,
    generate: Generator,
}

impl Run {
    async fn step(&mut self) {
        let generate = &mut self.generate;
        let request = match generate.below(100) {
            0..8 => return self.read_key().await,
            8..14 => generate.list_keys(),
            14..25 => generate.put_key(),
            25..28 => generate.delete_key(),
            28..35 => generate.txn(),
            35..39 => return self.create_session().await,
            39..40 => return self.pass_through_session().await,
            40..45 => generate.use_session(),
            45..50 => generate.register_service(),
            50..53 => {
                let [removal, registration] = generate.register_check();
                self.servers.call(&removal).await;
                registration
            }
            53..59 => generate.update_check(),
            59..62 => generate.deregister_on_agent(),
            62..64 => generate.maintenance(),
            64..70 => generate.read_agent(),
            70..76 => generate.register_in_catalog(),
            76..78 => generate.deregister_in_catalog(),
            78..87 => generate.read_catalog(),
            87..97 => generate.read_health(),
            _ => generate.odd_request(),
        };
        self.servers.call(&request).await;
    }

    /// Reads a key, and keeps its indexes for later conditions.
    async fn read_key(&mut self) {
        let key = self.generate.key();
        let answers = self.servers.call(&Request::get(format!("kv/{key}"))).await;
        if let [Some(consul), Some(quorate)] = answers.map(|answer| answer.body[0]["ModifyIndex"].as_u64()) {
            self.generate.key_indexes.insert(key, either(consul, quorate));
        }
    }

    async fn create_session(&mut self) {
        let request = self.generate.create_session();
        self.generate.sessions.extend(self.servers.create_session(&request).await);
    }

    /// Ends a session at once whose TTL or lock delay would not run out on both servers at the same time.
    async fn pass_through_session(&mut self) {
        let ttl = self.generate.pick(&["", "30.0s", "0s", "1m30s"]);
        let delay = self.generate.pick(&[json!(null), json!("90s"), json!(999), json!(45_000_000_000_u64)]);
        let behavior = self.generate.pick(&["release", "delete"]);
        let holder = Request::put(
            "session/create",
            generate::object([("ttl", json!(ttl)), ("lockdelay", delay), ("behavior", json!(behavior))]),
        );
        let holder = self.servers.create_session(&holder).await.unwrap();
        let (key, next) = (format!("kv/delayed/{}", self.servers.requests), self.generate.session());
        for request in [
            Request::put(format!("{key}?acquire={holder}"), "x"),
            Request::put(format!("session/renew/{holder}"), ""),
            Request::put(format!("session/destroy/{holder}"), ""),
            Request::put(format!("{key}?acquire={next}"), "y"),
            Request::get(&key),
            Request::new("DELETE", &key, ""),
        ] {
            self.servers.call(&request).await;
        }
    }

    async fn compare_state(&mut self) {
        let lists =
            ["kv/?recurse", "session/list", "agent/services", "agent/checks", "catalog/nodes", "health/state/any"];
        let nodes = generate::NODES.map(|node| format!("catalog/node/{node}"));
        for path in lists.map(String::from).into_iter().chain(nodes) {
            self.servers.call(&Request::get(path)).await;
        }
    }
}
