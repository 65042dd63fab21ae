//! Verifies the files of a stopped member, and says what they hold.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;
use quorate_log::peers::keys::file as key_file;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Batch, LogId, MemberRecord};
use quorate_log::storage::damage::{Damage, Problem};
use quorate_log::storage::member_record::{COPIES, Unreadable};
use quorate_log::storage::raft_log::StoredEntry;
use quorate_log::storage::snapshot::SnapshotFile;
use quorate_log::storage::{member_record, snapshot, wal};
use quorate_log::versions::PROTOCOL;
use quorate_log::{FORMAT_VERSION, LogIndex};

use crate::Store;
use crate::error::StoreError;
use crate::proto::store::Command;

/// Why a data folder cannot be inspected, or its log replayed.
#[derive(Debug, thiserror::Error)]
pub enum UnusableFolder {
    #[error("it is no data folder of Quorate's, since it has neither {} nor {}; a member's may lie inside it", COPIES[0], COPIES[1])]
    NoRecord,
    #[error("it has format {0}, and this release reads formats up to {FORMAT_VERSION}")]
    OtherFormat(u32),
    #[error("its own log is not where it is looked for; check --wal-dir")]
    NoLog,
    #[error(
        "it is in the middle of a repair, and lacks data; start it beside the others, and its log says what it lacks"
    )]
    Repairing,
    #[error("its log holds a command that this release does not know; run a later one")]
    UnknownCommand,
    #[error(transparent)]
    Damaged(#[from] Damage),
}

/// What a stopped member's data folder holds.
#[derive(Default)]
pub struct Inspection {
    pub record: MemberRecord,
    /// The last entry that the newest snapshot covers, and the snapshot's size in bytes.
    pub snapshot: Option<(LogId, usize)>,
    /// The index of the log's first entry, if it has any, and the last entry in the log or the snapshot.
    pub log: (Option<LogIndex>, Option<LogId>),
    pub segments: usize,
    /// Descriptions of damage that the member's next start repairs by itself.
    pub minor_damage: Vec<String>,
    /// Set if no copy of the member's key is intact. The member cannot start then, but its data can be saved.
    pub lost_key: Option<Damage>,
    /// The store after the whole log, whose last entries may never have been committed. It is `None` for an embedder's
    /// own state machine, which is not read.
    pub store: Option<Store>,
}

/// Verifies every checksum in a data folder, and says what it holds. `files` are keyed by their paths in the folder.
pub fn inspect(files: &BTreeMap<String, Bytes>) -> Result<Inspection, UnusableFolder> {
    let mut found = Inspection::default();
    found.record = read_record(files, &mut found.minor_damage)?;
    found.lost_key = check_key(files, &mut found.minor_damage).err();
    if found.record.has_lost_its_files() {
        return Err(UnusableFolder::Repairing);
    }
    if found.record.is_older_copy() {
        found
            .minor_damage
            .push("it is an older copy, and lacks writes until it has caught up with a leader".to_owned());
    }
    let numbered = |folder: &str, number: fn(&str) -> Option<u64>| -> BTreeMap<u64, Bytes> {
        let inside = |path: &str| number(path.strip_prefix(folder)?.strip_prefix('/')?);
        files.iter().filter_map(|(path, bytes)| Some((inside(path)?, bytes.clone()))).collect()
    };
    let newest = numbered(snapshot::FOLDER, |name| Some(snapshot::last_index(name)?.0)).pop_last();
    let file = newest.map(|(index, bytes)| SnapshotFile::open(&snapshot::path(LogIndex(index)), bytes)).transpose()?;
    file.iter().try_for_each(|file| file.scrub(0, usize::MAX).map(drop))?;
    found.snapshot = file.as_ref().map(|file| (file.meta().last.unwrap_or_default(), file.bytes().len()));

    let segments = numbered(wal::FOLDER, wal::segment_number);
    let MemberRecord { newest_segment, folder_id, .. } = found.record;
    if newest_segment > 0 && !files.contains_key(&format!("{}/{}", wal::FOLDER, wal::owner_mark(folder_id))) {
        return Err(UnusableFolder::NoLog);
    } else if segments.keys().next_back().copied().unwrap_or(0) < newest_segment {
        return Err(Damage::new(wal::segment_path(newest_segment), 0, Problem::Missing).into());
    }
    found.segments = segments.len();
    let wal::Recovered { mut log, tail, .. } = wal::recover(folder_id, &segments)?;
    let torn = tail.filter(|tail| tail.torn).map(|tail| wal::segment_path(tail.segment));
    found
        .minor_damage
        .extend(torn.map(|path| format!("{path} ends in a write that was never finished, which will be cut off")));
    let covered = found.snapshot.map(|(last, _)| last);
    log.align_with(covered).map_err(|problem| Damage::new(snapshot::FOLDER, 0, problem))?;
    found.log = (log.first_index(), log.last());

    if found.record.machine.is_empty() {
        found.store = Some(replay(file.as_ref(), &log.entries_after(covered))?);
    }
    Ok(found)
}

/// Builds a store from a snapshot and the entries that follow it.
pub fn replay(snapshot: Option<&SnapshotFile>, entries: &[StoredEntry]) -> Result<Store, UnusableFolder> {
    let mut store = snapshot.map(Store::load).transpose()?.unwrap_or_default();
    let mut skip_is_due = snapshot.is_some_and(|file| file.meta().skip_is_due());
    for stored in entries {
        if std::mem::take(&mut skip_is_due) {
            let commands = vec![Command::skip(stored.entry()?.term).encode_to_vec().into()];
            replay_batch(Batch { commands, ..Batch::default() }.encode_to_vec().into(), &mut store)?;
        }
        if let Some(Payload::Batch(batch)) = stored.entry()?.payload {
            replay_batch(batch, &mut store)?;
        }
    }
    Ok(store)
}

fn read_record(
    files: &BTreeMap<String, Bytes>,
    minor_damage: &mut Vec<String>,
) -> Result<MemberRecord, UnusableFolder> {
    let [first, second] = COPIES.map(|name| files.get(name).map(|bytes| &bytes[..]));
    for (name, alone) in COPIES.into_iter().zip([[first, None], [None, second]]) {
        if !matches!(member_record::recover(alone), Ok(Some(_))) {
            minor_damage.push(will_be_rewritten(name));
        }
    }
    match member_record::recover([first, second]) {
        Ok(record) => record.ok_or(UnusableFolder::NoRecord),
        Err(Unreadable::Damaged(damage)) => Err(damage.into()),
        Err(Unreadable::OtherFormat(format)) => Err(UnusableFolder::OtherFormat(format)),
    }
}

/// A folder with no key at all is sound, since the member makes one at its first start.
fn check_key(files: &BTreeMap<String, Bytes>, minor_damage: &mut Vec<String>) -> Result<(), Damage> {
    let Some(present) = key_file::COPIES.into_iter().find(|&name| files.contains_key(name)) else { return Ok(()) };
    let is_unsound = |name: &&str| files.get(*name).and_then(|bytes| key_file::decode(bytes)).is_none();
    match Vec::from_iter(key_file::COPIES.into_iter().filter(is_unsound))[..] {
        [] => {}
        [name] => minor_damage.push(will_be_rewritten(name)),
        _ => return Err(Damage::new(present, 0, Problem::Checksum)),
    }
    Ok(())
}

fn will_be_rewritten(name: &str) -> String {
    format!("{name} is missing or damaged, and will be written again from its copy")
}

fn replay_batch(batch: Bytes, store: &mut Store) -> Result<(), UnusableFolder> {
    for command in Batch::decode(batch).unwrap_or_default().commands {
        let command = Command::decode(command).unwrap_or_default();
        if !command.is_known_to(PROTOCOL) {
            return Err(UnusableFolder::UnknownCommand);
        } else if let Err(StoreError::Damaged(damage)) = store.apply(&command, false) {
            return Err(damage.into());
        }
        drop(store.take_znode_updates());
    }
    Ok(())
}
