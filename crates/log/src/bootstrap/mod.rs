//! Finds a cluster's founding members through a bootstrap service or DNS. All of them must reach the same answer.

pub mod founder_list;
pub mod search;
pub mod srv;

/// Pairs of a member's name and a peer URL, as `--initial-cluster` lists them.
pub type Members = Vec<(String, String)>;
