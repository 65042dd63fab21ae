//! A Mesos master, as the contenders of its election describe it.

use std::net::IpAddr;

/// What a Mesos master says about itself.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Master {
    /// It is new each time the master starts.
    pub id: String,
    /// Its name, if it gave one.
    pub hostname: Option<String>,
    /// Its address, if it gave one.
    pub ip: Option<IpAddr>,
    /// The port of its API.
    pub port: u16,
    /// Such as `master@10.0.0.1:5050`.
    pub pid: Option<String>,
    /// The release of Mesos.
    pub version: Option<String>,
}

impl Master {
    /// `host:port`, with its name if it has one.
    pub fn address(&self) -> String {
        match (&self.hostname, self.ip) {
            (None, Some(ip)) => std::net::SocketAddr::new(ip, self.port).to_string(),
            (name, _) => format!("{}:{}", name.as_deref().unwrap_or_default(), self.port),
        }
    }
}
