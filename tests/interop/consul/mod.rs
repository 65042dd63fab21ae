//! Compares Quorate with real Consul, and runs real Consul clients against Quorate.

mod command;
mod differential;
mod host;
mod import;
mod patroni;
mod prometheus;
mod traefik;
mod vault;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::peer;
use crate::support::consul::Consul;
use crate::support::ports::Port;
use crate::support::process::{Process, command};

/// One running server of real Consul, which keeps its data in memory and talks to nothing outside.
struct RealConsul {
    _process: Process,
    /// The port of its HTTP API.
    port: Port,
    /// The ports of its RPC and its gossip.
    _peer_ports: [Port; 2],
    _home: TempDir,
}

impl RealConsul {
    /// The node's own address. Gossip needs a UDP port, which on 127.0.0.1 is the lock of the reserved port.
    const ADDRESS: &str = "127.0.0.2";

    /// Starts the node `name` of the datacenter `datacenter`, and waits until it is in its own catalog.
    async fn start(name: &str, datacenter: &str) -> Self {
        Self::start_with(name, datacenter, json!({})).await
    }

    /// Likewise, with further settings of its configuration file.
    async fn start_with(name: &str, datacenter: &str, further: Value) -> Self {
        let (port, peer_ports, home) = (Port::reserve(), [Port::reserve(), Port::reserve()], TempDir::new().unwrap());
        let mut settings = json!({
            "node_name": name, "datacenter": datacenter, "bind_addr": Self::ADDRESS, "client_addr": "127.0.0.1",
            "ports": {
                "http": port.number, "server": peer_ports[0].number, "serf_lan": peer_ports[1].number,
                "serf_wan": -1, "dns": -1, "grpc": -1,
            },
            "disable_update_check": true, "connect": { "enabled": false }, "log_level": "warn",
        });
        settings.as_object_mut().unwrap().extend(further.as_object().unwrap().clone());
        let file = home.path().join("consul.json");
        std::fs::write(&file, settings.to_string()).unwrap();
        let process = Process::spawn(command(peer("consul")).args(["agent", "-dev", "-config-file"]).arg(file));
        let consul = Self { _process: process, port, _peer_ports: peer_ports, _home: home };
        // The leader registers the node, and the agent adds its tagged addresses and metadata a moment later.
        let is_whole = |nodes: &Value| nodes[0]["Meta"]["consul-network-segment"].is_string();
        consul.api().await_json("/v1/catalog/nodes", is_whole).await;
        consul
    }

    fn api(&self) -> Consul<'_> {
        Consul::at(&self.port)
    }
}
