//! Compares what a store holds with the model.

use bytes::Bytes;
use quorate_log::MemberId;
use quorate_state::error::ApiError;
use quorate_state::keys::View;
use quorate_state::keys::key_range::KeyRange;
use quorate_state::proto::etcd::{AlarmType, RangeRequest};
use quorate_state::section::StepNeeded;
use quorate_state::{LeaseId, Revision, Store};

use super::commands::draw_revision;
use super::reads::check_range;
use super::totals::changes_from;
use crate::auth::direct::compare_users_and_roles;
use crate::check::applied_changes::covers;
use crate::check::expect::{brief, ensure, same};
use crate::check::model::{Model, OVERHEAD_BYTES, State};
use crate::dice::Dice;
use crate::probes::everything;

/// Compares what is cheap enough to compare after every command.
pub fn compare_counters(store: &Store, model: &Model) -> Result<(), String> {
    let (state, view, leases, alarms) = (&model.state, store.view(), store.leases(), store.alarms());
    let found = (view.revision().0, view.compacted().0, store.size_bytes());
    same(
        "the revision, the compaction point and the size",
        found,
        (state.revision, state.compacted, state.size_bytes),
    )?;
    for (&id, lease) in state.leases.iter() {
        let found = leases.get(LeaseId(id)).map(|lease| (lease.ttl_seconds, leases.remaining_seconds(lease)));
        same("a lease's TTL and time left", found, Some((lease.ttl_seconds, state.seconds_left(lease))))?;
    }
    let (step, needed) = store.plan_step();
    let expected = if state.leases.is_empty() { StepNeeded::No } else { StepNeeded::AtInterval };
    same("the next clock step", (step.renewals_seen, needed), (model.renewals, expected))?;
    let (listed, member) = (alarms.list(AlarmType::None), MemberId(1));
    same("the alarms", &listed, &state.alarms(AlarmType::None))?;
    let is_stopped = state.are_all_stopped() || state.corrupt.contains_key(&member.0);
    same("whether a member is stopped", alarms.stops(member), is_stopped)?;
    let is_named = [0, member.0].iter().any(|named| state.corrupt.contains_key(named));
    same("whether a member is named as corrupt", listed.iter().any(|alarm| alarm.marks_corrupt(member)), is_named)
}

/// Compares the keys with their history, the keys of leases, and the users and roles.
pub fn compare_data(dice: &mut Dice, store: &Store, model: &Model, keys: &[Bytes]) -> Result<(), String> {
    let (state, view) = (&model.state, store.view());
    same("the revision and the size", (view.revision().0, store.size_bytes()), (state.revision, state.size_bytes))?;
    same("the number of keys", view.key_count(), Ok(model.keys.len() as i64))?;
    for revision in [0, dice.pick(&[state.compacted, state.compacted + 1])] {
        check_range(dice, view, model, &RangeRequest { revision, ..everything() })?;
    }
    for _ in 0..6 {
        let [key, range_end] = [(); 2].map(|()| dice.pick(keys));
        let (key, range_end) = (key.clone().min(range_end.clone()), key.max(range_end));
        let revision = draw_revision(dice, state);
        let range = RangeRequest { key, range_end, revision, count_only: true, ..RangeRequest::default() };
        check_range(dice, view, model, &range)?;
        compare_revision(view, model, &range)?;
    }
    let history = view.history();
    let retained = history.since(Revision(state.compacted + 1)).map_err(brief)?.map(|number| history.kv(number));
    same("the history", retained.collect(), Ok(Vec::from_iter(changes_from(model, state.compacted + 1).cloned())))?;
    compare_leases(store, model)?;
    compare_users_and_roles(store, &state.rights)
}

/// Compares what a watch of `range` asks about its revision.
fn compare_revision(view: &View, model: &Model, range: &RangeRequest) -> Result<(), String> {
    let (state, revision, changes) = (&model.state, range.revision, &model.applied_changes);
    let compacted_until = |revision| {
        let ends = state.skipped.iter().map(|skipped| skipped.end).chain([state.compacted]);
        ends.filter(|&end| state.is_compacted(revision) && end > revision && !state.is_compacted(end)).min()
    };
    same(
        "the end of a compacted stretch",
        view.compacted_until(Revision(revision)),
        compacted_until(revision).map(Revision),
    )?;
    if !state.is_compacted(revision) {
        let next = compacted_until(revision + 1).unwrap_or(revision + 1);
        same("the next revision", view.revision_after(Revision(revision)), Revision(next))?;
    }
    let find = |keys_max| view.changes_in_revision(range.keys(), Revision(revision), keys_max).map_err(brief);
    let found = find(usize::MAX)?.map(|numbers| numbers.into_iter().map(|number| view.history().kv(number)).collect());
    let made = changes.change(revision).into_iter().flat_map(|change| &change.kvs);
    let made = Vec::from_iter(made.filter(|kv| covers(&range.key, &range.range_end, &kv.key)).cloned());
    let distinct = std::collections::BTreeSet::from_iter(made.iter().map(|kv| &kv.key)).len();
    ensure(distinct == 0 || find(distinct - 1)?.is_none(), "a search for changes visits more keys than it may")?;
    same("the changes of a revision", found, (revision > state.compacted).then_some(Ok(made)))
}

fn compare_leases(store: &Store, model: &Model) -> Result<(), String> {
    let ids = Vec::from_iter(store.leases().ids_from(LeaseId(i64::MIN)).map(|id| id.0));
    same("the leases", &ids, &model.state.leases.keys().copied().collect())?;
    for id in ids {
        let keys = model.keys_of(id);
        let attached = store.leases().get(LeaseId(id)).into_iter().flat_map(|lease| &lease.keys);
        same(
            "a lease's keys",
            Vec::from_iter(attached.map(|key| &key[..])),
            keys.iter().map(|key| &key[..]).collect(),
        )?;
        let bytes: usize = keys.iter().map(|key| key.len() + OVERHEAD_BYTES as usize).sum();
        let list = |bytes_max| store.view().keys_of_lease(LeaseId(id), KeyRange::ALL, bytes_max);
        ensure(bytes == 0 || list(bytes - 1).is_none(), "a lease's keys are listed beyond the limit on bytes")?;
        same("the list of a lease's keys", list(bytes), Some(keys))?;
    }
    Ok(())
}

/// Checks which revisions HashKV serves, and that the hash of one covers its own changes.
pub fn check_key_hashes(dice: &mut Dice, view: &View, model: &Model) -> Result<(), String> {
    let State { revision: latest, compacted, .. } = model.state;
    for revision in [draw_revision(dice, &model.state), compacted] {
        let expected = match revision {
            ..=0 => Ok((latest, compacted)),
            _ if revision > latest => Err(ApiError::FutureRevision.into()),
            _ if model.state.is_compacted(revision) || (revision == compacted && revision < latest) => {
                Err(ApiError::Compacted.into())
            }
            _ => Ok((revision, compacted)),
        };
        let found = view.hash(Revision(revision)).map(|response| (response.hash_revision, response.compact_revision));
        same("the revisions of a hash", found, expected)?;
    }
    let first = compacted.max(0) + 1;
    if model.applied_changes.change(first + 1).is_some() {
        let [before, after] = [first, first + 1].map(|revision| view.hash(Revision(revision)).map_err(brief));
        ensure(before?.hash != after?.hash, "a revision's changes are missing from its hash")?;
    }
    Ok(())
}
