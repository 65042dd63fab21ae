//! TLS that cannot work as asked stops the member before it has made a folder.

use std::fs;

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
        ("--auto-tls --peer-auto-tls --peer-client-cert-auth", "no member has a certificate that another could check"),
        ("--auto-tls --cipher-suites=TLS_RSA_WITH_RC4_128_SHA", "choose from TLS_AES_"),
        ("--auto-tls --tls-min-version=TLS1.3 --tls-max-version=TLS1.2", "is above --tls-max-version"),
    ] {
        let mut member = secure_member(flags.split_whitespace().map(String::from));
        assert_mentions(&member.start().failure().await, &[cause]);
        assert!(!member.data_dir.exists());
    }
}

#[tokio::test]
async fn files_that_cannot_be_used() {
    let pki = Pki::new();
    let (pair, other) = (pki.issue("server"), pki.issue("other"));
    let key = fs::read_to_string(&pair.key_file).unwrap();
    for (flag, path, cause) in [
        ("cert-file", pki.ca_file.with_extension("missing"), "cannot read it"),
        ("cert-file", pair.key_file.clone(), "no certificate in PEM form"),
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
