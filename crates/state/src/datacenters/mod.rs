//! Links between clusters. Each cluster keeps a copy of the other's registry, as ordinary keys under one lease.

pub mod contacts;
pub mod copy;
pub mod export;
pub mod links;
#[cfg(test)]
mod tests;
pub mod warnings;

use std::time::Duration;

/// How often a cluster has its copy confirmed.
pub const CONFIRMATION_INTERVAL: Duration = Duration::from_secs(1);
/// A link counts as down once its copy is older than this.
pub const UP_AGE_MAX: Duration = Duration::from_secs(5);
