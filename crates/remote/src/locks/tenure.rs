//! Waits for a lock or for leadership, and holds it.

use std::time::Duration;

use bytes::Bytes;
use quorate_rt::Runtime;
use quorate_rt::task::unless;
use quorate_state::discovery::registry::BadInput;
use quorate_state::error::ApiError;
use quorate_state::keys::requests::{created_at, operations};
use quorate_state::locks::detector::{Contender, Contenders};
use quorate_state::locks::queue::Queue;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::{Compare, PutRequest, TxnRequest};
use quorate_state::{Revision, methods};

use crate::leases::Lease;
use crate::watch::mirror::{Mirror, Update};
use crate::{Backoff, Client, Error, OwnedTask};

/// A held lock or leadership. Dropping it resigns in the background.
pub struct Tenure<R> {
    client: Client<R>,
    pub lease: Lease<R>,
    pub key: Bytes,
    /// The fencing token, which is higher than that of any earlier holder.
    pub token: Revision,
    _watching: OwnedTask,
}

pub fn queue_of(name: &str) -> Result<Queue, Error> {
    if name.is_empty() {
        return Err(BadInput::new("name", name, "it is empty").into());
    }
    Ok(Queue::named(name.as_bytes()))
}

/// A contender's view of its election.
struct QueueEntry {
    key: Bytes,
    mirror: Mirror,
    contenders_seen: Contenders,
}

enum Rank {
    Head(Revision),
    Waiting,
    Out,
}

impl QueueEntry {
    async fn next_rank(&mut self) -> Result<Rank, Error> {
        match self.mirror.next().await {
            Update::Listed(kvs) => self.contenders_seen.handle_list(&kvs),
            Update::Changed(kvs) => self.contenders_seen.handle_changes(&kvs),
            Update::Lost(error) => return Err(error),
        };
        Ok(match self.contenders_seen.standing().contenders() {
            [Contender { key, token, .. }, ..] if *key == self.key => Rank::Head(Revision(*token)),
            others if others.iter().any(|other| other.key == self.key) => Rank::Waiting,
            _ => Rank::Out,
        })
    }

    /// Waits until this contender is first in the queue, and returns its fencing token. `None` if its key is deleted.
    async fn reach_head(&mut self) -> Result<Option<Revision>, Error> {
        loop {
            match self.next_rank().await {
                Ok(Rank::Head(token)) => return Ok(Some(token)),
                Ok(Rank::Out) => return Ok(None),
                Err(error @ Error::Refused { .. }) => return Err(error),
                _ => {}
            }
        }
    }

    /// Waits until this contender is no longer first. While the cluster is unreachable, only the lease ends the tenure.
    async fn lose_head(&mut self, token: Revision) {
        while self.next_rank().await.ok().is_none_or(|rank| matches!(rank, Rank::Head(same) if same == token)) {}
    }
}

impl<R: Runtime> Client<R> {
    /// Waits for the lock or leadership `name`, through any outage. It joins the queue again if it loses its key.
    pub async fn campaign(&self, name: &str, value: Bytes, ttl: Duration) -> Result<Tenure<R>, Error> {
        let (queue, mut backoff) = (queue_of(name)?, Backoff::default());
        loop {
            backoff.wait::<R>().await;
            match self.campaign_once(&queue, value.clone(), ttl).await {
                Ok(Some(tenure)) => return Ok(tenure),
                Err(error) if !error.is_transient() && !error.is(ApiError::LeaseNotFound) => return Err(error),
                _ => {}
            }
        }
    }

    /// Campaigns once. Each attempt has its own lease, so revoking that undoes a put whose outcome is unknown.
    async fn campaign_once(&self, queue: &Queue, value: Bytes, ttl: Duration) -> Result<Option<Tenure<R>>, Error> {
        let lease = self.grant(ttl).await?;
        let (key, safety) = (queue.key_of(lease.id), lease.safety.clone());
        self.write(methods::PUT, PutRequest { key: key.clone(), value, lease: lease.id.0, ..PutRequest::default() })
            .await?;
        let mirror = self.mirror(queue.start.clone(), queue.end.clone());
        let mut place = QueueEntry { key: key.clone(), mirror, contenders_seen: Contenders::new(queue.clone()) };
        let Some(Some(token)) = unless(safety.gone(), place.reach_head()).await.transpose()? else { return Ok(None) };
        // After an outage, the contender may reach the head before its lease is renewed, so wait for a renewal.
        while !safety.lasts::<R>(lease.ttl / 2) {
            if safety.until().is_zero()
                || unless(place.lose_head(token), safety.moved_from(safety.until())).await.is_none()
            {
                return Ok(None);
            }
        }
        // Stop renewing when the tenure ends, or the lease would keep the next in line waiting.
        let noted = lease.is_abandoned.clone();
        let watching = OwnedTask::spawn::<R>(async move {
            unless(place.lose_head(token), safety.running_out::<R>(Duration::ZERO)).await;
            noted.update(|ended| *ended = true);
        });
        Ok(Some(Tenure { client: self.clone(), lease, key, token, _watching: watching }))
    }
}

impl<R: Runtime> Tenure<R> {
    pub fn is_held(&self) -> bool {
        !self.lease.is_abandoned.get() && self.lease.safety.lasts::<R>(Duration::ZERO)
    }

    /// Resolves before the lease can have expired, or on hearing that someone has deleted the key.
    pub async fn lost(&self) {
        self.lease.is_abandoned.wait_until(|&ended| ended).await;
    }

    /// A transaction with this comparison succeeds only while the tenure lasts.
    pub fn guard(&self) -> Compare {
        created_at(self.key.clone(), self.token)
    }

    pub async fn proclaim(&self, value: Bytes) -> Result<(), Error> {
        let put = PutRequest { key: self.key.clone(), value, lease: self.lease.id.0, ..PutRequest::default() };
        let txn = TxnRequest {
            compare: vec![self.guard()],
            success: operations([Request::RequestPut(put)]),
            failure: Vec::new(),
        };
        self.client.write(methods::TXN, txn).await?.succeeded.then_some(()).ok_or(Error::Lost)
    }

    pub async fn resign(self) -> Result<(), Error> {
        self.lease.revoke().await
    }
}
