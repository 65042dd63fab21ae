//! The four-letter words, in the forms that monitoring tools parse.

use std::time::Duration;

use quorate_log::MemberId;

use super::Znodes;
use super::clients::{Clients, Connection};
use crate::section::Section;

/// The version reported. It begins with a ZooKeeper release, since clients choose their features by it.
const VERSION: &str = concat!("3.8.0-quorate-", env!("CARGO_PKG_VERSION"), ", built on 1970-01-01 00:00 UTC");
const NOT_SERVING: &str = "This ZooKeeper instance is not currently serving requests\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FourLetterWord {
    Ruok,
    Isro,
    Envi,
    Conf,
    Srvr,
    Stat,
    Mntr,
}

/// A member's role, in ZooKeeper's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Standalone,
    Leader,
    Follower,
}

/// Counts of the other members that a leader has heard from recently.
#[derive(Clone, Copy, Debug, Default)]
pub struct Followers {
    pub voters: usize,
    /// The voters whose logs are known to match the leader's.
    pub synced: usize,
    pub learners: usize,
}

/// What the four-letter words report about the member itself.
pub struct Facts<'a> {
    pub id: MemberId,
    pub name: &'a str,
    /// The member's role, or `None` while it accepts no connections.
    pub mode: Option<Mode>,
    pub followers: Followers,
    pub port: u16,
    pub timeout_min: Duration,
    pub timeout_max: Duration,
    pub uptime: Duration,
}

impl FourLetterWord {
    pub fn parse(first_bytes: &[u8]) -> Option<Self> {
        Some(match first_bytes.first_chunk()? {
            b"ruok" => Self::Ruok,
            b"isro" => Self::Isro,
            b"envi" => Self::Envi,
            b"conf" => Self::Conf,
            b"srvr" => Self::Srvr,
            b"stat" => Self::Stat,
            b"mntr" => Self::Mntr,
            _ => return None,
        })
    }

    pub fn answer(self, facts: &Facts, znodes: &Znodes, clients: &Clients) -> String {
        match (self, facts.mode) {
            (Self::Ruok, _) => "imok".to_owned(),
            (Self::Isro, mode) => if mode.is_some() { "rw" } else { "null" }.to_owned(),
            (Self::Envi, _) => {
                format!("Environment:\nzookeeper.version={VERSION}\nhost.name={}\n", facts.name.escape_debug())
            }
            (_, None) => NOT_SERVING.to_owned(),
            (Self::Conf, _) => format!(
                "clientPort={}\ntickTime={}\nmaxClientCnxns=0\nminSessionTimeout={}\nmaxSessionTimeout={}\nserverId={}\n",
                facts.port,
                facts.timeout_min.as_millis() / 2,
                facts.timeout_min.as_millis(),
                facts.timeout_max.as_millis(),
                // Halved, since tools parse the id as a signed number.
                facts.id.0 >> 1,
            ),
            (Self::Srvr, Some(mode)) => summary(mode, "", znodes, clients),
            (Self::Stat, Some(mode)) => {
                let lines: String = clients.connections().values().map(describe).collect();
                summary(mode, &format!("Clients:\n{lines}\n"), znodes, clients)
            }
            (Self::Mntr, Some(mode)) => measures(mode, facts, znodes, clients),
        }
    }
}

impl Mode {
    fn name(self) -> &'static str {
        match self {
            Self::Standalone => "standalone",
            Self::Leader => "leader",
            Self::Follower => "follower",
        }
    }
}

fn describe(connection: &Connection) -> String {
    let address = connection.address.map_or_else(|| "local".to_owned(), |address| address.to_string());
    format!(" /{address}[1](queued={},recved={},sent={})\n", connection.queued(), connection.received, connection.sent)
}

/// The minimum, mean and maximum latency, in milliseconds.
fn latencies(clients: &Clients) -> (u128, String, u128) {
    let traffic = clients.traffic();
    let mean = traffic.latency_sum.as_secs_f64() * 1000.0 / traffic.replies.max(1) as f64;
    (traffic.latency_min.unwrap_or_default().as_millis(), format!("{mean:.4}"), traffic.latency_max.as_millis())
}

fn outstanding(clients: &Clients) -> usize {
    clients.connections().values().map(Connection::queued).sum()
}

/// The number of znodes. As in ZooKeeper, the root counts twice.
fn node_count(znodes: &Znodes) -> usize {
    znodes.tree().count() + 1
}

fn summary(mode: Mode, listing: &str, znodes: &Znodes, clients: &Clients) -> String {
    let (traffic, (least, mean, most)) = (clients.traffic(), latencies(clients));
    format!(
        "Zookeeper version: {VERSION}\n{listing}Latency min/avg/max: {least}/{mean}/{most}\nReceived: {}\nSent: {}\n\
         Connections: {}\nOutstanding: {}\nZxid: {:#x}\nMode: {}\nNode count: {}\n",
        traffic.received,
        traffic.sent,
        clients.connections().len(),
        outstanding(clients),
        znodes.zxid(),
        mode.name(),
        node_count(znodes),
    )
}

fn measures(mode: Mode, facts: &Facts, znodes: &Znodes, clients: &Clients) -> String {
    let (traffic, (least, mean, most)) = (clients.traffic(), latencies(clients));
    let ephemerals: usize = znodes.sessions().values().map(|session| session.ephemerals.len()).sum();
    let measures: [(&str, &dyn std::fmt::Display); 15] = [
        ("version", &VERSION),
        ("server_state", &mode.name()),
        ("avg_latency", &mean),
        ("max_latency", &most),
        ("min_latency", &least),
        ("packets_received", &traffic.received),
        ("packets_sent", &traffic.sent),
        ("num_alive_connections", &clients.connections().len()),
        ("outstanding_requests", &outstanding(clients)),
        ("znode_count", &node_count(znodes)),
        ("watch_count", &clients.watch_count()),
        ("ephemerals_count", &ephemerals),
        ("approximate_data_size", &znodes.size_bytes()),
        ("global_sessions", &znodes.sessions().len()),
        ("uptime", &facts.uptime.as_millis()),
    ];
    let Followers { voters, synced, learners } = facts.followers;
    // Solr compares the follower counts with the servers that it can use, so they exclude Raft learners. ZooKeeper's
    // "learners" covers both kinds.
    let of_leader: [(&str, &dyn std::fmt::Display); 3] =
        [("followers", &voters), ("synced_followers", &synced), ("learners", &(voters + learners))];
    let all = measures.iter().chain(of_leader.iter().filter(|_| mode == Mode::Leader));
    all.map(|(name, value)| format!("zk_{name}\t{value}\n")).collect()
}
