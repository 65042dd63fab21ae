//! Keeps the host's record in the cluster, and its reports and registry entries under the same lease.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use quorate_rt::Runtime;
use quorate_rt::task::{unless, within};
use quorate_state::error::Code;
use quorate_state::keys::requests::{modified_at, one_key, write};
use quorate_state::proto::etcd::{LeaseTimeToLiveRequest, RequestOp, TxnRequest};
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::services::keys;
use quorate_state::services::keys::{HOSTS, Name};
use quorate_state::services::records::{Host, Record};
use quorate_state::{LeaseId, Revision, methods};
use tracing::{info, warn};

use super::Agent;
use crate::leases::Lease;
use crate::watch::mirror::Update;
use crate::{Backoff, Error};

/// Half of the operations that a member accepts in one transaction by default.
const WRITES_PER_TXN_MAX: usize = 64;
/// How long a live agent has to object when another agent takes over its host's record.
const OBJECTION_TIME: Duration = Duration::from_secs(3);
const LOST_KEYS_INTERVAL: Duration = Duration::from_secs(10);

/// The error when a live agent on a copy of this data folder holds the host's name.
#[derive(Debug, thiserror::Error)]
#[error(
    "another agent is running as {0} on a copy of this data folder, as from a cloned machine; \
     give this one its own --name and an empty --data-dir"
)]
pub struct NameInUse(Name);

/// The reports and registry entries that the agent wants the cluster to have.
#[derive(Default)]
pub struct PublishedKeys {
    values: BTreeMap<Bytes, Bytes>,
    /// The keys that have yet to be written, each with the number of its latest change.
    unsent: BTreeMap<Bytes, u64>,
    changes: u64,
    /// Whether the agent has finished a first attempt to register the host, successful or not.
    pub has_tried: bool,
    pub has_registered: bool,
}

impl PublishedKeys {
    /// Sets or deletes a key. A deletion is always sent, since an earlier run of the agent may have left the key.
    pub fn set(&mut self, key: Bytes, value: Option<Bytes>) {
        if value.is_none() || self.values.get(&key) != value.as_ref() {
            self.changes += 1;
            self.values.remove(&key);
            self.values.extend(value.map(|value| (key.clone(), value)));
            self.unsent.insert(key, self.changes);
        }
    }

    pub fn has_sent(&self, key: &Bytes) -> bool {
        !self.unsent.contains_key(key)
    }
}

/// A lease that is left to expire when dropped, so that a restarted agent finds its instances still placed.
struct UnrevokedLease<R: Runtime>(Lease<R>);

impl<R: Runtime> Drop for UnrevokedLease<R> {
    fn drop(&mut self) {
        self.0.leave_to_expire();
    }
}

impl<R: Runtime> Agent<R> {
    pub(super) async fn keep_host_registered(&self) -> NameInUse {
        let (mut backoff, mut lease, mut last_error) = (Backoff::default(), None, None);
        loop {
            backoff.wait::<R>().await;
            let error = match self.register_and_publish(&mut lease, &mut last_error).await {
                Ok(displaced) => return displaced,
                Err(error) => error,
            };
            self.note_try();
            if last_error.as_ref() != Some(&error) {
                let is_denied = matches!(error, Error::Refused { code, .. } if code == Code::PermissionDenied as i32);
                let advice = if is_denied {
                    format!("; its role needs {HOSTS}{} and more", self.shared.name)
                } else {
                    String::new()
                };
                warn!("registering the host again: {}{advice}", last_error.insert(error));
            }
        }
    }

    /// Registers the host, and publishes its keys until something fails. Every write is guarded by the host's record,
    /// which is rewritten after any failure. So a write with an unknown outcome cannot land after a newer one.
    async fn register_and_publish(
        &self,
        kept: &mut Option<UnrevokedLease<R>>,
        last_error: &mut Option<Error>,
    ) -> Result<NameInUse, Error> {
        let (key, host) = (keys::named(HOSTS, &self.shared.name), self.shared.host.get());
        let stored = self.stored(&key).await?;
        let holder = Host::decode(&stored.value).ok().filter(|_| stored.lease() != 0);
        if holder.as_ref().is_some_and(|other| other.agent != host.agent) {
            let name = &self.shared.name;
            return Err(Error::Invalid(format!(
                "an agent with another data folder is {name} until its TTL has passed"
            )));
        }
        let lease = match kept.take().filter(|kept| !kept.0.safety.until().is_zero()) {
            Some(lease) => &kept.insert(lease).0,
            None => {
                let lease = UnrevokedLease(self.client.grant(Duration::from_secs(host.ttl_seconds.into())).await?);
                self.shared.published.modify(|published| {
                    published.unsent.extend(published.values.keys().map(|key| (key.clone(), published.changes)));
                    true
                });
                &kept.insert(lease).0
            }
        };
        let mut revision = stored.mod_revision();
        if let Some(holder) = holder.filter(|other| other.key.is_some() && other.key != host.key) {
            // The holder is this machine before a reboot, or a clone.
            // Rewrite its record: only a live agent writes it back.
            revision = self.write_if(&key, revision, vec![write(key.clone(), Some(stored.value), lease.id)]).await?;
            within::<R, _>(OBJECTION_TIME, self.overwritten(&key, revision)).await;
            let now = self.stored(&key).await?;
            if now.lease() != lease.id && Host::decode(&now.value).is_ok_and(|now| now.key == holder.key) {
                return Ok(NameInUse(self.shared.name.clone()));
            }
        }
        let revision = self.write_if(&key, revision, vec![write(key.clone(), Some(host.encode()), lease.id)]).await?;
        info!("host {} is registered in {}", self.shared.name, host.datacenter);
        *last_error = None;
        self.shared.published.modify(|published| !std::mem::replace(&mut published.has_registered, true));
        self.note_try();
        let lost =
            unless(lease.safety.gone(), unless(self.put_back_lost_keys(lease.id), self.overwritten(&key, revision)));
        let publishing =
            unless(self.shared.host.wait_until(|now| *now != host), self.publish(&key, revision, lease.id));
        Err(match unless(lost, publishing).await {
            Some(Some(Err(error))) => error,
            Some(None) => Error::Unavailable("its record has changed".to_owned()),
            None => key_changed(),
        })
    }

    /// Periodically finds published keys that were deleted, and sends them again. One read replaces a watch per key.
    async fn put_back_lost_keys(&self, id: LeaseId) {
        loop {
            R::sleep(LOST_KEYS_INTERVAL).await;
            let Ok(mut held) =
                self.client.read(methods::LEASE_TIME_TO_LIVE, LeaseTimeToLiveRequest { id: id.0, keys: true }).await
            else {
                continue;
            };
            held.keys.sort_unstable();
            self.shared.published.modify(|published| {
                for key in published.values.keys().filter(|key| held.keys.binary_search(key).is_err()) {
                    published.changes += 1;
                    published.unsent.insert(key.clone(), published.changes);
                }
                !published.unsent.is_empty()
            });
        }
    }

    async fn stored(&self, key: &Bytes) -> Result<KeyValue, Error> {
        Ok(self.client.read(methods::RANGE, one_key(key.clone())).await?.kvs.pop().unwrap_or_default())
    }

    fn note_try(&self) {
        self.shared.published.modify(|published| !std::mem::replace(&mut published.has_tried, true));
    }

    async fn write_if(&self, key: &Bytes, revision: Revision, success: Vec<RequestOp>) -> Result<Revision, Error> {
        let txn = TxnRequest { compare: vec![modified_at(key.clone(), revision)], success, failure: Vec::new() };
        let response = self.client.write(methods::TXN, txn).await?;
        response.succeeded.then(|| response.header.unwrap_or_default().revision()).ok_or_else(key_changed)
    }

    async fn overwritten(&self, key: &Bytes, revision: Revision) {
        let mut mirror = self.client.mirror(key.clone(), Bytes::new());
        loop {
            match mirror.next().await {
                Update::Listed(kvs) | Update::Changed(kvs)
                    if kvs.last().is_none_or(|kv| kv.mod_revision() != revision) =>
                {
                    return;
                }
                _ => {}
            }
        }
    }

    /// Writes the unsent keys for ever. Registry keys sort before reports, so an instance reported healthy resolves.
    async fn publish(&self, host_key: &Bytes, revision: Revision, lease: LeaseId) -> Result<Infallible, Error> {
        let due = |published: &PublishedKeys| {
            let due = published.unsent.iter().take(WRITES_PER_TXN_MAX);
            let due = due.map(|(key, &change)| {
                ((key.clone(), change), write(key.clone(), published.values.get(key).cloned(), lease))
            });
            (!published.unsent.is_empty()).then(|| due.unzip())
        };
        loop {
            let (sent, writes): (Vec<_>, _) = self.shared.published.wait_for(due).await;
            self.write_if(host_key, revision, writes).await?;
            self.shared.published.modify(|published| {
                published.unsent.retain(|key, change| sent.binary_search(&(key.clone(), *change)).is_err());
                true
            });
        }
    }
}

fn key_changed() -> Error {
    Error::Unavailable("its key has expired, or someone has changed it".to_owned())
}
