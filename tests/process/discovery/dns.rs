use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};
use quorate::client::Instance;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

use super::{LONG, client_of};
use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::network::{ADDRESS, is_isolated};
use crate::support::ports::Port;
use crate::support::wait::{eventually, in_time};

fn query(name: &str) -> Vec<u8> {
    query_for(name, RecordType::A)
}

fn query_for(name: &str, kind: RecordType) -> Vec<u8> {
    let mut query = Message::new(1, MessageType::Query, OpCode::Query);
    query.add_query(Query::query(Name::from_ascii(name).unwrap(), kind));
    query.to_vec().unwrap()
}

pub(crate) async fn over_udp(port: &Port, name: &str) -> Message {
    let (socket, mut reply) = (UdpSocket::bind("127.0.0.1:0").await.unwrap(), [0; 2048]);
    socket.send_to(b"\0", port.for_dns()).await.unwrap();
    socket.send_to(&query(name), port.for_dns()).await.unwrap();
    let length = in_time("a reply", socket.recv(&mut reply)).await.unwrap();
    Message::from_vec(&reply[..length]).unwrap()
}

async fn over_tcp(socket: &mut TcpStream, name: &str) -> Message {
    let query = query(name);
    socket.write_all(&[&[0, query.len() as u8], &query[..]].concat()).await.unwrap();
    let mut reply = vec![0; in_time("a reply", socket.read_u16()).await.unwrap().into()];
    socket.read_exact(&mut reply).await.unwrap();
    Message::from_vec(&reply).unwrap()
}

#[tokio::test]
async fn a_large_service_is_whole_over_tcp_and_a_bad_record_is_named_once() {
    let port = Port::reserve();
    let mut member = Member::start_sole(&[&format!("--listen-dns={}", port.for_dns()), "--dns-domain=consul"]).await;
    let client = client_of(&member).await;
    client.put("/quorate/registry/web/dc1/junk", "\n").await.unwrap();
    let instances = (1..=50).map(|number| client.register(Instance::new("web", format!("10.0.0.{number}:80")), LONG));
    let _held = futures_util::future::try_join_all(instances).await.unwrap();

    assert!(over_udp(&port, "web.service.consul.").await.metadata.truncation);
    assert_eq!(
        over_tcp(&mut TcpStream::connect(port.for_dns()).await.unwrap(), "web.service.consul.").await.answers.len(),
        50
    );
    assert_eq!(over_udp(&port, "m0.node.consul.").await.answers[0].data.to_string(), "127.0.0.1");
    assert_eq!(over_udp(&port, "db.service.consul.").await.metadata.response_code, ResponseCode::NXDomain);
    assert_eq!(over_udp(&port, "web.service.quorate.").await.metadata.response_code, ResponseCode::Refused);
    assert_eq!(member.process().stderr().matches("dc1/junk").count(), 1);

    let mut rival = Member::sole(&[&format!("--listen-dns={}", port.for_dns())]);
    assert_mentions(&rival.start().failure().await, &["cannot listen for DNS", &port.for_dns().to_string()]);
    assert!(!rival.data_dir.exists());
}

#[tokio::test]
async fn without_a_quorum_a_member_gives_what_it_last_knew_for_a_while_and_after_a_restart_nothing() {
    let (port, mut cluster) = (Port::reserve(), Cluster::new(3, &[]));
    cluster[0].flags.push(format!("--listen-dns={}", port.for_dns()));
    cluster.start_all().await;
    let _held = client_of(&cluster[0]).await.register(Instance::new("web", "10.0.0.1:80"), LONG).await.unwrap();
    cluster[1].kill().await;
    cluster[2].kill().await;
    assert_eq!(over_udp(&port, "web.service.quorate.").await.answers.len(), 1);
    let is_refused =
        async || over_udp(&port, "web.service.quorate.").await.metadata.response_code == ResponseCode::ServFail;
    eventually("the answer to be too old", async || is_refused().await.then_some(())).await;

    cluster[0].kill().await;
    cluster[0].start().await_log("has started").await;
    assert_eq!(over_udp(&port, "web.service.quorate.").await.metadata.response_code, ResponseCode::ServFail);
}

/// Sends one DNS query. The socket is connected, so it accepts a reply only from the address that it asked.
async fn ask(server: &str, name: &str, kind: RecordType) -> Vec<String> {
    let socket = UdpSocket::bind(if server.starts_with('[') { "[::1]:0" } else { "127.0.0.1:0" }).await.unwrap();
    socket.connect(server).await.unwrap();
    socket.send(&query_for(name, kind)).await.unwrap();
    let mut reply = [0; 2048];
    let length = in_time("a reply", socket.recv(&mut reply)).await.unwrap();
    Message::from_vec(&reply[..length]).unwrap().answers.iter().map(|record| record.data.to_string()).collect()
}

#[tokio::test]
async fn a_wildcard_port_replies_from_the_address_that_was_asked() {
    if !is_isolated().await {
        return;
    }
    for (wildcard, addresses) in [("0.0.0.0", &["127.0.0.7", ADDRESS][..]), ("[::]", &["127.0.0.7", ADDRESS, "[::1]"])]
    {
        let _member = Member::start_sole(&[&format!("--listen-dns={wildcard}:53")]).await;
        for address in addresses {
            assert_eq!(ask(&format!("{address}:53"), "m0.node.quorate.", RecordType::A).await, ["127.0.0.1"]);
        }
    }
}

#[tokio::test]
async fn the_domain_names_the_members_that_serve_it_and_those_names_resolve() {
    let (port, mut cluster) = (Port::reserve(), Cluster::new(3, &[]));
    (0..2)
        .for_each(|member| cluster[member].flags.push(format!("--listen-dns=127.0.0.{}:{}", member + 2, port.number)));
    cluster.start_all().await;
    let server = &port.for_dns().to_string();
    let names =
        eventually("both", async || Some(ask(server, "quorate.", RecordType::NS).await).filter(|all| all.len() == 2))
            .await;
    for (name, address) in names.iter().zip(["127.0.0.2", "127.0.0.3"]) {
        assert_eq!(ask(server, name, RecordType::A).await, [address]);
    }
}
