//! A lease that is renewed for as long as it is held.

use std::sync::Arc;
use std::time::Duration;

use quorate_rt::Runtime;
use quorate_rt::signal::Signal;
use quorate_rt::task::unless;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::{LeaseGrantRequest, LeaseKeepAliveRequest, LeaseRevokeRequest};
use quorate_state::{LeaseId, methods};

use crate::{Client, Error, OwnedTask, RETRY_INTERVAL, RetryPolicy};

const RENEWALS_PER_TTL: u32 = 4;
/// The share of the TTL that a holder may rely on. The rest allows for a leader whose clock is a ninth faster.
const SAFE_SHARE_OF_TTL: f64 = 0.9;
/// The longest TTL of a lease, as in etcd.
const TTL_SECONDS_MAX: u64 = 9_000_000_000;

/// A lease that is renewed in the background. Dropping it revokes the lease, also in the background.
pub struct Lease<R> {
    client: Client<R>,
    pub id: LeaseId,
    /// The TTL that was granted, which can be more than was asked for.
    pub ttl: Duration,
    pub safety: SafeUntil,
    /// Once this is set, renewals stop, and the lease is left to expire.
    pub is_abandoned: Arc<Signal<bool>>,
    _renewing: OwnedTask,
}

/// The time, by this machine's clock, before which a lease cannot expire. It is zero once the lease is gone.
#[derive(Clone)]
pub struct SafeUntil(Arc<Signal<Duration>>);

impl SafeUntil {
    pub fn until(&self) -> Duration {
        self.0.get()
    }

    pub async fn gone(&self) {
        self.0.wait_until(Duration::is_zero).await;
    }

    pub async fn moved_from(&self, known: Duration) -> Duration {
        self.0.wait_for(|&until| (until != known).then_some(until)).await
    }

    pub fn lasts<R: Runtime>(&self, margin: Duration) -> bool {
        R::now() + margin < self.until()
    }

    /// Resolves when less than `margin` is left.
    pub async fn running_out<R: Runtime>(&self, margin: Duration) {
        while self.lasts::<R>(margin) {
            unless(self.gone(), R::sleep_until(self.until().saturating_sub(margin))).await;
        }
    }
}

fn safe_until(sent: Duration, ttl: Duration) -> Duration {
    sent + ttl.mul_f64(SAFE_SHARE_OF_TTL)
}

fn seconds(ttl: i64) -> Duration {
    Duration::from_secs(u64::try_from(ttl).unwrap_or(0).min(TTL_SECONDS_MAX))
}

impl<R: Runtime> Client<R> {
    /// Grants a lease, and starts renewing it. The TTL is rounded up to whole seconds.
    pub async fn grant(&self, ttl: Duration) -> Result<Lease<R>, Error> {
        let asked = ttl.as_secs().saturating_add((ttl.subsec_nanos() > 0).into());
        if !(1..=TTL_SECONDS_MAX).contains(&asked) {
            return Err(Error::Invalid(format!("bad TTL {ttl:?}: it has to be from 1 to {TTL_SECONDS_MAX} seconds")));
        }
        // Retrying is safe: a lease whose response was lost has no keys, and just expires.
        let (sent, request) = (R::now(), LeaseGrantRequest { id: 0, ttl: asked as i64 });
        let granted =
            self.call(RetryPolicy::Idempotent, self.settings().timeout, methods::LEASE_GRANT, request).await?;
        let (id, ttl, client) = (granted.id, seconds(granted.ttl), self.clone());
        let safety = SafeUntil(Arc::new(Signal::new(safe_until(sent, ttl))));
        let (renewals, watched) = (self.clone().renew(LeaseId(id), ttl, sent, safety.clone()), safety.clone());
        let is_abandoned = Arc::<Signal<bool>>::default();
        let abandoned = is_abandoned.clone();
        let renewed = async move {
            if unless(abandoned.wait_until(|&abandoned| abandoned), renewals).await.is_none() {
                // Stop renewing, but do not revoke: the holder may still be acting on the lease.
                std::future::pending().await
            }
        };
        let renewing = OwnedTask::spawn_with_end::<R>(renewed, async move {
            if watched.0.update(|until| *until = Duration::ZERO) {
                client.revoke(LeaseId(id)).await.ok();
            }
        });
        Ok(Lease { client: self.clone(), id: LeaseId(id), ttl, safety, is_abandoned, _renewing: renewing })
    }

    /// Renews a lease until it is gone. It continues past the safe time, as the cluster does not count leaderless time.
    async fn renew(self, id: LeaseId, ttl: Duration, mut sent: Duration, safety: SafeUntil) {
        let interval = ttl / RENEWALS_PER_TTL;
        let (time_limit, mut pause) = (interval.max(RETRY_INTERVAL).min(self.settings().timeout), interval);
        while !safety.until().is_zero() {
            R::sleep_until(sent + pause).await;
            sent = R::now();
            let renewal = self.call(
                RetryPolicy::Idempotent,
                time_limit,
                methods::LEASE_KEEP_ALIVE,
                LeaseKeepAliveRequest { id: id.0 },
            );
            let outcome = renewal.await.map(|renewed| seconds(renewed.ttl));
            pause = if outcome.is_ok() { interval } else { interval.min(RETRY_INTERVAL) };
            safety.0.update(|until| match outcome {
                Ok(Duration::ZERO) => *until = Duration::ZERO,
                Ok(ttl) if !until.is_zero() => *until = safe_until(sent, ttl),
                _ => {}
            });
        }
    }

    async fn revoke(&self, id: LeaseId) -> Result<(), Error> {
        match self
            .call(
                RetryPolicy::Idempotent,
                self.settings().timeout,
                methods::LEASE_REVOKE,
                LeaseRevokeRequest { id: id.0 },
            )
            .await
        {
            Err(error) if !error.is(ApiError::LeaseNotFound) => Err(error),
            _ => Ok(()),
        }
    }
}

impl<R: Runtime> Lease<R> {
    /// Stops renewing the lease, without revoking it.
    pub fn leave_to_expire(&self) {
        self.safety.0.update(|until| *until = Duration::ZERO);
    }

    /// Revokes the lease, which deletes its keys. If that fails, they are deleted once the TTL has passed.
    pub async fn revoke(self) -> Result<(), Error> {
        self.leave_to_expire();
        self.client.revoke(self.id).await
    }
}
