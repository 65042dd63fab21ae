//! `quorate grpc-proxy start`. Its flags are those of etcd's proxy.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use quorate::client::{Client, ClientBuilder};
use quorate::flags::log::LogFlags;
use quorate::flags::{ConnectionFlags, Failure, List, Notes, ProtocolFlags, duration, key_pair};
use quorate::proxy::{ProxyConfig, ProxyRegistration, serve};
use quorate_host::listener::raise_descriptor_limit;
use quorate_host::memory;
use quorate_host::tls::{ClientRules, Identity, SelfSigned, ServerTlsSettings};
use quorate_log::url::{Endpoint, Url};
use quorate_remote::proxy::Config;
use quorate_state::proxy::registered_proxies::RegisteredProxy;
use quorate_state::proxy::rewrite::Rewrite;

use super::connection::endpoints::LoginFlags;
use super::connection::srv::SrvFlags;
use super::connection::tls::ClientTlsFlags;
use super::process;
use super::process::systemd;

/// How long a call waits for some member to answer the client's initial request.
const ROUTING_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Subcommand)]
pub enum GrpcProxy {
    /// Serve until stopped
    #[command(args_override_self = true)]
    Start(Start),
}

#[derive(Args)]
pub struct Start {
    /// Where to listen for clients
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:23790")]
    listen_addr: String,
    /// A further place that serves only metrics and health checks
    #[arg(long, value_name = "URL")]
    metrics_addr: Option<Endpoint>,
    /// Where clients are told to find this proxy; if empty, they are told the cluster's members [default: --listen-addr]
    #[arg(long, value_name = "URL")]
    advertise_client_url: Option<String>,
    /// Register under this key, and list the proxies there as the members
    #[arg(long, value_name = "KEY", default_value = "")]
    resolver_prefix: String,
    /// How long it stays registered if it dies
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    resolver_ttl: u32,
    /// Put this in front of every key
    #[arg(long, value_name = "PREFIX", default_value = "")]
    namespace: String,
    /// Make serializable reads linearizable, so that none goes back in time
    #[arg(long)]
    experimental_serializable_ordering: bool,
    #[arg(long, hide = true, default_value = "")]
    experimental_leasing_prefix: String,
    /// The largest request
    #[arg(long, value_name = "BYTES", default_value_t = 1536 << 10)]
    max_send_bytes: usize,
    /// The largest response
    #[arg(long, value_name = "BYTES", default_value_t = i32::MAX as usize)]
    max_recv_bytes: usize,
    #[command(flatten)]
    connections: ConnectionFlags,
    #[arg(long, hide = true, value_parser = duration)]
    grpc_keepalive_min_time: Option<Duration>,
    /// Serve a CPU profile under /debug/pprof/
    #[arg(long)]
    enable_pprof: bool,
    /// The same as --log-level debug
    #[arg(long)]
    debug: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten, next_help_heading = "Login, for registering only")]
    login: LoginFlags,
    #[command(flatten)]
    tls: PortTlsFlags,
    #[command(flatten)]
    log: LogFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Towards the cluster")]
struct ClusterFlags {
    /// The members to try, in order
    #[arg(long, value_name = "URLS", default_value = "127.0.0.1:2379")]
    endpoints: Vec<List<String>>,
    /// Learn the other members this often; 0 for never
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = duration)]
    endpoints_auto_sync_interval: Duration,
    #[command(flatten)]
    srv: SrvFlags,
    /// Allow SRV records that lead to a port without TLS
    #[arg(long)]
    insecure_discovery: bool,
    /// Ping a member that has been silent for this long; at least 6s
    #[arg(long, value_name = "DURATION", default_value = "6s", value_parser = duration)]
    dial_keepalive_time: Duration,
    /// Leave a member that does not answer a ping in this time
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration)]
    dial_keepalive_timeout: Duration,
    #[arg(long, hide = true)]
    permit_without_stream: bool,
    #[command(flatten)]
    tls: ClientTlsFlags,
}

#[derive(Args)]
#[command(next_help_heading = "TLS towards clients")]
struct PortTlsFlags {
    /// The certificate shown to clients
    #[arg(long, value_name = "FILE")]
    cert_file: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Clients have to show a certificate from one of these CAs
    #[arg(long, value_name = "FILE")]
    trusted_ca_file: Option<PathBuf>,
    /// Refuse the client certificates on this revocation list
    #[arg(long, value_name = "FILE", requires = "trusted_ca_file")]
    client_crl_file: Option<PathBuf>,
    /// Show clients a self-signed certificate
    #[arg(long)]
    auto_tls: bool,
    /// Where that is kept
    #[arg(long, value_name = "FOLDER", default_value = "default.proxy")]
    data_dir: PathBuf,
    /// How long it lasts
    #[arg(long, value_name = "YEARS", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    self_signed_cert_validity: u8,
    /// The cipher suites to allow, by their IANA names [default: all on offer]
    #[arg(long, value_name = "SUITES", default_value = "")]
    listen_cipher_suites: List<String>,
    #[command(flatten)]
    protocols: ProtocolFlags,
}

impl GrpcProxy {
    pub async fn run(self) -> Result<(), Failure> {
        let (Self::Start(start), mut notes) = (self, Notes::default());
        start.log.clone().with_debug(start.debug).start()?;
        let config = start.into_config(&mut notes).await?;
        notes.log();
        raise_descriptor_limit();
        Ok(serve(config, || systemd::notify("READY=1"), process::stop_signal()?).await?)
    }
}

impl Start {
    async fn into_config(self, notes: &mut Notes) -> Result<ProxyConfig, Failure> {
        if !self.experimental_leasing_prefix.is_empty() {
            return Err(
                "--experimental-leasing-prefix is refused: this proxy keeps no copies of keys, and its writes \
                would not revoke the copies in etcd's proxies"
                    .into(),
            );
        }
        if self.grpc_keepalive_min_time.is_some() {
            notes.inform("--grpc-keepalive-min-time has no meaning here: clients may ping as often as they like");
        }
        let every_address = if self.listen_addr.starts_with(':') { "0.0.0.0" } else { "" };
        let listen = format!("{every_address}{}", self.listen_addr).parse::<Endpoint>();
        let listen = listen.map_err(|bad| format!("--listen-addr: {bad}"))?;
        let tls = self.tls.accepting(&listen.url(false)?, notes)?;
        let (url, metrics_url) = (listen.url(tls.is_some())?, self.metrics_addr.map(|at| at.url(false)).transpose()?);
        if self.advertise_client_url.is_none() && !self.resolver_prefix.is_empty() && url != url.reachable() {
            return Err(
                "--listen-addr names every address, so --advertise-client-url has to say which to register".into()
            );
        }
        let advertised = self.advertise_client_url.unwrap_or_else(|| url.reachable().location.to_string());
        let advertised = Some(advertised.trim()).filter(|url| !url.is_empty());
        advertised.map(str::parse::<Endpoint>).transpose().map_err(|bad| format!("--advertise-client-url: {bad}"))?;

        let builder = self.cluster.builder(notes).await?;
        let registration = match (self.resolver_prefix.as_str(), self.resolver_ttl, advertised) {
            ("", 0, _) => None,
            ("", _, _) => return Err("--resolver-ttl needs --resolver-prefix".into()),
            (_, 0, _) => return Err("--resolver-prefix needs a --resolver-ttl above zero".into()),
            (_, _, None) => return Err("--resolver-prefix needs an --advertise-client-url to register".into()),
            (prefix, ttl, Some(_)) => {
                let client = self.login.apply(builder.clone())?.build()?;
                Some(ProxyRegistration { client, prefix: prefix.to_owned(), ttl: Duration::from_secs(ttl.into()) })
            }
        };
        if registration.is_none() && self.login.is_given() {
            notes.inform("--user has no effect without --resolver-prefix: calls are passed on as their callers");
        }
        let budgets = memory::budgets();
        let proxy = Config {
            rewrite: Rewrite {
                namespace: self.namespace.into(),
                orders_reads: self.experimental_serializable_ordering,
            },
            advertised: advertised.map(|url| RegisteredProxy { name: process::host_name(), url: url.to_owned() }),
            response_bytes_max: self.max_recv_bytes,
            watch_limits: quorate_state::watch::Limits::for_proxy(budgets),
        };
        let (tuning, request_bytes_max, pprof) = (self.connections.to_tuning(), self.max_send_bytes, self.enable_pprof);
        Ok(ProxyConfig {
            url,
            metrics_url,
            tls,
            tuning,
            request_bytes_max,
            pprof,
            client: builder.reading_at_most(budgets.proxy_reading_bytes()).build()?,
            budgets,
            proxy,
            registration,
        })
    }
}

impl ClusterFlags {
    async fn builder(&self, notes: &mut Notes) -> Result<ClientBuilder, Failure> {
        if self.permit_without_stream {
            notes.inform("--permit-without-stream has no meaning here: a member is pinged while it has calls");
        }
        let endpoints = self.srv.endpoints(&self.endpoints, self.tls.has_own_trust(), self.insecure_discovery).await?;
        let mut builder = self.tls.apply(Client::builder(endpoints))?.timeout(ROUTING_TIMEOUT);
        if self.tls.has_identity() {
            builder = builder.tls(|tls| tls.forbids_common_name = true);
        }
        builder = builder.keepalive(self.dial_keepalive_time, self.dial_keepalive_timeout.max(Duration::from_secs(1)));
        Ok(match self.endpoints_auto_sync_interval {
            Duration::ZERO => builder.learn_members(false),
            interval => builder.learn_members_every(interval),
        })
    }
}

impl PortTlsFlags {
    fn accepting(self, url: &Url, notes: &mut Notes) -> Result<Option<ServerTlsSettings>, String> {
        let protocols = self.protocols.with_suites(&self.listen_cipher_suites, notes)?;
        let identity = match key_pair("", self.cert_file, self.key_file)? {
            Some(pair) => {
                if self.auto_tls {
                    notes.warn("--auto-tls has no effect, since --cert-file is given");
                }
                Identity::Given(pair)
            }
            None if self.auto_tls => Identity::SelfSigned(SelfSigned {
                folder: self.data_dir.join("fixtures/proxy"),
                hosts: vec![url.reachable().host_name().to_owned()],
                validity_years: self.self_signed_cert_validity,
            }),
            None if self.trusted_ca_file.is_none() => return Ok(None),
            None => {
                return Err("--trusted-ca-file needs TLS; give --cert-file and --key-file, or --auto-tls".to_owned());
            }
        };
        let clients = self.trusted_ca_file.map(|ca_file| ClientRules {
            ca_file,
            crl_file: self.client_crl_file,
            allowed_common_names: Vec::new(),
            allowed_hostnames: Vec::new(),
            check_origin: false,
            name_is_user: false,
        });
        Ok(Some(ServerTlsSettings { identity, clients, protocols }))
    }
}
