//! The TLS flags. A flag that could not take effect causes an error or a warning, and is never silently ignored.

use std::path::{Path, PathBuf};

use clap::Args;
use quorate_host::tls::{
    ClientRules, ClientTlsSettings, Identity, KeyPair, Protocols, SelfSigned, ServerTlsSettings, Trust, Version,
};
use quorate_log::url::Url;

use super::Notes;
use super::values::List;
use crate::member::NetworkConfig;

#[derive(Args, Clone)]
#[command(next_help_heading = "TLS")]
pub struct SecurityFlags {
    /// The certificate shown to clients
    #[arg(long, value_name = "FILE")]
    cert_file: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Clients have to show a certificate from one of these CAs
    #[arg(long, value_name = "FILE")]
    trusted_ca_file: Option<PathBuf>,
    /// Take the common name of a client's certificate as its user
    #[arg(long)]
    client_cert_auth: bool,
    /// Refuse the client certificates on this revocation list
    #[arg(long, value_name = "FILE")]
    client_crl_file: Option<PathBuf>,
    /// A client's certificate has to have one of these common names
    #[arg(long, value_name = "NAMES")]
    client_cert_allowed_cn: Option<List<String>>,
    /// A client's certificate has to be valid for one of these hosts
    #[arg(long, value_name = "HOSTS")]
    client_cert_allowed_hostname: Option<List<String>>,
    /// Show clients a self-signed certificate, kept in the data folder
    #[arg(long)]
    auto_tls: bool,
    #[arg(long, value_name = "FILE", hide = true)]
    client_cert_file: Option<PathBuf>,
    #[arg(long, value_name = "FILE", hide = true)]
    client_key_file: Option<PathBuf>,
    /// The certificate shown to other members
    #[arg(long, value_name = "FILE")]
    peer_cert_file: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE")]
    peer_key_file: Option<PathBuf>,
    /// The certificate shown when connecting to other members [default: --peer-cert-file]
    #[arg(long, value_name = "FILE")]
    peer_client_cert_file: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE")]
    peer_client_key_file: Option<PathBuf>,
    /// Other members have to show a certificate from one of these CAs
    #[arg(long, value_name = "FILE")]
    peer_trusted_ca_file: Option<PathBuf>,
    /// Insist on that: it is an error to leave out --peer-trusted-ca-file
    #[arg(long)]
    peer_client_cert_auth: bool,
    /// Refuse the members' certificates on this revocation list
    #[arg(long, value_name = "FILE")]
    peer_crl_file: Option<PathBuf>,
    /// A connecting member's certificate has to have one of these common names
    #[arg(long, value_name = "NAMES")]
    peer_cert_allowed_cn: Option<List<String>>,
    /// A connecting member's certificate has to be valid for one of these hosts
    #[arg(long, value_name = "HOSTS")]
    peer_cert_allowed_hostname: Option<List<String>>,
    /// Let a member connect from an address that its certificate does not name
    #[arg(long)]
    peer_skip_client_san_verification: bool,
    /// Encrypt traffic between members with self-signed certificates, which prove nothing
    #[arg(long)]
    peer_auto_tls: bool,
    /// How long a self-signed certificate lasts
    #[arg(long, value_name = "YEARS", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    self_signed_cert_validity: u8,
    /// The cipher suites to allow, by their IANA names [default: all on offer]
    #[arg(long, value_name = "SUITES")]
    cipher_suites: Option<List<String>>,
    #[command(flatten)]
    protocols: ProtocolFlags,
}

#[derive(Args, Clone)]
pub struct ProtocolFlags {
    /// TLS1.2 or TLS1.3
    #[arg(long, value_name = "VERSION", default_value = "TLS1.2", value_parser = version)]
    tls_min_version: Version,
    /// TLS1.2 or TLS1.3
    #[arg(long, value_name = "VERSION", default_value = "TLS1.3", value_parser = version)]
    tls_max_version: Version,
}

impl ProtocolFlags {
    pub fn with_suites(&self, suites: &[String], notes: &mut Notes) -> Result<Protocols, String> {
        let (protocols, lacking) = Protocols::new(self.tls_min_version, self.tls_max_version, suites)?;
        if !lacking.is_empty() {
            notes.warn(format!("these cipher suites are not on offer, and are left out: {}", lacking.join(", ")));
        }
        Ok(protocols)
    }
}

fn version(text: &str) -> Result<Version, &'static str> {
    match text {
        "TLS1.2" => Ok(Version::Tls12),
        "TLS1.3" => Ok(Version::Tls13),
        _ => Err("it is neither TLS1.2 nor TLS1.3"),
    }
}

pub fn key_pair(
    prefix: &str,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
) -> Result<Option<KeyPair>, String> {
    match (cert_file, key_file) {
        (Some(cert_file), Some(key_file)) => Ok(Some(KeyPair { cert_file, key_file })),
        (None, None) => Ok(None),
        _ => Err(format!("--{prefix}cert-file and --{prefix}key-file go together; give both")),
    }
}

impl SecurityFlags {
    pub fn apply(self, network: &mut NetworkConfig, data_dir: &Path, notes: &mut Notes) -> Result<(), String> {
        let items = |list: Option<List<String>>| list.map(|list| list.0).unwrap_or_default();
        let has_tls = |urls: &[Url]| urls.iter().any(|url| url.tls);
        let client_urls =
            [&network.client_urls[..], &network.client_http_urls, &network.zookeeper_urls, &network.consul_urls]
                .concat();
        let clients_have_tls = has_tls(&client_urls) || has_tls(&network.metrics_urls);
        let peers_have_tls = has_tls(&network.peers.urls);
        let protocols = match self.protocols.with_suites(&items(self.cipher_suites), notes) {
            Err(problem) if !clients_have_tls && !peers_have_tls => {
                notes.warn(format!("no port has TLS, or else this would be an error: {problem}"));
                self.protocols.with_suites(&[], notes)?
            }
            protocols => protocols?,
        };
        let client_pair = match key_pair("", self.cert_file, self.key_file) {
            Err(problem) if !clients_have_tls => {
                notes.warn(format!("no client port has TLS, or else this would be an error: {problem}"));
                None
            }
            pair => pair?,
        };
        if self.client_cert_file.is_some() || self.client_key_file.is_some() {
            notes.inform("--client-cert-file and --client-key-file have no meaning here: a member never dials its own client port");
        }
        let clients = TlsFlagSet {
            name: "client",
            prefix: "",
            given: client_pair,
            auto: self.auto_tls,
            cert_auth: self.client_cert_auth,
            ca_file: self.trusted_ca_file,
            crl_file: self.client_crl_file,
            common_names: items(self.client_cert_allowed_cn),
            hostnames: items(self.client_cert_allowed_hostname),
            check_origin: false,
        };
        let peers = TlsFlagSet {
            name: "peer",
            prefix: "peer-",
            given: key_pair("peer-", self.peer_cert_file, self.peer_key_file)?,
            auto: self.peer_auto_tls,
            cert_auth: self.peer_client_cert_auth,
            ca_file: self.peer_trusted_ca_file,
            crl_file: self.peer_crl_file,
            common_names: items(self.peer_cert_allowed_cn),
            hostnames: items(self.peer_cert_allowed_hostname),
            check_origin: !self.peer_skip_client_san_verification,
        };
        let peers_self_signed =
            peers.auto && peers.given.is_none() && (peers_have_tls || !peers.asks_for_certificates());
        if peers_self_signed && peers.asks_for_certificates() {
            return Err("with --peer-auto-tls no member has a certificate that another could check; give \
                --peer-cert-file and --peer-key-file, or drop the flags that check peers' certificates"
                .to_owned());
        }
        network.peers.outgoing_tls = ClientTlsSettings {
            identity: key_pair("peer-client-", self.peer_client_cert_file, self.peer_client_key_file)?
                .or(peers.given.clone()),
            forbids_common_name: false,
            trust: if peers_self_signed {
                Trust::Anyone
            } else {
                peers.ca_file.clone().map_or(Trust::SystemCas, Trust::CaFile)
            },
            crl_file: peers.crl_file.clone(),
            protocols: protocols.clone(),
        };

        let common = Common { data_dir, protocols, validity_years: self.self_signed_cert_validity };
        clients.warn_of_plain(&client_urls, notes);
        peers.warn_of_plain(&network.peers.urls, notes);
        network.client_tls = clients.accepting(&[&client_urls[..], &network.metrics_urls].concat(), &common, notes)?;
        network.peers.incoming_tls = peers.accepting(&network.peers.urls, &common, notes)?;
        Ok(())
    }
}

/// The TLS flags for one side: clients or peers.
struct TlsFlagSet {
    name: &'static str,
    prefix: &'static str,
    given: Option<KeyPair>,
    auto: bool,
    cert_auth: bool,
    ca_file: Option<PathBuf>,
    crl_file: Option<PathBuf>,
    common_names: Vec<String>,
    hostnames: Vec<String>,
    check_origin: bool,
}

struct Common<'a> {
    data_dir: &'a Path,
    protocols: Protocols,
    validity_years: u8,
}

impl TlsFlagSet {
    fn asks_for_certificates(&self) -> bool {
        self.ca_file.is_some() || self.flag_that_needs_a_ca().is_some()
    }

    fn flag_that_needs_a_ca(&self) -> Option<String> {
        let Self { name, prefix, .. } = self;
        let flags = [
            (self.cert_auth, format!("--{prefix}client-cert-auth")),
            (self.crl_file.is_some(), format!("--{name}-crl-file")),
            (!self.common_names.is_empty(), format!("--{name}-cert-allowed-cn")),
            (!self.hostnames.is_empty(), format!("--{name}-cert-allowed-hostname")),
        ];
        flags.into_iter().find_map(|(given, flag)| given.then_some(flag))
    }

    fn warn_of_plain(&self, urls: &[Url], notes: &mut Notes) {
        for url in urls.iter().filter(|url| !url.tls) {
            if self.asks_for_certificates() {
                notes.warn(format!("{url} has no TLS, so a {} that connects there needs no certificate", self.name));
            } else if self.given.is_some() || self.auto {
                notes.warn(format!("{url} has no TLS, so the {} certificate is not used there", self.name));
            }
        }
    }

    fn accepting(self, urls: &[Url], common: &Common, notes: &mut Notes) -> Result<Option<ServerTlsSettings>, String> {
        let Some(secure) = urls.iter().find(|url| url.tls) else { return Ok(None) };
        let prefix = self.prefix;
        if let Some(flag) = self.flag_that_needs_a_ca().filter(|_| self.ca_file.is_none()) {
            return Err(format!("{flag} needs --{prefix}trusted-ca-file, to say whose certificates count"));
        }
        if self.auto && self.given.is_some() {
            notes.warn(format!("--{prefix}auto-tls has no effect, since --{prefix}cert-file is given"));
        }
        let identity = match self.given {
            Some(pair) => Identity::Given(pair),
            None if self.auto => {
                let mut hosts: Vec<_> = urls.iter().map(|url| url.reachable().host_name().to_owned()).collect();
                hosts.sort();
                hosts.dedup();
                let folder = common.data_dir.join("fixtures").join(self.name);
                Identity::SelfSigned(SelfSigned { folder, hosts, validity_years: common.validity_years })
            }
            None => {
                return Err(format!(
                    "{secure} needs a certificate; give --{prefix}cert-file and --{prefix}key-file, or --{prefix}auto-tls"
                ));
            }
        };
        let clients = self.ca_file.map(|ca_file| ClientRules {
            ca_file,
            crl_file: self.crl_file,
            allowed_common_names: self.common_names,
            allowed_hostnames: self.hostnames,
            check_origin: self.check_origin,
            name_is_user: self.cert_auth,
        });
        Ok(Some(ServerTlsSettings { identity, clients, protocols: common.protocols.clone() }))
    }
}
