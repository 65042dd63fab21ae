//! The proxy shares watches, but never across users, and sharing loses no event.

use quorate_state::methods::{USER_CHANGE_PASSWORD, WATCH};
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{AuthUserChangePasswordRequest, WatchCreateRequest, WatchRequest};
use tonic::Code;

use crate::support::cluster::Member;
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth, log_in, revoke_prefix};
use crate::support::proxy::spawn_proxy;
use crate::support::requests::{WatchStream, put};
use crate::support::wait::eventually;

async fn await_gauge(server: &Member, name: &str, expected: u64) {
    eventually(&format!("{name} to be {expected}"), async || (server.gauge(name).await == expected).then_some(()))
        .await;
}

#[tokio::test]
async fn each_user_has_one_watch_on_the_member_and_is_checked_for_every_new_one() {
    let member = Member::start_sole(&[CHEAP_HASHES]).await;
    let root = enable_auth(&member.client().await).await;
    let proxy = spawn_proxy(&[&member], &[]);
    let (mut logins, mut watches) = (Vec::new(), Vec::new());
    for name in ["ann", "bob"] {
        add_user(&root, name, &["hot"]).await;
        let login = log_in(&proxy.connect().await, name).await;
        for _ in 0..4 {
            watches.push(WatchStream::of_prefix(&login, "hot").await.unwrap());
        }
        logins.push(login);
    }
    await_gauge(&member, "etcd_debugging_mvcc_watcher_total", 2).await;
    assert_eq!(proxy.gauge("etcd_grpc_proxy_watchers_coalescing_total").await, 6);

    revoke_prefix(&root, "ann", "hot").await;
    let revision = put(&root, "hot", "secret").await;
    for watch in &mut watches[..4] {
        let notice = watch.next().await.unwrap();
        assert!(notice.canceled && notice.events.is_empty() && notice.cancel_reason.ends_with("denied"), "{notice:?}");
    }
    for watch in &mut watches[4..] {
        assert_eq!(watch.changes_through(revision).await[0].value, "secret");
    }
    let create = WatchCreateRequest { key: "hot".into(), range_end: "hou".into(), ..Default::default() };
    let request = WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) };
    let refusal = WatchStream::open(&logins[0], WATCH, request).await.unwrap().next().await.unwrap();
    assert_eq!(refusal.cancel_reason, "rpc error: code = PermissionDenied desc = etcdserver: permission denied");

    drop(watches);
    await_gauge(&member, "etcd_debugging_mvcc_watcher_total", 0).await;
}

#[tokio::test]
async fn a_client_that_does_not_read_holds_up_no_other_and_misses_nothing() {
    let member = Member::start_sole(&[]).await;
    let (proxy, writer) = (spawn_proxy(&[&member], &[]), member.client().await);
    let mut slow = WatchStream::of_prefix(&proxy.client().await, "k").await.unwrap();
    let mut quick = WatchStream::of_prefix(&proxy.client().await, "k").await.unwrap();
    let mut revisions = Vec::new();
    while proxy.gauge("quorate_proxy_slow_watches").await == 0 {
        assert!(revisions.len() < 100, "the proxy holds on to everything");
        revisions.push(put(&writer, "k", vec![0; 1 << 20]).await);
        assert_eq!(quick.changes_through(revisions[revisions.len() - 1]).await.len(), 1);
    }
    revisions.push(put(&writer, "k", "last").await);
    let changes = slow.changes_through(revisions[revisions.len() - 1]).await;
    assert_eq!(Vec::from_iter(changes.iter().map(|kv| kv.mod_revision)), revisions);
    await_gauge(&proxy, "quorate_proxy_cluster_watches", 1).await;
}

#[tokio::test]
async fn a_token_that_is_no_longer_good_ends_the_stream_so_that_its_client_logs_in_again() {
    let mut member = Member::start_sole(&[CHEAP_HASHES]).await;
    enable_auth(&member.client().await).await;
    let proxy = spawn_proxy(&[&member], &[]);
    let root = log_in(&proxy.connect().await, "root").await;
    let mut watch = WatchStream::of_prefix(&root, "k").await.unwrap();
    let change = AuthUserChangePasswordRequest { name: "root".into(), password: "new".into(), ..Default::default() };
    root.call(USER_CHANGE_PASSWORD, change).await.unwrap();
    member.kill().await;
    member.start();
    let end = watch.next().await.unwrap_err();
    assert_eq!(
        (end.code(), end.message()),
        (Code::Unavailable, "quorate: the watch's token has expired; log in and resume")
    );
}

/// Regression: etcdctl's watch requires a leader, and was told that there is none when the member was merely down.
#[tokio::test]
async fn a_watch_that_requires_a_leader_outlasts_its_members_restart() {
    let mut member = Member::start_sole(&["--election-timeout=5000"]).await;
    let mut proxy = spawn_proxy(&[&member], &["--debug"]);
    let mut watch = WatchStream::of_prefix(&proxy.client().await.needing_leader(), "k").await.unwrap();
    member.kill().await;
    proxy.process().await_log("cannot reach").await;
    member.start();
    let revision = put(&member.client().await, "k", "").await;
    assert_eq!(watch.changes_through(revision).await.len(), 1);
}

/// Regression: the new watch was refused, and etcd's client does not log in again after such a refusal.
#[tokio::test]
async fn a_new_watch_works_on_a_stream_whose_token_has_expired() {
    let member = Member::start_sole(&[CHEAP_HASHES, "--auth-token-ttl=2"]).await;
    enable_auth(&member.client().await).await;
    let proxy = spawn_proxy(&[&member], &[]);
    let create = WatchCreateRequest { key: "k".into(), ..Default::default() };
    let create = WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) };
    let mut watch = eventually("a watch within the token's time", async || {
        let mut watch =
            WatchStream::open(&log_in(&proxy.connect().await, "root").await, WATCH, create.clone()).await.ok()?;
        (!watch.next().await.ok()?.canceled).then_some(watch)
    })
    .await;
    tokio::time::sleep(std::time::Duration::from_millis(2100)).await;
    watch.send(create);
    assert_eq!(watch.next().await.unwrap_err().code(), Code::Unavailable);
}
