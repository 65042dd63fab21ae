//! Reads the expiry times of a member's certificates.

use std::path::PathBuf;

use quorate_host::tls::files;
use quorate_host::tls::x509::Certificate;
use quorate_node::cluster::overview::Certificates;

/// The paths of a member's certificates. The files are read at each call, since they may have been replaced.
#[derive(Debug)]
pub struct CertificateFiles(pub Vec<PathBuf>);

impl Certificates for CertificateFiles {
    fn expiries(&self) -> Vec<(String, i64)> {
        let end_of = |path: &PathBuf| {
            let chain = files::certificates(path).ok()?;
            let end = chain.iter().filter_map(|der| Certificate::parse(der).ok()).map(|each| each.not_after).min()?;
            Some((path.display().to_string(), end))
        };
        self.0.iter().filter_map(end_of).collect()
    }
}
