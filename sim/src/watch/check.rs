//! Checks that a watch delivers exactly the true history from its start: in order, once, in whole revisions, no gaps.

use std::time::Duration;

use quorate_state::proto::etcd::watch_create_request::FilterType;
use quorate_state::proto::etcd::{WatchCreateRequest, WatchResponse};
use quorate_state::proto::mvcc::event::EventType;
use quorate_state::proto::mvcc::{Event, KeyValue};

use crate::Revision;
use crate::check::Violation;
use crate::check::applied_changes::{AppliedChanges, covers};
use crate::workload::{History, Login, WatchSession};

pub(crate) fn check(history: &History, applied_changes: &AppliedChanges) -> Result<(), Violation> {
    history.watches.iter().try_for_each(|session| {
        check_session(session, history, applied_changes).map_err(|(at, problem)| {
            let WatchSession { member, request: WatchCreateRequest { key, start_revision, .. }, .. } = session;
            let (checker, server) = member
                .map_or(("proxied watch", "the proxy".to_owned()), |member| ("watch", format!("member {member}")));
            let message = format!("the watch of {key:?} from revision {start_revision} on {server} {problem}");
            Violation { checker, message, at, operations: Vec::new() }
        })
    })
}

fn check_session(
    session: &WatchSession,
    history: &History,
    applied_changes: &AppliedChanges,
) -> Result<(), (Duration, String)> {
    let request = &session.request;
    let Some(((created_at, created), responses)) = session.responses.split_first() else { return Ok(()) };
    // The checker of permissions judges why a user's watch was refused or cancelled.
    let lacks_rights = |response: &WatchResponse| session.login != Login::ROOT && !response.cancel_reason.is_empty();
    if lacks_rights(created) {
        return Ok(());
    } else if !created.created || created.canceled {
        return Err((*created_at, format!("was not created: {created:?}")));
    }
    let start = if request.start_revision > 0 {
        request.start_revision
    } else {
        created.header.unwrap_or_default().revision + 1
    };
    if request.start_revision == 0 {
        let before = history
            .operations
            .iter()
            .filter(|earlier| Some(earlier.member) == session.member && earlier.ended < session.began);
        if let Some(shown) = before.filter_map(|earlier| earlier.revision()).find(|&shown| shown >= start) {
            return Err((*created_at, format!("took {start} for the future, though that member had shown {shown}")));
        }
    }
    let wanted = |kv: &&KeyValue| {
        let filter = if kv.version == 0 { FilterType::Nodelete } else { FilterType::Noput };
        covers(&request.key, &request.range_end, &kv.key) && !request.filters().any(|skipped| skipped == filter)
    };
    let owed = applied_changes.changes().filter(|&(revision, _)| revision >= start).flat_map(|(_, change)| &change.kvs);
    let mut owed = owed.filter(wanted).peekable();
    // The revision through which the client may assume that all events have been delivered.
    let mut through = start - 1;
    check_header(created, owed.peek()).map_err(|problem| (*created_at, problem))?;

    for (at, response) in responses {
        let fail = |problem: String| Err((*at, problem));
        let compacted_at_most = history.compaction_asked_by(*at);
        if response.canceled {
            check_header(response, owed.peek()).or_else(fail)?;
            let justified = response.compact_revision > through + 1 && response.compact_revision <= compacted_at_most;
            let was_asked = response.compact_revision == 0 && session.cancelled_at.is_some_and(|asked| asked <= *at);
            return if justified || was_asked || lacks_rights(response) {
                Ok(())
            } else {
                fail(format!("was cancelled after revision {through}: {response:?}"))
            };
        }
        if response.events.is_empty() {
            let revision = response.header.unwrap_or_default().revision;
            if let Some(skipped) = owed.peek().filter(|kv| kv.mod_revision <= revision) {
                return fail(format!("had progress to {revision} before the event of {}", skipped.mod_revision));
            } else if revision < through || revision > applied_changes.revision() {
                return fail(format!("had progress to {revision} after {through}"));
            }
            through = revision;
        }
        for event in &response.events {
            let Some(kv) = owed.next().filter(|&kv| event.kv.as_ref() == Some(kv)) else {
                return fail(format!("got {:?} after revision {through}, which is not the next event", event.kv));
            };
            if !describes(event, kv, request.prev_kv, compacted_at_most, applied_changes) {
                return fail(format!("got a wrong type or previous value: {event:?}"));
            }
            through = kv.mod_revision;
        }
        let ends_inside_a_revision =
            !response.events.is_empty() && owed.peek().is_some_and(|kv| kv.mod_revision == through);
        if ends_inside_a_revision != response.fragment || (response.fragment && !request.fragment) {
            return fail(format!("got revision {through} in parts, or marked as a fragment when whole"));
        }
        // The fragments of a revision count as one response, and clients go by the first one's header.
        let named = response.header.unwrap_or_default().revision;
        if named < through || (response.fragment && named > through) {
            return fail(format!("got events of revision {through} under a header of {named}"));
        } else if !response.fragment {
            check_header(response, owed.peek()).or_else(fail)?;
        }
    }
    Ok(())
}

/// Checks that the response's header is not ahead of the next undelivered event, since clients resume from headers.
fn check_header(response: &WatchResponse, next: Option<&&KeyValue>) -> Result<(), String> {
    let named = response.header.unwrap_or_default().revision;
    match next {
        Some(kv) if kv.mod_revision <= named => {
            Err(format!("had a header of {named} before the event of {}", kv.mod_revision))
        }
        _ => Ok(()),
    }
}

/// Whether the event has the right type and previous value. That may be missing only if compaction could remove it.
fn describes(
    event: &Event,
    kv: &KeyValue,
    with_previous: bool,
    compacted_at_most: Revision,
    applied_changes: &AppliedChanges,
) -> bool {
    // A key that is created has none, even if the same transaction has just deleted it.
    let previous = applied_changes.get(&kv.key, kv.mod_revision - 1).filter(|_| with_previous && kv.version != 1);
    let may_be_gone = kv.mod_revision <= compacted_at_most && event.prev_kv.is_none();
    (event.r#type() == EventType::Delete) == (kv.version == 0) && (event.prev_kv.as_ref() == previous || may_be_gone)
}
