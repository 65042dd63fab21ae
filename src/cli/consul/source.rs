//! The flags for reaching a server of Consul's API.

use std::path::PathBuf;

use clap::Args;
use quorate::consul::source::Source;
use quorate::flags::{Failure, key_pair};
use quorate_host::tls::{ClientTlsSettings, Connector, Trust};
use quorate_log::url::Endpoint;

#[derive(Args)]
pub struct SourceFlags {
    /// The CAs that vouch for it [default: the system's]
    #[arg(long, value_name = "FILE")]
    source_cacert: Option<PathBuf>,
    /// The certificate to show to it
    #[arg(long, value_name = "FILE")]
    source_cert_file: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE")]
    source_key_file: Option<PathBuf>,
}

impl SourceFlags {
    pub fn source(&self, url: &Endpoint) -> Result<Source, Failure> {
        let tls = ClientTlsSettings {
            identity: key_pair("source-", self.source_cert_file.clone(), self.source_key_file.clone())?,
            trust: self.source_cacert.clone().map_or(Trust::SystemCas, Trust::CaFile),
            ..ClientTlsSettings::default()
        };
        let url = url.url(self.source_cacert.is_some() || tls.identity.is_some())?;
        let token = std::env::var("CONSUL_HTTP_TOKEN").ok().map(|token| token.trim().to_owned());
        Ok(Source { url, token: token.filter(|token| !token.is_empty()), tls: Connector::new(tls)? })
    }
}
