//! Parses a DNS name within the domain into what it refers to.

use core::net::IpAddr;

use crate::discovery::registry::names;
use crate::discovery::registry::names::DNS_KINDS;

/// What a queried DNS name refers to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    Service {
        name: String,
        tag: Option<String>,
    },
    Node(String),
    Address(IpAddr),
    /// The domain itself.
    Apex,
    /// A name with names below it, but no records. It must exist, or resolvers that query label by label would stop.
    Branch,
    Nothing,
}

/// Parses the lower-case labels before the domain. Also returns the datacenter, if the name includes one.
pub fn parse<'a>(labels: &[&'a str]) -> (Subject, Option<&'a str>) {
    let (rest, kind, datacenter) = match *labels {
        [] => return (Subject::Apex, None),
        [ref rest @ .., kind] if DNS_KINDS.contains(&kind) => (rest, kind, None),
        [datacenter] if names::datacenter(datacenter).is_ok() => return (Subject::Branch, None),
        [ref rest @ .., kind, datacenter] if DNS_KINDS.contains(&kind) => (rest, kind, Some(datacenter)),
        // As in Consul, the names of RFC 2782 may leave out the label `service`.
        [tag] | [_, tag] if tag.starts_with('_') && labels[0].starts_with('_') => (labels, "service", None),
        [tag, datacenter] | [_, tag, datacenter] if tag.starts_with('_') && labels[0].starts_with('_') => {
            (&labels[..labels.len() - 1], "service", Some(datacenter))
        }
        _ => return (Subject::Nothing, None),
    };
    let service = |name: &str, tag: Option<String>| match names::service(name) {
        Ok(()) => Subject::Service { name: name.to_owned(), tag },
        Err(_) => Subject::Nothing,
    };
    let subject = match (kind, rest) {
        (_, []) => Subject::Branch,
        ("service", [tag]) if tag.starts_with('_') => Subject::Branch,
        ("service", [name, tag]) if name.starts_with('_') && tag.starts_with('_') => {
            service(&name[1..], (*tag != "_tcp").then(|| tag[1..].to_owned()))
        }
        ("service", [tag @ .., name]) => service(name, (!tag.is_empty()).then(|| tag.join("."))),
        ("node", name) => Subject::Node(name.join(".")),
        (_, [digits]) => address_of(digits).map_or(Subject::Nothing, Subject::Address),
        _ => Subject::Nothing,
    };
    (subject, datacenter)
}

pub fn label_of(address: IpAddr) -> String {
    match address {
        IpAddr::V4(address) => format!("{:08x}", address.to_bits()),
        IpAddr::V6(address) => format!("{:032x}", address.to_bits()),
    }
}

fn address_of(digits: &str) -> Option<IpAddr> {
    let bits = u128::from_str_radix(digits, 16).ok()?;
    let candidates = [IpAddr::V4((bits as u32).into()), IpAddr::V6(bits.into())];
    candidates.into_iter().find(|&address| label_of(address) == digits)
}
