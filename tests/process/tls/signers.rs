//! Which certificates may sign others. Regression: every one in the trusted file could, whatever its own constraints.

use std::fs;

use quorate_host::tls::{ClientTlsSettings, KeyPair};
use rcgen::{
    BasicConstraints, CertificateParams, ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, Issuer, KeyUsagePurpose,
    NameConstraints, date_time_ymd,
};

use super::pki::{Pki, as_ca, params};
use super::{admits, start_secure};

type Change = fn(&mut CertificateParams);

/// Builds a chain with one CA for each of `signers`, which modifies that CA. Returns the top certificate, to be
/// trusted, and a certificate for user root at the chain's end.
fn chain(pki: &Pki, signers: &[Change]) -> (String, KeyPair) {
    let leaf = params("root", "in.test");
    let cas = signers.iter().enumerate().map(|(depth, change)| {
        let mut ca = as_ca(params(&format!("ca{depth}"), "in.test"));
        change(&mut ca);
        ca
    });
    let (mut pems, mut issuer) = (Vec::new(), None::<Issuer<rcgen::KeyPair>>);
    for mut each in cas.chain([leaf]) {
        let key = rcgen::KeyPair::generate().unwrap();
        each.subject_alt_names.push(rcgen::SanType::IpAddress([127, 0, 0, 1].into()));
        pems.insert(0, issuer.map_or_else(|| each.self_signed(&key), |by| each.signed_by(&key, &by)).unwrap().pem());
        issuer = Some(Issuer::new(each, key));
    }
    let (trusted, key) = (pems.pop().unwrap(), issuer.unwrap().key().serialize_pem());
    (trusted, KeyPair { cert_file: pki.write("chain.pem", pems.concat()), key_file: pki.write("chain.key", key) })
}

fn permit(ca: &mut CertificateParams, domain: &str) {
    let permitted_subtrees = vec![GeneralSubtree::DnsName(domain.to_owned())];
    ca.name_constraints = Some(NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() });
}

fn chains() -> Vec<(&'static str, Vec<Change>, bool)> {
    let sound: Change = |_| {};
    let faults: [(&str, Change); 8] = [
        ("marked as no CA", |ca| ca.is_ca = IsCa::ExplicitNoCa),
        ("not marked as a CA", |ca| ca.is_ca = IsCa::NoCa),
        ("expired", |ca| ca.not_after = date_time_ymd(2001, 1, 1)),
        ("not valid yet", |ca| ca.not_before = date_time_ymd(2200, 1, 1)),
        ("without keyCertSign", |ca| ca.key_usages = vec![KeyUsagePurpose::DigitalSignature]),
        ("for another use", |ca| ca.extended_key_usages = vec![ExtendedKeyUsagePurpose::CodeSigning]),
        ("for other names", |ca| permit(ca, "out.test")),
        ("for signing lists", |ca| ca.key_usages = vec![KeyUsagePurpose::CrlSign]),
    ];
    let strict: Change = |ca| {
        (ca.is_ca, ca.key_usages) = (IsCa::Ca(BasicConstraints::Constrained(1)), vec![KeyUsagePurpose::KeyCertSign]);
        ca.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        permit(ca, "in.test");
    };
    let mut chains = vec![("sound", vec![sound], true), ("within its limits", vec![strict, sound], true)];
    chains.push(("too long", vec![strict, sound, sound], false));
    chains.extend(
        faults.iter().flat_map(|&(name, fault)| [(name, vec![fault], false), (name, vec![sound, fault], false)]),
    );
    chains
}

/// All ports share one check of clients, and all outgoing connections one check of servers, so one of each is tested.
#[tokio::test]
async fn both_ends_believe_only_a_valid_ca_within_its_limits() {
    let (pki, scratch) = (Pki::new(), Pki::new());
    let (trusted_file, served) = (pki.write("trusted.pem", fs::read(&pki.ca_file).unwrap()), pki.issue("server"));
    let flag = format!("--trusted-ca-file={}", trusted_file.display());
    let checking = start_secure(pki.flags("", &pki.issue("checking")).into_iter().chain([flag])).await;
    let serving = start_secure(pki.flags("", &served)).await;
    let mut wrong = Vec::new();
    for (name, signers, is_sound) in chains() {
        let (trusted, pair) = chain(&scratch, &signers);
        fs::write(&trusted_file, &trusted).unwrap();
        fs::write(&scratch.ca_file, &trusted).unwrap();
        fs::copy(&pair.cert_file, &served.cert_file).unwrap();
        fs::copy(&pair.key_file, &served.key_file).unwrap();
        let of_client = admits(&checking, pki.client(Some(pair))).await;
        let of_server = admits(&serving, scratch.client(Some(pki.issue("app")))).await;
        if (of_client, of_server) != (is_sound, is_sound) {
            wrong.push((name, signers.len(), of_client, of_server));
        }
    }
    assert_eq!(wrong, []);
}

#[tokio::test]
async fn a_listed_client_gets_in_but_what_it_signs_does_not() {
    let (pki, elsewhere) = (Pki::new(), Pki::new());
    let (own, key) = (params("app", "127.0.0.1"), rcgen::KeyPair::generate().unwrap());
    let cert_file = pki.write("app.pem", own.self_signed(&key).unwrap().pem());
    let app = KeyPair { cert_file, key_file: pki.write("app.key", key.serialize_pem()) };
    let root = params("root", "127.0.0.1").signed_by(&key, &Issuer::from_params(&own, &key)).unwrap();
    let root = KeyPair { cert_file: pki.write("root.pem", root.pem()), ..app.clone() };
    let guest = elsewhere.issue("guest");
    let listed = [&app, &guest].map(|pair| fs::read_to_string(&pair.cert_file).unwrap()).concat();
    let flag = format!("--trusted-ca-file={}", pki.write("listed.pem", listed).display());
    let mut member = start_secure(pki.flags("", &pki.issue("server")).into_iter().chain([flag])).await;
    for (identity, admitted) in [(app, true), (guest, true), (root, false), (elsewhere.issue("other"), false)] {
        assert_eq!(admits(&member, pki.client(Some(identity.clone()))).await, admitted, "{identity:?}");
    }
    member.process().await_log("which is no CA").await;
}

#[tokio::test]
async fn a_ca_can_be_listed_beside_its_expired_self() {
    let (pki, key) = (Pki::new(), rcgen::KeyPair::generate().unwrap());
    let (renewed, mut expired) = (as_ca(params("twice", "127.0.0.1")), as_ca(params("twice", "127.0.0.1")));
    expired.not_after = date_time_ymd(2001, 1, 1);
    let both = [&expired, &renewed].map(|ca| ca.self_signed(&key).unwrap().pem()).concat();
    let app = params("app", "127.0.0.1").signed_by(&key, &Issuer::from_params(&renewed, &key)).unwrap();
    let app =
        KeyPair { cert_file: pki.write("app.pem", app.pem()), key_file: pki.write("app.key", key.serialize_pem()) };
    let flag = format!("--trusted-ca-file={}", pki.write("both.pem", both).display());
    let member = start_secure(pki.flags("", &pki.issue("server")).into_iter().chain([flag])).await;
    assert!(admits(&member, ClientTlsSettings { identity: Some(app), ..pki.client(None) }).await);
}
