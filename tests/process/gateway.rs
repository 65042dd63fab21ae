//! `quorate gateway start`, the counterpart of etcd's TCP gateway.

use std::collections::BTreeSet;

use quorate_host::tls::Connector;
use quorate_state::methods::STATUS;
use quorate_state::proto::etcd::StatusRequest;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::assert_mentions;
use crate::bootstrap::dns_server::DnsServer;
use crate::support::cluster::{Cluster, Member};
use crate::support::connection::Connection;
use crate::support::ports::Port;
use crate::support::process::quorate;
use crate::support::requests::{get, put};
use crate::support::wait::{in_time, until};
use crate::tls::pki::{Pki, params};
use crate::tls::{https, start_secure};

fn spawn_gateway(flags: &[String]) -> Member {
    let (mut gateway, mut command) = (Member::new("gateway".to_owned(), &[]), quorate());
    command.args(["gateway", "start", "--listen-addr", &gateway.client_port.address().to_string()]).args(flags);
    gateway.start_with(command);
    gateway
}

async fn start_gateway(flags: &[String]) -> Member {
    let mut gateway = spawn_gateway(flags);
    until("the gateway", || !gateway.is_running() || gateway.process().stderr().contains("ready to pass on")).await;
    assert!(gateway.is_running());
    gateway
}

fn by_dns(dns: &DnsServer, flag: &str) -> [String; 3] {
    ["--discovery-srv=cluster.test".to_owned(), format!("--discovery-dns-server={}", dns.address), flag.to_owned()]
}

/// The ids of the members that answer six new connections through the gateway. None of the connections may fail.
async fn members_behind(gateway: &Member) -> BTreeSet<u64> {
    let mut ids = BTreeSet::new();
    for _ in 0..6 {
        let connection = Connection::open(&gateway.client_port.url()).await.unwrap();
        ids.insert(connection.call(STATUS, StatusRequest {}).await.unwrap().header.unwrap().member_id);
    }
    ids
}

#[tokio::test]
async fn connections_go_to_the_members_in_turn_and_around_a_dead_one() {
    let mut cluster = Cluster::start(3, &[]).await;
    let endpoints = [
        format!("--endpoints={},{}", cluster[0].client_port.url(), cluster[1].client_port.address()),
        format!("--endpoints={}", cluster[2].client_port.address()),
        "--retry-delay=100ms".to_owned(),
    ];
    let mut gateway = start_gateway(&endpoints).await;
    put(&gateway.client().await, "key", "value").await;
    assert_eq!(members_behind(&gateway).await.len(), 3);

    let dead = cluster.follower().await;
    cluster[dead].kill().await;
    assert_eq!(members_behind(&gateway).await.len(), 2);
    assert_eq!(get(&gateway.client().await, "key").await.unwrap(), "value");
    cluster.start_all().await;
    in_time("the member's return", async { while members_behind(&gateway).await.len() < 3 {} }).await;
    gateway.stop().await;
}

/// Starts a server that reads until the client closes its half, then replies with `number` and the bytes read.
async fn echo_at(port: &Port, number: u8) -> tokio::task::JoinHandle<()> {
    let listener = TcpListener::bind(port.address()).await.unwrap();
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let mut answer = vec![number];
            socket.read_to_end(&mut answer).await.unwrap();
            socket.write_all(&answer).await.unwrap();
        }
    })
}

/// Sends one byte through the gateway, and returns the reply. That is empty if the gateway closes the connection.
async fn echo_through(gateway: &Member) -> Vec<u8> {
    let (mut socket, mut answer) = (TcpStream::connect(gateway.client_port.address()).await.unwrap(), Vec::new());
    socket.write_all(&[7]).await.and(socket.shutdown().await).ok();
    in_time("an echo", socket.read_to_end(&mut answer)).await.ok();
    answer
}

#[tokio::test]
async fn srv_records_rank_the_members_and_a_failed_one_is_the_last_resort() {
    let (dns, ports) = (DnsServer::start().await, [(); 3].map(|()| Port::reserve()));
    for (port, (priority, weight)) in ports.iter().zip([(1, 60_000), (1, 0), (2, 60_000)]) {
        dns.add_ranked_service("_etcd-client._tcp.cluster.test", [priority, weight], "localhost", port.number);
    }
    let refusal = spawn_gateway(&by_dns(&dns, "--insecure-discovery=false")).process().failure().await;
    assert_mentions(&refusal, &["has no TLS", "--insecure-discovery"]);

    let gateway = start_gateway(&by_dns(&dns, "--insecure-discovery")).await;
    let servers = [echo_at(&ports[0], 0).await, echo_at(&ports[1], 1).await, echo_at(&ports[2], 2).await];
    for (number, server) in (0..).zip(servers) {
        for _ in 0..4 {
            assert_eq!(echo_through(&gateway).await, [number, 7]);
        }
        server.abort();
        server.await.unwrap_err();
    }
    assert_eq!(echo_through(&gateway).await, [0; 0]);
    // A server that comes back is used at once, long before its retry delay has passed.
    let _back = echo_at(&ports[1], 1).await;
    assert_eq!(echo_through(&gateway).await, [1, 7]);
}

#[tokio::test]
async fn tls_passes_through_to_those_members_that_the_ca_vouches_for() {
    let (dns, pkis) = (DnsServer::start().await, [Pki::new(), Pki::new()]);
    let mut members = Vec::new();
    for pki in &pkis {
        let mut names = params("member", "localhost");
        names.subject_alt_names.push(rcgen::SanType::IpAddress([127, 0, 0, 1].into()));
        let member = start_secure(pki.flags("", &pki.sign("member", names))).await;
        dns.add_service("_etcd-client-ssl._tcp.cluster.test", "localhost", member.client_port.number);
        members.push(member);
    }
    let mut gateway = start_gateway(&by_dns(&dns, &format!("--trusted-ca-file={}", pkis[0].ca_file.display()))).await;
    let connector = Connector::new(pkis[0].client(Some(pkis[0].issue("client")))).unwrap();
    for _ in 0..4 {
        let connection = Connection::open_with(&https(&gateway.client_port), &connector).await.unwrap();
        put(&connection, "key", "value").await;
    }
    gateway.process().await_log(&format!("cannot use localhost:{}", members[1].client_port.number)).await;
}

#[tokio::test]
async fn endpoints_that_cannot_work_are_refused() {
    let port = Port::reserve();
    let own = format!("--listen-addr={} --endpoints=localhost:{}", port.address(), port.number);
    for (flags, cause) in [(own.as_str(), "this gateway's own"), ("--endpoints=", "names no member")] {
        let flags: Vec<_> = flags.split(' ').map(str::to_owned).collect();
        assert_mentions(&spawn_gateway(&flags).process().failure().await, &[cause]);
    }
}
