//! The flags with which the client commands reach a cluster.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::Failure;
use super::flags::duration;
use crate::adapters::bench::Wire;
use crate::adapters::grpc::client::Connection;
use crate::adapters::grpc::servers::{Endpoint, Login, NoConnection, Servers};
use crate::adapters::tls::{Connecting, Connector, KeyPair, Trust};

#[derive(Args)]
pub struct Endpoints {
    /// The members to try, in order
    #[arg(long, value_name = "URLS", env = "QUORATE_ENDPOINTS", value_delimiter = ',')]
    #[arg(default_value = "127.0.0.1:2379")]
    endpoints: Vec<Endpoint>,
    /// How long each may take to accept a connection [default: 2s, or 5s with TLS]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    dial_timeout: Option<Duration>,
    /// The CAs that vouch for the members [default: the system's]
    #[arg(long, value_name = "FILE", env = "QUORATE_CACERT")]
    cacert: Option<PathBuf>,
    /// The certificate to show
    #[arg(long, value_name = "FILE", env = "QUORATE_CERT", requires = "key_file")]
    cert: Option<PathBuf>,
    /// Its private key
    #[arg(long = "key", value_name = "FILE", env = "QUORATE_KEY", requires = "cert")]
    key_file: Option<PathBuf>,
    /// Believe any member's certificate
    #[arg(long, conflicts_with = "cacert")]
    insecure_skip_tls_verify: bool,
    /// Log in as this user
    #[arg(long, value_name = "NAME[:PASSWORD]", env = "QUORATE_USER", hide_env_values = true)]
    user: Option<String>,
    /// That user's password. Other users of this machine can see flags, but not variables
    #[arg(long, env = "QUORATE_PASSWORD", hide_env_values = true, requires = "user", allow_hyphen_values = true)]
    password: Option<String>,
}

impl Endpoints {
    fn servers(&self) -> Result<Servers, Failure> {
        let wants_tls = self.cacert.is_some() || self.cert.is_some() || self.insecure_skip_tls_verify;
        let identity =
            self.cert.clone().zip(self.key_file.clone()).map(|(cert_file, key_file)| KeyPair { cert_file, key_file });
        let fallback = if self.insecure_skip_tls_verify { Trust::Anyone } else { Trust::SystemCas };
        let trust = self.cacert.clone().map_or(fallback, Trust::CaFile);
        let no_password = "--user needs a password: give --password, QUORATE_PASSWORD or name:password";
        let login = self.user.as_ref().map(|user| Login::new(user, self.password.as_deref()).ok_or(no_password));
        Ok(Servers {
            connector: Connector::new(Connecting { identity, trust, ..Connecting::default() })?,
            urls: self.endpoints.iter().map(|endpoint| endpoint.url(wants_tls)).collect::<Result<_, _>>()?,
            login: login.transpose()?,
            dial_timeout: self.dial_timeout.filter(|timeout| !timeout.is_zero()),
        })
    }

    /// Calls fail at once if the member has no leader.
    pub async fn connect(&self) -> Result<Connection, Failure> {
        Ok(self.connect_even_if_leaderless().await?.needing_leader())
    }

    pub async fn connect_even_if_leaderless(&self) -> Result<Connection, Failure> {
        self.servers()?.connect().await.map_err(|failure| match failure {
            NoConnection::Unreachable(_) => {
                format!("{failure}; start a cluster with `quorate dev`, or give --endpoints").into()
            }
            NoConnection::Refused(_) => failure.into(),
        })
    }

    /// With one login for all.
    pub async fn wires(&self, count: usize) -> Result<Vec<Wire>, Failure> {
        let token = self.connect().await?.token();
        Ok(Wire::to_each(&self.servers()?, count, token).await?)
    }

    pub fn prefer_next(&mut self) {
        self.endpoints.rotate_left(1);
    }
}
