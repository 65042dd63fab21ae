//! Verifies certificates against trusted CAs. webpki builds the chain, but treats each trusted certificate as a bare
//! name and key, and reads no key usage. So the constraints in those certificates are checked here.

use std::cell::Cell;
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use rustls::{CertificateError, DistinguishedName, Error, OtherError};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};

use super::explain::explain;
use super::x509::{Certificate, Purpose};
use super::{TlsError, files};

/// The trusted CA certificates, from a CA file or the system.
#[derive(Debug, Default)]
pub struct Authorities {
    certificates: Vec<CertificateDer<'static>>,
    /// The trust anchor of each of `certificates`, in the same order.
    anchors: Vec<TrustAnchor<'static>>,
}

impl Authorities {
    pub fn from_file(path: &Path) -> Result<Self, TlsError> {
        Self::of(files::certificates(path)?).map_err(|problem| TlsError::file(path, problem))
    }

    pub fn of(certificates: Vec<CertificateDer<'static>>) -> Result<Self, String> {
        let mut authorities = Self::default();
        for certificate in certificates {
            authorities.add(certificate).map_err(|error| explain(&error).to_string())?;
        }
        Ok(authorities)
    }

    pub fn of_system() -> Self {
        let mut authorities = Self::default();
        rustls_native_certs::load_native_certs().certs.into_iter().for_each(|each| _ = authorities.add(each));
        authorities
    }

    fn add(&mut self, certificate: CertificateDer<'static>) -> Result<(), Error> {
        self.anchors.push(webpki::anchor_from_trusted_cert(&certificate).map_err(translate)?.to_owned());
        self.certificates.push(certificate);
        Ok(())
    }

    pub fn subjects(&self) -> Vec<DistinguishedName> {
        self.anchors.iter().map(|anchor| DistinguishedName::in_sequence(&anchor.subject)).collect()
    }

    /// Verifies the chain of `leaf`. A certificate that is itself trusted needs no chain, and may be marked as a CA, as
    /// `openssl req -x509` does.
    pub fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        purpose: Purpose,
        now: UnixTime,
        provider: &CryptoProvider,
    ) -> Result<(), Error> {
        let seconds = now.as_secs() as i64;
        if self.certificates.iter().any(|listed| listed[..] == leaf[..]) {
            let leaf = Certificate::parse(leaf).or(Err(CertificateError::BadEncoding))?;
            let refusal = |fault| Error::General(format!("the certificate of {:?} {fault}", leaf.subject));
            return check_use(&leaf, purpose, seconds).map_err(refusal);
        }
        // Only note why a chain fails, since another may still pass, as when a CA is listed beside its renewal.
        let objection = Cell::new(None);
        let check = |path: &VerifiedPath<'_>| {
            self.check_signers(path, purpose, seconds).map_err(|reason| {
                objection.set(Some(Error::General(reason)));
                webpki::Error::UnknownIssuer
            })
        };
        let usage = if purpose == Purpose::Server { KeyUsage::server_auth() } else { KeyUsage::client_auth() };
        let (leaf, algorithms) =
            (EndEntityCert::try_from(leaf).map_err(translate)?, provider.signature_verification_algorithms.all);
        let verified = leaf.verify_for_usage(algorithms, &self.anchors, intermediates, now, usage, None, Some(&check));
        verified.map(drop).map_err(|error| objection.take().unwrap_or_else(|| translate(error)))
    }

    fn check_signers(&self, path: &VerifiedPath<'_>, purpose: Purpose, now: i64) -> Result<(), String> {
        let listed =
            self.anchors.iter().zip(&self.certificates).find(|(anchor, _)| std::ptr::eq(*anchor, path.anchor()));
        let (_, trusted) = listed.ok_or("the certificate is not from a trusted CA")?;
        let mut cas_below = 0;
        for der in path.intermediate_certificates().map(|each| each.der()).chain([trusted.clone()]) {
            let signer = Certificate::parse(&der).or(Err("a certificate in the chain cannot be read"))?;
            let checked = check_signer(&signer, cas_below).and(check_use(&signer, purpose, now));
            checked.map_err(|fault| format!("the certificate's chain has {:?}, which {fault}", signer.subject))?;
            cas_below += u64::from(!signer.is_self_issued);
        }
        Ok(())
    }
}

fn check_use(certificate: &Certificate, purpose: Purpose, now: i64) -> Result<(), &'static str> {
    match certificate {
        _ if now < certificate.not_before => Err("is not valid yet"),
        _ if now > certificate.not_after => Err("has expired"),
        Certificate { purposes: Some(purposes), .. } if !purposes.contains(&purpose) => {
            Err("has an extended key usage that does not allow this use")
        }
        _ => Ok(()),
    }
}

/// Checks that `signer` may sign certificates. X.509 version 1 cannot mark a CA, so there only a root counts as one.
fn check_signer(signer: &Certificate, cas_below: u64) -> Result<(), &'static str> {
    match signer {
        _ if !(signer.is_ca || (signer.is_version_1 && signer.is_self_issued)) => Err("is no CA"),
        Certificate { signs_certificates: Some(false), .. } => Err("has a key usage without keyCertSign"),
        Certificate { path_length: Some(allowed), .. } if cas_below > *allowed => Err("allows fewer CAs below it"),
        _ => Ok(()),
    }
}

/// Converts webpki's error to the variant of rustls, which chooses its TLS alert by that.
fn translate(error: webpki::Error) -> Error {
    Error::InvalidCertificate(match error {
        webpki::Error::BadDer | webpki::Error::BadDerTime => CertificateError::BadEncoding,
        webpki::Error::CertExpired { time, not_after } => CertificateError::ExpiredContext { time, not_after },
        webpki::Error::CertNotValidYet { time, not_before } => {
            CertificateError::NotValidYetContext { time, not_before }
        }
        webpki::Error::UnknownIssuer => CertificateError::UnknownIssuer,
        webpki::Error::InvalidSignatureForPublicKey => CertificateError::BadSignature,
        webpki::Error::RequiredEkuNotFoundContext(_) => CertificateError::InvalidPurpose,
        other => CertificateError::Other(OtherError(Arc::new(other))),
    })
}
