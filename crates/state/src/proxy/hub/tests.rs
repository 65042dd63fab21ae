//! Streams with many watches, between a cluster and clients that both act at random.

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::Revision;
use crate::proto::mvcc::{Event, KeyValue};
use crate::testing::cases;
use crate::watch::ResponseJoiner;

const KEYS: [&str; 2] = ["a", "b"];
/// The first two streams have one token, and the third another.
const TOKENS: [&str; 3] = ["ann", "ann", "bob"];

#[derive(Clone, Debug)]
enum Step {
    Write(usize),
    Compact,
    Create { stream: usize, key: usize, back: Option<i64> },
    Cancel(usize),
    AskProgress(usize),
    Read(usize),
    Serve(usize),
    Lose(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let (stream, key) = (0..TOKENS.len(), 0..KEYS.len());
    prop_oneof![
        8 => key.clone().prop_map(Step::Write),
        1 => Just(Step::Compact),
        4 => (stream.clone(), key, prop::option::of(-3..12_i64)).prop_map(|(stream, key, back)| Step::Create { stream, key, back }),
        1 => stream.clone().prop_map(Step::Cancel),
        3 => stream.clone().prop_map(Step::AskProgress),
        6 => stream.prop_map(Step::Read),
        20 => any::<usize>().prop_map(Step::Serve),
        2 => any::<usize>().prop_map(Step::Lose),
    ]
}

/// The simulated cluster's side of a feed.
struct Served {
    key: usize,
    next: i64,
    is_asked: bool,
}

/// The simulated client's side of a watch.
struct Seen {
    key: usize,
    through: i64,
    has_progress: bool,
}

struct World {
    hub: Hub,
    /// The key that each revision wrote.
    history: Vec<usize>,
    compacted: i64,
    feeds: BTreeMap<FeedId, Option<Served>>,
    streams: [StreamId; 3],
    last_id: WatchId,
    seen: [BTreeMap<WatchId, Seen>; 3],
}

impl World {
    fn new() -> Self {
        let mut hub = Hub::new(Limits { outbox_bytes: 300, ..Limits::default() });
        let streams = TOKENS.map(|_| hub.open(false));
        Self {
            hub,
            history: vec![0],
            compacted: 0,
            feeds: BTreeMap::new(),
            streams,
            last_id: 0,
            seen: Default::default(),
        }
    }

    fn header(&self) -> ResponseHeader {
        ResponseHeader { revision: self.history.len() as i64, ..ResponseHeader::default() }
    }

    fn writes(&self, key: usize, from: i64) -> Vec<i64> {
        (1..)
            .zip(&self.history)
            .filter(|&(revision, &written)| revision >= from && written == key)
            .map(|write| write.0)
            .collect()
    }

    fn take(&mut self, step: Step) {
        let pick = |feeds: &BTreeMap<FeedId, _>, at: usize| feeds.keys().nth(at % feeds.len().max(1)).copied();
        match step {
            Step::Write(key) => self.history.push(key),
            Step::Compact => self.compacted = self.header().revision - 1,
            Step::Create { stream, key, back } => self.create(stream, key, back),
            Step::Cancel(stream) => self.hub.handle_cancel(self.streams[stream], self.last_id),
            Step::AskProgress(stream) => self.hub.handle_progress_request(self.streams[stream]),
            Step::Read(stream) => _ = self.read(stream),
            Step::Serve(at) => pick(&self.feeds, at).into_iter().for_each(|feed| self.serve(feed)),
            Step::Lose(at) => pick(&self.feeds, at).into_iter().for_each(|feed| {
                self.feeds.insert(feed, None);
                self.hub.handle_loss(feed);
            }),
        }
        for effect in self.hub.take_effects() {
            match effect {
                Effect::Open(feed) => assert!(self.feeds.insert(feed, None).is_none()),
                Effect::Close(feed) => assert!(self.feeds.remove(&feed).is_some()),
                Effect::AskProgress(feed) => {
                    self.feeds.get_mut(&feed).into_iter().flatten().for_each(|feed| feed.is_asked = true)
                }
                Effect::Wake(_) => {}
            }
        }
        assert_eq!(self.hub.stats().feeds, self.feeds.len());
    }

    fn create(&mut self, stream: usize, key: usize, back: Option<i64>) {
        let header = self.header();
        let start_revision = back.map_or(0, |back| (header.revision - back).max(1));
        let next = if start_revision == 0 { header.revision + 1 } else { start_revision };
        self.last_id += 1;
        let create =
            WatchCreateRequest { key: KEYS[key].into(), start_revision, watch_id: self.last_id, ..Default::default() };
        let feed = self.hub.handle_created(self.streams[stream], Some(TOKENS[stream].into()), &create, header);
        self.feeds.insert(feed.unwrap(), Some(Served { key, next, is_asked: false }));
        self.seen[stream].insert(self.last_id, Seen { key, through: -next, has_progress: false });
    }

    fn serve(&mut self, id: FeedId) {
        let (header, mut response) =
            (self.header(), WatchResponse { header: Some(self.header()), ..Default::default() });
        let Some(mut feed) = self.feeds.insert(id, None).flatten() else {
            let (_, create) = self.hub.request_for(id).unwrap();
            let key = KEYS.iter().position(|&key| create.key == key).unwrap();
            self.feeds.insert(id, Some(Served { key, next: create.start_revision, is_asked: false }));
            return self.hub.handle_opened(id, header);
        };
        if feed.next < self.compacted {
            return self.hub.handle_compacted(id, Revision(self.compacted));
        }
        for mod_revision in self.writes(feed.key, feed.next).into_iter().take(2) {
            let kv = KeyValue { key: KEYS[feed.key].into(), mod_revision, version: 1, ..KeyValue::default() };
            response.events.push(Event { kv: Some(kv), ..Event::default() });
            feed.next = mod_revision + 1;
        }
        if !response.events.is_empty() {
            self.hub.handle_response(id, response);
        } else if std::mem::take(&mut feed.is_asked) && feed.next <= header.revision + 1 {
            self.hub.handle_response(id, WatchResponse { watch_id: NO_WATCH, ..response });
        }
        self.feeds.insert(id, Some(feed));
    }

    /// Reads one response and checks it. Until the client sees a watch created, `through` is minus its start revision.
    fn read(&mut self, stream: usize) -> Option<()> {
        let response = ResponseJoiner::default().join(self.hub.poll(self.streams[stream])?.unwrap()).unwrap();
        let (mut seen, revision) = (std::mem::take(&mut self.seen[stream]), response.header.unwrap().revision);
        let is_meant = |(id, watch): &(&WatchId, &mut Seen)| {
            **id == response.watch_id || (response.watch_id == NO_WATCH && watch.through >= 0)
        };
        for (_, watch) in seen.iter_mut().filter(is_meant) {
            let owed = self.writes(watch.key, watch.through + 1);
            if response.created {
                watch.through = -watch.through - 1;
            } else if response.canceled {
                assert!(response.compact_revision == 0 || watch.through + 1 < response.compact_revision);
            } else if response.events.is_empty() {
                assert!(revision >= watch.through && owed.iter().all(|&owed| owed > revision), "false progress");
                (watch.through, watch.has_progress) = (revision, true);
            } else {
                let got: Vec<_> = response.events.iter().map(|event| event.kv.as_ref().unwrap().mod_revision).collect();
                assert!(owed.starts_with(&got), "{got:?} in place of {owed:?}");
                watch.through = got[got.len() - 1];
            }
            let next = self.writes(watch.key, watch.through + 1).into_iter().find(|&next| next > 1);
            assert!(next.is_none_or(|next| next > revision), "a header is ahead of an event");
        }
        seen.retain(|&id, _| !(response.canceled && id == response.watch_id));
        self.seen[stream] = seen;
        Some(())
    }

    fn settle(&mut self) {
        for at in 0..600 {
            self.take(Step::Serve(at));
            (0..TOKENS.len()).for_each(|stream| self.take(Step::Read(stream)));
        }
    }
}

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn every_watch_gets_the_truth_and_in_the_end_shares_with_its_own_token_alone(steps in vec(step(), 0..200)) {
        let mut world = World::new();
        steps.into_iter().for_each(|step| world.take(step));
        [0, 1, 0, 1, 0, 1].into_iter().for_each(|key| world.take(Step::Write(key)));
        world.settle();
        world.seen.iter_mut().flat_map(BTreeMap::values_mut).for_each(|watch| watch.has_progress = false);
        (0..TOKENS.len()).for_each(|stream| world.take(Step::AskProgress(stream)));
        world.settle();

        let mut topics = std::collections::BTreeSet::new();
        for (token, watch) in TOKENS.iter().zip(&world.seen).flat_map(|(token, seen)| seen.values().map(move |watch| (token, watch))) {
            assert!(watch.has_progress && watch.through == world.header().revision);
            topics.insert((token, watch.key));
        }
        assert_eq!(world.feeds.len(), topics.len());
        world.streams.into_iter().for_each(|stream| world.hub.close(stream));
        assert_eq!(Stats { events_shared: 0, ..world.hub.stats() }, Stats::default());
    }
}

#[test]
fn a_watch_does_not_resume_in_another_cluster() {
    let mut world = World::new();
    world.take(Step::Create { stream: 0, key: 0, back: None });
    world.take(Step::Read(0));
    world.hub.handle_opened(1, ResponseHeader { cluster_id: 9, ..world.header() });
    let batch = world.hub.poll(world.streams[0]).unwrap().unwrap().head.unwrap();
    assert!(batch.canceled && batch.cancel_reason.contains("restored"), "{batch:?}");
}

#[test]
fn an_outage_ends_only_the_streams_that_need_a_leader() {
    let mut hub = Hub::new(Limits::default());
    let [patient, needy] = [false, true].map(|needs_leader| {
        let stream = hub.open(needs_leader);
        hub.handle_created(stream, None, &WatchCreateRequest::default(), ResponseHeader::default());
        hub.poll(stream);
        stream
    });
    hub.handle_outage(1);
    assert!(hub.poll(patient).is_none());
    assert_eq!(hub.poll(needy).unwrap().err(), Some(ApiError::NoLeader));
}

fn events(mod_revision: i64, bytes: usize, fragment: bool) -> WatchResponse {
    let kv = KeyValue { mod_revision, version: 1, value: vec![0; bytes].into(), ..KeyValue::default() };
    WatchResponse { events: vec![Event { kv: Some(kv), ..Event::default() }], fragment, ..WatchResponse::default() }
}

/// Without this bound, every stream that does not read would keep a whole revision, however large.
#[test]
fn events_beyond_the_budget_end_the_stream_that_has_gone_unread_longest() {
    let mut hub = Hub::new(Limits { all_outboxes_bytes: 1_000_000, ..Limits::default() });
    let watch = |hub: &mut Hub, key: &'static str| {
        let (stream, create) = (hub.open(false), WatchCreateRequest { key: key.into(), ..Default::default() });
        let feed = hub.handle_created(stream, None, &create, ResponseHeader::default()).unwrap();
        hub.poll(stream);
        (stream, feed)
    };
    let all = ["a", "b", "c"].map(|key| watch(&mut hub, key));
    all.iter().for_each(|&(_, feed)| assert!(hub.handle_response(feed, events(2, 180_000, false))));
    assert_eq!(all.map(|(stream, _)| hub.poll(stream).unwrap().is_ok()), [false, true, true]);

    let (stream, feed) = watch(&mut hub, "d");
    assert_eq!([(); 3].map(|()| hub.handle_response(feed, events(3, 200_000, true))), [true, true, false]);
    assert!(hub.poll(stream).unwrap().unwrap().head.unwrap().cancel_reason.contains("too large"));
}
