//! One client's stream: its watches, how far each has come, and what waits to be sent.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::{FeedId, Topic};
use crate::Revision;
use crate::error::ApiError;
use crate::proto::etcd::{ResponseHeader, WatchCreateRequest, WatchResponse};
use crate::watch::{Delivery, EventBatches, NO_WATCH, Outbox, Outgoing, WatchId, WatchIds, response};

pub struct Watch {
    pub topic: Arc<Topic>,
    /// It has none while it is parked.
    pub feed: Option<FeedId>,
    /// Nothing before this revision is owed to the client.
    pub next: Revision,
    pub awaits_progress: bool,
    /// Whether the client's last request for progress covers it.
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

#[derive(Default)]
pub struct Stream {
    pub needs_leader: bool,
    pub watches: BTreeMap<WatchId, Watch>,
    ids: WatchIds,
    pub parked: VecDeque<WatchId>,
    /// How many watches await progress.
    awaiting: usize,
    pub outbox: Outbox,
    /// The last that the cluster sent.
    pub header: ResponseHeader,
    pub end: Option<ApiError>,
    pub watches_bytes: usize,
    /// When its client last took something, as a count of all such times.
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

    /// Some clients resume from its header, so that is behind every event still owed. The first revision has none.
    fn reply_about(&mut self, watch_id: WatchId, watch: &Watch, reply: WatchResponse) {
        let header = response(watch_id, (watch.next - 1).max(Revision(1)).min(self.header.revision())).header;
        self.outbox.reply(WatchResponse { header, watch_id, ..reply });
    }

    /// Returns the feed that it had.
    pub fn cancel(&mut self, id: WatchId, notice: WatchResponse) -> Option<FeedId> {
        let watch = self.watches.remove(&id)?;
        if watch.feed.is_none() {
            self.parked.retain(|&parked| parked != id);
        }
        self.watches_bytes -= watch.topic.cost();
        self.reply_about(id, &watch, WatchResponse { canceled: true, ..notice });
        if watch.awaits_progress {
            self.stop_awaiting_one();
        }
        watch.feed
    }

    /// Returns how many of them were new to the watch.
    pub fn deliver(&mut self, watch_id: WatchId, notices: &EventBatches, events: usize) -> usize {
        let watch = self.watches.get_mut(&watch_id).expect("a feed's watch exists");
        let seen = notices.all.partition_point(|notice| notice.revision < watch.next);
        let Some(last) = notices.all[seen..].last() else { return 0 };
        watch.next = last.revision.saturating_add(1);
        self.outbox.deliver(Delivery::new(watch_id, watch.fragment, notices.clone(), last.revision).skipping(seen));
        events - notices.all[..seen].iter().map(|notice| notice.events).sum::<usize>()
    }

    pub fn park(&mut self, id: WatchId) {
        self.watches.get_mut(&id).expect("a feed's watch exists").feed = None;
        self.parked.push_back(id);
    }

    pub fn unpark(&mut self) -> Option<(WatchId, &mut Watch)> {
        let id = self.parked.pop_front()?;
        Some((id, self.watches.get_mut(&id).expect("a parked watch exists")))
    }

    /// Returns the feeds to ask.
    pub fn await_progress(&mut self) -> BTreeSet<FeedId> {
        self.awaiting = self.watches.len();
        self.watches.values_mut().for_each(|watch| (watch.awaits_progress, watch.is_asked_about) = (true, true));
        self.watches.values().filter_map(|watch| watch.feed).collect()
    }

    /// The watch's feed has given all before `next`.
    pub fn handle_progress(&mut self, id: WatchId, next: Revision, is_periodic: bool) {
        let watch = self.watches.get_mut(&id).expect("a feed's watch exists");
        // Clients resume from progress, so it must not take them back.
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

    /// Feeds move on separately. Where no one revision is true of all the watches, each is told its own.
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

    pub fn pop(&mut self, response_bytes: usize) -> Option<Result<Outgoing, ApiError>> {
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
