//! What serves Consul's API away from the members' state: each node's reports and probes, an agent's forwarding, and
//! the import.

mod agent;
mod findings;
pub mod import;
mod node;

pub use self::agent::AgentNode;
pub use self::findings::Finding;
pub use self::node::{Cluster, PROBES_MAX, Prober, REPORT_INTERVAL, run_node};
