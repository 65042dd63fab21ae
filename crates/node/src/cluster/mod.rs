//! Cluster operations: membership changes, health, metrics, and the comparison of members' data.

pub(crate) mod comparison;
pub mod health;
pub(crate) mod maintenance;
pub(crate) mod members;
pub mod meters;
pub mod overview;
pub(crate) mod peer_queries;
pub(crate) mod suspects;
