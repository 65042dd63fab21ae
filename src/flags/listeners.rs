//! The flags that say where a member listens, and how it treats connections.

use std::net::SocketAddr;
use std::time::Duration;

use clap::Args;
use quorate_host::listener::{ListenerSettings, STREAMS_PER_CONNECTION_MAX};
use quorate_host::peers;
use quorate_log::url::Url;
use quorate_node::discovery::DnsConfig;
use quorate_state::discovery::dns::{DEFAULT_DOMAIN, Domain};

use super::values::{List, duration, socket_address};
use crate::http;
use crate::member::NetworkConfig;
use crate::server::PeerConfig;

#[derive(Args)]
#[command(next_help_heading = "Listeners")]
pub struct ListenerFlags {
    /// Where to listen for clients
    #[arg(long, value_name = "URLS", default_value = "http://localhost:2379")]
    listen_client_urls: List<Url>,
    /// Serve clients' HTTP requests here, and only gRPC at --listen-client-urls
    #[arg(long, value_name = "URLS")]
    listen_client_http_urls: Option<List<Url>>,
    /// Where to listen for other members
    #[arg(long, value_name = "URLS", default_value = "http://localhost:2380")]
    listen_peer_urls: List<Url>,
    /// Further places that serve only metrics and health checks
    #[arg(long, value_name = "URLS")]
    listen_metrics_urls: Option<List<Url>>,
    /// Serve Consul's HTTP API here, as the node --name. With https, it has the TLS of the client ports
    #[arg(long, value_name = "URLS")]
    listen_consul_urls: Option<List<Url>>,
    /// Answer DNS queries for services here, over UDP and TCP. Whoever reaches the port can read the registry
    #[arg(long, value_name = "HOST:PORT", value_parser = socket_address)]
    listen_dns: Option<SocketAddr>,
    /// The domain of those names
    #[arg(long, value_name = "DOMAIN", default_value = DEFAULT_DOMAIN)]
    dns_domain: Domain,
    /// Without a quorum, answer DNS queries from the last known state for this long, and then fail them [default: 15s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    dns_max_stale: Option<Duration>,
    #[command(flatten)]
    connections: ConnectionFlags,
    /// Drop a connection from a member that stalls for this long; at least 5s
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration)]
    raft_read_timeout: Duration,
    /// Drop a connection to a member that stalls for this long; at least 5s
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration)]
    raft_write_timeout: Duration,
    /// Set SO_REUSEPORT, so that another process can hold the same ports
    #[arg(long)]
    socket_reuse_port: bool,
    #[command(flatten)]
    browsers: BrowserFlags,
    /// Serve the API as JSON under /v3/
    #[arg(long, default_value = "true")]
    enable_grpc_gateway: bool,
    /// Serve the web console under /ui, if the API is served as JSON
    #[arg(long, default_value = "true")]
    enable_console: bool,
    /// Serve a CPU profile under /debug/pprof/
    #[arg(long)]
    enable_pprof: bool,
}

impl ListenerFlags {
    /// Builds the network settings without TLS, which `SecurityFlags::apply` adds later.
    pub fn to_config(&self) -> Result<NetworkConfig, String> {
        if self.listen_client_urls.is_empty() || self.listen_peer_urls.is_empty() {
            return Err("--listen-client-urls and --listen-peer-urls each need a URL".to_owned());
        }
        Ok(NetworkConfig {
            client_http_urls: self.listen_client_http_urls.as_deref().unwrap_or_default().to_vec(),
            metrics_urls: self.listen_metrics_urls.as_deref().unwrap_or_default().to_vec(),
            consul_urls: self.listen_consul_urls.as_deref().unwrap_or_default().to_vec(),
            dns: self.listen_dns.map(|address| DnsConfig {
                address,
                domain: self.dns_domain.clone(),
                stale_max: self.dns_max_stale.unwrap_or(quorate_node::discovery::STALE_MAX_DEFAULT),
            }),
            client_tuning: self.connections.to_tuning(),
            peers: PeerConfig {
                read_timeout: self.raft_read_timeout.max(peers::SILENCE_MAX),
                write_timeout: self.raft_write_timeout.max(peers::SILENCE_MAX),
                reuse_port: self.socket_reuse_port,
                ..PeerConfig::plain(self.listen_peer_urls.to_vec())
            },
            http: http::Settings {
                gateway: self.enable_grpc_gateway,
                console: self.enable_console,
                pprof: self.enable_pprof,
                ..self.browsers.to_settings()?
            },
            ..NetworkConfig::plain(self.listen_client_urls.to_vec(), self.listen_peer_urls.to_vec())
        })
    }
}

#[derive(Args)]
pub struct BrowserFlags {
    /// The origins whose web pages may send requests, or * [default: none]
    #[arg(long, value_name = "ORIGINS")]
    cors: Option<List<String>>,
    /// The only names by which HTTP requests may address a client port that has no TLS, or *
    #[arg(long, value_name = "HOSTS")]
    host_whitelist: Option<List<String>>,
}

impl BrowserFlags {
    pub fn to_settings(&self) -> Result<http::Settings, String> {
        let [cors, host_whitelist] =
            [&self.cors, &self.host_whitelist].map(|list| list.as_deref().unwrap_or_default().to_vec());
        if let Some(origin) = cors.iter().find(|origin| *origin != "*" && !origin.contains("://")) {
            return Err(format!("in --cors, {origin:?} is not an origin such as https://host:port"));
        }
        Ok(http::Settings { cors, host_whitelist, ..http::Settings::default() })
    }
}

#[derive(Args)]
pub struct ConnectionFlags {
    /// The most calls under way on one connection; larger numbers count as the default
    #[arg(long, value_name = "COUNT", default_value_t = STREAMS_PER_CONNECTION_MAX)]
    max_concurrent_streams: u32,
    /// Ping a client that has been silent for this long; 0 for never
    #[arg(long, value_name = "DURATION", default_value = "2h", value_parser = duration)]
    grpc_keepalive_interval: Duration,
    /// Drop a client that leaves a ping unanswered for this long; 0 for no pings
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = duration)]
    grpc_keepalive_timeout: Duration,
    /// End a call whose client sends nothing more of its request, or takes nothing more of its response, for this long
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = stall_timeout)]
    client_stall_timeout: Duration,
}

fn stall_timeout(text: &str) -> Result<Duration, String> {
    let (timeout, allowed) = (duration(text)?, Duration::from_secs(1)..=Duration::from_secs(24 * 3600));
    if allowed.contains(&timeout) { Ok(timeout) } else { Err("give from 1s to 24h".to_owned()) }
}

impl ConnectionFlags {
    pub fn to_tuning(&self) -> ListenerSettings {
        let pings = !self.grpc_keepalive_interval.is_zero() && !self.grpc_keepalive_timeout.is_zero();
        ListenerSettings {
            ping_interval: pings.then_some(self.grpc_keepalive_interval),
            ping_timeout: self.grpc_keepalive_timeout,
            streams_max: match self.max_concurrent_streams {
                0 => STREAMS_PER_CONNECTION_MAX,
                count => count.min(STREAMS_PER_CONNECTION_MAX),
            },
            stall_timeout: self.client_stall_timeout,
            ..ListenerSettings::default()
        }
    }
}
