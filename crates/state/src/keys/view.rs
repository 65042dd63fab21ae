//! Read access to the keys at every retained revision.

use std::sync::Arc;

use bytes::Bytes;
use quorate_log::storage::damage::Damage;

use super::history::{History, StoredChange};
use super::index::{Entry, Index, Version};
use super::key_range::{End, KeyRange};
use crate::error::{ApiError, StoreError};
use crate::proto::etcd::{HashKvResponse, RangeRequest, ResponseHeader};
use crate::proto::mvcc::KeyValue;
use crate::proto::store::SkippedRevisions;
use crate::{LeaseId, Revision};

/// The keys at every retained revision. A clone is cheap, and stays as it is while writes go on.
#[derive(Clone)]
pub struct View {
    pub(super) index: Index,
    pub(super) history: History,
    pub(super) revision: Revision,
    /// The compaction point: earlier revisions cannot be read. It is -1 at first, so a compaction at 0 succeeds once.
    pub(super) compacted: Revision,
    /// The revisions that a restore has passed over. They count as compacted.
    pub(super) skipped: Arc<[SkippedRevisions]>,
}

impl Default for View {
    fn default() -> Self {
        Self {
            index: Index::default(),
            history: History::default(),
            revision: Revision(1),
            compacted: Revision(-1),
            skipped: [].into(),
        }
    }
}

impl View {
    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub fn compacted(&self) -> Revision {
        self.compacted
    }

    /// The revision that follows `revision`, passing over skipped ones.
    pub fn revision_after(&self, revision: Revision) -> Revision {
        self.skipped
            .iter()
            .find(|skipped| revision + 1 == skipped.start)
            .map_or(revision + 1, |skipped| Revision(skipped.end))
    }

    /// If `revision` is compacted or was skipped, returns the next revision that is neither.
    pub fn compacted_until(&self, revision: Revision) -> Option<Revision> {
        let kept = revision.max(self.compacted);
        let skipped = self.skipped.iter().find(|skipped| (skipped.start..skipped.end).contains(&kept.0));
        Some(skipped.map_or(kept, |skipped| Revision(skipped.end))).filter(|&next| next > revision)
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    #[cfg(test)]
    pub(crate) fn is_indexed(&self, key: &[u8]) -> bool {
        self.index.get(key).is_some()
    }

    pub fn key_count(&self) -> Result<i64, StoreError> {
        Ok(self.range(&RangeRequest { range_end: vec![0].into(), count_only: true, ..RangeRequest::default() })?.count)
    }

    /// A response header with only the revision set. The member that answers fills in the rest.
    pub fn header(&self) -> Option<ResponseHeader> {
        Some(ResponseHeader { revision: self.revision.0, ..ResponseHeader::default() })
    }

    pub(super) fn check_readable(&self, revision: Revision) -> Result<Revision, ApiError> {
        match revision {
            Revision(..=0) => Ok(self.revision),
            _ if revision > self.revision => Err(ApiError::FutureRevision),
            _ if self.compacted_until(revision).is_some() => Err(ApiError::Compacted),
            _ => Ok(revision),
        }
    }

    pub(super) fn alive(&self, key: &[u8]) -> Option<Version> {
        self.index.get(key).map(|entry| entry.value).filter(Version::is_alive)
    }

    pub(super) fn alive_in<'a>(&'a self, range: KeyRange<'a>) -> impl Iterator<Item = Entry<'a>> {
        self.entries(range, self.revision).filter(|entry| entry.value.is_alive())
    }

    /// The keys in `range` that may have been alive at `revision`.
    pub(super) fn entries<'a>(&'a self, range: KeyRange<'a>, revision: Revision) -> impl Iterator<Item = Entry<'a>> {
        let (single, scan) = match range.single_key() {
            Some(key) => (self.index.get(key), None),
            None => (None, Some(self.index.scan(range.start, range.end, revision))),
        };
        single.into_iter().chain(scan.into_iter().flatten())
    }

    /// The key as it was at `revision`, if it was alive then.
    #[inline]
    pub(super) fn version_at(&self, entry: Entry, revision: Revision) -> Result<Option<Version>, Damage> {
        if entry.value.mod_revision <= revision {
            return Ok(Some(entry.value).filter(Version::is_alive));
        }
        self.version_before(entry.value.change, revision)
    }

    fn version_before(&self, latest_change: u64, revision: Revision) -> Result<Option<Version>, Damage> {
        let Some(change) = self.history.change_at_revision(latest_change, revision)? else { return Ok(None) };
        let StoredChange { create_revision, mod_revision, version: count, lease, value, .. } =
            self.history.get(change)?;
        let value_bytes = value.len() as u32;
        Ok(Some(Version { change, create_revision, mod_revision, count, lease, value_bytes }).filter(Version::is_alive))
    }

    /// The numbers of the changes that `revision` made in `range`, in order, found through the index. Returns `None` if
    /// that would visit more than `keys_max` keys, or `revision` is not past the compaction point.
    pub fn changes_in_revision(
        &self,
        range: KeyRange,
        revision: Revision,
        keys_max: usize,
    ) -> Result<Option<Vec<u64>>, Damage> {
        // The keys that were deleted at the compaction point may have left the index.
        if revision <= self.compacted || self.entries(range, revision - 1).nth(keys_max).is_some() {
            return Ok(None);
        }
        let mut numbers = Vec::new();
        for entry in self.entries(range, revision - 1) {
            let mut number = self.history.change_at_revision(entry.value.change, revision)?.unwrap_or(0);
            while let Some(link) = self.history.link(number)?.filter(|link| link.revision == revision) {
                numbers.push(std::mem::replace(&mut number, link.previous));
            }
        }
        numbers.sort_unstable();
        Ok(Some(numbers))
    }

    /// The keys in `range` that are attached to the lease, or `None` if they come to more than `bytes_max`.
    pub fn keys_of_lease(&self, id: LeaseId, range: KeyRange, bytes_max: usize) -> Option<Vec<Bytes>> {
        let keys = || self.alive_in(range).filter(|entry| entry.value.lease == id).map(|entry| entry.key);
        let bytes: usize = keys().map(|key| key.length() + super::CHANGE_OVERHEAD_BYTES as usize).sum();
        (bytes <= bytes_max).then(|| keys().map(|key| key.to_vec().into()).collect())
    }

    /// The numbers of the changes that a read or a watch can still reach, in order. Members agree on these, no matter
    /// when each last wrote a snapshot.
    pub(super) fn retained_changes(&self) -> Result<impl Iterator<Item = u64> + Clone + Send + use<>, Damage> {
        let mut older = Vec::new();
        self.gather_older_changes(&[], usize::MAX, &mut older)?;
        self.retained_changes_with(older)
    }

    /// Adds to `older` the changes from before the compaction point that were in force at it, for up to `keys_max` keys
    /// from `start` on. Returns the key to go on from, if any is left.
    pub(super) fn gather_older_changes(
        &self,
        start: &[u8],
        keys_max: usize,
        older: &mut Vec<u64>,
    ) -> Result<Option<Vec<u8>>, Damage> {
        if self.compacted <= 1 {
            return Ok(None);
        }
        let mut entries = self.index.scan(start, End::Open, self.compacted);
        for entry in entries.by_ref().take(keys_max) {
            let version = self.version_at(entry, self.compacted)?;
            older.extend(version.filter(|old| old.mod_revision < self.compacted).map(|old| old.change));
        }
        Ok(entries.next().map(|entry| entry.key.to_vec()))
    }

    /// The retained changes, given all that [`gather_older_changes`](Self::gather_older_changes) finds.
    pub(super) fn retained_changes_with(
        &self,
        mut older: Vec<u64>,
    ) -> Result<impl Iterator<Item = u64> + Clone + Send + use<>, Damage> {
        older.sort_unstable();
        Ok(older.into_iter().chain(self.history.since(self.compacted)?))
    }

    /// A checksum of the retained history up to `revision`.
    pub fn hash(&self, revision: Revision) -> Result<HashKvResponse, StoreError> {
        self.hash_noting_reads(revision, |_| {})
    }

    /// The same checksum. `note_read` is told about how many bytes of the files each change has taken.
    pub fn hash_noting_reads(
        &self,
        revision: Revision,
        mut note_read: impl FnMut(usize),
    ) -> Result<HashKvResponse, StoreError> {
        if revision > 0 && revision == self.compacted && revision != self.revision {
            return Err(ApiError::Compacted.into());
        }
        let hash_revision = self.check_readable(revision)?;
        let mut hasher = crc32fast::Hasher::new();
        for number in self.retained_changes()? {
            let kv = self.history.get(number)?;
            if kv.mod_revision > hash_revision {
                break;
            }
            let fields = [kv.key.len() as i64, kv.value.len() as i64, kv.create_revision.0, kv.mod_revision.0];
            fields.iter().chain(&[kv.version, kv.lease.0]).for_each(|field| hasher.update(&field.to_le_bytes()));
            hasher.update(kv.key);
            hasher.update(kv.value);
            note_read(kv.key.len() + kv.value.len() + super::CHANGE_OVERHEAD_BYTES as usize);
        }
        let hash = hasher.finalize();
        Ok(HashKvResponse {
            header: self.header(),
            hash,
            compact_revision: self.compacted.0,
            hash_revision: hash_revision.0,
        })
    }
}

impl Version {
    pub(super) fn with(&self, key: Bytes, value: Bytes) -> KeyValue {
        let Version { create_revision, mod_revision, count, lease, .. } = *self;
        KeyValue {
            key,
            create_revision: create_revision.0,
            mod_revision: mod_revision.0,
            version: count,
            value,
            lease: lease.0,
        }
    }
}
