//! After a restore or `--force-new-cluster`, passes over the numbers that lost writes may have had.
//!
//! Nobody knows how far the old cluster got, or how often the same file has been restored. But no cluster makes a
//! million revisions a second, so the microseconds since 1970 are above them all.

use std::sync::Arc;

use super::import::REVISION_MAX;
use super::{Store, View};
use crate::core::Revision;
use crate::core::damage::Damage;
use crate::core::key_range::KeyRange;
use crate::core::proto::etcd::PutRequest;
use crate::core::proto::raft::SnapshotMeta;
use crate::core::proto::store::{Command, Identity, Skip, SkippedRevisions, command::Action};
use crate::core::requests::with_prefix;
use crate::core::services::keys::{PLACEMENTS, SKIP};
use crate::core::services::records::mark;
use crate::core::znode::ZXID_RAISE_MAX;

/// The year 2112. It leaves half of the numbers below 2^53, which JSON's readers keep exact.
const CLOCK_MS_MAX: u64 = (1 << 52) / 1000;
/// The lost writes that are allowed for when the clock is behind the numbers.
const LOST_WRITES_MAX: i64 = 1 << 32;

/// It never falls, and rises with the clock even where that is behind, so that two restores of one file differ.
fn after_skip(current: i64, wall_clock_ms: u64, max: i64) -> i64 {
    let clock_ms = wall_clock_ms.min(CLOCK_MS_MAX) as i64;
    if clock_ms * 1000 > current {
        clock_ms * 1000
    } else {
        (current + LOST_WRITES_MAX + clock_ms).min(max).max(current)
    }
}

impl Command {
    pub fn skip(wall_clock_ms: u64) -> Self {
        let action = Some(Action::Skip(Skip { wall_clock_ms }));
        let command = Self { action, caller: Some(Identity::member()), ..Self::default() };
        Self { version: command.version_needed(), ..command }
    }
}

impl SnapshotMeta {
    /// Whether the next entry begins with a skip. Its term stands for the clock: restored members start from a term
    /// that is their time in milliseconds, so all agree, and the latest clock of a quorum counts.
    pub fn skip_is_due(&self) -> bool {
        self.restored.is_some_and(|restored| restored.skips && restored.first_term == 0)
    }
}

impl View {
    /// Where a reader that has all of `revision` goes on.
    pub fn revision_after(&self, revision: Revision) -> Revision {
        self.skipped.iter().find(|skipped| skipped.start == revision + 1).map_or(revision + 1, |skipped| skipped.end)
    }

    /// If `revision` is compacted or was skipped, the next that is neither.
    pub fn compacted_until(&self, revision: Revision) -> Option<Revision> {
        let kept = revision.max(self.compacted);
        let skipped = self.skipped.iter().find(|skipped| (skipped.start..skipped.end).contains(&kept));
        Some(skipped.map_or(kept, |skipped| skipped.end)).filter(|&next| next > revision)
    }
}

impl Store {
    pub(super) fn skip(&mut self, Skip { wall_clock_ms }: Skip) -> Result<(), Damage> {
        let view = &mut self.view;
        let (start, end) = (view.revision + 1, after_skip(view.revision, wall_clock_ms, REVISION_MAX));
        let kept = view.skipped.iter().copied().filter(|skipped| skipped.end > view.compacted);
        view.skipped = Arc::from_iter(kept.chain((start < end).then_some(SkippedRevisions { start, end })));
        view.revision = end;
        self.znodes.skip_to(after_skip(self.znodes.zxid(), wall_clock_ms, ZXID_RAISE_MAX));
        self.auth.skip_to(after_skip(self.auth.next_revision() as i64, wall_clock_ms, REVISION_MAX) as u64);

        let placements = with_prefix(PLACEMENTS);
        if self.view.alive_in(KeyRange::new(&placements.key, &placements.range_end)).next().is_some() {
            self.put(&PutRequest { key: SKIP.into(), value: mark(), ..PutRequest::default() }, end + 1, false)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::error::{ApiError, StoreError};
    use crate::core::proto::authpb::User;
    use crate::core::proto::etcd::{AuthRoleAddRequest, CompactionRequest};
    use crate::core::proto::store::{AuthChange, auth_change::Change};
    use crate::core::testing::{command, put, write_out};

    const NOW_MS: u64 = 1_800_000_000_000;
    const NOW: Revision = NOW_MS as Revision * 1000;

    #[test]
    fn numbers_rise_with_any_clock() {
        for current in [1, NOW + 5, 3 * NOW] {
            let ends = [0, 1000, NOW_MS - 1, NOW_MS].map(|clock_ms| after_skip(current, clock_ms, REVISION_MAX));
            assert!(ends.iter().all(|end| (current + 1..1 << 53).contains(end)), "{current} became {ends:?}");
            assert!(ends[1..].is_sorted_by(|a, b| a < b), "{current} became {ends:?}");
        }
        assert!(after_skip(1, u64::MAX, REVISION_MAX) < 1 << 53);
        assert_eq!(after_skip(REVISION_MAX + 1, NOW_MS, REVISION_MAX), REVISION_MAX + 1);
    }

    #[test]
    fn a_token_from_lost_writes_never_counts() {
        let mut store = Store::default();
        store.import_auth(true, 5, vec![User { name: "ann".into(), ..User::default() }], Vec::new());
        store.apply(&Command::skip(NOW_MS), false).unwrap();
        let change = Some(Change::AddRole(AuthRoleAddRequest { name: "role".to_owned() }));
        let add_role = Command { caller: Some(Identity::member()), ..command(Action::Auth(AuthChange { change })) };
        store.apply(&add_role, false).unwrap();
        let counts = |revision| store.access(&Identity::by_token("ann".to_owned(), revision)).is_ok();
        assert_eq!([5, 6, store.auth.revision()].map(counts), [true, false, true]);
    }

    #[test]
    fn only_skipped_revisions_count_as_compacted_also_in_a_snapshot() {
        let mut live = Store::default();
        for command in [put("a", "1"), Command::skip(NOW_MS), put("a", "2"), Command::skip(NOW_MS + 1)] {
            live.apply(&command, false).unwrap();
        }
        for mut store in [Store::load(&write_out(&mut live.freeze())).unwrap(), live] {
            let next = [1, 2, 3, NOW - 1, NOW, NOW + 1, NOW + 2].map(|revision| store.view.compacted_until(revision));
            assert_eq!(next, [None, None, Some(NOW), Some(NOW), None, None, Some(NOW + 1000)]);
            let mut compact = |revision| {
                store.apply(&command(Action::Compact(CompactionRequest { revision, physical: false })), true)
            };
            assert!(matches!(compact(3), Err(StoreError::Refused(ApiError::Compacted))));
            compact(NOW).unwrap();
            assert_eq!(store.view.compacted_until(2), Some(NOW));
        }
    }
}
