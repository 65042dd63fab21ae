//! TLS on the client port.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use quorate_host::tls::{ClientTlsSettings, Connector, Protocols, Trust, Version};
use quorate_state::methods::RANGE;
use rcgen::date_time_ymd;

use super::pki::{Pki, as_ca, params};
use super::{admits, https, secure_member, start_secure};
use crate::assert_mentions;
use crate::support::connection::Connection;
use crate::support::process::{Process, output_of, quorate};
use crate::support::requests::{get, key, put};

#[tokio::test]
async fn only_a_valid_certificate_from_the_ca_gets_in() {
    let (pki, stranger) = (Pki::new(), Pki::new());
    let member = start_secure(pki.flags("", &pki.issue("server"))).await;
    let mut expired = params("late", "127.0.0.1");
    expired.not_after = date_time_ymd(2001, 1, 1);
    let mut for_servers = params("wrong-use", "127.0.0.1");
    for_servers.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
    for refused in
        [None, Some(stranger.issue("app")), Some(pki.sign("late", expired)), Some(pki.sign("use", for_servers))]
    {
        assert!(!admits(&member, pki.client(refused.clone())).await, "{refused:?}");
    }
    let plain = async { Connection::open(&member.client_port.url()).await?.call(RANGE, key("any")).await };
    assert!(plain.await.is_err());
    assert!(admits(&member, pki.client(Some(pki.issue("app")))).await);
}

#[tokio::test]
async fn a_client_checks_the_server_s_ca_and_name() {
    let (pki, stranger) = (Pki::new(), Pki::new());
    let member = start_secure(pki.flags("", &pki.sign("server", params("server", "elsewhere.test")))).await;
    let client = pki.client(Some(pki.issue("app")));
    assert!(!admits(&member, client.clone()).await);
    pki.issue("server");
    assert!(!admits(&member, stranger.client(client.identity.clone())).await);
    assert!(admits(&member, client).await);
}

#[tokio::test]
async fn allowed_names_narrow_who_gets_in() {
    let pki = Pki::new();
    let allowed = ["--client-cert-allowed-cn=app, backup", "--client-cert-allowed-hostname=a.test,b.test"];
    let member = start_secure(pki.flags("", &pki.issue("server")).into_iter().chain(allowed.map(String::from))).await;
    for (name, host, admitted) in [("backup", "b.test", true), ("app", "c.test", false), ("apps", "a.test", false)] {
        assert_eq!(admits(&member, pki.client(Some(pki.sign(name, params(name, host))))).await, admitted, "{name}");
    }
}

#[tokio::test]
async fn a_revocation_takes_effect_without_a_restart() {
    let pki = Pki::new();
    let list = pki.write("crl", pki.revocation_list(&[]).der());
    let flag = format!("--client-crl-file={}", list.display());
    let mut member = start_secure(pki.flags("", &pki.issue("server")).into_iter().chain([flag])).await;
    let (lost, kept) = (pki.client(Some(pki.issue("lost"))), pki.client(Some(pki.issue("kept"))));
    assert!(admits(&member, lost.clone()).await);
    pki.write("crl", pki.revocation_list(&["other", "lost"]).pem().unwrap());
    assert!(!admits(&member, lost.clone()).await);
    member.process().await_log("the certificate of \"lost\" is revoked").await;
    pki.write("crl", "half written");
    assert!(!admits(&member, lost).await);
    assert!(admits(&member, kept).await);
}

#[tokio::test]
async fn certificates_and_cas_change_under_open_connections() {
    let (old, new) = (Pki::new(), Pki::new());
    let (served, renewed) = (old.issue("server"), new.issue("server"));
    let mut member = start_secure(old.flags("", &served)).await;
    let (old_app, connector) = (old.issue("app"), Connector::new(old.client(Some(old.issue("early")))).unwrap());
    let early = Connection::open_with(&https(&member.client_port), &connector).await.unwrap();
    put(&early, "key", "value").await;

    fs::copy(renewed.cert_file, served.cert_file).unwrap();
    assert!(admits(&member, old.client(Some(old_app.clone()))).await, "half a pair leaves the old one in use");
    member.process().await_log("it is not the key of").await;
    fs::copy(renewed.key_file, served.key_file).unwrap();
    assert!(admits(&member, new.client(Some(old_app.clone()))).await);

    fs::copy(&new.ca_file, &old.ca_file).unwrap();
    assert!(!admits(&member, new.client(Some(old_app))).await);
    assert!(admits(&member, new.client(Some(new.issue("app")))).await);
    assert_eq!(get(&early, "key").await.unwrap(), "value");
}

#[tokio::test]
async fn a_certificate_can_be_its_own_ca_until_it_expires() {
    let mut past = params("past", "127.0.0.1");
    past.not_after = date_time_ymd(2001, 1, 1);
    let (pki, expired, namesake) = (Pki::new(), Pki::with_ca(past), Pki::new());
    let both = [&pki, &expired].map(|each| fs::read_to_string(&each.ca_file).unwrap()).concat();
    let flag = format!("--trusted-ca-file={}", pki.write("both.pem", both).display());
    let member = start_secure(pki.flags("", &pki.own()).into_iter().chain([flag])).await;
    assert!(admits(&member, pki.client(Some(pki.own()))).await);
    assert!(!admits(&member, pki.client(Some(expired.own()))).await);
    assert!(!admits(&member, pki.client(Some(namesake.own()))).await);
}

#[tokio::test]
async fn a_leaf_marked_as_a_ca_is_refused_with_the_remedy() {
    let pki = Pki::new();
    let mut member = start_secure(pki.flags("", &pki.issue("server"))).await;
    assert!(!admits(&member, pki.client(Some(pki.sign("app", as_ca(params("app", "127.0.0.1")))))).await);
    member.process().await_log("is marked as a CA").await;
    assert_mentions(&member.process().stderr(), &["openssl x509 -req"]);
}

#[tokio::test]
async fn versions_and_suites_are_held_to() {
    let (aes, chacha) = ("TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256", "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305");
    let client = |version, suites: &[String]| ClientTlsSettings {
        trust: Trust::Anyone,
        protocols: Protocols::new(version, version, suites).unwrap().0,
        ..ClientTlsSettings::default()
    };
    let suites = format!("--cipher-suites={chacha},TLS_RSA_WITH_AES_128_CBC_SHA");
    let mut old = start_secure(["--auto-tls".into(), "--tls-max-version=TLS1.2".into(), suites]).await;
    assert_mentions(&old.process().stderr(), &["are left out: TLS_RSA_WITH_AES_128_CBC_SHA"]);
    assert!(admits(&old, client(Version::Tls12, &[chacha.into()])).await);
    assert!(!admits(&old, client(Version::Tls12, &[aes.into()])).await);
    assert!(!admits(&old, client(Version::Tls13, &[])).await);

    let new = start_secure(["--auto-tls".into(), "--tls-min-version=TLS1.3".into()]).await;
    assert!(admits(&new, client(Version::Tls13, &[])).await);
    assert!(!admits(&new, client(Version::Tls12, &[])).await);
}

#[tokio::test]
async fn a_self_signed_certificate_is_private_and_kept_until_it_expires() {
    let mut member = start_secure(["--auto-tls".to_owned()]).await;
    let folder = member.data_dir.join("fixtures/client");
    let (cert_file, key_file) = (folder.join("cert.pem"), folder.join("key.pem"));
    assert_eq!(fs::metadata(&key_file).unwrap().permissions().mode() & 0o777, 0o600);
    let pki = Pki::new();
    let pinned = |path| ClientTlsSettings { trust: Trust::CaFile(path), ..ClientTlsSettings::default() };
    let first = pinned(pki.write("first.pem", fs::read(&cert_file).unwrap()));
    member.kill().await;
    member.start().await_log("ready to serve").await;
    assert!(admits(&member, first.clone()).await);

    let mut past = params("past", "127.0.0.1");
    past.not_after = date_time_ymd(2001, 1, 1);
    fs::copy(pki.sign("past", past).cert_file, &cert_file).unwrap();
    assert!(!admits(&member, first).await);
    assert!(admits(&member, pinned(cert_file)).await);
}

#[tokio::test]
async fn one_address_serves_plain_and_tls_when_both_are_listed() {
    let pki = Pki::new();
    let mut member = secure_member(pki.flags("", &pki.issue("server")));
    member.flags.push(format!("--listen-client-urls={} , {}", member.client_port.url(), https(&member.client_port)));
    member.start().await_log("has no TLS, so a client that connects there needs no certificate").await;
    assert_eq!(put(&member.client().await, "key", "value").await, 2);
    assert!(admits(&member, pki.client(Some(pki.issue("app")))).await);
    assert!(!admits(&member, pki.client(None)).await);
}

#[tokio::test]
async fn the_subcommands_speak_tls() {
    let pki = Pki::new();
    let (member, app) = (start_secure(pki.flags("", &pki.issue("server"))).await, pki.issue("app"));
    let command = |words: &[&str], endpoint: String| {
        let mut command = quorate();
        command.args(words).args(["--endpoints", &endpoint]).arg("--cacert").arg(&pki.ca_file);
        command.arg("--cert").arg(&app.cert_file).arg("--key").arg(&app.key_file);
        command
    };
    let port = &member.client_port;
    assert_eq!(output_of(&mut command(&["put", "a", "1"], https(port).to_string())).await, "OK\n");
    assert_eq!(output_of(&mut command(&["get", "a"], port.address().to_string())).await, "a\n1\n");
    assert_mentions(
        &Process::spawn(&mut command(&["get", "a"], port.url().to_string())).failure().await,
        &["use https"],
    );
}
