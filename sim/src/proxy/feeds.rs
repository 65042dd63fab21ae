//! The cluster behind a hub: a real member's watches, and the calls on which they serve the hub's feeds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{
    ResponseHeader, WatchCreateRequest, WatchProgressRequest, WatchRequest, WatchResponse,
};
use quorate_state::proxy::hub::{FeedId, Hub};
use quorate_state::watch::{Limits, Polled, StreamId, Watches};

use crate::Revision;
use crate::check::expect::require;
use crate::dice::Dice;
use crate::watch::direct::history::{History, revision_of};

pub const CLUSTER_ID: u64 = 7;

/// What watches must have in common to share a feed: the token, the keys, the filters and `prev_kv`.
pub type Topic = (Option<Arc<str>>, Bytes, Bytes, BTreeSet<i32>, bool);

pub fn topic_of(token: &Option<Arc<str>>, request: &WatchCreateRequest) -> Topic {
    let filters = request.filters.iter().copied().collect();
    (token.clone(), request.key.clone(), request.range_end.clone(), filters, request.prev_kv)
}

pub struct Feed {
    pub topic: Topic,
    /// The first revision that the hub has not had whole on this feed.
    pub next: Revision,
    /// The feed's stream on the member, and the revision when that was opened.
    pub call: Option<(StreamId, Revision)>,
}

pub struct Cluster {
    pub history: History,
    pub feeds: BTreeMap<FeedId, Feed>,
    pub watches: Watches,
    /// Whether a new watch's header has the current revision even if it starts in the past, as in etcd.
    is_etcd: bool,
}

impl Cluster {
    pub fn new(dice: &mut Dice) -> Self {
        let history = History::new(&[2, 2, 64]);
        let (outbox_bytes, response_bytes) = (dice.pick(&[1024, 1 << 20]), dice.pick(&[256, 1024]));
        let watches = Watches::new(Limits { outbox_bytes, response_bytes, ..Limits::default() }, history.store.view());
        Self { history, feeds: BTreeMap::new(), watches, is_etcd: dice.percent(30) }
    }

    pub fn write(&mut self, dice: &mut Dice) {
        (0..dice.pick(&[1, 1, 3])).for_each(|_| self.history.change(dice));
        self.watches.publish(self.history.store.view()).expect("nothing is damaged");
    }

    /// Opens a call with one watch. Returns the call and the header of its first response, or why it was refused.
    pub fn call(&mut self, request: WatchCreateRequest) -> Result<((StreamId, Revision), ResponseHeader), String> {
        let stream = self.watches.open();
        self.send(stream, RequestUnion::CreateRequest(request));
        let Polled::Response(created) = self.poll(stream) else { panic!("a request for a watch gets a reply") };
        if created.canceled {
            self.watches.close(stream);
            return Err(created.cancel_reason);
        }
        let (header, current) = (created.header.unwrap_or_default(), self.history.revision);
        Ok(((stream, current), if self.is_etcd { ResponseHeader { revision: current, ..header } } else { header }))
    }

    pub fn ask_progress(&mut self, id: FeedId) {
        if let Some((stream, _)) = self.feeds.get(&id).and_then(|feed| feed.call) {
            self.send(stream, RequestUnion::ProgressRequest(WatchProgressRequest {}));
        }
    }

    pub fn fire_progress_timers(&mut self) {
        for (stream, _) in self.feeds.values().filter_map(|feed| feed.call) {
            self.watches.handle_progress_timer(stream, self.history.store.view());
        }
    }

    pub fn hang_up(&mut self, id: FeedId) {
        if let Some((stream, _)) = self.feeds.get_mut(&id).and_then(|feed| feed.call.take()) {
            self.watches.close(stream);
        }
    }

    pub fn lose(&mut self, id: FeedId, hub: &mut Hub) {
        self.hang_up(id);
        hub.handle_loss(id);
    }

    /// Compacts at `revision` if that can be done, and loses every call.
    pub fn compact_and_restart(&mut self, revision: Revision, hub: &mut Hub) {
        if (self.history.whole_since()..=self.history.revision).contains(&revision) {
            self.history.compact(revision);
            Vec::from_iter(self.feeds.keys().copied()).into_iter().for_each(|id| self.lose(id, hub));
        }
    }

    /// Opens the feed, or gives the hub its next response. Returns whether there was anything to do.
    pub fn serve(&mut self, id: FeedId, hub: &mut Hub) -> Result<bool, String> {
        let Some(feed) = self.feeds.get(&id) else { return Ok(false) };
        let Some((stream, _)) = feed.call else {
            let (token, request) = hub.request_for(id).ok_or("a feed that was not closed has no request")?;
            let is_right = topic_of(&token, &request) == feed.topic && request.start_revision == feed.next;
            // Without fragments, the hub could not bound the memory of a revision.
            require!(is_right && request.fragment, "a feed at revision {} is opened with {request:?}", feed.next);
            let (call, header) = self.call(request)?;
            self.feeds.entry(id).and_modify(|feed| feed.call = Some(call));
            hub.handle_opened(id, header);
            return Ok(true);
        };
        match self.poll(stream) {
            Polled::Idle => return Ok(false),
            Polled::Busy => {}
            Polled::Broken => return Err("a stream broke though no history was dropped".to_owned()),
            Polled::Response(response) if response.canceled => {
                self.hang_up(id);
                self.feeds.entry(id).and_modify(|feed| feed.next = response.compact_revision);
                hub.handle_compacted(id, response.compact_revision());
            }
            Polled::Response(response) => {
                let through = response.events.last().map_or(response.header.unwrap_or_default().revision, revision_of);
                if !response.fragment {
                    self.feeds.entry(id).and_modify(|feed| feed.next = through + 1);
                }
                require!(hub.handle_response(id, response), "the hub dropped a call though it has memory");
            }
        }
        Ok(true)
    }

    /// Checks that another feed can take over this one's watches, with none missing an event or waiting for history.
    pub fn check_redundant(&self, id: FeedId) -> Result<(), String> {
        let closed = &self.feeds[&id];
        let can_take_over = |feed: &Feed| {
            let has_caught_up = feed.call.is_some_and(|(_, opened_at)| feed.next > opened_at);
            let is_as_good = feed.next == closed.next && (feed.call.is_some() || closed.call.is_none());
            feed.topic == closed.topic && (is_as_good || (has_caught_up && feed.next <= closed.next))
        };
        let is_redundant = self.feeds.iter().any(|(&other, feed)| other != id && can_take_over(feed));
        require!(is_redundant, "a feed at revision {} was merged into one that serves it worse", closed.next);
        Ok(())
    }

    fn send(&mut self, stream: StreamId, request: RequestUnion) {
        self.watches.handle_request(stream, WatchRequest { request_union: Some(request) }, self.history.store.view());
    }

    fn poll(&mut self, stream: StreamId) -> Polled<WatchResponse> {
        let mut polled = self.watches.poll(stream, self.history.store.view()).expect("nothing is damaged");
        if let Polled::Response(WatchResponse { header: Some(header), .. }) = &mut polled {
            header.cluster_id = CLUSTER_ID;
        }
        polled
    }
}
