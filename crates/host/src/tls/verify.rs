//! Verifies the other end's certificate: its chain, and the further checks that etcd's flags ask for.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use super::authorities::Authorities;
use super::x509::{Certificate, Purpose};
use super::{ClientRules, ClientTlsSettings, TlsError, Trust, files};

fn parse(der: &[u8]) -> Result<Certificate, Error> {
    Certificate::parse(der).map_err(|_| CertificateError::BadEncoding.into())
}

/// Fails if a certificate of the chain is revoked.
/// As in etcd, the serial number alone decides, and the revocation list itself is not verified.
fn check_revocation(
    revoked: &BTreeSet<Vec<u8>>,
    leaf: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
) -> Result<(), Error> {
    if !revoked.is_empty() {
        for der in intermediates.iter().map(|der| &der[..]).chain([&leaf[..]]) {
            let certificate = parse(der)?;
            if revoked.contains(&certificate.serial) {
                return Err(Error::General(format!("the certificate of {:?} is revoked", certificate.common_name)));
            }
        }
    }
    Ok(())
}

/// Implements the methods with which both verifiers leave the handshake's signatures to rustls.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, certificate, signature, &self.provider.signature_verification_algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, &self.provider.signature_verification_algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.provider.signature_verification_algorithms.supported_schemes()
        }
    };
}

#[derive(Debug)]
pub struct ClientVerifier {
    subjects: Vec<DistinguishedName>,
    authorities: Authorities,
    revoked: BTreeSet<Vec<u8>>,
    common_names: Vec<String>,
    hostnames: Vec<ServerName<'static>>,
    provider: Arc<CryptoProvider>,
}

impl ClientVerifier {
    pub fn new(rules: &ClientRules, provider: &Arc<CryptoProvider>) -> Result<Self, TlsError> {
        let authorities = Authorities::from_file(&rules.ca_file)?;
        let hostname = |name: &String| {
            let bad = |_| TlsError::setup(format_args!("the allowed hostname {name:?} is no DNS name or IP address"));
            ServerName::try_from(name.clone()).map_err(bad)
        };
        Ok(Self {
            subjects: authorities.subjects(),
            authorities,
            revoked: files::revoked_serials(rules.crl_file.as_deref())?,
            common_names: rules.allowed_common_names.clone(),
            hostnames: rules.allowed_hostnames.iter().map(hostname).collect::<Result<_, _>>()?,
            provider: provider.clone(),
        })
    }
}

impl ClientCertVerifier for ClientVerifier {
    verify_signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.subjects
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(leaf)?;
        self.authorities.verify(leaf, intermediates, Purpose::Client, now, &self.provider)?;
        check_revocation(&self.revoked, leaf, intermediates)?;
        let name = parse(leaf)?.common_name;
        if !self.common_names.is_empty() && !self.common_names.contains(&name) {
            return Err(Error::General(format!("the certificate's common name {name:?} is not an allowed one")));
        }
        if !self.hostnames.is_empty() && !self.hostnames.iter().any(|host| verify_server_name(&parsed, host).is_ok()) {
            return Err(Error::General(format!("the certificate of {name:?} is for none of the allowed hostnames")));
        }
        Ok(ClientCertVerified::assertion())
    }
}

#[derive(Debug)]
pub struct ServerVerifier {
    /// The trusted CAs. With `None`, any server is trusted.
    authorities: Option<Authorities>,
    revoked: BTreeSet<Vec<u8>>,
    provider: Arc<CryptoProvider>,
}

impl ServerVerifier {
    pub fn new(settings: &ClientTlsSettings) -> Result<Self, TlsError> {
        let authorities = match &settings.trust {
            Trust::SystemCas => Some(Authorities::of_system()),
            Trust::CaFile(path) => Some(Authorities::from_file(path)?),
            Trust::Cas(all) => Some(Authorities::of(all.clone()).map_err(TlsError::setup)?),
            Trust::Anyone => None,
        };
        let revoked = files::revoked_serials(settings.crl_file.as_deref())?;
        Ok(Self { authorities, revoked, provider: settings.protocols.provider.clone() })
    }
}

impl ServerCertVerifier for ServerVerifier {
    verify_signatures!();

    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(authorities) = &self.authorities {
            let parsed = ParsedCertificate::try_from(leaf)?;
            authorities.verify(leaf, intermediates, Purpose::Server, now, &self.provider)?;
            verify_server_name(&parsed, name)?;
        }
        check_revocation(&self.revoked, leaf, intermediates)?;
        Ok(ServerCertVerified::assertion())
    }
}
