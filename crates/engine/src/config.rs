//! The configuration that an engine starts with.

pub use quorate_log::leadership::Timing;
use quorate_log::membership::changes::Rules;
use quorate_log::membership::{DEFAULT_DATACENTER, InitialCluster};
use quorate_log::memory::budgets::Budgets;
use quorate_log::proposals;
use quorate_log::proto::raft::{MemberInfo, Membership};
use quorate_log::versions::PROTOCOL;

use crate::JoinListener;

#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    pub datacenter: String,
    pub peer_urls: Vec<String>,
    pub client_urls: Vec<String>,
    pub bootstrap: Bootstrap,
    /// Drop all other members, and continue as a cluster of one.
    pub force_new_cluster: bool,
    pub member_rules: Rules,
    pub timing: Timing,
    pub limits: Limits,
    /// The version of the peer protocol that the member speaks. Only the simulator lowers it, to mix releases.
    pub protocol: u32,
}

impl Config {
    /// A configuration with the default settings and no client URLs.
    pub fn new(name: String, peer_urls: Vec<String>, bootstrap: Bootstrap) -> Self {
        let (client_urls, force_new_cluster, member_rules, timing, limits) = Default::default();
        let datacenter = DEFAULT_DATACENTER.to_owned();
        Self {
            name,
            datacenter,
            peer_urls,
            client_urls,
            bootstrap,
            force_new_cluster,
            member_rules,
            timing,
            limits,
            protocol: PROTOCOL,
        }
    }
}

/// What a member does if its data folder is new.
#[derive(Clone, Debug)]
pub enum Bootstrap {
    Found(Founding),
    /// Wait to be contacted by the leader of a cluster to which the member has been added.
    Join {
        /// Peer URLs of the other members. If any are given, the inviting cluster must include one of them.
        others: Vec<String>,
        join_listener: JoinListener,
    },
    /// The member can neither found nor join a cluster, for this reason.
    Impossible(String),
}

impl Bootstrap {
    pub fn found(cluster: &InitialCluster, member: MemberInfo) -> Self {
        Self::Found(Founding { cluster_id: cluster.cluster_id(), member, membership: cluster.membership() })
    }
}

/// The ids and the initial membership with which a member founds a cluster.
#[derive(Clone, Debug)]
pub struct Founding {
    pub cluster_id: u64,
    pub member: MemberInfo,
    pub membership: Membership,
}

/// The sizes of the engine's queues, files and messages. The simulator shrinks them, so that rare paths become common.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub proposals: proposals::Limits,
    pub waiting_reads: usize,
    /// The size of the first WAL segment after a start. Each later one doubles, up to `segment_bytes`.
    pub first_segment_bytes: usize,
    pub segment_bytes: usize,
    /// Raft waits for the WAL while this many bytes of entries are not yet written. A repair fetches about as many
    /// before it lets a leader send the rest.
    pub unwritten_bytes: usize,
    /// An append message to a follower ends with the entry that reaches this size.
    pub append_bytes: u64,
    /// How many append messages to one follower may be unanswered.
    pub appends_in_flight: usize,
    /// A snapshot is due after this many commands, if the log has also grown by half the last snapshot's size.
    pub snapshot_commands: u64,
    /// A snapshot is due, whatever the number of commands, once the log outgrows both this and the last snapshot.
    pub snapshot_log_bytes: u64,
    /// Snapshots are written, synced and sent in pieces of this size.
    pub snapshot_piece_bytes: usize,
    /// How many entries are kept behind a snapshot for lagging followers, unless they exceed `catch_up_bytes`.
    pub catch_up_entries: u64,
    pub catch_up_bytes: u64,
    /// The disk space that is reserved for the log, in addition to the space for the next snapshot.
    pub reserve_bytes: u64,
}

impl Limits {
    pub fn fit(&mut self, budgets: Budgets) {
        self.proposals.backlog_bytes = budgets.backlog_bytes();
        self.waiting_reads = budgets.waiting_reads();
        self.unwritten_bytes = budgets.replication_bytes();
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            proposals: proposals::Limits::default(),
            waiting_reads: Budgets::FULL.waiting_reads(),
            first_segment_bytes: 128 << 10,
            segment_bytes: 16 << 20,
            unwritten_bytes: 64 << 20,
            append_bytes: 1 << 20,
            appends_in_flight: 8,
            snapshot_commands: 100_000,
            snapshot_log_bytes: 64 << 20,
            snapshot_piece_bytes: 1 << 20,
            catch_up_entries: 5000,
            catch_up_bytes: 32 << 20,
            reserve_bytes: 8 << 20,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_queues_shrink_to_fit_a_small_memory() {
        let (full, mut fitted) = (Limits::default(), Limits::default());
        fitted.fit(Budgets { memory_bytes: 64 << 20, ..Budgets::FULL });
        assert!(fitted.proposals.backlog_bytes < full.proposals.backlog_bytes);
        assert!(fitted.waiting_reads < full.waiting_reads);
        assert!(fitted.unwritten_bytes < full.unwritten_bytes);
    }
}
