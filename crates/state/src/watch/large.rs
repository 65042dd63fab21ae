//! Sends a revision that is too large for an outbox. The revision is measured first, and then read again from history
//! as the client takes it.
//!
//! No view of the history is kept in between, so a client that stalls keeps no file on the disk.

use std::ops::Range;

use quorate_log::storage::damage::Damage;

use super::interest::{EventFilter, SEARCHED_BYTES_MAX, event};
use super::outgoing::{PIECE_BYTES, ResponsePiece, response};
use super::{Limits, WatchId, outgoing};
use crate::Revision;
use crate::keys::View;
use crate::proto::etcd::WatchResponse;
use crate::proto::mvcc::Event;

/// The outcome of one step of sending a large revision.
pub(super) enum Step {
    Piece(ResponsePiece),
    Busy,
    Done,
    /// History no longer holds the events that were measured.
    Lost,
}

/// The numbers of the changes that may concern the watch.
enum Changes {
    All(Range<u64>),
    Chosen(Vec<u64>),
}

impl Changes {
    fn get(&self, at: usize) -> Option<u64> {
        match self {
            Self::All(numbers) => Some(numbers.start + at as u64).filter(|number| numbers.contains(number)),
            Self::Chosen(numbers) => numbers.get(at).copied(),
        }
    }
}

/// How much more history one step may search. It is limited because writes wait meanwhile.
struct SearchBudget {
    changes: usize,
    bytes: usize,
}

impl SearchBudget {
    fn is_spent(&self) -> bool {
        self.changes == 0 || self.bytes == 0
    }
}

/// The progress of sending one large revision to one watch.
pub(super) struct LargeRevision {
    pub watch_id: WatchId,
    pub revision: Revision,
    pub interest: EventFilter,
    /// The revision's position in the outbox's order. The items before it are sent first.
    pub place: u64,
    /// Whether a piece has been sent. From then on, the stream may send nothing else until the revision is done.
    pub has_begun: bool,
    pub is_lost: bool,
    changes: Changes,
    /// How many of `changes` have been measured. `size` is what they add up to in the current response.
    measured: usize,
    size: usize,
    is_measured: bool,
    head: Option<WatchResponse>,
    bytes_to_come: usize,
    /// The position in `changes` to read next. `offset` is how many bytes of its event have been read.
    next: usize,
    offset: usize,
    /// Encoded events that have been read ahead. `taken` is how many of these bytes have been sent.
    buffer: Vec<u8>,
    taken: usize,
}

impl LargeRevision {
    pub fn new(
        watch_id: WatchId,
        revision: Revision,
        interest: EventFilter,
        place: u64,
        view: &View,
        limits: &Limits,
    ) -> Result<Self, Damage> {
        let all = view.history().since(revision)?.start..view.history().since(revision + 1)?.start;
        // Look the changes up in the index if possible, or each of many narrow watches would search the whole revision.
        let keys_max = limits.catch_up_changes.min((all.end - all.start) as usize);
        let chosen = view.changes_in_revision(interest.range.keys(), revision, keys_max)?;
        Ok(Self {
            watch_id,
            revision,
            interest: EventFilter { with_previous: interest.with_previous && revision > view.compacted(), ..interest },
            place,
            has_begun: false,
            is_lost: false,
            changes: chosen.map_or(Changes::All(all), Changes::Chosen),
            measured: 0,
            size: 0,
            is_measured: false,
            head: None,
            bytes_to_come: 0,
            next: 0,
            offset: 0,
            buffer: Vec::new(),
            taken: 0,
        })
    }

    pub fn bytes(&self) -> usize {
        self.buffer.len()
    }

    /// Measures or reads a little further, at most `capacity` bytes ahead. Without `may_send` it only measures.
    pub fn step(&mut self, view: &View, limits: &Limits, capacity: usize, may_send: bool) -> Result<Step, Damage> {
        let mut search_budget = SearchBudget { changes: limits.catch_up_changes, bytes: SEARCHED_BYTES_MAX };
        if !self.is_measured {
            self.measure(view, limits, &mut search_budget)?;
        } else if may_send && self.buffer.is_empty() {
            self.read(view, capacity, &mut search_budget)?;
        }
        Ok(match () {
            () if self.is_lost => Step::Lost,
            () if self.is_measured && self.bytes_to_come == 0 => Step::Done,
            () if self.buffer.is_empty() || !may_send => Step::Busy,
            () => Step::Piece(self.take_piece()),
        })
    }

    /// Finds where the next response ends, and how long it is.
    fn measure(&mut self, view: &View, limits: &Limits, search_budget: &mut SearchBudget) -> Result<(), Damage> {
        let fragment = loop {
            let Some(number) = self.changes.get(self.measured) else { break false };
            if search_budget.is_spent() || self.is_lost {
                return Ok(());
            }
            match self.event(view, number, search_budget)? {
                Some(event) => {
                    let size = outgoing::size_of(&event);
                    if self.interest.fragment && self.size > 0 && self.size + size > limits.response_bytes {
                        break true;
                    }
                    self.size += size;
                    self.bytes_to_come += outgoing::encoded_len(&event);
                }
                None if self.size == 0 => self.next = self.measured + 1,
                None => {}
            }
            self.measured += 1;
        };
        self.head = Some(WatchResponse { fragment, ..response(self.watch_id, self.revision) });
        self.is_measured = true;
        Ok(())
    }

    fn read(&mut self, view: &View, capacity: usize, search_budget: &mut SearchBudget) -> Result<(), Damage> {
        let length = self.bytes_to_come.min(capacity);
        self.buffer.reserve_exact(length);
        while self.buffer.len() < length && !search_budget.is_spent() && !self.is_lost {
            // A previous value that has been compacted away since leaves the events shorter than was announced.
            let Some(number) = self.changes.get(self.next).filter(|_| self.next < self.measured) else {
                self.is_lost = true;
                break;
            };
            let encoded = self.event(view, number, search_budget)?.as_ref().map(outgoing::encode).unwrap_or_default();
            let rest = encoded.get(self.offset..).unwrap_or_default();
            let taken = rest.len().min(length - self.buffer.len());
            self.buffer.extend_from_slice(&rest[..taken]);
            (self.next, self.offset) =
                if taken == rest.len() { (self.next + 1, 0) } else { (self.next, self.offset + taken) };
        }
        Ok(())
    }

    fn take_piece(&mut self) -> ResponsePiece {
        let events = self.buffer[self.taken..self.buffer.len().min(self.taken + PIECE_BYTES)].to_vec();
        (self.taken, self.bytes_to_come) = (self.taken + events.len(), self.bytes_to_come - events.len());
        if self.taken == self.buffer.len() {
            (self.buffer, self.taken) = (Vec::new(), 0);
        }
        if self.bytes_to_come == 0 {
            (self.is_measured, self.size, self.next) = (false, 0, self.measured);
        }
        self.has_begun = true;
        ResponsePiece { head: self.head.take(), events, bytes_to_come: self.bytes_to_come }
    }

    /// Whether the whole revision has been sent.
    pub fn is_sent(&self) -> bool {
        self.has_begun && self.bytes_to_come == 0 && self.changes.get(self.measured).is_none()
    }

    fn event(&mut self, view: &View, number: u64, search_budget: &mut SearchBudget) -> Result<Option<Event>, Damage> {
        self.is_lost |= view.history().link(number)?.is_none();
        if self.is_lost {
            return Ok(None);
        }
        let change = view.history().get(number)?;
        (search_budget.changes, search_budget.bytes) =
            (search_budget.changes - 1, search_budget.bytes.saturating_sub(change.value.len()));
        if !self.interest.range.keys().contains(change.key) || !self.interest.admits(&change) {
            return Ok(None);
        }
        let event = event(view, change, self.interest.with_previous)?;
        search_budget.bytes = search_budget.bytes.saturating_sub(outgoing::size_of(&event));
        Ok(Some(event))
    }
}
