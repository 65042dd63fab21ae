//! Turns a backup into the data folder of one member of a new cluster.

mod source;

#[cfg(test)]
mod tests;

use bytes::Bytes;
use quorate_log::MemberId;
use quorate_log::membership::InitialCluster;
use quorate_log::proto::raft::{LogId, MemberRecord, Restored, SnapshotMeta, Vote};
use quorate_log::storage::snapshot::{Frozen, SnapshotWriter};
use quorate_log::storage::{member_record, snapshot};
use quorate_log::versions::PROTOCOL;
use sha2::{Digest, Sha256};

pub use self::source::{Backup, Status, Unusable};
use crate::error::StoreError;
use crate::section::Recovery;
use crate::store::ImageWriter;

/// The new cluster's log begins after this entry, which no member ever holds.
const ORIGIN: LogId = LogId { term: 1, index: 1 };
const PIECE_BYTES: usize = 1 << 20;

/// The member and the cluster that a backup is restored as.
pub struct Plan {
    pub cluster: InitialCluster,
    pub member_id: MemberId,
    pub name: String,
    /// `--bump-revision`. Zero keeps the revision and the zxid as they are. Any other number is added to both before
    /// they skip past lost writes, and compacts all history.
    pub revision_bump: Option<u64>,
    /// Milliseconds since 1970. This becomes the member's first term, in case its clock is behind when it starts.
    pub wall_clock_ms: u64,
}

/// The files of a restored data folder. The snapshot comes in pieces, so that little of it is ever in memory.
pub struct Files {
    image: ImageWriter,
    out: SnapshotWriter,
    /// The snapshot's metadata, or `None` once the snapshot is finished.
    meta: Option<SnapshotMeta>,
    record: MemberRecord,
    pub estimated_bytes: u64,
}

impl Files {
    /// Prepares the files for the member in `plan`. `folder_id` has to be random.
    pub fn new(backup: Backup, plan: Plan, folder_id: u64) -> Result<Self, Unusable> {
        let Backup { mut store, checksum, .. } = backup;
        let revision = store.view().revision();
        store.recover(Recovery::Restore { bump: plan.revision_bump.unwrap_or(0) }).map_err(|error| match error {
            StoreError::Refused(_) => Unusable::BumpTooLarge(revision),
            damaged @ StoreError::Damaged(_) => damaged.into(),
        })?;
        let membership = Some(plan.cluster.membership());
        let restored = Some(Restored { skips: plan.revision_bump != Some(0), first_term: 0 });
        let record = MemberRecord {
            generation: 1,
            cluster_id: cluster_id(&plan, &checksum),
            member_id: plan.member_id.0,
            folder_id: folder_id.max(1),
            name: plan.name,
            vote: Some(Vote { term: plan.wall_clock_ms.max(ORIGIN.term), ..Vote::default() }),
            membership: membership.clone(),
            membership_index: ORIGIN.index,
            // Ignore a `--force-new-cluster` left in a unit file: it would split the members being restored together.
            force_is_spent: membership.as_ref().is_some_and(|membership| membership.members.len() > 1),
            restored,
            cluster_version: PROTOCOL,
            ..MemberRecord::default()
        };
        let meta = SnapshotMeta {
            last: Some(ORIGIN),
            membership_id: Some(ORIGIN),
            membership,
            restored,
            cluster_version: PROTOCOL,
            ..SnapshotMeta::default()
        };
        let (image, estimated_bytes) = (store.freeze(), store.size_bytes());
        Ok(Self { image, out: SnapshotWriter::default(), meta: Some(meta), record, estimated_bytes })
    }

    pub fn cluster_id(&self) -> u64 {
        self.record.cluster_id
    }

    pub fn snapshot_path() -> String {
        snapshot::path(ORIGIN.index())
    }

    pub fn next_snapshot_piece(&mut self) -> Result<Option<Bytes>, Unusable> {
        while self.meta.is_some() && self.out.buffered_bytes() < PIECE_BYTES {
            if !self.image.write_more(&mut self.out)? {
                self.out.finish(self.meta.take().unwrap_or_default());
            }
        }
        Ok(Some(self.out.take()).filter(|piece| !piece.is_empty()))
    }

    /// The two copies of the member record, each with its path. They are the only files beside the snapshot.
    pub fn records(&self) -> [(&'static str, Vec<u8>); 2] {
        member_record::COPIES.map(|path| (path, member_record::encode(&self.record)))
    }
}

/// Derives the cluster id from the members, the backup and the bump. Members that start from different states must
/// refuse each other, since their logs would not show the difference.
fn cluster_id(plan: &Plan, checksum: &[u8]) -> u64 {
    let founders = plan.cluster.cluster_id().to_le_bytes();
    let bump = plan.revision_bump.map_or_else(Vec::new, |bump| bump.to_le_bytes().to_vec());
    let digest = Sha256::digest([&founders, checksum, &bump, &PROTOCOL.to_le_bytes()].concat());
    u64::from_be_bytes(*digest.first_chunk().expect("a digest has 32 bytes")).max(1)
}
