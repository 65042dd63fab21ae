//! `quorate snapshot save`, `status` and `restore`. The flags are etcdctl's and etcdutl's.

mod bar;
mod report;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use quorate::backup::restore;
use quorate::backup::restore::{BackupError, BackupFile, Target};
use quorate::backup::save::{Age, StoppedMember, save};
use quorate::client::Error;
use quorate::flags::{Failure, List, founders};
use quorate_host::runtime::Tokio;
use quorate_log::url::Url;
use quorate_rt::Runtime;
use quorate_rt::task::unless;
use quorate_state::backup::restore::Plan;
use serde_json::{Value, json};

use self::bar::Bar;
use self::report::Format;
use crate::cli::connection::endpoints::{ADVICE, Endpoints};
use crate::cli::output::Output;
use crate::cli::process;

const DEFAULT_PEER_PORT: u16 = 2380;

#[derive(Args)]
pub struct Snapshot {
    #[command(subcommand)]
    action: Action,
    /// How `status` prints its answer
    #[arg(short, long, value_name = "FORMAT", default_value = "simple", global = true)]
    write_out: Format,
    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Action {
    /// Fetch a current backup from a member of Quorate or etcd, or make one from a stopped member's folder
    Save(Save),
    /// Check a backup, and print its hash, revision, keys and size
    Status(Source),
    /// Make the data folder of one member of a new cluster from a backup
    Restore(Restore),
}

#[derive(Args)]
struct Save {
    /// Where to put it. A file there is replaced once the backup is whole
    file: PathBuf,
    /// If no member has a quorum, save all that a survivor has, though it may lack the last writes
    #[arg(long)]
    allow_stale: bool,
    /// Save all that is in a stopped member's folder instead, though it may lack the last writes
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Where that member's log is, if it runs with --wal-dir
    #[arg(long, value_name = "DIR", requires = "data_dir")]
    wal_dir: Option<PathBuf>,
    #[command(flatten)]
    endpoints: Endpoints,
}

#[derive(Args)]
struct Source {
    /// A backup of Quorate, or a snapshot of etcd 3.4 or later
    file: PathBuf,
    /// Take a file without a matching SHA-256, such as one copied from a data folder
    #[arg(long)]
    skip_hash_check: bool,
}

#[derive(Args)]
struct Restore {
    #[command(flatten)]
    source: Source,
    /// The folder to make, or an empty one to fill [default: <name>.etcd]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Where the member will keep its log. It is only checked to be empty
    #[arg(long, value_name = "DIR")]
    wal_dir: Option<PathBuf>,
    /// This member's name
    #[arg(long, default_value = "default")]
    name: String,
    /// The members of the new cluster, as name=peer-url,... [default: this member alone]
    #[arg(long, value_name = "MEMBERS")]
    initial_cluster: Option<String>,
    /// Tells apart clusters that are restored from the same file on the same URLs
    #[arg(long, value_name = "TOKEN", default_value = "etcd-cluster")]
    initial_cluster_token: String,
    /// Where other members find this one [default: as in --initial-cluster, or http://localhost:2380]
    #[arg(long, value_name = "URLS")]
    initial_advertise_peer_urls: Option<List<Url>>,
    /// With 0, revisions go on from the backup's, which is safe only if nothing was written after it
    /// [default: skip all that the old cluster may have given out]
    #[arg(long, value_name = "COUNT")]
    bump_revision: Option<u64>,
    /// Compact all history. It goes with a --bump-revision above 0, which is then the least that is skipped
    #[arg(long)]
    mark_compacted: bool,
    /// Has no meaning here
    #[arg(long = "initial-memory-map-size", value_name = "BYTES")]
    _initial_memory_map_size: Option<u64>,
}

impl Snapshot {
    pub async fn run(self) -> Result<(), Failure> {
        let format = if self.output.json { Format::Json } else { self.write_out };
        let (json, text) = match self.action {
            Action::Save(save) => save.run().await?,
            Action::Status(source) => {
                let text = format.render(&source.read()?.status()?);
                (serde_json::from_str(&text).unwrap_or_default(), text)
            }
            Action::Restore(restore) => restore.run()?,
        };
        Ok(self.output.print(|| json, [text])?)
    }
}

impl Save {
    async fn run(self) -> Result<(Value, String), Failure> {
        // Read the folder before catching signals: until then a signal may end the process, with nothing to clean up.
        let stopped = self.data_dir.as_deref().map(|folder| StoppedMember::read(folder, self.wal_dir.as_deref()));
        let saving = async {
            let saved = match stopped {
                Some(member) => member?.save(&self.file, Bar::new("Saving")).await.map(|()| Age::MaybeStale),
                None => save(self.endpoints.builder().await?, &self.file, self.allow_stale, Bar::new("Saving")).await,
            };
            saved.map_err(|error| match error {
                BackupError::NotBegun(Error::Unavailable(_)) => Failure::from(format!("{error}; {ADVICE}")),
                error => error.into(),
            })
        };
        let limit = self.endpoints.command_timeout().unwrap_or(Duration::MAX);
        let outcome = unless(process::stop_signal()?, tokio::time::timeout(limit, saving)).await;
        let age = outcome
            .ok_or("interrupted; nothing was saved")?
            .map_err(|_| "--command-timeout passed; nothing was saved")??;
        if age == Age::MaybeStale {
            eprintln!("quorate: no quorum has confirmed this backup, so it lacks any write that missed that member");
        }
        let json = json!({ "file": self.file.to_string_lossy(), "current": age == Age::Current });
        Ok((json, format!("Snapshot saved at {}", self.file.display())))
    }
}

impl Source {
    fn read(&self) -> Result<BackupFile, Failure> {
        Ok(BackupFile::read(&self.file, self.skip_hash_check, Bar::new("Checking"))?)
    }
}

impl Restore {
    /// Restores the data folder. A signal kills it as a power cut would, and leaves a folder on which no member starts.
    fn run(self) -> Result<(Value, String), Failure> {
        let (plan, data_dir) = (self.plan()?, self.data_dir.unwrap_or_else(|| format!("{}.etcd", self.name).into()));
        process::catch_file_size_limit()?;
        self.wal_dir.iter().try_for_each(|folder| restore::check_empty(folder))?;
        let (target, member_id) = (Target::claim(&data_dir)?, plan.member_id);
        let cluster_id = self.source.read()?.restore(plan, target, Bar::new("Restoring"))?;
        let (member, cluster, folder) =
            (format!("{member_id:x}"), format!("{cluster_id:x}"), data_dir.to_string_lossy());
        let text = format!("Restored member {member} of cluster {cluster} in {folder}");
        Ok((json!({ "member": member, "cluster": cluster, "data_dir": folder }), text))
    }

    fn plan(&self) -> Result<Plan, String> {
        if self.mark_compacted != self.bump_revision.is_some_and(|bump| bump > 0) {
            return Err("--bump-revision and --mark-compacted need each other".to_owned());
        }
        let given = self.initial_advertise_peer_urls.as_deref().filter(|urls| !urls.is_empty());
        let default = [Url::http("localhost", DEFAULT_PEER_PORT)];
        let peer_urls: Vec<_> = given.unwrap_or(&default).iter().map(Url::to_string).collect();
        let members = founders::listed(self.initial_cluster.as_deref(), &self.name, &peer_urls)?;
        let advertised = given.map(|_| &peer_urls[..]);
        let (cluster, member) =
            founders::initial_cluster_with_member(members, &self.initial_cluster_token, &self.name, advertised)?;
        Ok(Plan {
            cluster,
            member_id: member.id(),
            name: self.name.clone(),
            revision_bump: self.bump_revision,
            wall_clock_ms: Tokio::wall_clock().as_millis() as u64,
        })
    }
}
