//! Regression tests: after a restore or `--force-new-cluster`, the revisions and zxids of lost writes were reused.
//! Caches went stale without notice, and fencing tokens fell.

use quorate_state::keys::requests::operations;
use quorate_state::methods::{COMPACT, HASH_KV, RANGE, TXN, WATCH};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{
    CompactionRequest, HashKvRequest, RangeRequest, TxnRequest, WatchCreateRequest, WatchRequest,
};
use quorate_state::zookeeper::wire::{EventKind, Hello, Read, SetWatches};
use tonic::Code;

use super::{FORCE, restore_over};
use crate::support::cluster::{Cluster, Member};
use crate::support::connection::Connection;
use crate::support::proxy::spawn_proxy;
use crate::support::requests::{WatchStream, assert_fails, bytes, key, pair, put};
use crate::support::services::Terminal;
use crate::support::wait::eventually;
use crate::support::zookeeper::{Session, create, set};

const COMPACTED: &str = "etcdserver: mvcc: required revision has been compacted";

async fn watch_from(client: &Connection, start_revision: i64) -> WatchStream {
    let create = WatchCreateRequest { key: bytes("key"), start_revision, ..WatchCreateRequest::default() };
    let request = WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) };
    let mut stream = WatchStream::open(client, WATCH, request).await.unwrap();
    assert!(stream.next().await.unwrap().created);
    stream
}

/// Asserts that revision `kept` is readable and `lost` is gone. Returns the revision of a new write.
async fn assert_only_lost_revisions_are_gone(client: &Connection, kept: i64, lost: i64) -> i64 {
    let at = |revision| RangeRequest { revision, ..key("key") };
    let now = client.call(RANGE, key("key")).await.unwrap().header.unwrap().revision;
    assert!((lost + 1..1 << 53).contains(&now), "the revision went from {lost} to {now}");
    for revision in [kept, now] {
        assert_eq!(client.call(RANGE, at(revision)).await.unwrap().kvs[0].mod_revision, kept);
    }
    for revision in [kept + 1, lost, now - 1] {
        let success = operations([Request::RequestPut(pair("other", "")), Request::RequestRange(at(revision))]);
        let outcomes = [
            client.call(RANGE, at(revision)).await.map(drop),
            client.call(TXN, TxnRequest { success, ..TxnRequest::default() }).await.map(drop),
            client.call(HASH_KV, HashKvRequest { revision }).await.map(drop),
            client.call(COMPACT, CompactionRequest { revision, physical: false }).await.map(drop),
        ];
        outcomes.into_iter().for_each(|outcome| assert_fails(outcome, Code::OutOfRange, COMPACTED));
        assert_eq!(watch_from(client, revision).await.next().await.unwrap().compact_revision, now);
    }
    let new = put(client, "key", "new").await;
    let changes = watch_from(client, kept).await.changes_through(new).await;
    assert_eq!(Vec::from_iter(changes.iter().map(|kv| kv.mod_revision)), [kept, now + 1]);
    new
}

async fn term(member: &Member) -> u64 {
    member.status().await.raft_term
}

#[tokio::test]
async fn revisions_and_terms_rise_through_two_restores_of_one_file() {
    let mut cluster = Cluster::start(3, &[]).await;
    let kept = put(&cluster[0].client().await, "key", "kept").await;
    let (file, mut lost) = (cluster[0].save(&[]).await, put(&cluster[0].client().await, "key", "lost").await);
    for through_proxy in [false, true] {
        let old_term = term(&cluster[0]).await;
        cluster.kill_all().await;
        restore_over(&mut cluster, &file, &[]).await;
        let proxy = through_proxy.then(|| spawn_proxy(&[&cluster[1]], &[]));
        let client = proxy.as_ref().unwrap_or(&cluster[1]).client().await;
        lost = assert_only_lost_revisions_are_gone(&client, kept, lost).await;
        assert!(term(&cluster[0]).await > old_term);
    }
    cluster.kill_all().await;
    cluster.start_all().await;
    assert_eq!(put(&cluster[2].client().await, "key", "after a restart").await, lost + 1);
    cluster.assert_members_agree().await;
}

#[tokio::test]
async fn revisions_rise_when_a_survivor_that_lags_is_forced() {
    let mut cluster = Cluster::start(3, &[]).await;
    let kept = put(&cluster[0].client().await, "key", "kept").await;
    cluster[0].kill().await;
    let lost = put(&cluster[1].client().await, "key", "lost").await;
    cluster[1].kill().await;
    cluster[2].kill().await;
    cluster[0].flags.push(FORCE.to_owned());
    cluster[0].start();
    assert_only_lost_revisions_are_gone(&cluster[0].client().await, kept, lost).await;
}

/// A revision that is too large for one response is sent by itself, and the watch goes on after it.
#[tokio::test]
async fn a_watch_crosses_the_skip_right_after_a_large_revision() {
    let mut cluster = Cluster::start(1, &[]).await;
    let client = cluster[0].client().await;
    let large = put(&client, "key", vec![2; 1_400_000]).await;
    let file = cluster[0].save(&[]).await;
    restore_over(&mut cluster, &file, &[]).await;
    let client = cluster[0].client().await;
    let new = put(&client, "key", "new").await;
    assert_eq!(watch_from(&client, large).await.changes_through(new).await.len(), 2);
}

#[tokio::test]
async fn any_bump_skips_too_and_only_zero_keeps_the_numbers() {
    let mut cluster = Cluster::start(1, &[]).await;
    let (kept, file) = (put(&cluster[0].client().await, "key", "kept").await, cluster[0].save(&[]).await);
    // The second bump goes beyond the revision that the clock would give.
    for bump in ["--bump-revision=1000", "--bump-revision=5000000000000000"] {
        let mut revisions = Vec::new();
        for _ in 0..2 {
            restore_over(&mut cluster, &file, &[bump, "--mark-compacted"]).await;
            revisions.push(put(&cluster[0].client().await, "key", "new").await);
        }
        assert!(kept + 1000 < revisions[0] && revisions[0] < revisions[1], "{revisions:?}");
    }
    restore_over(&mut cluster, &file, &["--bump-revision=0"]).await;
    assert_eq!(put(&cluster[0].client().await, "key", "new").await, kept + 1);
}

#[tokio::test]
async fn a_zookeeper_client_that_saw_lost_writes_is_served_and_its_watches_fire() {
    let mut cluster = Cluster::start_with_zookeeper(1, &[]).await;
    let mut session = cluster[0].session().await;
    session.ok(create("/app", "kept")).await;
    let file = cluster[0].save(&[]).await;
    let mut seen = session.call(&set("/app", "lost")).await.unwrap().zxid;
    for _ in 0..2 {
        restore_over(&mut cluster, &file, &[]).await;
        cluster[0].client().await;
        let resume_request = Hello { last_zxid_seen: seen, ..session.resume_request() };
        session = Session::try_open(&cluster[0].zookeeper_port, &resume_request).await.unwrap();
        let watches = SetWatches { seen, data: vec!["/app".to_owned()], ..SetWatches::default() };
        session.ok(Read::SetWatches(Box::new(watches))).await;
        session.ok(Read::Data("/app".to_owned(), false)).await;
        assert_eq!(session.events.pop_front().map(|event| event.kind), Some(EventKind::DataChanged));
        let zxid = session.call(&set("/app", "lost")).await.unwrap().zxid;
        assert!(zxid > std::mem::replace(&mut seen, zxid));
    }
}

/// Regression: the restore brought an old placement back, and the agent started it, so fencing tokens went 4, 12, 4.
#[tokio::test]
async fn no_instance_starts_with_a_token_from_before_the_restore() {
    let mut cluster = Cluster::start(1, &[]).await;
    let terminal = Terminal::at(&[&cluster[0]]);
    let (_agent, log) = (terminal.agent("a", "--ttl 600"), terminal.folder.path().join("tokens"));
    // Make the log writable for all, since the instance may run as another user.
    std::fs::write(&log, "").unwrap();
    for (path, mode) in [(terminal.folder.path(), 0o755), (&log, 0o666)] {
        std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode)).unwrap();
    }
    let tokens = async |count: usize| {
        let read = || std::fs::read_to_string(&log).unwrap().lines().map(|line| line.parse().unwrap()).collect();
        eventually("a start", async || Some(read()).filter(|tokens: &Vec<i64>| tokens.len() >= count)).await
    };
    let script = format!("printenv QUORATE_FENCING_TOKEN >> {}; exec sleep 600", log.display());
    terminal.apply(&format!("name = 'web'\nat_most_one = true\ncommand = ['sh', '-c', '{script}']")).await;
    tokens(1).await;
    let file = cluster[0].save(&[]).await;
    terminal.run("service restart web").await;
    tokens(2).await;
    for (count, flags) in [(3, &["--bump-revision=1000", "--mark-compacted"][..]), (4, &[])] {
        restore_over(&mut cluster, &file, flags).await;
        let tokens = tokens(count).await;
        assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
    }
}
