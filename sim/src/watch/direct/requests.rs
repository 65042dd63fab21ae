//! Draws requests for watches, valid or not, and says which events they ask for.

use bytes::Bytes;
use quorate_state::proto::etcd::WatchCreateRequest;
use quorate_state::proto::etcd::watch_create_request::FilterType;
use quorate_state::proto::mvcc::{Event, KeyValue};

use super::history::{History, KEYS, key};
use crate::check::applied_changes::covers;
use crate::dice::Dice;

/// Draws the parts of a request that must be equal for a proxy to share the watch.
pub fn topic(dice: &mut Dice) -> WatchCreateRequest {
    let first = dice.below(KEYS);
    let (key, range_end) = match dice.below(12) {
        0..3 => (key(first), Bytes::new()),
        3..5 => (key(first), vec![0].into()),
        5..8 => (Bytes::new(), "l".into()),
        8..11 => (key(first), key(first + 1 + dice.below(5))),
        _ => (key(first), key(dice.below(KEYS))),
    };
    let filters = dice.pick(&[&[][..], &[], &[], &[], &[0], &[1], &[1, 0]]).to_vec();
    WatchCreateRequest { key, range_end, filters, prev_kv: dice.percent(50), ..WatchCreateRequest::default() }
}

pub fn create(topic: WatchCreateRequest, history: &History, dice: &mut Dice) -> WatchCreateRequest {
    let start_revision = match dice.below(20) {
        0..9 => 0,
        9..15 => (history.revision - dice.pick(&[-1, 0, 1, 2, 5, 12])).max(1),
        15..17 => history.compacted,
        17 => history.revision + dice.pick(&[2, 3, 5]),
        _ => dice.pick(&[-1, 1, history.compacted - 1]),
    };
    let watch_id = if dice.percent(65) { 0 } else { dice.below(9) as i64 - 2 };
    WatchCreateRequest {
        start_revision,
        watch_id,
        progress_notify: dice.percent(50),
        fragment: dice.percent(50),
        ..topic
    }
}

/// An empty key stands for the lowest one.
fn first_key(request: &WatchCreateRequest) -> &[u8] {
    if request.key.is_empty() { &[0] } else { &request.key }
}

pub fn key_bytes(request: &WatchCreateRequest) -> usize {
    first_key(request).len() + request.range_end.len()
}

/// Lengthens the request's keys by `bytes`.
pub fn pad(request: &mut WatchCreateRequest, bytes: usize) {
    request.range_end = [&request.range_end[..], &vec![b'z'; bytes]].concat().into();
}

/// A part of the reason for which the request is refused whatever the state, if it is.
pub fn flaw(request: &WatchCreateRequest) -> Option<&'static str> {
    let is_empty = !covers(first_key(request), &request.range_end, first_key(request));
    (request.start_revision < 0).then_some("has been compacted").or(is_empty.then_some("watcher range is empty"))
}

pub fn is_in_range(request: &WatchCreateRequest, event: &Event) -> bool {
    event.kv.as_ref().is_some_and(|kv| covers(first_key(request), &request.range_end, &kv.key))
}

pub fn is_filtered(request: &WatchCreateRequest, event: &Event) -> bool {
    let is_deletion = event.kv.as_ref().is_some_and(|kv| kv.version == 0);
    request.filters.contains(&if is_deletion { FilterType::Nodelete } else { FilterType::Noput }.into())
}

/// The bytes that the event counts against a member's limits, in the form that the request asks for.
pub fn size(request: &WatchCreateRequest, event: &Event) -> usize {
    let size = |kv: &KeyValue| kv.key.len() + kv.value.len() + 64;
    event.kv.iter().chain(event.prev_kv.iter().filter(|_| request.prev_kv)).map(size).sum()
}
