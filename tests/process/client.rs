use quorate::client::{Client, Condition, Error, Keys, Operation, Query, Txn};
use quorate_state::methods::{COMPACT, USER_CHANGE_PASSWORD};
use quorate_state::proto::etcd::{AuthUserChangePasswordRequest, CompactionRequest};

use crate::discovery::{LONG, client_of, command};
use crate::support::cluster::{Cluster, Member};
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth, password_of};
use crate::support::process::output_of;
use crate::support::requests::put;
use crate::support::wait::{eventually, in_time};

#[tokio::test]
async fn keys_transactions_and_leases() {
    let member = Member::start_sole(&[]).await;
    let client = client_of(&member).await;
    let first = client.put("a/1", "one").await.unwrap();
    let swap = Txn::new()
        .when(Condition::unchanged("a/1", first))
        .when(Condition::equals("a/1", "one"))
        .when(Condition::absent("a/2"))
        .then(Operation::put("a/2", "two"))
        .otherwise(Operation::list(Query::new(Keys::prefix("a/")).limit(1)));
    assert!(client.txn(swap.clone()).await.unwrap().succeeded);
    let again = client.txn(swap).await.unwrap();
    assert_eq!((again.succeeded, again.listings[0].kvs.len(), again.listings[0].count), (false, 1, 2));
    assert_eq!(client.list(Query::new(Keys::prefix("")).at(first)).await.unwrap().count, 1);

    let lease = client.grant(LONG).await.unwrap();
    client.put_leased("b", "", &lease).await.unwrap();
    assert_eq!(client.get("b").await.unwrap().unwrap().lease, lease.id());
    drop(lease);
    eventually("the lease to go", async || client.get("b").await.unwrap().is_none().then_some(())).await;
    assert_eq!(client.delete(Keys::between("a/", "a/2")).await, Ok(1));
    assert!(matches!(client.put("", "").await, Err(Error::Refused { code: 3, .. })));

    let compaction = CompactionRequest { revision: first + 2, physical: false };
    member.client().await.call(COMPACT, compaction).await.unwrap();
    let mut late = client.watch_from("a/1", first).await.unwrap();
    for _ in 0..2 {
        assert!(matches!(late.next().await, Err(Error::Compacted { oldest, .. }) if oldest == first + 2));
    }
}

#[tokio::test]
async fn it_learns_the_members_and_its_watch_goes_on_with_no_gap() {
    let mut cluster = Cluster::start(3, &[]).await;
    let client = client_of(&cluster[0]).await;
    assert_eq!(client.endpoints().len(), 3);
    let mut watch = client.watch("k").await.unwrap();
    let mut revisions = vec![client.put("k", "").await.unwrap()];
    for round in 0..3 {
        let next = (round + 1) % 3;
        cluster[round].kill().await;
        let survivor = cluster[next].client().await;
        revisions.push(put(&survivor, "k", "").await);
        assert_eq!(client.get("k").await.unwrap().unwrap().mod_revision, revisions[round + 1]);
        cluster.start_all().await;
    }
    let mut seen = Vec::new();
    while seen.last() != revisions.last() {
        seen.extend(in_time("an event", watch.next()).await.unwrap().iter().map(|event| event.kv.mod_revision));
    }
    assert_eq!(seen, revisions);
}

#[tokio::test]
async fn a_write_that_may_have_landed_is_not_repeated() {
    let mut cluster = Cluster::start(3, &[]).await;
    let follower = cluster.follower().await;
    let client = client_of(&cluster[follower]).await;
    cluster[follower].pause();
    // The keepalive times out while the put is in the paused member's socket. The client must not resend it elsewhere.
    assert!(matches!(client.put("k", "").await, Err(Error::OutcomeUnknown(_))));
    assert_eq!(client.get("k").await, Ok(None));
}

#[tokio::test]
async fn it_logs_in_again_when_its_token_is_void_and_reports_what_it_may_not_do() {
    let member = Member::start_sole(&[CHEAP_HASHES]).await;
    let builder = Client::builder([member.client_port.url().to_string()]).login("ann", password_of("ann"));
    let ann = builder.clone().connect().await.unwrap();
    let root = enable_auth(&member.client().await).await;
    add_user(&root, "ann", &["ann/"]).await;
    let mut watch = ann.watch("ann/k").await.unwrap();

    let same = AuthUserChangePasswordRequest { name: "ann".into(), password: password_of("ann"), ..Default::default() };
    root.call(USER_CHANGE_PASSWORD, same).await.unwrap();
    ann.put("ann/k", "v").await.unwrap();
    assert_eq!(in_time("the event", watch.next()).await.unwrap()[0].kv.value, "v");
    assert!(matches!(ann.get("bob/k").await, Err(Error::Refused { code: 7, .. })));
    assert!(matches!(ann.watch("bob/k").await, Err(Error::Refused { code: 7, .. })));
    let wrong = builder.login("ann", "secret-guess").connect().await.unwrap_err().to_string();
    assert!(wrong.contains("authentication failed") && !wrong.contains("secret-guess"), "{wrong}");
}

#[tokio::test]
async fn json_keeps_any_bytes() {
    let member = Member::start_sole(&[]).await;
    client_of(&member).await.put("k", b"\xff").await.unwrap();
    for (words, expected) in [
        ("put l \"\n --json", r#"{"revision":3}"#),
        (
            "get k --json",
            r#"{"kvs":[{"create_revision":2,"key":"k","lease":null,"mod_revision":2,"value_base64":"/w==","version":1}],"revision":3}"#,
        ),
        (
            "get l --json",
            r#"{"kvs":[{"create_revision":3,"key":"l","lease":null,"mod_revision":3,"value":"\"\n","version":1}],"revision":3}"#,
        ),
        ("del k --json", r#"{"deleted":1}"#),
    ] {
        let printed = output_of(&mut command(&member, words)).await;
        assert_eq!(printed.parse::<serde_json::Value>().unwrap(), expected.parse::<serde_json::Value>().unwrap());
    }
}
