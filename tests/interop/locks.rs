//! `etcdctl lock` and `etcdctl elect` lock on the client's side. They share queues with the Lock and Election services.

use quorate_state::methods::*;
use quorate_state::proto::election::{CampaignRequest, LeaderRequest};
use quorate_state::proto::etcd::LeaseGrantRequest;
use quorate_state::proto::lock::{LockRequest, UnlockRequest};

use crate::peer;
use crate::support::cluster::Member;
use crate::support::connection::Connection;
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth, log_in, password_of};
use crate::support::process::{Process, command};
use crate::support::requests::prefix;
use crate::support::wait::{eventually, in_time};

/// Starts a member with auth on. Returns it with a connection for user ann, who may use the queue `q` and has lease 1.
async fn start() -> (Member, Connection) {
    let member = Member::start_sole(&[CHEAP_HASHES]).await;
    let root = enable_auth(&member.client().await).await;
    add_user(&root, "ann", &["q/"]).await;
    let ann = log_in(&root, "ann").await;
    ann.call(LEASE_GRANT, LeaseGrantRequest { id: 1, ttl: 600 }).await.unwrap();
    (member, ann)
}

fn etcdctl(member: &Member, words: &str) -> Process {
    let mut command = command(peer("etcdctl"));
    command.args(["--endpoints", &member.client_port.url().to_string(), "--dial-timeout=60s"]);
    Process::spawn(command.arg(format!("--user=ann:{}", password_of("ann"))).args(words.split(' ')))
}

async fn await_contenders(client: &Connection, count: i64) {
    eventually("the contenders", async || {
        (client.call(RANGE, prefix("q/")).await.unwrap().count == count).then_some(())
    })
    .await;
}

#[tokio::test]
async fn etcdctl_and_the_lock_service_wait_for_each_other() {
    let (member, ann) = start().await;
    let lock = || ann.call(LOCK, LockRequest { name: "q".into(), lease: 1 });
    let key = lock().await.unwrap().key;
    let mut holder = etcdctl(&member, "lock --ttl=600 q");
    await_contenders(&ann, 2).await;
    assert_eq!(holder.stdout(), "");
    ann.call(UNLOCK, UnlockRequest { key }).await.unwrap();
    holder.await_output("q/").await;

    let (locked, ()) = tokio::join!(in_time("the lock", lock()), async {
        await_contenders(&ann, 2).await;
        holder.signal(libc::SIGINT);
    });
    let then = ann.call(RANGE, prefix("q/")).await.unwrap();
    assert_eq!((then.count, then.header.unwrap().revision), (1, locked.unwrap().header.unwrap().revision));
}

#[tokio::test]
async fn etcdctl_and_the_election_service_agree_on_the_leader() {
    let (member, ann) = start().await;
    let mut first = etcdctl(&member, "elect q first");
    first.await_output("first").await;
    assert_eq!(ann.call(LEADER, LeaderRequest { name: "q".into() }).await.unwrap().kv.unwrap().value, "first");
    let listener = etcdctl(&member, "elect --listen q");
    listener.await_output("first").await;

    let campaign = ann.call(CAMPAIGN, CampaignRequest { name: "q".into(), lease: 1, value: "second".into() });
    let (elected, ()) = tokio::join!(in_time("the election", campaign), async {
        await_contenders(&ann, 2).await;
        first.signal(libc::SIGINT);
    });
    assert_eq!(elected.unwrap().leader.unwrap().key, "q/1");
    listener.await_output("q/1\nsecond").await;
}
