//! The flags with which `quorate agent` serves Consul's API.

use std::path::PathBuf;

use clap::Args;
use quorate::consul::agent::AgentPorts;
use quorate::flags::{BrowserFlags, Failure, List, key_pair};
use quorate_host::tls::{ClientRules, Identity, Protocols, ServerTlsSettings};
use quorate_log::url::Url;
use tracing::warn;

#[derive(Args)]
#[command(next_help_heading = "Consul's API")]
pub struct ConsulFlags {
    /// Serve Consul's HTTP API here, with this host as the node
    #[arg(long, value_name = "URLS", env = "QUORATE_LISTEN_CONSUL_URLS")]
    listen_consul_urls: Option<List<Url>>,
    /// The certificate shown there, for https
    #[arg(long, value_name = "FILE")]
    consul_cert_file: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE")]
    consul_key_file: Option<PathBuf>,
    /// Clients there have to show a certificate from one of these CAs
    #[arg(long, value_name = "FILE", requires = "consul_cert_file")]
    consul_trusted_ca_file: Option<PathBuf>,
    #[command(flatten)]
    browsers: BrowserFlags,
}

impl ConsulFlags {
    /// Binds the ports, if there are any.
    pub fn bind(self) -> Result<Option<AgentPorts>, Failure> {
        let urls = self.listen_consul_urls.map(|urls| urls.0).unwrap_or_default();
        let tls = match (
            urls.iter().find(|url| url.tls),
            key_pair("consul-", self.consul_cert_file, self.consul_key_file)?,
        ) {
            (None, None) => None,
            (None, Some(_)) => return Err("--consul-cert-file needs an https URL in --listen-consul-urls".into()),
            (Some(url), None) => {
                return Err(format!("{url} needs a certificate; give --consul-cert-file and --consul-key-file").into());
            }
            (Some(_), Some(pair)) => Some(ServerTlsSettings {
                identity: Identity::Given(pair),
                clients: self.consul_trusted_ca_file.map(|ca_file| ClientRules { ca_file, ..ClientRules::default() }),
                protocols: Protocols::default(),
            }),
        };
        if tls.as_ref().is_some_and(|tls| tls.clients.is_some()) {
            let plain = urls.iter().filter(|url| !url.tls);
            plain.for_each(|url| warn!("{url} has no TLS, so a client that connects there needs no certificate"));
        }
        let settings = self.browsers.to_settings()?;
        (!urls.is_empty()).then(|| AgentPorts::bind(urls, tls, settings)).transpose()
    }
}
