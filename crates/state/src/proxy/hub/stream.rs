//! One client's stream: its watches, how far each has come, and what waits to be sent.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::{FeedId, Topic};
use crate::Revision;
use crate::error::ApiError;
use crate::proto::etcd::{ResponseHeader, WatchCreateRequest, WatchResponse};
use crate::watch::{Delivery, EventBatches, NO_WATCH, Outbox, ResponsePiece, WatchId, WatchIds, response};

/// One watch of a client.
pub struct Watch {
    pub topic: Arc<Topic>,
    /// The feed that serves the watch. `None` while the watch is parked.
    pub feed: Option<FeedId>,
    /// The first revision whose events the client may still need.
    pub next: Revision,
    pub awaits_progress: bool,
    /// Whether the client's last progress request covers this watch.
    is_asked_about: bool,
    fragment: bool,
    wants_progress: bool,
}

impl Watch {
    pub fn new(topic: Arc<Topic>, feed: FeedId, next: Revision, create: &WatchCreateRequest) -> Self {
        let (fragment, wants_progress) = (create.fragment, create.progress_notify);
        Self { topic, feed: Some(feed), next, awaits_progress: false, is_asked_about: false, fragment, wants_progress }
    }
}

/// One client's Watch stream.
#[derive(Default)]
pub struct Stream {
    pub needs_leader: bool,
    pub watches: BTreeMap<WatchId, Watch>,
    ids: WatchIds,
    pub parked: VecDeque<WatchId>,
    /// How many watches await progress.
    awaiting: usize,
    pub outbox: Outbox,
    /// The latest header that the cluster sent for this stream.
    pub header: ResponseHeader,
    pub end: Option<ApiError>,
    pub watches_bytes: usize,
    /// The value of the hub's read counter when the client last polled the stream.
    pub read_at: u64,
}

impl Stream {
    pub fn new(needs_leader: bool) -> Self {
        Self { needs_leader, ..Self::default() }
    }

    pub fn id_for(&mut self, create: &WatchCreateRequest) -> Result<WatchId, &'static str> {
        self.ids.assign(create.watch_id, &self.watches)
    }

    pub fn add(&mut self, id: WatchId, watch: Watch) {
        self.reply_about(id, &watch, WatchResponse { created: true, ..WatchResponse::default() });
        self.watches_bytes += watch.topic.cost();
        self.watches.insert(id, watch);
    }

    pub fn reply(&mut self, watch_id: WatchId, reply: WatchResponse) {
        self.outbox.reply(WatchResponse { header: Some(self.header), watch_id, ..reply });
    }

    /// Queues a reply about a watch. Some clients resume from its header, so the header's revision is kept before every
    /// undelivered event. It is at least 1, a revision that has no events.
    fn reply_about(&mut self, watch_id: WatchId, watch: &Watch, reply: WatchResponse) {
        let header = response(watch_id, (watch.next - 1).max(Revision(1)).min(self.header.revision())).header;
        self.outbox.reply(WatchResponse { header, watch_id, ..reply });
    }

    /// Removes a watch, and queues `batch` for the client. Returns the watch's feed, if it had one.
    pub fn cancel(&mut self, id: WatchId, batch: WatchResponse) -> Option<FeedId> {
        let watch = self.watches.remove(&id)?;
        if watch.feed.is_none() {
            self.parked.retain(|&parked| parked != id);
        }
        self.watches_bytes -= watch.topic.cost();
        self.reply_about(id, &watch, WatchResponse { canceled: true, ..batch });
        if watch.awaits_progress {
            self.stop_awaiting_one();
        }
        watch.feed
    }

    /// Queues the events that the watch has not had yet, and returns how many those are.
    pub fn deliver(&mut self, watch_id: WatchId, batches: &EventBatches, events: usize) -> usize {
        let watch = self.watches.get_mut(&watch_id).expect("a feed's watch exists");
        let seen = batches.all.partition_point(|batch| batch.revision < watch.next);
        let Some(last) = batches.all[seen..].last() else { return 0 };
        watch.next = last.revision.saturating_add(1);
        self.outbox.deliver(Delivery::new(watch_id, watch.fragment, batches.clone(), last.revision).skipping(seen));
        events - batches.all[..seen].iter().map(|batch| batch.events).sum::<usize>()
    }

    pub fn park(&mut self, id: WatchId) {
        self.watches.get_mut(&id).expect("a feed's watch exists").feed = None;
        self.parked.push_back(id);
    }

    pub fn unpark(&mut self) -> Option<(WatchId, &mut Watch)> {
        let id = self.parked.pop_front()?;
        Some((id, self.watches.get_mut(&id).expect("a parked watch exists")))
    }

    /// Marks every watch as awaiting progress. Returns the feeds on which to request it.
    pub fn await_progress(&mut self) -> BTreeSet<FeedId> {
        self.awaiting = self.watches.len();
        self.watches.values_mut().for_each(|watch| (watch.awaits_progress, watch.is_asked_about) = (true, true));
        self.watches.values().filter_map(|watch| watch.feed).collect()
    }

    /// Notes that the watch's feed has delivered every event before `next`.
    pub fn handle_progress(&mut self, id: WatchId, next: Revision, is_periodic: bool) {
        let watch = self.watches.get_mut(&id).expect("a feed's watch exists");
        // Clients resume from progress notifications, so progress must never go backwards.
        if next < watch.next {
            return;
        }
        watch.next = next;
        if is_periodic && watch.wants_progress {
            self.outbox.reply(response(id, next - 1));
        }
        if std::mem::take(&mut watch.awaits_progress) {
            self.stop_awaiting_one();
        }
    }

    /// Answers the progress request once no watch awaits progress. Feeds advance separately, so each watch gets its own
    /// notification unless all are at the same revision.
    fn stop_awaiting_one(&mut self) {
        self.awaiting -= 1;
        if self.awaiting > 0 {
            return;
        }
        let (count, asked) = (self.watches.len(), self.watches.iter().filter(|(_, watch)| watch.is_asked_about));
        let mut answers: Vec<_> = asked.map(|(&id, watch)| (id, watch.next - 1)).collect();
        if let [(_, revision), ..] = answers[..]
            && answers.iter().filter(|answer| answer.1 == revision).count() == count
        {
            answers = vec![(NO_WATCH, revision)];
        }
        answers.into_iter().for_each(|(id, revision)| self.outbox.reply(response(id, revision)));
    }

    pub fn pop(&mut self, response_bytes: usize) -> Option<Result<ResponsePiece, ApiError>> {
        if let Some(error) = &self.end {
            return Some(Err(error.clone()));
        }
        let mut response = self.outbox.pop(response_bytes)?;
        if let Some(head) = &mut response.head {
            head.header = Some(ResponseHeader { revision: head.header.unwrap_or_default().revision, ..self.header });
        }
        Some(Ok(response))
    }
}
