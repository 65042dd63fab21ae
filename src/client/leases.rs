//! Leases, and what is held under them: locks, leadership and registrations.

use std::time::Duration;

use quorate_host::runtime::Tokio;

use super::keys::owned;
use super::{Client, Condition, Error, Instance};

/// A lease that is renewed in the background, and revoked when dropped.
#[must_use]
pub struct Lease(quorate_remote::leases::Lease<Tokio>);

impl Lease {
    /// The lease's id in the cluster.
    pub fn id(&self) -> i64 {
        self.0.id.0
    }

    /// The TTL that was granted. The cluster raises a TTL that is too short to be renewed across an election.
    pub fn ttl(&self) -> Duration {
        self.0.ttl
    }

    /// Resolves when the lease can no longer be relied on: before it can have expired, counting from when the last
    /// acknowledged renewal was sent, or on learning that it was revoked. If it has survived, renewals continue.
    pub async fn in_doubt(&self) {
        self.0.safety.running_out::<Tokio>(Duration::ZERO).await;
    }

    /// Resolves when the client learns that the lease has ended.
    pub async fn ended(&self) {
        self.0.safety.gone().await;
    }

    /// Revokes the lease now, which deletes its keys.
    pub async fn revoke(self) -> Result<(), Error> {
        self.0.revoke().await
    }
}

/// A held lock, or the leadership of an election. Dropping it releases the lock or resigns.
#[must_use]
pub struct Tenure(quorate_remote::locks::tenure::Tenure<Tokio>);

impl Tenure {
    /// The fencing token, which is higher than that of any earlier holder. A holder can freeze for longer than its TTL,
    /// so the resource that it acts on should refuse a token lower than one already seen.
    pub fn token(&self) -> i64 {
        self.0.token.0
    }

    /// Returns a transaction condition that holds only while this tenure lasts.
    pub fn guard(&self) -> Condition {
        Condition(self.0.guard())
    }

    /// Whether the tenure still lasts. It is false from the moment that [`lost`](Self::lost) resolves.
    pub fn is_held(&self) -> bool {
        self.0.is_held()
    }

    /// Resolves when the tenure must be treated as lost: before its lease can have expired, or on learning that its key
    /// was deleted.
    pub async fn lost(&self) {
        self.0.lost().await;
    }

    /// Changes the leader's value, and keeps its token.
    pub async fn proclaim(&self, value: impl AsRef<[u8]>) -> Result<(), Error> {
        self.0.proclaim(owned(value)).await
    }

    /// Releases the lock or resigns, so that the next contender goes ahead. If this fails, that one waits for the TTL.
    pub async fn release(self) -> Result<(), Error> {
        self.0.resign().await
    }
}

/// Keeps an instance in the service registry. The instance is registered again if its lease or key is lost, and removed
/// when this value is dropped.
#[must_use]
pub struct Registration(#[doc(hidden)] pub quorate_remote::discovery::registration::Registration);

impl Registration {
    /// Marks the instance as healthy or unhealthy. The registry is updated in the background.
    pub fn set_healthy(&self, healthy: bool) {
        self.0.set_healthy(healthy);
    }

    /// Removes the instance from the registry, and waits for that. If this fails, the instance expires after its TTL.
    pub async fn deregister(self) -> Result<(), Error> {
        self.0.presence.withdraw().await
    }
}

impl Client {
    /// Grants a lease, which is then renewed in the background. `ttl` is rounded up to whole seconds.
    pub async fn grant(&self, ttl: Duration) -> Result<Lease, Error> {
        self.0.grant(ttl).await.map(Lease)
    }

    /// Waits for the lock `name`, through any outage. The lock is the same as that of `etcdctl lock`. A holder that
    /// dies keeps it for `ttl`. Dropping the future leaves the queue.
    pub async fn lock(&self, name: &str, ttl: Duration) -> Result<Tenure, Error> {
        self.campaign(name, "", ttl).await
    }

    /// Waits to lead the election `name`, as [`lock`](Self::lock) waits. Detectors and `etcdctl elect` see `value`.
    pub async fn campaign(&self, name: &str, value: impl AsRef<[u8]>, ttl: Duration) -> Result<Tenure, Error> {
        self.0.campaign(name, owned(value), ttl).await.map(Tenure)
    }

    /// Adds an instance to the service registry, and waits for that. It replaces any instance with the same service,
    /// datacenter and id.
    pub async fn register(&self, instance: Instance, ttl: Duration) -> Result<Registration, Error> {
        self.0.register(instance, ttl).await.map(Registration)
    }
}
