//! A WAL that is kept outside the data folder.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::files;
use crate::support::requests::{get, put};

fn flag(folder: &Path) -> String {
    format!("--wal-dir={}", folder.display())
}

#[tokio::test]
async fn a_wrong_folder_is_refused_and_the_log_can_be_moved() {
    let mut member = Member::start_sole(&[]).await;
    put(&member.client().await, "key", "value").await;
    member.stop().await;
    let (wal, before) = (TempDir::new().unwrap(), files::contents(&member.data_dir));
    fs::create_dir(wal.path().join("lost+found")).unwrap();
    member.flags.push(flag(wal.path()));
    assert_mentions(&member.start().failure().await, &["its log is not where it is looked for", "--wal-dir"]);
    assert_eq!(files::contents(&member.data_dir), before);

    for file in fs::read_dir(member.data_dir.join("wal")).unwrap().map(Result::unwrap) {
        fs::rename(file.path(), wal.path().join(file.file_name())).unwrap();
    }
    member.start();
    assert_eq!(get(&member.client().await, "key").await.unwrap(), "value");

    let mut other = Member::sole(&[&flag(wal.path())]);
    assert_mentions(&other.start().failure().await, &["another process is using it", "--wal-dir"]);
    member.stop().await;
    let before = files::contents(wal.path());
    assert_mentions(&other.start().failure().await, &["holds another member's", "--wal-dir"]);
    assert_eq!(files::contents(wal.path()), before);
}

#[tokio::test]
async fn a_damaged_or_lost_log_is_fetched_again() {
    let (mut cluster, wal) = (Cluster::new(3, &[]), TempDir::new().unwrap());
    cluster[0].flags.push(flag(wal.path()));
    cluster.start_all().await;
    put(&cluster[0].client().await, "key", "marker").await;
    cluster[0].stop().await;
    files::damage(wal.path(), "wal", "marker");
    cluster[0].start().await_log("repair finished").await;

    cluster[0].stop().await;
    fs::remove_dir_all(wal.path()).unwrap();
    let reason = cluster[0].start().failure().await;
    fs::write(wal.path().join(reason.split(' ').find(|word| word.ends_with(".owner")).unwrap()), "").unwrap();
    cluster[0].start().await_log("repair finished").await;
    cluster.assert_members_agree().await;
}

#[tokio::test]
async fn the_log_may_lie_where_etcd_would_keep_it() {
    let mut member = Member::sole(&[]);
    member.flags.push(flag(&member.data_dir.join("member/wal")));
    member.start();
    assert_eq!(put(&member.client().await, "key", "value").await, 2);
}
