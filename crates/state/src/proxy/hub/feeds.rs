//! Feeds, which are the proxy's own watches on the cluster, and the rules for merging them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;

use super::Effect;
use crate::Revision;
use crate::proto::etcd::WatchCreateRequest;
use crate::proto::etcd::watch_create_request::FilterType;
use crate::watch::{EventBatch, StreamId, WatchId};

const WATCH_OVERHEAD_BYTES: usize = 512;

pub type FeedId = u64;
type Subscriber = (StreamId, WatchId);

/// What watches must have in common to share a feed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Topic {
    token: Option<Arc<str>>,
    pub cluster_id: u64,
    key: Bytes,
    range_end: Bytes,
    filters: BTreeSet<FilterType>,
    prev_kv: bool,
}

impl Topic {
    pub fn new(token: Option<Arc<str>>, cluster_id: u64, create: &WatchCreateRequest) -> Self {
        let (key, range_end) = (create.key.clone(), create.range_end.clone());
        Self { token, cluster_id, key, range_end, filters: create.filters().collect(), prev_kv: create.prev_kv }
    }

    /// The memory charged for a watch on this topic. Its keys are also in its feed's request and that call's buffer.
    pub fn cost(&self) -> usize {
        3 * (self.key.len() + self.range_end.len()) + WATCH_OVERHEAD_BYTES
    }

    pub fn request_from(&self, start_revision: Revision) -> (Option<Arc<str>>, WatchCreateRequest) {
        let create = WatchCreateRequest {
            key: self.key.clone(),
            range_end: self.range_end.clone(),
            start_revision: start_revision.0,
            filters: self.filters.iter().map(|&filter| filter.into()).collect(),
            prev_kv: self.prev_kv,
            progress_notify: true,
            fragment: true,
            ..WatchCreateRequest::default()
        };
        (self.token.clone(), create)
    }
}

/// One watch of the proxy's on the cluster, which serves one or more client watches.
pub struct Feed {
    pub topic: Arc<Topic>,
    /// The feed has delivered every event before this revision, and none of its watches needs an earlier one.
    pub next: Revision,
    /// The cluster's revision when the feed was last opened. `None` while the feed is not open.
    pub opened_at: Option<Revision>,
    /// Whether the feed was opened at an explicit revision, for which a member's header may give the revision before it
    /// and not the current one. Only a progress notification then shows that the feed has caught up.
    pub may_be_behind: bool,
    pub watches: BTreeSet<Subscriber>,
    /// The events received so far of a response that is arriving in fragments.
    pub fragments: Vec<Arc<EventBatch>>,
    pub fragments_bytes: usize,
}

impl Feed {
    /// Whether the feed has caught up with the revision that the cluster had when the feed was opened.
    pub fn is_live(&self) -> bool {
        !self.may_be_behind && self.opened_at.is_some_and(|revision| self.next > revision)
    }

    pub fn lose(&mut self) {
        (self.opened_at, self.fragments, self.fragments_bytes) = (None, Vec::new(), 0);
    }

    /// Whether this feed can take over `other`'s watches, with none missing an event or waiting for another's history.
    fn can_replace(&self, other: &Self) -> bool {
        let is_no_worse = self.opened_at.is_some() || other.opened_at.is_none();
        (self.next <= other.next && self.is_live()) || (self.next == other.next && is_no_worse)
    }
}

/// All feeds, by id and by topic.
#[derive(Default)]
pub struct Feeds {
    by_id: BTreeMap<FeedId, Feed>,
    by_topic: BTreeMap<Arc<Topic>, BTreeSet<FeedId>>,
    last_id: FeedId,
}

impl Feeds {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Feed> {
        self.by_id.values()
    }

    pub fn get(&self, id: FeedId) -> Option<&Feed> {
        self.by_id.get(&id)
    }

    pub fn get_mut(&mut self, id: FeedId) -> Option<&mut Feed> {
        self.by_id.get_mut(&id)
    }

    pub fn watches_of(&self, id: FeedId) -> Vec<Subscriber> {
        self.get(id).into_iter().flat_map(|feed| &feed.watches).copied().collect()
    }

    pub fn start(&mut self, topic: Arc<Topic>, next: Revision, watch: Subscriber) -> FeedId {
        self.last_id += 1;
        self.by_topic.entry(topic.clone()).or_default().insert(self.last_id);
        self.by_id.insert(
            self.last_id,
            Feed {
                topic,
                next,
                opened_at: None,
                may_be_behind: false,
                watches: [watch].into(),
                fragments: Vec::new(),
                fragments_bytes: 0,
            },
        );
        self.last_id
    }

    /// Removes a watch from a feed, and closes the feed if that was its last watch.
    pub fn leave(&mut self, id: FeedId, watch: Subscriber) -> Option<Effect> {
        let watches = &mut self.get_mut(id)?.watches;
        watches.remove(&watch);
        watches.is_empty().then(|| self.remove(id)).map(|_| Effect::Close(id))
    }

    /// Finds a redundant feed and the feed that can replace it, in that order. One of the two is `id`.
    pub fn find_mergeable_pair(&self, id: FeedId) -> Option<(FeedId, FeedId)> {
        let siblings = self.by_topic[&self.get(id)?.topic].iter().filter(|&&sibling| sibling != id);
        let mut pairs = siblings.flat_map(|&sibling| [(id, sibling), (sibling, id)]);
        pairs.find(|(from, into)| self.by_id[into].can_replace(&self.by_id[from]))
    }

    /// Moves the watches of `from` to `into`, and removes `from`. Returns the watches that moved.
    pub fn merge(&mut self, from: FeedId, into: FeedId) -> BTreeSet<Subscriber> {
        let moved = self.remove(from).watches;
        self.get_mut(into).expect("a merger is of feeds that exist").watches.extend(&moved);
        moved
    }

    fn remove(&mut self, id: FeedId) -> Feed {
        let feed = self.by_id.remove(&id).expect("only a feed that exists is removed");
        if self.by_topic.get_mut(&feed.topic).is_some_and(|siblings| siblings.remove(&id) && siblings.is_empty()) {
            self.by_topic.remove(&feed.topic);
        }
        feed
    }
}
