//! Reads the keys that sign and verify JWTs. No error quotes a file or its name, in case a secret was given as the
//! name.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey};
use pkcs8::der::Encode;
use pkcs8::{AlgorithmIdentifierRef, ObjectIdentifier, PrivateKeyInfo};
use quorate_host::tls::x509;
use quorate_node::auth::jwt::Jwt;
use quorate_state::proto::store::Identity;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;

const FILE_BYTES_MAX: u64 = 1 << 20;
const EC_PUBLIC_KEY: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.2.1");
const P256: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.3.1.7");
const P384: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.132.0.34");

#[derive(Clone, Copy)]
enum Family {
    Rsa,
    Ec { curve: ObjectIdentifier },
    Ed,
}

/// Loads the JWT keys. Given only a private key, it derives the public one. Given only a public key, the result can
/// verify tokens but not issue them.
pub fn load(method: &str, public: Option<&Path>, private: Option<&Path>, ttl: Duration) -> Result<Jwt, String> {
    let algorithm: Algorithm = method.parse().map_err(|_| {
        format!("{method} is not supported, since the library in use lacks the P-521 curve; use ES384 or EdDSA")
    })?;
    let (public, private) = (read("pub-key", public)?, read("priv-key", private)?);
    let family = match algorithm {
        Algorithm::HS256 | Algorithm::HS384 | Algorithm::HS512 => {
            let secret = private.ok_or_else(|| format!("{method} needs a priv-key"))?;
            return Ok(Jwt::new(
                algorithm,
                Some(EncodingKey::from_secret(&secret)),
                DecodingKey::from_secret(&secret),
                ttl,
            ));
        }
        Algorithm::ES256 => Family::Ec { curve: P256 },
        Algorithm::ES384 => Family::Ec { curve: P384 },
        Algorithm::EdDSA => Family::Ed,
        _ => Family::Rsa,
    };
    let unfit = |option| format!("{option} holds no key for {method} in PEM form, without a passphrase");
    let pair = private.map(|pem| key_pair(family, without_bom(&pem)).ok_or_else(|| unfit("priv-key"))).transpose()?;
    let given = public.map(|pem| public_key(family, without_bom(&pem)).ok_or_else(|| unfit("pub-key"))).transpose()?;
    let (signing, derived) = pair.unzip();
    let (signs, verifying) = (signing.is_some(), given.or(derived).ok_or("jwt needs a priv-key or a pub-key")?);
    let jwt = Jwt::new(algorithm, signing, verifying, ttl);
    if signs {
        let token = jwt.issue(Identity::default(), Duration::ZERO).map_err(|_| unfit("priv-key"))?;
        jwt.verify(&token, Duration::ZERO).ok_or("pub-key and priv-key are not a pair")?;
    }
    Ok(jwt)
}

fn read(option: &str, path: Option<&Path>) -> Result<Option<Vec<u8>>, String> {
    let Some(path) = path else { return Ok(None) };
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)) {
        Err(error) => Err(format!("cannot read {option}: {error}")),
        Ok(length) if !(1..=FILE_BYTES_MAX).contains(&(length as u64)) => {
            Err(format!("{option} is empty, or over 1 MiB"))
        }
        Ok(_) => Ok(Some(bytes)),
    }
}

fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

/// Parses a public key from PEM. A certificate is accepted too.
fn public_key(family: Family, pem: &[u8]) -> Option<DecodingKey> {
    match family {
        Family::Rsa => DecodingKey::from_rsa_pem(pem).ok(),
        Family::Ec { .. } => DecodingKey::from_ec_pem(pem).ok(),
        Family::Ed => DecodingKey::from_ed_pem(pem).ok(),
    }
}

fn key_pair(family: Family, pem: &[u8]) -> Option<(EncodingKey, DecodingKey)> {
    let private = PrivateKeyDer::from_pem_slice(pem).ok()?;
    let loaded = rustls::crypto::ring::sign::any_supported_type(&private).ok()?;
    let info = loaded.public_key()?;
    let public = x509::public_key(&info).ok()?;
    Some(match (family, &private) {
        (Family::Rsa, _) => (EncodingKey::from_rsa_pem(pem).ok()?, DecodingKey::from_rsa_der(public)),
        (Family::Ec { curve }, PrivateKeyDer::Sec1(key)) => {
            (EncodingKey::from_ec_der(&as_pkcs8(curve, key.secret_sec1_der())?), DecodingKey::from_ec_der(public))
        }
        (Family::Ec { .. }, key) => (EncodingKey::from_ec_der(key.secret_der()), DecodingKey::from_ec_der(public)),
        (Family::Ed, key) => (EncodingKey::from_ed_der(key.secret_der()), DecodingKey::from_ed_der(public)),
    })
}

/// Wraps a SEC1 key in PKCS#8. `openssl ecparam` and cfssl write bare SEC1, which the signing library does not read.
fn as_pkcs8(curve: ObjectIdentifier, sec1: &[u8]) -> Option<Vec<u8>> {
    let algorithm = AlgorithmIdentifierRef { oid: EC_PUBLIC_KEY, parameters: Some((&curve).into()) };
    PrivateKeyInfo::new(algorithm, sec1).to_der().ok()
}
