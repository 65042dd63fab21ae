//! The first steps of a repair: marks the member record, moves the damaged files aside, and reads what is left of them.

use std::collections::BTreeMap;

use bytes::Bytes;
use quorate_log::LogIndex;
use quorate_log::proto::raft::{MemberRecord, Repair, RepairCause, SetAside};
use quorate_log::repair::Salvage;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::{snapshot, wal};
use quorate_log::versions::REBUILDS_SINCE;
use quorate_rt::Runtime;
use tracing::warn;

use super::folder::{DAMAGED_PREFIX, DATA_FOLDERS, is_data, suffix_in_place};
use super::{Folder, Identity};
use crate::fault::Fault;

pub const DIVERGED_PREFIX: &str = "diverged-";
/// The end of a run whose WAL is not known to have ended anywhere. No peer can know of a later state.
pub(super) const UNKNOWN_WAL_END: (u64, u64) = (u64::MAX, u64::MAX);

/// Marks the member record for repair, or fails if there is no other voter. Until the repair ends the member takes no
/// part in elections: it may have lost entries that it acknowledged, and its vote could elect a leader without them.
/// `synced_end` is where its last synced write ends, or zeros if it has not yet written in this run.
pub async fn mark_for_repair(identity: &Identity, damage: Damage, synced_end: (u64, u64)) -> Result<(), Fault> {
    let has_other_voters = {
        let record = identity.record();
        record.membership.iter().flat_map(|membership| membership.voters()).any(|voter| voter != record.member_id())
    };
    if !has_other_voters {
        return Err(Fault::DamagedAlone(damage));
    }
    warn!("{damage}; this member will set its files aside, and fetch what is damaged from its peers");
    let mark = |record: &mut MemberRecord| {
        // Files that were written during a repair do not show all that the member has acknowledged.
        let can_rebuild = record.repair() == Repair::None && record.cluster_version >= REBUILDS_SINCE;
        let (folder, newest_segment) = (format!("{DAMAGED_PREFIX}{}", record.generation), record.newest_segment);
        let (synced_segment, synced_offset) = synced_end;
        record.set_aside = can_rebuild.then_some(SetAside { folder, newest_segment, synced_segment, synced_offset });
        // Keep the cause of an older copy, which has lost its votes whatever other damage it has.
        if !record.is_older_copy() {
            record.set_repair_cause(RepairCause::Damage);
        }
        record.set_repair(Repair::SetAside);
    };
    identity.update(mark).await
}

pub(super) async fn set_aside<R: Runtime>(folder: &Folder, identity: &Identity) -> Result<(), Fault> {
    let record = identity.record().clone();
    let prefix = if record.repair_cause() == RepairCause::Divergence { DIVERGED_PREFIX } else { DAMAGED_PREFIX };
    let aside = record.set_aside.map_or_else(|| format!("{prefix}{}", record.generation), |named| named.folder);
    folder.create_folder(&aside).await?;
    folder.sync("").await?;
    for source in DATA_FOLDERS {
        for name in folder.list(source).await?.iter().filter(|name| is_data(name)) {
            folder.rename(&format!("{source}/{name}"), &format!("{aside}/{name}")).await?;
        }
        folder.sync(&aside).await?;
        folder.sync(source).await?;
    }
    warn!("moved the log and the snapshot to {aside}, which can be deleted once this member is healthy");
    let damaged = DamagedFiles::read::<R>(folder, identity).await?;
    let refetch = |record: &mut MemberRecord| {
        record.set_repair(Repair::Refetch);
        record.newest_segment = 0;
        match (damaged, &mut record.set_aside) {
            // Keep the runs, so that peers can still tell if the damaged files are an older copy.
            (Some(damaged), Some(named)) => {
                named.newest_segment = damaged.newest_segment;
                record.begin_run(R::random(), damaged.salvage.wal_end.unwrap_or(UNKNOWN_WAL_END));
            }
            _ => record.runs.clear(),
        }
    };
    identity.update(refetch).await
}

/// What is left of the files that a repair has set aside.
pub struct DamagedFiles {
    pub salvage: Salvage,
    /// The snapshots as they are, by the index of their last entry.
    pub snapshots: BTreeMap<LogIndex, Bytes>,
    newest_segment: u64,
}

impl DamagedFiles {
    /// Reads the files that the member record names, if it names any.
    pub(super) async fn read<R: Runtime>(folder: &Folder, identity: &Identity) -> Result<Option<Self>, Fault> {
        let MemberRecord { set_aside, folder_id, .. } = identity.record().clone();
        let Some(SetAside { folder: aside, newest_segment, synced_segment, synced_offset }) = set_aside else {
            return Ok(None);
        };
        let (mut segments, mut snapshots) = (BTreeMap::new(), BTreeMap::new());
        // A segment that stayed on the WAL's disk comes last, since a failed move may have left a part of it behind.
        for (place, suffix) in [(aside.as_str(), String::new()), (wal::FOLDER, suffix_in_place(&aside))] {
            for name in folder.list(place).await? {
                let (Some(original), path) = (name.strip_suffix(&suffix), format!("{place}/{name}")) else { continue };
                if let Some(number) = wal::segment_number(original) {
                    segments.insert(number, folder.open(&path).await?.1);
                } else if let Some(index) = snapshot::last_index(original) {
                    snapshots.insert(index, folder.open(&path).await?.1);
                }
            }
        }
        let newest_segment = segments.keys().copied().fold(newest_segment, u64::max);
        let known_end = (newest_segment, 0).max((synced_segment, synced_offset));
        let salvage = R::blocking(move || wal::scan(folder_id, &segments, known_end)).await;
        Ok(Some(Self { salvage, snapshots, newest_segment }))
    }
}
