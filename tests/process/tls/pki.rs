//! Throwaway certificates.

use std::fs;
use std::path::PathBuf;

use quorate_host::tls::{ClientTlsSettings, KeyPair, Trust};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, RevokedCertParams, date_time_ymd};
use tempfile::TempDir;

pub struct Pki {
    pub ca_file: PathBuf,
    issuer: CertifiedIssuer<'static, rcgen::KeyPair>,
    folder: TempDir,
}

/// The parameters of a certificate for `host`, with `name` as both its common name and its serial number.
pub fn params(name: &str, host: &str) -> CertificateParams {
    let mut params = CertificateParams::new([host.to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(name.as_bytes().to_vec().into());
    params
}

pub fn as_ca(mut params: CertificateParams) -> CertificateParams {
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

impl Pki {
    pub fn new() -> Self {
        Self::with_ca(params("ca", "127.0.0.1"))
    }

    pub fn with_ca(params: CertificateParams) -> Self {
        let issuer = CertifiedIssuer::self_signed(as_ca(params), rcgen::KeyPair::generate().unwrap()).unwrap();
        let folder = TempDir::new().unwrap();
        let pki = Self { ca_file: folder.path().join("ca.pem"), issuer, folder };
        fs::write(&pki.ca_file, pki.issuer.pem()).unwrap();
        pki
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::write(&path, contents).unwrap();
        path
    }

    /// The CA's own certificate and key.
    pub fn own(&self) -> KeyPair {
        KeyPair { cert_file: self.ca_file.clone(), key_file: self.write("ca.key", self.issuer.key().serialize_pem()) }
    }

    pub fn issue(&self, name: &str) -> KeyPair {
        self.sign(name, params(name, "127.0.0.1"))
    }

    pub fn sign(&self, name: &str, params: CertificateParams) -> KeyPair {
        let key = rcgen::KeyPair::generate().unwrap();
        let cert_file = self.write(&format!("{name}.pem"), params.signed_by(&key, &self.issuer).unwrap().pem());
        KeyPair { cert_file, key_file: self.write(&format!("{name}.key"), key.serialize_pem()) }
    }

    pub fn revocation_list(&self, names: &[&str]) -> rcgen::CertificateRevocationList {
        let revoke = |name: &&str| RevokedCertParams {
            serial_number: name.as_bytes().to_vec().into(),
            revocation_time: date_time_ymd(2020, 1, 1),
            reason_code: None,
            invalidity_date: None,
        };
        let list = rcgen::CertificateRevocationListParams {
            this_update: date_time_ymd(2020, 1, 1),
            next_update: date_time_ymd(2090, 1, 1),
            crl_number: 1_u64.into(),
            issuing_distribution_point: None,
            revoked_certs: names.iter().map(revoke).collect(),
            key_identifier_method: rcgen::KeyIdMethod::Sha256,
        };
        list.signed_by(&self.issuer).unwrap()
    }

    /// A member's flags for mutual TLS. The prefix is empty, or `peer-`.
    pub fn flags(&self, prefix: &str, pair: &KeyPair) -> Vec<String> {
        vec![
            format!("--{prefix}cert-file={}", pair.cert_file.display()),
            format!("--{prefix}key-file={}", pair.key_file.display()),
            format!("--{prefix}trusted-ca-file={}", self.ca_file.display()),
            format!("--{prefix}client-cert-auth"),
        ]
    }

    /// The TLS settings of a client that trusts this CA.
    pub fn client(&self, identity: Option<KeyPair>) -> ClientTlsSettings {
        ClientTlsSettings { identity, trust: Trust::CaFile(self.ca_file.clone()), ..ClientTlsSettings::default() }
    }
}
