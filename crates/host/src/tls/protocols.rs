//! Which TLS versions and cipher suites may be negotiated.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};
use rustls::{SupportedCipherSuite, SupportedProtocolVersion};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    Tls12,
    Tls13,
}

/// The allowed TLS versions and cipher suites.
#[derive(Clone, Debug)]
pub struct Protocols {
    pub(super) versions: Vec<&'static SupportedProtocolVersion>,
    pub(super) provider: Arc<CryptoProvider>,
}

#[allow(deprecated, reason = "it is marked for lacking post-quantum key exchange, which docs/tls.md states")]
fn provider() -> CryptoProvider {
    ring::default_provider()
}

impl Default for Protocols {
    fn default() -> Self {
        Self { versions: rustls::ALL_VERSIONS.to_vec(), provider: Arc::new(provider()) }
    }
}

impl Protocols {
    /// Selects the versions and suites, and also returns the names in `suites` that rustls lacks. Suites go by their
    /// IANA names, and an empty list allows all. As in etcd, a list with no TLS 1.3 suite does not restrict that
    /// version.
    pub fn new(min: Version, max: Version, suites: &[String]) -> Result<(Self, Vec<String>), String> {
        if min > max {
            return Err("--tls-min-version is above --tls-max-version".to_owned());
        }
        let mut provider = provider();
        let all = provider.cipher_suites.clone();
        let lacking = suites.iter().filter(|name| !all.iter().any(|suite| is_named(suite, name))).cloned().collect();
        let versions = [(Version::Tls13, &rustls::version::TLS13), (Version::Tls12, &rustls::version::TLS12)];
        let versions = versions.into_iter().filter(|(version, _)| (min..=max).contains(version));
        let versions: Vec<_> = versions.map(|(_, supported)| supported).collect();
        if !suites.is_empty() {
            let listed = |suite: &SupportedCipherSuite| suites.iter().any(|name| is_named(suite, name));
            let usable = |suite: &SupportedCipherSuite| versions.contains(&suite.version());
            if !all.iter().any(|suite| listed(suite) && usable(suite)) {
                let choices: Vec<_> = all.iter().filter(|suite| usable(suite)).map(iana_name).collect();
                let choices = choices.join(", ");
                return Err(format!(
                    "none of --cipher-suites is on offer in the allowed TLS versions; choose from {choices}"
                ));
            }
            let lists_tls13 = all.iter().any(|suite| suite.tls13().is_some() && listed(suite));
            provider.cipher_suites.retain(|suite| listed(suite) || (suite.tls13().is_some() && !lists_tls13));
        }
        Ok((Self { versions, provider: Arc::new(provider) }, lacking))
    }
}

fn iana_name(suite: &SupportedCipherSuite) -> String {
    suite.suite().as_str().unwrap_or_default().replace("TLS13_", "TLS_")
}

/// Whether `name` names the suite. Go also accepts the names of the ChaCha20 suites without their hash.
fn is_named(suite: &SupportedCipherSuite, name: &str) -> bool {
    let own = iana_name(suite);
    own == name || (name.ends_with("_POLY1305") && own.strip_suffix("_SHA256") == Some(name))
}
