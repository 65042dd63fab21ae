//! Mirrors a range of keys: lists it, and then follows its changes.

use std::collections::VecDeque;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use quorate_rt::Runtime;
use quorate_state::methods;
use quorate_state::proto::etcd::{RangeRequest, WatchCreateRequest};
use quorate_state::proto::mvcc::KeyValue;

use super::Session;
use crate::{Backoff, Client, Error};

/// What a mirror reports about its range of keys.
#[derive(Debug)]
pub enum Update {
    /// All the keys in the range. The list is never older than any earlier update.
    Listed(Vec<KeyValue>),
    /// The changes of one revision. A deletion has version zero.
    Changed(Vec<KeyValue>),
    /// The list or the watch failed. The keys' state is unknown until the next `Listed`.
    Lost(Error),
}

/// An endless stream of updates to a range of keys.
pub struct Mirror(BoxStream<'static, Update>);

impl Mirror {
    /// Waits for the next update. It is cancel safe: no update is lost if the future is dropped.
    pub async fn next(&mut self) -> Update {
        self.0.next().await.expect("a mirror has no end")
    }
}

struct Follower<R> {
    client: Client<R>,
    range: RangeRequest,
    session: Option<Session<R>>,
    /// The revisions not yet returned, from at most one watch response.
    unread: VecDeque<Vec<KeyValue>>,
    backoff: Backoff,
}

impl<R: Runtime> Client<R> {
    /// Mirrors a range of keys. After a failure it lists them again, at most once a second.
    pub fn mirror(&self, key: Bytes, range_end: Bytes) -> Mirror {
        let range = RangeRequest { key, range_end, ..RangeRequest::default() };
        let follower = Follower {
            client: self.clone(),
            range,
            session: None,
            unread: VecDeque::new(),
            backoff: Backoff::default(),
        };
        let updates = stream::unfold(follower, |mut follower| async move {
            let update = follower.next().await.unwrap_or_else(Update::Lost);
            Some((update, follower))
        });
        Mirror(updates.boxed())
    }
}

impl<R: Runtime> Follower<R> {
    async fn next(&mut self) -> Result<Update, Error> {
        loop {
            if let Some(revision) = self.unread.pop_front() {
                return Ok(Update::Changed(revision));
            }
            let Some(session) = &mut self.session else { return self.list().await };
            let response = session.next().await.inspect_err(|_| self.session = None)?;
            for kv in response.events.into_iter().filter_map(|event| event.kv) {
                match self.unread.back_mut().filter(|revision| revision[0].mod_revision() == kv.mod_revision()) {
                    Some(revision) => revision.push(kv),
                    None => self.unread.push_back(vec![kv]),
                }
            }
        }
    }

    async fn list(&mut self) -> Result<Update, Error> {
        self.backoff.wait::<R>().await;
        let listed = self.client.read(methods::RANGE, self.range.clone()).await?;
        let RangeRequest { key, range_end, .. } = self.range.clone();
        let start_revision = listed.header.unwrap_or_default().revision() + 1;
        let create =
            WatchCreateRequest { key, range_end, start_revision: start_revision.0, ..WatchCreateRequest::default() };
        self.session = Some(Session::open_once(&self.client, None, &create).await?);
        Ok(Update::Listed(listed.kvs))
    }
}
