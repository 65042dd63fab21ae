//! Fills a hub's memory with events that are seldom read, and checks which watches it parks, cancels and ends.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use prost::Message;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::{ResponseHeader, WatchCreateRequest, WatchResponse};
use quorate_state::proto::mvcc::{Event, KeyValue};
use quorate_state::proxy::hub::{Effect, FeedId, Hub, Stats};
use quorate_state::watch::{Limits, StreamId};

use crate::Revision;
use crate::check::expect::require;
use crate::dice::Dice;

const STEPS: usize = 200;
const REPLY_BYTES: usize = 128;
/// What the events of one response count beside their encoding.
const BATCH_OVERHEAD_BYTES: usize = 80;

/// A stream with one watch.
#[derive(Default)]
struct Stream {
    id: StreamId,
    topic: u8,
    start: Revision,
    /// What waits to be read: each revision with its size, or `None` for progress.
    waiting: VecDeque<(Option<Revision>, usize)>,
    is_parked: bool,
}

impl Stream {
    fn bytes(&self) -> usize {
        self.waiting.iter().map(|(_, bytes)| bytes).sum()
    }

    fn revisions(&self) -> impl Iterator<Item = (Revision, usize)> {
        self.waiting.iter().filter_map(|&(revision, bytes)| Some((revision?, bytes)))
    }
}

/// A feed, with the revision that is arriving on it in fragments.
#[derive(Clone, Copy, Default)]
struct Feed {
    topic: u8,
    revision: Revision,
    bytes: usize,
    events: usize,
}

struct Proxy {
    dice: Dice,
    hub: Hub,
    budget: usize,
    share: usize,
    revision: Revision,
    /// The streams, with the one that has gone unread longest first.
    streams: Vec<Stream>,
    feeds: BTreeMap<FeedId, Feed>,
    events_shared: usize,
    zeros: Bytes,
}

pub fn check(mut dice: Dice) -> Result<(), String> {
    let (budget, count) = dice.pick(&[(16 << 10, 4), (16 << 10, 10), (32 << 10, 16), (64 << 10, 8), (192 << 10, 3)]);
    let outbox_bytes = dice.pick(&[budget / 16, budget / 8, budget]);
    let hub = Hub::new(Limits { outbox_bytes, all_outboxes_bytes: budget, ..Limits::default() });
    let share = (budget / 4 / count).max(8 << 10).min(outbox_bytes);
    let (streams, feeds, zeros) = (Vec::new(), BTreeMap::new(), vec![0; budget / 4].into());
    let mut proxy = Proxy { dice, hub, budget, share, revision: 1, streams, feeds, events_shared: 0, zeros };
    let outcome = (0..STEPS).try_for_each(|_| {
        (proxy.streams.len()..count).for_each(|_| proxy.connect());
        proxy.step()
    });
    outcome.map_err(|problem| format!("{problem}, with {count} streams of {share} bytes and a budget of {budget}"))
}

/// The size of the events that wait on these streams, with shared ones counted once.
fn held_by(streams: &[Stream]) -> usize {
    BTreeMap::from_iter(streams.iter().flat_map(Stream::revisions)).values().sum()
}

impl Proxy {
    fn step(&mut self) -> Result<(), String> {
        let Stats { streams, watches, parked, feeds, events_shared } = self.hub.stats();
        let (count, parked_count) = (self.streams.len(), self.streams.iter().filter(|each| each.is_parked).count());
        let expected = [count, count, parked_count, self.feeds.len(), self.events_shared];
        let figures = [streams, watches, parked, feeds, events_shared as usize];
        require!(figures == expected, "the hub's figures are {figures:?}, and not {expected:?}");
        for (id, bytes) in self.streams.iter().map(|stream| (stream.id, stream.bytes())) {
            require!(self.hub.has_room(id) == (bytes < self.share), "room is misjudged at {bytes} bytes");
        }
        let feed = self.feeds.iter().nth(self.dice.below(feeds.max(1))).map(|(&id, &feed)| (id, feed));
        match (self.dice.below(20), feed) {
            (0..2, Some((id, feed))) if feed.bytes == 0 => self.send_progress(id, feed),
            (0..12, Some((id, feed))) => self.send_events(id, feed)?,
            _ => self.read()?,
        }
        self.take_effects();
        Ok(())
    }

    fn header(&self) -> ResponseHeader {
        ResponseHeader { revision: self.revision, ..ResponseHeader::default() }
    }

    fn take_effects(&mut self) -> Vec<Effect> {
        let effects = self.hub.take_effects();
        self.feeds.retain(|&id, _| !effects.contains(&Effect::Close(id)));
        effects
    }

    fn connect(&mut self) {
        let (id, topic) = (self.hub.open(false), self.dice.below(8) as u8);
        let create = WatchCreateRequest { key: vec![topic].into(), progress_notify: true, ..Default::default() };
        let feed = self.hub.handle_created(id, None, &create, self.header());
        self.feeds.extend(feed.map(|id| (id, Feed { topic, ..Feed::default() })));
        self.hub.poll(id);
        self.take_effects();
        self.streams.push(Stream { id, topic, start: self.revision + 1, ..Stream::default() });
    }

    fn read(&mut self) -> Result<(), String> {
        let mut stream = self.streams.remove(self.dice.below(self.streams.len()));
        let (bytes, due) = (stream.bytes(), stream.waiting.pop_front());
        let mut has_events = None;
        while let Some(piece) = self.hub.poll(stream.id) {
            let piece = piece.map_err(|error| format!("a stream ended unannounced, with {error:?}"))?;
            has_events = Some(!piece.events.is_empty());
            if piece.bytes_to_come == 0 {
                break;
            }
        }
        require!(has_events == due.map(|(revision, _)| revision.is_some()), "{due:?} was due on a stream");
        let resumes = self.take_effects().iter().any(|effect| matches!(effect, Effect::Open(_)));
        let may_resume = stream.is_parked && bytes < self.share.div_ceil(2);
        require!(resumes == may_resume, "with {bytes} bytes waiting, a parked watch resumes: {resumes}");
        if resumes {
            self.hub.close(stream.id)
        } else {
            self.streams.push(stream)
        }
        Ok(())
    }

    fn send_progress(&mut self, id: FeedId, feed: Feed) {
        self.hub.handle_response(id, WatchResponse { header: Some(self.header()), ..WatchResponse::default() });
        for stream in self.streams.iter_mut().filter(|stream| stream.topic == feed.topic && !stream.is_parked) {
            stream.waiting.extend((stream.bytes() < self.share).then_some((None, REPLY_BYTES)));
        }
    }

    /// Draws events whose size is a round part of the budget, so that limits are often met exactly.
    fn draw_events(&mut self, mod_revision: Revision, is_large: bool) -> WatchResponse {
        let parts = self.dice.pick(if is_large { &[4, 8, 8, 16][..] } else { &[4, 8, 16, 16, 32, 32, 64] });
        let length = self.budget / parts - BATCH_OVERHEAD_BYTES;
        let event =
            |value| Event { kv: Some(KeyValue { mod_revision, value, ..Default::default() }), ..Event::default() };
        // The long event comes last, so that all are packed together.
        let mut response =
            WatchResponse { events: vec![event(Bytes::new()); self.dice.below(3)], ..Default::default() };
        response.events.push(event(self.zeros.slice(..length)));
        let excess = response.encoded_len() - length;
        response.events.pop();
        response.events.push(event(self.zeros.slice(..length - excess)));
        response
    }

    fn send_events(&mut self, id: FeedId, mut feed: Feed) -> Result<(), String> {
        let is_begun = feed.bytes > 0;
        if !is_begun {
            self.revision += 1;
            feed.revision = self.revision;
        }
        let (response, fragment) =
            (self.draw_events(feed.revision, is_begun), self.dice.percent(if is_begun { 70 } else { 12 }));
        feed.bytes += response.encoded_len() + BATCH_OVERHEAD_BYTES;
        feed.events += response.events.len();
        let goes_on = self.hub.handle_response(id, WatchResponse { header: Some(self.header()), fragment, ..response });
        self.feeds.insert(id, if fragment { feed } else { Feed { topic: feed.topic, ..Feed::default() } });
        if fragment {
            return self.check_fragment(id, feed, goes_on);
        }
        require!(goes_on, "a call was dropped after a whole revision");
        self.check_ended_streams(feed.bytes)?;
        let mut receivers: usize = 0;
        for stream in self.streams.iter_mut().filter(|stream| stream.topic == feed.topic && !stream.is_parked) {
            stream.is_parked = stream.bytes() >= self.share;
            if !stream.is_parked && stream.start <= feed.revision {
                stream.waiting.push_back((Some(feed.revision), feed.bytes));
                receivers += 1;
            }
        }
        self.events_shared += receivers.saturating_sub(1) * feed.events;
        Ok(())
    }

    /// A revision may take half of the budget. Once all that are arriving take a quarter, only the largest goes on.
    fn check_fragment(&mut self, id: FeedId, feed: Feed, goes_on: bool) -> Result<(), String> {
        let all_bytes: usize = self.feeds.values().map(|feed| feed.bytes).sum();
        let is_largest = self.feeds.iter().all(|(&other, each)| other == id || each.bytes < feed.bytes);
        let is_too_large = feed.bytes > self.budget / 2;
        let may_go_on = !is_too_large && (all_bytes <= self.budget / 4 || is_largest);
        require!(goes_on == may_go_on, "a revision at {} of {all_bytes} bytes goes on: {goes_on}", feed.bytes);
        if !goes_on {
            self.hub.handle_loss(id);
            self.feeds.insert(id, Feed { topic: feed.topic, ..Feed::default() });
            for stream in self.streams.extract_if(.., |stream| stream.topic == feed.topic && !stream.is_parked) {
                let mut heads = std::iter::from_fn(|| self.hub.poll(stream.id)?.ok()).filter_map(|piece| piece.head);
                let is_cancelled = heads.any(|head| head.canceled && head.cancel_reason.contains("too large"));
                require!(is_cancelled == is_too_large, "at {} bytes, a watch is cancelled: {is_cancelled}", feed.bytes);
                self.hub.close(stream.id);
            }
        }
        Ok(())
    }

    /// Waiting events may take half of the budget. To make room for `bytes`, the hub ends the streams that have gone
    /// unread longest, until a quarter of the rest is free. It may end up to twice as many as that needs.
    fn check_ended_streams(&mut self, bytes: usize) -> Result<(), String> {
        let (effects, room) = (self.take_effects(), (self.budget / 2).saturating_sub(bytes));
        let holders = Vec::from_iter((0..self.streams.len()).filter(|&at| self.streams[at].revisions().count() > 0));
        let needed = holders.iter().take_while(|&&at| held_by(&self.streams[at..]) > room / 4 * 3).count();
        // A stream with responses waiting is woken only to be told of its end.
        let ended = holders.iter().take_while(|&&at| effects.contains(&Effect::Wake(self.streams[at].id))).count();
        let is_right = if ended == 0 { held_by(&self.streams) <= room } else { (needed..2 * needed).contains(&ended) };
        require!(is_right, "to make room for {bytes} bytes, {ended} streams were ended and not {needed}");
        for &at in holders[..ended].iter().rev() {
            let id = self.streams.remove(at).id;
            require!(
                matches!(self.hub.poll(id), Some(Err(ApiError::Unavailable(_)))),
                "a stream was not told of its end"
            );
            self.hub.close(id);
        }
        Ok(())
    }
}
