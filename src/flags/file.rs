//! Reads etcd's YAML configuration file as flags.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::yaml::Node;
use super::{spelling, values, yaml};

const FILE_BYTES_MAX: u64 = 1 << 20;
pub const CLIENT_SECTION: &str = "client-transport-security";
pub const PEER_SECTION: &str = "peer-transport-security";
const SOCKET_SECTION: &str = "socket-options";
const DISCOVERY_SECTION: &str = "discovery-config";
const SECTIONS: [&str; 4] = [CLIENT_SECTION, PEER_SECTION, SOCKET_SECTION, DISCOVERY_SECTION];

/// Each key of a `*-transport-security` section, with its flag for clients and for peers.
const SECURITY_KEYS: [(&str, &str, &str); 11] = [
    ("cert-file", "cert-file", "peer-cert-file"),
    ("key-file", "key-file", "peer-key-file"),
    ("client-cert-file", "client-cert-file", "peer-client-cert-file"),
    ("client-key-file", "client-key-file", "peer-client-key-file"),
    ("client-cert-auth", "client-cert-auth", "peer-client-cert-auth"),
    ("trusted-ca-file", "trusted-ca-file", "peer-trusted-ca-file"),
    ("auto-tls", "auto-tls", "peer-auto-tls"),
    ("crl-file", "client-crl-file", "peer-crl-file"),
    ("allowed-cn", "client-cert-allowed-cn", "peer-cert-allowed-cn"),
    ("allowed-hostname", "client-cert-allowed-hostname", "peer-cert-allowed-hostname"),
    ("skip-client-san-verification", "", "peer-skip-client-san-verification"),
];

/// One key of the configuration file, with its value.
pub struct Entry {
    /// The key, in lower case since etcd ignores case. A key in a section is `section.key`.
    pub key: String,
    /// The value as text, or `None` if it is neither a scalar nor a list of scalars.
    pub value: Option<String>,
}

/// Reads the entries of a configuration file. Keys without a value are left out.
pub fn read(path: &Path, warnings: &mut Vec<String>) -> Result<Vec<Entry>, String> {
    let mut all = Vec::new();
    let document = yaml::load(&text_of(path)?, warnings)?;
    let top = match &*document {
        Node::Map { entries, .. } => entries,
        Node::Null => &Default::default(),
        _ => return Err("it is not made of `key: value` lines".to_owned()),
    };
    for (key, node) in top {
        let key = key.to_lowercase();
        let is_like_a_section = SECTIONS.iter().any(|section| spelling::typos(&key, section).is_some());
        match &**node {
            // Any other map with an anchor is there only to be merged somewhere else.
            Node::Map { entries, has_anchor } if is_like_a_section || !has_anchor => {
                let entry =
                    |inner: &str, node| Entry { key: format!("{key}.{}", inner.to_lowercase()), value: text(node) };
                all.extend(entries.iter().map(|(inner, node)| entry(inner, node)));
            }
            // As in etcd, `name: 01` is the member 1, whose folder is `1.etcd`.
            Node::Scalar { text, is_plain: true } if key == "name" && text.parse::<i64>().is_ok() => {
                all.push(Entry { key, value: values::integer(text).map(|number| number.to_string()) });
            }
            node => all.push(Entry { key, value: text(node) }),
        }
    }
    all.retain(|entry| entry.value.as_deref() != Some(""));
    if let Some(Entry { key, .. }) = all.iter().find(|entry| SECTIONS.contains(&entry.key.as_str())) {
        return Err(format!("{key} has to be a section of `key: value` lines"));
    } else if all.is_empty() {
        warnings.push("there are no settings, so all have their defaults".to_owned());
    }
    Ok(all)
}

pub fn text_of(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot read it: {error}"))? as u64 > FILE_BYTES_MAX {
        return Err("it is larger than 1 MiB".to_owned());
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        return Err("its encoding is unknown; save it as UTF-8".to_owned());
    }
    Ok(text.into_owned())
}

pub fn flag_of(section: &str, key: &str) -> Option<String> {
    let security = SECURITY_KEYS.iter().find(|(own, ..)| *own == key);
    match section {
        CLIENT_SECTION => security.map(|(_, flag, _)| (*flag).to_owned()).filter(|flag| !flag.is_empty()),
        PEER_SECTION => security.map(|(.., flag)| (*flag).to_owned()),
        SOCKET_SECTION => Some(format!("socket-{key}")),
        DISCOVERY_SECTION => Some(format!("discovery-{}", key.trim_start_matches("discovery-"))),
        _ => None,
    }
}

/// Returns each key of the security sections, as `section.key`, with its flag.
pub fn security_keys() -> impl Iterator<Item = (String, String)> {
    let in_section = |section| {
        SECURITY_KEYS.iter().filter_map(move |(key, ..)| Some((format!("{section}.{key}"), flag_of(section, key)?)))
    };
    [CLIENT_SECTION, PEER_SECTION].into_iter().flat_map(in_section)
}

/// Returns a scalar's text, or a list's items joined with commas.
fn text(node: &Node) -> Option<String> {
    let scalar = |node: &Node| match node {
        Node::Null => Some(String::new()),
        Node::Scalar { text, .. } => Some(text.trim().to_owned()),
        _ => None,
    };
    match node {
        Node::List(items) => items.iter().map(|item| scalar(item)).collect::<Option<Vec<_>>>().map(|all| all.join(",")),
        other => scalar(other),
    }
}
