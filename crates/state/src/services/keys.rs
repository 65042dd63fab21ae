//! The keys of the service records. Each prefix has one kind of writer, so that roles can restrict each writer.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Revision;
use crate::discovery::registry::names;

pub const ROOT: &str = "/quorate/";
/// The prefix of service records. Users write these, and also `LOCK` and `DRAINS`.
pub const SERVICES: &str = "/quorate/services/";
pub const LOCK: &str = "/quorate/service-lock";
pub const DRAINS: &str = "/quorate/drains/";
/// The prefix of rollouts. The scheduler writes these, and also `PLACEMENTS`, `LAST_HOSTS`, `KNOWN_HOSTS` and `FENCE`.
/// Each of its transactions writes `FENCE`, and is guarded by the revision at which the previous one did.
pub const ROLLOUTS: &str = "/quorate/rollouts/";
pub const PLACEMENTS: &str = "/quorate/placements/";
pub const LAST_HOSTS: &str = "/quorate/last-hosts/";
/// The prefix of the scheduler's copies of host records. A copy stays until a user runs `quorate host forget`.
pub const KNOWN_HOSTS: &str = "/quorate/known-hosts/";
pub const FENCE: &str = "/quorate/scheduler";
/// Written by a restore or `--force-new-cluster`. A fencing token up to this key's revision is not safe to use, since
/// the lost writes may have issued higher ones.
pub const SKIP: &str = "/quorate/rollouts/.skip";
/// The prefix of host records. Agents write these, and also `REPORTS`, under their leases.
pub const HOSTS: &str = "/quorate/hosts/";
pub const REPORTS: &str = "/quorate/reports/";

/// The name of a service or a host.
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

/// Parses a number in canonical form only, since two spellings would give two keys for one thing.
fn number<T: FromStr>(digits: &str) -> Option<T> {
    digits.parse().ok().filter(|_| digits == "0" || digits.starts_with(|first| matches!(first, '1'..='9')))
}

/// Identifies a placement: one assignment of one instance to one host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PlacementId {
    pub service: Name,
    pub id: u32,
    /// The fencing token. It is higher than that of the instance's earlier placements.
    pub token: Revision,
    pub host: Name,
}

impl PlacementId {
    pub fn key(&self, prefix: &str) -> Bytes {
        format!("{prefix}{}/{}/{}/{}", self.host, self.service, self.id, self.token).into()
    }

    /// A lower bound for range lookups, which sorts before every placement of the given instance.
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

impl fmt::Display for PlacementId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "instance {} of {}", self.id, self.service)
    }
}

/// A parsed key of one of the service records.
pub enum Key<'a> {
    Service(&'a str),
    Lock,
    Drain(&'a str),
    Rollout(&'a str),
    Placement(PlacementId),
    LastHost(&'a str, u32),
    KnownHost(&'a str),
    Fence,
    Host(&'a str),
    Report(PlacementId),
}

impl<'a> Key<'a> {
    /// Parses a key. `None` for any other key, which the scheduler and agents must leave alone.
    pub fn read(key: &'a [u8]) -> Option<Self> {
        let key = str::from_utf8(key).ok()?;
        let service = |prefix| key.strip_prefix(prefix).filter(|name| names::service(name).is_ok());
        let host = |prefix| key.strip_prefix(prefix).filter(|name| names::host(name).is_ok());
        let placement_id = |prefix| key.strip_prefix(prefix).and_then(PlacementId::read);
        let last_host = || {
            let (name, id) = key.strip_prefix(LAST_HOSTS)?.split_once('/')?;
            names::service(name).ok().and(number(id)).map(|id| Self::LastHost(name, id))
        };
        match key {
            LOCK => Some(Self::Lock),
            FENCE => Some(Self::Fence),
            _ => (placement_id(PLACEMENTS).map(Self::Placement))
                .or_else(|| placement_id(REPORTS).map(Self::Report))
                .or_else(|| service(SERVICES).map(Self::Service))
                .or_else(|| service(ROLLOUTS).map(Self::Rollout))
                .or_else(|| host(HOSTS).map(Self::Host))
                .or_else(last_host)
                .or_else(|| host(KNOWN_HOSTS).map(Self::KnownHost))
                .or_else(|| host(DRAINS).map(Self::Drain)),
        }
    }
}
