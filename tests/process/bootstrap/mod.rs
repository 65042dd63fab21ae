//! Bootstrap by DNS, or with another Quorate cluster as the bootstrap service. The interop suite covers the v2 API.

pub mod dns_server;

use quorate_log::url::Url;
use quorate_state::methods::{MEMBER_ADD, MEMBER_LIST, RANGE};
use quorate_state::proto::etcd::{MemberAddRequest, MemberListRequest};

use self::dns_server::DnsServer;
use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::ports::Port;
use crate::support::process::{output_of, quorate};
use crate::support::requests::{get, prefix, put};
use crate::support::wait::eventually;
use crate::tls::pki::Pki;

const SIZE_KEY: &str = "/_etcd/registry/token/_config/size";
const RECORDS: &str = "_etcd-server._tcp.cluster.test";

/// A cluster, not yet started, whose members have no `--initial-cluster`.
fn without_initial_cluster(size: usize, flags: &[&str]) -> Cluster {
    let mut cluster = Cluster::new(size, flags);
    cluster.iter_mut().for_each(|member| member.founders.clear());
    cluster
}

fn by_dns(size: usize, dns: &DnsServer, flags: &[&str]) -> Cluster {
    let server = format!("--discovery-dns-server={}", dns.address);
    without_initial_cluster(size, &[&["--discovery-srv=cluster.test", &server], flags].concat())
}

fn by_service(size: usize, endpoints: &str) -> Cluster {
    without_initial_cluster(size, &["--discovery-token=token", &format!("--discovery-endpoints={endpoints}")])
}

async fn peer_urls(member: &Member) -> Vec<String> {
    let list = member.client().await.call(MEMBER_LIST, MemberListRequest::default()).await.unwrap();
    list.members.into_iter().flat_map(|member| member.peer_ur_ls).collect()
}

/// The SRV records name an IP address, so that members dial each other without the machine's resolver.
#[tokio::test]
async fn srv_records_found_a_cluster_and_are_not_asked_for_again() {
    let dns = DnsServer::start().await;
    let mut cluster = by_dns(3, &dns, &["--discovery-srv-name=two"]);
    for member in cluster.iter() {
        dns.add_service("_etcd-server-two._tcp.cluster.test", "127.0.0.1", member.peer_port.number);
    }
    dns.add_service(RECORDS, "127.0.0.1", cluster[0].client_port.number);
    cluster.start_all().await;
    assert_eq!(peer_urls(&cluster[0]).await.len(), 3);
    put(&cluster[0].client().await, "key", "value").await;

    cluster[1].kill().await;
    let queries = dns.queries();
    cluster[1].start();
    assert_eq!(get(&cluster[1].client().await, "key").await.unwrap(), "value");
    assert_eq!(dns.queries(), queries);
}

#[tokio::test]
async fn a_member_knows_its_record_by_address_and_waits_out_a_failing_server() {
    let dns = DnsServer::start().await;
    let mut cluster = by_dns(1, &dns, &[]);
    let port = cluster[0].peer_port.number;
    dns.add_service(RECORDS, "One.cluster.test", port);
    dns.add_loopback_host("one.cluster.test");
    dns.fail_on(Some("_etcd-server-ssl._tcp.cluster.test"));
    cluster[0].start().await_log("trying again").await;
    assert!(!cluster[0].data_dir.exists());
    dns.fail_on(None);
    assert_eq!(peer_urls(&cluster[0]).await, [format!("http://one.cluster.test:{port}")]);
}

#[tokio::test]
async fn a_member_that_the_records_leave_out_is_refused() {
    let dns = DnsServer::start().await;
    let mut cluster = by_dns(1, &dns, &[]);
    dns.add_loopback_host("one.cluster.test");
    assert_mentions(&cluster[0].start().failure().await, &["no SRV records", RECORDS]);
    dns.add_service(RECORDS, "one.cluster.test", cluster[0].client_port.number);
    assert_mentions(&cluster[0].start().failure().await, &["none of the SRV records"]);
    dns.add_service("_etcd-server-ssl._tcp.cluster.test", "one.cluster.test", cluster[0].peer_port.number);
    assert_mentions(&cluster[0].start().failure().await, &["https://one.cluster.test", "other scheme"]);
    assert!(!cluster[0].data_dir.exists());
}

#[tokio::test]
async fn an_added_member_joins_by_srv_records() {
    let (dns, first) = (DnsServer::start().await, Member::start_sole(&[]).await);
    let mut added = by_dns(1, &dns, &["--initial-cluster-state=existing", "--name=added"]);
    [&first, &added[0]].iter().for_each(|member| dns.add_service(RECORDS, "127.0.0.1", member.peer_port.number));
    let client = first.client().await;
    put(&client, "key", "value").await;
    let request = MemberAddRequest { peer_ur_ls: vec![added[0].peer_port.url().to_string()], is_learner: false };
    eventually("the member to be added", async || client.call(MEMBER_ADD, request.clone()).await.ok()).await;
    added.start_all().await;
    assert_eq!(get(&added[0].client().await, "key").await.unwrap(), "value");
}

#[tokio::test]
async fn the_first_to_register_found_a_cluster_even_if_they_crash_meanwhile() {
    let (mut service, closed) = (Member::sole(&[]), Port::reserve());
    let mut cluster = by_service(4, &format!("{},{}", closed.url(), service.client_port.address()));
    cluster[0].start().await_log("trying again").await;
    cluster[0].stop().await;
    service.start();
    let client = service.client().await;
    assert_mentions(&cluster[0].start().failure().await, &["no _config/size"]);
    put(&client, SIZE_KEY, "3").await;

    cluster[0].start().await_log("1 of 3").await;
    cluster[0].kill().await;
    cluster[1].start().await_log("2 of 3").await;
    cluster[1].stop().await;
    cluster[3].flags.push("--name=m1".to_owned());
    assert_mentions(&cluster[3].start().failure().await, &["m1=http", "registered first"]);
    cluster[..3].iter_mut().for_each(|member| _ = member.start());
    assert_eq!(peer_urls(&cluster[0]).await.len(), 3);
    cluster[3].flags.pop();
    assert_mentions(&cluster[3].start().failure().await, &["the cluster is full"]);

    assert_eq!(client.call(RANGE, prefix("/_etcd/registry/token/members")).await.unwrap().count, 3);
    let id = cluster[2].status().await.header.unwrap().member_id;
    let registration = get(&client, &format!("/_etcd/registry/token/members/{id:x}")).await.unwrap();
    assert_eq!(registration, format!("m2={}", cluster[2].peer_port.url()));

    service.stop().await;
    cluster[2].kill().await;
    cluster[2].start();
    assert_eq!(peer_urls(&cluster[2]).await.len(), 3);
}

#[tokio::test]
async fn a_member_that_finds_anothers_log_takes_no_place_in_the_list() {
    let log = tempfile::tempdir().unwrap();
    let flag = format!("--wal-dir={}", log.path().display());
    Member::start_sole(&[&flag]).await.stop().await;
    let service = Member::start_sole(&[]).await;
    let client = service.client().await;
    let revision = put(&client, SIZE_KEY, "1").await;
    let mut cluster = by_service(1, &service.client_port.url().to_string());
    cluster[0].flags.push(flag);
    assert_mentions(&cluster[0].start().failure().await, &["its own --wal-dir"]);
    assert_eq!(put(&client, "next", "").await, revision + 1);
}

#[tokio::test]
async fn a_bootstrap_service_with_tls_is_verified_and_shown_a_certificate() {
    let (pki, mut service) = (Pki::new(), Member::sole(&[]));
    let (url, pair) = (Url { tls: true, ..service.client_port.url() }, pki.issue("client"));
    service
        .flags
        .extend(pki.flags("", &pki.issue("registry")).into_iter().chain([format!("--listen-client-urls={url}")]));
    service.start().await_log("ready to serve").await;
    let tls_flags = |prefix: &str, ca: &Pki| {
        let files = [("cacert", &ca.ca_file), ("cert", &pair.cert_file), ("key", &pair.key_file)];
        files.map(|(flag, file)| format!("--{prefix}{flag}={}", file.display()))
    };
    let endpoints = url.to_string();
    let put_size = ["put", SIZE_KEY, "1", "--dial-timeout=60s", "--endpoints", &endpoints];
    output_of(quorate().args(put_size).args(tls_flags("", &pki))).await;

    let (mut cluster, other) = (by_service(1, &service.client_port.address().to_string()), Pki::new());
    cluster[0].flags.extend(tls_flags("discovery-", &other));
    cluster[0].start().await_log("certificate").await;
    cluster[0].stop().await;
    assert!(!cluster[0].data_dir.exists());
    cluster[0].flags.extend(tls_flags("discovery-", &pki));
    cluster[0].start();
    assert_eq!(peer_urls(&cluster[0]).await.len(), 1);
}

#[tokio::test]
async fn flags_that_conflict_or_would_drop_a_guard_are_refused() {
    let (dns, closed) = (DnsServer::start().await, Port::reserve());
    let srv = format!("--discovery-srv=cluster.test --discovery-dns-server={}", dns.address);
    let v3 = format!("--discovery-token=hush --discovery-endpoints={}", closed.url());
    let v2 = format!("--discovery={}/hush", closed.url());
    for (way, flags, cause) in [
        (&srv, &v2[..], "two ways"),
        (&v2, &v3, "two ways"),
        (&v3, "--initial-cluster=m0=http://127.0.0.1:1", "two ways"),
        (&v3, "--discovery-endpoints=", "need each other"),
        (&v3, "--discovery-token=", "need each other"),
        (&v3, "--discovery-password=hush", "need each other"),
        (&v3, "--discovery-insecure-transport=false", "has no TLS"),
        (&v3, "--initial-cluster-state=existing", "lists only founders"),
        (&v2, "--discovery-cacert=ca.pem", "has no TLS"),
        (&v2, "--discovery-user=name:hush", "would have no effect"),
        (&v2, "--discovery-proxy=socks5://name:hush@127.0.0.1:1", "not a URL"),
        (&srv, "--discovery-cert=cert.pem", "would have no effect"),
    ] {
        let mut cluster = without_initial_cluster(1, &way.split(' ').chain(flags.split(' ')).collect::<Vec<_>>());
        let reason = cluster[0].start().failure().await;
        assert_mentions(&reason, &[cause]);
        assert!(!reason.contains("hush"), "{reason}");
    }
    assert_eq!(dns.queries(), 0);
}
