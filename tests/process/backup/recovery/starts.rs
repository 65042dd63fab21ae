//! Regression tests for starts that split a cluster, or founded an empty one.

use std::fs;
use std::time::Duration;

use super::{FORCE, add_voter, voters};
use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::process::{Process, quorate};
use crate::support::requests::{get, put};
use crate::support::wait::in_time;

/// Regression: left in the unit file, `--force-new-cluster` split the cluster at the next restart, and both halves
/// accepted writes.
#[tokio::test]
async fn the_flag_acts_once_and_again_after_a_start_without_it() {
    let mut cluster = Cluster::start(2, &[]).await;
    cluster.kill_all().await;
    let survivor = &mut cluster[0];
    survivor.flags.push(FORCE.to_owned());
    survivor.start();
    let mut added = add_voter(survivor, "added").await;
    for _ in 0..2 {
        survivor.kill().await;
        survivor.start();
        assert_eq!(voters(survivor).await, 2);
        assert_mentions(&survivor.process().stderr(), &["is ignored", "start once without it"]);
    }

    added.kill().await;
    survivor.kill().await;
    survivor.flags.pop();
    survivor.start().await_log("has started").await;
    survivor.kill().await;
    survivor.flags.push(FORCE.to_owned());
    survivor.start();
    assert_eq!(voters(survivor).await, 1);
}

/// Regression: the member took the half-restored folder for a new one, and served an empty store with auth off.
#[tokio::test]
async fn no_member_starts_on_a_restore_that_was_killed() {
    let old = Member::start_sole(&[]).await;
    let client = old.client().await;
    for index in 0..8 {
        put(&client, &format!("key{index}"), vec![7; 1_400_000]).await;
    }
    let file = old.save(&[]).await;
    for (signal, exists, has_wal_dir) in
        [(libc::SIGKILL, false, false), (libc::SIGKILL, true, true), (libc::SIGTERM, false, true)]
    {
        let mut member = Member::sole(&[]);
        let home = member.data_dir.parent().unwrap().to_owned();
        let wal_dir = format!("--wal-dir={}", member.data_dir.join("log").display());
        let flags = Vec::from_iter(has_wal_dir.then_some(&wal_dir[..]));
        member.flags.extend(flags.iter().map(ToString::to_string));
        // Retry, since a restore may finish before the signal arrives.
        loop {
            exists.then(|| fs::create_dir(&member.data_dir).unwrap());
            let mut restore = Process::spawn(&mut member.restore_command(&file, &flags));
            let has_begun = || ["data/restore.tmp", "data.restore.tmp"].iter().any(|name| home.join(name).exists());
            let is_whole = || home.join("data/member.0").exists();
            in_time("the restore to begin", async {
                while !has_begun() && !is_whole() {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            })
            .await;
            // SAFETY: no memory is involved. The child is not reaped, so the id is still its own.
            unsafe { libc::kill(restore.id() as libc::pid_t, signal) };
            restore.exit().await;
            if !is_whole() {
                break;
            }
            fs::remove_dir_all(&member.data_dir).unwrap();
        }
        assert_mentions(&member.start().failure().await, &["never finished", "snapshot restore"]);

        // The start is also refused with the snapshot folder in place, and after another restore that fails.
        fs::create_dir_all(member.data_dir.join("snap")).unwrap();
        Process::spawn(&mut member.restore_command(&home.join("no such file"), &flags)).failure().await;
        assert_mentions(&member.start().failure().await, &["never finished"]);

        member.restore(&file, &flags).await;
        member.start();
        assert!(get(&member.client().await, "key7").await.is_some());
    }
}

/// Regression: `--data-dir` was ignored with a warning, and the member founded an empty cluster in another folder.
#[tokio::test]
async fn a_data_folder_beside_a_configuration_file_is_used_or_refused() {
    let mut member = Member::start_sole(&[]).await;
    put(&member.client().await, "key", "value").await;
    member.stop().await;
    let (data_dir, home) = (member.data_dir.clone(), member.data_dir.parent().unwrap().to_owned());
    let (client_url, peer_url) = (member.client_port.url(), member.peer_port.url());
    let command = |more: &str| {
        let settings = format!("name: m0\nlisten-client-urls: {client_url}\nlisten-peer-urls: {peer_url}\n{more}");
        fs::write(home.join("member.yml"), settings).unwrap();
        let mut command = quorate();
        command.current_dir(&home).args(["--config-file=member.yml", "--data-dir"]).arg(&data_dir);
        command
    };
    member.start_with(command(""));
    assert_eq!(get(&member.client().await, "key").await.unwrap(), "value");
    member.stop().await;
    assert_mentions(&member.start_with(command("data-dir: other")).failure().await, &["holds a member's data"]);
    assert!(!home.join("other").exists() && !home.join("m0.etcd").exists());
}

/// Regression: the restored folder had not seen `--force-new-cluster`, so its member left the two restored with it.
#[tokio::test]
async fn a_flag_left_in_place_does_not_split_a_restored_cluster() {
    let source = Member::start_sole(&[]).await;
    let (file, mut cluster) = (source.save(&[]).await, Cluster::new(3, &[]));
    for member in cluster.iter() {
        member.restore(&file, &[]).await;
    }
    cluster[0].flags.push("--force-new-cluster".to_owned());
    cluster.start_all().await;
    put(&cluster[0].client().await, "key", "one cluster").await;
    assert_eq!(get(&cluster[2].client().await, "key").await.unwrap(), "one cluster");
}
