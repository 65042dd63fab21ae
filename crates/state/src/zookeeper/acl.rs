//! ZooKeeper's ACLs, which say who may do what to a znode. Writes are checked against them in `edit.rs`, and reads in
//! `clients/reads.rs`.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use sha1::{Digest, Sha1};

use super::Code;
pub use crate::proto::znode::{Acl, Principal};

pub const READ: i32 = 1;
pub const WRITE: i32 = 2;
pub const CREATE: i32 = 4;
pub const DELETE: i32 = 8;
pub const ADMIN: i32 = 16;
pub const ALL: i32 = 31;

pub const DIGEST: &str = "digest";
pub const IP: &str = "ip";
pub const X509: &str = "x509";
/// The scheme of the super user. No ACL can name it, and it passes every ACL check.
pub const SUPER: &str = "super";
const WORLD: (&str, &str) = ("world", "anyone");
/// The scheme that stands for every identity that the caller has logged in with.
const AUTH: &str = "auth";
/// What a caller without ADMIN is shown in place of a digest.
const MASK: &str = "x";
const ENTRIES_MAX: usize = 1024;
/// The limit on the total `cost` of the ACL checks in one multi.
pub const COST_MAX: usize = 1 << 20;

impl Acl {
    pub fn new(permissions: i32, scheme: &str, id: &str) -> Self {
        Self { permissions, scheme: scheme.to_owned(), id: id.to_owned() }
    }

    pub fn for_anyone(permissions: i32) -> Self {
        Self::new(permissions, WORLD.0, WORLD.1)
    }

    pub fn masked(&self) -> Self {
        match self.id.split_once(':').filter(|_| self.scheme == DIGEST) {
            Some((user, _)) => Self { id: format!("{user}:{MASK}"), ..self.clone() },
            None => self.clone(),
        }
    }

    pub fn is_masked(&self) -> bool {
        self.scheme == DIGEST && self.id.split_once(':').is_some_and(|(_, digest)| digest == MASK)
    }

    pub fn is_valid(&self) -> bool {
        match self.scheme.as_str() {
            DIGEST => self.id.trim_end_matches(':').split(':').count() == 2,
            IP => network(&self.id).is_some(),
            X509 => self.id.contains('='),
            _ => self.is_for_anyone(),
        }
    }

    fn is_for_anyone(&self) -> bool {
        (self.scheme.as_str(), self.id.as_str()) == WORLD
    }

    fn names(&self, principal: &Principal) -> bool {
        self.scheme == principal.scheme
            && if self.scheme == IP { is_in_network(&principal.id, &self.id) } else { self.id == principal.id }
    }
}

impl Principal {
    pub fn new(scheme: &str, id: impl Into<String>) -> Self {
        Self { scheme: scheme.to_owned(), id: id.into() }
    }

    /// The digest principal for `user:password`. Any password is accepted: it only matters whether an ACL names it.
    pub fn by_password(secret: &[u8]) -> Self {
        let text = String::from_utf8_lossy(secret);
        let user = text.split(':').next().unwrap_or_default();
        Self::new(DIGEST, format!("{user}:{}", BASE64_STANDARD.encode(Sha1::digest(text.as_bytes()))))
    }

    /// The principal as `whoAmI` shows it, without the password's digest.
    pub fn shown(&self) -> Self {
        let user = self.id.split(':').next().filter(|_| self.scheme == DIGEST);
        Self::new(&self.scheme, user.unwrap_or(&self.id))
    }
}

/// The most comparisons that checking `acl` against `principals` can take.
pub fn cost(acl: &[Acl], principals: &[Principal]) -> usize {
    acl.len() * principals.len().max(1)
}

/// Checks that `acl` grants `principals` at least one of the `wanted` permissions.
pub fn check(acl: &[Acl], wanted: i32, principals: &[Principal]) -> Result<(), Code> {
    let grants = |entry: &Acl| {
        entry.permissions & wanted != 0 && (entry.is_for_anyone() || principals.iter().any(|each| entry.names(each)))
    };
    let allowed = acl.iter().any(grants) || principals.iter().any(|principal| principal.scheme == SUPER);
    if allowed { Ok(()) } else { Err(Code::NO_AUTH) }
}

/// Validates a requested ACL, and returns the ACL to store: without duplicates, and with `auth` entries expanded.
pub fn resolve(asked: &[Acl], principals: &[Principal]) -> Result<Vec<Acl>, Code> {
    let mut acl = Vec::new();
    for (at, entry) in asked.iter().enumerate() {
        let length = acl.len();
        if at >= ENTRIES_MAX {
            return Err(Code::INVALID_ACL);
        } else if asked[..at].contains(entry) {
            continue;
        } else if entry.scheme == AUTH {
            let logins = principals.iter().filter(|principal| [DIGEST, X509].contains(&principal.scheme.as_str()));
            acl.extend(logins.map(|login| Acl::new(entry.permissions, &login.scheme, &login.id)));
        } else if entry.is_valid() {
            acl.push(entry.clone());
        }
        if acl.len() == length || acl.len() > ENTRIES_MAX {
            return Err(Code::INVALID_ACL);
        }
    }
    if acl.is_empty() { Err(Code::INVALID_ACL) } else { Ok(acl) }
}

/// Parses an address or a CIDR network into the address and the number of trailing bits to ignore.
fn network(text: &str) -> Option<(IpAddr, u32)> {
    let (address, bits) = text.split_once('/').map_or((text, None), |(address, bits)| (address, Some(bits)));
    let address: IpAddr = address.parse().ok()?;
    let width: u32 = if address.is_ipv4() { 32 } else { 128 };
    Some((address, width.checked_sub(bits.map_or(Ok(width), str::parse).ok()?)?))
}

fn is_in_network(address: &str, text: &str) -> bool {
    let Some(((network, free_bits), address)) = network(text).zip(address.parse().ok()) else { return false };
    let difference = match (network, address) {
        (IpAddr::V4(network), IpAddr::V4(address)) => (network.to_bits() ^ address.to_bits()).into(),
        (IpAddr::V6(network), IpAddr::V6(address)) => network.to_bits() ^ address.to_bits(),
        _ => return false,
    };
    difference.unbounded_shr(free_bits) == 0
}
