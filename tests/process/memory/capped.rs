//! Members and proxies under `ulimit -v` and `ulimit -d`, and requests that grow when they are decoded.

use std::process::Command;

use quorate_state::methods::{COMPACT, DELETE_RANGE, Method, PUT, RANGE, TXN, WATCH};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{
    CompactionRequest, DeleteRangeRequest, RangeRequest, TxnResponse, WatchCreateRequest, WatchRequest,
};
use quorate_state::zookeeper::Code as ZnodeCode;
use quorate_state::zookeeper::wire::Read;
use tonic::Code;

use super::{MIB, peak_bytes, txn};
use crate::support::cluster::{Cluster, Member};
use crate::support::process::{command, quorate};
use crate::support::proxy::spawn_proxy;
use crate::support::requests::{WatchStream, assert_fails, get, pair, prefix, put};
use crate::support::wait::eventually;

const LIMITS: [&str; 2] = ["-v", "-d"];

fn capped(inner: &Command, limit: &str) -> Command {
    let mut shell = command("/bin/sh");
    shell.args(["-c", &format!("ulimit {limit} {} && exec \"$@\"", 512 << 10), "sh"]);
    shell.arg(inner.get_program()).args(inner.get_args());
    shell
}

fn capped_member(limit: &str) -> Member {
    let mut member = Member::sole(&[]);
    member.start_with(capped(&member.command(), limit));
    member
}

fn capped_proxy(member: &Member, limit: &str) -> Member {
    let (mut proxy, mut inner) = (Member::new("proxy".to_owned(), &[]), quorate());
    inner.args(["grpc-proxy", "start", "--endpoints", &member.client_port.address().to_string()]);
    inner.arg(format!("--listen-addr={}", proxy.client_port.address()));
    proxy.start_with(capped(&inner, limit));
    proxy
}

fn reads(count: usize) -> impl Iterator<Item = Request> {
    std::iter::repeat_n(Request::RequestRange(prefix("k/")), count)
}

async fn put_three_megabytes(member: &Member) {
    for number in 0..3 {
        put(&member.client().await, &format!("k/{number}"), vec![0; 1_000_000]).await;
    }
}

/// Regression: a transaction of 1 KiB read 255 MB from a store of 3 MB, and the member aborted.
#[tokio::test]
async fn transactions_that_read_more_than_there_is_room_for_get_an_error() {
    for limit in LIMITS {
        let member = capped_member(limit);
        put_three_megabytes(&member).await;
        let client = member.client().await;
        assert_eq!(client.call(TXN, txn(reads(4))).await.unwrap().responses.len(), 4);
        let too_much = "quorate: the reads of this transaction return too much; make them separately";
        assert_fails(client.call(TXN, txn(reads(85))).await, Code::ResourceExhausted, too_much);

        let writing = txn(reads(85).chain([Request::RequestPut(pair("done", "yes"))]));
        let lost = "quorate: the transaction took effect, but its reads return too much to be sent";
        assert_fails(client.call(TXN, writing).await, Code::Unknown, lost);
        assert_eq!(get(&client, "done").await.unwrap(), "yes");
    }
}

/// Regression: the proxy allocated the whole length that a response announced.
#[tokio::test]
async fn a_proxy_outlives_a_response_that_it_has_no_room_for() {
    let member = Member::start_sole(&[]).await;
    put_three_megabytes(&member).await;
    let proxy = capped_proxy(&member, "-v");
    let client = proxy.client().await;
    let dropped = "quorate: the request took effect, but this member has no room for so large a response";
    assert_fails(client.call(TXN, txn(reads(85))).await, Code::Unknown, dropped);
    // The member counts that response against the proxy's connection until it hears of the cancellation.
    assert_eq!(eventually("a range", async || client.call(RANGE, prefix("k/")).await.ok()).await.kvs.len(), 3);
}

/// Regression: the watches of one stream could take 512 MiB, however little memory the member had.
#[tokio::test]
async fn watches_on_long_keys_are_refused_in_time() {
    let uncapped = Member::start_sole(&[]).await;
    for server in [capped_member("-v"), capped_member("-d"), capped_proxy(&uncapped, "-d")] {
        let request = |number: u8| {
            let create = WatchCreateRequest { key: vec![number; 1_000_000].into(), ..Default::default() };
            WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) }
        };
        let client = server.client().await;
        let (mut stream, mut count) = (WatchStream::open(&client, WATCH, request(0)).await.unwrap(), 0);
        while !stream.next().await.unwrap().canceled {
            count += 1;
            assert!(count < 64, "one stream has an eighth of all memory");
            stream.send(request(count));
        }
        assert!(count > 0);
        put(&client, "k", "").await;
    }
}

/// Regression: the watches of one ZooKeeper connection could take 256 MiB, however little memory the member had.
#[tokio::test]
async fn znode_watches_on_long_paths_are_refused_in_time() {
    let mut cluster = Cluster::with_zookeeper(1, &[]);
    let inner = cluster[0].command();
    cluster[0].start_with(capped(&inner, "-d"));
    cluster[0].client().await;
    let (mut session, mut count) = (cluster[0].session().await, 0);
    let path = |number| format!("/{number}{}", "-".repeat(1_000_000));
    while session.ask(Read::Exists(path(count), true)).await.err() != Some(ZnodeCode::QUOTA_EXCEEDED) {
        count += 1;
        assert!(count < 64, "one connection has an eighth of all memory");
    }
}

/// Regression: the in-memory index holds every key, and the quota allowed keys of four times the member's memory.
#[tokio::test]
async fn a_store_that_fills_the_memory_takes_no_more_until_it_is_emptied() {
    let member = capped_member("-v");
    let (client, mut count) = (member.client().await, 0);
    let long = |number| pair(&format!("k/{number}{}", "-".repeat(MIB)), "");
    let refusal = loop {
        match client.call(PUT, long(count)).await {
            Ok(_) => count += 1,
            Err(refusal) => break refusal,
        }
    };
    // Each key counts twice, since deleting them all makes a copy of each.
    assert!(count > 8 && refusal.message().contains("fills this member's memory"), "after {count}: {refusal}");
    let RangeRequest { key, range_end, .. } = prefix("k/");
    let deleted = client.call(DELETE_RANGE, DeleteRangeRequest { key, range_end, prev_kv: false }).await.unwrap();
    let revision = deleted.header.unwrap().revision;
    client.call(COMPACT, CompactionRequest { revision, ..Default::default() }).await.unwrap();
    client.call(PUT, long(0)).await.unwrap();
}

#[derive(Clone, prost::Message)]
struct EmptyOperations {
    #[prost(bytes = "vec", repeated, tag = "2")]
    success: Vec<Vec<u8>>,
}

/// Regression: a million empty operations were decoded before they were counted, which took 125 MiB.
#[tokio::test]
async fn a_million_empty_operations_are_refused_before_they_are_decoded() {
    let mut member = Member::start_sole(&[]).await;
    let mut proxy = spawn_proxy(&[&member], &["--namespace=n/", "--max-send-bytes=2097152"]);
    let too_many = "etcdserver: too many operations in txn request";
    proxy.client().await;
    let before = [peak_bytes(&mut member), peak_bytes(&mut proxy)];
    for server in [&member, &proxy] {
        let request = EmptyOperations { success: vec![Vec::new(); 1_000_000] };
        let outcome = server.client().await.call(Method::<_, TxnResponse>::at(TXN.path), request).await;
        assert_fails(outcome, Code::InvalidArgument, too_many);
    }
    let json = format!(r#"{{"success":[{}{{}}]}}"#, "{},".repeat(1_000_000));
    assert_eq!(member.post("/v3/kv/txn", &json).await.json()["message"], too_many);
    let grown = [peak_bytes(&mut member) - before[0], peak_bytes(&mut proxy) - before[1]].map(|bytes| bytes / MIB);
    assert!(grown.iter().all(|&grown| grown < 48), "the member and the proxy have grown by {grown:?} MiB");
}
