//! TLS for ports and for outgoing connections. Files are read again at each handshake, so they can be replaced
//! while a member runs.

mod acceptor;
mod authorities;
mod connector;
pub mod explain;
pub mod files;
mod origin;
mod protocols;
#[cfg(feature = "self-signed")]
mod self_signed;
mod verify;
pub mod x509;

use std::path::PathBuf;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;

pub use self::acceptor::Acceptor;
pub use self::connector::Connector;
pub use self::protocols::{Protocols, Version};
#[cfg(feature = "self-signed")]
pub use self::self_signed::SelfSigned;

/// The files of a certificate, with any intermediates after it, and of its private key.
#[derive(Clone, Debug)]
pub struct KeyPair {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

/// Where a server's certificate comes from.
#[derive(Clone, Debug)]
pub enum Identity {
    Given(KeyPair),
    #[cfg(feature = "self-signed")]
    SelfSigned(SelfSigned),
}

/// The TLS settings of a port.
#[derive(Clone, Debug)]
pub struct ServerTlsSettings {
    pub identity: Identity,
    /// The rules for client certificates. If they are set, every client must present a certificate.
    pub clients: Option<ClientRules>,
    pub protocols: Protocols,
}

/// Which client certificates a port accepts.
#[derive(Clone, Debug, Default)]
pub struct ClientRules {
    pub ca_file: PathBuf,
    pub crl_file: Option<PathBuf>,
    /// The common names that a certificate may have. An empty list allows all.
    pub allowed_common_names: Vec<String>,
    /// A certificate must be valid for one of these host names or IP addresses. An empty list allows all.
    pub allowed_hostnames: Vec<String>,
    /// A certificate that names hosts must name the host that the connection comes from.
    pub check_origin: bool,
    /// The certificate's common name is attached to each request as its user.
    pub name_is_user: bool,
}

/// The TLS settings of outgoing connections.
#[derive(Clone, Debug, Default)]
pub struct ClientTlsSettings {
    pub identity: Option<KeyPair>,
    /// Refuse a client certificate that has a common name, which a server would take for a user.
    pub forbids_common_name: bool,
    pub trust: Trust,
    pub crl_file: Option<PathBuf>,
    pub protocols: Protocols,
}

/// Which servers' certificates to trust.
#[derive(Clone, Debug, Default)]
pub enum Trust {
    #[default]
    SystemCas,
    CaFile(PathBuf),
    /// These CAs, which come from no file.
    Cas(Vec<CertificateDer<'static>>),
    /// No verification: the traffic is encrypted, but anyone could be at the other end.
    Anyone,
}

/// The common name of a verified client certificate. A listener adds it to the extensions of each request.
#[derive(Clone)]
pub struct CommonName(pub Arc<str>);

/// The names in a connection's verified client certificate. Both are `None` if there is no such certificate.
#[derive(Default)]
pub struct ClientCertNames {
    /// The common name, which is set only on a port where it names the user.
    pub common_name: Option<CommonName>,
    pub subject: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TlsError {
    #[error("{path:?}: {problem}")]
    File { path: PathBuf, problem: String },
    #[error("cannot set up TLS: {0}")]
    Setup(String),
}

impl TlsError {
    fn file(path: &std::path::Path, problem: impl std::fmt::Display) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }

    fn setup(problem: impl std::fmt::Display) -> Self {
        Self::Setup(problem.to_string())
    }
}
