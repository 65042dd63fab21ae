//! The URLs that members listen on and advertise.

use std::fmt;
use std::str::FromStr;

/// A URL with the scheme `http`, `https`, `unix` or `unixs`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    pub tls: bool,
    pub location: Location,
}

/// The address in a URL: a TCP host and port, or a Unix socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// A host and port. An IPv6 address keeps its brackets.
    Tcp { host: String, port: u16 },
    /// The socket file's path. As in etcd, `unix://host:port` is a file named `host:port`.
    Unix(String),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a URL of the form http://host:port: {reason}")]
pub struct BadUrl {
    text: String,
    reason: &'static str,
}

impl Url {
    pub fn http(host: impl Into<String>, port: u16) -> Self {
        Self { tls: false, location: Location::Tcp { host: host.into(), port } }
    }

    /// The name that a certificate for this URL has to carry.
    pub fn host_name(&self) -> &str {
        match &self.location {
            Location::Tcp { host, .. } => host.trim_matches(['[', ']']),
            Location::Unix(path) => {
                path.split_once(':').map(|(host, _)| host).filter(|host| !host.contains('/')).unwrap_or("localhost")
            }
        }
    }

    /// This URL with a wildcard address replaced by `localhost`, since a client cannot connect to a wildcard.
    pub fn reachable(&self) -> Self {
        match &self.location {
            Location::Tcp { host, port } if host == "0.0.0.0" || host == "[::]" => {
                Self { tls: self.tls, ..Self::http("localhost", *port) }
            }
            _ => self.clone(),
        }
    }
}

impl FromStr for Url {
    type Err = BadUrl;

    fn from_str(text: &str) -> Result<Self, BadUrl> {
        let bad = |reason| BadUrl { text: text.to_owned(), reason };
        let (scheme, rest) = text.trim().split_once("://").ok_or(bad("it has no scheme"))?;
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        match scheme.to_ascii_lowercase().as_str() {
            "unix" | "unixs" if rest.is_empty() => Err(bad("it names no socket file")),
            scheme @ ("unix" | "unixs") => {
                Ok(Self { tls: scheme == "unixs", location: Location::Unix(rest.to_owned()) })
            }
            scheme @ ("http" | "https") => {
                let authority: http::uri::Authority =
                    rest.parse().map_err(|_| bad("it has a path, or its host is invalid"))?;
                let port = authority.port_u16().ok_or(bad("it has no valid port"))?;
                if authority.host().is_empty() || rest.contains('@') {
                    return Err(bad("its host is invalid"));
                }
                Ok(Self { tls: scheme == "https", ..Self::http(authority.host(), port) })
            }
            _ => Err(bad("its scheme is none of http, https, unix and unixs")),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } => write!(formatter, "{host}:{port}"),
            Self::Unix(path) => formatter.write_str(path),
        }
    }
}

impl fmt::Display for Url {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if matches!(self.location, Location::Unix(_)) { "unix" } else { "http" };
        write!(formatter, "{scheme}{}://{}", if self.tls { "s" } else { "" }, self.location)
    }
}

/// An endpoint as a user gives it: a URL, or a bare host and port that uses TLS if other flags ask for it.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_the_name_for_its_certificate_and_an_address_to_connect_to() {
        for (text, host_name, reachable) in [
            (" HTTPS://db.example:2379/ ", "db.example", "https://db.example:2379"),
            ("http://0.0.0.0:1", "0.0.0.0", "http://localhost:1"),
            ("https://[::]:1", "::", "https://localhost:1"),
            ("unixs://db:1", "db", "unixs://db:1"),
            ("unix:///run/a:b", "localhost", "unix:///run/a:b"),
        ] {
            let url: Url = text.parse().unwrap();
            assert_eq!((url.host_name(), url.reachable().to_string().as_str()), (host_name, reachable));
        }
        for text in ["db:1", "ftp://db:1", "unix://", "http://db", "http://:1", "http://me@db:1", "http://db:1/v3"] {
            assert!(text.parse::<Url>().is_err(), "{text}");
        }
    }

    #[test]
    fn tls_flags_apply_to_a_bare_endpoint_and_are_refused_with_a_plain_one() {
        let url = |text: &str, wants_tls| text.parse::<Endpoint>().unwrap().url(wants_tls).ok().map(|url| url.tls);
        assert_eq!(["db:1", "http://db:1", "https://db:1"].map(|text| url(text, true)), [Some(true), None, Some(true)]);
        assert_eq!(
            ["db:1", "http://db:1", "https://db:1"].map(|text| url(text, false)),
            [false, false, true].map(Some)
        );
    }
}
