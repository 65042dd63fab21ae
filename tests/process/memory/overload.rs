//! Clients that request much data and read none of it.

use futures_util::{StreamExt, stream};
use quorate_state::methods::{RANGE, WATCH};
use quorate_state::proto::etcd::range_request::SortOrder;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{RangeRequest, WatchCreateRequest, WatchRequest};
use tonic::Code;

use crate::support::cluster::Member;
use crate::support::requests::{prefix, put};
use crate::support::wait::eventually;

const VALUE_BYTES: usize = 1 << 20;

async fn member_with_values(count: u8) -> Member {
    let member = Member::start_sole(&[]).await;
    let client = member.client().await;
    for number in 0..count {
        put(&client, &format!("k/{number:03}"), vec![number; VALUE_BYTES]).await;
    }
    member
}

#[tokio::test]
async fn a_range_that_is_sent_in_pieces_is_of_one_revision() {
    let member = member_with_values(20).await;
    let (reader, writer) = (member.client().await, member.client().await);
    let backwards = RangeRequest { sort_order: SortOrder::Descend.into(), limit: 19, ..prefix("k/") };
    let mut unread = reader.stream(RANGE, stream::iter([backwards])).await.unwrap();
    put(&writer, "k/001", "too late").await;

    let response = unread.message().await.unwrap().unwrap();
    assert_eq!((response.header.unwrap().revision, response.count, response.more), (21, 20, true));
    let values = response.kvs.iter().map(|kv| (kv.value[0], kv.value.len()));
    assert!(values.eq((1..20).rev().map(|number| (number, VALUE_BYTES))));
}

#[tokio::test]
async fn a_connection_that_reads_nothing_is_refused_and_costs_the_others_nothing() {
    let member = member_with_values(5).await;
    for limit in [3, 5] {
        let (stalled, other, request) =
            (member.client().await, member.client().await, RangeRequest { limit, ..prefix("k/") });
        let mut unread = Vec::new();
        let refusal = loop {
            match stalled.stream(RANGE, stream::iter([request.clone()])).await {
                Ok(response) => unread.push(response),
                Err(refusal) => break refusal,
            }
            assert!(unread.len() < 100, "300 MiB are held for one connection");
        };
        assert_eq!((refusal.code(), refusal.message()), (Code::ResourceExhausted, "etcdserver: too many requests"));
        assert_eq!(other.call(RANGE, request.clone()).await.unwrap().kvs.len() as i64, limit);
        drop(unread);
        eventually("room again", async || stalled.call(RANGE, request.clone()).await.ok()).await;
    }
}

/// Regression: each stream kept a buffer as large as its longest request, and a connection may have 65,536 streams.
#[tokio::test]
async fn the_buffers_of_a_connections_streams_are_bounded() {
    let member = Member::start_sole(&[]).await;
    let create = WatchCreateRequest { key: vec![1; VALUE_BYTES].into(), ..WatchCreateRequest::default() };
    let request = WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) };
    let (greedy, other, mut open) = (member.client().await, member.client().await, Vec::new());
    let requests = || stream::iter([request.clone()]).chain(stream::pending());
    let refusal = loop {
        let mut responses = greedy.stream(WATCH, requests()).await.unwrap();
        match responses.message().await {
            Ok(_) => open.push(responses),
            Err(refusal) => break refusal,
        }
        assert!(open.len() < 100, "100 MiB are held for one connection");
    };
    assert_eq!(refusal.message(), "etcdserver: too many requests");
    assert!(other.stream(WATCH, requests()).await.unwrap().message().await.unwrap().unwrap().created);
}
