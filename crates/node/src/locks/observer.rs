//! Follows an election for Observe: reports each leader that it finds, and each value that the leader proclaims.

use std::collections::VecDeque;

use quorate_rt::Runtime;
use quorate_state::Revision;
use quorate_state::error::ApiError;
use quorate_state::locks::queue::Queue;
use quorate_state::proto::election::LeaderResponse;
use quorate_state::proto::etcd::{ResponseHeader, WatchCreateRequest};
use quorate_state::proto::mvcc::KeyValue;

use super::LockService;
use crate::member::{Caller, Requester};

/// The state of one Observe call.
pub struct Observer<R: Runtime> {
    service: LockService<R>,
    caller: Caller,
    requester: Requester,
    queue: Queue,
    /// The leader's key as of revision `seen`.
    leader: Option<KeyValue>,
    seen: Revision,
    /// The changes not yet sent to the client. They come from at most one watch response.
    unsent: VecDeque<(Revision, KeyValue)>,
}

impl<R: Runtime> Observer<R> {
    pub async fn start(service: LockService<R>, caller: Caller, queue: Queue) -> Result<Self, ApiError> {
        let requester = service.logins.admit_and_identify(&caller).await?;
        let mut observer =
            Self { service, caller, requester, queue, leader: None, seen: Revision(0), unsent: VecDeque::new() };
        observer.look().await?;
        Ok(observer)
    }

    pub async fn next(&mut self) -> Result<LeaderResponse, ApiError> {
        loop {
            if let Some((revision, kv)) = self.unsent.pop_front() {
                let header = self
                    .service
                    .member
                    .complete_header(Some(ResponseHeader { revision: revision.0, ..ResponseHeader::default() }));
                return Ok(LeaderResponse { header, kv: Some(kv) });
            }
            self.follow().await?;
        }
    }

    async fn look(&mut self) -> Result<(), ApiError> {
        let mut response = self.service.kv.range_as(&self.requester, self.queue.head()).await?;
        self.note(response.header.unwrap_or_default().revision(), response.kvs.pop());
        Ok(())
    }

    /// Waits for a change of the leader's key, or, with no leader, of the whole queue, whose first key will lead.
    async fn follow(&mut self) -> Result<(), ApiError> {
        let (key, range_end) = match &self.leader {
            Some(leader) => (leader.key.clone(), Default::default()),
            None => (self.queue.start.clone(), self.queue.end.clone()),
        };
        let watch = WatchCreateRequest { key, range_end, start_revision: (self.seen + 1).0, ..Default::default() };
        let events = self.service.next_events(&self.caller, &self.requester, [watch]).await?;
        let mut lost_track = events.is_empty();
        for kv in events.into_iter().filter_map(|event| event.kv) {
            if self.leader.as_ref().is_some_and(|leader| leader.key != kv.key) {
                continue;
            }
            lost_track = kv.version == 0;
            if lost_track {
                break;
            }
            self.note(kv.mod_revision(), Some(kv));
        }
        if lost_track { self.look().await } else { Ok(()) }
    }

    fn note(&mut self, revision: Revision, leader: Option<KeyValue>) {
        if leader != self.leader {
            self.unsent.extend(leader.clone().map(|kv| (revision, kv)));
        }
        (self.seen, self.leader) = (revision, leader);
    }
}
