//! Serves many clients' watches from a few watches on the cluster, which are called *feeds*.
//!
//! Every watch begins with its own feed, so that the cluster checks its permissions and gives it its revision. Feeds
//! with the same `Topic` merge when no watch would miss an event. A watch whose client does not read is *parked*: it
//! leaves its feed, and later gets a new one that starts where it stopped.

mod feeds;
mod memory;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::feeds::{Feed, Feeds};
pub use self::feeds::{FeedId, Topic};
use self::memory::Delivered;
use self::stream::{Stream, Watch};
use crate::Revision;
use crate::error::ApiError;
use crate::proto::etcd::{ResponseHeader, WatchCreateRequest, WatchResponse};
use crate::watch::{
    EventBatch, EventBatches, Limits, NO_WATCH, PIECE_BYTES, ResponsePiece, STREAM_OVERHEAD_BYTES, StreamId, WatchId,
};

/// The limit on feeds. Each is a call on a connection that allows 65,536 at once, and other calls need some too.
const FEEDS_MAX: usize = 50_000;
pub const STALE_TOKEN: ApiError = ApiError::Unavailable("the watch's token has expired; log in and resume");

/// An action that the hub asks its caller to carry out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Open(FeedId),
    Close(FeedId),
    AskProgress(FeedId),
    /// The stream has something to send.
    Wake(StreamId),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub streams: usize,
    pub watches: usize,
    pub parked: usize,
    pub feeds: usize,
    /// How many events were sent to clients beyond those received from the cluster, thanks to shared feeds.
    pub events_shared: u64,
}

/// The proxy's watch state: the clients' streams, and the feeds that serve them.
pub struct Hub {
    limits: Limits,
    streams: BTreeMap<StreamId, Stream>,
    next_stream: StreamId,
    feeds: Feeds,
    effects: Vec<Effect>,
    events_shared: u64,
    delivered: Delivered,
    watches_bytes: usize,
    reads: u64,
}

/// The handling of clients' streams and requests.
impl Hub {
    pub fn new(limits: Limits) -> Self {
        let (streams, feeds) = (BTreeMap::new(), Feeds::default());
        let (effects, delivered) = Default::default();
        Self {
            limits,
            streams,
            next_stream: 0,
            feeds,
            effects,
            events_shared: 0,
            delivered,
            watches_bytes: 0,
            reads: 0,
        }
    }

    /// Takes the effects that the caller must carry out. Call it after any other method.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    pub fn stats(&self) -> Stats {
        Stats {
            streams: self.streams.len(),
            watches: self.streams.values().map(|stream| stream.watches.len()).sum(),
            parked: self.streams.values().map(|stream| stream.parked.len()).sum(),
            feeds: self.feeds.len(),
            events_shared: self.events_shared,
        }
    }

    pub fn open(&mut self, needs_leader: bool) -> StreamId {
        self.next_stream += 1;
        self.streams.insert(self.next_stream, Stream::new(needs_leader));
        self.next_stream
    }

    pub fn close(&mut self, stream_id: StreamId) {
        for (id, watch) in self.streams.remove(&stream_id).into_iter().flat_map(|stream| stream.watches) {
            self.watches_bytes -= watch.topic.cost();
            self.effects.extend(watch.feed.and_then(|feed| self.feeds.leave(feed, (stream_id, id))));
        }
    }

    /// Whether the stream's outbox is below its limit, so that its next request may be read.
    pub fn has_room(&self, stream_id: StreamId) -> bool {
        self.streams.get(&stream_id).is_some_and(|stream| stream.outbox.bytes() < self.outbox_bytes())
    }

    /// The limit on one outbox. The limits add up to a quarter of the budget, since a whole revision may exceed them.
    fn outbox_bytes(&self) -> usize {
        self.limits.outbox_bytes_among(4 * self.streams.len())
    }

    /// Adds a client's watch, which the cluster has created and answered with `header`. Returns the id of its new feed,
    /// or `None` if the proxy refuses the watch or the stream has closed.
    pub fn handle_created(
        &mut self,
        stream_id: StreamId,
        token: Option<Arc<str>>,
        create: &WatchCreateRequest,
        header: ResponseHeader,
    ) -> Option<FeedId> {
        let topic = Arc::new(Topic::new(token, header.cluster_id, create));
        let calls_bytes = (self.streams.len() + self.feeds.len()) * STREAM_OVERHEAD_BYTES;
        let stream = self.streams.get_mut(&stream_id)?;
        stream.header = header;
        let is_full = self.feeds.len() >= FEEDS_MAX
            || stream.watches.len() >= self.limits.watches_per_stream
            || stream.watches_bytes + topic.cost() > self.limits.all_watches_bytes / 4
            || self.watches_bytes + calls_bytes + topic.cost() > self.limits.all_watches_bytes;
        let id = if is_full { Err("quorate: the proxy has too many watches") } else { stream.id_for(create) };
        let id = id.inspect_err(|reason| self.refuse(stream_id, (*reason).to_owned())).ok()?;
        let next =
            if create.start_revision() == 0 { header.revision().saturating_add(1) } else { create.start_revision() };
        let feed = self.feeds.start(topic.clone(), next, (stream_id, id));
        self.change(stream_id, |stream| stream.add(id, Watch::new(topic, feed, next, create)));
        self.note_opened(feed, header, create.start_revision() != 0);
        Some(feed)
    }

    pub fn refuse(&mut self, stream_id: StreamId, cancel_reason: String) {
        let refusal = WatchResponse { created: true, canceled: true, cancel_reason, ..WatchResponse::default() };
        self.change(stream_id, |stream| stream.reply(NO_WATCH, refusal));
    }

    pub fn handle_cancel(&mut self, stream_id: StreamId, id: WatchId) {
        self.cancel((stream_id, id), WatchResponse::default());
    }

    pub fn handle_progress_request(&mut self, stream_id: StreamId) {
        let feeds = self.streams.get_mut(&stream_id).into_iter().flat_map(Stream::await_progress);
        self.effects.extend(feeds.map(Effect::AskProgress));
    }

    pub fn end(&mut self, stream_id: StreamId, error: ApiError) {
        self.change(stream_id, |stream| _ = stream.end.get_or_insert(error));
    }

    /// The next piece of the stream's responses. Call it only when the client can take one.
    pub fn poll(&mut self, stream_id: StreamId) -> Option<Result<ResponsePiece, ApiError>> {
        let (outbox_bytes, stream) = (self.outbox_bytes(), self.streams.get_mut(&stream_id)?);
        while stream.outbox.bytes() < outbox_bytes.div_ceil(2)
            && let Some((id, watch)) = stream.unpark()
        {
            let feed = self.feeds.start(watch.topic.clone(), watch.next, (stream_id, id));
            watch.feed = Some(feed);
            self.effects.push(Effect::Open(feed));
        }
        self.reads += 1;
        stream.read_at = self.reads;
        stream.pop(self.limits.response_bytes)
    }

    fn change(&mut self, stream_id: StreamId, change: impl FnOnce(&mut Stream)) {
        if let Some(stream) = self.streams.get_mut(&stream_id) {
            self.watches_bytes -= stream.watches_bytes;
            change(stream);
            self.watches_bytes += stream.watches_bytes;
        }
        self.effects.push(Effect::Wake(stream_id));
    }

    fn cancel(&mut self, (stream_id, id): (StreamId, WatchId), batch: WatchResponse) {
        let mut feed = None;
        self.change(stream_id, |stream| feed = stream.cancel(id, batch));
        self.effects.extend(feed.and_then(|feed| self.feeds.leave(feed, (stream_id, id))));
    }
}

/// The handling of what the cluster sends on feeds. Anything about a closed feed is ignored.
impl Hub {
    /// The auth token and the request with which to open a feed.
    pub fn request_for(&self, feed: FeedId) -> Option<(Option<Arc<str>>, WatchCreateRequest)> {
        self.feeds.get(feed).map(|feed| feed.topic.request_from(feed.next))
    }

    pub fn handle_opened(&mut self, id: FeedId, header: ResponseHeader) {
        self.note_opened(id, header, true);
    }

    fn note_opened(&mut self, id: FeedId, header: ResponseHeader, named_its_start: bool) {
        let Some(feed) = self.feeds.get_mut(id) else { return };
        if header.cluster_id != feed.topic.cluster_id {
            return self.handle_refusal(id, "quorate: the cluster has been restored or replaced");
        }
        feed.opened_at = Some(header.revision());
        feed.may_be_behind = named_its_start && header.revision() == (feed.next - 1).max(Revision(1));
        // Progress shows when the feed has caught up.
        // Also, a client's progress request may have been lost with the old call.
        let (streams, is_live) = (&self.streams, feed.is_live());
        if !is_live || feed.watches.iter().any(|(stream, id)| streams[stream].watches[id].awaits_progress) {
            self.effects.push(Effect::AskProgress(id));
        }
        self.merge(id);
    }

    /// Handles a feed's events or progress. Returns false if the caller must drop the feed's call, and reopen it later.
    pub fn handle_response(&mut self, id: FeedId, response: WatchResponse) -> bool {
        let (outbox_bytes, header) = (self.outbox_bytes(), response.header.unwrap_or_default());
        let Some(feed) = self.feeds.get_mut(id) else { return true };
        for batch in EventBatch::pack(&response.events, PIECE_BYTES.min(self.limits.response_bytes)) {
            feed.fragments_bytes += batch.bytes;
            feed.fragments.push(Arc::new(batch));
        }
        if response.fragment {
            return self.admit_fragments(id);
        }
        feed.fragments_bytes = 0;
        let batches = EventBatches::from(std::mem::take(&mut feed.fragments));
        let events = batches.all.iter().map(|batch| batch.events).sum::<usize>();
        if events > 0 {
            self.make_room_for(batches.bytes);
            self.delivered.add(&batches);
        }
        let feed = self.feeds.get_mut(id).expect("freeing memory closes no feed");
        feed.may_be_behind &= events > 0;
        // Prefer the last event's revision, since etcd's header can be ahead of the events in its response.
        let next = batches.all.last().map_or(header.revision(), |last| last.revision).saturating_add(1);
        feed.next = feed.next.max(next);
        let (mut parked, mut sent) = (Vec::new(), 0);
        for &(stream_id, watch_id) in &feed.watches {
            let stream = self.streams.get_mut(&stream_id).expect("a feed's watch has a stream");
            let (bytes_before, is_periodic) = (stream.outbox.bytes(), response.watch_id != NO_WATCH);
            stream.header = header;
            if events == 0 {
                stream.handle_progress(watch_id, next, is_periodic && bytes_before < outbox_bytes);
            } else if bytes_before < outbox_bytes && stream.end.is_none() {
                sent += stream.deliver(watch_id, &batches, events);
            } else {
                stream.park(watch_id);
                parked.push((stream_id, watch_id));
            }
            if bytes_before == 0 {
                self.effects.push(Effect::Wake(stream_id));
            }
        }
        self.events_shared += sent.saturating_sub(events) as u64;
        self.effects.extend(parked.into_iter().filter_map(|watch| self.feeds.leave(id, watch)));
        self.merge(id);
        true
    }

    /// Notes that a feed's call has ended, so that the feed has to be opened again.
    pub fn handle_loss(&mut self, id: FeedId) {
        self.feeds.get_mut(id).into_iter().for_each(Feed::lose);
    }

    /// Cancels the feed's watches that need compacted events. The others continue once the feed has been reopened.
    pub fn handle_compacted(&mut self, id: FeedId, oldest: Revision) {
        self.handle_loss(id);
        self.feeds.get_mut(id).into_iter().for_each(|feed| feed.next = oldest);
        for (stream_id, watch_id) in self.feeds.watches_of(id) {
            if self.streams[&stream_id].watches[&watch_id].next < oldest {
                self.cancel((stream_id, watch_id), WatchResponse { compact_revision: oldest.0, ..Default::default() });
            }
        }
    }

    pub fn handle_refusal(&mut self, id: FeedId, reason: &str) {
        for watch in self.feeds.watches_of(id) {
            self.cancel(watch, WatchResponse { cancel_reason: reason.to_owned(), ..WatchResponse::default() });
        }
    }

    /// Ends the streams on a feed whose token has expired. Only clients can get a new token, and they resume by
    /// themselves after this error.
    pub fn handle_stale_token(&mut self, id: FeedId) {
        for (stream_id, _) in self.feeds.watches_of(id) {
            self.end(stream_id, STALE_TOKEN);
        }
    }

    /// Ends the feed's streams that require a leader. Call it when the reachable members have none.
    pub fn handle_outage(&mut self, id: FeedId) {
        for (stream_id, _) in self.feeds.watches_of(id) {
            if self.streams[&stream_id].needs_leader {
                self.end(stream_id, ApiError::NoLeader);
            }
        }
    }

    fn merge(&mut self, id: FeedId) {
        while let Some((from, into)) = self.feeds.find_mergeable_pair(id) {
            let mut awaits_progress = false;
            for (stream_id, watch_id) in self.feeds.merge(from, into) {
                let watch = self.streams.get_mut(&stream_id).and_then(|stream| stream.watches.get_mut(&watch_id));
                let watch = watch.expect("a feed's watch exists");
                (watch.feed, awaits_progress) = (Some(into), awaits_progress || watch.awaits_progress);
            }
            self.effects.push(Effect::Close(from));
            self.effects.extend(awaits_progress.then_some(Effect::AskProgress(into)));
        }
    }
}
