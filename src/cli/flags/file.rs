//! Reads etcd's YAML configuration file as flags.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use yaml_rust2::{Yaml, YamlLoader};

const FILE_BYTES_MAX: u64 = 1 << 20;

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

/// Flag names with their values. Keys without a value are left out.
pub fn read(path: &Path) -> Result<Vec<(String, String)>, String> {
    let documents = YamlLoader::load_from_str(&text_of(path)?)
        .map_err(|error| format!("line {} is not valid YAML: {}", error.marker().line(), error.info()))?;
    let mut documents = documents.into_iter().filter(|document| !document.is_null() && !document.is_badvalue());
    let top = match (documents.next(), documents.next()) {
        (Some(Yaml::Hash(top)), None) => top,
        (None, _) => return Err("it holds no settings".to_owned()),
        (_, None) => return Err("it is not made of `key: value` lines".to_owned()),
        (_, Some(_)) => return Err("it holds more than one YAML document".to_owned()),
    };
    let mut settings = Vec::new();
    for (key, value) in &top {
        let key = text(key).ok_or("one of its keys is not text")?;
        let Yaml::Hash(section) = value else {
            let value = text(value).ok_or_else(|| format!("{key} has to be a value, or a list of values"))?;
            settings.push((key, value));
            continue;
        };
        for (inner, value) in section {
            let inner = text(inner).unwrap_or_default();
            let value = text(value).ok_or_else(|| format!("{key}.{inner} has to be a value, or a list of values"))?;
            if !value.is_empty() {
                // A misspelt key here could leave a port unguarded, so it is more than a warning.
                settings.push((flag_of(&key, &inner).ok_or_else(|| format!("{key}.{inner} is no setting"))?, value));
            }
        }
    }
    settings.retain(|(_, value)| !value.is_empty());
    Ok(settings)
}

pub fn text_of(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot read it: {error}"))? as u64 > FILE_BYTES_MAX {
        return Err("it is larger than 1 MiB".to_owned());
    }
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => str::from_utf8(&bytes).ok().map(str::to_owned),
    };
    let text = text.filter(|text| !text.contains('\0')).ok_or("its encoding is unknown; save it as UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn flag_of(section: &str, key: &str) -> Option<String> {
    let security = SECURITY_KEYS.iter().find(|(own, ..)| *own == key);
    match section {
        "client-transport-security" => security.map(|(_, flag, _)| (*flag).to_owned()).filter(|flag| !flag.is_empty()),
        "peer-transport-security" => security.map(|(.., flag)| (*flag).to_owned()),
        "socket-options" => Some(format!("socket-{key}")),
        "discovery-config" => Some(format!("discovery-{}", key.trim_start_matches("discovery-"))),
        _ => None,
    }
}

/// A list becomes its items with commas between.
fn text(value: &Yaml) -> Option<String> {
    match value {
        Yaml::Null => Some(String::new()),
        Yaml::String(text) | Yaml::Real(text) => Some(text.trim().to_owned()),
        Yaml::Integer(number) => Some(number.to_string()),
        Yaml::Boolean(switch) => Some(switch.to_string()),
        Yaml::Array(items) => items.iter().map(text).collect::<Option<Vec<_>>>().map(|items| items.join(",")),
        _ => None,
    }
}
