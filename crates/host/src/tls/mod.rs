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

pub use self::acceptor::Acceptor;
pub use self::connector::Connector;
pub use self::protocols::{Protocols, Version};
#[cfg(feature = "self-signed")]
pub use self::self_signed::SelfSigned;

/// A certificate, with any intermediates after it, and its private key.
#[derive(Clone, Debug)]
pub struct KeyPair {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

#[derive(Clone, Debug)]
pub enum Identity {
    Given(KeyPair),
    #[cfg(feature = "self-signed")]
    SelfSigned(SelfSigned),
}

/// The TLS of a port.
#[derive(Clone, Debug)]
pub struct Accepting {
    pub identity: Identity,
    /// With it, every client has to show a certificate.
    pub clients: Option<ClientRules>,
    pub protocols: Protocols,
}

#[derive(Clone, Debug, Default)]
pub struct ClientRules {
    pub ca_file: PathBuf,
    pub crl_file: Option<PathBuf>,
    /// An empty list allows all.
    pub allowed_common_names: Vec<String>,
    /// An empty list allows all.
    pub allowed_hostnames: Vec<String>,
    /// A certificate that names hosts has to name the one it comes from.
    pub check_origin: bool,
    /// Requests carry the certificate's common name, as their user.
    pub name_is_user: bool,
}

/// The TLS of outgoing connections.
#[derive(Clone, Debug, Default)]
pub struct Connecting {
    pub identity: Option<KeyPair>,
    /// The identity may have no common name, which a server would take for a user.
    pub is_nameless: bool,
    pub trust: Trust,
    pub crl_file: Option<PathBuf>,
    pub protocols: Protocols,
}

/// Which servers to believe.
#[derive(Clone, Debug, Default)]
pub enum Trust {
    #[default]
    SystemCas,
    CaFile(PathBuf),
    /// The traffic is encrypted, but anyone could be at the other end.
    Anyone,
}

/// A listener adds this to the requests of a connection whose client certificate it has verified.
#[derive(Clone)]
pub struct CommonName(pub Arc<str>);

/// What a verified client certificate says, if there is one.
#[derive(Default)]
pub struct Certified {
    /// Only where it stands for a user.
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
