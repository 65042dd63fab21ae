//! Clients that stall in the middle of a call. Regression: such a call kept its memory, and the files that it read
//! from, for as long as the connection lasted.

use std::time::Duration;

use futures_util::future::join_all;
use quorate_state::methods::{LEASE_KEEP_ALIVE, PUT, RANGE, RANGE_STREAM, SNAPSHOT, WATCH};
use quorate_state::proto::etcd::{LeaseKeepAliveRequest, RangeRequest, RangeResponse, SnapshotRequest};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tonic::Code;

use super::frames::{HEADERS, RawConnection, call_head, frame};
use super::{Client, Replies, framed, member_and_proxy};
use crate::support::cluster::Member;
use crate::support::http::Exchange;
use crate::support::requests::{Duplex, WatchStream, key, pair, prefix, put};
use crate::support::wait::{eventually, in_time};

const IMPATIENT: &[&str] = &["--client-stall-timeout=1s"];
const VALUES: usize = 8;
const VALUE_BYTES: usize = 1 << 20;
const ALL_AS_JSON: &str = r#"{"key": "ay8=", "range_end": "azA="}"#;

async fn fill(member: &Member) -> i64 {
    let (client, mut revision) = (member.client().await, 0);
    for number in 0..VALUES {
        revision = put(&client, &format!("k/{number}"), vec![b'v'; VALUE_BYTES]).await;
    }
    revision
}

/// Connects with a small receive buffer, so that the server soon has to wait.
async fn narrow_socket(server: &Member) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(64 << 10).unwrap();
    socket.connect(server.client_port.address()).await.unwrap()
}

async fn post(server: &Member, path: &str, body: &str) -> TcpStream {
    let mut socket = narrow_socket(server).await;
    let head =
        format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {}", body.len());
    socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await.unwrap();
    socket
}

/// Waits until the server has closed the connection, without reading from it. Only a write can tell.
async fn await_hang_up(socket: &mut (impl AsyncWriteExt + Unpin), harmless: &[u8]) {
    eventually("the server to hang up", async || socket.write_all(harmless).await.err()).await;
}

#[tokio::test]
async fn a_request_that_stops_halfway_is_ended() {
    let servers = member_and_proxy(IMPATIENT).await;
    let message = framed(&pair("key", vec![0; 10_000]));
    let halves = [(PUT.path, 0), (PUT.path, 9000), (SNAPSHOT.path, 3), (WATCH.path, 9000), (LEASE_KEEP_ALIVE.path, 3)];
    let over_grpc = async |server, (path, sent_bytes), encoding: &[u8]| {
        let (response, mut requests) = Client::of(server).await.open(path, &[("grpc-encoding", encoding)]).await;
        requests.send_data(message.slice(..sent_bytes), false).unwrap();
        let (code, message) = Replies::of(response).await.status().await;
        assert!(code == Code::Unavailable && message.contains("did not arrive"), "{path}: {code}: {message}");
    };
    let cases = servers.iter().flat_map(|server| halves.map(|half| (server, half)));
    let over_grpc = cases.map(async |(server, half)| {
        over_grpc(server, half, b"identity").await;
        over_grpc(server, half, b"gzip").await;
    });
    let as_json = ["POST /v3/kv/put", "POST /v3/watch"].map(async |line| {
        let mut exchange = Exchange::begin(&servers[0].client_port, line, &[], None).await;
        exchange.send_chunk(r#"{"key": "#).await;
        let reply = exchange.reply().await;
        assert!(reply.status == 503 && reply.text.contains("did not arrive"), "{reply:?}");
    });
    let amid_headers = servers.iter().map(async |server| {
        let mut wire = RawConnection::to(server).await;
        wire.write(&frame(HEADERS, 0, 1, &call_head(PUT.path, &[]))).await;
        in_time("the server to hang up", wire.socket.read_to_end(&mut Vec::new())).await.ok();
    });
    tokio::join!(join_all(over_grpc), join_all(as_json), join_all(amid_headers));
}

#[tokio::test]
async fn a_response_that_is_not_read_is_ended_and_its_connection_goes_on() {
    let servers = member_and_proxy(IMPATIENT).await;
    fill(&servers[0]).await;
    let (all, one, backup) = (framed(&prefix("k/")), framed(&key("k/0")), framed(&SnapshotRequest {}));
    let calls = [(RANGE.path, &one), (RANGE.path, &all), (RANGE_STREAM.path, &all), (SNAPSHOT.path, &backup)];
    let cases = servers.iter().flat_map(|server| calls.map(|call| (server, call)));
    join_all(cases.map(async |(server, (path, request))| {
        let client = Client::of(server).await;
        let mut replies = client.call(path, &[], request.clone()).await;
        // Read without releasing capacity, so that the flow-control window stays shut.
        let end = loop {
            if let Err(end) = in_time("a reset", replies.body.data()).await.unwrap() {
                break end;
            }
        };
        assert_eq!(end.reason(), Some(h2::Reason::CANCEL), "{path}");
        assert_eq!(client.call(RANGE.path, &[], framed(&key("none"))).await.status().await.0, Code::Ok);
    }))
    .await;
}

#[tokio::test]
async fn a_socket_that_is_not_read_is_closed() {
    let servers = member_and_proxy(IMPATIENT).await;
    fill(&servers[0]).await;
    let as_json = [("/v3/kv/range", ALL_AS_JSON), ("/v3/maintenance/snapshot", "{}")]
        .map(async |(path, body)| await_hang_up(&mut post(&servers[0], path, body).await, b"\r\n").await);
    let over_grpc = servers.iter().map(async |server| {
        let mut wire = RawConnection::over(Box::new(narrow_socket(server).await)).await;
        for _ in 0..VALUES {
            wire.begin(&call_head(RANGE.path, &[]), 1000, &framed(&key("k/0"))).await;
        }
        let of_no_known_kind = frame(0xee, 0, 0, &[]);
        await_hang_up(&mut wire.socket, &of_no_known_kind).await;
    });
    tokio::join!(join_all(as_json), join_all(over_grpc));
}

/// Regression: backups did not count against the memory for responses, so one connection could hold any number.
#[tokio::test]
async fn backups_that_are_not_read_count_as_responses() {
    let member = Member::start_sole(&[]).await;
    fill(&member).await;
    let (client, mut unread) = (Client::of(&member).await, Vec::new());
    let backup = async || client.call(SNAPSHOT.path, &[], framed(&SnapshotRequest {})).await;
    while unread.last().is_none_or(|last: &Replies| !last.headers.contains_key("grpc-status")) {
        assert!(unread.len() < 200, "there is room for any number");
        unread.push(backup().await);
    }
    assert_eq!(unread.pop().unwrap().status().await.0, Code::ResourceExhausted);
    drop(unread);
    eventually("room again", async || (backup().await.status().await.0 == Code::Ok).then_some(())).await;
}

/// Each call in this test takes longer than the stall timeout, but its pauses are far shorter.
#[tokio::test]
async fn slow_clients_and_silent_streams_live_on() {
    const STEPS: usize = 50;
    let step = || tokio::time::sleep(Duration::from_millis(100));
    let servers = member_and_proxy(&["--client-stall-timeout=4s"]).await;
    let mut unread = Vec::new();
    for server in &servers {
        unread.push(WatchStream::of_prefix(&server.client().await, "k/").await.unwrap());
    }
    let mut json_watch = post(&servers[0], "/v3/watch", &format!(r#"{{"create_request": {ALL_AS_JSON}}}"#)).await;
    json_watch.read_u8().await.unwrap();
    let last = fill(&servers[0]).await;

    let over_grpc = servers.iter().map(async |server| {
        let (plain, client) = (server.client().await, Client::of(server).await);
        // With one key for both servers, a watch could get both writes in one response.
        let own_key = format!("slow/{}/", server.client_port.address());
        let mut watch = WatchStream::of_prefix(&plain, &own_key).await.unwrap();
        let mut renewals = Duplex::open(&plain, LEASE_KEEP_ALIVE, LeaseKeepAliveRequest { id: 1 }).await.unwrap();
        renewals.next().await.unwrap();
        let mut range = client.call(RANGE.path, &[], framed(&RangeRequest { limit: 3, ..prefix("k/") })).await;
        let (response, mut requests) = client.open(PUT.path, &[]).await;
        for byte in framed(&pair(&own_key, [0; STEPS])) {
            requests.send_data(vec![byte].into(), false).unwrap();
            assert!(range.read_frame().await);
            step().await;
        }
        requests.send_data(Vec::new().into(), true).unwrap();
        assert_eq!(Replies::of(response).await.status().await.0, Code::Ok);
        assert_eq!(range.next::<RangeResponse>().await.kvs.len(), 3);
        assert_eq!(watch.next().await.unwrap().events.len(), 1);
        renewals.send(LeaseKeepAliveRequest { id: 2 });
        assert_eq!(renewals.next().await.unwrap().id, 2);
    });
    let as_json = async {
        let mut renewals = Exchange::begin(&servers[0].client_port, "POST /v3/lease/keepalive", &[], None).await;
        renewals.send_chunk(r#"{"ID": 1}"#).await;
        renewals.head().await;
        renewals.chunk().await.unwrap();
        let (mut socket, mut rest) = (post(&servers[0], "/v3/kv/range", ALL_AS_JSON).await, String::new());
        for _ in 0..STEPS {
            socket.read_exact(&mut [0; 32 << 10]).await.unwrap();
            step().await;
        }
        socket.read_to_string(&mut rest).await.unwrap();
        assert!(rest.ends_with('}'));
        renewals.send_chunk(r#"{"ID": 2}"#).await;
        assert!(renewals.chunk().await.unwrap().contains(r#""ID":"2""#));
    };
    tokio::join!(join_all(over_grpc), as_json);

    for mut watch in unread {
        assert_eq!(watch.changes_through(last).await.len(), VALUES);
    }
    in_time("the events", json_watch.read_exact(&mut vec![0; VALUES * VALUE_BYTES])).await.unwrap();
}
