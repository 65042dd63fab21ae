//! Restores snapshots of real etcd into Quorate, and moves the data back to etcd.

use std::fs;

use quorate_state::methods::{ALARM, COMPACT, DELETE_RANGE, LEASE_GRANT, LEASE_TIME_TO_LIVE, PUT, RANGE, TXN, WATCH};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::*;
use quorate_state::proto::mvcc::KeyValue;

use crate::support::cluster::{Cluster, Member};
use crate::support::connection::Connection;
use crate::support::process::{Process, command, output_of, quorate};
use crate::support::requests::{WatchStream, bytes, get, key, pair, prefix, put};
use crate::support::wait::eventually;
use crate::{ctl, peer, real_etcd};

const SAME_NUMBERS: &str = "--bump-revision=0";

async fn start_etcd(flags: &[&str]) -> (Member, Connection) {
    let mut etcd = real_etcd(flags);
    etcd.start();
    let client = etcd.client().await;
    (etcd, client)
}

async fn revision(client: &Connection) -> i64 {
    client.call(RANGE, key("any")).await.unwrap().header.unwrap().revision
}

async fn keys_at(client: &Connection, revision: i64) -> Result<(i64, Vec<KeyValue>), String> {
    let response = client.call(RANGE, RangeRequest { revision, ..prefix("k") }).await;
    response.map(|response| (response.count, response.kvs)).map_err(|status| status.message().to_owned())
}

async fn changes(client: &Connection, start_revision: i64, end: i64) -> Vec<KeyValue> {
    let RangeRequest { key, range_end, .. } = prefix("k");
    let create =
        RequestUnion::CreateRequest(WatchCreateRequest { key, range_end, start_revision, ..Default::default() });
    let stream = WatchStream::open(client, WATCH, WatchRequest { request_union: Some(create) }).await;
    stream.unwrap().changes_through(end).await
}

async fn lease(client: &Connection, id: i64) -> LeaseTimeToLiveResponse {
    let mut response = client.call(LEASE_TIME_TO_LIVE, LeaseTimeToLiveRequest { id, keys: true }).await.unwrap();
    response.keys.sort();
    response
}

/// Runs puts, deletions and transactions over a few keys, with values that share a database page or need several.
async fn churn(client: &Connection, steps: std::ops::Range<usize>) {
    for step in steps {
        let name = |salt: usize| format!("k{:02}", (step * 7 + salt) % 40);
        let value = vec![step as u8; [0, 30, 900, 5000, 20_000][step % 5]];
        let leased = PutRequest { lease: [0, 1, 0, -2][step % 4], ..pair(&name(0), value) };
        let delete = DeleteRangeRequest { key: bytes(name(1)), range_end: bytes(name(4)), prev_kv: false };
        let operations = match step % 9 {
            0 => vec![Request::RequestPut(leased), Request::RequestPut(pair(&name(20), "second"))],
            1 => vec![Request::RequestDeleteRange(delete)],
            _ => vec![Request::RequestPut(leased)],
        };
        let success = operations.into_iter().map(|request| RequestOp { request: Some(request) }).collect();
        client.call(TXN, TxnRequest { success, ..TxnRequest::default() }).await.unwrap();
    }
}

#[tokio::test]
async fn every_retained_revision_and_lease_is_as_in_etcd() {
    let (etcd, theirs) = start_etcd(&[]).await;
    for id in [1, -2, 3] {
        theirs.call(LEASE_GRANT, LeaseGrantRequest { id, ttl: 9000 + id }).await.unwrap();
    }
    churn(&theirs, 0..300).await;
    let compacted = revision(&theirs).await - 20;
    theirs.call(COMPACT, CompactionRequest { revision: compacted, physical: true }).await.unwrap();
    churn(&theirs, 300..600).await;
    let last = put(&theirs, "k-large", vec![1; 1_400_000]).await;

    let cluster = Cluster::start_from(&etcd.save(&[]).await, 3, &[SAME_NUMBERS]).await;
    let ours = cluster[0].client().await;
    assert_eq!(revision(&ours).await, last);
    for revision in compacted - 1..=last + 1 {
        let (expected, found) = (keys_at(&theirs, revision).await, keys_at(&ours, revision).await);
        assert_eq!(expected.is_ok(), (compacted..=last).contains(&revision));
        assert!(expected == found, "the keys at revision {revision} differ");
    }
    assert!(changes(&theirs, compacted, last).await == changes(&ours, compacted, last).await);
    for id in [1, -2, 3] {
        let (expected, found) = (lease(&theirs, id).await, lease(&ours, id).await);
        assert_eq!((found.granted_ttl, found.keys), (expected.granted_ttl, expected.keys));
    }

    for member in [&etcd, &cluster[0]] {
        ctl(member, "lease revoke 1").await;
    }
    for client in [&theirs, &ours] {
        churn(client, 602..605).await;
    }
    assert!(keys_at(&theirs, 0).await == keys_at(&ours, 0).await, "the two go on differently");
    cluster.assert_members_agree().await;
}

/// Regression: the revisions that etcd had used after its snapshot were used again.
#[tokio::test]
async fn history_is_kept_and_what_etcd_wrote_after_its_snapshot_counts_as_compacted() {
    let (etcd, theirs) = start_etcd(&[]).await;
    put(&theirs, "k", "kept").await;
    let (kept, file) = (revision(&theirs).await, etcd.save(&[]).await);
    let lost = put(&theirs, "k", "lost").await;
    let cluster = Cluster::start_from(&file, 1, &[]).await;
    let ours = cluster[0].client().await;
    assert!(put(&ours, "k", "new").await > lost);
    assert_eq!(keys_at(&ours, kept).await, keys_at(&theirs, kept).await);
    assert!(keys_at(&ours, lost).await.unwrap_err().contains("compacted"));
}

#[tokio::test]
async fn the_revision_holds_when_the_last_changes_are_compacted_deletions() {
    let (etcd, theirs) = start_etcd(&[]).await;
    put(&theirs, "k", "value").await;
    theirs.call(DELETE_RANGE, DeleteRangeRequest { key: bytes("k"), ..Default::default() }).await.unwrap();
    theirs.call(COMPACT, CompactionRequest { revision: 3, physical: true }).await.unwrap();
    let cluster = Cluster::start_from(&etcd.save(&[]).await, 1, &[SAME_NUMBERS]).await;
    let ours = cluster[0].client().await;
    assert_eq!((keys_at(&ours, 2).await, keys_at(&ours, 3).await), (keys_at(&theirs, 2).await, Ok((0, Vec::new()))));
    assert_eq!(put(&ours, "k", "again").await, 4);
}

#[tokio::test]
async fn a_database_that_etcdutl_has_bumped_is_read_from_its_data_folder() {
    let (etcd, theirs) = start_etcd(&[]).await;
    put(&theirs, "k", "value").await;
    let (file, folder) = (etcd.save(&[]).await, etcd.data_dir.with_file_name("bumped"));
    let restore = ["snapshot", "restore", "--bump-revision=100", "--mark-compacted", "--data-dir"];
    let member = ["--initial-cluster=default=http://127.0.0.1:1", "--initial-advertise-peer-urls=http://127.0.0.1:1"];
    output_of(command(peer("etcdutl")).args(restore).args([&folder, &file]).args(member)).await;
    let cluster = Cluster::start_from(&folder.join("member/snap/db"), 1, &["--skip-hash-check", SAME_NUMBERS]).await;
    let ours = cluster[0].client().await;
    assert_eq!((revision(&ours).await, keys_at(&ours, 102).await), (102, keys_at(&theirs, 2).await));
    assert!(keys_at(&ours, 101).await.unwrap_err().contains("compacted"));
}

#[tokio::test]
async fn users_roles_and_the_switch_come_along_and_alarms_do_not() {
    let (etcd, theirs) = start_etcd(&["--bcrypt-cost=4"]).await;
    put(&theirs, "k", "value").await;
    let set_up = "user add root:hush;user add reader:secret;user add keyless --no-password;role add reading;\
        role grant-permission reading --prefix read k;role grant-permission reading write a c;\
        user grant-role reader reading";
    for words in set_up.split(';') {
        ctl(&etcd, words).await;
    }
    let alarm = AlarmRequest { action: 1, member_id: 1, alarm: AlarmType::Nospace.into() };
    theirs.call(ALARM, alarm).await.unwrap();
    ctl(&etcd, "auth enable").await;

    let mut ours = Member::sole(&[]);
    ours.restore(&etcd.save(&["--user=root", "--password=hush"]).await, &[]).await;
    ours.start().await_log("ready to serve").await;
    for words in ["auth status", "user list", "role list", "user get reader", "user get root", "role get reading"] {
        let words = format!("--user=root:hush {words}");
        assert_eq!(ctl(&ours, &words).await, ctl(&etcd, &words).await, "{words}");
    }
    let client = |words: &str| {
        let mut command = quorate();
        command.args(words.split(' ')).args(["--dial-timeout=60s", "--endpoints", &ours.client_port.url().to_string()]);
        command
    };
    assert_eq!(output_of(&mut client("get k --user=reader:secret")).await, "k\nvalue\n");
    assert_eq!(output_of(client("put b 1 --user=reader").env("QUORATE_PASSWORD", "secret")).await, "OK\n");
    for (words, cause) in [
        ("get k", "user name is empty"),
        ("get k --user=reader:wrong", "authentication failed"),
        ("put k 1 --user=reader:secret", "permission denied"),
    ] {
        assert!(Process::spawn(&mut client(words)).failure().await.contains(cause), "{words}");
    }
}

#[tokio::test]
async fn a_cut_or_damaged_snapshot_of_etcd_leaves_nothing() {
    let (etcd, theirs) = start_etcd(&[]).await;
    put(&theirs, "k", vec![1; 100_000]).await;
    let (file, target) = (etcd.save(&[]).await, Member::sole(&[]));
    let sound = fs::read(&file).unwrap();
    let zeroed = [&sound[..sound.len() / 4], &vec![0; sound.len() - sound.len() / 4]].concat();
    for (bytes, flags, cause) in [
        (&sound[..sound.len() / 2], &[][..], "cut short"),
        (&sound[..sound.len() / 2], &["--skip-hash-check"], "cut short"),
        (&zeroed, &[], "SHA-256 does not match"),
    ] {
        fs::write(&file, bytes).unwrap();
        assert!(Process::spawn(&mut target.restore_command(&file, flags)).failure().await.contains(cause));
        assert_eq!(fs::read_dir(target.data_dir.parent().unwrap()).unwrap().count(), 0);
    }
}

#[tokio::test]
async fn etcdctl_saves_what_quorate_restores() {
    let member = Member::start_sole(&[]).await;
    put(&member.client().await, "k", "value").await;
    let file = member.data_dir.with_file_name("backup.db");
    ctl(&member, &format!("snapshot save {}", file.display())).await;
    let cluster = Cluster::start_from(&file, 1, &[]).await;
    assert_eq!(get(&cluster[0].client().await, "k").await.unwrap(), "value");
}

/// Follows docs/moving-from-etcd.md: etcd starts from an empty snapshot with a bumped revision, and gets a mirror.
#[tokio::test]
async fn the_way_back_keeps_keys_and_values_and_nothing_else() {
    let member = Member::start_sole(&[]).await;
    let ours = member.client().await;
    ours.call(LEASE_GRANT, LeaseGrantRequest { id: 1, ttl: 9000 }).await.unwrap();
    put(&ours, "k", "old").await;
    ours.call(PUT, PutRequest { lease: 1, ..pair("k", "new") }).await.unwrap();

    let (empty, mut etcd) = (start_etcd(&[]).await.0, real_etcd(&[]));
    let restore = etcd.restore_command(&empty.save(&[]).await, &["--bump-revision=1000", "--mark-compacted"]);
    output_of(command(peer("etcdutl")).args(restore.get_args())).await;
    etcd.start();
    let theirs = etcd.client().await;
    let (from, to) = (member.client_port.url().to_string(), etcd.client_port.url().to_string());
    let _mirror =
        Process::spawn(command(peer("etcdctl")).args(["make-mirror", "--dial-timeout=60s", "--endpoints", &from, &to]));
    let copy = eventually("the copy", async || keys_at(&theirs, 0).await.unwrap().1.pop()).await;
    assert_eq!((&copy.value[..], copy.version, copy.lease), (&b"new"[..], 1, 0));
    assert!(copy.mod_revision > 1000 && copy.create_revision == copy.mod_revision);
    put(&ours, "later", "too").await;
    assert_eq!(eventually("a later write", async || get(&theirs, "later").await).await, "too");
}
