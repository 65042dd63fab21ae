//! Consul's API on the ports of real members and agents.

mod agents;
mod import;
mod mistakes;
mod node_loop;
mod port;
mod probes;
mod state;
mod tls;
mod tokens;
mod web_server;

use serde_json::Value;

use crate::support::consul::Consul;
use crate::support::ports::Port;
use crate::support::services::{Agent, Terminal};

/// Starts an agent that serves Consul's API on `port`, and waits until it does.
async fn start_agent(terminal: &Terminal, name: &str, port: &Port) -> Agent {
    let agent = terminal.agent(name, &format!("--listen-consul-urls {} --ttl 600", port.url()));
    agent.process.await_log("serving Consul's API").await;
    agent
}

async fn register(consul: &Consul<'_>, service: Value) {
    consul.write("/v1/agent/service/register", &service.to_string()).await;
}

async fn add_check(consul: &Consul<'_>, name: &str, mut check: Value) {
    (check["Name"], check["Interval"]) = (name.into(), "1s".into());
    consul.write("/v1/agent/check/register", &check.to_string()).await;
}

/// Waits until a check of the node that `consul` reaches has the status, and an output that contains `output`.
async fn await_result(consul: &Consul<'_>, id: &str, status: &str, output: &str) -> String {
    let output_of = |checks: &Value| checks[id]["Output"].as_str().unwrap_or_default().to_owned();
    let holds = |checks: &Value| checks[id]["Status"] == status && output_of(checks).contains(output);
    output_of(&consul.await_json("/v1/agent/checks", holds).await)
}
