//! The flags for TLS towards a cluster. They are etcdctl's, and those of etcd's proxy.

use std::path::PathBuf;

use clap::{ArgAction, Args};
use quorate::client::ClientBuilder;
use quorate::flags::switch;
use quorate_host::tls::Trust;

#[derive(Args)]
pub struct ClientTlsFlags {
    /// The CAs that vouch for the members [default: the system's]
    #[arg(long, value_name = "FILE", env = "QUORATE_CACERT", global = true)]
    cacert: Option<PathBuf>,
    /// The certificate to show to the members
    #[arg(long, value_name = "FILE", env = "QUORATE_CERT", global = true)]
    cert: Option<PathBuf>,
    /// Its private key
    #[arg(long = "key", value_name = "FILE", env = "QUORATE_KEY", global = true)]
    private_key: Option<PathBuf>,
    /// Believe any member's certificate
    #[arg(long, global = true, action = ArgAction::Set, value_parser = switch, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    insecure_skip_tls_verify: bool,
}

impl ClientTlsFlags {
    /// Whether the flags replace the system's CAs, with a CA file or by skipping verification.
    pub fn has_own_trust(&self) -> bool {
        self.cacert.is_some() || self.insecure_skip_tls_verify
    }

    pub fn has_identity(&self) -> bool {
        self.cert.is_some()
    }

    pub fn apply(&self, builder: ClientBuilder) -> Result<ClientBuilder, &'static str> {
        let builder = match (&self.cacert, self.insecure_skip_tls_verify) {
            (Some(_), true) => return Err("--cacert and --insecure-skip-tls-verify contradict each other"),
            (Some(path), false) => builder.ca_file(path),
            (None, true) => builder.tls(|tls| tls.trust = Trust::Anyone),
            (None, false) => builder,
        };
        match (&self.cert, &self.private_key) {
            (Some(cert_file), Some(key_file)) => Ok(builder.identity(cert_file, key_file)),
            (None, None) => Ok(builder),
            _ => Err("--cert and --key need each other"),
        }
    }
}
