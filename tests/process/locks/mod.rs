//! The Lock and Election services.

pub(crate) mod leaders;

use futures_util::stream;
use quorate_state::methods::*;
use quorate_state::proto::election::{CampaignRequest, LeaderRequest, ProclaimRequest, ResignRequest};
use quorate_state::proto::etcd::{LeaseGrantRequest, LeaseRevokeRequest};
use quorate_state::proto::lock::{LockRequest, LockResponse, UnlockRequest};
use tokio::task::JoinHandle;
use tonic::{Code, Status};

use crate::support::cluster::{Cluster, Member};
use crate::support::connection::Connection;
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth, log_in, revoke_prefix};
use crate::support::requests::{assert_fails, get, prefix};
use crate::support::wait::{eventually, in_time};

async fn grant(client: &Connection, id: i64) {
    client.call(LEASE_GRANT, LeaseGrantRequest { id, ttl: 600 }).await.unwrap();
}

async fn await_queue(client: &Connection, expected: &[&str]) {
    eventually(&format!("the queue {expected:?}"), async || {
        let kvs = client.call(RANGE, prefix("l/")).await.unwrap().kvs;
        kvs.iter().map(|kv| &kv.key).eq(expected).then_some(())
    })
    .await;
}

/// Starts a Lock call under `lease`, and returns once its key exists.
async fn contend(client: &Connection, lease: i64) -> JoinHandle<Result<LockResponse, Status>> {
    grant(client, lease).await;
    let own = client.clone();
    let call = tokio::spawn(async move { own.call(LOCK, LockRequest { name: "l".into(), lease }).await });
    eventually("the contender's key", async || get(client, &format!("l/{lease:x}")).await).await;
    call
}

async fn outcome(call: JoinHandle<Result<LockResponse, Status>>) -> Result<LockResponse, Status> {
    in_time("a lock's outcome", call).await.unwrap()
}

#[tokio::test]
async fn waiters_get_the_lock_in_order_unless_they_leave_or_lose_their_lease() {
    let mut cluster = Cluster::start(3, &[]).await;
    let (client, other, stopping) = (cluster[0].client().await, cluster[1].client().await, cluster[2].client().await);
    let held = outcome(contend(&client, 1).await).await.unwrap();
    let (expiring, leaving) = (contend(&other, 2).await, contend(&other, 3).await);
    let (stopped, next, last) = (contend(&stopping, 4).await, contend(&other, 0x5a).await, contend(&client, 6).await);

    client.call(LEASE_REVOKE, LeaseRevokeRequest { id: 2 }).await.unwrap();
    assert_fails(outcome(expiring).await, Code::Unknown, "mutex: session is expired");
    leaving.abort();
    await_queue(&client, &["l/1", "l/4", "l/5a", "l/6"]).await;
    cluster[2].stop().await;
    assert_fails(outcome(stopped).await, Code::Unavailable, "etcdserver: server stopped");
    // A stopping member gives its calls limited time to end, so the key may remain until its lease ends.
    client.call(LEASE_REVOKE, LeaseRevokeRequest { id: 4 }).await.unwrap();
    assert!(!next.is_finished());

    let released = client.call(UNLOCK, UnlockRequest { key: held.key }).await.unwrap();
    let next = outcome(next).await.unwrap();
    assert_eq!((&next.key[..], next.header.unwrap().revision), (&b"l/5a"[..], released.header.unwrap().revision));
    assert!(!last.is_finished());
    client.call(LEASE_REVOKE, LeaseRevokeRequest { id: 0x5a }).await.unwrap();
    assert_eq!(outcome(last).await.unwrap().key, "l/6");
}

#[tokio::test]
async fn a_waiter_that_loses_its_right_is_refused_and_leaves_the_queue() {
    let member = Member::start_sole(&[CHEAP_HASHES]).await;
    let root = enable_auth(&member.client().await).await;
    add_user(&root, "ann", &["l/"]).await;
    outcome(contend(&root, 1).await).await.unwrap();
    let waiter = contend(&log_in(&root, "ann").await, 2).await;
    revoke_prefix(&root, "ann", "l/").await;
    assert_fails(outcome(waiter).await, Code::PermissionDenied, "etcdserver: permission denied");
    await_queue(&root, &["l/1"]).await;
}

#[tokio::test]
async fn an_observer_sees_each_leader_and_all_that_it_proclaims() {
    let member = Member::start_sole(&[]).await;
    let (client, name) = (member.client().await, LeaderRequest { name: "l".into() });
    assert_fails(client.call(LEADER, name.clone()).await, Code::Unknown, "election: no leader");
    let mut observer = client.stream(OBSERVE, stream::iter([name.clone()])).await.unwrap();
    let mut observed = async || in_time("a leader", observer.message()).await.unwrap().unwrap().kv.unwrap().value;
    let campaign = async |lease, value: &'static str| {
        grant(&client, lease).await;
        client.call(CAMPAIGN, CampaignRequest { name: "l".into(), lease, value: value.into() }).await.unwrap().leader
    };

    let leader = campaign(1, "first").await;
    let proclaim =
        |value: &'static str| client.call(PROCLAIM, ProclaimRequest { leader: leader.clone(), value: value.into() });
    tokio::join!(campaign(2, "successor"), async {
        await_queue(&client, &["l/1", "l/2"]).await;
        proclaim("second").await.unwrap();
        proclaim("third").await.unwrap();
        client.call(RESIGN, ResignRequest { leader: leader.clone() }).await.unwrap();
    });
    for value in ["first", "second", "third", "successor"] {
        assert_eq!(observed().await, value);
    }
    assert_fails(proclaim("late").await, Code::Unknown, "election: not leader");
    assert_eq!(client.call(LEADER, name).await.unwrap().kv.unwrap().key, "l/2");
}
