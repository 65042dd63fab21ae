//! Consul's API during an upgrade from a release that lacks it.

use std::path::Path;

use serde_json::json;

use crate::support::cluster::{Cluster, Member};
use crate::support::process::{Process, command};
use crate::support::services::Terminal;
use crate::support::wait::eventually;

const FLAG: &str = "--listen-consul-urls";

/// Turns the listener on or off for the member's next start. The last release does not know the flag.
pub fn set_listener(member: &mut Member, is_on: bool) {
    member.flags.retain(|flag| !flag.starts_with(FLAG));
    member.flags.extend(is_on.then(|| format!("{FLAG}={}", member.consul_port.url())));
}

/// Registers an instance of `web` with `program`, for as long as the returned process runs.
pub async fn register(program: &Path, cluster: &Cluster) -> Process {
    let endpoints = Vec::from_iter(cluster.iter().map(|member| member.client_port.url().to_string())).join(",");
    let mut register = command(program);
    register.args(["register", "web", "127.0.0.1:8080", "--tag=blue", "--ttl=600", "--endpoints", &endpoints]);
    let (process, terminal) = (Process::spawn(&mut register), Terminal::for_endpoints(endpoints));
    eventually("the instance to be registered", async || {
        Process::spawn(&mut terminal.command("resolve web")).exit().await.success().then_some(())
    })
    .await;
    process
}

/// Asserts that reads and writes are refused with the reason. An empty catalog would tell clients that `web` is gone.
pub async fn assert_waits(member: &Member) {
    for line in ["GET /v1/kv/early", "PUT /v1/kv/early", "GET /v1/health/service/web", "PUT /v1/session/create"] {
        let reply = member.consul().request(line, "").await;
        let says_why = reply.text.contains("cluster version 2") && reply.text.contains("upgrade every member");
        assert!(reply.status == 500 && says_why, "{line} on {}: {reply:?}", member.name);
    }
}

/// Asserts that every member serves the API with no further restart, and lists the instance from before the upgrade.
pub async fn assert_serves(cluster: &Cluster) {
    for member in cluster.iter() {
        let consul = member.consul();
        let found = consul.await_json("/v1/health/service/web?passing", |_| true).await;
        let service = &found[0]["Service"];
        assert_eq!(json!([service["Address"], service["Port"], service["Tags"]]), json!(["127.0.0.1", 8080, ["blue"]]));
        assert_eq!(consul.get("/v1/kv/early").await.status, 404);
        consul.await_node(&member.name).await;
        let session = consul.write("/v1/session/create", "").await;
        let acquire = format!("/v1/kv/late/{}?acquire={}", member.name, session["ID"].as_str().unwrap());
        assert_eq!(consul.write(&acquire, "held").await, true);
    }
    assert_eq!(cluster[0].consul().read("/v1/kv/late/?keys").await, json!(["late/m0", "late/m1", "late/m2"]));
}
