//! The URLs that members listen on and advertise.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    /// An IPv6 address keeps its brackets.
    pub host: String,
    pub port: u16,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a URL of the form http://host:port: {reason}")]
pub struct BadUrl {
    text: String,
    reason: &'static str,
}

impl Url {
    pub fn authority(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    /// Empty if the name is unknown.
    pub fn resolve(&self) -> Vec<SocketAddr> {
        self.authority().to_socket_addrs().map(Iterator::collect).unwrap_or_default()
    }
}

impl FromStr for Url {
    type Err = BadUrl;

    fn from_str(text: &str) -> Result<Self, BadUrl> {
        let bad = |reason| BadUrl { text: text.to_owned(), reason };
        let (scheme, rest) = text.trim().split_once("://").ok_or(bad("it has no scheme"))?;
        if scheme != "http" {
            return Err(bad("its scheme is not supported"));
        }
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        let authority: http::uri::Authority = rest.parse().map_err(|_| bad("it has a path, or its host is invalid"))?;
        let port = authority.port_u16().ok_or(bad("it has no valid port"))?;
        if authority.host().is_empty() || rest.contains('@') {
            return Err(bad("its host is invalid"));
        }
        Ok(Self { host: authority.host().to_owned(), port })
    }
}

impl fmt::Display for Url {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "http://{}:{}", self.host, self.port)
    }
}
