//! Disks that are too small for the quota, or that another program fills.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use quorate_state::keys::requests::{delete, operations};
use quorate_state::methods::{ALARM, COMPACT, DELETE_RANGE, PUT, RANGE, TXN};
use quorate_state::proto::etcd::*;
use quorate_state::zookeeper::Code;
use tempfile::TempDir;

use crate::support::cluster::{Cluster, Member};
use crate::support::connection::Connection;
use crate::support::files;
use crate::support::process::{Process, command};
use crate::support::requests::{pair, prefix, put};
use crate::support::wait::{eventually, until};
use crate::support::zookeeper::create;

const MIB: usize = 1 << 20;
const VALUE_BYTES: usize = MIB / 2;
const NO_SPACE: &str = "etcdserver: mvcc: database space exceeded";

/// A small in-memory file system. A process holds it in its own namespace, so creating it needs no privilege.
struct SmallDisk {
    path: PathBuf,
    _holder: Process,
    _mount_point: TempDir,
}

impl SmallDisk {
    async fn of(mebibytes: usize) -> Self {
        let (mount_point, mut unshare) = (TempDir::new().unwrap(), command("/usr/bin/unshare"));
        let script = format!("mount -t tmpfs -o size={mebibytes}m small \"$0\" && echo mounted && exec sleep 3600");
        unshare.args(["--map-root-user", "--mount", "/bin/sh", "-c", &script]).arg(mount_point.path());
        let holder = Process::spawn(&mut unshare);
        holder.await_output("mounted").await;
        let path = format!("/proc/{}/root{}", holder.id(), mount_point.path().display()).into();
        Self { path, _holder: holder, _mount_point: mount_point }
    }

    async fn under(member: &mut Member, mebibytes: usize) -> Self {
        let disk = Self::of(mebibytes).await;
        member.data_dir = disk.path.join("data");
        disk
    }

    /// Fills all free disk space with the file `name`, and returns its path.
    fn fill(&self, name: &str) -> PathBuf {
        let path = self.path.join(name);
        let mut file = File::options().create(true).append(true).open(&path).unwrap();
        while file.write_all(&[1; 4096]).is_ok() {}
        path
    }
}

fn size_of(path: &Path) -> usize {
    path.metadata().map_or(0, |file| file.len() as usize)
}

/// Puts values until one is refused, and returns how many were accepted. A put may time out while space is freed.
async fn put_until_refused(member: &mut Member, under: &str) -> usize {
    let (client, mut count) = (member.client().await, 0);
    loop {
        assert!(count * VALUE_BYTES < 200 * MIB, "no put is refused");
        match client.call(PUT, pair(&format!("{under}{count}"), vec![7; VALUE_BYTES])).await {
            Ok(_) => count += 1,
            Err(status) if status.message() == NO_SPACE => return count,
            Err(status) => assert_eq!(status.message(), "etcdserver: request timed out"),
        }
    }
}

async fn count(client: &Connection, under: &str) -> usize {
    client.call(RANGE, RangeRequest { count_only: true, ..prefix(under) }).await.unwrap().count as usize
}

async fn alarms(client: &Connection) -> Vec<AlarmMember> {
    eventually("the alarms", async || client.call(ALARM, AlarmRequest::default()).await.ok()).await.alarms
}

async fn delete_and_compact(client: &Connection, under: &str) {
    let RangeRequest { key, range_end, .. } = prefix(under);
    let deleted = client.call(DELETE_RANGE, DeleteRangeRequest { key, range_end, prev_kv: false }).await.unwrap();
    let revision = deleted.header.unwrap().revision;
    client.call(COMPACT, CompactionRequest { revision, physical: true }).await.unwrap();
}

async fn await_end_of_alarm(client: &Connection) {
    eventually("the alarm to end", async || alarms(client).await.is_empty().then_some(())).await;
}

/// Regression: members wrote until their disks were full, and stopped. Each start then began a snapshot
/// that did not fit.
#[tokio::test]
async fn nospace_comes_while_there_is_room_to_compact() {
    let (mut cluster, mut disks) = (Cluster::new(3, &[]), Vec::new());
    for member in cluster.iter_mut() {
        disks.push(SmallDisk::under(member, 48).await);
    }
    cluster.start_all().await;
    let taken = put_until_refused(&mut cluster[0], "a").await;
    assert!(taken * VALUE_BYTES > 16 * MIB, "only {taken} values fit");

    cluster.kill_all().await;
    cluster.start_all().await;
    let client = cluster[1].client().await;
    assert!(count(&client, "a").await >= taken);
    assert_eq!(alarms(&client).await[0].alarm(), AlarmType::Nospace);
    delete_and_compact(&client, "a").await;
    await_end_of_alarm(&client).await;
    assert!(put_until_refused(&mut cluster[2], "b").await * VALUE_BYTES > 16 * MIB);
    cluster.assert_members_agree().await;
}

#[tokio::test]
async fn the_smallest_disk_sets_the_quota_and_a_snapshot_that_is_too_large_stops_nobody() {
    let mut cluster = Cluster::new(3, &["--snapshot-count=10", "--snapshot-catchup-entries=1"]);
    let _disk = SmallDisk::under(&mut cluster[0], 24).await;
    cluster.start_all().await;
    let (member_id, client) = (cluster[0].status().await.header.unwrap().member_id, cluster[1].client().await);
    put_until_refused(&mut cluster[1], "a").await;
    assert_eq!(alarms(&client).await, [AlarmMember { member_id, alarm: AlarmType::Nospace.into() }]);

    cluster[0].stop().await;
    await_end_of_alarm(&client).await;
    for number in 0..80 {
        put(&client, &format!("a-more{number}"), vec![7; VALUE_BYTES]).await;
    }
    let is_large = |entry: fs::DirEntry| {
        entry.path().extension().is_some_and(|kind| kind == "snap") && size_of(&entry.path()) > 24 * MIB
    };
    for member in &cluster[1..] {
        until("a snapshot", || fs::read_dir(member.data_dir.join("snap")).unwrap().flatten().any(is_large)).await;
    }
    cluster[0].start().await_log("refused the leader's snapshot, since the disk has no room").await;
    delete_and_compact(&client, "a").await;
    cluster.assert_members_agree().await;
    await_end_of_alarm(&client).await;
}

/// Regression: writes that were refused or changed nothing filled the disk with log, which no quota counts.
#[tokio::test]
async fn log_without_data_never_fills_a_disk() {
    let mut cluster = Cluster::with_zookeeper(1, &[]);
    let _disk = SmallDisk::under(&mut cluster[0], 20).await;
    cluster.start_all().await;
    let (client, mut session) = (cluster[0].client().await, cluster[0].session().await);
    let taken = put_until_refused(&mut cluster[0], "a").await;
    let idle = TxnRequest { success: operations([delete(vec![1; VALUE_BYTES].into())]), ..TxnRequest::default() };
    let mut accepted = 0;
    for number in 0..50 {
        match client.call(PUT, pair("b", vec![7; VALUE_BYTES])).await {
            Ok(_) => accepted += 1,
            Err(status) => assert_eq!(status.message(), NO_SPACE),
        }
        match session.ask(create(&format!("/b{number}"), vec![7; VALUE_BYTES])).await {
            Ok(_) => accepted += 1,
            Err(code) => assert_eq!(code, Code::QUOTA_EXCEEDED),
        }
        client.call(TXN, idle.clone()).await.unwrap();
    }
    // The quota follows the free space, so it may rise a little once the log of the first puts has been deleted.
    assert!(accepted <= 3, "{accepted} more values were accepted");
    assert_eq!(count(&client, "a").await, taken);
}

#[tokio::test]
async fn a_log_on_a_small_disk_of_its_own_does_not_limit_the_data() {
    let disk = SmallDisk::of(24).await;
    let mut member = Member::start_sole(&[&format!("--wal-dir={}", disk.path.join("log").display())]).await;
    let client = member.client().await;
    for number in 0..60 {
        put(&client, &format!("a{number}"), vec![7; VALUE_BYTES]).await;
    }
    let filler = disk.fill("filler");
    eventually("a refusal or a stop", async || {
        // The filler can take space that the member has just released from its reserve. That stops the member.
        if !member.is_running() {
            assert!(member.process().failure().await.contains("No space left on device"));
            return Some(());
        }
        disk.fill("filler");
        let refusal = client.call(PUT, pair("b", vec![7; VALUE_BYTES])).await.err();
        refusal.filter(|status| status.message() == NO_SPACE).map(drop)
    })
    .await;
    if member.is_running() {
        member.kill().await;
    }
    fs::remove_file(filler).unwrap();
    member.start();
    let client = member.client().await;
    await_end_of_alarm(&client).await;
    assert_eq!(count(&client, "a").await, 60);
}

async fn member_with_data(mebibytes: usize) -> (Member, SmallDisk) {
    let mut member = Member::sole(&[]);
    let disk = SmallDisk::under(&mut member, mebibytes).await;
    member.start();
    let client = member.client().await;
    for key in (0..8).flat_map(|number| [format!("a{number}"), format!("b{number}")]) {
        put(&client, &key, vec![7; VALUE_BYTES]).await;
    }
    (member, disk)
}

/// Regression: on a full disk a member could not write its member record, so it never started and nothing was freed.
#[tokio::test]
async fn a_member_starts_and_recovers_on_a_disk_that_another_program_has_filled() {
    let (mut member, disk) = member_with_data(64).await;
    // The reserve grows with the data at the next measurement, and only the size of its file shows that.
    let reserve = member.data_dir.join("reserve");
    until("a reserve", || size_of(&reserve) > 15 * MIB).await;
    member.kill().await;
    disk.fill("filler");
    member.start();
    let client = member.client().await;
    put_until_refused(&mut member, "a-more").await;
    delete_and_compact(&client, "a").await;
    await_end_of_alarm(&client).await;
    member.process().await_log("wrote a snapshot").await;
    put(&client, "c", vec![7; VALUE_BYTES]).await;
    assert_eq!(count(&client, "b").await, 8);
}

/// The test leaves the data folder as a release without a disk space reserve did.
#[tokio::test]
async fn a_member_recovers_after_stopping_in_a_snapshot_that_did_not_fit() {
    let (mut member, disk) = member_with_data(40).await;
    member.kill().await;
    for unneeded in ["reserve", "wal/spare.tmp"] {
        fs::remove_file(member.data_dir.join(unneeded)).ok();
    }
    fs::write(member.data_dir.join("snap/own.tmp"), vec![1; 2 * MIB]).unwrap();
    let filler = disk.fill("filler");
    member.start();
    let client = member.client().await;
    assert_eq!(put_until_refused(&mut member, "a-more").await, 0);
    delete_and_compact(&client, "a").await;
    delete_and_compact(&client, "b").await;
    member.process().await_log("wrote a snapshot").await;
    fs::remove_file(filler).unwrap();
    await_end_of_alarm(&client).await;
}

/// Regression: the files that a repair had set aside left no disk space for the data that it fetched.
#[tokio::test]
async fn damaged_files_give_way_to_the_repair() {
    let mut cluster = Cluster::new(3, &[]);
    let _disk = SmallDisk::under(&mut cluster[0], 48).await;
    cluster.start_all().await;
    let client = cluster[0].client().await;
    put(&client, "marked", "easy to find").await;
    for number in 0..24 {
        put(&client, &format!("a{number}"), vec![7; VALUE_BYTES]).await;
    }
    cluster[0].stop().await;
    files::damage(&cluster[0].data_dir, "wal", "easy to find");
    let earlier = cluster[0].data_dir.join("damaged-1");
    fs::create_dir(&earlier).unwrap();
    fs::write(earlier.join("0000000000000001.wal"), vec![1; 4 * MIB]).unwrap();
    cluster[0].start().await_log("repair finished").await;
    assert_eq!(count(&cluster[0].client().await, "a").await, 24);
    until("the damaged files to go", || !earlier.exists()).await;
}
