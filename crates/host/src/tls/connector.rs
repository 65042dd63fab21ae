//! The client's side of a TLS handshake.

use std::io;
use std::path::Path;
use std::sync::Arc;

use quorate_rt::Socket;
use rustls::ClientConfig;
use rustls::client::Resumption;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::sign::SingleCertAndKey;
use tokio_rustls::TlsConnector;

use super::explain::explain_handshake;
use super::files::Reloading;
use super::verify::ServerVerifier;
use super::x509::Certificate;
use super::{ClientTlsSettings, KeyPair, TlsError, Trust, files};

/// Does the TLS handshake of outgoing connections, and verifies the servers' certificates.
pub struct Connector {
    settings: ClientTlsSettings,
    /// The client certificate, if it comes from no file.
    identity: Option<Arc<SingleCertAndKey>>,
    config: Reloading<ClientConfig>,
}

/// The default connector trusts the system's CAs, and presents no client certificate.
impl Default for Connector {
    fn default() -> Self {
        Self { settings: ClientTlsSettings::default(), identity: None, config: Reloading::new([]) }
    }
}

impl Connector {
    /// Creates the connector, and checks any files that the settings name at once.
    pub fn new(settings: ClientTlsSettings) -> Result<Arc<Self>, TlsError> {
        let identity = settings.identity.iter().flat_map(|pair| [pair.cert_file.clone(), pair.key_file.clone()]);
        let mut paths: Vec<_> = identity.chain(settings.crl_file.clone()).collect();
        if let Trust::CaFile(path) = &settings.trust {
            paths.push(path.clone());
        }
        let has_files = !paths.is_empty();
        let connector = Self { settings, identity: None, config: Reloading::new(paths) };
        if has_files {
            connector.load()?;
        }
        Ok(Arc::new(connector))
    }

    /// Creates a connector for a link, from texts in PEM form. With no CA it trusts the system's. The client certificate
    /// is optional, and may have no common name, which would give a user's rights to whoever can read the link.
    pub fn from_pem(ca: &[u8], cert: &[u8], key: &[u8]) -> Result<Arc<Self>, TlsError> {
        let mut connector = Self::default();
        if !ca.is_empty() {
            connector.settings.trust = Trust::Cas(files::parse_certificates(Path::new("the link's CA file"), ca)?);
        }
        if !cert.is_empty() {
            let names = KeyPair { cert_file: "the link's certificate".into(), key_file: "the link's key".into() };
            let chain = files::parse_certificates(&names.cert_file, cert)?;
            check_no_common_name(&names.cert_file, &chain)?;
            connector.identity =
                Some(files::parse_identity(&names, chain, key, &connector.settings.protocols.provider)?);
        }
        Ok(Arc::new(connector))
    }

    fn load(&self) -> Result<Arc<ClientConfig>, TlsError> {
        self.config.get(|| {
            let ClientTlsSettings { identity, protocols, .. } = &self.settings;
            let builder = ClientConfig::builder_with_provider(protocols.provider.clone());
            let builder = builder.with_protocol_versions(&protocols.versions).map_err(TlsError::setup)?;
            let verifier = Arc::new(ServerVerifier::new(&self.settings)?);
            let builder = builder.dangerous().with_custom_certificate_verifier(verifier);
            identity
                .iter()
                .filter(|_| self.settings.forbids_common_name)
                .try_for_each(|pair| check_no_common_name(&pair.cert_file, &files::certificates(&pair.cert_file)?))?;
            let from_files = identity.as_ref().map(|pair| files::identity(pair, &protocols.provider)).transpose()?;
            let mut config = match from_files.or(self.identity.clone()) {
                Some(identity) => builder.with_client_cert_resolver(identity),
                None => builder.with_no_client_auth(),
            };
            (config.alpn_protocols, config.resumption) = (vec![b"h2".to_vec()], Resumption::disabled());
            Ok(config)
        })
    }

    pub async fn connect(self: &Arc<Self>, host: &str, socket: Socket) -> io::Result<Socket> {
        self.handshake(host, socket, |config| config).await
    }

    /// Does the handshake, and offers `protocols` by ALPN in place of HTTP/2.
    pub async fn connect_for(self: &Arc<Self>, protocols: &[&str], host: &str, socket: Socket) -> io::Result<Socket> {
        let alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        self.handshake(host, socket, |mut config| {
            Arc::make_mut(&mut config).alpn_protocols = alpn_protocols;
            config
        })
        .await
    }

    async fn handshake(
        self: &Arc<Self>,
        host: &str,
        socket: Socket,
        adjust: impl FnOnce(Arc<ClientConfig>) -> Arc<ClientConfig>,
    ) -> io::Result<Socket> {
        let (name, connector) = (ServerName::try_from(host.to_owned()).map_err(io::Error::other)?, self.clone());
        let config = tokio::task::spawn_blocking(move || connector.load()).await?.map_err(io::Error::other)?;
        Ok(Box::new(TlsConnector::from(adjust(config)).connect(name, socket).await.map_err(explain_handshake)?))
    }
}

fn check_no_common_name(cert_file: &Path, chain: &[CertificateDer<'_>]) -> Result<(), TlsError> {
    let own = chain.first().and_then(|der| Certificate::parse(der).ok());
    match own.ok_or_else(|| TlsError::file(cert_file, "it is no certificate"))?.common_name {
        name if name.is_empty() => Ok(()),
        name => Err(TlsError::file(
            cert_file,
            format!("it has the common name {name:?}, and every caller would be that user; reissue it without one"),
        )),
    }
}
