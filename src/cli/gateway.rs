//! `quorate gateway start`. Its flags are those of etcd's gateway.

use std::net::{SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use quorate::flags::log::LogFlags;
use quorate::flags::{Failure, List, duration};
use quorate::gateway::{GatewayConfig, serve};
use quorate_host::listener::raise_descriptor_limit;
use quorate_host::net::resolve::resolve;
use quorate_host::tls::{ClientTlsSettings, Trust};
use quorate_log::bootstrap::srv::Peer;
use quorate_log::url::Url;
use quorate_state::gateway::{Endpoint, Endpoints};
use tracing::warn;

use super::connection::srv::SrvFlags;
use super::process;
use super::process::systemd;

#[derive(Subcommand)]
pub enum Gateway {
    /// Serve until stopped
    #[command(args_override_self = true)]
    Start(Start),
}

#[derive(Args)]
pub struct Start {
    /// Where to listen for clients
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:23790")]
    listen_addr: String,
    /// The members, which take connections in turn
    #[arg(long, value_name = "URLS", default_value = "127.0.0.1:2379")]
    endpoints: Vec<List<quorate_log::url::Endpoint>>,
    #[command(flatten)]
    srv: SrvFlags,
    /// Allow SRV records that lead to a port without TLS, and check no certificate
    #[arg(long)]
    insecure_discovery: bool,
    /// Use only those members in the SRV records that have a certificate from one of these CAs
    #[arg(long, value_name = "FILE")]
    trusted_ca_file: Option<String>,
    /// How long a member that has failed is tried only after all the others
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration)]
    retry_delay: Duration,
    #[command(flatten)]
    log: LogFlags,
}

impl Gateway {
    pub async fn run(self) -> Result<(), Failure> {
        let Self::Start(start) = self;
        start.log.start()?;
        let config = start.into_config().await?;
        raise_descriptor_limit();
        Ok(serve(config, || systemd::notify("READY=1"), process::stop_signal()?).await?)
    }
}

impl Start {
    async fn into_config(self) -> Result<GatewayConfig, Failure> {
        let every_address = if self.listen_addr.starts_with(':') { "0.0.0.0" } else { "" };
        let listen = format!("{every_address}{}", self.listen_addr).parse::<quorate_log::url::Endpoint>();
        let url = Url { tls: false, ..listen.map_err(|bad| format!("--listen-addr: {bad}"))?.url(false)? };

        // Clients check the members' certificates themselves, so a record may point outside the domain.
        let records = self.srv.records(false, self.insecure_discovery).await?;
        let mut ca_file = self.trusted_ca_file.filter(|file| !file.is_empty()).map(PathBuf::from);
        if ca_file.take_if(|_| records.is_none() || self.insecure_discovery).is_some() {
            warn!("--trusted-ca-file has no effect without --discovery-srv, or with --insecure-discovery");
        }
        let found = |Peer { host, port, priority, weight, .. }| {
            Ok(Endpoint { url: Url { tls: ca_file.is_some(), ..Url::http(host, port) }, priority, weight })
        };
        let given = |endpoint: &quorate_log::url::Endpoint| {
            endpoint.url(false).map(|url| Endpoint { url: Url { tls: false, ..url }, priority: 0, weight: 0 })
        };
        let endpoints: Vec<_> = match records {
            Some(records) => records.into_iter().map(found).collect::<Result<_, String>>()?,
            None => self.endpoints.iter().flat_map(|list| list.iter()).map(given).collect::<Result<_, _>>()?,
        };
        if endpoints.is_empty() {
            return Err("--endpoints names no member".into());
        } else if let Some(own) = endpoints.iter().find(|endpoint| leads_to(&endpoint.url, &url)) {
            return Err(format!("the endpoint {} is this gateway's own --listen-addr", own.url.location).into());
        }
        let tls =
            ClientTlsSettings { trust: ca_file.map_or(Trust::Anyone, Trust::CaFile), ..ClientTlsSettings::default() };
        Ok(GatewayConfig { url, endpoints: Endpoints::new(endpoints, self.retry_delay), tls })
    }
}

/// Whether `endpoint` is the gateway's own address. It would connect to itself until it ran out of descriptors.
fn leads_to(endpoint: &Url, listening: &Url) -> bool {
    let is_local = |address: &SocketAddr| UdpSocket::bind((address.ip(), 0)).is_ok();
    let reaches = |target: &SocketAddr, own: &SocketAddr| {
        let is_same_host = target.ip() == own.ip()
            || (target.ip().is_unspecified() && own.ip().is_loopback())
            || (own.ip().is_unspecified() && is_local(target));
        target.port() == own.port() && is_same_host
    };
    let own = resolve(listening);
    endpoint.location == listening.location
        || resolve(endpoint).iter().any(|target| own.iter().any(|own| reaches(target, own)))
}
