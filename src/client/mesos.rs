//! Following Mesos masters on ZooKeeper.

use std::path::PathBuf;
use std::time::Duration;

use quorate_host::runtime::Tokio;
use quorate_host::tls::{ClientTlsSettings, Connector, KeyPair, Trust};
use quorate_remote::locks::detector;
use quorate_remote::zookeeper;
use quorate_remote::zookeeper::mesos;

use super::{Detector, Error};

/// The settings of a [`Detector`] of Mesos masters.
#[derive(Clone)]
#[must_use]
pub struct MesosBuilder {
    url: String,
    tls: ClientTlsSettings,
    timeout: Duration,
}

impl Detector {
    /// Starts building a detector for the Mesos masters at `zk://[user:password@]host1,host2/path`, on ZooKeeper or on
    /// Quorate. A `zks://` URL uses TLS. Each [`Contender`](super::Contender) then has its `master`.
    pub fn mesos(url: impl Into<String>) -> MesosBuilder {
        MesosBuilder { url: url.into(), tls: ClientTlsSettings::default(), timeout: zookeeper::TIMEOUT_DEFAULT }
    }
}

impl MesosBuilder {
    /// Verifies the servers against the CAs in this PEM file, not the system's.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls.trust = Trust::CaFile(path.into());
        self
    }

    /// Sets the client's certificate and private key, as PEM files.
    pub fn identity(mut self, cert_file: impl Into<PathBuf>, key_file: impl Into<PathBuf>) -> Self {
        self.tls.identity = Some(KeyPair { cert_file: cert_file.into(), key_file: key_file.into() });
        self
    }

    /// Sets the ZooKeeper session timeout, 10 s by default. A silent server is abandoned within two thirds of it.
    pub fn session_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    #[doc(hidden)]
    pub fn connecting(self, tls: ClientTlsSettings) -> Self {
        Self { tls, ..self }
    }

    /// Builds the detector without connecting. It connects on first use.
    pub fn build(self) -> Result<Detector, Error> {
        Ok(Detector(detector::Detector::of(mesos::observations::<Tokio>(self.client()?))))
    }

    #[doc(hidden)]
    pub fn client(self) -> Result<zookeeper::Client, Error> {
        let invalid = |bad: &dyn std::error::Error| Error::Invalid(bad.to_string());
        Ok(zookeeper::Client {
            ensemble: self.url.parse().map_err(|bad| invalid(&bad))?,
            dial: Connector::new(self.tls).map_err(|bad| invalid(&bad))?,
            timeout: self.timeout,
        })
    }
}
