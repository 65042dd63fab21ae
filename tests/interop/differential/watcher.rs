//! One server's watch stream, sorted into what does not depend on timing: the replies, and each watch's events.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use quorate_state::methods::WATCH;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{WatchProgressRequest, WatchRequest, WatchResponse};
use quorate_state::proto::mvcc::Event;

use super::answers::Answer;
use crate::support::connection::Connection;
use crate::support::requests::WatchStream;
use crate::support::wait::in_time;

/// How often a progress request is resent. etcd drops such a request while a watch is catching up.
const PROGRESS_RETRY: Duration = Duration::from_millis(10);

pub struct Watcher {
    stream: WatchStream,
    replies: VecDeque<WatchResponse>,
    progress: Option<WatchResponse>,
    pub events: BTreeMap<i64, Vec<Event>>,
    /// The watches whose last response was a fragment.
    unfinished: BTreeSet<i64>,
    pub fragments: usize,
}

impl Watcher {
    pub async fn open(client: &Connection, first: RequestUnion) -> Self {
        Self {
            stream: WatchStream::open(client, WATCH, WatchRequest { request_union: Some(first) }).await.unwrap(),
            replies: VecDeque::new(),
            progress: None,
            events: BTreeMap::new(),
            unfinished: BTreeSet::new(),
            fragments: 0,
        }
    }

    pub fn send(&self, request: Option<RequestUnion>) {
        self.stream.send(WatchRequest { request_union: request });
    }

    /// The next response that tells of a watch being created or cancelled.
    pub async fn reply(&mut self) -> WatchResponse {
        while self.replies.is_empty() {
            self.receive().await;
        }
        self.replies.pop_front().unwrap()
    }

    /// Waits for a progress response that covers all events through `revision`, and returns it.
    pub async fn catch_up(&mut self, revision: i64) -> WatchResponse {
        let reached = |progress: &mut WatchResponse| progress.header().revision >= revision;
        let ask_until_reached = async {
            loop {
                self.send(Some(RequestUnion::ProgressRequest(WatchProgressRequest {})));
                while tokio::time::timeout(PROGRESS_RETRY, self.receive()).await.is_ok() {
                    if let Some(progress) = self.progress.take_if(reached) {
                        return progress;
                    }
                }
            }
        };
        let progress = in_time("a progress response", ask_until_reached).await;
        assert_eq!(self.replies, [], "replies to nothing");
        assert!(self.unfinished.is_empty(), "progress came between fragments");
        progress
    }

    async fn receive(&mut self) {
        let response = self.stream.next().await.unwrap().normalised();
        if response.created || response.canceled {
            self.replies.push_back(response);
        } else if response.events.is_empty() {
            self.progress = Some(response);
        } else {
            self.record(response);
        }
    }

    fn record(&mut self, mut response: WatchResponse) {
        let revision = |event: &Event| event.kv.as_ref().unwrap().mod_revision;
        assert!(response.header().revision >= revision(response.events.last().unwrap()), "an event from the future");
        let events = self.events.entry(response.watch_id).or_default();
        if !self.unfinished.remove(&response.watch_id) {
            assert!(events.last().map(revision) < response.events.first().map(revision), "a revision came in parts");
        }
        if response.fragment {
            self.unfinished.insert(response.watch_id);
            self.fragments += 1;
        }
        events.extend(response.events);
    }
}
