//! A member's settings, apart from those of its engine.

use std::sync::Arc;
use std::time::Duration;

use quorate_log::memory::admission::StateLimits;
use quorate_log::memory::budgets::Budgets;
use quorate_state::keys::retention::Retention;
use quorate_state::watch;
use quorate_state::zookeeper::clients;

use crate::cluster::members::Exposure;
use crate::cluster::overview::Certificates;
use crate::datacenters::LinkTransport;
use crate::discovery::DnsConfig;
use crate::{auth, zookeeper};

#[derive(Clone, Debug)]
pub struct Config {
    pub txn_operations_max: usize,
    pub request_bytes_max: usize,
    pub quota_bytes: u64,
    pub progress_interval: Duration,
    /// The size of one piece of a streamed range.
    pub range_piece_bytes: usize,
    /// The memory budget for all requests that have arrived only in part.
    pub arriving_bytes_max: usize,
    /// The memory budget for all responses that their clients have yet to read.
    pub unsent_bytes_max: usize,
    pub txn_read_bytes_max: usize,
    /// The memory budget for converting responses to JSON.
    pub conversion_bytes_max: usize,
    pub state_limits: StateLimits,
    pub watch: watch::Limits,
    pub znode_clients: clients::Limits,
    /// A tree of znodes up to this size has its data in memory.
    pub small_tree_bytes_max: u64,
    /// How much history auto-compaction keeps. With `None`, history stays until a client compacts it.
    pub retention: Option<Retention>,
    /// If `retention` is `None`: how much history is kept once the cluster has hosts and their churn nears the quota.
    pub retention_with_hosts: Option<Duration>,
    /// How often the leader compares the members' data.
    pub comparison_interval: Option<Duration>,
    pub auth: auth::Config,
    pub zookeeper: zookeeper::Config,
    pub certificates: Option<Arc<dyn Certificates>>,
    pub exposure: Exposure,
    pub dns: Option<DnsConfig>,
    /// Whether the member has a port for Consul's API, and so is a node of the catalog.
    pub serves_consul: bool,
    /// How the member reaches linked clusters. Without it, it follows none.
    pub link_transport: Option<Arc<dyn LinkTransport>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            txn_operations_max: 128,
            request_bytes_max: 1536 << 10,
            quota_bytes: 2 << 30,
            progress_interval: Duration::from_secs(600),
            range_piece_bytes: 1 << 20,
            arriving_bytes_max: Budgets::FULL.arriving_bytes(0),
            unsent_bytes_max: Budgets::FULL.unsent_bytes(),
            txn_read_bytes_max: Budgets::FULL.txn_read_bytes(),
            conversion_bytes_max: Budgets::FULL.conversion_bytes(),
            state_limits: StateLimits::NONE,
            watch: Default::default(),
            znode_clients: Default::default(),
            small_tree_bytes_max: 8 << 20,
            retention: None,
            retention_with_hosts: Some(Duration::from_secs(3600)),
            comparison_interval: Some(Duration::from_secs(60)),
            auth: Default::default(),
            zookeeper: Default::default(),
            certificates: None,
            exposure: Exposure::default(),
            dns: None,
            serves_consul: false,
            link_transport: None,
        }
    }
}

impl Config {
    pub fn fit(&mut self, budgets: Budgets) {
        self.arriving_bytes_max = budgets.arriving_bytes(self.request_bytes_max);
        self.unsent_bytes_max = budgets.unsent_bytes();
        self.txn_read_bytes_max = budgets.txn_read_bytes();
        self.conversion_bytes_max = budgets.conversion_bytes();
        self.state_limits = budgets.state();
        self.watch = watch::Limits::for_member(budgets);
        self.znode_clients = clients::Limits::for_member(budgets);
    }
}
