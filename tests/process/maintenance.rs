//! Auto-compaction, and the comparison of members.

use std::fs;

use quorate::adapters::grpc::methods::{ALARM, DEFRAGMENT, DOWNGRADE, HASH, PUT, RANGE};
use quorate::core::proto::etcd::*;
use quorate::core::snapshot::SnapshotFile;
use tonic::Code;

use crate::support::cluster::{Cluster, Member};
use crate::support::files;
use crate::support::requests::{assert_fails, get, key, pair, put};
use crate::support::wait::eventually;
use crate::support::zookeeper::{NOT_SERVING, create, word};

#[tokio::test]
async fn old_history_is_compacted_unasked() {
    let member = Member::start_sole(&["--auto-compaction-retention=300ms"]).await;
    let client = member.client().await;
    let old = RangeRequest { revision: put(&client, "key", "old").await, ..key("key") };
    put(&client, "key", "new").await;
    let refusal = eventually("a compaction", async || client.call(RANGE, old.clone()).await.err()).await;
    assert_eq!(refusal.message(), "etcdserver: mvcc: required revision has been compacted");
    assert_eq!(get(&client, "key").await.unwrap(), "new");
}

#[tokio::test]
async fn there_is_nothing_to_defragment_or_to_downgrade_to() {
    let member = Member::start_sole(&[]).await;
    let client = member.client().await;
    let hash = async || client.call(HASH, HashRequest {}).await.unwrap().hash;
    let empty = hash().await;
    client.call(DEFRAGMENT, DefragmentRequest {}).await.unwrap();
    assert_eq!(hash().await, empty);
    put(&client, "key", "value").await;
    assert_ne!(hash().await, empty);
    assert_eq!(client.call(DOWNGRADE, DowngradeRequest::default()).await.unwrap_err().code(), Code::Unimplemented);
}

/// Changes a value in the member's snapshot, and gives its block the checksum to match.
fn forge(member: &Member, marker: &str) {
    let (path, offset) = files::damage(&member.data_dir, "snap", marker);
    let mut bytes = fs::read(member.data_dir.join(&path)).unwrap();
    let scrubbed = SnapshotFile::open("forged", bytes.clone().into()).and_then(|file| file.scrub(0, usize::MAX));
    let block = scrubbed.unwrap_err().offset as usize;
    let end = block + 8 + u32::from_le_bytes(bytes[block + 4..block + 8].try_into().unwrap()) as usize;
    assert!((block..end).contains(&offset));
    let checksum = crc32fast::hash(&[&(block as u64).to_le_bytes(), &bytes[block + 4..end]].concat());
    bytes[block..block + 4].copy_from_slice(&checksum.to_le_bytes());
    fs::write(member.data_dir.join(path), bytes).unwrap();
}

#[tokio::test]
async fn a_member_whose_keys_differ_is_named_in_an_alarm() {
    assert_forgery_is_found(async |member| _ = put(&member.client().await, "key", "marker").await).await;
}

#[tokio::test]
async fn so_is_one_whose_znodes_differ() {
    assert_forgery_is_found(async |member| _ = member.session().await.ok(create("/znode", "marker")).await).await;
}

async fn assert_forgery_is_found(write_marker: impl AsyncFnOnce(&Member)) {
    let mut cluster = Cluster::start_with_zookeeper(3, &["--corrupt-check-time=300ms", "--snapshot-count=1"]).await;
    let (client, leader) = (cluster[1].client().await, cluster.leader().await);
    write_marker(&cluster[1]).await;
    let is_in_snapshot = |member: &Member| {
        let snapshots = fs::read_dir(member.data_dir.join("snap")).unwrap().map(|entry| entry.unwrap().path());
        let mut whole = snapshots.filter(|path| path.extension().is_some_and(|kind| kind == "snap")).flat_map(fs::read);
        whole.any(|bytes| bytes.windows(6).any(|window| window == b"marker"))
    };
    eventually("a snapshot", async || {
        put(&client, "filler", "").await;
        is_in_snapshot(&cluster[0]).then_some(())
    })
    .await;
    cluster[leader].process().await_log("the members' data agrees").await;

    let member_id = cluster[0].status().await.header.unwrap().member_id;
    cluster[0].stop().await;
    let snapshots = cluster[0].data_dir.join("snap");
    // A stop can come between the naming of one snapshot and the removal of the last.
    let whole =
        files::contents(&snapshots).into_keys().filter(|name| name.extension().is_some_and(|kind| kind == "snap"));
    whole.rev().skip(1).for_each(|older| fs::remove_file(snapshots.join(older)).unwrap());
    forge(&cluster[0], "marker");
    cluster[0].start();
    let alarms = async || client.call(ALARM, AlarmRequest::default()).await.ok().filter(|list| !list.alarms.is_empty());
    assert_eq!(
        eventually("an alarm", alarms).await.alarms,
        [AlarmMember { member_id, alarm: AlarmType::Corrupt.into() }]
    );
    assert_fails(client.call(PUT, pair("key", "other")).await, Code::DataLoss, "etcdserver: corrupt cluster");
    assert_eq!(word(&cluster[1].zookeeper_port, "srvr").await, NOT_SERVING);
}
