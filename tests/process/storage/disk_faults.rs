//! A disk that fills up, or gives back other bytes than it was given.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use quorate_state::methods::RANGE;

use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::connection::Connection;
use crate::support::files;
use crate::support::requests::{get, key, put};
use crate::support::wait::eventually;
use crate::support::writers::Writers;

const MARKER: &str = "a value that is easy to find in a file";
const NO_SNAPSHOTS: &[&str] = &[];
const SNAPSHOTS: &[&str] = &["--snapshot-count", "10"];

#[tokio::test]
async fn a_full_disk_stops_the_member_and_loses_nothing() {
    // The file size limit allows the first two WAL segments, but not the third.
    const FILE_BYTES_MAX: libc::rlim_t = 300 << 10;
    let mut member = Member::sole(&[]);
    let mut command = member.command();
    let limit_file_size = || {
        let limit = libc::rlimit { rlim_cur: FILE_BYTES_MAX, rlim_max: FILE_BYTES_MAX };
        // SAFETY: the pointer is to a live value of the right type.
        let refused = unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) } != 0;
        if refused { Err(std::io::Error::last_os_error()) } else { Ok(()) }
    };
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(limit_file_size) };
    member.start_with(command);

    let writers = Writers::start([&member]);
    let reason = member.process().failure().await;
    assert_mentions(&reason, &["cannot write \"wal/", "free some space and start the member again"]);
    let ledger = writers.finish().await;

    member.start();
    ledger.assert_kept_by(&member).await;
    put(&member.client().await, "room", "again").await;
}

/// Writes the marker, stops the member, and flips a bit of the marker in a file with that extension.
async fn write_and_damage(member: &mut Member, extension: &str) -> (PathBuf, usize) {
    let client = member.client().await;
    put(&client, "marked", MARKER).await;
    for number in 0..20 {
        put(&client, "later", number.to_string()).await;
    }
    if extension == "snap" {
        member.process().await_log("wrote a snapshot").await;
    }
    member.stop().await;
    files::damage(&member.data_dir, extension, MARKER)
}

#[track_caller]
fn assert_locates(message: &str, file: &Path, flipped_at: usize) {
    let (_, rest) = message.split_once(&format!("{} is damaged at offset ", file.display())).expect(message);
    let offset: usize = rest.split(':').next().unwrap().parse().unwrap();
    assert!((offset..offset + 512).contains(&flipped_at), "{offset} is not the record that holds {flipped_at}");
}

/// Reads the marker if the member serves, and asserts that it is intact. A snapshot's values are checked when they are
/// first read, so a member may start before it finds the damage.
async fn read_marker_if_served(member: &Member) {
    if let Ok(client) = Connection::open(&member.client_port.url()).await
        && let Ok(response) = client.call(RANGE, key("marked")).await
    {
        assert_eq!(response.kvs[0].value, MARKER, "a damaged value was served");
    }
}

async fn sole_member_gives_up(flags: &[&str], extension: &str) {
    let mut member = Member::start_sole(flags).await;
    let (file, flipped_at) = write_and_damage(&mut member, extension).await;
    let before = files::contents(&member.data_dir);

    // With the default snapshot count, no new snapshot begins before the damage is found.
    member.flags.clear();
    member.start();
    eventually("the member to give up", async || {
        read_marker_if_served(&member).await;
        (!member.is_running()).then_some(())
    })
    .await;
    let reason = member.process().failure().await;
    assert_locates(&reason, &file, flipped_at);
    assert_mentions(&reason, &["left as they are", "snapshot restore"]);

    let after = files::contents(&member.data_dir);
    let is_data = |path: &Path| path.extension().is_some_and(|extension| extension == "wal" || extension == "snap");
    for (path, bytes) in before.iter().filter(|(path, _)| is_data(path)) {
        assert!(after.get(path) == Some(bytes), "{path:?} was changed or moved");
    }
}

async fn member_repairs_itself(flags: &[&str], extension: &str) {
    let mut cluster = Cluster::start(3, flags).await;
    let (file, flipped_at) = write_and_damage(&mut cluster[0], extension).await;
    let damaged = files::contents(&cluster[0].data_dir).remove(&file).unwrap();

    cluster[0].start();
    eventually("the repair to finish", async || {
        read_marker_if_served(&cluster[0]).await;
        cluster[0].process().stderr().contains("repair finished").then_some(())
    })
    .await;
    assert_locates(&cluster[0].process().stderr(), &file, flipped_at);
    assert_eq!(get(&cluster[0].client().await, "marked").await.unwrap(), MARKER);
    cluster.assert_members_agree().await;

    // The repaired member must vote again, or the two remaining members could elect no leader.
    let leader = cluster.leader().await;
    cluster[leader.max(1)].kill().await;
    put(&cluster[0].client().await, "voted", "again").await;

    cluster[0].stop().await;
    let set_aside = |(path, bytes): (PathBuf, _)| path.to_string_lossy().starts_with("damaged-") && bytes == damaged;
    assert!(files::contents(&cluster[0].data_dir).into_iter().any(set_aside), "the damaged file was not kept");
}

#[tokio::test]
async fn a_sole_member_with_a_damaged_wal_names_the_place_and_exits() {
    sole_member_gives_up(NO_SNAPSHOTS, "wal").await;
}

#[tokio::test]
async fn a_sole_member_with_a_damaged_snapshot_names_the_place_and_exits() {
    sole_member_gives_up(SNAPSHOTS, "snap").await;
}

#[tokio::test]
async fn a_member_with_a_damaged_wal_repairs_itself() {
    member_repairs_itself(NO_SNAPSHOTS, "wal").await;
}

#[tokio::test]
async fn a_member_with_a_damaged_snapshot_repairs_itself() {
    member_repairs_itself(SNAPSHOTS, "snap").await;
}
