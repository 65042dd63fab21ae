//! A simple model of ACLs and logins.

use std::net::IpAddr;

use quorate_state::proto::znode::{Acl, Principal};
use quorate_state::zookeeper::Code;

use crate::zookeeper::identities::LOGINS;

/// Whether `acl` gives `principals` any of the `wanted` permissions.
pub fn allows(acl: &[Acl], wanted: i32, principals: &[Principal]) -> bool {
    let is_named = |entry: &Acl| {
        let mut own = principals.iter().filter(|own| own.scheme == entry.scheme);
        match entry.scheme.as_str() {
            "world" => true,
            "ip" => own.any(|own| is_in_network(&own.id, &entry.id)),
            _ => own.any(|own| own.id == entry.id),
        }
    };
    acl.iter().any(|entry| entry.permissions & wanted != 0 && is_named(entry))
        || principals.iter().any(|own| own.scheme == "super")
}

/// The ACL that a znode gets when `principals` ask for `asked`.
pub fn stored_acl(asked: &[Acl], principals: &[Principal]) -> Result<Vec<Acl>, Code> {
    let logins: Vec<_> = principals.iter().filter(|own| matches!(own.scheme.as_str(), "digest" | "x509")).collect();
    let is_valid = |entry: &Acl| match entry.scheme.as_str() {
        "world" => entry.id == "anyone",
        "auth" => !logins.is_empty(),
        "digest" => entry.id.split_once(':').is_some_and(|(_, digest)| !digest.is_empty() && !digest.contains(':')),
        "ip" => network_bits(&entry.id).is_some(),
        "x509" => entry.id.contains('='),
        _ => false,
    };
    if asked.is_empty() || !asked.iter().all(is_valid) {
        return Err(Code::INVALID_ACL);
    }
    let mut stored = Vec::new();
    for (_, entry) in asked.iter().enumerate().filter(|&(at, entry)| !asked[..at].contains(entry)) {
        if entry.scheme == "auth" {
            stored.extend(logins.iter().map(|own| Acl::new(entry.permissions, &own.scheme, &own.id)));
        } else {
            stored.push(entry.clone());
        }
    }
    Ok(stored)
}

/// Adds what a `digest` login proves to a connection's principals.
pub fn log_in(principals: &mut Vec<Principal>, secret: &[u8], super_digest: Option<&str>) {
    let login = LOGINS.into_iter().find(|login| login.secret.as_bytes() == secret).expect("clients use these logins");
    if principals.iter().all(|own| own.id != login.id) {
        if super_digest == Some(login.id) {
            principals.push(Principal::new("super", ""));
        }
        principals.push(Principal::new("digest", login.id));
    }
}

/// The width of an address or a network, and the leading bits that it fixes.
fn network_bits(text: &str) -> Option<(usize, Vec<bool>)> {
    let (address, length) = text.split_once('/').unzip();
    let octets = match address.unwrap_or(text).parse().ok()? {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let bits: Vec<_> = octets.iter().flat_map(|octet| (0..8).rev().map(move |bit| (octet >> bit) & 1 == 1)).collect();
    let length = length.map_or(Ok(bits.len()), str::parse).ok()?;
    Some((bits.len(), bits.get(..length)?.to_vec()))
}

fn is_in_network(address: &str, network: &str) -> bool {
    let both = network_bits(address).zip(network_bits(network));
    both.is_some_and(|((own_width, own), (width, fixed))| own_width == width && own.starts_with(&fixed))
}
