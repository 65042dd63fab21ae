//! The builder that configures a client's endpoints, TLS, login and timeouts.

use std::path::PathBuf;
use std::time::Duration;

use quorate_host::tls::{ClientTlsSettings, Connector, KeyPair, Trust};
use quorate_log::url::{Endpoint, Url};
use quorate_remote::Settings;
use quorate_state::proto::etcd::AuthenticateRequest;

use super::{Client, Error};
use crate::grpc::client::connection::Dialer;
use crate::grpc::client::link::GrpcLink;

const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
const TLS_DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// The shortest keepalive interval allowed. etcd drops a client that pings more often than every five seconds.
const PING_INTERVAL_MIN: Duration = Duration::from_secs(6);
const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// The settings of a [`Client`]. Setting any TLS option turns TLS on for the endpoints that have no scheme.
#[derive(Clone)]
#[must_use]
pub struct ClientBuilder {
    endpoints: Vec<String>,
    tls: Option<ClientTlsSettings>,
    dial_timeout: Option<Duration>,
    ping: (Duration, Duration),
    reading_bytes_max: Option<usize>,
    settings: Settings,
}

impl ClientBuilder {
    pub(super) fn new(endpoints: Vec<String>) -> Self {
        let ping = (PING_INTERVAL_MIN, PING_TIMEOUT);
        Self { endpoints, tls: None, dial_timeout: None, ping, reading_bytes_max: None, settings: Settings::default() }
    }

    #[doc(hidden)]
    pub fn tls(mut self, change: impl FnOnce(&mut ClientTlsSettings)) -> Self {
        change(self.tls.get_or_insert_default());
        self
    }

    /// Verifies members against the CAs in this PEM file, not the system's. The file is read again when it changes.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        self.tls(|tls| tls.trust = Trust::CaFile(path.into()))
    }

    /// Sets the client's certificate and private key, as PEM files. They are read again when they change.
    pub fn identity(self, cert_file: impl Into<PathBuf>, key_file: impl Into<PathBuf>) -> Self {
        self.tls(|tls| tls.identity = Some(KeyPair { cert_file: cert_file.into(), key_file: key_file.into() }))
    }

    /// Sets the user and password. The client logs in when it has to, and again when its token has expired.
    pub fn login(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.settings.login = Some(AuthenticateRequest { name: user.into(), password: password.into() });
        self
    }

    /// Sets the time limit for one call, including all its retries. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// Sets the time limit for connecting to one member. The default is 2 s, or 5 s with TLS.
    pub fn dial_timeout(self, timeout: Duration) -> Self {
        Self { dial_timeout: Some(timeout), ..self }
    }

    /// Pings a member that has been silent for `interval`, and drops the connection if it does not answer within
    /// `timeout`. The interval is at least 6 s, which is its default. The default timeout is 5 s.
    pub fn keepalive(self, interval: Duration, timeout: Duration) -> Self {
        Self { ping: (interval.max(PING_INTERVAL_MIN), timeout), ..self }
    }

    /// Sets whether the client may fail over to members that are not among the given endpoints. It may by default.
    pub fn learn_members(mut self, learns: bool) -> Self {
        self.settings.learns_members = learns;
        self
    }

    #[doc(hidden)]
    pub fn connecting(&self) -> ClientTlsSettings {
        self.tls.clone().unwrap_or_default()
    }

    #[doc(hidden)]
    pub fn has_credentials(&self) -> bool {
        self.settings.login.is_some() || self.tls.as_ref().is_some_and(|tls| tls.identity.is_some())
    }

    /// Limits the total size of the responses that are being read. A response that would exceed it fails.
    #[doc(hidden)]
    pub fn reading_at_most(self, bytes: usize) -> Self {
        Self { reading_bytes_max: Some(bytes), ..self }
    }

    #[doc(hidden)]
    pub fn learn_members_every(mut self, interval: Duration) -> Self {
        self.settings.greeting_interval = interval;
        self.learn_members(true)
    }

    /// Builds the client, and returns once a member has answered and accepted the login, if there is one.
    pub async fn connect(self) -> Result<Client, Error> {
        let client = self.build()?;
        client.0.reach().await.map(|()| client)
    }

    /// Builds the client without connecting. It connects on first use.
    pub fn build(self) -> Result<Client, Error> {
        let (urls, dialer) = self.way()?;
        let settings = Settings { greeting_timeout: dialer.timeout, ..self.settings };
        quorate_remote::Client::new(GrpcLink::new(dialer, self.reading_bytes_max), urls, settings).map(Client)
    }

    #[doc(hidden)]
    pub fn way(&self) -> Result<(Vec<Url>, Dialer), Error> {
        let tls = Connector::new(self.connecting()).map_err(|bad| Error::Invalid(bad.to_string()))?;
        let url = |text: &String| text.parse::<Endpoint>().map_err(|bad| bad.to_string())?.url(self.tls.is_some());
        let urls: Vec<_> = self.endpoints.iter().map(url).collect::<Result<_, _>>().map_err(Error::Invalid)?;
        let usual = if urls.iter().any(|url| url.tls) { TLS_DIAL_TIMEOUT } else { DIAL_TIMEOUT };
        Ok((urls, Dialer { tls, timeout: self.dial_timeout.unwrap_or(usual), ping: Some(self.ping) }))
    }
}
