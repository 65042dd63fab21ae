//! To a proxy's clients, its namespace looks like a whole cluster.

use std::time::Duration;

use quorate::client::Client;
use quorate_state::Revision;
use quorate_state::keys::requests::{modified_at, operations};
use quorate_state::methods::*;
use quorate_state::proto::election::{CampaignRequest, LeaderRequest, ProclaimRequest, ResignRequest};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::response_op::Response;
use quorate_state::proto::etcd::*;
use quorate_state::proto::lock::{LockRequest, UnlockRequest};
use quorate_state::proto::mvcc::KeyValue;
use tonic::{Code, Status};

use crate::support::cluster::Member;
use crate::support::connection::Connection;
use crate::support::proxy::spawn_proxy;
use crate::support::requests::{WatchStream, assert_fails, get, key, pair, put};
use crate::support::wait::eventually;

fn keys(kvs: &[KeyValue]) -> Vec<&str> {
    kvs.iter().map(|kv| str::from_utf8(&kv.key).unwrap()).collect()
}

#[tokio::test]
async fn keys_transactions_watches_and_leases_stay_inside() {
    let member = Member::start_sole(&[]).await;
    let proxy = spawn_proxy(&[&member], &["--namespace=t/"]);
    let (direct, tenant) = (member.client().await, proxy.client().await);
    let everything = RangeRequest { range_end: "\0".into(), ..key("\0") };
    let mut watch = WatchStream::of_prefix(&tenant, "").await.unwrap();
    direct.call(LEASE_GRANT, LeaseGrantRequest { id: 1, ttl: 600 }).await.unwrap();
    for outside in ["a", "t.", "t0"] {
        direct.call(PUT, PutRequest { lease: 1, ..pair(outside, "") }).await.unwrap();
    }
    let written = tenant.call(PUT, PutRequest { lease: 1, ..pair("a", "1") }).await.unwrap().header.unwrap().revision;
    assert_eq!(keys(&watch.changes_through(written).await), ["a"]);
    assert_eq!(get(&direct, "t/a").await.unwrap(), "1");
    let lease = tenant.call(LEASE_TIME_TO_LIVE, LeaseTimeToLiveRequest { id: 1, keys: true }).await.unwrap();
    assert_eq!(lease.keys, ["a"]);
    assert_fails(tenant.call(PUT, pair("", "")).await, Code::InvalidArgument, "etcdserver: key is not provided");

    let success = operations([Request::RequestPut(pair("b", "")), Request::RequestRange(everything.clone())]);
    let inner = TxnRequest { compare: vec![modified_at("a".into(), Revision(written))], success, failure: Vec::new() };
    let outer = TxnRequest { success: operations([Request::RequestTxn(inner)]), ..TxnRequest::default() };
    let Some(Response::ResponseTxn(inner)) = tenant.call(TXN, outer).await.unwrap().responses.remove(0).response else {
        panic!()
    };
    assert!(matches!(&inner.responses[1].response, Some(Response::ResponseRange(all)) if keys(&all.kvs) == ["a", "b"]));

    let delete = DeleteRangeRequest { key: "\0".into(), range_end: "\0".into(), prev_kv: true };
    assert_eq!(keys(&tenant.call(DELETE_RANGE, delete).await.unwrap().prev_kvs), ["a", "b"]);
    assert_eq!(keys(&direct.call(RANGE, everything).await.unwrap().kvs), ["a", "t.", "t0"]);
}

#[tokio::test]
async fn locks_and_elections_stay_inside() {
    let member = Member::start_sole(&[]).await;
    let proxy = spawn_proxy(&[&member], &["--namespace=t/"]);
    let (direct, tenant) = (member.client().await, proxy.client().await);
    tenant.call(LEASE_GRANT, LeaseGrantRequest { id: 1, ttl: 600 }).await.unwrap();
    let key = tenant.call(LOCK, LockRequest { name: "l".into(), lease: 1 }).await.unwrap().key;
    assert!(key == "l/1" && get(&direct, "t/l/1").await.is_some());
    tenant.call(UNLOCK, UnlockRequest { key }).await.unwrap();

    let campaign = CampaignRequest { name: "e".into(), lease: 1, value: "first".into() };
    let leader = tenant.call(CAMPAIGN, campaign).await.unwrap().leader;
    tenant.call(PROCLAIM, ProclaimRequest { leader: leader.clone(), value: "second".into() }).await.unwrap();
    assert_eq!(get(&direct, "t/e/1").await.unwrap(), "second");
    assert_eq!(tenant.call(LEADER, LeaderRequest { name: "e".into() }).await.unwrap().kv.unwrap().key, "e/1");
    tenant.call(RESIGN, ResignRequest { leader }).await.unwrap();
    assert_eq!((get(&direct, "t/l/1").await, get(&direct, "t/e/1").await), (None, None));
}

#[tokio::test]
async fn our_client_does_not_go_round_it_to_the_members_that_it_lists() {
    let member = Member::start_sole(&[]).await;
    let mut proxy = spawn_proxy(&[&member], &["--namespace=t/", "--advertise-client-url="]);
    put(&proxy.client().await, "k", "inside").await;
    put(&member.client().await, "k", "outside").await;
    let client =
        Client::builder([proxy.client_port.url().to_string()]).timeout(Duration::from_secs(2)).build().unwrap();
    eventually("a read", async || client.get("k").await.ok()).await;
    proxy.kill().await;
    assert!(client.get("k").await.is_err());
}

fn is_refused(status: Status) -> bool {
    status.message().ends_with("since it has a namespace")
}

async fn name_if_passed<In, Out>(tenant: &Connection, method: Method<In, Out>) -> Option<&'static str>
where
    In: prost::Message + Default + 'static,
    Out: prost::Message + Default + 'static,
{
    let path = method.path;
    if path == CAMPAIGN.path {
        // Delete the lock's key first, or the campaign would wait behind the lock of the same empty name.
        let lock = DeleteRangeRequest { key: "/".into(), range_end: "0".into(), prev_kv: false };
        tenant.call(DELETE_RANGE, lock).await.unwrap();
    }
    let refusal = match tenant.stream(method, futures_util::stream::iter([In::default()])).await {
        // The refusal of a stream comes after its headers.
        Ok(mut responses) if [AGENT_STREAM.path, FOLLOW_REGISTRY.path].contains(&path) => {
            responses.message().await.err()
        }
        opened => opened.err(),
    };
    path.rsplit('/').next().filter(|_| !refusal.is_some_and(is_refused))
}

/// Regression: the proxy forwarded znode calls, backups of all keys, compactions, and membership and auth changes.
#[tokio::test]
async fn nothing_that_reaches_outside_is_passed_on() {
    let member = Member::start_sole(&[]).await;
    let proxy = spawn_proxy(&[&member], &["--namespace=t/"]);
    let (direct, tenant) = (member.client().await, proxy.client().await);
    let mut passed = Vec::new();
    macro_rules! call_each {
        ($($shape:ident $name:ident $path:literal $service:ident.$function:ident($request:ty) -> $response:ty;)*) => {
            $(passed.extend(Box::pin(name_if_passed(&tenant, $name)).await);)*
        };
    }
    each_method!(call_each);
    assert_eq!(
        passed.join(" "),
        "Range RangeStream Put DeleteRange Txn Watch LeaseGrant LeaseRevoke LeaseKeepAlive LeaseTimeToLive MemberList \
         Status Alarm Authenticate AuthStatus Lock Unlock Campaign Proclaim Leader Resign Observe Members"
    );
    let (action, alarm) = (alarm_request::AlarmAction::Activate.into(), AlarmType::Nospace.into());
    assert!(is_refused(tenant.call(ALARM, AlarmRequest { action, alarm, member_id: 0 }).await.unwrap_err()));

    for (id, name, may_revoke) in [(1, "outside", false), (2, "t/inside", true)] {
        direct.call(LEASE_GRANT, LeaseGrantRequest { id, ttl: 600 }).await.unwrap();
        direct.call(PUT, PutRequest { lease: id, ..pair(name, "") }).await.unwrap();
        assert_eq!(tenant.call(LEASE_REVOKE, LeaseRevokeRequest { id }).await.is_ok(), may_revoke);
        assert_eq!(get(&direct, name).await.is_none(), may_revoke);
    }
}
