//! Reaches one of several servers of the etcd API, and logs in.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use tonic::{Code, Status};

use super::client::Connection;
use super::{describe, methods};
use crate::adapters::tls::Connector;
use crate::adapters::url::{BadUrl, Url};
use crate::core::error::ApiError;
use crate::core::proto::etcd::AuthenticateRequest;

/// A URL, or a host and port that have TLS if other flags ask for it.
#[derive(Clone)]
pub struct Endpoint {
    url: Url,
    has_scheme: bool,
}

impl FromStr for Endpoint {
    type Err = BadUrl;

    fn from_str(text: &str) -> Result<Self, BadUrl> {
        let has_scheme = text.contains("://");
        Ok(Self { url: if has_scheme { text.parse() } else { format!("http://{}", text.trim()).parse() }?, has_scheme })
    }
}

impl Endpoint {
    pub fn url(&self, wants_tls: bool) -> Result<Url, String> {
        if wants_tls && self.has_scheme && !self.url.tls {
            return Err(format!("{} has no TLS, so the TLS flags would have no effect; use https", self.url));
        }
        Ok(Url { tls: self.url.tls || wants_tls, ..self.url.clone() })
    }
}

pub struct Login {
    name: String,
    password: String,
}

impl Login {
    /// With no password of its own, `user` has to be `name:password`.
    pub fn new(user: &str, password: Option<&str>) -> Option<Self> {
        let (name, password) = password.map(|password| (user, password)).or_else(|| user.split_once(':'))?;
        Some(Self { name: name.to_owned(), password: password.to_owned() })
    }

    /// As with etcd's client, a server that has auth off is used without a login.
    async fn on(&self, connection: Connection) -> Result<Connection, Status> {
        let request = AuthenticateRequest { name: self.name.clone(), password: self.password.clone() };
        match connection.call(methods::AUTHENTICATE, request).await {
            Ok(response) => connection.with_token(&response.token),
            Err(status) if status.message() == ApiError::AuthNotEnabled.to_string() => Ok(connection),
            Err(status) => Err(status),
        }
    }
}

pub struct Servers {
    pub urls: Vec<Url>,
    pub connector: Arc<Connector>,
    pub login: Option<Login>,
    /// For each of them, in place of the usual one.
    pub dial_timeout: Option<Duration>,
}

#[derive(Debug, thiserror::Error)]
pub enum NoConnection {
    #[error("cannot reach {0}")]
    Unreachable(String),
    #[error("cannot log in: {0}")]
    Refused(String),
}

impl Servers {
    /// Tries them in order.
    pub async fn connect(&self) -> Result<Connection, NoConnection> {
        let mut failures = Vec::new();
        for url in &self.urls {
            let connection = match (Connection::open_within(url, &self.connector, self.dial_timeout).await, &self.login)
            {
                (Ok(connection), Some(login)) => login.on(connection).await,
                (opened, _) => opened,
            };
            match connection {
                Ok(connection) => return Ok(connection),
                Err(status) if status.code() == Code::InvalidArgument => {
                    return Err(NoConnection::Refused(describe(&status)));
                }
                Err(status) => failures.push(format!("{url}: {}", describe(&status))),
            }
        }
        Err(NoConnection::Unreachable(failures.join(", ")))
    }
}
