//! A Mesos master, as its znode in the election describes it.

use std::net::IpAddr;

/// What a Mesos master says about itself.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Master {
    /// The master's id, which is new each time it starts.
    pub id: String,
    /// The master's host name, if it gave one.
    pub hostname: Option<String>,
    /// The master's IP address, if it gave one.
    pub ip: Option<IpAddr>,
    /// The port of the master's API.
    pub port: u16,
    /// The master's libprocess PID, such as `master@10.0.0.1:5050`.
    pub pid: Option<String>,
    /// The Mesos release that the master runs.
    pub version: Option<String>,
}

impl Master {
    /// The master's `host:port`. The host is its host name if it gave one, and otherwise its IP address.
    pub fn address(&self) -> String {
        match (&self.hostname, self.ip) {
            (None, Some(ip)) => std::net::SocketAddr::new(ip, self.port).to_string(),
            (name, _) => format!("{}:{}", name.as_deref().unwrap_or_default(), self.port),
        }
    }
}
