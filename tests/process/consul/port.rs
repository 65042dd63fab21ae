//! What the port itself does, on a member and on an agent: guards, limits and long waits.

use std::time::Duration;

use futures_util::future::join_all;
use quorate_state::consul::api::BODY_BYTES_MAX;
use quorate_state::methods::RANGE;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::start_agent;
use crate::assert_mentions;
use crate::support::cluster::Cluster;
use crate::support::connection::Connection;
use crate::support::consul::Consul;
use crate::support::http::Exchange;
use crate::support::ports::Port;
use crate::support::requests::{key, put};
use crate::support::services::Terminal;
use crate::support::wait::{in_time, until};

/// Sends `text`, and reads until the server closes the connection.
async fn send_raw(port: &Port, text: &str) -> String {
    let (mut socket, mut answer) = (TcpStream::connect(port.address()).await.unwrap(), String::new());
    socket.write_all(text.as_bytes()).await.unwrap();
    in_time("an answer", socket.read_to_string(&mut answer)).await.unwrap();
    answer
}

#[tokio::test]
async fn web_pages_are_refused_unless_allowed_and_no_value_is_a_page() {
    let (cluster, agent_port) = (Cluster::start_with_consul(1, &["--cors=https://own.test"]).await, Port::reserve());
    let agent = Terminal::at(&[&cluster[0]])
        .agent("a", &format!("--listen-consul-urls {} --cors https://own.test", agent_port.url()));
    agent.process.await_log("serving Consul's API").await;
    for consul in [cluster[0].consul(), Consul::at(&agent_port)] {
        let foreign = consul.with_header("Origin: https://other.test").put("/v1/kv/foreign", "x").await;
        assert_eq!((foreign.status, consul.get("/v1/kv/foreign").await.status), (403, 404));
        let rebound = consul.with_header("Host: other.test").with_header("User-Agent: Mozilla/5.0");
        assert_eq!(rebound.get("/v1/kv/foreign").await.status, 421);

        let own = consul.with_header("Origin: https://own.test");
        let preflight = own.request("OPTIONS /v1/kv/page", "").await;
        assert_mentions(preflight.header("access-control-allow-methods").unwrap(), &["PUT", "DELETE"]);
        assert_mentions(preflight.header("access-control-allow-headers").unwrap(), &["x-consul-token"]);
        assert_eq!(own.write("/v1/kv/page", "<html><script>").await, true);
        let read = own.get("/v1/kv/page").await;
        assert_eq!(read.header("access-control-allow-origin"), Some("https://own.test"));
        assert_mentions(read.header("access-control-expose-headers").unwrap(), &["x-consul-index"]);
        let headers = ["content-type", "x-content-type-options", "x-consul-knownleader", "x-consul-lastcontact"];
        assert_eq!(headers.map(|name| read.header(name)), ["application/json", "nosniff", "true", "0"].map(Some));

        let raw = consul.get("/v1/kv/page?raw").await;
        let headers =
            ["content-type", "x-content-type-options", "content-security-policy"].map(|name| raw.header(name));
        assert_eq!(
            (&*raw.text, headers),
            ("<html><script>", ["text/plain; charset=utf-8", "nosniff", "sandbox"].map(Some))
        );
        let moved = consul.get("/v1/kv//page?raw").await;
        assert_eq!((moved.status, moved.header("location")), (301, Some("/v1/kv/page?raw")));
    }
}

#[tokio::test]
async fn the_port_serves_nothing_of_etcds() {
    let cluster = Cluster::start_with_consul(1, &[]).await;
    let (consul, client) = (cluster[0].consul(), cluster[0].client().await);
    put(&client, "a", "etcd's").await;
    for line in ["POST /v3/kv/range", "GET /metrics", "GET /health", "GET /ui/", "GET /v1/kv/a"] {
        assert_eq!(consul.request(line, r#"{"key": "YQ=="}"#).await.status, 404, "{line}");
    }
    let grpc = Connection::open(&cluster[0].consul_port.url()).await.unwrap();
    assert!(grpc.call(RANGE, key("a")).await.is_err());
}

#[tokio::test]
async fn a_body_that_is_too_large_or_stalls_is_refused() {
    let (cluster, agent_port) = (Cluster::start_with_consul(1, &["--client-stall-timeout=1s"]).await, Port::reserve());
    let _agent = start_agent(&Terminal::at(&[&cluster[0]]), "a", &agent_port).await;
    let head = |length| format!("PUT /v1/kv/a HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n");
    for port in [&cluster[0].consul_port, &agent_port] {
        assert_mentions(&send_raw(port, &head(BODY_BYTES_MAX + 1)).await, &["413", "too large"]);
    }
    assert_mentions(&send_raw(&cluster[0].consul_port, &head(1)).await, &["408", "--client-stall-timeout"]);
    let mut chunked = Exchange::begin(&agent_port, "PUT /v1/txn", &[], None).await;
    chunked.send_chunk(&" ".repeat(BODY_BYTES_MAX)).await;
    chunked.send_chunk("[").await;
    assert_eq!(chunked.head().await.status, 413);
    assert_eq!(cluster[0].consul().get("/v1/kv/a").await.status, 404);
}

#[tokio::test]
async fn blocked_queries_outlast_the_stall_timeout_and_end_with_their_clients() {
    const QUERIES: usize = 100;
    let mut cluster = Cluster::start_with_consul(1, &["--client-stall-timeout=1s"]).await;
    let descriptors = format!("/proc/{}/fd", cluster[0].process().id());
    let (consul, open) = (cluster[0].consul(), || std::fs::read_dir(&descriptors).unwrap().count());
    let (index, before) = (consul.get("/v1/kv/a").await.consul_index(), open());
    let line = format!("GET /v1/kv/a?raw&index={index}&wait=10m");
    let mut blocked = join_all((0..2 * QUERIES).map(|_| consul.begin(&line, ""))).await;
    until("the queries to arrive", || open() > before + QUERIES * 3 / 2).await;
    tokio::time::sleep(Duration::from_secs(2)).await;

    blocked.truncate(QUERIES);
    until("half of the queries to end", || open() < before + QUERIES * 3 / 2).await;
    consul.write("/v1/kv/a", "new").await;
    for reply in join_all(blocked.into_iter().map(Exchange::reply)).await {
        assert!(reply.text == "new" && reply.consul_index() > index, "{reply:?}");
    }
}

#[tokio::test]
async fn a_blocked_query_does_not_keep_a_member_from_stopping() {
    let mut cluster = Cluster::start_with_consul(1, &[]).await;
    let mut socket = TcpStream::connect(cluster[0].consul_port.address()).await.unwrap();
    // Once the first of two pipelined requests is answered, the member has the second.
    let request = |query| format!("GET /v1/kv/a{query} HTTP/1.1\r\nHost: localhost\r\n\r\n");
    socket.write_all([request(""), request("?index=999999&wait=10m")].concat().as_bytes()).await.unwrap();
    in_time("the first answer", socket.read_u8()).await.unwrap();
    cluster[0].stop().await;
    let mut rest = String::new();
    socket.read_to_string(&mut rest).await.unwrap();
    assert_mentions(&rest, &["500", "server stopped"]);
}
