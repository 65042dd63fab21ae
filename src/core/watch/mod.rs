//! The watches of one member.
//!
//! A watch is *live* or *behind*. Changes are pushed to live ones as they are applied, while their stream's outbox
//! has room. Any other reads from history when its client is ready, until it is live again or meets the compaction
//! point. So a slow client is never skipped, and holds a bounded amount of memory.

mod matcher;
mod outbox;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use self::matcher::{Matcher, OwnedRange};
pub use self::outbox::Outgoing;
pub(super) use self::outbox::{Delivery, Notice, Outbox, response};
use super::Revision;
use super::damage::Damage;
use super::error::{ApiError, Code};
use super::key_range::KeyRange;
use super::proto::etcd::watch_create_request::FilterType;
use super::proto::etcd::watch_request::RequestUnion;
use super::proto::etcd::{WatchCreateRequest, WatchRequest, WatchResponse};
use super::proto::mvcc::KeyValue;
use super::store::View;

pub type StreamId = u64;
pub type WatchId = i64;

/// The id on a refusal, and on progress that speaks for the whole stream.
pub const NO_WATCH: WatchId = -1;
/// Each value that catching up passes is checked, whether or not it matches.
const SEARCHED_BYTES_MAX: usize = 8 << 20;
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
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            outbox_bytes: 32 << 20,
            all_outboxes_bytes: 128 << 20,
            response_bytes: 1 << 20,
            catch_up_changes: 2048,
            watches_per_stream: 1 << 20,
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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Live,
    Behind,
    /// Its id stays taken until the client cancels it.
    Compacted,
}

struct Watch {
    range: Arc<OwnedRange>,
    phase: Phase,
    /// Nothing before this revision is owed to the client.
    next: Revision,
    skips_puts: bool,
    skips_deletes: bool,
    with_previous: bool,
    fragment: bool,
    wants_progress: bool,
    quiet: bool,
}

#[derive(Default)]
struct Stream {
    watches: BTreeMap<WatchId, Watch>,
    ids: WatchIds,
    /// Served in turn, so that none starves.
    behind: VecDeque<WatchId>,
    progress_requested: bool,
    outbox: Outbox,
}

pub struct Watches {
    given: Limits,
    /// With each stream's share as they are now.
    limits: Limits,
    streams: BTreeMap<StreamId, Stream>,
    next_stream: StreamId,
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
        let watches = self.streams.remove(&stream_id).into_iter().flat_map(|stream| stream.watches);
        watches.for_each(|(id, watch)| self.live.remove(&watch.range, (stream_id, id)));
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
        match request.request_union {
            Some(RequestUnion::CreateRequest(create)) => match stream.create(&create, view, &self.limits) {
                Ok((id, watch)) if watch.phase == Phase::Live => self.live.insert(watch.range.clone(), (stream_id, id)),
                Ok(_) => {}
                Err(reason) => stream.refuse(reason.to_owned(), view),
            },
            Some(RequestUnion::CancelRequest(cancel)) => {
                let Some(watch) = stream.watches.remove(&cancel.watch_id) else { return };
                if watch.phase == Phase::Behind {
                    stream.behind.retain(|&id| id != cancel.watch_id);
                }
                self.live.remove(&watch.range, (stream_id, cancel.watch_id));
                stream.outbox.reply(WatchResponse { canceled: true, ..response(cancel.watch_id, view.revision()) });
            }
            Some(RequestUnion::ProgressRequest(_)) => stream.progress_requested = true,
            None => {}
        }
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
        let Stream { watches, behind, outbox, .. } = stream;
        let before = watches.len();
        watches.retain(|&id, watch| match check(watch.range.keys()) {
            Err(refusal) if watch.phase != Phase::Compacted => {
                self.live.remove(&watch.range, (stream_id, id));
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

/// The previous value is the key's at the revision before, as long as history holds it.
fn notice(view: &View, number: u64, kv: KeyValue, with_previous: bool) -> Result<Arc<Notice>, Damage> {
    let replaces = with_previous && kv.create_revision != kv.mod_revision;
    let previous = replaces.then(|| view.history().in_force_at(number, kv.mod_revision.saturating_sub(1))).flatten();
    let previous = previous.map(|number| view.history().kv(number)).transpose()?;
    Ok(Arc::new(Notice::new(kv, previous.filter(|previous| previous.version > 0))))
}

impl Stream {
    /// The reasons are etcd's, where it has one.
    fn create(
        &mut self,
        request: &WatchCreateRequest,
        view: &View,
        limits: &Limits,
    ) -> Result<(WatchId, &Watch), &'static str> {
        let range = OwnedRange::new(request.keys().start, &request.range_end);
        if request.start_revision < 0 {
            return Err("etcdserver: mvcc: required revision has been compacted");
        }
        if range.keys().is_empty() {
            return Err("mvcc: watcher range is empty");
        }
        if self.watches.len() >= limits.watches_per_stream {
            return Err("quorate: too many watches on one stream");
        }
        let id = self.ids.assign(request.watch_id, &self.watches)?;
        let next = if request.start_revision == 0 { view.revision() + 1 } else { request.start_revision };
        let phase = if next > view.revision() { Phase::Live } else { Phase::Behind };
        if phase == Phase::Behind {
            self.behind.push_back(id);
        }
        self.outbox.reply(WatchResponse { created: true, ..response(id, view.revision()) });
        let watch = Watch {
            range: Arc::new(range),
            phase,
            next,
            skips_puts: request.filters().any(|filter| filter == FilterType::Noput),
            skips_deletes: request.filters().any(|filter| filter == FilterType::Nodelete),
            with_previous: request.prev_kv,
            fragment: request.fragment,
            wants_progress: request.progress_notify,
            quiet: true,
        };
        Ok((id, self.watches.entry(id).or_insert(watch)))
    }

    fn refuse(&mut self, cancel_reason: String, view: &View) {
        let refusal = response(NO_WATCH, view.revision());
        self.outbox.reply(WatchResponse { created: true, canceled: true, cancel_reason, ..refusal });
    }

    /// Progress promises that all events up to its revision came before it, so it waits for watches that are
    /// behind. Clients resume from it, so there is none while a watch's start lies further ahead.
    fn answer_progress_request(&mut self, view: &View) {
        if self.behind.is_empty() && std::mem::take(&mut self.progress_requested) {
            let mut live = self.watches.values().filter(|watch| watch.phase == Phase::Live).peekable();
            if live.peek().is_some() && live.all(|watch| watch.has_begun(view)) {
                self.outbox.reply(response(NO_WATCH, view.revision()));
            }
        }
    }
}

impl Watch {
    fn has_begun(&self, view: &View) -> bool {
        self.next <= view.revision() + 1
    }

    fn wants(&self, kv: &KeyValue) -> bool {
        kv.mod_revision >= self.next && !if kv.version == 0 { self.skips_deletes } else { self.skips_puts }
    }

    fn delivery(&self, watch_id: WatchId) -> Delivery {
        Delivery { watch_id, fragment: self.fragment, notices: VecDeque::new(), bytes: 0 }
    }

    /// Reads a bounded run of whole revisions.
    fn catch_up(&mut self, id: WatchId, view: &View, limits: &Limits, outbox: &mut Outbox) -> Result<(), Damage> {
        if self.next < view.compacted() {
            self.phase = Phase::Compacted;
            outbox.reply(WatchResponse { canceled: true, compact_revision: view.compacted(), ..response(id, 0) });
            return Ok(());
        }
        let mut delivery = self.delivery(id);
        let mut changes = view.history().since(self.next).enumerate();
        let (mut revision, mut searched_bytes) = (0, 0);
        let stopped_at = loop {
            let Some((searched, number)) = changes.next() else { break None };
            let kv = view.history().kv(number)?;
            let enough = searched_bytes >= SEARCHED_BYTES_MAX
                || searched >= limits.catch_up_changes
                || delivery.bytes >= limits.response_bytes.min(limits.outbox_bytes);
            if std::mem::replace(&mut revision, kv.mod_revision) != kv.mod_revision && enough {
                break Some(revision);
            }
            searched_bytes += kv.value.len();
            if self.range.keys().contains(&kv.key) && self.wants(&kv) {
                delivery.push(notice(view, number, kv, self.with_previous && revision > view.compacted())?);
            }
        };
        self.quiet &= delivery.notices.is_empty();
        outbox.deliver(view.revision(), delivery);
        (self.phase, self.next) = match stopped_at {
            Some(revision) => (Phase::Behind, revision),
            None => (Phase::Live, self.next.max(view.revision() + 1)),
        };
        Ok(())
    }
}
