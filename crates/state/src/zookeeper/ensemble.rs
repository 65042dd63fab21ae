//! URLs of the form `zk://[user:password@]host1,host2/path`.

use std::fmt;
use std::str::FromStr;

use quorate_log::url::Url;

use super::path;

pub const DEFAULT_PORT: u16 = 2181;

/// A parsed ZooKeeper URL: the servers, the credentials and a path.
#[derive(Clone, PartialEq, Eq)]
pub struct Ensemble {
    pub servers: Vec<Url>,
    /// The digest credentials, each as `user:password`.
    pub logins: Vec<String>,
    pub path: String,
}

/// Why a ZooKeeper URL is invalid. The message never includes the credentials.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a URL of the form zk://[user:password@]host:port,host:port/path: {0}")]
pub struct BadEnsemble(String);

impl Ensemble {
    /// Whether `text` is meant as a ZooKeeper URL. A mistyped scheme counts too, so that parsing reports the typo.
    pub fn is_meant_by(text: &str) -> bool {
        text.contains("://") && text.get(..2).is_some_and(|start| start.eq_ignore_ascii_case("zk"))
    }
}

fn server(text: &str, tls: bool) -> Result<Url, String> {
    let has_port = text.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']'));
    let (host, port) =
        text.rsplit_once(':').filter(|_| has_port).map_or((text, None), |(host, port)| (host, Some(port)));
    let port = port.map_or(Some(DEFAULT_PORT), |port| port.parse().ok().filter(|&port| port != 0));
    let port = port.ok_or_else(|| format!("the port after {host:?} is no number from 1 to 65535"))?;
    match format!("http://{host}:{port}").parse::<Url>() {
        _ if host.is_empty() => Err("a host is empty".to_owned()),
        Ok(url) => Ok(Url { tls, ..url }),
        Err(_) => Err(format!("{host:?} is no host")),
    }
}

impl FromStr for Ensemble {
    type Err = BadEnsemble;

    fn from_str(text: &str) -> Result<Self, BadEnsemble> {
        let bad = |reason: &str| BadEnsemble(reason.to_owned());
        let (scheme, rest) = text.trim().split_once("://").ok_or_else(|| bad("it has no scheme"))?;
        let is_own = |(scheme, _): (&str, _)| ["zk", "zks"].iter().any(|own| scheme.eq_ignore_ascii_case(own));
        if !text.trim().split_once("://").is_some_and(is_own) {
            return Err(bad("its scheme is neither zk nor zks"));
        }
        let (authority, path) = rest.find('/').map_or((rest, path::ROOT), |slash| rest.split_at(slash));
        let (login, hosts) =
            authority.rsplit_once('@').map_or((None, authority), |(login, hosts)| (Some(login), hosts));
        // Fail early: the errors below quote the host or the port, which here may be part of a password.
        if path.contains('@') {
            return Err(bad("an @ follows its first slash; a password here can have no slash, and the path no @"));
        } else if login.is_some_and(|login| !login.contains(':')) {
            return Err(bad("what stands before the @ is not user:password"));
        }
        let servers = hosts.split(',').map(|host| server(host, scheme.len() == "zks".len()));
        let servers = servers.collect::<Result<_, _>>().map_err(BadEnsemble)?;
        let path = path.strip_suffix('/').filter(|path| !path.is_empty()).unwrap_or(path);
        path::check(path).map_err(|reason| BadEnsemble(format!("its path is invalid, since {reason}")))?;
        Ok(Self { servers, logins: login.map(str::to_owned).into_iter().collect(), path: path.to_owned() })
    }
}

/// Formats the URL without the credentials.
impl fmt::Display for Ensemble {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.servers.iter().map(|server| server.location.to_string()).collect();
        let scheme = if self.servers.iter().any(|server| server.tls) { "zks" } else { "zk" };
        write!(formatter, "{scheme}://{}{}", hosts.join(","), self.path)
    }
}
