//! One client's watches, and how each catches up from history.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use quorate_log::storage::damage::Damage;

use super::interest::{EventFilter, SEARCHED_BYTES_MAX, event};
use super::large::{LargeRevision, Step};
use super::matcher::OwnedRange;
use super::{Delivery, EventBatch, Limits, NO_WATCH, Outbox, Polled, ResponsePiece, WatchId, WatchIds, response};
use crate::Revision;
use crate::keys::{StoredChange, View};
use crate::proto::etcd::watch_create_request::FilterType;
use crate::proto::etcd::{WatchCreateRequest, WatchResponse};

const WATCH_OVERHEAD_BYTES: usize = 256;

/// Whether a watch gets events pushed, is catching up from history, or has been ended by a compaction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Live,
    Behind,
    /// A compaction has ended the watch. Its id stays taken until the client cancels it.
    Compacted,
}

pub(super) struct Watch {
    pub interest: EventFilter,
    pub phase: Phase,
    /// The watch's resume point: no event before this revision is owed to the client.
    pub next: Revision,
    pub wants_progress: bool,
    pub quiet: bool,
    /// The events matched by the publish that is under way. It is empty at all other times.
    pub pending: Vec<Arc<EventBatch>>,
}

#[derive(Default)]
pub(super) struct Stream {
    pub watches: BTreeMap<WatchId, Watch>,
    ids: WatchIds,
    /// The watches that are catching up. They are served in turn, so that none starves.
    pub behind: VecDeque<WatchId>,
    pub progress_requested: bool,
    pub outbox: Outbox,
    pub watches_bytes: usize,
    /// The large revision being sent, if any. Until its first piece is sent, its watch is the first in `behind`.
    pub large: Option<Box<LargeRevision>>,
    /// How much of the stream's capacity the publish that is under way has used.
    pub pending_bytes: usize,
}

pub(super) fn cost(range: &OwnedRange) -> usize {
    range.bytes() + WATCH_OVERHEAD_BYTES
}

impl Stream {
    /// Creates a watch, or returns the reason for refusing it. The reasons are etcd's, where etcd has one.
    pub fn create(
        &mut self,
        request: &WatchCreateRequest,
        view: &View,
        limits: &Limits,
        others_bytes: usize,
    ) -> Result<(WatchId, &Watch), &'static str> {
        let range = OwnedRange::new(request.keys().start, &request.range_end);
        if request.start_revision() < 0 {
            return Err("etcdserver: mvcc: required revision has been compacted");
        }
        if range.keys().is_empty() {
            return Err("mvcc: watcher range is empty");
        }
        if self.watches.len() >= limits.watches_per_stream {
            return Err("quorate: too many watches on one stream");
        }
        let bytes = self.watches_bytes + cost(&range);
        if bytes > limits.all_watches_bytes / 4 || others_bytes + bytes > limits.all_watches_bytes {
            return Err("quorate: watches take too much of this member's memory");
        }
        let id = self.ids.assign(request.watch_id, &self.watches)?;
        self.watches_bytes = bytes;
        let next = if request.start_revision() == 0 { view.revision() + 1 } else { request.start_revision() };
        let phase = if next > view.revision() { Phase::Live } else { Phase::Behind };
        if phase == Phase::Behind {
            self.behind.push_back(id);
        }
        let interest = EventFilter {
            range: Arc::new(range),
            skips_puts: request.filters().any(|filter| filter == FilterType::Noput),
            skips_deletes: request.filters().any(|filter| filter == FilterType::Nodelete),
            with_previous: request.prev_kv,
            fragment: request.fragment,
        };
        let watch =
            Watch { interest, phase, next, wants_progress: request.progress_notify, quiet: true, pending: Vec::new() };
        self.outbox.reply(WatchResponse { created: true, ..response(id, watch.through(view.revision())) });
        Ok((id, self.watches.entry(id).or_insert(watch)))
    }

    pub fn refuse(&mut self, cancel_reason: String, view: &View) {
        let refusal = response(NO_WATCH, view.revision());
        self.outbox.reply(WatchResponse { created: true, canceled: true, cancel_reason, ..refusal });
    }

    /// Answers a pending progress request. Progress promises that all events up to its revision came before it, so it
    /// waits for watches that are behind. Clients resume from it, so none is sent while a watch's start lies in the
    /// future.
    pub fn answer_progress_request(&mut self, view: &View) {
        if self.behind.is_empty() && std::mem::take(&mut self.progress_requested) {
            let mut live = self.watches.values().filter(|watch| watch.phase == Phase::Live).peekable();
            if live.peek().is_some() && live.all(|watch| watch.has_begun(view)) {
                self.outbox.reply(response(NO_WATCH, view.revision()));
            }
        }
    }
}

impl Stream {
    pub fn event_bytes(&self) -> usize {
        self.outbox.event_bytes() + self.large.as_ref().map_or(0, |large| large.bytes())
    }

    /// Returns the stream's next piece, reading up to `capacity` bytes from history. Calls `goes_live` for a watch that has
    /// caught up.
    pub fn poll(
        &mut self,
        view: &View,
        limits: &Limits,
        capacity: usize,
        goes_live: impl FnOnce(Arc<OwnedRange>, WatchId),
    ) -> Result<Polled<ResponsePiece>, Damage> {
        // Catching up does not wait for an empty outbox, which a busy watch on the same stream might never allow.
        if self.large.is_none()
            && self.outbox.bytes() < capacity
            && let Some(id) = self.behind.pop_front()
        {
            let watch = self.watches.get_mut(&id).expect("a watch that is behind exists");
            let is_large = watch.catch_up(id, view, limits, capacity, &mut self.outbox)?;
            match watch.phase {
                Phase::Live => goes_live(watch.interest.range.clone(), id),
                Phase::Behind if is_large => {
                    let (interest, place) = (watch.interest.clone(), self.outbox.end());
                    self.large = Some(Box::new(LargeRevision::new(id, watch.next, interest, place, view, limits)?));
                    self.behind.push_front(id);
                }
                Phase::Behind => self.behind.push_back(id),
                Phase::Compacted => {}
            }
        }
        // The watch that held up the answer may have caught up just now, or have lost its permission since the last poll.
        self.answer_progress_request(view);
        Ok(self.poll_large(view, limits, capacity)?.unwrap_or_else(|| match self.outbox.pop(limits.response_bytes) {
            Some(piece) => Polled::Response(piece),
            None if self.behind.is_empty() => Polled::Idle,
            None => Polled::Busy,
        }))
    }

    /// Continues the large revision, if there is one. Returns `None` when it is the outbox's turn to send.
    fn poll_large(
        &mut self,
        view: &View,
        limits: &Limits,
        capacity: usize,
    ) -> Result<Option<Polled<ResponsePiece>>, Damage> {
        let Some(mut large) = self.large.take() else { return Ok(None) };
        let had_begun = large.has_begun;
        // The watch may have been cancelled since, and its id given to another.
        let watch = self.watches.get_mut(&large.watch_id);
        let watch = watch.filter(|watch| !had_begun && Arc::ptr_eq(&watch.interest.range, &large.interest.range));
        if !had_begun && watch.is_none() {
            return Ok(None);
        }
        let step = large.step(view, limits, capacity, had_begun || self.outbox.has_reached(large.place))?;
        if let Some(watch) = watch.filter(|_| matches!(step, Step::Piece(_) | Step::Done)) {
            (watch.next, watch.quiet) = (view.revision_after(large.revision), watch.quiet && !large.has_begun);
            self.behind.rotate_left(1);
        }
        self.large = (matches!(step, Step::Piece(_) | Step::Busy) && !large.is_sent()).then_some(large);
        Ok(match step {
            Step::Piece(piece) => Some(Polled::Response(piece)),
            Step::Busy if had_begun => Some(Polled::Busy),
            Step::Lost if had_begun => Some(Polled::Broken),
            Step::Busy | Step::Lost | Step::Done => None,
        })
    }
}

impl Watch {
    pub fn has_begun(&self, view: &View) -> bool {
        self.next <= view.revision() + 1
    }

    pub fn wants(&self, change: &StoredChange) -> bool {
        change.mod_revision >= self.next && self.interest.admits(change)
    }

    /// The revision for the header of a reply. Some clients resume from it, so it precedes every event still owed.
    pub fn through(&self, published: Revision) -> Revision {
        // Revision 1 has no event, so it is always safe to name.
        if self.phase == Phase::Live { published } else { (self.next - 1).max(Revision(1)).min(published) }
    }

    /// Queues a bounded run of whole revisions from history, of no more than `capacity` bytes. Returns whether it has
    /// stopped at a revision that is too large for that.
    fn catch_up(
        &mut self,
        id: WatchId,
        view: &View,
        limits: &Limits,
        capacity: usize,
        outbox: &mut Outbox,
    ) -> Result<bool, Damage> {
        if let Some(compact_revision) = view.compacted_until(self.next) {
            self.phase = Phase::Compacted;
            outbox.reply(WatchResponse {
                canceled: true,
                compact_revision: compact_revision.0,
                ..response(id, Revision(0))
            });
            return Ok(false);
        }
        let history = view.history();
        let mut changes = history.since(self.next)?.enumerate();
        let (mut batches, mut bytes, mut whole) = (Vec::<Arc<EventBatch>>::new(), 0, 0);
        let (mut revision, mut searched_bytes, mut is_large) = (Revision(0), 0, false);
        let stopped_at = loop {
            let Some((searched, number)) = changes.next() else { break None };
            let change = history.get(number)?;
            if std::mem::replace(&mut revision, change.mod_revision) != change.mod_revision {
                whole = batches.len();
                let far = history.link(number.saturating_add(limits.catch_up_changes as u64))?;
                is_large = far.is_some_and(|far| far.revision == revision);
                if is_large || searched_bytes >= SEARCHED_BYTES_MAX || searched >= limits.catch_up_changes {
                    break Some(revision);
                }
            }
            searched_bytes += change.value.len();
            if self.interest.range.keys().contains(change.key) && self.wants(&change) {
                let event = event(view, change, self.interest.with_previous && revision > view.compacted().0)?;
                bytes += super::outgoing::size_of(&event);
                if bytes > capacity {
                    batches.truncate(whole);
                    is_large = whole == 0;
                    break Some(revision);
                }
                batches.push(Arc::new(EventBatch::new(&event)));
            }
        };
        if let Some(last) = batches.last() {
            let through = if stopped_at.is_some() { last.revision } else { view.revision() };
            outbox.deliver(Delivery::new(id, self.interest.fragment, batches.into(), through));
            self.quiet = false;
        }
        (self.phase, self.next) = match stopped_at {
            Some(revision) => (Phase::Behind, revision),
            None => (Phase::Live, self.next.max(view.revision() + 1)),
        };
        Ok(is_large)
    }
}
