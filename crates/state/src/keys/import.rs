//! Imports another server's history of keys.

use super::index::Version;
use super::key_range::KeyRange;
use super::{CHANGE_OVERHEAD_BYTES, Keys, REVISION_MAX, size_of};
use crate::proto::mvcc::KeyValue;
use crate::{LeaseId, Revision};

/// An inconsistency in imported data.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImportError {
    #[error("revision {0} is out of order or out of range")]
    Revision(Revision),
    #[error("a change at revision {0} contradicts its key's history")]
    Change(Revision),
    #[error("lease {0:x} is invalid, or listed twice")]
    Lease(LeaseId),
    #[error("a value changed while it was being read")]
    Unstable,
}

impl Keys {
    /// Advances to `revision`, which may have no change that is still retained.
    pub(crate) fn import_revision(&mut self, revision: Revision) -> Result<(), ImportError> {
        if !(self.view.revision..=REVISION_MAX).contains(&revision) {
            return Err(ImportError::Revision(revision));
        }
        self.view.revision = revision;
        Ok(())
    }

    /// Adds the next change with its revisions and version as given, since earlier versions may be compacted away.
    pub(crate) fn import_change(&mut self, kv: KeyValue) -> Result<(), ImportError> {
        let KeyValue { create_revision, mod_revision, version: count, lease, .. } = kv;
        self.import_revision(Revision(mod_revision))?;
        if !(0..=REVISION_MAX.0).contains(&count) || (count > 0 && !(1..=mod_revision).contains(&create_revision)) {
            return Err(ImportError::Change(Revision(mod_revision)));
        }
        let Self { view, space, deletions, .. } = self;
        let (change, value_bytes) = (view.history.end(), kv.value.len() as u32);
        let mut before = Version::default();
        view.index.update(&kv.key, |latest| {
            before = latest.unwrap_or_default();
            Version {
                change,
                create_revision: Revision(create_revision),
                mod_revision: Revision(mod_revision),
                count,
                lease: LeaseId(lease),
                value_bytes,
            }
        });
        space.written_bytes += size_of(&kv);
        if before.is_alive() {
            space.obsolete_bytes += kv.key.len() as u64 + u64::from(before.value_bytes) + CHANGE_OVERHEAD_BYTES;
        }
        if count == 0 {
            space.obsolete_bytes += size_of(&kv);
            deletions.push_back((Revision(mod_revision), kv.key[..].into()));
        }
        view.history.push(kv, before.change, space.obsolete_bytes, None);
        Ok(())
    }

    pub(crate) fn finish_import(&mut self, compacted: Option<Revision>) -> Result<(), ImportError> {
        if let Some(compacted) = compacted.filter(|&compacted| compacted >= 0) {
            // If the last changes were deletions and are compacted away, only the compaction point shows their
            // revision.
            self.import_revision(compacted.max(self.view.revision))?;
            self.compact(compacted).map_err(|_| ImportError::Unstable)?;
        }
        self.key_row_bytes =
            self.view.alive_in(KeyRange::ALL).map(|entry| super::space::key_row_bytes(entry.key.length())).sum();
        Ok(())
    }
}
