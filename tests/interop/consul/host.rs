//! Three members, and a host whose agent serves Consul's API to the programs on it.

use serde_json::Value;

use crate::support::cluster::Cluster;
use crate::support::consul::Consul;
use crate::support::ports::Port;
use crate::support::services::{Agent, Terminal};

pub struct Host {
    _agent: Agent,
    port: Port,
    pub terminal: Terminal,
    pub cluster: Cluster,
}

impl Host {
    pub const NAME: &str = "h1";

    pub async fn start() -> Self {
        let (mut cluster, port) = (Cluster::start_with_consul(3, &[]).await, Port::reserve());
        // The agent starts at the first endpoint, so killing the leader also breaks the agent's connection.
        let leader = cluster.leader().await;
        let terminal = Terminal::at(&[0, 1, 2].map(|offset| &cluster[(leader + offset) % 3]));
        let agent = terminal.agent(Self::NAME, &format!("--ttl 600 --listen-consul-urls {}", port.url()));
        let host = Self { _agent: agent, port, terminal, cluster };
        host.api().await_node(Self::NAME).await;
        host
    }

    /// The one address that Consul's clients are given.
    pub fn address(&self) -> String {
        self.port.address().to_string()
    }

    pub fn api(&self) -> Consul<'_> {
        Consul::at(&self.port)
    }

    /// Kills the leader, and returns its name. It does not wait for the next.
    pub async fn kill_leader(&mut self) -> String {
        let leader = self.cluster.leader().await;
        self.cluster[leader].kill().await;
        self.cluster[leader].name.clone()
    }

    /// Waits until the one passing instance of `service` with `tag` is the one on this host at `port`.
    pub async fn await_sole_instance(&self, service: &str, tag: &str, port: u16) {
        let is_sole = |found: &Value| match found.as_array().map(Vec::as_slice) {
            Some([only]) => only["Service"]["Port"] == port && only["Node"]["Node"] == Self::NAME,
            _ => false,
        };
        self.api().await_json(&format!("/v1/health/service/{service}?passing&tag={tag}"), is_sole).await;
    }
}
