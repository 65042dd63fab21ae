//! Large writes take turns, and flow control holds back those that wait.

use bytes::Bytes;
use futures_util::future::join_all;
use quorate_state::methods::{PUT, RANGE};
use quorate_state::proto::etcd::{RangeRequest, RangeResponse};
use tonic::Code;

use super::{Client, Replies, framed};
use crate::support::cluster::Member;
use crate::support::requests::{pair, prefix};

/// With a long election timeout a write may wait long for its turn, so a busy machine cannot fail these tests.
const PATIENT: &[&str] = &["--election-timeout=50000"];

async fn put(client: &Client, metadata: &[(&str, &[u8])], request: Bytes) -> (Code, String) {
    client.call(PUT.path, metadata, request).await.status().await
}

/// Regression: they all arrived at once, and most were refused when their parts had used up the connection's 64 MiB.
#[tokio::test]
async fn more_large_writes_than_a_connection_may_hold_all_succeed_beside_small_ones() {
    const WRITES: usize = 400;
    let member = Member::start_sole(PATIENT).await;
    let (client, large) = (Client::of(&member).await, framed(&pair("k/large", vec![7; 256 << 10])));
    let small = async {
        for _ in 0..20 {
            assert_eq!(put(&client, &[], framed(&pair("k/small", "v"))).await.0, Code::Ok);
        }
    };
    let (outcomes, ()) = tokio::join!(join_all((0..WRITES).map(|_| put(&client, &[], large.clone()))), small);
    assert_eq!(outcomes.iter().find(|(code, _)| *code != Code::Ok), None);
    let request = framed(&RangeRequest { keys_only: true, ..prefix("k/") });
    let stored = client.call(RANGE.path, &[], request).await.next::<RangeResponse>().await;
    assert_eq!(Vec::from_iter(stored.kvs.iter().map(|kv| kv.version)), [WRITES as i64, 20]);
}

#[tokio::test]
async fn stalled_writes_lose_their_turns_and_one_that_cannot_wait_is_refused() {
    let member = Member::start_sole(PATIENT).await;
    let (client, large) = (Client::of(&member).await, framed(&pair("key", vec![7; 1 << 20])));
    let mut stalled = Vec::new();
    for _ in 0..60 {
        let (response, mut requests) = client.open(PUT.path, &[]).await;
        requests.send_data(large.slice(..100), false).unwrap();
        stalled.push((response, requests));
    }
    let refusal = put(&client, &[("grpc-timeout", b"2m")], large.clone()).await;
    assert_eq!(refusal, (Code::ResourceExhausted, "etcdserver: too many requests".to_owned()));
    assert_eq!(put(&Client::of(&member).await, &[], large.clone()).await.0, Code::Ok);
    assert_eq!(put(&client, &[], large.clone()).await.0, Code::Ok);
    for (response, mut requests) in stalled {
        requests.send_data(large.slice(100..), true).unwrap();
        assert_eq!(Replies::of(response).await.status().await.0, Code::Ok);
    }
}
