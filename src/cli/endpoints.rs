//! The flags with which the client commands reach a cluster. They are etcdctl's.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args};

use super::Failure;
use super::flags::{List, duration, switch};
use super::log::LogFlags;
use crate::adapters::bench::Wire;
use crate::adapters::grpc::client::Connection;
use crate::adapters::grpc::servers::NoConnection;
use crate::adapters::tls::Trust;
use crate::api::client::{Client, ClientBuilder, Error};

const ADVICE: &str = "start a cluster with `quorate dev`, or give --endpoints";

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
    /// The CAs that vouch for the members [default: the system's]
    #[arg(long, value_name = "FILE", env = "QUORATE_CACERT", global = true)]
    cacert: Option<PathBuf>,
    /// The certificate to show
    #[arg(long, value_name = "FILE", env = "QUORATE_CERT", global = true)]
    cert: Option<PathBuf>,
    /// Its private key
    #[arg(long = "key", value_name = "FILE", env = "QUORATE_KEY", global = true)]
    key_file: Option<PathBuf>,
    /// Believe any member's certificate
    #[arg(long, global = true, action = ArgAction::Set, value_parser = switch, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    insecure_skip_tls_verify: bool,
    /// With false, endpoints that have no scheme use TLS
    #[arg(long, global = true, action = ArgAction::Set, value_parser = switch, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    insecure_transport: bool,
    /// Log in as this user
    #[arg(long, value_name = "NAME[:PASSWORD]", env = "QUORATE_USER", hide_env_values = true, global = true)]
    user: Option<String>,
    /// That user's password. Other users of this machine can see flags, but not variables
    #[arg(long, env = "QUORATE_PASSWORD", hide_env_values = true, allow_hyphen_values = true, global = true)]
    password: Option<String>,
}

impl Endpoints {
    /// Zero means no limit.
    pub fn command_timeout(&self) -> Option<Duration> {
        self.command_timeout
            .map(|timeout| if timeout.is_zero() { Duration::from_secs(u32::MAX.into()) } else { timeout })
    }

    fn builder(&self) -> Result<ClientBuilder, Failure> {
        let mut builder = Client::builder(self.endpoints.iter().flat_map(|list| list.iter()));
        builder = builder.keepalive(self.keepalive_time, self.keepalive_timeout.max(Duration::from_secs(1)));
        builder =
            self.dial_timeout.filter(|time| !time.is_zero()).into_iter().fold(builder, ClientBuilder::dial_timeout);
        builder = self.command_timeout().into_iter().fold(builder, ClientBuilder::timeout);
        builder = match (&self.cacert, self.insecure_skip_tls_verify) {
            (Some(_), true) => return Err("--cacert and --insecure-skip-tls-verify contradict each other".into()),
            (Some(path), false) => builder.ca_file(path),
            (None, true) => builder.tls(|tls| tls.trust = Trust::Anyone),
            (None, false) if self.insecure_transport => builder,
            (None, false) => builder.tls(|_| {}),
        };
        builder = match (&self.cert, &self.key_file) {
            (Some(cert_file), Some(key_file)) => builder.identity(cert_file, key_file),
            (None, None) => builder,
            _ => return Err("--cert and --key need each other".into()),
        };
        let no_password = "--user needs a password: give --password, QUORATE_PASSWORD or name:password";
        Ok(match (&self.user, &self.password) {
            (Some(user), Some(password)) => builder.login(user, password),
            (Some(user), None) => {
                user.split_once(':').map(|(user, password)| builder.login(user, password)).ok_or(no_password)?
            }
            (None, Some(_)) => return Err("--password needs --user".into()),
            (None, None) => builder,
        })
    }

    /// It also starts the log, where the client's loops say what goes wrong.
    pub async fn client(&self) -> Result<Client, Failure> {
        LogFlags::for_commands().start()?;
        self.builder()?.connect().await.map_err(|error| match error {
            Error::Unavailable(_) => format!("{error}; {ADVICE}").into(),
            Error::Refused { .. } => format!("cannot log in: {error}").into(),
            error => error.into(),
        })
    }

    /// To one member, with no retries.
    pub async fn connect(&self) -> Result<Connection, Failure> {
        self.builder()?.servers()?.connect().await.map_err(|failure| match failure {
            NoConnection::Unreachable(_) => format!("{failure}; {ADVICE}").into(),
            NoConnection::Refused(_) => failure.into(),
        })
    }

    /// With one login for all.
    pub async fn wires(&self, count: usize) -> Result<Vec<Wire>, Failure> {
        let token = self.connect().await?.token();
        Ok(Wire::to_each(&self.builder()?.servers()?, count, token).await?)
    }
}
