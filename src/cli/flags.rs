//! The server's flags. Names and defaults are etcd's.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::Failure;
use crate::adapters::url::Url;
use crate::api::ServerConfig;
use crate::core::membership::InitialCluster;
use crate::engine::config::{Founding, Limits, Timing};
use crate::{engine, node};

const ELECTION_TIMEOUT_MS_MAX: u64 = 50_000;
/// Well inside what a frame between members can carry.
const REQUEST_BYTES_MAX: u64 = 64 << 20;

#[derive(Args)]
#[command(next_help_heading = "Member")]
pub struct ServerFlags {
    /// This member's name
    #[arg(long, default_value = "default")]
    name: String,
    /// Where this member keeps its data [default: <name>.etcd]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Where to listen for clients
    #[arg(long, value_name = "URLS", value_delimiter = ',', default_value = "http://localhost:2379")]
    listen_client_urls: Vec<Url>,
    /// Where clients are told to find this member [default: where it listens]
    #[arg(long, value_name = "URLS", value_delimiter = ',')]
    advertise_client_urls: Vec<Url>,
    /// Where to listen for other members
    #[arg(long, value_name = "URLS", value_delimiter = ',', default_value = "http://localhost:2380")]
    listen_peer_urls: Vec<Url>,
    /// Where other members find this one [default: where it listens]
    #[arg(long, value_name = "URLS", value_delimiter = ',')]
    initial_advertise_peer_urls: Vec<Url>,
    /// The founding members, as name=peer-url,... [default: this member alone]
    #[arg(long, value_name = "MEMBERS")]
    initial_cluster: Option<String>,
    /// Whether an empty data folder founds the cluster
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
    #[arg(long, value_name = "COUNT", default_value_t = node::Config::default().txn_operations_max)]
    max_txn_ops: usize,
    /// The largest write
    #[arg(long, value_name = "BYTES", default_value_t = node::Config::default().request_bytes_max as u64)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=REQUEST_BYTES_MAX))]
    max_request_bytes: u64,
    /// The size at which puts are refused: 0 means 2 GiB, and a negative number no limit
    #[arg(long, value_name = "BYTES", default_value_t = 0, allow_negative_numbers = true)]
    quota_backend_bytes: i64,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum ClusterState {
    New,
    Existing,
}

impl ServerFlags {
    pub fn into_config(self) -> Result<ServerConfig, Failure> {
        let peer_urls = advertised(&self.initial_advertise_peer_urls, &self.listen_peer_urls);
        let defaults = (node::Config::default(), Limits::default());
        let quota_bytes = match self.quota_backend_bytes {
            0 => defaults.0.quota_bytes,
            bytes => u64::try_from(bytes).unwrap_or(u64::MAX),
        };
        let snapshot_commands =
            if self.snapshot_count == 0 { defaults.1.snapshot_commands } else { self.snapshot_count };
        Ok(ServerConfig {
            engine: engine::config::Config {
                name: self.name.clone(),
                client_urls: advertised(&self.advertise_client_urls, &self.listen_client_urls),
                founding: self.founding(&peer_urls),
                peer_urls,
                timing: self.timing()?,
                limits: Limits { snapshot_commands, ..defaults.1 },
            },
            node: node::Config {
                txn_operations_max: self.max_txn_ops,
                request_bytes_max: self.max_request_bytes as usize,
                quota_bytes,
                ..defaults.0
            },
            data_dir: self.data_dir.unwrap_or_else(|| format!("{}.etcd", self.name).into()),
            listen_client_urls: self.listen_client_urls,
            listen_peer_urls: self.listen_peer_urls,
        })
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

    /// The reason matters only if the data folder turns out to be empty: a member that has data ignores these flags.
    fn founding(&self, peer_urls: &[String]) -> Result<Founding, String> {
        if self.initial_cluster_state == ClusterState::Existing {
            return Err("--initial-cluster-state is \"existing\"; point --data-dir at this member's data".to_owned());
        }
        let members = match self.initial_cluster.as_deref().filter(|members| !members.trim().is_empty()) {
            Some(members) => members.split(',').filter(|pair| !pair.trim().is_empty()).map(parse_member).collect(),
            None => Ok(peer_urls.iter().map(|url| (self.name.clone(), url.clone())).collect::<Vec<_>>()),
        };
        let cluster = InitialCluster::new(&self.initial_cluster_token, members?);
        let cluster = cluster.map_err(|shared| format!("in --initial-cluster, {shared}"))?;
        let seat = cluster.seat(&self.name);
        let seat =
            seat.ok_or_else(|| format!("--initial-cluster has no member named {:?}; check --name", self.name))?;
        if !self.initial_advertise_peer_urls.is_empty() && !same_places(&seat.peer_urls, peer_urls) {
            return Err(format!(
                "--initial-cluster gives this member {} but --initial-advertise-peer-urls gives {}; make them agree",
                seat.peer_urls.join(","),
                peer_urls.join(","),
            ));
        }
        Ok(Founding { cluster_id: cluster.cluster_id(), seat, membership: cluster.membership() })
    }
}

fn parse_member(pair: &str) -> Result<(String, String), String> {
    let (name, url) = pair.split_once('=').ok_or_else(|| format!("in --initial-cluster, {pair:?} is not name=url"))?;
    let url = url.parse::<Url>().map_err(|bad| format!("in --initial-cluster, {bad}"))?;
    Ok((name.trim().to_owned(), url.to_string()))
}

/// Whether each URL of either list is in the other, as written or once resolved.
fn same_places(these: &[String], those: &[String]) -> bool {
    let same = |a: &String, b: &String| {
        let addresses = |url: &String| url.parse::<Url>().map(|url| url.resolve()).unwrap_or_default();
        a == b || addresses(a).iter().any(|address| addresses(b).contains(address))
    };
    let covers = |all: &[String], some: &[String]| some.iter().all(|url| all.iter().any(|other| same(url, other)));
    covers(these, those) && covers(those, these)
}

/// "Every address" is no place to connect to, so it is advertised as `localhost`.
fn advertised(given: &[Url], listening: &[Url]) -> Vec<String> {
    let reachable = |url: &Url| match url.host.as_str() {
        "0.0.0.0" | "[::]" => Url { host: "localhost".to_owned(), ..url.clone() }.to_string(),
        _ => url.to_string(),
    };
    if given.is_empty() {
        listening.iter().map(reachable).collect()
    } else {
        given.iter().map(Url::to_string).collect()
    }
}
