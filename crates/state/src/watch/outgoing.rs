//! Encoded events, and the pieces in which watch responses are sent.

use prost::Message;
use prost::encoding::message;

use super::WatchId;
use crate::Revision;
use crate::proto::etcd::{ResponseHeader, WatchResponse};
use crate::proto::mvcc::Event;

/// The most bytes of events in one piece. A client that stops reading leaves two pieces in its connection, however
/// large the response is.
pub const PIECE_BYTES: usize = 16 << 10;
const EVENTS_FIELD: u32 = 11;
const BATCH_OVERHEAD_BYTES: usize = 80;

pub fn response(watch_id: WatchId, revision: Revision) -> WatchResponse {
    let header = Some(ResponseHeader { revision: revision.0, ..ResponseHeader::default() });
    WatchResponse { header, watch_id, ..WatchResponse::default() }
}

/// The bytes that an event counts against the limit of an outbox or a response.
pub fn size_of(event: &Event) -> usize {
    event.kv.iter().chain(&event.prev_kv).map(crate::keys::size_of).sum::<u64>() as usize
}

/// The length of an event when it is encoded as a field of a response.
pub fn encoded_len(event: &Event) -> usize {
    message::encoded_len(EVENTS_FIELD, event)
}

pub fn encode(event: &Event) -> Vec<u8> {
    let mut encoded = Vec::with_capacity(encoded_len(event));
    message::encode(EVENTS_FIELD, event, &mut encoded);
    encoded
}

/// Events of one revision, encoded once for all the watches that match them.
///
/// Encoding also copies them out of the mapped file. They may wait long for a client, and in a mapping they could be
/// corrupted unnoticed, and keep a deleted file alive.
pub struct EventBatch {
    pub revision: Revision,
    pub events: usize,
    /// The bytes that the batch counts against an outbox's capacity.
    pub bytes: usize,
    pub encoded: Box<[u8]>,
}

impl EventBatch {
    pub fn new(event: &Event) -> Self {
        Self { revision: revision_of(event), events: 1, bytes: size_of(event), encoded: encode(event).into() }
    }

    /// Encodes events into batches. Small events of one revision share a batch, up to about `bytes_enough`.
    pub fn pack(events: &[Event], bytes_enough: usize) -> Vec<Self> {
        let (mut batches, mut encoded, mut count) = (Vec::new(), Vec::new(), 0);
        for (at, event) in events.iter().enumerate() {
            message::encode(EVENTS_FIELD, event, &mut encoded);
            count += 1;
            let revision = revision_of(event);
            if encoded.len() >= bytes_enough || events.get(at + 1).map(revision_of) != Some(revision) {
                let bytes = encoded.len() + BATCH_OVERHEAD_BYTES;
                batches.push(Self { revision, events: count, bytes, encoded: encoded[..].into() });
                encoded.clear();
                count = 0;
            }
        }
        batches
    }
}

fn revision_of(event: &Event) -> Revision {
    event.kv.as_ref().map_or(Revision(0), |kv| kv.mod_revision())
}

/// A piece of a watch response. The pieces' encodings, joined in order, are the encoding of the whole response.
pub struct ResponsePiece {
    /// The response without its events. Only the first piece has it.
    pub head: Option<WatchResponse>,
    pub events: Vec<u8>,
    /// How many bytes the later pieces of this response hold.
    pub bytes_to_come: usize,
}

/// Joins pieces back into whole responses.
#[derive(Default)]
pub struct ResponseJoiner {
    head: Option<WatchResponse>,
    events: Vec<u8>,
}

impl ResponseJoiner {
    pub fn join(&mut self, piece: ResponsePiece) -> Option<WatchResponse> {
        self.head = self.head.take().or(piece.head);
        self.events.extend(piece.events);
        let mut whole = self.head.take_if(|_| piece.bytes_to_come == 0)?;
        whole.merge(&std::mem::take(&mut self.events)[..]).expect("events decode as they were encoded");
        Some(whole)
    }
}
