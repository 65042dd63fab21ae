//! The periodic comparison of members' data, which raises the CORRUPT alarm.

use std::fs;

use quorate_log::storage::snapshot::SnapshotFile;
use quorate_state::methods::{ALARM, LEASE_GRANT, LEASE_TIME_TO_LIVE, PUT, RANGE};
use quorate_state::proto::etcd::alarm_request::AlarmAction;
use quorate_state::proto::etcd::*;
use tonic::Code;

use crate::support::cluster::{Cluster, Member};
use crate::support::connection::Connection;
use crate::support::files;
use crate::support::requests::{assert_fails, get, key, pair, put};
use crate::support::wait::eventually;
use crate::support::zookeeper::{NOT_SERVING, create, word};

const OFTEN: &str = "--corrupt-check-time=300ms";
const SNAPSHOT_SOON: &str = "--snapshot-count=1";
const AGREES: &str = "the members' data agrees";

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

/// Stops member 0 once its snapshot holds the marker.
async fn stop_with_snapshot(cluster: &mut Cluster) {
    let (client, snapshots) = (cluster[1].client().await, cluster[0].data_dir.join("snap"));
    let whole = || {
        let paths = fs::read_dir(&snapshots).unwrap().map(|entry| entry.unwrap().path());
        let mut paths = Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|kind| kind == "snap")));
        paths.sort();
        paths
    };
    eventually("a snapshot", async || {
        put(&client, "filler", "").await;
        whole().iter().flat_map(fs::read).find(|bytes| bytes.windows(6).any(|window| window == b"marker"))
    })
    .await;
    cluster[0].stop().await;
    // A stop can come between renaming a new snapshot and removing the previous one.
    whole().iter().rev().skip(1).for_each(|older| fs::remove_file(older).unwrap());
}

async fn await_alarms(client: &Connection, member_id: u64) {
    let wanted = [AlarmMember { member_id, alarm: AlarmType::Corrupt.into() }];
    let listed = async || client.call(ALARM, AlarmRequest::default()).await.ok().filter(|list| list.alarms == wanted);
    eventually("the alarm", listed).await;
}

/// Regression: members were not compared without a flag, and with the flag the alarm stopped all members.
#[tokio::test]
async fn a_member_whose_keys_differ_stops_serving_under_default_settings() {
    assert_only_the_forged_member_stops(&[SNAPSHOT_SOON], async |member| {
        put(&member.client().await, "key", "marker").await;
    })
    .await;
}

#[tokio::test]
async fn a_member_whose_znodes_differ_stops_serving() {
    assert_only_the_forged_member_stops(&[SNAPSHOT_SOON, OFTEN], async |member| {
        member.session().await.ok(create("/znode", "marker")).await;
    })
    .await;
}

async fn assert_only_the_forged_member_stops(flags: &[&str], write_marker: impl AsyncFnOnce(&Member)) {
    let mut cluster = Cluster::start_with_zookeeper(3, flags).await;
    write_marker(&cluster[1]).await;
    let (client, member_id) = (cluster[1].client().await, cluster[0].status().await.header.unwrap().member_id);
    stop_with_snapshot(&mut cluster).await;
    forge(&cluster[0], "marker");
    cluster[0].start();
    await_alarms(&client, member_id).await;
    put(&client, "other", "served").await;
    cluster[2].session().await.ok(create("/other", "served")).await;

    cluster[0].process().await_log("repair finished").await;
    let (suspect, refusal) =
        (cluster[0].connect().await, "quorate: the alarm CORRUPT names this member, so use another");
    assert_fails(suspect.call(RANGE, key("key")).await, Code::Unavailable, refusal);
    assert_fails(suspect.call(PUT, pair("key", "other")).await, Code::Unavailable, refusal);
    assert_eq!(word(&cluster[0].zookeeper_port, "srvr").await, NOT_SERVING);

    let disarm = AlarmRequest { action: AlarmAction::Deactivate.into(), member_id, alarm: AlarmType::Corrupt.into() };
    suspect.call(ALARM, disarm).await.unwrap();
    assert_eq!(get(&suspect, "other").await.unwrap(), "served");
    cluster.assert_members_agree().await;
}

#[tokio::test]
async fn two_members_that_differ_stop_until_a_third_settles_it() {
    let mut cluster = Cluster::start(3, &[SNAPSHOT_SOON, OFTEN]).await;
    let (client, member_id) = (cluster[1].client().await, cluster[0].status().await.header.unwrap().member_id);
    put(&client, "key", "marker").await;
    stop_with_snapshot(&mut cluster).await;
    cluster[2].stop().await;
    forge(&cluster[0], "marker");
    cluster[0].start();
    await_alarms(&client, 0).await;
    assert_fails(client.call(PUT, pair("key", "other")).await, Code::DataLoss, "etcdserver: corrupt cluster");

    cluster[2].start();
    await_alarms(&client, member_id).await;
    assert_eq!(get(&cluster[1].client().await, "key").await.unwrap(), "marker");
}

/// Regression: a snapshot omits the clock of a znode tree that was never used, but the hash included that clock.
#[tokio::test]
async fn a_restart_before_the_first_session_raises_no_alarm() {
    let mut cluster = Cluster::start_with_zookeeper(3, &[SNAPSHOT_SOON, OFTEN]).await;
    let client = cluster[1].client().await;
    let id = client.call(LEASE_GRANT, LeaseGrantRequest { id: 0, ttl: 3600 }).await.unwrap().id;
    let time_left =
        async || client.call(LEASE_TIME_TO_LIVE, LeaseTimeToLiveRequest { id, keys: false }).await.unwrap().ttl;
    eventually("the clock to move", async || (time_left().await < 3599).then_some(())).await;
    put(&client, "key", "marker").await;
    stop_with_snapshot(&mut cluster).await;
    cluster[0].start();
    cluster[0].client().await;

    let mut session = cluster[1].session().await;
    session.ok(create("/znode", "")).await;
    let mut rounds = || {
        let logs = String::from_iter(cluster.iter_mut().map(|member| member.process().stderr()));
        assert!(!logs.contains("CORRUPT"), "{logs}");
        logs.lines().filter(|line| line.contains(AGREES) && line.contains("members=3")).count()
    };
    let before = rounds();
    eventually("two more comparisons", async || (rounds() >= before + 2).then_some(())).await;
}
