//! The watches of one member.
//!
//! A watch is *live* or *behind*. Changes are pushed to live watches as they are applied, while their stream's outbox
//! has capacity. A watch that is behind reads from history when its client is ready, until it is live again or meets
//! the compaction point. So a slow client never misses an event unawares, and holds a bounded amount of memory.
//!
//! A live watch falls behind in `publish.rs`, and one that is behind catches up in `stream.rs`.

pub mod interest;
mod large;
mod matcher;
mod outbox;
mod outgoing;
mod publish;
mod stream;

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use quorate_log::memory::budgets::Budgets;
use quorate_log::storage::damage::Damage;

use self::matcher::Matcher;
pub(crate) use self::outbox::{Delivery, EventBatches, Outbox};
pub(crate) use self::outgoing::{EventBatch, response};
pub use self::outgoing::{PIECE_BYTES, ResponseJoiner, ResponsePiece};
use self::stream::{Phase, Stream, cost};
use crate::Revision;
use crate::error::{ApiError, Code};
use crate::keys::View;
use crate::keys::key_range::KeyRange;
use crate::proto::etcd::watch_request::RequestUnion;
use crate::proto::etcd::{WatchCreateRequest, WatchRequest, WatchResponse};

pub type StreamId = u64;
pub type WatchId = i64;

/// The watch id in a response that refuses a watch, or that reports progress for the whole stream.
pub const NO_WATCH: WatchId = -1;
/// The outbox capacity that every stream has, however much the other streams hold.
const OUTBOX_BYTES_MIN: usize = 8 << 10;
/// The memory that an open stream costs beside its watches.
pub(crate) const STREAM_OVERHEAD_BYTES: usize = 8 << 10;

/// Bounds on the memory and the work that watches may take.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The capacity of one stream's outbox. Beyond it, the stream's watches fall behind and its requests wait.
    pub outbox_bytes: usize,
    /// The capacity of all outboxes together. With many streams, each gets less than `outbox_bytes`.
    pub all_outboxes_bytes: usize,
    /// The size at which events are split over several responses.
    pub response_bytes: usize,
    /// How many changes of history are searched in one go. It is limited because writes wait meanwhile.
    pub catch_up_changes: usize,
    pub watches_per_stream: usize,
    /// The memory that all watches themselves may take, with their keys. One stream may have a quarter of it.
    pub all_watches_bytes: usize,
}

impl Limits {
    pub fn for_member(budgets: Budgets) -> Self {
        let full = Self::default();
        Self {
            outbox_bytes: budgets.part(128, full.outbox_bytes),
            all_outboxes_bytes: budgets.part(32, full.all_outboxes_bytes),
            all_watches_bytes: budgets.part(16, full.all_watches_bytes),
            ..full
        }
    }

    /// The limits for a proxy, which has no store and so has to hold a revision whole.
    pub fn for_proxy(budgets: Budgets) -> Self {
        Self {
            outbox_bytes: budgets.part(128, 8 << 20),
            all_outboxes_bytes: budgets.part(4, usize::MAX),
            all_watches_bytes: budgets.part(8, usize::MAX),
            ..Self::default()
        }
    }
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

    /// How many bytes a stream that holds `own_bytes` may add, while all streams hold `all_bytes`. Each stream's share
    /// alone would not bound the total, since shares shrink as streams open.
    fn capacity(&self, own_bytes: usize, all_bytes: usize) -> usize {
        let unused = self.all_outboxes_bytes.saturating_sub(all_bytes);
        self.outbox_bytes.saturating_sub(own_bytes).min(unused.max(OUTBOX_BYTES_MIN.saturating_sub(own_bytes)))
    }
}

/// Assigns the watch ids of one stream.
#[derive(Default)]
pub(crate) struct WatchIds {
    next: WatchId,
}

impl WatchIds {
    /// Returns the id that the client asked for if it is free, or picks one if the client asked for zero.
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

/// The outcome of polling a watch stream.
#[derive(Debug, PartialEq)]
pub enum Polled<T = WatchResponse> {
    Response(T),
    /// History was searched and nothing found so far. Poll again after letting others run.
    Busy,
    Idle,
    /// Part of a revision has been sent, and history no longer holds the rest. The stream has to end.
    Broken,
}

/// All watch streams of one member, with their watches and outboxes.
pub struct Watches {
    given: Limits,
    /// The `given` limits, with `outbox_bytes` lowered to each stream's current share.
    limits: Limits,
    streams: BTreeMap<StreamId, Stream>,
    next_stream: StreamId,
    watches_bytes: usize,
    /// The size of the events that wait to be sent, on all streams together.
    event_bytes: usize,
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
            event_bytes: 0,
            live: Matcher::default(),
            unpublished: end_of(view),
        }
    }

    pub fn open(&mut self) -> StreamId {
        self.next_stream += 1;
        self.streams.insert(self.next_stream, Stream::default());
        self.update_outbox_share();
        self.next_stream
    }

    pub fn close(&mut self, stream_id: StreamId) {
        let Some(stream) = self.streams.remove(&stream_id) else { return };
        self.watches_bytes -= stream.watches_bytes;
        self.event_bytes -= stream.event_bytes();
        stream.watches.into_iter().for_each(|(id, watch)| self.live.remove(&watch.interest.range, (stream_id, id)));
        self.update_outbox_share();
    }

    fn update_outbox_share(&mut self) {
        self.limits.outbox_bytes = self.given.outbox_bytes_among(self.streams.len());
    }

    pub fn outbox_bytes(&self, stream_id: StreamId) -> usize {
        self.streams.get(&stream_id).map_or(0, |stream| stream.outbox.bytes())
    }

    /// For each stream: how many watches it has, and how many of them are catching up.
    pub fn stats(&self) -> impl Iterator<Item = (usize, usize)> {
        self.streams.values().map(|stream| (stream.watches.len(), stream.behind.len()))
    }

    pub fn live_count(&self) -> usize {
        self.live.count()
    }

    pub fn largest_outbox_bytes(&self) -> usize {
        self.streams.values().map(|stream| stream.outbox.bytes()).max().unwrap_or(0)
    }

    /// Whether the stream's outbox has capacity left, so that its next request may be read.
    pub fn has_room(&self, stream_id: StreamId) -> bool {
        self.outbox_bytes(stream_id) < self.limits.outbox_bytes
    }

    /// Handles a request to create or cancel a watch, or for progress. `view` must be the one last published, here and
    /// in [`poll`](Self::poll).
    pub fn handle_request(&mut self, stream_id: StreamId, request: WatchRequest, view: &View) {
        let streams_bytes = self.streams.len() * STREAM_OVERHEAD_BYTES;
        let Some(stream) = self.streams.get_mut(&stream_id) else { return };
        let others_bytes = self.watches_bytes - stream.watches_bytes;
        match request.request_union {
            Some(RequestUnion::CreateRequest(create)) => {
                match stream.create(&create, view, &self.limits, others_bytes + streams_bytes) {
                    Ok((id, watch)) if watch.phase == Phase::Live => {
                        self.live.insert(watch.interest.range.clone(), (stream_id, id))
                    }
                    Ok(_) => {}
                    Err(reason) => stream.refuse(reason.to_owned(), view),
                }
            }
            Some(RequestUnion::CancelRequest(cancel)) => {
                let Some(watch) = stream.watches.remove(&cancel.watch_id) else { return };
                stream.watches_bytes -= cost(&watch.interest.range);
                if watch.phase == Phase::Behind {
                    stream.behind.retain(|&id| id != cancel.watch_id);
                }
                self.live.remove(&watch.interest.range, (stream_id, cancel.watch_id));
                let through = watch.through(view.revision());
                stream.outbox.reply(WatchResponse { canceled: true, ..response(cancel.watch_id, through) });
            }
            Some(RequestUnion::ProgressRequest(_)) => stream.progress_requested = true,
            None => {}
        }
        self.watches_bytes = others_bytes + stream.watches_bytes;
        stream.answer_progress_request(view);
    }

    /// Refuses a request for a watch that its client has no right to.
    pub fn refuse(&mut self, stream_id: StreamId, refusal: &ApiError, view: &View) {
        if let Some(stream) = self.streams.get_mut(&stream_id) {
            stream.refuse(reason_for(refusal.code(), refusal), view);
        }
    }

    /// Cancels the stream's watches that fail `check`, and returns whether there were any. Events already in the outbox
    /// are still sent, since they were read while the watch passed.
    pub fn cancel_unauthorized(
        &mut self,
        stream_id: StreamId,
        view: &View,
        check: impl Fn(KeyRange) -> Result<(), ApiError>,
    ) -> bool {
        let Some(stream) = self.streams.get_mut(&stream_id) else { return false };
        let Stream { watches, behind, outbox, watches_bytes, .. } = stream;
        let before = watches.len();
        watches.retain(|&id, watch| match check(watch.interest.range.keys()) {
            Err(refusal) if watch.phase != Phase::Compacted => {
                self.live.remove(&watch.interest.range, (stream_id, id));
                *watches_bytes -= cost(&watch.interest.range);
                self.watches_bytes -= cost(&watch.interest.range);
                let cancel_reason = reason_for(refusal.code(), refusal);
                let through = watch.through(view.revision().min(self.unpublished.1 - 1));
                outbox.reply(WatchResponse { canceled: true, cancel_reason, ..response(id, through) });
                false
            }
            _ => true,
        });
        behind.retain(|id| watches.contains_key(id));
        watches.len() < before
    }

    /// Sends the current revision to each watch that asked for progress and has had no event for a whole period.
    pub fn handle_progress_timer(&mut self, stream_id: StreamId, view: &View) {
        let Some(stream) = self.streams.get_mut(&stream_id) else { return };
        for (&id, watch) in &mut stream.watches {
            let due = std::mem::replace(&mut watch.quiet, true) && watch.wants_progress;
            let capacity = stream.outbox.bytes() < self.limits.outbox_bytes;
            if due && capacity && watch.phase == Phase::Live && watch.has_begun(view) {
                stream.outbox.reply(response(id, view.revision()));
            }
        }
    }

    /// Handles the store's jump to a snapshot: every live watch falls behind, and reads what it missed from history.
    pub fn handle_restore(&mut self, view: &View) {
        let (_, first_missed) = std::mem::replace(&mut self.unpublished, end_of(view));
        self.live = Matcher::default();
        for stream in self.streams.values_mut() {
            stream.large.iter_mut().for_each(|large| large.is_lost = true);
            for (&id, watch) in stream.watches.iter_mut().filter(|(_, watch)| watch.phase == Phase::Live) {
                (watch.phase, watch.next) = (Phase::Behind, watch.next.max(first_missed));
                stream.behind.push_back(id);
            }
        }
    }

    /// Like [`poll_to_send`](Self::poll_to_send), but returns whole responses.
    pub fn poll(&mut self, stream_id: StreamId, view: &View) -> Result<Polled, Damage> {
        let (mut joiner, mut has_begun) = (ResponseJoiner::default(), false);
        loop {
            match self.poll_to_send(stream_id, view)? {
                Polled::Response(piece) => match joiner.join(piece) {
                    Some(response) => return Ok(Polled::Response(response)),
                    None => has_begun = true,
                },
                Polled::Busy if has_begun => {}
                Polled::Busy => return Ok(Polled::Busy),
                Polled::Idle => return Ok(Polled::Idle),
                Polled::Broken => return Ok(Polled::Broken),
            }
        }
    }

    /// The next piece of the stream's responses. Call it only when the client can take one.
    pub fn poll_to_send(&mut self, stream_id: StreamId, view: &View) -> Result<Polled<ResponsePiece>, Damage> {
        let Some(stream) = self.streams.get_mut(&stream_id) else { return Ok(Polled::Idle) };
        let (limits, others_bytes) = (&self.limits, self.event_bytes - stream.event_bytes());
        let capacity = limits.capacity(0, others_bytes).min(limits.response_bytes).max(1);
        let polled = stream.poll(view, limits, capacity, |range, id| self.live.insert(range, (stream_id, id)));
        self.event_bytes = others_bytes + stream.event_bytes();
        polled
    }
}

/// Formats a watch's cancel reason. etcd's Go client knows this wording, and logs in again if it names a bad token.
pub fn reason_for(code: Code, message: impl std::fmt::Display) -> String {
    format!("rpc error: code = {code:?} desc = {message}")
}

impl WatchCreateRequest {
    pub fn keys(&self) -> KeyRange<'_> {
        KeyRange::new(if self.key.is_empty() { &[0] } else { &self.key }, &self.range_end)
    }
}

fn end_of(view: &View) -> (u64, Revision) {
    (view.history().end(), view.revision() + 1)
}
