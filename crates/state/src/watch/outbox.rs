//! The single ordered queue through which a stream sends its events, progress and replies.

use std::collections::VecDeque;
use std::sync::Arc;

use super::WatchId;
use super::outgoing::{EventBatch, PIECE_BYTES, ResponsePiece, response};
use crate::Revision;
use crate::proto::etcd::WatchResponse;

const REPLY_BYTES: usize = 128;

/// The events of whole revisions, in order. Many deliveries can share them.
#[derive(Clone)]
pub struct EventBatches {
    pub all: Arc<[Arc<EventBatch>]>,
    pub bytes: usize,
}

impl From<Vec<Arc<EventBatch>>> for EventBatches {
    fn from(all: Vec<Arc<EventBatch>>) -> Self {
        Self { bytes: all.iter().map(|batch| batch.bytes).sum(), all: all.into() }
    }
}

/// Events that are queued for one watch, and how much of them has been sent.
pub struct Delivery {
    watch_id: WatchId,
    fragment: bool,
    /// Once this delivery is sent, the watch has had every event up to this revision.
    through: Revision,
    batches: EventBatches,
    /// The index of the batch to send next. `offset` is how many of its bytes have been sent.
    next: usize,
    offset: usize,
    /// The bytes of the current response that are still to be sent.
    bytes_to_come: usize,
    has_begun: bool,
}

enum Item {
    Reply(WatchResponse),
    Events(Delivery),
}

/// The replies and events that wait to be sent on one stream, in order.
#[derive(Default)]
pub struct Outbox {
    items: VecDeque<Item>,
    replies: usize,
    event_bytes: usize,
    /// How many items have been sent in full.
    sent: u64,
}

impl Outbox {
    pub fn bytes(&self) -> usize {
        self.event_bytes + self.replies * REPLY_BYTES
    }

    pub fn event_bytes(&self) -> usize {
        self.event_bytes
    }

    /// The position just after the last item that is queued now.
    pub fn end(&self) -> u64 {
        self.sent + self.items.len() as u64
    }

    /// Whether all items before `place` have been sent, and no other has been sent in part.
    pub fn has_reached(&self, place: u64) -> bool {
        self.sent >= place && !matches!(self.items.front(), Some(Item::Events(delivery)) if delivery.has_begun)
    }

    pub fn reply(&mut self, response: WatchResponse) {
        self.replies += 1;
        self.items.push_back(Item::Reply(response));
    }

    pub fn deliver(&mut self, delivery: Delivery) {
        if delivery.next < delivery.batches.all.len() {
            self.event_bytes += delivery.batches.bytes;
            self.items.push_back(Item::Events(delivery));
        }
    }

    pub fn pop(&mut self, response_bytes: usize) -> Option<ResponsePiece> {
        let piece = match self.items.pop_front()? {
            Item::Reply(response) => {
                self.replies -= 1;
                ResponsePiece { head: Some(response), events: Vec::new(), bytes_to_come: 0 }
            }
            Item::Events(mut delivery) => {
                let piece = delivery.next_piece(response_bytes);
                if delivery.next < delivery.batches.all.len() {
                    self.items.push_front(Item::Events(delivery));
                    return Some(piece);
                }
                self.event_bytes -= delivery.batches.bytes;
                piece
            }
        };
        self.sent += 1;
        Some(piece)
    }
}

impl Delivery {
    pub fn new(watch_id: WatchId, fragment: bool, batches: EventBatches, through: Revision) -> Self {
        Self { watch_id, fragment, through, batches, next: 0, offset: 0, bytes_to_come: 0, has_begun: false }
    }

    pub fn skipping(self, batches: usize) -> Self {
        Self { next: batches, ..self }
    }

    fn next_piece(&mut self, response_bytes: usize) -> ResponsePiece {
        let head = (self.bytes_to_come == 0).then(|| self.begin_response(response_bytes));
        let length = self.bytes_to_come.min(PIECE_BYTES);
        let mut events = Vec::with_capacity(length);
        while events.len() < length {
            let rest = &self.batches.all[self.next].encoded[self.offset..];
            let taken = rest.len().min(length - events.len());
            events.extend_from_slice(&rest[..taken]);
            (self.next, self.offset) =
                if taken == rest.len() { (self.next + 1, 0) } else { (self.next, self.offset + taken) };
        }
        (self.bytes_to_come, self.has_begun) = (self.bytes_to_come - length, true);
        ResponsePiece { head, events, bytes_to_come: self.bytes_to_come }
    }

    /// Starts the next response, and returns all of it but the events. Clients resume from a response's header, so it
    /// names no revision of which a later response has events. The fragments of a revision count as one response, and
    /// all name that revision.
    fn begin_response(&mut self, response_bytes: usize) -> WatchResponse {
        let (all, end) = (&self.batches.all, self.response_end(response_bytes));
        self.bytes_to_come = all[self.next..end].iter().map(|batch| batch.encoded.len()).sum();
        let is_last = end == all.len() && !self.splits_a_revision(self.next);
        let revision = if is_last { self.through } else { all[end - 1].revision };
        WatchResponse { fragment: self.splits_a_revision(end), ..response(self.watch_id, revision) }
    }

    fn splits_a_revision(&self, at: usize) -> bool {
        let all = &self.batches.all;
        at > 0 && all.get(at).is_some_and(|next| next.revision == all[at - 1].revision)
    }

    /// The index of the batch before which the next response ends: the first revision that would take it past
    /// `response_bytes`. Only for a watch that asked for fragments does a response end inside a revision, and then it
    /// holds no other revision.
    fn response_end(&self, response_bytes: usize) -> usize {
        let (mut bytes, mut last_boundary) = (0, None);
        for (at, batch) in self.batches.all.iter().enumerate().skip(self.next) {
            if at > self.next && !self.splits_a_revision(at) {
                if self.splits_a_revision(self.next) {
                    return at;
                }
                last_boundary = Some(at);
            }
            bytes += batch.bytes;
            let cut = last_boundary.or((self.fragment && at > self.next).then_some(at));
            if let Some(cut) = cut.filter(|_| bytes > response_bytes) {
                return cut;
            }
        }
        self.batches.all.len()
    }
}
