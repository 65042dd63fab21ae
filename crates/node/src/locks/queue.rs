//! The queue of a lock or an election: joining it, waiting to reach its head, and withdrawing.

use bytes::Bytes;
use futures_util::future::select;
use futures_util::{FutureExt, StreamExt, stream};
use quorate_rt::Runtime;
use quorate_state::error::ApiError;
use quorate_state::keys::requests::{created_at, delete, modified_at, operations};
use quorate_state::locks::queue::Queue;
use quorate_state::proto::etcd::compare::CompareResult;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::response_op::Response;
use quorate_state::proto::etcd::watch_create_request::FilterType;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{
    Compare, LeaseGrantRequest, PutRequest, RangeRequest, ResponseHeader, TxnRequest, TxnResponse, WatchCreateRequest,
    WatchRequest,
};
use quorate_state::proto::mvcc::{Event, KeyValue};
use quorate_state::proto::store::command::Action;
use quorate_state::{LeaseId, Revision};
use tokio::sync::oneshot;

use super::LockService;
use crate::auth::screening::check_rights;
use crate::member::{Caller, Requester};

/// The TTL of the lease granted to a contender that names none, as in etcd.
const DEFAULT_TTL_SECONDS: i64 = 60;
/// How often a withdrawal is tried. After that, an abandoned key stays until its lease ends.
const WITHDRAWAL_TRIES_MAX: usize = 16;

/// Returns the first key that the transaction's operation at `position` has read.
fn found(response: &TxnResponse, position: usize) -> Option<&KeyValue> {
    match &response.responses.get(position)?.response {
        Some(Response::ResponseRange(range)) => range.kvs.first(),
        _ => None,
    }
}

/// Builds the transaction that writes the contender's key, and then reads that key and the head of the queue.
fn joining(queue: &Queue, put: PutRequest) -> TxnRequest {
    let own = Request::RequestRange(RangeRequest { key: put.key.clone(), keys_only: true, ..Default::default() });
    let head = Request::RequestRange(RangeRequest { keys_only: true, ..queue.head() });
    TxnRequest { success: operations([Request::RequestPut(put), own, head]), ..TxnRequest::default() }
}

/// A contender at the head of its queue.
pub struct Acquired {
    pub header: Option<ResponseHeader>,
    pub key: Bytes,
    pub created: Revision,
    pub lease: LeaseId,
}

/// A contender's key in a queue. Dropping this value withdraws the key.
struct QueueEntry<R: Runtime> {
    service: LockService<R>,
    own: KeyValue,
    withdrawal: Option<TxnRequest>,
}

impl<R: Runtime> QueueEntry<R> {
    /// Prepares the withdrawal. It can land late, after the client has retried with the same lease and got the lock. So
    /// every call rewrites the key, and a withdrawal requires it unchanged. If the key existed before this call, it
    /// also stays once it heads the queue, since another call may have been granted the lock with it.
    fn new(service: LockService<R>, queue: &Queue, own: KeyValue) -> Self {
        let unchanged = modified_at(own.key.clone(), own.mod_revision());
        let mut remove = delete(own.key.clone());
        if own.create_revision() != own.mod_revision() {
            let (result, range_end) = (CompareResult::Greater.into(), queue.end.clone());
            let none_older =
                Compare { result, range_end, ..created_at(queue.start.clone(), own.create_revision() - 1) };
            let failure = operations([remove]);
            remove = Request::RequestTxn(TxnRequest { compare: vec![none_older], success: Vec::new(), failure });
        }
        let withdrawal = TxnRequest { compare: vec![unchanged], success: operations([remove]), failure: Vec::new() };
        Self { service, own, withdrawal: Some(withdrawal) }
    }
}

impl<R: Runtime> Drop for QueueEntry<R> {
    fn drop(&mut self) {
        if let Some(withdrawal) = self.withdrawal.take().filter(|_| !self.service.member.engine().halt().is_requested())
        {
            R::spawn(self.service.clone().withdraw(withdrawal));
        }
    }
}

impl<R: Runtime> LockService<R> {
    pub(super) async fn acquire(
        &self,
        caller: &Caller,
        name: &[u8],
        mut lease: LeaseId,
        value: Bytes,
    ) -> Result<Acquired, ApiError> {
        let (requester, queue) = (self.logins.admit_and_identify(caller).await?, Queue::named(name));
        if lease == 0 {
            // Check permissions before granting, or a contender that may not write its key would leave a lease behind.
            lease = LeaseId(((R::random() >> 1) as i64).max(1));
            let put = PutRequest { key: queue.key_of(lease), ..PutRequest::default() };
            check_rights(&self.member, &requester.identity, &Action::Txn(joining(&queue, put))).await?;
            self.leases.lease_grant(caller, LeaseGrantRequest { id: lease.0, ttl: DEFAULT_TTL_SECONDS }).await?;
        }
        // Join in a separate task, so that the key is withdrawn even if the caller leaves before it is written.
        let (sender, joined) = oneshot::channel();
        let put = PutRequest { key: queue.key_of(lease), value, lease: lease.0, ..PutRequest::default() };
        let joining = self.clone().join(requester.clone(), queue.clone(), put);
        R::spawn(async move { _ = sender.send(joining.await) });
        let (mut entry, mut granted) = joined.await.map_err(|_| ApiError::Stopped)??;
        if granted.is_none() {
            let waiting = Box::pin(self.wait_for_head(caller, &requester, &queue, &entry.own));
            let waited = select(waiting, Box::pin(self.member.stream_end(caller).map(Err))).await.factor_first().0;
            granted = match waited {
                // Withdraw here and not on drop: a stopping member waits for its calls, but not for tasks.
                Err(ApiError::Stopped) if let Some(withdrawal) = entry.withdrawal.clone() => {
                    self.kv.txn_as(Requester::member(), withdrawal).await.ok();
                    return Err(ApiError::Stopped);
                }
                waited => waited?,
            };
        }
        entry.withdrawal = None;
        Ok(Acquired { header: granted, key: entry.own.key.clone(), created: entry.own.create_revision(), lease })
    }

    /// Writes the contender's key. Also returns a response header if the key heads the queue at once.
    async fn join(
        self,
        requester: Requester,
        queue: Queue,
        put: PutRequest,
    ) -> Result<(QueueEntry<R>, Option<ResponseHeader>), ApiError> {
        let response = self.kv.txn_as(requester, joining(&queue, put)).await?;
        let own = found(&response, 1).ok_or(ApiError::SessionExpired)?;
        let granted = response.header.filter(|_| found(&response, 2) == Some(own));
        Ok((QueueEntry::new(self, &queue, own.clone()), granted))
    }

    /// Waits until one linearizable read finds the contender's key still there and no key ahead of it.
    async fn wait_for_head(
        &self,
        caller: &Caller,
        requester: &Requester,
        queue: &Queue,
        own: &KeyValue,
    ) -> Result<Option<ResponseHeader>, ApiError> {
        let ahead = Request::RequestRange(RangeRequest { keys_only: true, ..queue.last_before(own.create_revision()) });
        let compare = vec![created_at(own.key.clone(), own.create_revision())];
        let look = TxnRequest { compare, success: operations([ahead]), failure: Vec::new() };
        loop {
            let response = match self.kv.txn_as(requester.clone(), look.clone()).await {
                // Retry, so that an outage costs no contender its place.
                Err(ApiError::Timeout) => continue,
                response => response?,
            };
            if !response.succeeded {
                return Err(ApiError::SessionExpired);
            }
            let Some(ahead) = found(&response, 0).cloned() else { return Ok(response.header) };
            let start_revision = response.header.unwrap_or_default().revision() + 1;
            // The wait can be long, and the response borrows from files that may be deleted meanwhile.
            drop(response);
            let deletions = [&ahead.key, &own.key].map(|key| WatchCreateRequest {
                key: key.clone(),
                start_revision: start_revision.0,
                filters: vec![FilterType::Noput.into()],
                ..WatchCreateRequest::default()
            });
            self.next_events(caller, requester, deletions).await?;
        }
    }

    /// Opens the watches, and returns the first events from any: none if one is cancelled, as by a compaction.
    pub(super) async fn next_events<const N: usize>(
        &self,
        caller: &Caller,
        requester: &Requester,
        watches: [WatchCreateRequest; N],
    ) -> Result<Vec<Event>, ApiError> {
        let requests = watches.map(|create| WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) });
        let mut responses = self.watches.watch_as(caller, requester.clone(), stream::iter(requests)).await?;
        loop {
            let response = responses.next().await.ok_or(ApiError::Stopped)??;
            if response.canceled || !response.events.is_empty() {
                return Ok(response.events);
            }
        }
    }

    /// Deletes an abandoned key as the member itself, since the caller may have lost its permission on the key.
    async fn withdraw(self, withdrawal: TxnRequest) {
        for _ in 0..WITHDRAWAL_TRIES_MAX {
            match self.kv.txn_as(Requester::member(), withdrawal.clone()).await {
                Err(ApiError::Timeout | ApiError::TooManyRequests) => {
                    R::sleep(self.member.engine().config().timing.election).await
                }
                _ => return,
            }
        }
    }
}
