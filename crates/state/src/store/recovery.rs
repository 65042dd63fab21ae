//! Readies the state for a cluster that may have lost writes: after a restore or `--force-new-cluster`.

use crate::command::Response;
use crate::error::StoreError;
use crate::proto::etcd::PutRequest;
use crate::section::{Context, Recovery, Section};
use crate::services::keys::{PLACEMENTS, SKIP};
use crate::services::records::mark;
use crate::services::status::has_any;
use crate::{Store, keys};

impl Store {
    /// Prepares every section for a cluster that may have lost writes. A refusal means that a number would go out of
    /// range, and the state must not be used then.
    pub fn recover(&mut self, recovery: Recovery) -> Result<(), StoreError> {
        self.sections_mut().into_iter().try_for_each(|section| section.recover(recovery))
    }

    /// Moves the revisions and the zxid past those of lost writes. If there are placements, it also writes a key that
    /// tells the scheduler and the agents of the loss.
    pub(crate) fn skip(&mut self, wall_clock_ms: u64) -> Result<Response, StoreError> {
        self.recover(Recovery::Skip { wall_clock_ms })?;
        if has_any(self.view(), PLACEMENTS)? {
            let put = PutRequest { key: SKIP.into(), value: mark(), ..PutRequest::default() };
            let context = Context { has_waiting_client: false, is_within_quota: true, is_corrupt: false };
            self.keys.apply(keys::Command::Put(&put, &mut self.leases), context)?;
        }
        Ok(Response::Done)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Revision;
    use crate::error::{ApiError, StoreError};
    use crate::keys::REVISION_MAX;
    use crate::proto::authpb::User;
    use crate::proto::etcd::{AuthRoleAddRequest, CompactionRequest};
    use crate::proto::store::auth_change::Change;
    use crate::proto::store::command::Action;
    use crate::proto::store::{AuthChange, Command, Identity};
    use crate::section::number_after_skip;
    use crate::testing::{command, put, write_out};

    const NOW_MS: u64 = 1_800_000_000_000;
    const NOW: i64 = NOW_MS as i64 * 1000;

    #[test]
    fn numbers_rise_with_any_clock() {
        for current in [1, NOW + 5, 3 * NOW] {
            let ends =
                [0, 1000, NOW_MS - 1, NOW_MS].map(|clock_ms| number_after_skip(current, clock_ms, REVISION_MAX.0));
            assert!(ends.iter().all(|end| (current + 1..1 << 53).contains(end)), "{current} became {ends:?}");
            assert!(ends[1..].is_sorted_by(|a, b| a < b), "{current} became {ends:?}");
        }
        assert!(number_after_skip(1, u64::MAX, REVISION_MAX.0) < 1 << 53);
        assert_eq!(number_after_skip(REVISION_MAX.0 + 1, NOW_MS, REVISION_MAX.0), REVISION_MAX.0 + 1);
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
            let next = [1, 2, 3, NOW - 1, NOW, NOW + 1, NOW + 2]
                .map(|revision| store.view().compacted_until(Revision(revision)).map(|until| until.0));
            assert_eq!(next, [None, None, Some(NOW), Some(NOW), None, None, Some(NOW + 1000)]);
            let mut compact = |revision| {
                store.apply(&command(Action::Compact(CompactionRequest { revision, physical: false })), true)
            };
            assert!(matches!(compact(3), Err(StoreError::Refused(ApiError::Compacted))));
            compact(NOW).unwrap();
            assert_eq!(store.view().compacted_until(Revision(2)), Some(Revision(NOW)));
        }
    }
}
