//! Keeps an instance in the registry.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{Either, select};
use quorate_rt::Runtime;
use quorate_rt::signal::Signal;
use quorate_rt::task::unless;
use quorate_state::discovery::registry;
use quorate_state::discovery::registry::{BadInput, Instance, MEMBERS_SERVICE};
use quorate_state::keys::requests::{modified_at, operations};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::{PutRequest, TxnRequest};
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::{LeaseId, methods};
use tokio::sync::oneshot;
use tracing::{info, warn};

use crate::leases::Lease;
use crate::watch::mirror::Update;
use crate::{Backoff, Client, Error};

/// A key that is kept under a lease, and is written again if it is lost. Dropping this deletes it in the background.
pub struct LeasedKey {
    value: Arc<Signal<Bytes>>,
    stop: oneshot::Sender<()>,
    ended: oneshot::Receiver<Result<(), Error>>,
}

impl LeasedKey {
    pub fn set(&self, value: Bytes) {
        self.value.update(|wanted| *wanted = value);
    }

    pub async fn withdraw(self) -> Result<(), Error> {
        drop(self.stop);
        self.ended.await.unwrap_or_else(|_| Err(Error::Unavailable("the runtime has stopped".to_owned())))
    }
}

/// Keeps an instance in the registry until it is dropped or withdrawn.
pub struct Registration {
    instance: Instance,
    pub presence: LeasedKey,
}

impl Registration {
    pub fn set_healthy(&self, healthy: bool) {
        let mut instance = self.instance.clone();
        instance.healthy = healthy;
        self.presence.set(registry::value_of(&instance));
    }

    /// Runs `check` every `interval` for ever, and sets the instance's health by it.
    /// A failing check returns the reason.
    pub async fn follow_checks<R: Runtime>(
        &self,
        mut latest: Result<(), String>,
        interval: Duration,
        mut check: impl AsyncFnMut() -> Result<(), String>,
    ) {
        let (Instance { address, .. }, mut was_healthy) = (&self.instance, true);
        loop {
            match (std::mem::replace(&mut was_healthy, latest.is_ok()), &latest) {
                (true, Err(reason)) => warn!("{address} is failing: {reason}"),
                (false, Ok(())) => info!("{address} is healthy"),
                _ => {}
            }
            self.set_healthy(was_healthy);
            R::sleep(interval).await;
            latest = check().await;
        }
    }
}

impl<R: Runtime> Client<R> {
    /// Registers an instance, and keeps it registered. Returns once it is in the registry.
    pub async fn register(&self, instance: Instance, ttl: Duration) -> Result<Registration, Error> {
        registry::check(&instance)?;
        if instance.service == MEMBERS_SERVICE {
            return Err(BadInput::new("service name", MEMBERS_SERVICE, "it is kept for the members").into());
        }
        let presence = self.maintain(registry::key_of(&instance), registry::value_of(&instance), ttl).await?;
        Ok(Registration { instance, presence })
    }

    /// Keeps a key under a lease, and returns once it is stored. It displaces an earlier holder, and yields to a later.
    pub async fn maintain(&self, key: Bytes, value: Bytes, ttl: Duration) -> Result<LeasedKey, Error> {
        let mut backoff = Backoff::default();
        let deadline = R::now().saturating_add(self.settings().timeout);
        let lease = loop {
            backoff.wait::<R>().await;
            let lease = self.grant(ttl).await?;
            let put = PutRequest { key: key.clone(), value: value.clone(), lease: lease.id.0, ..PutRequest::default() };
            match self.write(methods::PUT, put).await {
                Ok(_) => break lease,
                // Dropping the lease revokes it, which undoes the put if it did take effect.
                Err(Error::OutcomeUnknown(_)) if R::now() < deadline => {}
                Err(error) => return Err(error),
            }
        };
        let value = Arc::new(Signal::new(value));
        let ((stop, dropped), (end, ended)) = (oneshot::channel(), oneshot::channel());
        let mut keeper =
            KeyWriter { client: self.clone(), key, value: value.clone(), ttl, lease, backoff, last_error: None };
        R::spawn(async move {
            unless(keeper.run(), dropped).await;
            end.send(keeper.lease.revoke().await).ok();
        });
        Ok(LeasedKey { value, stop, ended })
    }
}

struct KeyWriter<R> {
    client: Client<R>,
    key: Bytes,
    value: Arc<Signal<Bytes>>,
    ttl: Duration,
    lease: Lease<R>,
    backoff: Backoff,
    /// The last warning logged, so that it is not repeated. `None` while all is well.
    last_error: Option<String>,
}

impl<R: Runtime> KeyWriter<R> {
    async fn run(&mut self) {
        loop {
            let safety = self.lease.safety.clone();
            let error = match unless(safety.gone(), self.reconcile()).await {
                Some(error) => Some(error),
                None => {
                    self.warn_once("its lease has ended; registering again".to_owned());
                    self.client.grant(self.ttl).await.map(|lease| self.lease = lease).err()
                }
            };
            error.into_iter().for_each(|error| self.warn_once(error.to_string()));
            self.backoff.wait::<R>().await;
        }
    }

    fn warn_once(&mut self, last_error: String) {
        if self.last_error.as_ref() != Some(&last_error) {
            warn!("{}: {last_error}", self.key.escape_ascii());
            self.last_error = Some(last_error);
        }
    }

    /// Keeps the key at its desired value until an error. Each write is guarded by the revision last seen, so a delayed
    /// write cannot undo a newer one.
    async fn reconcile(&mut self) -> Error {
        let mut mirror = self.client.mirror(self.key.clone(), Bytes::new());
        let mut update = mirror.next().await;
        loop {
            let stored = match update {
                Update::Listed(mut kvs) | Update::Changed(mut kvs) => {
                    kvs.pop().filter(|kv| kv.version > 0).unwrap_or_default()
                }
                Update::Lost(error) => return error,
            };
            if ![LeaseId(0), self.lease.id].contains(&stored.lease()) {
                self.warn_once("another holder has taken it over".to_owned());
                update = mirror.next().await;
                continue;
            }
            if stored.lease() != 0 && self.last_error.take().is_some() {
                info!("{} is registered", self.key.escape_ascii());
            }
            let stale =
                self.value.wait_for(|wanted| (stored.lease() == 0 || *wanted != stored.value).then(|| wanted.clone()));
            let wanted = match select(mirror.next().boxed(), stale.boxed()).await {
                Either::Left((next, _)) => Err(next),
                Either::Right((wanted, _)) => Ok(wanted),
            };
            update = match wanted {
                Err(next) => next,
                // Whether or not the comparison succeeded, the key has changed, so the mirror will report an update.
                Ok(wanted) => match self.replace(&stored, wanted).await {
                    Ok(()) => mirror.next().await,
                    Err(error) => return error,
                },
            };
        }
    }

    async fn replace(&self, stored: &KeyValue, value: Bytes) -> Result<(), Error> {
        let put = PutRequest { key: self.key.clone(), value, lease: self.lease.id.0, ..PutRequest::default() };
        let compare = vec![modified_at(self.key.clone(), stored.mod_revision())];
        let txn = TxnRequest { compare, success: operations([Request::RequestPut(put)]), failure: Vec::new() };
        self.client.write(methods::TXN, txn).await.map(drop)
    }
}
