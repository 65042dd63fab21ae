//! Validates names and addresses. The rules are strict, because names end up in keys, DNS and terminals.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const LABEL_BYTES_MAX: usize = 63;
const NAME_BYTES_MAX: usize = 253;
pub const TAG_BYTES_MAX: usize = 1024;
const METADATA_KEY_BYTES_MAX: usize = 128;
const METADATA_VALUE_BYTES_MAX: usize = 512;
/// The labels that give a DNS name's kind. No datacenter may have these names, since both can precede the domain.
pub const DNS_KINDS: [&str; 3] = ["service", "node", "addr"];

/// An invalid name or address, with the reason.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("bad {part} {text:?}: {reason}")]
pub struct BadInput {
    part: &'static str,
    text: String,
    reason: String,
}

impl BadInput {
    pub fn new(part: &'static str, text: &str, reason: impl Into<String>) -> Self {
        Self { part, text: text.chars().take(2 * NAME_BYTES_MAX).collect(), reason: reason.into() }
    }
}

fn word(text: &str, bytes_max: usize, allowed: fn(char) -> bool, advice: &str) -> Result<(), String> {
    match text.chars().find(|&character| !allowed(character)) {
        Some(character) => Err(format!("it has {character:?}; use {advice}")),
        None if text.is_empty() => Err("it is empty".to_owned()),
        None if text.len() > bytes_max => Err(format!("it is longer than {bytes_max} bytes")),
        None => Ok(()),
    }
}

fn label(part: &'static str, text: &str) -> Result<(), BadInput> {
    let allowed = |character| matches!(character, 'a'..='z' | '0'..='9' | '-' | '_');
    let checked = match text.chars().next() {
        Some(first @ ('-' | '_')) => Err(format!("it begins with {first:?}")),
        _ => word(text, LABEL_BYTES_MAX, allowed, "lower-case letters, digits, - and _"),
    };
    checked.map_err(|reason| BadInput::new(part, text, reason))
}

pub fn service(text: &str) -> Result<(), BadInput> {
    label("service name", text)
}

pub fn datacenter(text: &str) -> Result<(), BadInput> {
    if DNS_KINDS.contains(&text) {
        return Err(BadInput::new("datacenter", text, "DNS names use that word for something else"));
    }
    label("datacenter", text)
}

/// Validates the name that an agent gives its host.
pub fn host(text: &str) -> Result<(), BadInput> {
    let allowed = |character: char| character.is_ascii_alphanumeric() || matches!(character, '-' | '_' | '.');
    word(text, NAME_BYTES_MAX, allowed, "letters, digits, dots, - and _")
        .map_err(|why| BadInput::new("host name", text, why))
}

pub fn id(text: &str) -> Result<(), BadInput> {
    let allowed = |character: char| character.is_ascii_graphic() && character != '/';
    word(text, 2 * NAME_BYTES_MAX, allowed, "ASCII without spaces and /").map_err(|why| BadInput::new("id", text, why))
}

pub fn tag(text: &str) -> Result<(), BadInput> {
    let checked = word(text, TAG_BYTES_MAX, |character| !character.is_control(), "text without control characters");
    checked.map_err(|reason| BadInput::new("tag", text, reason))
}

/// Whether `text` is up to 63 bytes of ASCII without spaces. Programs of protocol version 1 accept no other tag.
pub fn is_short_word(text: &str) -> bool {
    (1..=LABEL_BYTES_MAX).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic())
}

/// Validates one entry of an instance's metadata, by Consul's rules.
pub fn metadata(key: &str, value: &str) -> Result<(), BadInput> {
    let allowed = |character: char| character.is_ascii_alphanumeric() || matches!(character, '-' | '_');
    let bad = |reason| BadInput::new("metadata key", key, reason);
    word(key, METADATA_KEY_BYTES_MAX, allowed, "letters, digits, - and _").map_err(bad)?;
    if value.len() > METADATA_VALUE_BYTES_MAX {
        return Err(bad(format!("its value is longer than {METADATA_VALUE_BYTES_MAX} bytes")));
    }
    Ok(())
}

pub fn host_name(text: &str) -> Result<(), String> {
    let allowed = |character: char| character.is_ascii_alphanumeric() || matches!(character, '-' | '_' | '.');
    word(text, NAME_BYTES_MAX, allowed, "letters, digits, dots, - and _")?;
    let labels = || text.strip_suffix('.').unwrap_or(text).split('.');
    if labels().any(|label| label.is_empty() || label.len() > LABEL_BYTES_MAX) {
        return Err(format!("it has a label that is empty or longer than {LABEL_BYTES_MAX} bytes"));
    } else if labels().all(|label| label.bytes().all(|byte| byte.is_ascii_digit())) {
        return Err("it is not an IPv4 address".to_owned());
    }
    Ok(())
}

pub fn tls_name(text: &str) -> Result<(), BadInput> {
    let checked = if text.parse::<IpAddr>().is_ok() { Ok(()) } else { host_name(text) };
    checked.map_err(|reason| BadInput::new("TLS name", text, reason))
}

/// The host part of a `host:port` address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host<'a> {
    Ip(IpAddr),
    Name(&'a str),
}

pub fn address(text: &str) -> Result<(Host<'_>, u16), BadInput> {
    let bad = |reason: String| BadInput::new("address", text, reason);
    if text.contains("://") {
        return Err(bad("it has a scheme; write host:port".to_owned()));
    }
    let parts = text.rsplit_once(':').filter(|_| !text.ends_with(']'));
    let (host, port) = parts.ok_or_else(|| bad("it has no port; write host:port".to_owned()))?;
    let number = port.parse().ok().filter(|&number| number > 0 && !port.starts_with('+'));
    let number = number.ok_or_else(|| bad(format!("the port {port:?} is not a number from 1 to 65535")))?;
    Ok((host_of(host, text)?, number))
}

/// Parses `host`, which is the part of `address` before the port.
pub fn host_of<'a>(host: &'a str, address: &str) -> Result<Host<'a>, BadInput> {
    let bad = |reason: String| BadInput::new("address", address, reason);
    let parsed = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(inner) => inner.parse::<Ipv6Addr>().map(|ip| Host::Ip(ip.into())).or(Err("it is not IPv6".to_owned())),
        None if host.parse::<Ipv6Addr>().is_ok() => Err("an IPv6 address needs brackets".to_owned()),
        None => host
            .parse::<Ipv4Addr>()
            .map(|ip| Host::Ip(ip.into()))
            .or_else(|_| host_name(host).map(|()| Host::Name(host))),
    };
    match parsed.map_err(|reason| bad(format!("the host {host:?} will not do: {reason}")))? {
        Host::Ip(ip) if ip.is_unspecified() => Err(bad(format!("the host {host:?} is no place to connect to"))),
        host => Ok(host),
    }
}
