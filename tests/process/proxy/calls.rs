//! The proxy forwards calls as their callers made them.

use quorate_state::methods::*;
use quorate_state::proto::etcd::*;
use tonic::Code;

use crate::support::cluster::{Cluster, Member};
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth, log_in};
use crate::support::proxy::spawn_proxy;
use crate::support::requests::{Duplex, WatchStream, assert_fails, get, key, pair, put};
use crate::support::wait::eventually;

#[tokio::test]
async fn each_caller_has_its_own_rights_and_never_the_proxys() {
    let member = Member::start_sole(&[CHEAP_HASHES]).await;
    let root = enable_auth(&member.client().await).await;
    add_user(&root, "ann", &["ann/"]).await;
    let mut proxy = spawn_proxy(&[&member], &["--user=root:root-sesame", "--resolver-prefix=p", "--resolver-ttl=600"]);
    proxy.process().await_log("registered as").await;
    let nobody = proxy.connect().await;
    let (ann, root) = (log_in(&nobody, "ann").await, log_in(&nobody, "root").await);

    put(&ann, "ann/1", "mine").await;
    assert_eq!(get(&root, "ann/1").await.unwrap(), "mine");
    assert_fails(nobody.call(RANGE, key("ann/1")).await, Code::InvalidArgument, "etcdserver: user name is empty");
    assert_fails(ann.call(PUT, pair("bob/1", "")).await, Code::PermissionDenied, "etcdserver: permission denied");
    let promote = MemberPromoteRequest { id: 1 };
    assert_fails(ann.call(MEMBER_PROMOTE, promote).await, Code::PermissionDenied, "etcdserver: permission denied");
    assert_fails(root.call(MEMBER_PROMOTE, promote).await, Code::NotFound, "etcdserver: member not found");
    assert_eq!(proxy.get("/health").await.json()["health"], "true");
}

#[tokio::test]
async fn renewals_keep_their_order_and_limits_hold_both_ways() {
    let member = Member::start_sole(&[]).await;
    let proxy = spawn_proxy(&[&member], &["--max-send-bytes=1000", "--max-recv-bytes=500"]);
    let client = proxy.client().await;
    client.call(LEASE_GRANT, LeaseGrantRequest { id: 3, ttl: 600 }).await.unwrap();
    let mut renewals = Duplex::open(&client, LEASE_KEEP_ALIVE, LeaseKeepAliveRequest { id: 1 }).await.unwrap();
    (2..=9).for_each(|id| renewals.send(LeaseKeepAliveRequest { id }));
    for id in 1..=9 {
        let renewed = renewals.next().await.unwrap();
        assert_eq!((renewed.id, renewed.ttl), (id, if id == 3 { 600 } else { 0 }));
    }

    assert_eq!(client.call(PUT, pair("k", [0; 1000])).await.unwrap_err().code(), Code::ResourceExhausted);
    put(&client, "k", [0; 900]).await;
    assert!(client.call(RANGE, key("k")).await.unwrap_err().message().contains("--max-recv-bytes"));
    let puts = r#"grpc_server_started_total{grpc_method="Put",grpc_service="etcdserverpb.KV",grpc_type="unary"}"#;
    assert_eq!((proxy.gauge(puts).await, member.gauge(puts).await), (2, 1));
}

#[tokio::test]
async fn it_fails_over_and_without_a_quorum_passes_on_what_a_member_still_answers() {
    let mut cluster = Cluster::start(3, &[]).await;
    let mut proxy = spawn_proxy(&Vec::from_iter(cluster.iter()), &[]);
    let client = proxy.client().await;
    let mut watch = WatchStream::of_prefix(&client, "k").await.unwrap();
    cluster[0].kill().await;
    proxy.client().await;
    let revision = put(&client, "k", "after").await;
    assert_eq!(watch.changes_through(revision).await.len(), 1);

    cluster[2].client().await;
    let mut needy = WatchStream::of_prefix(&client.clone().needing_leader(), "k").await.unwrap();
    cluster[1].kill().await;
    assert_fails(needy.next().await, Code::Unavailable, "etcdserver: no leader");
    let read = RangeRequest { serializable: true, ..key("k") };
    let stale = eventually("a serializable read", async || client.call(RANGE, read.clone()).await.ok()).await;
    assert_eq!(stale.kvs[0].value, "after");
    assert_eq!((proxy.get("/health").await.status, proxy.get("/proxy/health").await.status), (503, 200));

    proxy.stop().await;
    assert_fails(watch.next().await, Code::Unavailable, "etcdserver: server stopped");
}
