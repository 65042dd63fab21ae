//! Where the records are. Each prefix has one kind of writer, so roles can keep them apart.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Revision;
use crate::discovery::registry::names;

pub const ROOT: &str = "/quorate/";
/// Users write these.
pub const SERVICES: &str = "/quorate/services/";
pub const LOCK: &str = "/quorate/service-lock";
pub const DRAINS: &str = "/quorate/drains/";
/// The scheduler writes these. Each of its transactions writes the fence, and is guarded by the last one's.
pub const ROLLOUTS: &str = "/quorate/rollouts/";
pub const PLACEMENTS: &str = "/quorate/placements/";
pub const LAST_HOSTS: &str = "/quorate/last-hosts/";
/// A copy of each host's record, which stays until someone has the host forgotten.
pub const KNOWN_HOSTS: &str = "/quorate/known-hosts/";
pub const FENCE: &str = "/quorate/scheduler";
/// A restore or `--force-new-cluster` writes this. Tokens up to its revision may have been overtaken by lost ones.
pub const SKIP: &str = "/quorate/rollouts/.skip";
/// Agents write these, under their leases.
pub const HOSTS: &str = "/quorate/hosts/";
pub const REPORTS: &str = "/quorate/reports/";

pub type Name = Arc<str>;

pub fn named(prefix: &str, name: &str) -> Bytes {
    [prefix, name].concat().into()
}

pub fn last_host(service: &str, id: u32) -> Bytes {
    format!("{LAST_HOSTS}{service}/{id}").into()
}

/// Whether writing this key can change what hosts run.
pub fn directs_hosts(key: &[u8]) -> bool {
    let is_under = |prefix: &str| key.starts_with(prefix.as_bytes());
    is_under(ROOT) && [SERVICES, LOCK, DRAINS, ROLLOUTS, PLACEMENTS, LAST_HOSTS, FENCE].into_iter().any(is_under)
}

/// Two spellings of a number would be two keys for one thing.
fn number<T: FromStr>(digits: &str) -> Option<T> {
    digits.parse().ok().filter(|_| digits == "0" || digits.starts_with(|first| matches!(first, '1'..='9')))
}

/// One stay of one instance on one host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    pub service: Name,
    pub id: u32,
    /// Higher than that of the instance's earlier places.
    pub token: Revision,
    pub host: Name,
}

impl Place {
    pub fn key(&self, prefix: &str) -> Bytes {
        format!("{prefix}{}/{}/{}/{}", self.host, self.service, self.id, self.token).into()
    }

    /// It sorts before every place of that instance.
    pub fn before(service: &Name, id: u32) -> Self {
        Self { service: service.clone(), id, token: Revision::MIN, host: service.clone() }
    }

    fn read(text: &str) -> Option<Self> {
        let mut parts = text.split('/');
        let (host, service) = (parts.next()?, parts.next()?);
        let (id, token) = (number(parts.next()?)?, Revision(number(parts.next()?)?));
        let is_sound = parts.next().is_none() && names::host(host).is_ok() && names::service(service).is_ok();
        is_sound.then(|| Self { service: service.into(), id, token, host: host.into() })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "instance {} of {}", self.id, self.service)
    }
}

pub enum Key<'a> {
    Service(&'a str),
    Lock,
    Drain(&'a str),
    Rollout(&'a str),
    Placement(Place),
    LastHost(&'a str, u32),
    KnownHost(&'a str),
    Fence,
    Host(&'a str),
    Report(Place),
}

impl<'a> Key<'a> {
    /// Any other key is not ours to touch.
    pub fn read(key: &'a [u8]) -> Option<Self> {
        let key = str::from_utf8(key).ok()?;
        let service = |prefix| key.strip_prefix(prefix).filter(|name| names::service(name).is_ok());
        let host = |prefix| key.strip_prefix(prefix).filter(|name| names::host(name).is_ok());
        let place = |prefix| key.strip_prefix(prefix).and_then(Place::read);
        let last_host = || {
            let (name, id) = key.strip_prefix(LAST_HOSTS)?.split_once('/')?;
            names::service(name).ok().and(number(id)).map(|id| Self::LastHost(name, id))
        };
        match key {
            LOCK => Some(Self::Lock),
            FENCE => Some(Self::Fence),
            _ => (place(PLACEMENTS).map(Self::Placement))
                .or_else(|| place(REPORTS).map(Self::Report))
                .or_else(|| service(SERVICES).map(Self::Service))
                .or_else(|| service(ROLLOUTS).map(Self::Rollout))
                .or_else(|| host(HOSTS).map(Self::Host))
                .or_else(last_host)
                .or_else(|| host(KNOWN_HOSTS).map(Self::KnownHost))
                .or_else(|| host(DRAINS).map(Self::Drain)),
        }
    }
}
