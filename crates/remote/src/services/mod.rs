//! Keeping services running: the agent on each host, and waiting for a deploy.

pub mod agent;
pub mod waiting;
