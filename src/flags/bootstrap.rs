//! The bootstrap flags, by which founding members find each other without `--initial-cluster`.

use std::net::{AddrParseError, IpAddr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::Args;
use quorate_engine::config::Bootstrap;
use quorate_host::tls::{ClientTlsSettings, Connector, KeyPair, Trust};
use quorate_log::bootstrap::srv::Service;
use quorate_log::url::{Endpoint, Url};
use tracing::info;

use super::values::{List, duration};
use super::{ClusterState, DEFAULT_INITIAL_CLUSTER, Notes, ServerFlags, founders};
use crate::bootstrap::founders::{Bootstrapper, Source};
use crate::bootstrap::{V2Service, V3Service, Web, WebAddress, is_new};
use crate::client::{Client, ClientBuilder};
use crate::member::{MemberConfig, NetworkConfig};

const DNS_PORT: u16 = 53;

#[derive(Args)]
#[command(next_help_heading = "Discovery")]
pub struct BootstrapFlags {
    /// Find the members in this domain's SRV records
    #[arg(long, value_name = "DOMAIN")]
    discovery_srv: Option<String>,
    /// A suffix to those records' names, which tells apart clusters in one domain
    #[arg(long, value_name = "NAME")]
    discovery_srv_name: Option<String>,
    /// The DNS servers to ask for them, as address[:port] [default: the system's]
    #[arg(long, value_name = "ADDRESSES")]
    discovery_dns_server: Option<List<DnsServer>>,
    /// Meet the other founders under this token at --discovery-endpoints
    #[arg(long, value_name = "TOKEN")]
    discovery_token: Option<String>,
    /// The members of the Quorate or etcd cluster that serves as the bootstrap service
    #[arg(long, value_name = "URLS")]
    discovery_endpoints: Option<List<Endpoint>>,
    /// Meet the other founders at this URL of a v2 discovery service
    #[arg(long, value_name = "URL")]
    discovery: Option<String>,
    /// The HTTP proxy through which to reach that URL
    #[arg(long, value_name = "URL")]
    discovery_proxy: Option<String>,
    /// How long an endpoint may take to accept a connection
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = duration)]
    discovery_dial_timeout: Duration,
    /// How long the bootstrap service may take to answer, before the next try
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration)]
    discovery_request_timeout: Duration,
    #[command(flatten)]
    guards: ServiceSecurityFlags,
}

#[derive(Args)]
pub struct ServiceSecurityFlags {
    /// Whether the bootstrap service may be reached without TLS
    #[arg(long, default_value = "true")]
    discovery_insecure_transport: bool,
    /// Believe any certificate of the bootstrap service
    #[arg(long)]
    discovery_insecure_skip_tls_verify: bool,
    /// The CAs that vouch for the bootstrap service [default: the system's]
    #[arg(long, value_name = "FILE")]
    discovery_cacert: Option<PathBuf>,
    /// The certificate to show to the bootstrap service
    #[arg(long, value_name = "FILE")]
    discovery_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE")]
    discovery_key: Option<PathBuf>,
    /// Log in at --discovery-endpoints as this user
    #[arg(long, value_name = "NAME[:PASSWORD]")]
    discovery_user: Option<String>,
    /// That user's password
    #[arg(long, value_name = "PASSWORD")]
    discovery_password: Option<String>,
}

/// A DNS server's address, whose port is 53 unless one is given.
#[derive(Clone)]
pub struct DnsServer(pub SocketAddr);

impl FromStr for DnsServer {
    type Err = AddrParseError;

    fn from_str(text: &str) -> Result<Self, AddrParseError> {
        text.parse().or_else(|_| text.parse::<IpAddr>().map(|address| (address, DNS_PORT).into())).map(Self)
    }
}

/// A lookup of the founding members that has yet to run.
pub struct PendingBootstrap {
    bootstrapper: Bootstrapper,
    joins: bool,
}

impl PendingBootstrap {
    /// Finds the members, and sets `config.engine.bootstrap`. It contacts nobody unless the data folder is new.
    pub async fn settle(mut self, config: &mut MemberConfig) -> Result<(), String> {
        let engine = &mut config.engine;
        if !is_new(&config.data_dir, config.wal_dir.as_deref()) {
            engine.bootstrap = Bootstrap::Impossible("it was emptied while the member was starting".to_owned());
            return Ok(());
        } else if self.joins && !matches!(self.bootstrapper.source, Source::Dns { .. }) {
            return Err("a bootstrap service lists only founders; join a cluster with --initial-cluster".to_owned());
        }
        let mut members = self.bootstrapper.members(&engine.name, &engine.peer_urls).await?;
        for (_, url) in &mut members {
            *url = url.parse::<Url>().map_err(|bad| format!("among the members found, {bad}"))?.to_string();
        }
        info!(
            "bootstrap: the members are at {}",
            members.iter().map(|(_, url)| &url[..]).collect::<Vec<_>>().join(", ")
        );
        engine.bootstrap = match self.joins {
            true => founders::join(members, &engine.name, &engine.peer_urls),
            false => founders::found(founders::initial_cluster_with_member(
                members,
                &self.bootstrapper.token,
                &engine.name,
                None,
            )?),
        };
        Ok(())
    }
}

/// The names of the flags that are given.
fn given<const N: usize>(flags: [(&'static str, bool); N]) -> Vec<&'static str> {
    flags.into_iter().filter_map(|(name, is_given)| is_given.then_some(name)).collect()
}

impl ServerFlags {
    pub(super) fn pending_bootstrap(
        &self,
        network: &NetworkConfig,
        notes: &mut Notes,
    ) -> Result<Option<PendingBootstrap>, String> {
        let flags = &self.bootstrap;
        let listed = self.initial_cluster.as_deref().unwrap_or_default().trim();
        flags.check_combination(!["", DEFAULT_INITIAL_CLUSTER].contains(&listed), notes)?;
        let bootstrapper = if let Some(domain) = &flags.discovery_srv {
            Bootstrapper { source: flags.dns(domain, network), token: self.initial_cluster_token.clone() }
        } else if let Some(token) = &flags.discovery_token {
            Bootstrapper { source: flags.v3(token)?, token: token.clone() }
        } else if let Some(url) = &flags.discovery {
            Bootstrapper { source: flags.v2(url)?, token: url.trim().trim_end_matches('/').to_owned() }
        } else {
            return Ok(None);
        };
        let joins = self.initial_cluster_state == ClusterState::Existing;
        Ok(Some(PendingBootstrap { bootstrapper, joins }))
    }
}

impl BootstrapFlags {
    fn check_combination(&self, has_initial_cluster: bool, notes: &mut Notes) -> Result<(), String> {
        let (srv, v3, v2) = (self.discovery_srv.is_some(), self.discovery_token.is_some(), self.discovery.is_some());
        let ways = [("--discovery-srv", srv), ("--discovery-token", v3), ("--discovery", v2)];
        if let [first, second, ..] = given([("--initial-cluster", has_initial_cluster), ways[0], ways[1], ways[2]])[..]
        {
            return Err(format!("{first} and {second} are two ways to find the members; give only one"));
        } else if v3 == self.discovery_endpoints.as_deref().unwrap_or_default().is_empty() {
            return Err("--discovery-token and --discovery-endpoints need each other".to_owned());
        } else if self.discovery_dial_timeout.is_zero() || self.discovery_request_timeout.is_zero() {
            return Err("--discovery-dial-timeout and --discovery-request-timeout must be above 0".to_owned());
        }
        let mut unused_guards = if v3 { Vec::new() } else { self.guards.of_login() };
        unused_guards.extend(self.guards.of_tls().into_iter().filter(|_| !v3 && !v2));
        if let (Some(guard), Some(way)) = (unused_guards.first(), given(ways).first()) {
            return Err(format!("{guard} would have no effect with {way}"));
        }
        let unused = given([
            ("--discovery-srv-name", self.discovery_srv_name.is_some() && !srv),
            ("--discovery-dns-server", self.discovery_dns_server.is_some() && !srv),
            ("--discovery-proxy", self.discovery_proxy.is_some() && !v2),
        ]);
        for flag in unused.into_iter().chain(unused_guards) {
            notes.inform(format!("{flag} has no meaning here: its kind of discovery is not in use"));
        }
        Ok(())
    }

    fn dns(&self, domain: &str, network: &NetworkConfig) -> Source {
        let trusts_public_cas = matches!(network.peers.outgoing_tls.trust, Trust::SystemCas);
        let service = Service { domain: domain.to_owned(), suffix: self.discovery_srv_name.clone(), trusts_public_cas };
        let servers = self.discovery_dns_server.as_deref().unwrap_or_default();
        Source::Dns { service, servers: servers.iter().map(|server| server.0).collect() }
    }

    fn v3(&self, token: &str) -> Result<Source, String> {
        let (endpoints, guards) = (self.discovery_endpoints.as_deref().unwrap_or_default(), &self.guards);
        let (wants_tls, connecting) = (!guards.of_tls().is_empty(), guards.connecting()?);
        let urls = endpoints.iter().map(|endpoint| endpoint.url(wants_tls).map(|url| url.to_string()));
        let urls = urls.collect::<Result<Vec<_>, _>>().map_err(|bad| format!("in --discovery-endpoints, {bad}"))?;
        let mut builder = Client::builder(urls).learn_members(false).dial_timeout(self.discovery_dial_timeout);
        builder = builder.timeout(self.discovery_request_timeout.saturating_add(self.discovery_dial_timeout));
        if wants_tls {
            builder = builder.tls(|tls| *tls = connecting);
        }
        let client = guards.log_in(builder)?.build().map_err(|error| error.to_string())?;
        Ok(Source::V3(V3Service::new(client.0, token)))
    }

    fn v2(&self, url: &str) -> Result<Source, String> {
        let base: WebAddress = url.parse().map_err(|problem| format!("--discovery: {problem}"))?;
        if base.login.is_some() {
            return Err("--discovery: a login in the URL is not supported".to_owned());
        } else if let Some(guard) = self.guards.of_tls().first().filter(|_| !base.tls) {
            return Err(format!("--discovery has no TLS, so {guard} would have no effect; use https"));
        }
        let with_scheme =
            |text: &String| if text.contains("://") { text.parse() } else { format!("http://{text}").parse() };
        let proxy = self.discovery_proxy.as_ref().map(with_scheme).transpose();
        let proxy = proxy.map_err(|problem| format!("--discovery-proxy: {problem}"))?;
        let tls = Connector::new(self.guards.connecting()?).map_err(|error| error.to_string())?;
        let web = Web { base, proxy, tls };
        Ok(Source::V2(V2Service { web, request_timeout: self.discovery_request_timeout }))
    }
}

impl ServiceSecurityFlags {
    fn of_tls(&self) -> Vec<&'static str> {
        given([
            ("--discovery-insecure-transport=false", !self.discovery_insecure_transport),
            ("--discovery-insecure-skip-tls-verify", self.discovery_insecure_skip_tls_verify),
            ("--discovery-cacert", self.discovery_cacert.is_some()),
            ("--discovery-cert", self.discovery_cert.is_some()),
            ("--discovery-key", self.discovery_key.is_some()),
        ])
    }

    fn of_login(&self) -> Vec<&'static str> {
        given([
            ("--discovery-user", self.discovery_user.is_some()),
            ("--discovery-password", self.discovery_password.is_some()),
        ])
    }

    fn connecting(&self) -> Result<ClientTlsSettings, String> {
        let identity = match (self.discovery_cert.clone(), self.discovery_key.clone()) {
            (Some(cert_file), Some(key_file)) => Some(KeyPair { cert_file, key_file }),
            (None, None) => None,
            _ => return Err("--discovery-cert and --discovery-key need each other".to_owned()),
        };
        let trust = match (self.discovery_cacert.clone(), self.discovery_insecure_skip_tls_verify) {
            (Some(ca_file), false) => Trust::CaFile(ca_file),
            (None, false) => Trust::SystemCas,
            (None, true) => Trust::Anyone,
            _ => return Err("--discovery-cacert would have no effect with --discovery-insecure-skip-tls-verify".into()),
        };
        Ok(ClientTlsSettings { identity, trust, ..ClientTlsSettings::default() })
    }

    fn log_in(&self, builder: ClientBuilder) -> Result<ClientBuilder, &'static str> {
        let login = match (self.discovery_user.as_deref(), self.discovery_password.as_deref()) {
            (None, None) => return Ok(builder),
            (user, None) => user.and_then(|user| user.split_once(':')),
            (user, password) => user.zip(password),
        };
        let (user, password) = login.ok_or("--discovery-user and --discovery-password need each other")?;
        Ok(builder.login(user, password))
    }
}
