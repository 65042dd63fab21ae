//! The one ordered path on which a stream's events, progress and replies leave.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use prost::encoding::{DecodeContext, WireType, message};
use prost::{DecodeError, Message};

use super::WatchId;
use crate::core::proto::etcd::{ResponseHeader, WatchResponse};
use crate::core::proto::mvcc::{Event, KeyValue, event::EventType};
use crate::core::{Revision, store};

const REPLY_BYTES: usize = 128;
const EVENTS_FIELD: u32 = 11;

/// A change as watches see it, encoded once for all that match it. That also copies it: it may wait long for its
/// client, and in a mapping it could rot unchecked, and keep a deleted file alive.
pub struct Notice {
    pub revision: Revision,
    /// What it counts for in an outbox.
    bytes: usize,
    /// As a field of a response.
    encoded: Box<[u8]>,
}

impl Notice {
    pub fn new(kv: KeyValue, prev_kv: Option<KeyValue>) -> Self {
        let bytes = prev_kv.iter().chain([&kv]).map(store::size_of).sum::<u64>() as usize;
        let (revision, kind) = (kv.mod_revision, if kv.version == 0 { EventType::Delete } else { EventType::Put });
        let event = Event { r#type: kind.into(), kv: Some(kv), prev_kv };
        let mut encoded = Vec::with_capacity(message::encoded_len(EVENTS_FIELD, &event));
        message::encode(EVENTS_FIELD, &event, &mut encoded);
        Self { revision, bytes, encoded: encoded.into() }
    }
}

/// A response whose events are encoded already.
pub struct Outgoing {
    /// All but the events.
    pub head: WatchResponse,
    events: VecDeque<Arc<Notice>>,
}

impl Outgoing {
    pub fn decoded(mut self) -> WatchResponse {
        for event in &self.events {
            self.head.merge(&*event.encoded).expect("an event decodes as it was encoded");
        }
        self.head
    }
}

/// What is merged into one goes before its own events.
impl Message for Outgoing {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        self.head.encode_raw(buffer);
        self.events.iter().for_each(|event| buffer.put_slice(&event.encoded));
    }

    fn encoded_len(&self) -> usize {
        self.head.encoded_len() + self.events.iter().map(|event| event.encoded.len()).sum::<usize>()
    }

    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        self.head.merge_field(tag, wire_type, buffer, context)
    }

    fn clear(&mut self) {
        self.head.clear();
        self.events.clear();
    }
}

/// Whole revisions for one watch.
pub struct Delivery {
    pub watch_id: WatchId,
    pub fragment: bool,
    pub notices: VecDeque<Arc<Notice>>,
    pub bytes: usize,
}

impl Delivery {
    pub fn push(&mut self, notice: Arc<Notice>) {
        self.bytes += notice.bytes;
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
    pub fn pop(&mut self, response_bytes: usize) -> Option<Outgoing> {
        let (revision, mut delivery) = match self.items.pop_front()? {
            Item::Events(revision, delivery) => (revision, delivery),
            Item::Reply(response) => {
                self.bytes -= REPLY_BYTES;
                return Some(Outgoing { head: response, events: VecDeque::new() });
            }
        };
        let mut response = response(delivery.watch_id, revision);
        let count = delivery.next_response_length(response_bytes);
        response.fragment = delivery.splits_a_revision(count);
        let is_all = count == delivery.notices.len();
        let events =
            if is_all { std::mem::take(&mut delivery.notices) } else { delivery.notices.drain(..count).collect() };
        self.bytes -= events.iter().map(|notice| notice.bytes).sum::<usize>();
        if !delivery.notices.is_empty() {
            self.items.push_front(Item::Events(revision, delivery));
        }
        Some(Outgoing { head: response, events })
    }
}

impl Delivery {
    fn splits_a_revision(&self, at: usize) -> bool {
        self.notices.get(at).is_some_and(|next| next.revision == self.notices[at - 1].revision)
    }

    fn next_response_length(&self, response_bytes: usize) -> usize {
        let (mut bytes, mut last_cut) = (0, None);
        for (at, notice) in self.notices.iter().enumerate() {
            if at > 0 && (self.fragment || !self.splits_a_revision(at)) {
                last_cut = Some(at);
            }
            bytes += notice.bytes;
            if let Some(cut) = last_cut.filter(|_| bytes > response_bytes) {
                return cut;
            }
        }
        self.notices.len()
    }
}
