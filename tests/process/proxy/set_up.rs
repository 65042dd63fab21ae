//! The proxy's flags, and TLS on both of its sides.

use quorate_host::tls::{ClientTlsSettings, Connector, KeyPair, Trust};
use quorate_state::methods::RANGE;
use rcgen::DnType;

use crate::assert_mentions;
use crate::bootstrap::dns_server::DnsServer;
use crate::support::cluster::Member;
use crate::support::connection::Connection;
use crate::support::http::Exchange;
use crate::support::ports::Port;
use crate::support::process::{output_of, quorate};
use crate::support::proxy::spawn_proxy;
use crate::support::requests::{key, put};
use crate::tls::pki::{Pki, params};
use crate::tls::{admits, https, start_secure};

#[tokio::test]
async fn a_bad_flag_is_named() {
    let member = Member::sole(&[]);
    for (flags, cause) in [
        ("--resolver-prefix=p", "--resolver-ttl above zero"),
        ("--resolver-ttl=5", "needs --resolver-prefix"),
        ("--resolver-prefix=p --resolver-ttl=5 --advertise-client-url=", "needs an --advertise-client-url"),
        ("--resolver-prefix=p --resolver-ttl=5 --listen-addr=:1 --endpoints=no", "which to register"),
        ("--advertise-client-url=host", "no valid port"),
        ("--listen-addr=host:port", "--listen-addr"),
        ("--endpoints=ftp://a:1", "its scheme"),
        ("--trusted-ca-file=ca.pem", "needs TLS"),
        ("--cert=c.pem", "need each other"),
        ("--experimental-leasing-prefix=l", "is refused"),
    ] {
        let mut proxy = spawn_proxy(&[&member], &Vec::from_iter(flags.split(' ')));
        assert_mentions(&proxy.process().failure().await, &[cause]);
    }
}

#[tokio::test]
async fn both_sides_take_tls_and_a_certificate_that_names_a_user_is_refused() {
    let (inner, outer) = (Pki::new(), Pki::new());
    let member = start_secure(inner.flags("", &inner.issue("member"))).await;
    let spawn = |KeyPair { cert_file, key_file }| {
        let mut flags = outer.flags("", &outer.issue("proxy"));
        flags.pop();
        let files = [("cert", &cert_file), ("key", &key_file), ("cacert", &inner.ca_file)];
        flags.extend(files.map(|(flag, path)| format!("--{flag}={}", path.display())));
        spawn_proxy(&[&member], &Vec::from_iter(flags.iter().map(String::as_str)))
    };
    assert_mentions(&spawn(inner.issue("root")).process().failure().await, &["root.pem", "common name \"root\""]);

    let mut nameless = params("nameless", "127.0.0.1");
    nameless.distinguished_name.remove(DnType::CommonName);
    nameless.distinguished_name.push(DnType::OrganizationName, "proxies");
    let mut proxy = spawn(inner.sign("nameless", nameless));
    proxy.process().await_log("ready to pass on").await;
    assert!(admits(&proxy, outer.client(Some(outer.issue("ann")))).await);
    assert!(!admits(&proxy, outer.client(None)).await);
}

#[tokio::test]
async fn with_auto_tls_the_metrics_port_stays_plain_and_serves_no_keys() {
    let (member, port) = (Member::start_sole(&[]).await, Port::reserve());
    let mut proxy = spawn_proxy(&[&member], &["--auto-tls", &format!("--metrics-addr={}", port.url())]);
    proxy.process().await_log("ready to pass on").await;
    let trusting = Connector::new(ClientTlsSettings { trust: Trust::Anyone, ..ClientTlsSettings::default() }).unwrap();
    put(&Connection::open_with(&https(&proxy.client_port), &trusting).await.unwrap(), "k", "v").await;
    assert_eq!(Exchange::begin(&port, "GET /health", &[], Some("")).await.reply().await.status, 200);
    assert!(Connection::open(&port.url()).await.unwrap().call(RANGE, key("k")).await.is_err());
}

#[tokio::test]
async fn the_proxy_and_the_commands_find_a_cluster_by_its_srv_records() {
    let (member, other, dns) = (Member::start_sole(&[]).await, Member::sole(&[]), DnsServer::start().await);
    dns.add_service("_etcd-client._tcp.cluster.test", "127.0.0.1", member.client_port.number);
    let srv = ["--discovery-srv=cluster.test", &format!("--discovery-dns-server={}", dns.address)];
    assert_mentions(&spawn_proxy(&[&other], &srv).process().failure().await, &["no TLS", "--insecure-discovery"]);
    let proxy = spawn_proxy(&[&other], &[srv[0], srv[1], "--insecure-discovery"]);
    put(&proxy.client().await, "k", "found").await;
    assert_mentions(&output_of(quorate().args(["get", "k"]).args(srv)).await, &["found"]);
}
