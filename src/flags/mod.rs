//! The server's flags. Names and defaults are etcd's.

mod bootstrap;
mod data_dir;
mod file;
mod foreign;
pub mod founders;
mod gates;
mod leniency;
mod listeners;
pub mod log;
mod policies;
mod security;
mod sources;
mod spelling;
mod values;
mod yaml;
mod zookeeper;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use quorate_engine::config::{Bootstrap, Limits, Timing};
use quorate_log::membership::DEFAULT_DATACENTER;
use quorate_log::url::Url;
use tracing::{info, warn};

pub use self::bootstrap::DnsServer;
use self::bootstrap::{BootstrapFlags, PendingBootstrap};
pub use self::file::text_of;
use self::listeners::ListenerFlags;
pub use self::listeners::{BrowserFlags, ConnectionFlags};
use self::log::LogFlags;
use self::policies::PolicyFlags;
use self::security::SecurityFlags;
pub use self::security::{ProtocolFlags, key_pair};
pub use self::sources::{allow_value, gather, gather_given};
pub use self::values::{List, datacenter, duration, seconds, socket_address, switch};
pub use self::zookeeper::ZkUrl;
use self::zookeeper::ZooKeeperFlags;
use crate::member::MemberConfig;

pub type Failure = Box<dyn std::error::Error + Send + Sync>;

const ELECTION_TIMEOUT_MS_MAX: u64 = 50_000;
/// The upper bound on `--max-request-bytes`, well below what a frame between members can carry.
const REQUEST_BYTES_MAX: u64 = 64 << 20;
/// etcd treats this value of `--initial-cluster` as unset, and configuration templates spell it out.
const DEFAULT_INITIAL_CLUSTER: &str = "default=http://localhost:2380";
const PROGRESS_INTERVAL_MIN: Duration = Duration::from_millis(100);

/// Returns the name of every known flag, including those that have no effect or are refused.
pub fn names() -> Vec<String> {
    let command = ServerFlags::augment_args(clap::Command::new("quorate"));
    let own = command.get_arguments().filter_map(|arg| arg.get_long().map(str::to_owned));
    own.chain(foreign::names().map(str::to_owned)).collect()
}

/// Remarks and warnings about the settings, held back until the settings have set up logging.
#[derive(Default)]
pub struct Notes {
    remarks: Vec<String>,
    warnings: Vec<String>,
}

impl Notes {
    pub fn inform(&mut self, remark: impl Into<String>) {
        self.remarks.push(remark.into());
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        self.warnings.push(warning.into());
    }

    pub fn log(self) {
        self.remarks.iter().for_each(|remark| info!("{remark}"));
        self.warnings.iter().for_each(|warning| warn!("{warning}"));
    }
}

#[derive(Args)]
#[command(next_help_heading = "Member")]
pub struct ServerFlags {
    /// Take the settings from this YAML file, in place of flags and variables
    #[arg(long = "config-file", value_name = "FILE")]
    _config_file: Option<PathBuf>,
    /// This member's name
    #[arg(long, default_value = "default")]
    name: String,
    /// The datacenter that it stands in
    #[arg(long, value_name = "NAME", default_value = DEFAULT_DATACENTER, value_parser = datacenter)]
    datacenter: String,
    /// Where this member keeps its data [default: <name>.etcd]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Where clients are told to find this member [default: where it listens]
    #[arg(long, value_name = "URLS")]
    advertise_client_urls: Option<List<Url>>,
    /// Where other members find this one [default: where it listens]
    #[arg(long, value_name = "URLS")]
    initial_advertise_peer_urls: Option<List<Url>>,
    /// The founding members, as name=peer-url,... [default: this member alone]
    #[arg(long, value_name = "MEMBERS")]
    initial_cluster: Option<String>,
    /// Whether an empty data folder founds the cluster, or joins one that has added this member
    #[arg(long, value_name = "STATE", default_value = "new")]
    initial_cluster_state: ClusterState,
    /// Tells apart clusters that are founded on the same URLs
    #[arg(long, value_name = "TOKEN", default_value = "etcd-cluster")]
    initial_cluster_token: String,
    /// Milliseconds between a leader's heartbeats
    #[arg(long, value_name = "MS", default_value_t = 100)]
    heartbeat_interval: u64,
    /// Milliseconds of silence before a follower calls an election
    #[arg(long, value_name = "MS", default_value_t = 1000)]
    election_timeout: u64,
    /// Writes between snapshots, if the log has also grown in proportion to the data
    #[arg(long, value_name = "COUNT", default_value_t = Limits::default().snapshot_commands)]
    snapshot_count: u64,
    /// The most operations in a transaction
    #[arg(long, value_name = "COUNT", default_value_t = quorate_node::Config::default().txn_operations_max)]
    max_txn_ops: usize,
    /// The largest write
    #[arg(long, value_name = "BYTES", default_value_t = quorate_node::Config::default().request_bytes_max as u64)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=REQUEST_BYTES_MAX))]
    max_request_bytes: u64,
    /// The size at which puts are refused: 0 means 2 GiB, and a negative number no limit
    #[arg(long, value_name = "BYTES", default_value_t = 0, allow_negative_numbers = true)]
    quota_backend_bytes: i64,
    /// How much of the log stays behind a snapshot, for followers that lag
    #[arg(long, value_name = "COUNT", default_value_t = Limits::default().catch_up_entries)]
    snapshot_catchup_entries: u64,
    /// How often an idle watch that asked for it is told the current revision; at least 100ms
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration)]
    watch_progress_notify_interval: Duration,
    #[command(flatten)]
    bootstrap: BootstrapFlags,
    #[command(flatten)]
    listeners: ListenerFlags,
    #[command(flatten)]
    security: SecurityFlags,
    #[command(flatten)]
    policies: PolicyFlags,
    #[command(flatten)]
    zookeeper: ZooKeeperFlags,
    #[command(flatten)]
    pub log: LogFlags,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum ClusterState {
    New,
    Existing,
}

impl ServerFlags {
    /// Builds the member's settings. If a `PendingBootstrap` is returned too, it must run before the member starts.
    pub fn into_config(self, notes: &mut Notes) -> Result<(MemberConfig, Option<PendingBootstrap>), Failure> {
        let data_dir = self.data_dir.clone().unwrap_or_else(|| format!("{}.etcd", self.name).into());
        let mut network = self.listeners.to_config()?;
        let zookeeper = self.zookeeper.apply(&mut network)?;
        self.security.clone().apply(&mut network, &data_dir, notes)?;
        let peer_urls = advertised(self.initial_advertise_peer_urls.as_deref(), &network.peers.urls);
        let defaults = (quorate_node::Config::default(), Limits::default());
        let quota_bytes = match self.quota_backend_bytes {
            0 => defaults.0.quota_bytes,
            bytes => u64::try_from(bytes).unwrap_or(u64::MAX),
        };
        let snapshot_commands =
            if self.snapshot_count == 0 { defaults.1.snapshot_commands } else { self.snapshot_count };
        let catch_up_entries = if self.snapshot_catchup_entries == 0 {
            defaults.1.catch_up_entries
        } else {
            self.snapshot_catchup_entries
        };
        let progress_interval = match self.watch_progress_notify_interval {
            Duration::ZERO => defaults.0.progress_interval,
            interval => interval.max(PROGRESS_INTERVAL_MIN),
        };
        let mut config = MemberConfig {
            engine: quorate_engine::config::Config {
                name: self.name.clone(),
                datacenter: self.datacenter.clone(),
                client_urls: advertised(self.advertise_client_urls.as_deref(), &network.client_urls),
                bootstrap: self.bootstrap(&peer_urls).unwrap_or_else(Bootstrap::Impossible),
                force_new_cluster: false,
                protocol: quorate_log::versions::PROTOCOL,
                member_rules: Default::default(),
                peer_urls,
                timing: self.timing()?,
                limits: Limits { snapshot_commands, catch_up_entries, ..defaults.1 },
            },
            node: quorate_node::Config {
                txn_operations_max: self.max_txn_ops,
                request_bytes_max: self.max_request_bytes as usize,
                quota_bytes,
                progress_interval,
                zookeeper,
                ..defaults.0
            },
            data_dir,
            wal_dir: None,
            network,
        };
        self.policies.apply(&mut config, notes)?;
        let pending_bootstrap = self.pending_bootstrap(&config.network, notes)?;
        Ok((config, pending_bootstrap))
    }

    fn timing(&self) -> Result<Timing, Failure> {
        let (heartbeat, election) = (self.heartbeat_interval, self.election_timeout);
        if heartbeat == 0 {
            return Err("--heartbeat-interval must be above 0".into());
        } else if election / 5 < heartbeat {
            return Err(format!(
                "--election-timeout ({election}) must be at least 5 times --heartbeat-interval ({heartbeat})"
            )
            .into());
        } else if election > ELECTION_TIMEOUT_MS_MAX {
            return Err(format!("--election-timeout ({election}) must be at most {ELECTION_TIMEOUT_MS_MAX}").into());
        }
        Ok(Timing {
            heartbeat: Duration::from_millis(heartbeat),
            election: Duration::from_millis(election),
            ..Timing::default()
        })
    }

    /// Decides how a new member founds or joins its cluster. An error matters only if the data folder turns out to be
    /// empty, since a member that has data ignores these flags.
    fn bootstrap(&self, peer_urls: &[String]) -> Result<Bootstrap, String> {
        let is_renamed = self.name != "default" && self.initial_cluster_state == ClusterState::New;
        let listed = self.initial_cluster.as_deref().filter(|list| !(is_renamed && *list == DEFAULT_INITIAL_CLUSTER));
        let members = founders::listed(listed, &self.name, peer_urls)?;
        if self.initial_cluster_state == ClusterState::Existing {
            return Ok(founders::join(members, &self.name, peer_urls));
        }
        let advertised = self.initial_advertise_peer_urls.as_ref().map(|_| peer_urls);
        founders::initial_cluster_with_member(members, &self.initial_cluster_token, &self.name, advertised)
            .map(founders::found)
    }
}

fn advertised(given: Option<&[Url]>, listening: &[Url]) -> Vec<String> {
    match given {
        Some(given @ [_, ..]) => given.iter().map(Url::to_string).collect(),
        _ => listening.iter().map(|url| url.reachable().to_string()).collect(),
    }
}
