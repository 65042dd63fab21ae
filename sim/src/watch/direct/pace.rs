//! Checks that a search of history gives way to writes as often as the limit says, and not much more often.

use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{WatchCreateRequest, WatchRequest};
use quorate_state::watch::{Limits, Polled, Watches};

use super::history::{History, revision_of};
use crate::check::expect::require;

pub fn check(history: &History, limits: Limits) -> Result<(), String> {
    let (view, start_revision, step) = (history.store.view(), history.whole_since(), limits.catch_up_changes);
    let mut watches = Watches::new(limits, view);
    let stream = watches.open();
    // The watch covers all keys and filters out every event, so searching is all that its polls do.
    let (range_end, filters) = (vec![0].into(), vec![0, 1]);
    let create = WatchCreateRequest { range_end, filters, start_revision, ..WatchCreateRequest::default() };
    watches.handle_request(stream, WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) }, view);

    let searched = &history.events[history.events.partition_point(|event| revision_of(event) < start_revision)..];
    let revisions = searched.chunk_by(|one, next| revision_of(one) == revision_of(next));
    let large = Vec::from_iter(revisions.map(<[_]>::len).filter(|&changes| changes > step));
    // One poll may search a step, finish the revision in which that ends, and take a step into a large revision.
    let least = (searched.len() / (3 * step)).max(large.iter().map(|changes| changes.div_ceil(step)).sum());
    let most = searched.len() / step + 2 * large.len() + 3;
    let polls = (1..=most).find(|_| watches.poll(stream, view).expect("nothing is damaged") == Polled::Idle);
    require!(polls >= Some(least), "a search took {polls:?} polls, and not {least} to {most}");
    Ok(())
}
