//! Scenario tests of what a watch client may count on beyond the order of its events.

use quorate_log::memory::budgets::Budgets;

use crate::Store;
use crate::proto::etcd::watch_request::RequestUnion;
use crate::proto::etcd::{
    PutRequest, WatchCancelRequest, WatchCreateRequest, WatchProgressRequest, WatchRequest, WatchResponse,
};
use crate::proto::store::Command;
use crate::proto::store::command::Action;
use crate::testing::{compact, delete, put, rebase};
use crate::watch::interest::SEARCHED_BYTES_MAX;
use crate::watch::{Limits, Polled, StreamId, Watches};

const SMALL: Limits = Limits {
    outbox_bytes: 1000,
    response_bytes: 300,
    catch_up_changes: 4,
    watches_per_stream: 8,
    all_outboxes_bytes: 1 << 20,
    all_watches_bytes: 1 << 20,
};

struct Member {
    store: Store,
    watches: Watches,
    stream: StreamId,
}

impl Member {
    fn after(commands: impl IntoIterator<Item = Command>) -> Self {
        let store = Store::default();
        let mut watches = Watches::new(SMALL, store.view());
        let mut member = Self { stream: watches.open(), store, watches };
        member.apply(commands);
        member
    }

    fn apply(&mut self, commands: impl IntoIterator<Item = Command>) {
        for command in commands {
            self.store.apply(&command, false).unwrap();
            self.watches.publish(self.store.view()).unwrap();
        }
    }

    fn request(&mut self, request: RequestUnion) {
        self.watches.handle_request(self.stream, WatchRequest { request_union: Some(request) }, self.store.view());
    }

    fn watch(&mut self, key: &'static str, start_revision: i64) {
        let (key, prev_kv, progress_notify) = (key.into(), true, true);
        let create = WatchCreateRequest { key, start_revision, prev_kv, progress_notify, ..Default::default() };
        self.request(RequestUnion::CreateRequest(create));
        assert!(matches!(self.poll(), Polled::Response(WatchResponse { created: true, canceled: false, .. })));
    }

    fn poll(&mut self) -> Polled {
        self.watches.poll(self.stream, self.store.view()).unwrap()
    }

    fn drain(&mut self) -> Vec<WatchResponse> {
        let polls = std::iter::repeat_with(|| self.poll()).take_while(|polled| *polled != Polled::Idle);
        polls.filter_map(|polled| if let Polled::Response(response) = polled { Some(response) } else { None }).collect()
    }
}

fn puts(key: &'static str, count: usize) -> impl Iterator<Item = Command> {
    std::iter::repeat_n(put(key, "v"), count)
}

fn revisions(responses: &[WatchResponse]) -> Vec<i64> {
    responses
        .iter()
        .flat_map(|response| &response.events)
        .flat_map(|event| &event.kv)
        .map(|kv| kv.mod_revision)
        .collect()
}

#[test]
fn a_client_that_stops_reading_holds_little_memory_and_misses_nothing() {
    let mut member = Member::after([]);
    member.watch("k", 0);
    member.apply(puts("k", 500));
    assert!(member.watches.outbox_bytes(member.stream) < SMALL.outbox_bytes);
    assert_eq!(revisions(&member.drain()), Vec::from_iter(2..=501));
}

#[test]
fn a_client_that_falls_behind_the_compaction_point_is_told() {
    let mut member = Member::after([]);
    member.watch("k", 0);
    member.apply(puts("k", 100).chain([compact(90)]));
    let responses = member.drain();
    assert_eq!(revisions(&responses), Vec::from_iter(2..=9));
    assert!(matches!(responses.last(), Some(WatchResponse { canceled: true, compact_revision: 90, .. })));
}

#[test]
fn a_quiet_watch_outlives_any_compaction() {
    let mut member = Member::after([]);
    member.watch("quiet", 0);
    member.apply(puts("busy", 100).chain([compact(101), put("quiet", "")]));
    assert_eq!(revisions(&member.drain()), [102]);
}

#[test]
fn a_deletion_at_the_compaction_point_is_delivered_without_its_previous_value() {
    let mut member = Member::after([put("k", "v"), delete("k", ""), compact(3), put("other", "")]);
    member.watch("k", 3);
    let responses = member.drain();
    assert_eq!(revisions(&responses), [3]);
    assert_eq!(responses[0].events[0].prev_kv, None);
}

#[test]
fn progress_waits_for_a_long_search_that_gives_way_to_writes() {
    let mut member = Member::after(puts("other", 40).chain([put("k", "")]));
    member.watch("k", 1);
    member.request(RequestUnion::ProgressRequest(WatchProgressRequest {}));
    assert_eq!(member.poll(), Polled::Busy);
    let responses = member.drain();
    assert_eq!(revisions(&responses), [42]);
    assert_eq!(responses.last().map(|last| (last.watch_id, last.header.unwrap().revision)), Some((-1, 42)));
}

#[test]
fn progress_stops_waiting_for_a_watch_that_loses_its_permission() {
    let mut member = Member::after(puts("secret", 40));
    member.watch("open", 0);
    member.watch("secret", 1);
    member.request(RequestUnion::ProgressRequest(WatchProgressRequest {}));
    member.watches.cancel_unauthorized(member.stream, member.store.view(), |keys| {
        if keys.contains(b"secret") { Err(crate::error::ApiError::PermissionDenied) } else { Ok(()) }
    });
    assert_eq!(member.drain().last().map(|last| (last.watch_id, last.header.unwrap().revision)), Some((-1, 41)));
}

#[test]
fn the_limits_are_the_documented_parts_of_memory() {
    let mebibytes = |limits: Limits| {
        [limits.outbox_bytes, limits.all_outboxes_bytes, limits.all_watches_bytes].map(|bytes| bytes >> 20)
    };
    let small = Budgets { memory_bytes: 256 << 20, ..Budgets::FULL };
    assert_eq!([small, Budgets::FULL].map(Limits::for_member).map(mebibytes), [[2, 8, 16], [32, 128, 2048]]);
    assert_eq!(mebibytes(Limits::for_proxy(small)), [2, 64, 32]);
    assert_eq!(Limits::for_proxy(Budgets::FULL).outbox_bytes, 8 << 20);
}

#[test]
fn periodic_progress_comes_only_after_a_period_without_events() {
    let mut member = Member::after([]);
    member.watch("k", 0);
    member.apply([put("k", ""), put("other", "")]);
    member.drain();
    let periods = [(); 2].map(|()| {
        member.watches.handle_progress_timer(member.stream, member.store.view());
        member.drain().iter().map(|response| response.header.unwrap().revision).collect::<Vec<_>>()
    });
    assert_eq!(periods, [vec![], vec![3]]);
}

#[test]
fn a_search_through_few_but_large_values_gives_way_too() {
    let large = PutRequest { key: "other".into(), value: vec![0; SEARCHED_BYTES_MAX].into(), ..Default::default() };
    let mut member = Member::after([Command { action: Some(Action::Put(large)), ..put("", "") }, put("k", "")]);
    let create = WatchCreateRequest { key: "k".into(), start_revision: 1, ..Default::default() };
    member.request(RequestUnion::CreateRequest(create));
    assert!(matches!(member.poll(), Polled::Response(WatchResponse { created: true, .. })));
    assert_eq!(member.watches.stats().collect::<Vec<_>>(), [(1, 1)]);
    assert_eq!(revisions(&member.drain()), [3]);
}

/// Without a bound, a few thousand watches on long keys could take all of a member's memory.
#[test]
fn watches_take_a_bounded_amount_of_memory_and_give_it_back() {
    let store = Store::default();
    let mut watches = Watches::new(SMALL, store.view());
    let ask = |watches: &mut Watches, stream, request| {
        watches.handle_request(stream, WatchRequest { request_union: Some(request) }, store.view());
        matches!(watches.poll(stream, store.view()), Ok(Polled::Response(response)) if response.cancel_reason.is_empty())
    };
    let long =
        || RequestUnion::CreateRequest(WatchCreateRequest { key: vec![1; 240_000].into(), ..Default::default() });
    let streams = [(); 6].map(|()| watches.open());
    assert_eq!(streams.map(|stream| ask(&mut watches, stream, long())), [true, true, true, true, false, false]);

    ask(&mut watches, streams[0], RequestUnion::CancelRequest(WatchCancelRequest { watch_id: 0 }));
    watches.close(streams[1]);
    assert!(!ask(&mut watches, streams[2], long()), "one stream has only its share");
    watches.cancel_unauthorized(streams[2], store.view(), |_| Err(crate::error::ApiError::PermissionDenied));
    assert_eq!([0, 4, 5].map(|at| ask(&mut watches, streams[at], long())), [true; 3]);
}

fn many_keys(count: usize) -> impl Iterator<Item = Command> {
    (0..count).map(|number| put(format!("k{number:04}"), "v"))
}

fn watch_all(member: &mut Member, create: WatchCreateRequest) {
    let create = WatchCreateRequest { key: "k".into(), range_end: "l".into(), ..create };
    member.request(RequestUnion::CreateRequest(create));
    member.drain();
}

/// Applying must not match every event of a large delete against every watch, even those that filter it out.
#[test]
fn a_large_revision_takes_its_watches_out_of_the_matching_and_leaves_the_others() {
    let mut member = Member::after(many_keys(100));
    for filters in [vec![], vec![1]] {
        watch_all(&mut member, WatchCreateRequest { filters, ..Default::default() });
    }
    member.watch("other", 0);
    member.apply([delete("k", "l")]);
    assert_eq!((member.watches.live_count(), member.watches.outbox_bytes(member.stream)), (1, 0));
    assert_eq!(revisions(&member.drain()), [102; 100]);
    assert_eq!(member.watches.live_count(), 3);
}

#[test]
fn a_narrow_watch_does_not_search_all_of_a_large_revision() {
    let mut member = Member::after(many_keys(1000).chain([delete("k", "l")]));
    member.watch("k0500", 1002);
    let polls: Vec<_> = std::iter::repeat_with(|| member.poll()).take_while(|polled| *polled != Polled::Idle).collect();
    assert!(polls.len() <= 3, "{} polls", polls.len());
    assert_eq!(polls.iter().filter(|polled| matches!(polled, Polled::Response(_))).count(), 1);
}

/// The first streams get large shares of the outbox capacity, and must not keep them as more streams open.
#[test]
fn streams_that_open_one_after_another_stay_within_the_bound_on_all() {
    let limits = Limits { outbox_bytes: 1 << 20, all_outboxes_bytes: 1 << 20, ..SMALL };
    let (mut store, mut streams) = (Store::default(), Vec::new());
    let mut watches = Watches::new(limits, store.view());
    for _ in 0..16 {
        let (stream, create) = (watches.open(), WatchCreateRequest { key: "k".into(), ..Default::default() });
        let request = WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) };
        watches.handle_request(stream, request, store.view());
        streams.push(stream);
        let large = PutRequest { key: "k".into(), value: vec![0; 30_000].into(), ..Default::default() };
        for _ in 0..40 {
            store.apply(&Command { action: Some(Action::Put(large.clone())), ..put("", "") }, false).unwrap();
            watches.publish(store.view()).unwrap();
        }
    }
    assert!(streams.iter().map(|&stream| watches.outbox_bytes(stream)).sum::<usize>() < 17 << 16);
}

#[test]
fn a_response_whose_rest_has_been_compacted_away_is_never_completed() {
    for (prev_kv, compacted) in [(false, 103), (true, 102)] {
        let mut member = Member::after(many_keys(100));
        watch_all(&mut member, WatchCreateRequest { prev_kv, ..Default::default() });
        member.apply([delete("k", "l")]);
        let poll = |member: &mut Member| member.watches.poll_to_send(member.stream, member.store.view()).unwrap();
        while !matches!(poll(&mut member), Polled::Response(_)) {}
        member.apply([put("other", ""), compact(compacted)]);
        let image = member.store.freeze();
        rebase(&mut member.store, image);
        loop {
            match poll(&mut member) {
                Polled::Broken => break,
                Polled::Response(piece) => assert!(piece.bytes_to_come > 0),
                polled => assert!(matches!(polled, Polled::Busy)),
            }
        }
    }
}
