//! TLS settings that cannot work stop the member before it has created a data folder.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::pki::Pki;
use super::secure_member;
use crate::assert_mentions;

#[tokio::test]
async fn flags_that_cannot_take_effect() {
    for (flags, cause) in [
        ("", "needs a certificate; give --cert-file"),
        ("--cert-file=a", "--cert-file and --key-file go together"),
        ("--auto-tls --client-cert-auth", "--client-cert-auth needs --trusted-ca-file"),
        ("--auto-tls --client-crl-file=a", "--client-crl-file needs --trusted-ca-file"),
        ("--auto-tls --client-cert-allowed-hostname=a", "--client-cert-allowed-hostname needs --trusted-ca-file"),
        (
            "--auto-tls --peer-auto-tls --peer-client-cert-auth --listen-peer-urls=https://127.0.0.1:0",
            "no member has a certificate that another could check",
        ),
        ("--auto-tls --cipher-suites=TLS_RSA_WITH_RC4_128_SHA", "choose from TLS_AES_"),
        ("--auto-tls --tls-min-version=TLS1.3 --tls-max-version=TLS1.2", "is above --tls-max-version"),
    ] {
        let mut member = secure_member(flags.split_whitespace().map(String::from));
        assert_mentions(&member.start().failure().await, &[cause]);
        assert!(!member.data_dir.exists());
    }
}

/// Drops a certificate's version and extensions, as `openssl x509 -req` does, and returns PEM.
fn as_version_1(certificate: &[u8]) -> String {
    let split = |der: &[u8]| yasna::parse_der(der, |list| list.collect_sequence_of(|item| item.read_der())).unwrap();
    let join = |items: &[Vec<u8>]| {
        yasna::construct_der(|list| {
            list.write_sequence(|list| items.iter().for_each(|item| list.next().write_der(item)))
        })
    };
    let mut parts = split(certificate);
    parts[0] = join(&split(&parts[0])[1..7]);
    format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64_STANDARD.encode(join(&parts)))
}

#[tokio::test]
async fn files_that_cannot_be_used() {
    let pki = Pki::new();
    let (pair, other) = (pki.issue("server"), pki.issue("other"));
    let old_style = pki.write("v1", as_version_1(&CertificateDer::from_pem_file(&pair.cert_file).unwrap()));
    let key = fs::read_to_string(&pair.key_file).unwrap();
    for (flag, path, cause) in [
        ("cert-file", pki.ca_file.with_extension("missing"), "cannot read it"),
        ("cert-file", pair.key_file.clone(), "no certificate in PEM form"),
        ("cert-file", old_style, "version 1, and only version 3 is accepted; reissue it with `openssl x509 -req"),
        ("key-file", other.key_file, "it is not the key of"),
        ("key-file", pki.write("cut", &key[..key.len() - 30]), "no private key in PEM form"),
        ("key-file", pki.write("locked", key.replace("PRIVATE", "ENCRYPTED PRIVATE")), "has a passphrase"),
        ("trusted-ca-file", pki.write("empty", ""), "no certificate in PEM form"),
        ("client-crl-file", pki.ca_file.clone(), "no revocation list"),
    ] {
        let mut member = secure_member(pki.flags("", &pair));
        member.flags.push(format!("--{flag}={}", path.display()));
        let reason = member.start().failure().await;
        assert_mentions(&reason, &[path.to_str().unwrap(), cause]);
        assert!(!reason.contains(key.lines().nth(1).unwrap()) && !member.data_dir.exists());
    }
}
