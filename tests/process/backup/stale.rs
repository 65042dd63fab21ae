//! A backup is either current or fails, unless a flag asks for the possibly stale data of a survivor.

use std::fs;
use std::path::{Path, PathBuf};

use quorate_state::methods::{ALARM, SNAPSHOT};
use quorate_state::proto::etcd::alarm_request::AlarmAction;
use quorate_state::proto::etcd::{AlarmRequest, AlarmType, SnapshotRequest};
use serde_json::Value;
use tempfile::TempDir;
use tonic::Code;

use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::files;
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth};
use crate::support::process::{Process, output_of, quorate};
use crate::support::requests::put;

struct Backup {
    file: PathBuf,
    _folder: TempDir,
}

impl Backup {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        Self { file: folder.path().join("backup.db"), _folder: folder }
    }

    fn start_saving(&self, flags: &[&str]) -> Process {
        Process::spawn(quorate().args(["snapshot", "save", "--dial-timeout=60s"]).arg(&self.file).args(flags))
    }

    /// Saves a backup, and returns its `snapshot status` as JSON.
    async fn save(&self, flags: &[&str]) -> Value {
        assert!(self.start_saving(flags).exit().await.success());
        serde_json::from_str(&output_of(quorate().args(["snapshot", "status", "-w=json"]).arg(&self.file)).await)
            .unwrap()
    }

    async fn refusal(&self, flags: &[&str]) -> String {
        let before = fs::read(&self.file).ok();
        let reason = self.start_saving(flags).failure().await;
        assert!(fs::read(&self.file).ok() == before, "the earlier backup was replaced");
        reason
    }
}

fn endpoints<'a>(members: impl IntoIterator<Item = &'a Member>) -> String {
    let urls: Vec<_> = members.into_iter().map(|member| member.client_port.url().to_string()).collect();
    format!("--endpoints={}", urls.join(","))
}

fn data_dir(folder: &Path) -> String {
    format!("--data-dir={}", folder.display())
}

/// Requests a snapshot with the one call that etcdctl makes, and returns the code of the refusal.
async fn refusal_of_a_backup(member: &Member) -> Code {
    let request = futures_util::stream::iter([SnapshotRequest {}]);
    async { member.connect().await.stream(SNAPSHOT, request).await?.message().await }.await.unwrap_err().code()
}

/// Regression: a member without a quorum sent what it had, so a nightly job replaced a good backup with a stale one.
#[tokio::test]
async fn a_member_that_is_cut_off_gives_no_backup_and_the_next_endpoint_is_tried() {
    let (mut cluster, backup) = (Cluster::start(3, &[]).await, Backup::new());
    let revision = put(&cluster[0].client().await, "key", "value").await;
    assert_eq!(backup.save(&[&endpoints([&cluster[0]])]).await["revision"], revision);
    cluster[1].kill().await;
    cluster[2].kill().await;
    assert_mentions(&backup.refusal(&[&endpoints(cluster.iter())]).await, &["nothing was saved", "--allow-stale"]);
    assert_eq!(refusal_of_a_backup(&cluster[0]).await, Code::FailedPrecondition);

    let current = Member::start_sole(&[]).await;
    assert_eq!(backup.save(&[&endpoints([&cluster[0], &current])]).await["revision"], 1);
}

#[tokio::test]
async fn no_backup_comes_from_a_member_that_corrupt_names() {
    let (mut cluster, backup) = (Cluster::start(3, &[]).await, Backup::new());
    let (client, named) = (cluster[1].client().await, cluster[0].status().await.header.unwrap().member_id);
    let revision = put(&client, "key", "value").await;
    let (action, alarm) = (AlarmAction::Activate.into(), AlarmType::Corrupt.into());
    client.call(ALARM, AlarmRequest { action, member_id: named, alarm }).await.unwrap();
    assert_mentions(&backup.refusal(&[&endpoints([&cluster[0]])]).await, &["corrupt"]);
    assert_mentions(&backup.refusal(&[&endpoints([&cluster[0]]), "--allow-stale"]).await, &["CORRUPT"]);
    assert_eq!(refusal_of_a_backup(&cluster[0]).await, Code::DataLoss);
    assert_eq!(backup.save(&[&endpoints(cluster.iter())]).await["revision"], revision);
    cluster[0].stop().await;
    assert_mentions(&backup.refusal(&[&data_dir(&cluster[0].data_dir)]).await, &["CORRUPT"]);

    client.call(ALARM, AlarmRequest { action, member_id: 0, alarm }).await.unwrap();
    assert_mentions(&backup.refusal(&[&endpoints(&cluster[1..])]).await, &["corrupt"]);
}

/// A member that restarts without a quorum has applied nothing, not even the entry that enables auth.
#[tokio::test]
async fn a_restarted_survivor_gives_its_whole_log_and_only_to_root() {
    let (mut cluster, backup) = (Cluster::start(3, &[CHEAP_HASHES]).await, Backup::new());
    let client = cluster[0].client().await;
    add_user(&client, "nobody", &[]).await;
    let revision = put(&enable_auth(&client).await, "key", "value").await;
    cluster.kill_all().await;
    cluster[0].start();
    cluster[0].connect().await;
    let all = endpoints(cluster.iter());
    assert_mentions(&backup.refusal(&[&all, "--allow-stale", "--user=root:guess"]).await, &["authentication failed"]);
    let nobody = [&all, "--allow-stale", "--user=nobody:nobody-sesame"];
    assert_mentions(&backup.refusal(&nobody).await, &["permission denied"]);
    assert_mentions(&backup.refusal(&[&all, "--allow-stale"]).await, &["user name is empty"]);
    assert_eq!(backup.save(&[&all, "--allow-stale", "--user=root:root-sesame"]).await["revision"], revision);
}

#[tokio::test]
async fn a_stopped_members_folder_gives_its_whole_log() {
    let (log, backup) = (TempDir::new().unwrap(), Backup::new());
    let wal_dir = format!("--wal-dir={}", log.path().display());
    let mut member = Member::start_sole(&[&wal_dir]).await;
    let (client, folder) = (member.client().await, data_dir(&member.data_dir));
    put(&client, "marked", "easy to find").await;
    let revision = put(&client, "key", "value").await;
    assert_mentions(&backup.refusal(&[&folder, &wal_dir]).await, &["a member is running on it"]);
    member.kill().await;
    assert_mentions(&backup.refusal(&[&folder]).await, &["--wal-dir"]);
    assert_eq!(backup.save(&[&folder, &wal_dir]).await["revision"], revision);
    files::damage(log.path(), "wal", "easy to find");
    assert_mentions(&backup.refusal(&[&folder, &wal_dir]).await, &["is damaged at offset"]);
}

#[tokio::test]
async fn a_stopped_folder_of_format_1_gives_its_whole_log() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1");
    let expected: Value = serde_json::from_slice(&fs::read(fixture.join("inspect.json")).unwrap()).unwrap();
    let saved = Backup::new().save(&[&data_dir(&fixture.join("data"))]).await;
    assert_eq!([&saved["revision"], &saved["hash"]], [&expected["revision"], &expected["hash"]]);
}

#[tokio::test]
async fn a_founder_that_never_met_the_others_has_nothing_to_give() {
    let (mut cluster, backup) = (Cluster::new(3, &[]), Backup::new());
    cluster[0].start();
    cluster[0].connect().await;
    assert_mentions(&backup.refusal(&[&endpoints([&cluster[0]]), "--allow-stale"]).await, &["never had any"]);
}
