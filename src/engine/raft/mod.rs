//! openraft's traits, implemented over our storage, our peers and our runtime.

mod applier;
mod channels;
mod log_store;
mod network;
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

pub fn config(timing: &Timing, may_campaign: bool) -> Arc<openraft::Config> {
    // A follower campaigns after the maximum plus a random time between the two: one election timeout, or a
    // third more.
    let third = (timing.election.as_millis() as u64 / 3).max(2);
    Arc::new(openraft::Config {
        election_timeout_min: third,
        election_timeout_max: 2 * third,
        // openraft gives up on a heartbeat's answer after this long, so it is as long as allowed, and the engine
        // triggers heartbeats at the configured interval.
        heartbeat_interval: third - 1,
        enable_heartbeat: false,
        enable_elect: may_campaign,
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
