//! `quorate snapshot save`, `status` and `restore`.

pub(crate) mod inspect;
pub(crate) mod recovery;
pub(crate) mod stale;

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use quorate_state::methods::{HASH_KV, LEASE_GRANT, LEASE_REVOKE, MEMBER_ADD, PUT, RANGE};
use quorate_state::proto::etcd::{
    HashKvRequest, LeaseGrantRequest, LeaseRevokeRequest, MemberAddRequest, PutRequest, RangeRequest,
};
use serde_json::{Value, json};
use tonic::Code;

use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::files;
use crate::support::process::{Process, output_of, quorate};
use crate::support::requests::{assert_fails, get, key, pair, put};
use crate::support::wait::{eventually, until};

const LEASE: i64 = 7;
const LAST_REVISION: i64 = 5;

async fn fill(member: &Member) {
    let client = member.client().await;
    put(&client, "key", "old").await;
    put(&client, "key", "new").await;
    put(&client, "large", vec![7; 1_400_000]).await;
    client.call(LEASE_GRANT, LeaseGrantRequest { id: LEASE, ttl: 3600 }).await.unwrap();
    client.call(PUT, PutRequest { lease: LEASE, ..pair("leased", "") }).await.unwrap();
}

async fn member_and_backup() -> (Member, PathBuf) {
    let member = Member::start_sole(&[]).await;
    fill(&member).await;
    let file = member.save(&[]).await;
    (member, file)
}

fn snapshot(action: &str, file: &Path, flags: &[&str]) -> Command {
    let mut command = quorate();
    command.args(["snapshot", action]).arg(file).args(flags);
    command
}

async fn failure_of(mut command: Command) -> String {
    Process::spawn(&mut command).failure().await
}

fn names_in(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

async fn cluster_id(member: &Member) -> u64 {
    member.status().await.header.unwrap().cluster_id
}

#[tokio::test]
async fn a_backup_is_private_and_its_status_is_the_member_s() {
    let (member, file) = member_and_backup().await;
    assert_eq!(mode(&file), 0o600);
    assert_eq!(names_in(file.parent().unwrap()), ["backup.db", "data"]);
    let hash = member.client().await.call(HASH_KV, HashKvRequest::default()).await.unwrap().hash;
    let mut status = Process::spawn(&mut snapshot("status", &file, &["-w", "json"]));
    assert!(status.exit().await.success());
    let size = file.metadata().unwrap().len();
    let expected = json!({"hash": hash, "revision": LAST_REVISION, "totalKey": 3, "totalSize": size});
    assert_eq!(serde_json::from_str::<Value>(&status.stdout()).unwrap(), expected);
    assert_eq!(status.stderr(), "", "a progress bar is only for a terminal");
    assert_eq!(output_of(&mut snapshot("status", &file, &[])).await, format!("{hash:x}, 5, 3, 1.4 MB\n"));
}

#[tokio::test]
async fn an_interrupted_save_keeps_the_previous_backup() {
    let (mut member, file) = member_and_backup().await;
    let (before, folder) = (fs::read(&file).unwrap(), file.parent().unwrap());
    let endpoints = format!("--endpoints={}", member.client_port.url());
    member.pause();
    let mut save = Process::spawn(&mut snapshot("save", &file, &[&endpoints, "--dial-timeout=60s"]));
    until("the temporary file", || names_in(folder).len() == 3).await;
    save.signal(libc::SIGTERM);
    assert_mentions(&save.failure().await, &["nothing was saved"]);
    let impatient = snapshot("save", &file, &[&endpoints, "--dial-timeout=60s", "--command-timeout=50ms"]);
    assert_mentions(&failure_of(impatient).await, &["--command-timeout"]);
    assert_eq!(names_in(folder), ["backup.db", "data"]);
    assert!(fs::read(&file).unwrap() == before);
}

#[tokio::test]
async fn the_last_member_of_a_cluster_gives_a_backup() {
    let mut cluster = Cluster::start(3, &[]).await;
    fill(&cluster[2]).await;
    cluster[0].kill().await;
    cluster[1].kill().await;
    let endpoints: Vec<_> = cluster.iter().map(|member| member.client_port.url().to_string()).collect();
    let (file, endpoints) = (cluster[2].data_dir.with_file_name("backup.db"), endpoints.join(","));
    let save = || snapshot("save", &file, &["--dial-timeout=60s", "--allow-stale", "--endpoints", &endpoints]);
    output_of(&mut save()).await;
    assert_mentions(&output_of(&mut snapshot("status", &file, &[])).await, &[", 5, 3, 1.4 MB"]);

    cluster[2].kill().await;
    assert_mentions(&failure_of(save()).await, &["nothing was saved", "cannot reach", "--endpoints"]);
}

#[tokio::test]
async fn members_restored_apart_form_a_cluster_that_can_grow() {
    let (old, file) = member_and_backup().await;
    let mut cluster = Cluster::start_from(&file, 3, &[]).await;
    assert_ne!(cluster_id(&cluster[0]).await, cluster_id(&old).await);
    let client = cluster[1].client().await;
    let past = client.call(RANGE, RangeRequest { revision: 2, ..key("key") }).await.unwrap();
    assert_eq!(past.kvs[0].value, "old");
    client.call(LEASE_REVOKE, LeaseRevokeRequest { id: LEASE }).await.unwrap();
    assert_eq!(get(&client, "leased").await, None);

    cluster.kill_all().await;
    cluster.start_all().await;
    cluster.assert_members_agree().await;

    let mut added = Member::sole(&["--initial-cluster-state=existing"]);
    added.name = "added".to_owned();
    added.founders = format!("{},added={}", cluster[0].founders, added.peer_port.url());
    let request = MemberAddRequest { peer_ur_ls: vec![added.peer_port.url().to_string()], is_learner: false };
    eventually("the member to be added", async || {
        cluster[0].client().await.call(MEMBER_ADD, request.clone()).await.ok()
    })
    .await;
    added.start();
    let client = added.client().await;
    assert_eq!(get(&client, "large").await.unwrap().len(), 1_400_000);
    assert_eq!(get(&client, "leased").await, None);
}

#[tokio::test]
async fn an_old_member_cannot_return_though_names_and_urls_are_the_same() {
    let mut cluster = Cluster::start(3, &[]).await;
    fill(&cluster[0]).await;
    let file = cluster[0].save(&[]).await;
    put(&cluster[2].client().await, "key", "after the backup").await;
    cluster.kill_all().await;
    for member in &mut cluster[..2] {
        fs::remove_dir_all(&member.data_dir).unwrap();
        member.restore(&file, &[]).await;
    }
    cluster.iter_mut().for_each(|member| _ = member.start());
    assert_eq!(get(&cluster[0].client().await, "key").await.unwrap(), "new");
    cluster[2].process().await_log("cluster ID mismatch").await;

    // Once the third member is restored too, it joins the others.
    put(&cluster[1].client().await, "key", "after the restore").await;
    cluster[2].kill().await;
    fs::remove_dir_all(&cluster[2].data_dir).unwrap();
    cluster[2].restore(&file, &[]).await;
    cluster[2].start();
    assert_eq!(get(&cluster[2].client().await, "key").await.unwrap(), "after the restore");
}

#[tokio::test]
async fn a_bump_moves_the_revision_on_and_compacts_all_before_it() {
    let (_old, file) = member_and_backup().await;
    for alone in ["--bump-revision=1000", "--mark-compacted"] {
        assert_mentions(&failure_of(Member::sole(&[]).restore_command(&file, &[alone])).await, &["need each other"]);
    }
    let flags = ["--bump-revision=1000", "--mark-compacted", "--initial-memory-map-size=1"];
    let cluster = Cluster::start_from(&file, 1, &flags).await;
    let client = cluster[0].client().await;
    let now = client.call(RANGE, key("key")).await.unwrap();
    let revision = now.header.unwrap().revision;
    assert!(now.kvs[0].mod_revision == 3 && revision >= LAST_REVISION + 1000);
    let past = client.call(RANGE, RangeRequest { revision: LAST_REVISION, ..key("key") }).await;
    assert_fails(past, Code::OutOfRange, "etcdserver: mvcc: required revision has been compacted");
    assert_eq!(put(&client, "key", "newer").await, revision + 1);
}

#[tokio::test]
async fn a_snapshot_from_a_data_folder_needs_the_flag() {
    let (_old, file) = member_and_backup().await;
    let first = Member::sole(&[]);
    first.restore(&file, &[]).await;
    let bare = first.data_dir.join("snap/0000000000000001.snap");
    assert_mentions(&failure_of(snapshot("status", &bare, &[])).await, &["--skip-hash-check"]);
    let cluster = Cluster::start_from(&bare, 1, &["--skip-hash-check"]).await;
    assert_eq!(get(&cluster[0].client().await, "key").await.unwrap(), "new");
}

#[tokio::test]
async fn a_bad_file_is_refused_with_the_cause_and_leaves_nothing() {
    let (_old, file) = member_and_backup().await;
    let (sound, mut target) = (fs::read(&file).unwrap(), Member::sole(&[]));
    let home = target.data_dir.parent().unwrap().to_owned();
    target.data_dir = home.join("new/parents/data");
    let mut flipped = sound.clone();
    flipped[sound.len() / 2] ^= 1;
    for (bytes, flags, cause) in [
        (&sound[..0], &[][..], "it is empty"),
        (b"some text", &[], "no snapshot of Quorate or etcd"),
        (&sound[..sound.len() - 1], &[], "cut short"),
        (&sound[..sound.len() - 512], &[], "SHA-256 does not match"),
        (&sound[..sound.len() / 2], &["--skip-hash-check"], "ends too early"),
        (&flipped, &[], "SHA-256 does not match"),
        (&flipped, &["--skip-hash-check"], "checksum does not match"),
    ] {
        fs::write(&file, bytes).unwrap();
        for command in [target.restore_command(&file, flags), snapshot("status", &file, flags)] {
            assert_mentions(&failure_of(command).await, &["backup.db", cause]);
        }
        assert_eq!(names_in(&home), [""; 0]);
    }
    assert_mentions(&failure_of(target.restore_command(&home, &[])).await, &["not a regular file"]);
}

#[tokio::test]
async fn a_failed_write_leaves_nothing() {
    let (_old, file) = member_and_backup().await;
    let mut target = Member::sole(&[]);
    let home = target.data_dir.parent().unwrap().to_owned();
    for data_dir in [home.join("new/parents/data"), home.clone()] {
        target.data_dir = data_dir;
        let mut command = target.restore_command(&file, &[]);
        let limit = || {
            // SAFETY: the pointer is to a whole `rlimit` that outlives the call.
            let status =
                unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: 9999, rlim_max: 9999 }) };
            if status == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
        };
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(limit) };
        assert_mentions(&failure_of(command).await, &["cannot write", "too large"]);
        assert_eq!(names_in(&home), [""; 0]);
    }
}

#[tokio::test]
async fn only_a_new_or_empty_folder_is_filled() {
    let (_old, file) = member_and_backup().await;
    let new = Member::sole(&[]);
    new.restore(&file, &[]).await;
    let paths = ["", "snap", "snap/0000000000000001.snap", "member.0", "member.1"];
    assert_eq!(paths.map(|path| mode(&new.data_dir.join(path))), [0o700, 0o700, 0o600, 0o600, 0o600]);
    assert_eq!(names_in(new.data_dir.parent().unwrap()), ["data"]);

    let (before, mut mounted) = (files::contents(&new.data_dir), Member::sole(&[]));
    let used_wal_dir = format!("--wal-dir={}", new.data_dir.display());
    for command in [new.restore_command(&file, &[]), mounted.restore_command(&file, &[&used_wal_dir])] {
        assert_mentions(&failure_of(command).await, &["not empty"]);
    }
    assert!(files::contents(&new.data_dir) == before);

    // The data folder may be a mount point, so it must keep its inode. A killed restore has left a file in it.
    let wal_dir = mounted.data_dir.with_file_name("wal");
    let folders = ["lost+found", "restore.tmp/snap"].map(|name| mounted.data_dir.join(name));
    folders.iter().chain([&wal_dir.join("lost+found")]).for_each(|folder| fs::create_dir_all(folder).unwrap());
    fs::write(folders[1].join("0000000000000001.snap"), "half").unwrap();
    let (inode, wal_dir) = (mounted.data_dir.metadata().unwrap().ino(), format!("--wal-dir={}", wal_dir.display()));
    mounted.restore(&file, &[&wal_dir]).await;
    assert_eq!(names_in(&mounted.data_dir), ["lost+found", "member.0", "member.1", "snap"]);
    assert_eq!(mounted.data_dir.metadata().unwrap().ino(), inode);
    mounted.flags.push(wal_dir);
    mounted.start();
    assert_eq!(get(&mounted.client().await, "key").await.unwrap(), "new");
}

/// Kubernetes' own guide restores a snapshot this way.
#[tokio::test]
async fn a_restore_with_no_flags_serves_a_member_of_any_name_and_address() {
    let ((_old, file), mut member) = (member_and_backup().await, Member::sole(&[]));
    output_of(snapshot("restore", &file, &["--data-dir"]).arg(&member.data_dir)).await;
    for _ in 0..2 {
        member.start().await_log("etcdctl member update").await;
        assert_eq!(get(&member.client().await, "key").await.unwrap(), "new");
        member.stop().await;
    }
}

#[tokio::test]
async fn a_restored_member_keeps_out_of_etcds_log() {
    let ((_old, file), mut member) = (member_and_backup().await, Member::sole(&[]));
    member.restore(&file, &[]).await;
    let wal = member.data_dir.with_file_name("etcd-wal");
    fs::create_dir(&wal).unwrap();
    fs::write(wal.join("0000000000000000-0000000000000000.wal"), "the way back").unwrap();
    member.flags.push(format!("--wal-dir={}", wal.display()));
    assert_mentions(&member.start().failure().await, &["or etcd's", "--wal-dir"]);
    assert_eq!(files::contents(&wal).len(), 1);
}
