//! Who the founders of a cluster are, by what a registry or DNS says. Every founder has to reach the same answer.

pub mod founder_list;
pub mod search;
pub mod srv;

/// Names with their peer URLs, as `--initial-cluster` lists them.
pub type Members = Vec<(String, String)>;
