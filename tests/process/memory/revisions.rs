//! Watches on large revisions, and the headers from which their clients resume.

use quorate_state::methods::{DELETE_RANGE, LEASE_GRANT, LEASE_KEEP_ALIVE, LEASE_REVOKE, LEASE_TIME_TO_LIVE, WATCH};
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{
    DeleteRangeRequest, LeaseGrantRequest, LeaseKeepAliveRequest, LeaseRevokeRequest, LeaseTimeToLiveRequest,
    RangeRequest, WatchCancelRequest, WatchCreateRequest, WatchRequest,
};

use super::{MIB, fill, peak_bytes};
use crate::support::cluster::{Cluster, Member};
use crate::support::proxy::spawn_proxy;
use crate::support::requests::{WatchStream, prefix, put};

const KEYS: usize = 3000;
const KEY_BYTES: usize = 3000;
const WATCHERS: usize = 32;

/// Watches `k/` on a new connection. The low two bits of `number` choose `fragment` and `prev_kv`.
async fn watch(server: &Member, start_revision: i64, number: usize) -> WatchStream {
    let (RangeRequest { key, range_end, .. }, fragment, prev_kv) = (prefix("k/"), number & 1 > 0, number & 2 > 0);
    let create = WatchCreateRequest { key, range_end, start_revision, fragment, prev_kv, ..Default::default() };
    let request = WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) };
    WatchStream::open(&server.client().await, WATCH, request).await.unwrap()
}

async fn watchers(server: &Member, start_revision: i64) -> Vec<WatchStream> {
    let mut watchers = Vec::new();
    for number in 0..WATCHERS {
        watchers.push(watch(server, start_revision, number).await);
        assert!(watchers[number].next().await.unwrap().created);
    }
    watchers
}

/// Asserts that the first four watchers, one of each kind, receive the whole revision. The others do not read.
async fn assert_some_get_it_whole(watchers: &mut [WatchStream], revision: i64) {
    for (number, watcher) in watchers.iter_mut().enumerate().take(4) {
        let (mut events, mut responses) = (Vec::new(), 0);
        while events.len() < KEYS {
            let response = watcher.next().await.unwrap();
            events.extend(response.events);
            responses += 1;
            assert_eq!((response.header.unwrap().revision, response.fragment), (revision, events.len() < KEYS));
        }
        assert_eq!((events.len(), responses > 1), (KEYS, number & 1 > 0));
        assert!(events.is_sorted_by(|a, b| a.kv.as_ref().unwrap().key < b.kv.as_ref().unwrap().key));
        assert!(
            events.iter().all(|event| event.prev_kv.as_ref().is_some_and(|kv| kv.value == "v") == (number & 2 > 0))
        );
    }
}

/// Regression: a delete of a million keys was copied for each of 100 watchers that did not read, which took 4 GiB.
#[tokio::test]
async fn a_large_delete_is_not_held_for_each_watcher_of_a_member_or_proxy() {
    let mut member = Member::start_sole(&[]).await;
    let (client, mut proxy) = (member.client().await, spawn_proxy(&[&member], &[]));
    fill(&client, KEYS, KEY_BYTES, 0).await;
    let (mut direct, mut proxied) = (watchers(&member, 0).await, watchers(&proxy, 0).await);
    let before = [peak_bytes(&mut member), peak_bytes(&mut proxy)];

    let RangeRequest { key, range_end, .. } = prefix("k/");
    let deleted = client.call(DELETE_RANGE, DeleteRangeRequest { key, range_end, prev_kv: true }).await.unwrap();
    assert_eq!(deleted.prev_kvs.len(), KEYS);
    assert_some_get_it_whole(&mut direct, deleted.header.unwrap().revision).await;
    assert_some_get_it_whole(&mut proxied, deleted.header.unwrap().revision).await;
    let grown = [peak_bytes(&mut member) - before[0], peak_bytes(&mut proxy) - before[1]].map(|bytes| bytes / MIB);
    assert!(grown[0] < 160 && grown[1] < 100, "the member and the proxy have grown by {grown:?} MiB");
}

/// Regression: each watcher that caught up on one revision read all of it into memory.
#[tokio::test]
async fn watchers_that_catch_up_on_a_large_revocation_hold_little_of_it() {
    let mut member = Member::start_sole(&[]).await;
    let client = member.client().await;
    client.call(LEASE_GRANT, LeaseGrantRequest { id: 1, ttl: 3600 }).await.unwrap();
    fill(&client, KEYS, KEY_BYTES, 1).await;
    put(&client, "k/001000+", "between the lease's keys").await;
    let listed = client.call(LEASE_TIME_TO_LIVE, LeaseTimeToLiveRequest { id: 1, keys: true }).await.unwrap();
    assert_eq!(listed.keys.len(), KEYS);
    let revision = client.call(LEASE_REVOKE, LeaseRevokeRequest { id: 1 }).await.unwrap().header.unwrap().revision;

    let before = peak_bytes(&mut member);
    assert_some_get_it_whole(&mut watchers(&member, revision).await, revision).await;
    let grown = (peak_bytes(&mut member) - before) / MIB;
    assert!(grown < 100, "the member has grown by {grown} MiB");
}

/// Regression: every header named the store's revision, so a client that resumed from one missed the remaining events.
#[tokio::test]
async fn no_header_is_ahead_of_events_still_to_come() {
    let member = Member::start_sole(&[]).await;
    let (client, proxy) = (member.client().await, spawn_proxy(&[&member], &[]));
    let mut last = 0;
    for _ in 0..48 {
        last = put(&client, "k/", vec![0; MIB / 2]).await;
    }
    for (server, number) in [(&member, 0), (&member, 1), (&proxy, 0), (&proxy, 1)] {
        for cancels in [false, true] {
            let (mut watcher, mut through) = (watch(server, 3, number).await, 2);
            if cancels {
                let cancel = RequestUnion::CancelRequest(WatchCancelRequest { watch_id: 0 });
                watcher.send(WatchRequest { request_union: Some(cancel) });
            }
            while through < last {
                let response = watcher.next().await.unwrap();
                through += response.events.len() as i64;
                assert_eq!(response.header.unwrap().revision, through);
                if response.canceled {
                    break;
                }
            }
        }
    }
}

/// Regression: a follower copied a large delete for each watch. Renewals waited behind that, and a lease expired.
#[tokio::test]
async fn a_lease_outlives_a_large_delete_under_the_watches_of_a_follower() {
    let mut cluster = Cluster::start(3, &[]).await;
    let (leader, follower) = (cluster.leader().await, cluster.follower().await);
    let (client, holder) = (cluster[leader].client().await, cluster[follower].client().await);
    fill(&client, 40_000, 8, 0).await;
    let RangeRequest { key, range_end, .. } = prefix("k/");
    let create = WatchCreateRequest { key: key.clone(), range_end: range_end.clone(), ..Default::default() };
    let mut unread = Vec::new();
    for _ in 0..2000 {
        let request = WatchRequest { request_union: Some(RequestUnion::CreateRequest(create.clone())) };
        unread.push(WatchStream::open(&holder, WATCH, request).await.unwrap());
    }

    let (holder, ttl) = (cluster[follower].client().await, 10);
    let id = holder.call(LEASE_GRANT, LeaseGrantRequest { id: 0, ttl }).await.unwrap().id;
    let deleted = client.call(DELETE_RANGE, DeleteRangeRequest { key, range_end, prev_kv: false }).await.unwrap();
    let renewal = futures_util::stream::iter([LeaseKeepAliveRequest { id }]);
    let renewed = holder.stream(LEASE_KEEP_ALIVE, renewal).await.unwrap().message().await.unwrap().unwrap();
    assert_eq!((renewed.ttl, renewed.header.unwrap().revision), (ttl, deleted.header.unwrap().revision));
}
