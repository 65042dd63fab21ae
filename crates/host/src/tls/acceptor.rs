//! The server's side of a TLS handshake.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use quorate_rt::Socket;
use rustls::ServerConfig;
use rustls::server::NoServerSessionStorage;
use tokio::task::spawn_blocking;
use tokio_rustls::TlsAcceptor;
use tracing::warn;

use super::explain::explain_handshake;
use super::files::Reloading;
use super::verify::ClientVerifier;
use super::x509::Certificate;
use super::{ClientCertNames, CommonName, Identity, KeyPair, ServerTlsSettings, TlsError, files, origin};

/// Does the TLS handshake of incoming connections, and verifies their client certificates.
pub struct Acceptor {
    settings: ServerTlsSettings,
    pair: KeyPair,
    config: Reloading<ServerConfig>,
    /// Held while the self-signed certificate is renewed, so that two handshakes do not each make one.
    #[cfg_attr(not(feature = "self-signed"), expect(dead_code))]
    renewing: Mutex<()>,
}

impl Acceptor {
    /// Creates the acceptor, and checks the files of a given certificate at once. A self-signed certificate is made
    /// only by `load` or a handshake, so that a data folder that turns out not to be ours stays untouched.
    pub fn new(settings: ServerTlsSettings) -> Result<Arc<Self>, TlsError> {
        let pair = match &settings.identity {
            Identity::Given(pair) => pair.clone(),
            #[cfg(feature = "self-signed")]
            Identity::SelfSigned(own) => own.files(),
        };
        let trust = settings.clients.iter().flat_map(|rules| [Some(rules.ca_file.clone()), rules.crl_file.clone()]);
        let config = Reloading::new([pair.cert_file.clone(), pair.key_file.clone()].into_iter().chain(trust.flatten()));
        let acceptor = Self { settings, pair, config, renewing: Mutex::default() };
        if matches!(acceptor.settings.identity, Identity::Given(_)) {
            acceptor.load()?;
        }
        Ok(Arc::new(acceptor))
    }

    /// The current configuration, after renewing a self-signed certificate and reloading changed files.
    /// This call blocks.
    pub fn load(&self) -> Result<Arc<ServerConfig>, TlsError> {
        let renewal = match &self.settings.identity {
            #[cfg(feature = "self-signed")]
            Identity::SelfSigned(own) => {
                let _alone = self.renewing.lock();
                own.renew_if_due()
            }
            Identity::Given(_) => Ok(()),
        };
        let config = self.config.get(|| renewal.clone().and_then(|()| self.build()))?;
        renewal.unwrap_or_else(|error| warn!("cannot renew the self-signed certificate: {error}"));
        Ok(config)
    }

    fn build(&self) -> Result<ServerConfig, TlsError> {
        let ServerTlsSettings { clients, protocols, .. } = &self.settings;
        let builder = ServerConfig::builder_with_provider(protocols.provider.clone());
        let builder = builder.with_protocol_versions(&protocols.versions).map_err(TlsError::setup)?;
        let builder = match clients {
            Some(rules) => {
                builder.with_client_cert_verifier(Arc::new(ClientVerifier::new(rules, &protocols.provider)?))
            }
            None => builder.with_no_client_auth(),
        };
        let mut config = builder.with_cert_resolver(files::identity(&self.pair, &protocols.provider)?);
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        // Turn off session resumption, which would skip the checks of a certificate that has expired since.
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        Ok(config)
    }

    /// Does the handshake, and checks any client certificate. A refusal is an error of the kind `InvalidData`.
    pub async fn accept(
        self: &Arc<Self>,
        socket: Socket,
        remote: Option<IpAddr>,
    ) -> io::Result<(Socket, ClientCertNames)> {
        let refusal = |reason: String| io::Error::new(io::ErrorKind::InvalidData, reason);
        let acceptor = self.clone();
        let config = spawn_blocking(move || acceptor.load()).await?.map_err(|error| refusal(error.to_string()))?;
        let stream = TlsAcceptor::from(config).accept(socket).await.map_err(explain_handshake)?;
        let Some(rules) = &self.settings.clients else { return Ok((Box::new(stream), ClientCertNames::default())) };

        let leaf = stream.get_ref().1.peer_certificates().and_then(|chain| Certificate::parse(chain.first()?).ok());
        let leaf = leaf.ok_or_else(|| refusal("it showed no certificate".to_owned()))?;
        let (name, subject) = (leaf.common_name.clone(), Some(leaf.subject.clone()));
        if let Some(remote) = remote.filter(|_| rules.check_origin)
            && !spawn_blocking(move || origin::is_named(&leaf, remote)).await?
        {
            return Err(refusal(format!(
                "the certificate of {name:?} does not name that address; reissue it with the address, \
                 or set --peer-skip-client-san-verification"
            )));
        }
        let common_name = (rules.name_is_user && !name.is_empty()).then(|| CommonName(name.into()));
        Ok((Box::new(stream), ClientCertNames { common_name, subject }))
    }
}
