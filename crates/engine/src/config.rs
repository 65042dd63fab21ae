//! What an engine is told at start.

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
    /// Leave the other members behind, and go on as a cluster of one.
    pub force_new_cluster: bool,
    pub member_rules: Rules,
    pub timing: Timing,
    pub limits: Limits,
    /// The version of the peer protocol that it speaks. Only the simulator lowers it, to mix releases.
    pub protocol: u32,
}

impl Config {
    /// With the usual settings, and no clients.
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
    /// Waits for the leader of a cluster to which it has been added.
    Join {
        /// Peer URLs of the other members. If there are any, that cluster has to have one of them.
        others: Vec<String>,
        join_listener: JoinListener,
    },
    /// With the reason.
    Impossible(String),
}

impl Bootstrap {
    pub fn found(cluster: &InitialCluster, member: MemberInfo) -> Self {
        Self::Found(Founding { cluster_id: cluster.cluster_id(), member, membership: cluster.membership() })
    }
}

/// How a member founds a cluster together with others.
#[derive(Clone, Debug)]
pub struct Founding {
    pub cluster_id: u64,
    pub member: MemberInfo,
    pub membership: Membership,
}

/// The simulator shrinks these, so that rare paths become common.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub proposals: proposals::Limits,
    pub waiting_reads: usize,
    /// Segments double from the first size to the second.
    pub first_segment_bytes: usize,
    pub segment_bytes: usize,
    /// Raft waits while this much is not yet written.
    pub unwritten_bytes: usize,
    /// One message to a follower ends with the entry that reaches this size.
    pub append_bytes: u64,
    /// How many such messages may be unanswered.
    pub appends_in_flight: usize,
    /// A snapshot is due after this many commands, if the log has also grown by half the last snapshot's size.
    pub snapshot_commands: u64,
    /// One is due regardless once the log outgrows both this and the last snapshot.
    pub snapshot_log_bytes: u64,
    /// Snapshots are written, synced and sent in pieces of this size.
    pub snapshot_piece_bytes: usize,
    /// How much log stays behind a snapshot, for followers that lag a little. The smaller bound holds.
    pub catch_up_entries: u64,
    pub catch_up_bytes: u64,
    /// This much of the disk is kept from other programs for the log, beside room for the next snapshot.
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
