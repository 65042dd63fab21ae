//! openraft's traits, implemented over our storage, our peers and our runtime.

mod applier;
mod channels;
mod log_store;
mod network;
mod pipeline;
mod runtime;
pub mod types;

#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use self::applier::{Applier, SnapshotData};
pub use self::log_store::LogStore;
pub use self::network::Network;
use self::types::Types;
use super::config::Timing;

pub type Raft<R, M> = openraft::Raft<Types<R>, Applier<R, M>>;

/// The engine triggers heartbeats and elections itself. To openraft these times mean only how long a follower stays
/// loyal, and how long a vote or a heartbeat may take to be answered, so all are as long as allowed.
pub fn config(timing: &Timing) -> Arc<openraft::Config> {
    let election_ms = (timing.election.as_millis() as u64).max(3);
    Arc::new(openraft::Config {
        election_timeout_max: election_ms,
        election_timeout_min: election_ms - 1,
        heartbeat_interval: election_ms - 2,
        enable_heartbeat: false,
        enable_elect: false,
        enable_pre_vote: Some(true),
        // A leader that crashed before its own sync would resume its term and give out the same log ids again.
        enable_leader_restore: Some(false),
        // A follower that repairs itself comes back with an empty log.
        allow_log_reversion: Some(true),
        // The engine decides on snapshots and purges, since it knows sizes.
        snapshot_policy: openraft::SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        max_payload_entries: 4096,
        ..openraft::Config::default()
    })
}
