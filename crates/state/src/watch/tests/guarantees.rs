//! Property tests of watches under tiny limits, with slow clients, compactions and snapshots.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::client::Client;
use crate::Store;
use crate::proto::etcd::watch_request::RequestUnion;
use crate::proto::etcd::{WatchCancelRequest, WatchCreateRequest, WatchProgressRequest, WatchRequest};
use crate::proto::store::command::Action;
use crate::testing::model::Model;
use crate::testing::requests::{ValueKind, key, range_end, resolve_revision, resolve_revisions};
use crate::testing::{cases, command, rebase, reloaded};
use crate::watch::{Limits, Polled, StreamId, Watches};

#[derive(Clone, Debug)]
enum Step {
    Apply(Vec<Action>),
    /// The member misses these commands, and is sent a snapshot.
    Restore(Vec<Action>),
    Rebase,
    Request(usize, RequestUnion),
    Poll(usize, usize),
    ProgressTimer(usize),
    Reconnect(usize),
}

fn create() -> impl Strategy<Value = WatchCreateRequest> {
    let start = prop_oneof![5 => Just(0), 8 => 1..15i64, 1 => Just(-1), 1 => 100..110i64];
    let id = prop_oneof![Just(0), -2..4i64];
    let filters = prop_oneof![3 => Just(Vec::new()), 1 => vec(0..3, 1..3)];
    (key(), range_end(), start, id, filters, any::<[bool; 3]>()).prop_map(
        |(key, range_end, start_revision, watch_id, filters, [progress_notify, prev_kv, fragment])| {
            WatchCreateRequest { key, range_end, start_revision, progress_notify, filters, prev_kv, watch_id, fragment }
        },
    )
}

fn step() -> impl Strategy<Value = Step> {
    let request = prop_oneof![
        4 => create().prop_map(RequestUnion::CreateRequest),
        1 => (-2..5i64).prop_map(|watch_id| RequestUnion::CancelRequest(WatchCancelRequest { watch_id })),
        2 => Just(RequestUnion::ProgressRequest(WatchProgressRequest {})),
    ];
    let action = ValueKind::Sensible.action();
    prop_oneof![
        30 => vec(action.clone(), 1..4).prop_map(Step::Apply),
        2 => vec(action, 0..8).prop_map(Step::Restore),
        3 => Just(Step::Rebase),
        25 => (0..2usize, request).prop_map(|(stream, request)| Step::Request(stream, request)),
        30 => (0..2usize, 1..8usize).prop_map(|(stream, times)| Step::Poll(stream, times)),
        8 => (0..2usize).prop_map(Step::ProgressTimer),
        1 => (0..2usize).prop_map(Step::Reconnect),
    ]
}

fn limits() -> impl Strategy<Value = Limits> {
    let sizes = || select(&[1, 150, 400, 2000, 1 << 20][..]);
    (sizes(), sizes(), select(&[1, 3, 1000][..]), 3..12usize).prop_map(
        |(outbox_bytes, response_bytes, catch_up_changes, watches_per_stream)| Limits {
            all_outboxes_bytes: usize::MAX,
            all_watches_bytes: usize::MAX,
            outbox_bytes,
            response_bytes,
            catch_up_changes,
            watches_per_stream,
        },
    )
}

struct Stream {
    id: StreamId,
    client: Client,
    /// Whether the stream was idle at its last poll, and nothing has woken it since.
    asleep: bool,
}

struct World {
    limits: Limits,
    store: Store,
    model: Model,
    watches: Watches,
    streams: [Stream; 2],
}

fn connect(watches: &mut Watches) -> Stream {
    Stream { id: watches.open(), client: Client::default(), asleep: false }
}

impl World {
    fn new(limits: Limits) -> Self {
        let store = Store::default();
        let mut watches = Watches::new(limits, store.view());
        let streams = [(); 2].map(|()| connect(&mut watches));
        Self { limits, store, model: Model::default(), watches, streams }
    }

    fn apply(&mut self, actions: Vec<Action>) {
        for mut action in actions {
            resolve_revisions(&mut action, self.model.revision());
            let command = command(action);
            assert_eq!(self.store.apply(&command, false).is_ok(), self.model.apply(&command).is_ok());
        }
    }

    fn request(&mut self, at: usize, mut request: RequestUnion) {
        while !self.watches.has_room(self.streams[at].id) {
            assert!(self.poll(at), "a full outbox has nothing to send");
        }
        let stream = &mut self.streams[at];
        match &mut request {
            RequestUnion::CreateRequest(create) => {
                match create.start_revision {
                    100.. => create.start_revision += self.model.revision() - 99,
                    _ => resolve_revision(&mut create.start_revision, self.model.revision()),
                }
                stream.client.note_create(create, &self.model);
            }
            RequestUnion::CancelRequest(cancel) => stream.client.cancelling.push(cancel.watch_id),
            RequestUnion::ProgressRequest(_) => {}
        }
        stream.asleep = false;
        self.watches.handle_request(stream.id, WatchRequest { request_union: Some(request) }, self.store.view());
    }

    /// Polls one stream, and returns whether it may have more to send.
    fn poll(&mut self, at: usize) -> bool {
        let stream = &mut self.streams[at];
        let polled = self.watches.poll(stream.id, self.store.view()).unwrap();
        assert!(!stream.asleep || polled == Polled::Idle, "the stream was not woken for {polled:?}");
        match &polled {
            Polled::Response(response) => stream.client.receive(response, &self.model, &self.limits),
            Polled::Busy => {}
            Polled::Broken => {
                assert!(stream.client.awaits_fragment_of.is_some(), "only a revision that has left in part can break");
                self.take(Step::Reconnect(at));
                return true;
            }
            Polled::Idle => {
                stream.client.assert_owed_nothing(&self.model);
                assert_eq!(self.watches.outbox_bytes(stream.id), 0);
                stream.asleep = true;
            }
        }
        !stream.asleep
    }

    fn drain(&mut self, at: usize) {
        assert!((0..100_000).any(|_| !self.poll(at)), "the stream never caught up");
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Apply(actions) => {
                self.apply(actions);
                let woken = self.watches.publish(self.store.view()).unwrap();
                self.streams.iter_mut().for_each(|stream| stream.asleep &= !woken.contains(&stream.id));
            }
            Step::Restore(actions) => {
                self.apply(actions);
                self.store = reloaded(&self.store);
                self.watches.handle_restore(self.store.view());
                self.streams.iter_mut().for_each(|stream| stream.asleep = false);
            }
            Step::Rebase => {
                let image = self.store.freeze();
                rebase(&mut self.store, image);
            }
            Step::Request(at, request) => self.request(at, request),
            Step::Poll(at, times) => (0..times).for_each(|_| _ = self.poll(at)),
            Step::ProgressTimer(at) => {
                self.streams[at].asleep = false;
                self.watches.handle_progress_timer(self.streams[at].id, self.store.view());
            }
            Step::Reconnect(at) => {
                self.watches.close(self.streams[at].id);
                self.streams[at] = connect(&mut self.watches);
            }
        }
        // An outbox with any capacity left takes one more run of history, and the replies that go with it.
        let bound = self.limits.outbox_bytes + self.limits.response_bytes + 256;
        assert!(self.streams.iter().all(|stream| self.watches.outbox_bytes(stream.id) <= bound));
    }
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn every_client_sees_exactly_its_history(limits in limits(), steps in vec(step(), 1..150)) {
        let mut world = World::new(limits);
        steps.into_iter().for_each(|step| world.take(step));
        for at in 0..2 {
            world.drain(at);
            world.streams[at].client.progress = None;
            world.request(at, RequestUnion::ProgressRequest(WatchProgressRequest {}));
            world.drain(at);
            let (client, revision) = (&world.streams[at].client, world.model.revision());
            let latest_start = client.open.values().map(|watch| watch.start).max();
            assert_eq!(client.progress, latest_start.filter(|&start| start <= revision + 1).map(|_| revision));
        }
    }
}
