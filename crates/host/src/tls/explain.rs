//! Puts the errors of TLS in plain words.

use rustls::{CertificateError, Error};

const REISSUE: &str = "reissue it with `openssl x509 -req -in CSR -CA CA_CERT -CAkey CA_KEY -days 365 -extfile EXT`, \
    where EXT holds the lines `basicConstraints=CA:FALSE`, `extendedKeyUsage=serverAuth,clientAuth` and \
    `subjectAltName=DNS:HOST,IP:ADDRESS`";

/// The cause in plain words, with the remedy if the certificate itself is at fault.
pub fn explain(error: &Error) -> String {
    let Error::InvalidCertificate(problem) = error else {
        return match error {
            Error::General(reason) => reason.clone(),
            Error::NoCertificatesPresented => {
                "it showed no certificate; a client holds back one from another CA, or with a P-521 key".to_owned()
            }
            Error::InvalidMessage(_) => format!("the other end does not speak TLS ({error})"),
            _ => error.to_string(),
        };
    };
    // rustls exposes these causes only as opaque values, so match on their debug output.
    let is = |name| format!("{problem:?}").contains(name);
    if is("UnsupportedCertVersion") {
        format!("the certificate is of X.509 version 1, and only version 3 is accepted; {REISSUE}")
    } else if is("CaUsedAsEndEntity") {
        format!("the certificate is marked as a CA, and is not itself in the trusted CA file; {REISSUE}")
    } else if is("UnsupportedSignatureAlgorithm") {
        format!("the certificate is signed with SHA-1, P-521 or another algorithm that is not accepted; {REISSUE}")
    } else if *problem == CertificateError::UnknownIssuer {
        "the certificate is not from a trusted CA".to_owned()
    } else {
        error.to_string()
    }
}

/// Keeps the error's kind, and puts its cause in plain words.
pub fn explain_handshake(error: std::io::Error) -> std::io::Error {
    match error.get_ref().and_then(|cause| cause.downcast_ref::<Error>()) {
        Some(cause) => std::io::Error::new(error.kind(), explain(cause)),
        None => error,
    }
}
