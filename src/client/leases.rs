//! Leases, and what is held under them: locks, leadership and registrations.

use std::time::Duration;

use quorate_host::runtime::Tokio;

use super::keys::owned;
use super::{Client, Condition, Error, Instance};

/// It is renewed in the background, and revoked when dropped.
#[must_use]
pub struct Lease(quorate_remote::leases::Lease<Tokio>);

impl Lease {
    /// As the cluster knows it.
    pub fn id(&self) -> i64 {
        self.0.id.0
    }

    /// As granted. A cluster raises one that could not be renewed across an election.
    pub fn ttl(&self) -> Duration {
        self.0.ttl
    }

    /// Resolves before the lease can have expired, counting from when the last answered renewal was sent, or on hearing
    /// that it has been revoked. If it turns out to have survived, renewals go on.
    pub async fn in_doubt(&self) {
        self.0.safety.running_out::<Tokio>(Duration::ZERO).await;
    }

    /// Resolves on hearing that it has ended.
    pub async fn ended(&self) {
        self.0.safety.gone().await;
    }

    /// Ends it now, and deletes its keys.
    pub async fn revoke(self) -> Result<(), Error> {
        self.0.revoke().await
    }
}

/// A lock that is held, or a leadership that has been won. Dropping it gives it up.
#[must_use]
pub struct Tenure(quorate_remote::locks::tenure::Tenure<Tokio>);

impl Tenure {
    /// The fencing token: higher than that of any earlier holder. A holder can freeze for longer than its TTL, so what
    /// it acts on should refuse a token lower than one that it has seen.
    pub fn token(&self) -> i64 {
        self.0.token.0
    }

    /// A transaction with this condition succeeds only while the tenure lasts.
    pub fn guard(&self) -> Condition {
        Condition(self.0.guard())
    }

    /// False from when [`lost`](Self::lost) resolves.
    pub fn is_held(&self) -> bool {
        self.0.is_held()
    }

    /// Resolves before the lease can have expired, or on hearing that someone has deleted the key.
    pub async fn lost(&self) {
        self.0.lost().await;
    }

    /// Changes the leader's value, and keeps its token.
    pub async fn proclaim(&self, value: impl AsRef<[u8]>) -> Result<(), Error> {
        self.0.proclaim(owned(value)).await
    }

    /// Lets the next in line go ahead. If this fails, it has to wait for the TTL.
    pub async fn release(self) -> Result<(), Error> {
        self.0.resign().await
    }
}

/// An instance in the registry. It is put back if its lease or its key is lost, and removed when this is dropped.
#[must_use]
pub struct Registration(#[doc(hidden)] pub quorate_remote::discovery::registration::Registration);

impl Registration {
    /// The registry follows in the background.
    pub fn set_healthy(&self, healthy: bool) {
        self.0.set_healthy(healthy);
    }

    /// Returns once the instance has left the registry. If this fails, it leaves when the TTL has passed.
    pub async fn deregister(self) -> Result<(), Error> {
        self.0.presence.withdraw().await
    }
}

impl Client {
    /// A TTL is rounded up to whole seconds.
    pub async fn grant(&self, ttl: Duration) -> Result<Lease, Error> {
        self.0.grant(ttl).await.map(Lease)
    }

    /// Waits for the lock, through any outage. It excludes holders by `etcdctl lock` too. A holder that dies keeps it
    /// for `ttl`. Dropping the call leaves the queue.
    pub async fn lock(&self, name: &str, ttl: Duration) -> Result<Tenure, Error> {
        self.campaign(name, "", ttl).await
    }

    /// Waits to lead, as [`lock`](Self::lock) does. Detectors and `etcdctl elect` see `value`.
    pub async fn campaign(&self, name: &str, value: impl AsRef<[u8]>, ttl: Duration) -> Result<Tenure, Error> {
        self.0.campaign(name, owned(value), ttl).await.map(Tenure)
    }

    /// Returns once the instance is in the registry. It replaces one of the same service, datacenter and id.
    pub async fn register(&self, instance: Instance, ttl: Duration) -> Result<Registration, Error> {
        self.0.register(instance, ttl).await.map(Registration)
    }
}
