//! The watches of one member.
//!
//! A watch is *live* or *behind*. Changes are pushed to live ones as they are applied, while their stream's outbox
//! has room. Any other reads from history when its client is ready, until it is live again or meets the compaction
//! point. So a slow client is never skipped, and holds a bounded amount of memory.

mod matcher;
mod outbox;
mod stream;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::matcher::Matcher;
pub use self::outbox::Outgoing;
pub(super) use self::outbox::{Delivery, Notice, Outbox, response};
use self::stream::{Phase, Stream, cost, notice};
use super::Revision;
use super::damage::Damage;
use super::error::{ApiError, Code};
use super::key_range::KeyRange;
use super::proto::etcd::watch_request::RequestUnion;
use super::proto::etcd::{WatchCreateRequest, WatchRequest, WatchResponse};
use super::proto::mvcc::KeyValue;
use super::store::View;

pub type StreamId = u64;
pub type WatchId = i64;

/// The id on a refusal, and on progress that speaks for the whole stream.
pub const NO_WATCH: WatchId = -1;
const OUTBOX_BYTES_MIN: usize = 32 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Beyond this, a stream's watches fall behind and its requests wait.
    pub outbox_bytes: usize,
    /// Many streams share this, so that each has less.
    pub all_outboxes_bytes: usize,
    /// Events are split over several responses at this size.
    pub response_bytes: usize,
    /// How much history is searched in one go, since writes wait meanwhile.
    pub catch_up_changes: usize,
    pub watches_per_stream: usize,
    /// What the watches themselves take, with their keys. One stream may have a quarter of it.
    pub all_watches_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            outbox_bytes: 32 << 20,
            all_outboxes_bytes: 128 << 20,
            response_bytes: 1 << 20,
            catch_up_changes: 2048,
            watches_per_stream: 1 << 20,
            all_watches_bytes: 2 << 30,
        }
    }
}

impl Limits {
    pub fn outbox_bytes_among(&self, streams: usize) -> usize {
        self.outbox_bytes.min((self.all_outboxes_bytes / streams.max(1)).max(OUTBOX_BYTES_MIN))
    }
}

/// The ids of one stream.
#[derive(Default)]
pub(super) struct WatchIds {
    next: WatchId,
}

impl WatchIds {
    /// A client that asks for zero leaves the choice to us.
    pub fn assign<T>(&mut self, asked: WatchId, taken: &BTreeMap<WatchId, T>) -> Result<WatchId, &'static str> {
        match asked {
            0 => {
                while taken.contains_key(&self.next) {
                    self.next += 1;
                }
                self.next += 1;
                Ok(self.next - 1)
            }
            NO_WATCH => Err("quorate: watch ID -1 is reserved"),
            id if taken.contains_key(&id) => Err("mvcc: duplicate watch ID provided on the WatchStream"),
            id => Ok(id),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Polled<T = WatchResponse> {
    Response(T),
    /// History was searched and nothing found so far. Poll again after letting others run.
    Busy,
    Idle,
}

pub struct Watches {
    given: Limits,
    /// With each stream's share as they are now.
    limits: Limits,
    streams: BTreeMap<StreamId, Stream>,
    next_stream: StreamId,
    watches_bytes: usize,
    live: Matcher<(StreamId, WatchId)>,
    /// The first change, and the first revision, not yet pushed to live watches.
    unpublished: (u64, Revision),
}

impl Watches {
    pub fn new(limits: Limits, view: &View) -> Self {
        Self {
            given: limits,
            limits,
            streams: BTreeMap::new(),
            next_stream: 0,
            watches_bytes: 0,
            live: Matcher::default(),
            unpublished: end_of(view),
        }
    }

    pub fn open(&mut self) -> StreamId {
        self.next_stream += 1;
        self.streams.insert(self.next_stream, Stream::default());
        self.share_out();
        self.next_stream
    }

    pub fn close(&mut self, stream_id: StreamId) {
        let Some(stream) = self.streams.remove(&stream_id) else { return };
        self.watches_bytes -= stream.watches_bytes;
        stream.watches.into_iter().for_each(|(id, watch)| self.live.remove(&watch.range, (stream_id, id)));
        self.share_out();
    }

    fn share_out(&mut self) {
        self.limits.outbox_bytes = self.given.outbox_bytes_among(self.streams.len());
    }

    pub fn outbox_bytes(&self, stream_id: StreamId) -> usize {
        self.streams.get(&stream_id).map_or(0, |stream| stream.outbox.bytes())
    }

    /// For each stream: how many watches it has, and how many of them are catching up.
    pub fn census(&self) -> impl Iterator<Item = (usize, usize)> {
        self.streams.values().map(|stream| (stream.watches.len(), stream.behind.len()))
    }

    pub fn live_count(&self) -> usize {
        self.live.count()
    }

    pub fn largest_outbox_bytes(&self) -> usize {
        self.streams.values().map(|stream| stream.outbox.bytes()).max().unwrap_or(0)
    }

    /// Whether to read the stream's next request now.
    pub fn has_room(&self, stream_id: StreamId) -> bool {
        self.outbox_bytes(stream_id) < self.limits.outbox_bytes
    }

    /// `view` must be the one last published, here and in [`poll`](Self::poll).
    pub fn handle_request(&mut self, stream_id: StreamId, request: WatchRequest, view: &View) {
        let Some(stream) = self.streams.get_mut(&stream_id) else { return };
        let others_bytes = self.watches_bytes - stream.watches_bytes;
        match request.request_union {
            Some(RequestUnion::CreateRequest(create)) => match stream.create(&create, view, &self.limits, others_bytes)
            {
                Ok((id, watch)) if watch.phase == Phase::Live => self.live.insert(watch.range.clone(), (stream_id, id)),
                Ok(_) => {}
                Err(reason) => stream.refuse(reason.to_owned(), view),
            },
            Some(RequestUnion::CancelRequest(cancel)) => {
                let Some(watch) = stream.watches.remove(&cancel.watch_id) else { return };
                stream.watches_bytes -= cost(&watch.range);
                if watch.phase == Phase::Behind {
                    stream.behind.retain(|&id| id != cancel.watch_id);
                }
                self.live.remove(&watch.range, (stream_id, cancel.watch_id));
                stream.outbox.reply(WatchResponse { canceled: true, ..response(cancel.watch_id, view.revision()) });
            }
            Some(RequestUnion::ProgressRequest(_)) => stream.progress_requested = true,
            None => {}
        }
        self.watches_bytes = others_bytes + stream.watches_bytes;
        stream.answer_progress_request(view);
    }

    /// Answers a request for a watch that its client has no right to.
    pub fn refuse(&mut self, stream_id: StreamId, refusal: &ApiError, view: &View) {
        if let Some(stream) = self.streams.get_mut(&stream_id) {
            stream.refuse(reason_for(refusal.code(), refusal), view);
        }
    }

    /// Cancels the stream's watches that fail `check`. What is in the outbox was read while they passed, and still
    /// goes out. Returns whether any was cancelled.
    pub fn review(
        &mut self,
        stream_id: StreamId,
        view: &View,
        check: impl Fn(KeyRange) -> Result<(), ApiError>,
    ) -> bool {
        let Some(stream) = self.streams.get_mut(&stream_id) else { return false };
        let Stream { watches, behind, outbox, watches_bytes, .. } = stream;
        let before = watches.len();
        watches.retain(|&id, watch| match check(watch.range.keys()) {
            Err(refusal) if watch.phase != Phase::Compacted => {
                self.live.remove(&watch.range, (stream_id, id));
                *watches_bytes -= cost(&watch.range);
                self.watches_bytes -= cost(&watch.range);
                let cancel_reason = reason_for(refusal.code(), refusal);
                outbox.reply(WatchResponse { canceled: true, cancel_reason, ..response(id, view.revision()) });
                false
            }
            _ => true,
        });
        behind.retain(|id| watches.contains_key(id));
        watches.len() < before
    }

    /// Tells the watches that asked for it, and were quiet for a whole period, how far the store has come.
    pub fn handle_progress_timer(&mut self, stream_id: StreamId, view: &View) {
        let Some(stream) = self.streams.get_mut(&stream_id) else { return };
        for (&id, watch) in &mut stream.watches {
            let due = std::mem::replace(&mut watch.quiet, true) && watch.wants_progress;
            let room = stream.outbox.bytes() < self.limits.outbox_bytes;
            if due && room && watch.phase == Phase::Live && watch.has_begun(view) {
                stream.outbox.reply(response(id, view.revision()));
            }
        }
    }

    /// Pushes the changes made since the last call. Returns the streams that have something new.
    pub fn publish(&mut self, view: &View) -> Result<BTreeSet<StreamId>, Damage> {
        let changes = std::mem::replace(&mut self.unpublished, end_of(view)).0..self.unpublished.0;
        let (mut matched_changes, mut hits, mut matched) = (Vec::new(), Vec::new(), Vec::new());
        for number in changes.take_while(|_| !self.live.is_empty()) {
            let kv = view.history().kv(number)?;
            self.live.find(&kv.key, &mut matched);
            if !matched.is_empty() {
                hits.extend(matched.drain(..).map(|watch| (watch, matched_changes.len())));
                matched_changes.push(Matched { number, kv, notices: [None, None] });
            }
        }
        hits.sort();
        let mut woken = BTreeSet::new();
        for own_hits in hits.chunk_by(|a, b| a.0 == b.0) {
            let (stream_id, id) = own_hits[0].0;
            let stream = self.streams.get_mut(&stream_id).expect("a live watch has a stream");
            let watch = stream.watches.get_mut(&id).expect("a live watch exists");
            let mut delivery = watch.delivery(id);
            for &(_, at) in own_hits {
                if watch.wants(&matched_changes[at].kv) {
                    delivery.push(matched_changes[at].notice(view, watch.with_previous)?);
                }
            }
            if delivery.notices.is_empty() {
                continue;
            }
            woken.insert(stream_id);
            watch.quiet = false;
            if stream.outbox.bytes() < self.limits.outbox_bytes {
                stream.outbox.deliver(view.revision(), delivery);
            } else {
                (watch.phase, watch.next) = (Phase::Behind, delivery.notices[0].revision);
                stream.behind.push_back(id);
                self.live.remove(&watch.range, (stream_id, id));
            }
        }
        Ok(woken)
    }

    /// The store jumped to a snapshot. Every live watch reads what it missed from history.
    pub fn handle_restore(&mut self, view: &View) {
        let (_, first_missed) = std::mem::replace(&mut self.unpublished, end_of(view));
        self.live = Matcher::default();
        for stream in self.streams.values_mut() {
            for (&id, watch) in stream.watches.iter_mut().filter(|(_, watch)| watch.phase == Phase::Live) {
                (watch.phase, watch.next) = (Phase::Behind, watch.next.max(first_missed));
                stream.behind.push_back(id);
            }
        }
    }

    pub fn poll(&mut self, stream_id: StreamId, view: &View) -> Result<Polled, Damage> {
        Ok(match self.poll_to_send(stream_id, view)? {
            Polled::Response(response) => Polled::Response(response.decoded()),
            Polled::Busy => Polled::Busy,
            Polled::Idle => Polled::Idle,
        })
    }

    /// The stream's next response. Call it only when the client can take one.
    pub fn poll_to_send(&mut self, stream_id: StreamId, view: &View) -> Result<Polled<Outgoing>, Damage> {
        let Some(stream) = self.streams.get_mut(&stream_id) else { return Ok(Polled::Idle) };
        // Catching up does not wait for an empty outbox, which a busy neighbour might never allow.
        if stream.outbox.bytes() < self.limits.response_bytes.min(self.limits.outbox_bytes)
            && let Some(id) = stream.behind.pop_front()
        {
            let watch = stream.watches.get_mut(&id).expect("a watch that is behind exists");
            watch.catch_up(id, view, &self.limits, &mut stream.outbox)?;
            match watch.phase {
                Phase::Live => self.live.insert(watch.range.clone(), (stream_id, id)),
                Phase::Behind => stream.behind.push_back(id),
                Phase::Compacted => {}
            }
            stream.answer_progress_request(view);
        }
        Ok(match stream.outbox.pop(self.limits.response_bytes) {
            Some(response) => Polled::Response(response),
            None if stream.behind.is_empty() => Polled::Idle,
            None => Polled::Busy,
        })
    }
}

/// The Go client knows this wording, and logs in again if it names a bad token.
pub fn reason_for(code: Code, message: impl std::fmt::Display) -> String {
    format!("rpc error: code = {code:?} desc = {message}")
}

impl WatchCreateRequest {
    pub fn keys(&self) -> KeyRange<'_> {
        KeyRange::new(if self.key.is_empty() { &[0] } else { &self.key }, &self.range_end)
    }
}

/// A change that some live watch's range holds.
struct Matched {
    number: u64,
    kv: KeyValue,
    /// Without the previous value and with it. Each is made once, for all the watches that want it.
    notices: [Option<Arc<Notice>>; 2],
}

impl Matched {
    fn notice(&mut self, view: &View, with_previous: bool) -> Result<Arc<Notice>, Damage> {
        match &mut self.notices[usize::from(with_previous)] {
            Some(made) => Ok(made.clone()),
            unmade => Ok(unmade.insert(notice(view, self.number, self.kv.clone(), with_previous)?).clone()),
        }
    }
}

fn end_of(view: &View) -> (u64, Revision) {
    (view.history().end(), view.revision() + 1)
}
