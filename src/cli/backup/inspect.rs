//! `quorate inspect`.

use std::path::PathBuf;

use clap::Args;
use quorate::backup::folder_files::FolderFiles;
use quorate::flags::Failure;
use quorate_engine::check_may_start;
use quorate_engine::fault::Fault;
use quorate_state::backup::inspection::{Inspection, UnusableFolder, inspect};
use quorate_state::proto::etcd::AlarmType;
use quorate_state::{Revision, Store};
use serde_json::{Value, json};

use crate::cli::output::{Output, table};

#[derive(Args)]
pub struct Inspect {
    /// The member's data folder. Nothing in it is changed
    #[arg(value_name = "DIR")]
    data_dir: PathBuf,
    /// Where its log is, if it runs with --wal-dir
    #[arg(long, value_name = "DIR")]
    wal_dir: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

type Facts = Vec<(&'static str, Value)>;

impl Inspect {
    pub fn run(self) -> Result<(), Failure> {
        let folder = &self.data_dir;
        let folder_files =
            FolderFiles::of(folder, self.wal_dir.as_deref()).map_err(|error| format!("{folder:?}: {error}"))?;
        let inspection = inspect(&folder_files.files).map_err(|unfit| match unfit {
            UnusableFolder::Damaged(_) => format!(
                "{folder:?}: {unfit}; a member with peers fetches its data again when it starts, \
                 and a sole one needs `quorate snapshot restore`"
            ),
            _ => format!("{folder:?}: {unfit}"),
        })?;
        let mut facts = facts_of_files(&inspection);
        facts.extend(inspection.store.as_ref().map(facts_of_state).transpose()?.into_iter().flatten());

        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let mut lines = table(facts.iter().map(|(name, value)| match value {
            Value::Array(items) if items.is_empty() => [name.replace('_', " "), "none".to_owned()],
            Value::Array(items) => [name.replace('_', " "), items.iter().map(text).collect::<Vec<_>>().join(", ")],
            Value::Null => [name.replace('_', " "), "none".to_owned()],
            value => [name.replace('_', " "), text(value)],
        }));
        let standing = match inspection.lost_key {
            Some(damage) => Err(Fault::IdentityLost(damage)),
            None => check_may_start(&inspection.record),
        };
        let is_whole = standing.is_ok() && !inspection.record.is_older_copy();
        lines.extend(is_whole.then(|| "\nAll that the member needs is sound.".to_owned()));
        self.output.print(|| facts.into_iter().collect(), lines)?;
        Ok(standing.map_err(|fault| format!("{folder:?}: {fault}"))?)
    }
}

fn facts_of_files(
    Inspection { record, snapshot, log: (first, last), segments, minor_damage, .. }: &Inspection,
) -> Facts {
    let members = record.membership.iter().flat_map(|membership| &membership.members);
    let members = members.map(|member| format!("{:x} at {}", member.id(), member.peer_urls.join(" ")));
    vec![
        ("format", json!(record.format())),
        ("state_machine", json!(if record.machine.is_empty() { "quorate" } else { &record.machine })),
        ("name", json!(record.name)),
        ("member_id", json!(format!("{:x}", record.member_id()))),
        ("cluster_id", json!(format!("{:x}", record.cluster_id))),
        ("members", members.collect()),
        ("term", json!(record.vote.unwrap_or_default().term)),
        ("snapshot_index", json!(snapshot.map(|(last, _)| last.index))),
        ("snapshot_bytes", json!(snapshot.map(|(_, bytes)| bytes))),
        ("log_segments", json!(segments)),
        ("first_index", json!(first.map(|first| first.0))),
        ("last_index", json!(last.map(|last| last.index))),
        ("blemishes", json!(minor_damage)),
    ]
}

fn facts_of_state(store: &Store) -> Result<Facts, Failure> {
    let (view, znodes, alarms) = (store.view(), store.znodes(), store.alarms().list(AlarmType::None));
    Ok(vec![
        ("revision", json!(view.revision())),
        ("compacted", json!(view.compacted().max(Revision(0)))),
        ("keys", json!(view.key_count()?)),
        ("hash", json!(view.hash(Revision(0))?.hash)),
        ("leases", json!(store.leases().len())),
        ("auth_enabled", json!(store.auth().is_enabled())),
        ("users", json!(store.auth().user_names().len())),
        ("roles", json!(store.auth().role_names().len())),
        ("znodes", json!(znodes.tree().count())),
        ("sessions", json!(znodes.sessions().len())),
        ("zxid", json!(znodes.zxid())),
        ("consul_keys", json!(store.consul().view().key_count())),
        ("alarms", alarms.iter().map(|alarm| alarm.alarm().as_str_name()).collect()),
        ("size_bytes", json!(store.size_bytes())),
    ])
}
