//! A watch ends when its right does.

use quorate::adapters::grpc::methods::USER_DELETE;
use quorate::core::proto::etcd::AuthUserDeleteRequest;

use crate::support::cluster::Member;
use crate::support::logins::*;
use crate::support::requests::{WatchStream, put};

async fn assert_cancelled(mut watch: WatchStream, reason: &str) {
    let response = watch.next().await.unwrap();
    assert_eq!((response.canceled, response.watch_id, response.events.len()), (true, 0, 0));
    assert_eq!(response.cancel_reason, format!("rpc error: code = {reason}"));
}

#[tokio::test]
async fn a_watch_is_cancelled_with_the_reason_and_others_go_on() {
    let member = Member::start_sole(&[CHEAP_HASHES]).await;
    let client = member.client().await;
    let from_before = WatchStream::of_prefix(&client, "a/").await.unwrap();
    let root = enable_auth(&client).await;
    put(&root, "a/1", "").await;
    assert_cancelled(from_before, "InvalidArgument desc = etcdserver: user name is empty").await;

    add_user(&root, "ann", &["a/", "b/"]).await;
    let ann = log_in(&client, "ann").await;
    let revoked = WatchStream::of_prefix(&ann, "a/").await.unwrap();
    let mut kept = WatchStream::of_prefix(&ann, "b/").await.unwrap();
    revoke_prefix(&root, "ann", "a/").await;
    put(&root, "a/2", "").await;
    assert_cancelled(revoked, "PermissionDenied desc = etcdserver: permission denied").await;
    assert_eq!(kept.changes_through(put(&root, "b/1", "").await).await.len(), 1);

    root.call(USER_DELETE, AuthUserDeleteRequest { name: "ann".into() }).await.unwrap();
    put(&root, "b/2", "").await;
    assert_cancelled(kept, "Unauthenticated desc = etcdserver: invalid auth token").await;
}
