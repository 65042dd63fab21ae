//! The h2 crate closes connections that look like attacks. Regression: it closed those of clients that were only busy.

use std::time::Duration;

use futures_util::future::join_all;
use quorate_state::methods::{LEASE_GRANT, LEASE_KEEP_ALIVE, RANGE};
use quorate_state::proto::etcd::{LeaseGrantRequest, LeaseKeepAliveRequest, LeaseKeepAliveResponse, RangeResponse};

use super::frames::*;
use super::{Client, Replies, framed, member_and_proxy};
use crate::support::requests::key;

const CANCEL: [u8; 4] = [0, 0, 0, 8];

/// Regression: the 21st call to time out while the server was paused ended the connection with `too_many_resets`.
#[tokio::test]
async fn calls_that_time_out_during_a_pause_leave_the_connection_open() {
    for server in &mut member_and_proxy(&[]).await {
        let (mut wire, head, request) =
            (RawConnection::to(server).await, call_head(RANGE.path, &[]), framed(&key("any")));
        let calls = (0..5000).flat_map(|_| {
            let stream = wire.new_stream();
            let sent = [frame(HEADERS, END_HEADERS, stream, &head), frame(DATA, END_STREAM, stream, &request)];
            [sent.concat(), frame(RST_STREAM, 0, stream, &CANCEL)].concat()
        });
        let calls: Vec<u8> = calls.collect();
        let (queued, rest) = calls.split_at(32 << 10);
        server.freeze().await;
        wire.write(queued).await;
        server.resume();
        wire.write(rest).await;
        assert!(wire.call(&head, 1000, &request).await.len() > 5);
    }
}

/// Regression: data that arrived after a stream's end counted as an error, and 1,024 errors ended a connection. So did
/// 100 empty frames.
#[tokio::test]
async fn late_and_empty_frames_leave_the_connection_open() {
    for server in &member_and_proxy(&[]).await {
        let (mut wire, head, request) =
            (RawConnection::to(server).await, call_head(RANGE.path, &[]), framed(&key("any")));
        let streams: Vec<u32> = (0..1500).map(|_| wire.new_stream()).collect();
        for &stream in &streams {
            wire.write(&[frame(HEADERS, END_HEADERS, stream, &head), frame(RST_STREAM, 0, stream, &CANCEL)].concat())
                .await;
        }
        wire.call(&head, 1000, &request).await;
        wire.write(&streams.iter().flat_map(|&stream| frame(DATA, 0, stream, &request)).collect::<Vec<_>>()).await;

        let stream = wire.new_stream();
        wire.write(&[frame(HEADERS, END_HEADERS, stream, &head), frame(DATA, 0, stream, &[]).repeat(500)].concat())
            .await;
        wire.write(&frame(DATA, END_STREAM, stream, &request)).await;
        assert!(wire.response(stream).await.len() > 5);
    }
}

/// A client sends each lease renewal in a separate frame. Regression: about 34,000 waiting renewals ended the
/// connection with `too_many_data_frames`. In a proxy, renewals whose client did not read held up all other calls.
#[tokio::test]
async fn the_renewals_of_very_many_leases_wait_their_turn() {
    for server in &member_and_proxy(&[]).await {
        let id = server.client().await.call(LEASE_GRANT, LeaseGrantRequest { id: 0, ttl: 600 }).await.unwrap().id;
        let (client, renewal) = (Client::of(server).await, framed(&LeaseKeepAliveRequest { id }));
        let (response, mut requests) = client.open(LEASE_KEEP_ALIVE.path, &[]).await;
        (0..100_000).for_each(|_| requests.send_data(renewal.clone(), false).unwrap());
        // Once there is capacity for more data, the connection has accepted all the renewals.
        requests.reserve_capacity(1);
        std::future::poll_fn(|context| requests.poll_capacity(context)).await.unwrap().unwrap();
        client.call(RANGE.path, &[], framed(&key("any"))).await.next::<RangeResponse>().await;
        let mut replies = Replies::of(response).await;
        for _ in 0..3000 {
            assert_eq!(replies.next::<LeaseKeepAliveResponse>().await.ttl, 600);
        }
    }
}

/// Regression: more than 16 KiB of metadata failed the call, and more than 64 KiB closed the connection.
#[tokio::test]
async fn long_metadata_is_taken_up_to_a_bound_for_the_connection() {
    for server in &member_and_proxy(&[]).await {
        let (mut wire, request) = (RawConnection::to(server).await, framed(&key("any")));
        let head = |bytes| [call_head(RANGE.path, &[]), field("baggage", vec![b'x'; bytes])].concat();
        assert!(wire.call(&head(900 << 10), 16 << 10, &request).await.len() > 5);

        // With the HPACK table, each of these 1 MB header blocks costs the client only a few hundred bytes.
        let mut table = Table::default();
        let mut heavy =
            || [head(0), (0..250).flat_map(|_| table.field("baggage", &"x".repeat(4000))).collect()].concat();
        let mut stream = 0;
        for _ in 0..80 {
            stream = wire.new_stream();
            wire.write(&frame(HEADERS, END_HEADERS, stream, &heavy())).await;
        }
        assert_eq!(wire.reset_of(stream).await, u32::from(h2::Reason::REFUSED_STREAM));
        assert!(wire.call(&head(100), 1000, &request).await.len() > 5);
    }
}

/// Regression: a proxy forwards each cancellation, and so lost its connection to the member, with all clients' calls.
#[tokio::test]
async fn a_proxy_keeps_its_connection_through_calls_that_time_out_on_a_paused_member() {
    let [mut member, proxy] = member_and_proxy(&[]).await;
    let client = proxy.client().await;
    member.freeze().await;
    let calls = (0..3000).map(|_| tokio::time::timeout(Duration::from_secs(1), client.call(RANGE, key("any"))));
    assert!(join_all(calls).await.iter().all(Result::is_err));
    let (waiting, ()) = tokio::join!(client.call(RANGE, key("any")), async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        member.resume();
    });
    waiting.unwrap();
}
