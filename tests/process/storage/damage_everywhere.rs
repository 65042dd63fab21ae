//! Damage on all three members at once, and sectors that cannot be read.

use std::fs::File;

use quorate_state::methods::{OVERVIEW, RANGE, STATUS};
use quorate_state::proto::etcd::StatusRequest;
use quorate_state::proto::own::OverviewRequest;

use crate::assert_mentions;
use crate::support::cluster::Cluster;
use crate::support::files;
use crate::support::requests::{get, key, put};
use crate::support::wait::{eventually, until};
use crate::support::writers::Writers;

const MARKERS: [&str; 3] = ["the first marked value", "the second marked value", "the third marked value"];
const SNAPSHOTS: &[&str] = &["--snapshot-count=20", "--snapshot-catchup-entries=1"];

/// Starts three members, and waits until every one has every marker.
async fn cluster_with_markers(flags: &[&str]) -> Cluster {
    let cluster = Cluster::start(3, flags).await;
    for marker in MARKERS {
        put(&cluster[0].client().await, &marker[4..9], marker).await;
        cluster.assert_members_agree().await;
    }
    cluster
}

async fn assert_markers_are_kept(cluster: &Cluster) {
    for (member, marker) in cluster.iter().flat_map(|member| MARKERS.map(|marker| (member, marker))) {
        let read = async || member.connect().await.call(RANGE, key(&marker[4..9])).await.ok();
        assert_eq!(eventually("a marked value", read).await.kvs[0].value, marker);
    }
}

fn snapshots_of(cluster: &Cluster) -> Vec<Vec<Vec<u8>>> {
    cluster.iter().map(|member| files::contents(&member.data_dir.join("snap")).into_values().collect()).collect()
}

/// Writes until all members have taken a snapshot, and stops them.
async fn stop_with_snapshots(cluster: &mut Cluster) {
    let client = cluster[0].client().await;
    for number in 0..20 {
        put(&client, "later", number.to_string()).await;
    }
    for member in cluster.iter_mut() {
        member.process().await_log("wrote a snapshot").await;
    }
    cluster.kill_all().await;
}

#[tokio::test]
async fn a_flipped_bit_in_every_members_log_loses_nothing() {
    let mut cluster = cluster_with_markers(&[]).await;
    let writers = Writers::start(cluster.iter());
    writers.await_more(200).await;
    cluster.kill_all().await;
    let ledger = writers.finish().await;
    cluster.iter().zip(MARKERS).for_each(|(member, marker)| drop(files::damage(&member.data_dir, "wal", marker)));

    cluster.start_all().await;
    for member in cluster.iter_mut() {
        member.process().await_log("repair finished").await;
        ledger.assert_kept_by(member).await;
    }
    assert_markers_are_kept(&cluster).await;
    cluster.assert_members_agree().await;
}

#[tokio::test]
async fn a_flipped_bit_in_every_members_snapshot_loses_nothing() {
    let mut cluster = cluster_with_markers(SNAPSHOTS).await;
    stop_with_snapshots(&mut cluster).await;
    let before = snapshots_of(&cluster);
    assert!(before.iter().all(|own| own.len() == 1 && *own == before[0]), "the members' snapshots differ");
    cluster.iter().zip(MARKERS).for_each(|(member, marker)| drop(files::damage(&member.data_dir, "snap", marker)));

    // A value in a snapshot is verified when it is read, so the reads start the repairs.
    for member in cluster.iter_mut() {
        member.flags.clear();
        member.start();
    }
    assert_markers_are_kept(&cluster).await;
    for member in cluster.iter_mut() {
        member.process().await_log("repair finished").await;
    }
    cluster.assert_members_agree().await;
    assert!(snapshots_of(&cluster) == before, "the rebuilt snapshots differ from the originals");
}

#[tokio::test]
async fn members_name_an_entry_that_is_intact_nowhere_and_serve_nothing() {
    let mut cluster = cluster_with_markers(&[]).await;
    cluster.kill_all().await;
    for member in cluster.iter_mut() {
        files::damage(&member.data_dir, "wal", MARKERS[1]);
        member.start();
    }
    for member in cluster.iter_mut() {
        member.process().await_log("no member that answered has an intact copy of entry").await;
    }
    let client = cluster[0].connect().await;
    let status = client.call(STATUS, StatusRequest {}).await.unwrap();
    assert_mentions(&status.errors.join("\n"), &["cannot rebuild the files", "an intact copy of entry"]);
    let overview = client.call(OVERVIEW, OverviewRequest::default()).await.unwrap();
    assert_mentions(&format!("{:?}", overview.findings), &["restore a backup", "an intact copy of entry"]);
    assert!(client.call(RANGE, key(&MARKERS[0][4..9])).await.is_err());
}

/// Regression: the member left its cluster before it found the damage, and its peers could no longer repair it.
#[tokio::test]
async fn no_cluster_is_forced_from_a_damaged_snapshot() {
    let mut cluster = cluster_with_markers(SNAPSHOTS).await;
    stop_with_snapshots(&mut cluster).await;
    files::damage(&cluster[0].data_dir, "snap", MARKERS[0]);
    cluster[0].flags.push("--force-new-cluster".to_owned());
    assert_mentions(&cluster[0].start().failure().await, &[".snap is damaged", "no cluster was forced"]);

    cluster[0].flags.pop();
    cluster.start_all().await;
    assert_markers_are_kept(&cluster).await;
    cluster.assert_members_agree().await;
}

/// Reading a mapped page that its file no longer has raises the same signal as a sector that cannot be read.
#[tokio::test]
async fn a_mapped_page_that_cannot_be_read_starts_a_repair() {
    let mut cluster = cluster_with_markers(SNAPSHOTS).await;
    stop_with_snapshots(&mut cluster).await;
    cluster.iter_mut().for_each(|member| member.flags.clear());
    cluster.start_all().await;
    let snapshot = std::fs::read_dir(cluster[0].data_dir.join("snap")).unwrap().next().unwrap().unwrap().path();
    File::options().write(true).open(snapshot).unwrap().set_len(0).unwrap();

    assert_markers_are_kept(&cluster).await;
    until("the repair to finish", || cluster[0].process().stderr().contains("repair finished")).await;
    assert_mentions(&cluster[0].process().stderr(), &["cannot be read (SIGBUS)", ".snap is damaged"]);
    assert_eq!(get(&cluster[0].client().await, "later").await.unwrap(), "19");
}
