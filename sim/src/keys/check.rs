//! Checks the responses about keys against the true history, and against each other.

use std::collections::BTreeMap;

use bytes::Bytes;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::response_op::Response;
use quorate_state::proto::etcd::{RangeRequest, RangeResponse};

use crate::Revision;
use crate::check::applied_changes::AppliedChanges;
use crate::check::{Violation, violation};
use crate::workload::{Answer, Call, Failure, History, Operation};

const COMPACTED: &str = "etcdserver: mvcc: required revision has been compacted";

/// Maps each value to the revisions that wrote it. Every write puts a unique value, so a value identifies its write.
pub(crate) fn revisions_by_value(applied_changes: &AppliedChanges) -> BTreeMap<&Bytes, Vec<Revision>> {
    let mut revisions = BTreeMap::<_, Vec<_>>::new();
    for (revision, change) in applied_changes.changes() {
        for kv in change.kvs.iter().filter(|kv| kv.version > 0) {
            let held = revisions.entry(&kv.value).or_default();
            if held.last() != Some(&revision) {
                held.push(revision);
            }
        }
    }
    revisions
}

pub(crate) fn writes_are_durable(history: &History, applied_changes: &AppliedChanges) -> Result<(), Violation> {
    let revisions = revisions_by_value(applied_changes);
    for (at, operation) in history.operations.iter().enumerate() {
        let (Some(value), Some(revision)) = (operation.call.value_written(), operation.revision_written()) else {
            continue;
        };
        let found = revisions.get(value);
        if !found.is_some_and(|found| found.contains(&revision)) {
            let message = format!("{operation} was acknowledged at revision {revision}, but is found at {found:?}");
            return violation("durability", history, &[at], message);
        }
    }
    Ok(())
}

pub(crate) fn writes_apply_once(history: &History, applied_changes: &AppliedChanges) -> Result<(), Violation> {
    let revisions = revisions_by_value(applied_changes);
    for (at, operation) in history.operations.iter().enumerate() {
        let Some(found) = operation.call.value_written().and_then(|value| revisions.get(value)) else { continue };
        let may_have_written =
            operation.revision_written().is_some() || matches!(operation.result, Err(Failure::Unknown(_)));
        if found.len() > usize::from(may_have_written) {
            return violation(
                "at most once",
                history,
                &[at],
                format!("{operation} took effect at revisions {found:?}"),
            );
        }
    }
    Ok(())
}

/// Checks that each response, serializable or not, shows exactly the state at the revision that it names.
pub(crate) fn reads_match_a_revision(history: &History, applied_changes: &AppliedChanges) -> Result<(), Violation> {
    for (at, operation) in history.operations.iter().enumerate() {
        let revision = operation.revision().unwrap_or(0);
        let sound = match (&operation.call, &operation.result) {
            _ if revision > applied_changes.revision() => false,
            _ if operation.is_drawn => true,
            (Call::Range(request), Ok(Answer::Range(response))) => {
                range_matches(request, response, revision, applied_changes)
            }
            (Call::Range(request), Err(Failure::Refused(reason))) if reason == COMPACTED => {
                request.revision > 0 && history.compaction_asked_by(operation.ended) > request.revision
            }
            (Call::Put(request), Ok(Answer::Put(response))) if request.prev_kv => {
                response.prev_kv.as_ref() == applied_changes.get(&request.key, revision - 1)
            }
            (Call::Delete(request), Ok(Answer::Delete(response))) => {
                let before = if response.deleted > 0 { revision - 1 } else { revision };
                response.prev_kvs == applied_changes.range(&request.key, &request.range_end, before)
                    && applied_changes.range(&request.key, &request.range_end, revision).is_empty()
            }
            (Call::Txn(request), Ok(Answer::Txn(response))) => {
                let branch = if response.succeeded { &request.success } else { &request.failure };
                branch.len() == response.responses.len()
                    && branch.iter().zip(&response.responses).all(|step| match (&step.0.request, &step.1.response) {
                        (Some(Request::RequestRange(request)), Some(Response::ResponseRange(response))) => {
                            range_matches(
                                request,
                                response,
                                response.header.unwrap_or_default().revision,
                                applied_changes,
                            )
                        }
                        (Some(Request::RequestRange(_)), _) => false,
                        _ => true,
                    })
            }
            _ => true,
        };
        if !sound {
            return violation(
                "true reads",
                history,
                &[at],
                format!("{operation} is not what revision {revision} held"),
            );
        }
    }
    Ok(())
}

fn range_matches(
    request: &RangeRequest,
    response: &RangeResponse,
    current: Revision,
    applied_changes: &AppliedChanges,
) -> bool {
    let revision = if request.revision > 0 { request.revision } else { current };
    let all = applied_changes.range(&request.key, &request.range_end, revision);
    let shown = if request.limit > 0 { all.len().min(request.limit as usize) } else { all.len() };
    (&response.kvs[..], response.count, response.more) == (&all[..shown], all.len() as i64, shown < all.len())
}

/// Checks that a linearizable response is no older than any response given before its request began, and that a
/// serializable one is no older than any that the same member gave, even before a restart.
pub(crate) fn revisions_follow_real_time(history: &History) -> Result<(), Violation> {
    let answered = history.operations.iter().enumerate().filter(|(_, operation)| operation.revision().is_some());
    let mut by_start: Vec<(usize, &Operation)> = answered.collect();
    let mut by_end = by_start.clone();
    by_start.sort_by_key(|(_, operation)| operation.began);
    by_end.sort_by_key(|(_, operation)| operation.ended);

    let mut finished = by_end.into_iter().peekable();
    // The highest revision shown so far, with its operation: for each member, and under `None` for all.
    let mut highest = BTreeMap::new();
    for (at, operation) in by_start {
        while let Some((earlier, done)) = finished.next_if(|(_, done)| done.ended < operation.began) {
            for scope in [None, Some(done.member)] {
                let slot = highest.entry(scope).or_insert((None, earlier));
                *slot = (*slot).max((done.revision(), earlier));
            }
        }
        let (checker, scope) = if operation.call.is_linearizable() {
            ("fresh reads", None)
        } else {
            ("monotonic member", Some(operation.member))
        };
        let Some(&(shown, earlier)) = highest.get(&scope) else { continue };
        if operation.revision() < shown || (operation.revision_written().is_some() && operation.revision() == shown) {
            let message = format!("{operation} began after {} had ended", history.operations[earlier]);
            return violation(checker, history, &[earlier, at], message);
        }
    }
    Ok(())
}

pub(crate) fn hashes_agree(history: &History) -> Result<(), Violation> {
    let mut first_seen = BTreeMap::new();
    for (at, operation) in history.operations.iter().enumerate() {
        let Ok(Answer::Hash(answer)) = &operation.result else { continue };
        let (hash, first) =
            *first_seen.entry((answer.hash_revision, answer.compact_revision)).or_insert((answer.hash, at));
        if hash != answer.hash {
            let message = format!("{operation} differs from {}", history.operations[first]);
            return violation("state hash", history, &[first, at], message);
        }
    }
    Ok(())
}
