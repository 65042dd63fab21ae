//! The client of one watch stream, to a member or a proxy. It checks every response against the true history.

use std::collections::{BTreeMap, VecDeque};

use quorate_state::proto::etcd::{WatchCreateRequest, WatchResponse};
use quorate_state::proto::mvcc::Event;
use quorate_state::watch::{ResponseJoiner, ResponsePiece, WatchId};

use super::history::{History, revision_of};
use super::requests::{flaw, is_filtered, is_in_range};
use crate::Revision;
use crate::check::expect::require;

const PIECE_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Watch {
    pub request: WatchCreateRequest,
    pub start: Revision,
    pub is_compacted: bool,
    /// Whether the watch has had events, and progress of its own, since these were last reset.
    pub had_events: bool,
    pub had_progress: bool,
    /// How many of the history's events the watch has got past.
    passed: usize,
    /// The latest revision up to which the client has been told that it has every event.
    through: Revision,
    /// The compaction point when the watch was created, and whether its start was lost by then.
    compacted_before: Revision,
    is_too_late: bool,
    /// The least revision that the answer to a progress request must name, while one is due.
    progress_due: Option<Revision>,
    progress_requests: usize,
}

impl Watch {
    pub fn wants(&self, event: &Event) -> bool {
        revision_of(event) >= self.start && is_in_range(&self.request, event) && !is_filtered(&self.request, event)
    }

    /// The events that the watch has yet to get.
    pub fn owed<'a>(&'a self, history: &'a History) -> impl Iterator<Item = &'a Event> {
        history.events[self.passed..].iter().filter(|event| self.wants(event))
    }

    fn next_owed<'a>(&mut self, history: &'a History) -> Option<&'a Event> {
        self.passed += history.events[self.passed..].iter().take_while(|event| !self.wants(event)).count();
        history.events.get(self.passed)
    }

    /// Clients resume from headers, so none may name a revision whose events are still to come.
    fn check_header(&mut self, revision: Revision, history: &History) -> Result<(), String> {
        let next = self.next_owed(history).map(revision_of);
        require!(next.is_none_or(|next| next > revision), "it overtakes the event of {next:?}");
        Ok(())
    }

    fn advance(&mut self, revision: Revision, history: &History) -> Result<(), String> {
        require!(revision >= self.through, "it goes back from {}", self.through);
        self.through = revision;
        self.check_header(revision, history)
    }
}

/// The reply that a request is due. Watches are named by their place in `Client::watches`.
#[derive(Debug)]
enum Reply {
    Created { id: WatchId, watch: usize, revision: Revision },
    Refused { reason: &'static str, revision: Option<Revision> },
    Cancelled { id: WatchId, reason: &'static str, asked_at: Revision },
}

#[derive(Default)]
pub struct Client {
    is_of_proxy: bool,
    /// Every watch that was ever accepted.
    pub watches: Vec<Watch>,
    /// The watches that the server holds, once it has handled every request.
    pub held: BTreeMap<WatchId, usize>,
    /// The watches that are open, going by the responses so far.
    pub open: BTreeMap<WatchId, usize>,
    /// The watch whose revision has arrived only in part.
    pub fragmented: Option<WatchId>,
    pub bytes_to_come: usize,
    /// Whether there has been progress for the whole stream since this was last reset.
    pub had_progress: bool,
    /// Whether the stream had nothing to send at its last poll, and nothing has woken it since.
    pub is_asleep: bool,
    progress_requests: usize,
    next_id: WatchId,
    replies: VecDeque<Reply>,
    joiner: ResponseJoiner,
}

/// What the client is to expect after each request.
impl Client {
    pub fn of_proxy() -> Self {
        Self { is_of_proxy: true, ..Self::default() }
    }

    /// The held watches that no compaction is known to have ended.
    pub fn active(&self) -> impl Iterator<Item = (WatchId, &Watch)> {
        self.held.iter().map(|(&id, &at)| (id, &self.watches[at])).filter(|(_, watch)| !watch.is_compacted)
    }

    pub fn has_future_watch(&self, history: &History) -> bool {
        self.active().any(|(_, watch)| watch.start > history.revision + 1)
    }

    /// `limit` is a part of the reason, if one of the server's limits leaves no room for the watch.
    pub fn create(&mut self, request: &WatchCreateRequest, limit: Option<&'static str>, history: &History) {
        let (mut id, revision) = (request.watch_id, history.revision);
        let is_taken = id != 0 && self.held.contains_key(&id);
        let bad_id = (id == -1).then_some("is reserved").or(is_taken.then_some("duplicate watch ID"));
        if let Some(reason) = flaw(request).or(limit).or(bad_id) {
            return self.refuse(reason, (!self.is_of_proxy).then_some(revision));
        }
        if id == 0 {
            id = (self.next_id..WatchId::MAX).find(|id| !self.held.contains_key(id)).expect("some id is free");
            self.next_id = id + 1;
        }
        let start = if request.start_revision == 0 { revision + 1 } else { request.start_revision };
        let mut watch = Watch { request: request.clone(), start, through: start - 1, ..Watch::default() };
        // A proxy may serve a lost revision from a feed that has read it in time.
        if !self.is_of_proxy {
            watch.compacted_before = history.compacted;
            watch.is_too_late = history.lost.iter().any(|lost| lost.contains(&start));
        }
        if start > revision + 1 {
            self.watches.iter_mut().for_each(|watch| watch.progress_due = None);
        }
        let (at, revision) = (self.watches.len(), (start - 1).clamp(1, revision));
        self.replies.push_back(Reply::Created { id, watch: at, revision });
        self.held.insert(id, at);
        self.watches.push(watch);
    }

    /// `revision` is what the header must name, if that is known.
    pub fn refuse(&mut self, reason: &'static str, revision: Option<Revision>) {
        self.replies.push_back(Reply::Refused { reason, revision });
    }

    /// Returns whether there is such a watch. `reason` is empty if the client itself has asked.
    pub fn cancel(&mut self, id: WatchId, reason: &'static str, asked_at: Revision) -> bool {
        self.held.remove(&id).inspect(|_| self.replies.push_back(Reply::Cancelled { id, reason, asked_at })).is_some()
    }

    /// Returns whether an answer is due. None is while the start of a watch lies in the future.
    pub fn ask_progress(&mut self, history: &History) -> bool {
        // A proxy may answer with progress that was already on its way.
        let due = (!self.has_future_watch(history)).then_some(if self.is_of_proxy { 0 } else { history.revision });
        self.progress_requests += 1;
        for &at in self.held.values() {
            self.watches[at].progress_due = due;
            self.watches[at].progress_requests += usize::from(self.is_of_proxy);
        }
        due.is_some() && self.active().next().is_some()
    }
}

/// The checks of responses.
impl Client {
    /// Takes a piece, and returns the response if that is now whole.
    pub fn receive(&mut self, piece: ResponsePiece, history: &History) -> Result<Option<WatchResponse>, String> {
        require!(!self.is_asleep, "a stream was not woken for {:?}", piece.head);
        let (announced, length) = (std::mem::replace(&mut self.bytes_to_come, piece.bytes_to_come), piece.events.len());
        let follows = if piece.head.is_some() { announced == 0 } else { announced == length + piece.bytes_to_come };
        require!(follows && length <= PIECE_BYTES, "a piece of {length} bytes came where {announced} were to come");
        let Some(response) = self.joiner.join(piece) else { return Ok(None) };
        self.check(&response, history).map_err(|problem| {
            let revisions = Vec::from_iter(response.events.iter().map(revision_of));
            let head = WatchResponse { events: Vec::new(), ..response.clone() };
            format!("{problem}: {head:?} with events of {revisions:?}")
        })?;
        Ok(Some(response))
    }

    /// Checks that nothing is outstanding, now that the server has nothing left to do.
    pub fn check_complete(&mut self, history: &History) -> Result<(), String> {
        require!(self.replies.is_empty(), "{:?} never came", self.replies);
        require!(self.fragmented.is_none() && self.bytes_to_come == 0, "a revision was never completed");
        for (id, &at) in &self.open {
            let watch = &mut self.watches[at];
            let next = watch.next_owed(history).map(revision_of);
            require!(next.is_none(), "watch {id} never got the event of {next:?}");
            require!(!watch.is_too_late, "watch {id} was not told that its start is compacted");
            require!(watch.progress_due.is_none(), "watch {id} got no answer to a progress request");
        }
        Ok(())
    }

    fn check(&mut self, response: &WatchResponse, history: &History) -> Result<(), String> {
        let (id, revision) = (response.watch_id, response.header.ok_or("it has no header")?.revision);
        require!(revision <= history.revision, "its header is in the future");
        let is_next_fragment = |fragmented| id == fragmented && !response.events.is_empty();
        require!(self.fragmented.take().is_none_or(is_next_fragment), "it comes between two fragments");
        if response.created || (response.canceled && response.compact_revision == 0) {
            return self.check_reply(response, revision, history);
        } else if id == -1 {
            self.progress_requests = self.progress_requests.checked_sub(1).ok_or("no progress was asked for")?;
            self.had_progress = true;
            return self.open.values().try_for_each(|&at| {
                self.watches[at].progress_due.take_if(|due| *due <= revision);
                self.watches[at].advance(revision, history)
            });
        }
        let watch = &mut self.watches[*self.open.get(&id).ok_or("that watch is not open")?];
        if response.compact_revision != 0 {
            let is_true = history.lost.iter().any(|lost| lost.end == response.compact_revision);
            require!(response.canceled && is_true, "there was no such compaction");
            require!(watch.through + 1 < response.compact_revision, "the watch needs nothing that is compacted");
            watch.is_compacted = true;
            self.open.remove(&id);
            // A member keeps the id until the client cancels the watch.
            self.held.retain(|&other, _| other != id || !self.is_of_proxy);
            watch.check_header(revision, history)
        } else if response.events.is_empty() {
            if !watch.request.progress_notify {
                watch.progress_requests = watch.progress_requests.checked_sub(1).ok_or("no progress was asked for")?;
            }
            watch.progress_due.take_if(|_| self.is_of_proxy);
            watch.had_progress = true;
            watch.advance(revision, history)
        } else {
            self.fragmented = response.fragment.then_some(id);
            check_events(watch, response, revision, history)
        }
    }

    fn check_reply(&mut self, response: &WatchResponse, named: Revision, history: &History) -> Result<(), String> {
        let reply = self.replies.pop_front().ok_or("no reply is due")?;
        let is = |expected: (WatchId, bool, bool), reason: &str| {
            (response.watch_id, response.created, response.canceled) == expected
                && response.cancel_reason.contains(reason)
                && response.cancel_reason.is_empty() == reason.is_empty()
        };
        let is_right = match reply {
            Reply::Created { id, watch, revision } => {
                self.open.insert(id, watch);
                is((id, true, false), "") && named == revision
            }
            Reply::Refused { reason, revision } => {
                is((-1, true, true), reason) && revision.is_none_or(|it| it == named)
            }
            Reply::Cancelled { id, reason, asked_at } => {
                if let Some(watch) = self.open.remove(&id).map(|at| &mut self.watches[at]) {
                    require!(self.is_of_proxy || named >= watch.through.min(asked_at), "its header goes back");
                    watch.check_header(named, history)?;
                }
                is((id, false, true), reason)
            }
        };
        require!(is_right, "{reply:?} is due");
        Ok(())
    }
}

fn check_events(watch: &mut Watch, response: &WatchResponse, named: Revision, history: &History) -> Result<(), String> {
    require!(!watch.is_too_late, "the watch's start is compacted");
    for event in &response.events {
        let (owed, revision) = (watch.next_owed(history).ok_or("no event is owed")?, revision_of(event));
        require!((event.r#type, &event.kv) == (owed.r#type, &owed.kv), "an event of {} is due", revision_of(owed));
        let previous = owed.prev_kv.as_ref().filter(|_| watch.request.prev_kv && revision > watch.compacted_before);
        let may_be_gone = revision <= history.compacted && event.prev_kv.is_none();
        require!(event.prev_kv.as_ref() == previous || may_be_gone, "a previous value is wrong");
        (watch.passed, watch.had_events) = (watch.passed + 1, true);
    }
    let (first, last) = (revision_of(&response.events[0]), response.events.last().map_or(0, revision_of));
    let is_split = watch.next_owed(history).map(revision_of) == Some(last);
    require!(response.fragment == is_split, "it is wrong about whether its revision is whole");
    if is_split {
        require!(watch.request.fragment && (first, named) == (last, last), "it is no proper fragment");
        return Ok(());
    }
    require!(named >= last, "its header is behind its events");
    watch.advance(named, history)
}
