//! The flags with which the client commands reach a cluster. They are etcdctl's.

use std::time::Duration;

use clap::{ArgAction, Args};
use quorate::bench::BenchConnection;
use quorate::client::{Client, ClientBuilder, Detector, Error};
use quorate::flags::log::LogFlags;
use quorate::flags::{Failure, List, duration, switch};

use super::srv::SrvFlags;
use super::tls::ClientTlsFlags;

pub const ADVICE: &str = "start a cluster with `quorate dev`, or give --endpoints, with --cacert and --cert if they need TLS; if the \
     members run, they may have no leader: see `quorate status`";

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Endpoints {
    /// The members to try, in order
    #[arg(long, value_name = "URLS", env = "QUORATE_ENDPOINTS", default_value = "127.0.0.1:2379", global = true)]
    endpoints: Vec<List<String>>,
    /// How long each may take to accept a connection [default: 2s, or 5s with TLS]
    #[arg(long, value_name = "DURATION", value_parser = duration, global = true)]
    dial_timeout: Option<Duration>,
    /// How long a request may take with all its tries [default: 30s, and no limit for a backup]
    #[arg(long, value_name = "DURATION", value_parser = duration, global = true)]
    command_timeout: Option<Duration>,
    /// Ping a member that has been silent for this long; at least 6s
    #[arg(long, value_name = "DURATION", default_value = "6s", value_parser = duration, global = true)]
    keepalive_time: Duration,
    /// Leave a member that does not answer a ping in this time
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration, global = true)]
    keepalive_timeout: Duration,
    #[command(flatten)]
    srv: SrvFlags,
    /// With false, SRV records that lead to a port without TLS are refused
    #[arg(long, global = true, action = ArgAction::Set, value_parser = switch, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    insecure_discovery: bool,
    #[command(flatten)]
    tls: ClientTlsFlags,
    /// With false, endpoints that have no scheme use TLS
    #[arg(long, global = true, action = ArgAction::Set, value_parser = switch, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    insecure_transport: bool,
    #[command(flatten)]
    login: LoginFlags,
}

#[derive(Args)]
pub struct LoginFlags {
    /// Log in as this user
    #[arg(long, value_name = "NAME[:PASSWORD]", env = "QUORATE_USER", hide_env_values = true, global = true)]
    user: Option<String>,
    /// That user's password. Other users of this machine can see flags, but not variables
    #[arg(long, env = "QUORATE_PASSWORD", hide_env_values = true, allow_hyphen_values = true, global = true)]
    password: Option<String>,
}

impl LoginFlags {
    pub fn is_given(&self) -> bool {
        self.user.is_some() || self.password.is_some()
    }

    pub fn apply(&self, builder: ClientBuilder) -> Result<ClientBuilder, &'static str> {
        let no_password = "--user needs a password: give --password, QUORATE_PASSWORD or name:password";
        match (&self.user, &self.password) {
            (Some(user), Some(password)) => Ok(builder.login(user, password)),
            (Some(user), None) => {
                user.split_once(':').map(|(user, password)| builder.login(user, password)).ok_or(no_password)
            }
            (None, Some(_)) => Err("--password needs --user"),
            (None, None) => Ok(builder),
        }
    }
}

impl Endpoints {
    /// Returns `--command-timeout`, if it is given. Zero becomes a timeout that never passes in practice.
    pub fn command_timeout(&self) -> Option<Duration> {
        self.command_timeout
            .map(|timeout| if timeout.is_zero() { Duration::from_secs(u32::MAX.into()) } else { timeout })
    }

    pub async fn builder(&self) -> Result<ClientBuilder, Failure> {
        let endpoints = self.srv.endpoints(&self.endpoints, self.tls.has_own_trust(), self.insecure_discovery).await?;
        let mut builder = Client::builder(endpoints);
        builder = builder.keepalive(self.keepalive_time, self.keepalive_timeout.max(Duration::from_secs(1)));
        builder =
            self.dial_timeout.filter(|time| !time.is_zero()).into_iter().fold(builder, ClientBuilder::dial_timeout);
        builder = self.command_timeout().into_iter().fold(builder, ClientBuilder::timeout);
        if !self.insecure_transport {
            builder = builder.tls(|_| {});
        }
        Ok(self.login.apply(self.tls.apply(builder)?)?)
    }

    /// Starts logging, and builds a detector for Mesos masters. Of the connection flags, only those for TLS apply.
    pub fn mesos_detector(&self, url: &str) -> Result<Detector, Failure> {
        LogFlags::for_commands().start()?;
        if self.login.is_given() {
            eprintln!("quorate: --user does not apply to ZooKeeper; give zk://user:password@host/path");
        }
        let tls = self.tls.apply(Client::builder([url]))?.connecting();
        Ok(Detector::mesos(url).connecting(tls).build()?)
    }

    /// Connects a client. It also starts logging, through which the client's background tasks report problems.
    pub async fn client(&self) -> Result<Client, Failure> {
        LogFlags::for_commands().start()?;
        self.builder().await?.connect().await.map_err(explained)
    }

    /// Opens `count` benchmark connections, which share one login.
    pub async fn connections(&self, count: usize) -> Result<Vec<BenchConnection>, Failure> {
        let builder = self.builder().await?;
        let token = builder.clone().build()?.0.route().await.map_err(explained)?.token;
        let (urls, dialer) = builder.way()?;
        Ok(BenchConnection::to_each(&urls, &dialer, count, token.as_deref()).await?)
    }
}

fn explained(first_failure: Error) -> Failure {
    match first_failure {
        Error::Unavailable(_) => format!("{first_failure}; {ADVICE}").into(),
        Error::Refused { .. } => format!("cannot log in: {first_failure}").into(),
        _ => first_failure.into(),
    }
}
