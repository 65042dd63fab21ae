//! The certificates that a member makes for itself.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyUsagePurpose};
use rustls::pki_types::UnixTime;
use tracing::info;

use super::x509::Certificate;
use super::{KeyPair, TlsError, files};

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
/// How far a new certificate is backdated, for clients whose clocks are behind.
const CLOCK_ALLOWANCE: Duration = Duration::from_secs(3600);

/// The settings of a self-signed certificate: where it is kept, which hosts it names, and how long it is valid.
#[derive(Clone, Debug)]
pub struct SelfSigned {
    pub folder: PathBuf,
    pub hosts: Vec<String>,
    pub validity_years: u8,
}

impl SelfSigned {
    pub(super) fn files(&self) -> KeyPair {
        KeyPair { cert_file: self.folder.join("cert.pem"), key_file: self.folder.join("key.pem") }
    }

    /// Makes a certificate unless there is one that is still valid.
    pub(super) fn renew_if_due(&self) -> Result<(), TlsError> {
        let (pair, now) = (self.files(), Duration::from_secs(UnixTime::now().as_secs()));
        if pair.cert_file.exists() && pair.key_file.exists() {
            let chain = files::certificates(&pair.cert_file)?;
            if Certificate::parse(&chain[0]).is_ok_and(|kept| kept.not_after > now.as_secs() as i64) {
                return Ok(());
            }
        }
        let (certificate, key) = self.issue(now).map_err(TlsError::setup)?;
        let saved = self.save(&pair, &certificate, &key);
        saved
            .map_err(|error| TlsError::file(&self.folder, format_args!("cannot save a certificate there: {error}")))?;
        info!("made the self-signed certificate {:?}", pair.cert_file);
        Ok(())
    }

    fn issue(&self, now: Duration) -> Result<(String, String), rcgen::Error> {
        let (mut params, key) = (CertificateParams::new(self.hosts.clone())?, rcgen::KeyPair::generate()?);
        let now = rcgen::date_time_ymd(1970, 1, 1) + now;
        (params.not_before, params.not_after) = (now - CLOCK_ALLOWANCE, now + YEAR * u32::from(self.validity_years));
        params.distinguished_name = rcgen::DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, "Quorate");
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        Ok((params.self_signed(&key)?.pem(), key.serialize_pem()))
    }

    /// Saves the key and then the certificate.
    /// After a crash the certificate is missing, rather than beside a wrong key.
    fn save(&self, pair: &KeyPair, certificate: &str, key: &str) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        if pair.cert_file.exists() {
            fs::remove_file(&pair.cert_file)?;
        }
        self.replace(&pair.key_file, key)?;
        self.replace(&pair.cert_file, certificate)
    }

    fn replace(&self, path: &Path, text: &str) -> io::Result<()> {
        let draft = path.with_extension("new");
        let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(draft, path)?;
        fs::File::open(&self.folder)?.sync_all()
    }
}
