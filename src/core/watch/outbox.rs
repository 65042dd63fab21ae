//! The one ordered path on which a stream's events, progress and replies leave.

use std::collections::VecDeque;
use std::sync::Arc;

use super::WatchId;
use crate::core::proto::etcd::{ResponseHeader, WatchResponse};
use crate::core::proto::mvcc::{Event, KeyValue, event::EventType};
use crate::core::{Revision, store};

const REPLY_BYTES: usize = 128;

/// A change as watches see it, shared by all that match it.
pub struct Notice {
    pub kv: KeyValue,
    /// Read only if some watch asks for it.
    pub previous: Option<KeyValue>,
}

impl Notice {
    fn bytes(&self, with_previous: bool) -> usize {
        let previous = self.previous.iter().filter(|_| with_previous);
        previous.chain([&self.kv]).map(store::size_of).sum::<u64>() as usize
    }

    fn event(&self, with_previous: bool) -> Event {
        let kind = if self.kv.version == 0 { EventType::Delete } else { EventType::Put };
        let prev_kv = self.previous.as_ref().filter(|_| with_previous).cloned();
        Event { r#type: kind.into(), kv: Some(self.kv.clone()), prev_kv }
    }
}

/// Whole revisions for one watch.
pub struct Delivery {
    pub watch_id: WatchId,
    pub with_previous: bool,
    pub fragment: bool,
    pub notices: VecDeque<Arc<Notice>>,
    pub bytes: usize,
}

impl Delivery {
    pub fn push(&mut self, notice: Arc<Notice>) {
        self.bytes += notice.bytes(self.with_previous);
        self.notices.push_back(notice);
    }
}

enum Item {
    Reply(WatchResponse),
    Events(Revision, Delivery),
}

#[derive(Default)]
pub struct Outbox {
    items: VecDeque<Item>,
    bytes: usize,
}

pub fn response(watch_id: WatchId, revision: Revision) -> WatchResponse {
    let header = Some(ResponseHeader { revision, ..ResponseHeader::default() });
    WatchResponse { header, watch_id, ..WatchResponse::default() }
}

impl Outbox {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn reply(&mut self, response: WatchResponse) {
        self.bytes += REPLY_BYTES;
        self.items.push_back(Item::Reply(response));
    }

    pub fn deliver(&mut self, revision: Revision, delivery: Delivery) {
        if !delivery.notices.is_empty() {
            self.bytes += delivery.bytes;
            self.items.push_back(Item::Events(revision, delivery));
        }
    }

    /// A response ends at the first revision that would take it past `response_bytes`. Only for a watch that asked
    /// for fragments does it end inside a revision.
    pub fn pop(&mut self, response_bytes: usize) -> Option<WatchResponse> {
        let (revision, mut delivery) = match self.items.pop_front()? {
            Item::Events(revision, delivery) => (revision, delivery),
            Item::Reply(response) => {
                self.bytes -= REPLY_BYTES;
                return Some(response);
            }
        };
        let mut response = response(delivery.watch_id, revision);
        let count = delivery.next_response_length(response_bytes);
        response.fragment = delivery.splits_a_revision(count);
        response.events.reserve_exact(count);
        for notice in delivery.notices.drain(..count) {
            self.bytes -= notice.bytes(delivery.with_previous);
            response.events.push(notice.event(delivery.with_previous));
        }
        if !delivery.notices.is_empty() {
            self.items.push_front(Item::Events(revision, delivery));
        }
        Some(response)
    }
}

impl Delivery {
    fn splits_a_revision(&self, at: usize) -> bool {
        self.notices.get(at).is_some_and(|next| next.kv.mod_revision == self.notices[at - 1].kv.mod_revision)
    }

    fn next_response_length(&self, response_bytes: usize) -> usize {
        let (mut bytes, mut last_cut) = (0, None);
        for (at, notice) in self.notices.iter().enumerate() {
            if at > 0 && (self.fragment || !self.splits_a_revision(at)) {
                last_cut = Some(at);
            }
            bytes += notice.bytes(self.with_previous);
            if let Some(cut) = last_cut.filter(|_| bytes > response_bytes) {
                return cut;
            }
        }
        self.notices.len()
    }
}
