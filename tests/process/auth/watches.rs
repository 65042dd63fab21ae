//! A watch ends when its permission is revoked, and its stream ends when its login becomes invalid.

use quorate_state::methods::{USER_DELETE, WATCH};
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{AuthUserDeleteRequest, WatchCreateRequest, WatchRequest};
use tonic::Code;

use crate::support::cluster::Member;
use crate::support::logins::*;
use crate::support::requests::{WatchStream, assert_fails, put};

async fn assert_cancelled(mut watch: WatchStream, reason: &str) {
    let response = watch.next().await.unwrap();
    assert_eq!((response.canceled, response.watch_id, response.events.len()), (true, 0, 0));
    assert_eq!(response.cancel_reason, format!("rpc error: code = {reason}"));
}

async fn assert_told_to_log_in(mut watch: WatchStream) {
    assert_fails(watch.next().await, Code::Unavailable, "quorate: the watch's login has ended; log in and resume");
}

fn create() -> WatchRequest {
    let create = WatchCreateRequest { key: "b/".into(), ..WatchCreateRequest::default() };
    WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) }
}

#[tokio::test]
async fn a_watch_is_cancelled_with_the_reason_and_others_go_on() {
    let member = Member::start_sole(&[CHEAP_HASHES]).await;
    let client = member.client().await;
    let from_before = WatchStream::of_prefix(&client, "a/").await.unwrap();
    let root = enable_auth(&client).await;
    put(&root, "a/1", "").await;
    assert_told_to_log_in(from_before).await;

    add_user(&root, "ann", &["a/", "b/"]).await;
    let ann = log_in(&client, "ann").await;
    let revoked = WatchStream::of_prefix(&ann, "a/").await.unwrap();
    let mut kept = WatchStream::of_prefix(&ann, "b/").await.unwrap();
    revoke_prefix(&root, "ann", "a/").await;
    put(&root, "a/2", "").await;
    assert_cancelled(revoked, "PermissionDenied desc = etcdserver: permission denied").await;
    assert_eq!(kept.changes_through(put(&root, "b/1", "").await).await.len(), 1);

    let unused = WatchStream::open(&ann, WATCH, WatchRequest::default()).await.unwrap();
    root.call(USER_DELETE, AuthUserDeleteRequest { name: "ann".into() }).await.unwrap();
    put(&root, "b/2", "").await;
    assert_told_to_log_in(kept).await;
    unused.send(create());
    assert_told_to_log_in(unused).await;

    // A new watch is cancelled outright, so that a client which cannot log in does not keep resuming.
    let refusal = WatchStream::open(&ann, WATCH, create()).await.unwrap().next().await.unwrap();
    assert_eq!(refusal.cancel_reason, "rpc error: code = Unauthenticated desc = etcdserver: invalid auth token");
}
