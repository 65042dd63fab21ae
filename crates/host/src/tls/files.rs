//! Reads certificates, keys and revocation lists, and notices when they change.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use sha2::{Digest, Sha256};
use tracing::{info, warn};

use super::explain::explain;
use super::{KeyPair, TlsError, x509};

const FILE_BYTES_MAX: u64 = 16 << 20;

pub fn read(path: &Path) -> Result<Vec<u8>, TlsError> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes));
    if read.map_err(|error| TlsError::file(path, format_args!("cannot read it: {error}")))? as u64 > FILE_BYTES_MAX {
        return Err(TlsError::file(path, format_args!("it is larger than {} MiB", FILE_BYTES_MAX >> 20)));
    }
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    parse_certificates(path, &read(path)?)
}

/// Parses certificates in PEM form. Errors name `path` as their source.
pub(super) fn parse_certificates(path: &Path, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    // The parser's own errors are not passed on: they quote the file, which could be a private key.
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(TlsError::file(path, "it holds no certificate in PEM form")),
        Ok(found) => Ok(found),
        Err(_) => Err(TlsError::file(path, "its PEM is cut short or damaged")),
    }
}

pub fn identity(pair: &KeyPair, provider: &CryptoProvider) -> Result<Arc<SingleCertAndKey>, TlsError> {
    parse_identity(pair, certificates(&pair.cert_file)?, &read(&pair.key_file)?, provider)
}

/// Pairs certificates with the private key in `pem`. Errors name the files of `pair` as their source.
pub(super) fn parse_identity(
    pair: &KeyPair,
    chain: Vec<CertificateDer<'static>>,
    pem: &[u8],
    provider: &CryptoProvider,
) -> Result<Arc<SingleCertAndKey>, TlsError> {
    let bad_key = |problem: &str| TlsError::file(&pair.key_file, problem);
    if ["BEGIN ENCRYPTED", "4,ENCRYPTED"].iter().any(|mark| String::from_utf8_lossy(pem).contains(mark)) {
        return Err(bad_key("the key has a passphrase; remove it with `openssl pkey -in KEY -out NEW_KEY`"));
    }
    let key = PrivateKeyDer::from_pem_slice(pem).map_err(|_| bad_key("it holds no private key in PEM form"))?;
    let key = provider.key_provider.load_private_key(key).map_err(|_| {
        bad_key(
            "the key is none of RSA with 2048 to 4096 bits, P-256, P-384 and Ed25519; make one with \
             `openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256`, and reissue the certificate",
        )
    })?;
    let certified = CertifiedKey::new(chain, key);
    match certified.keys_match() {
        Ok(()) => Ok(Arc::new(certified.into())),
        Err(rustls::Error::InconsistentKeys(_)) => Err(bad_key(&format!("it is not the key of {:?}", pair.cert_file))),
        Err(error) => Err(TlsError::file(&pair.cert_file, explain(&error))),
    }
}

/// The serial numbers that a CRL file revokes. The file holds one list in DER form, or any number in PEM form.
pub fn revoked_serials(path: Option<&Path>) -> Result<BTreeSet<Vec<u8>>, TlsError> {
    let Some(path) = path else { return Ok(BTreeSet::new()) };
    let (bytes, bad) = (read(path)?, || TlsError::file(path, "it is no revocation list in PEM or DER form"));
    let lists = CertificateRevocationListDer::pem_slice_iter(&bytes).collect::<Result<Vec<_>, _>>();
    let mut lists = lists.map_err(|_| bad())?;
    if lists.is_empty() {
        lists.push(bytes.into());
    }
    let serials = lists.iter().map(|list| x509::revoked_serials(list)).collect::<Result<Vec<_>, _>>();
    Ok(serials.map_err(|_| bad())?.into_iter().flatten().collect())
}

/// A value that is built from files, and rebuilt when their contents change.
pub struct Reloading<T> {
    paths: Vec<PathBuf>,
    current: Mutex<Option<Loaded<T>>>,
}

struct Loaded<T> {
    built: Arc<T>,
    from: Fingerprint,
    /// The last error that was logged.
    /// A failed build is retried, since its cause may pass, but each cause is logged once.
    complaint: Option<TlsError>,
}

/// The hash of each file's contents. Modification times could miss a quick rewrite or a swapped link.
type Fingerprint = Vec<Option<[u8; 32]>>;

impl<T> Reloading<T> {
    pub fn new(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        Self { paths: paths.into_iter().collect(), current: Mutex::default() }
    }

    /// Returns the value, rebuilt if the files have changed. This call blocks. If a rebuild fails, the last good value
    /// stays in use, since a certificate and its key cannot be replaced in the same instant.
    pub fn get(&self, build: impl FnOnce() -> Result<T, TlsError>) -> Result<Arc<T>, TlsError> {
        let mut current = self.current.lock();
        let now: Fingerprint = self.paths.iter().map(|path| Some(Sha256::digest(read(path).ok()?).into())).collect();
        let Some(loaded) = &mut *current else {
            return Ok(current.insert(Loaded { built: Arc::new(build()?), from: now, complaint: None }).built.clone());
        };
        if loaded.from != now {
            match build() {
                Ok(built) => {
                    *loaded = Loaded { built: Arc::new(built), from: now, complaint: None };
                    info!("reloaded the TLS files {:?}", self.paths);
                }
                Err(error) if loaded.complaint.as_ref() == Some(&error) => {}
                Err(error) => {
                    warn!("the TLS files loaded earlier stay in use: {error}");
                    loaded.complaint = Some(error);
                }
            }
        }
        Ok(loaded.built.clone())
    }
}
