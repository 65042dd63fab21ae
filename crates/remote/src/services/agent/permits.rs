//! The reads from the cluster that allow an instance to start, and that keep an `at_most_one` instance alive.

use std::sync::Arc;
use std::time::Duration;

use quorate_rt::Runtime;
use quorate_rt::task::unless;
use quorate_state::keys::requests::{one_key, operations};
use quorate_state::methods;
use quorate_state::proto::etcd::TxnRequest;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::response_op::Response;
use quorate_state::services::keys;
use quorate_state::services::keys::{HOSTS, LOCK, PLACEMENTS, ROLLOUTS, SKIP};
use quorate_state::services::records::{Host, Placement, Record, Rollout, TargetState};
use quorate_state::services::spec::Spec;
use quorate_state::services::supervision::watchdog::Order;
use tracing::info;

use super::instance::Instance;
use crate::{Error, RetryPolicy};

/// The longest time from sending the read that allows a start to the start itself.
pub const PERMIT_TIME: Duration = Duration::from_secs(2);
const RENEWALS_PER_TTL: u32 = 5;
const NOT_STARTED: &str = "it is not started: ";

/// Permission to start an instance, with the spec to start it from.
pub(super) struct Permit {
    /// When the read that allowed the start was sent.
    pub sent: Duration,
    pub spec: Arc<Spec>,
    pub has_to_listen: bool,
}

/// The result of one read of the cluster's state, as of some moment after `sent`.
struct Answer {
    sent: Duration,
    /// The placement. `None` if it is gone, unreadable, or meant for another agent.
    placement: Option<Placement>,
    holds_host: bool,
    is_locked: bool,
    rollout: Option<Rollout>,
    /// Whether the placement predates a restore, so that a higher fencing token may have been in use since.
    has_old_token: bool,
}

impl<R: Runtime> Instance<R> {
    /// Asks the cluster whether the instance may start. `None` means not now. A partitioned host still restarts an
    /// instance that it has been running, unless `at_most_one` or the service lock is set.
    pub(super) async fn permit(&self) -> Option<Result<Permit, String>> {
        let known = self.run.lock().as_ref().map(|run| run.spec.clone());
        let Ok(answer) = self.ask(PERMIT_TIME).await else {
            let spec = known.filter(|_| self.ttl().is_none() && !self.agent.shared.is_locked.get())?;
            return Some(Ok(Permit { sent: R::now(), spec, has_to_listen: false }));
        };
        match self.judge(answer, known.clone())? {
            // The trust check runs after a new command has been read, so that it covers whoever wrote the command.
            Ok(Permit { spec, .. }) if known.is_none() && self.agent.trust_check.is_some() => {
                let verdict = self.agent.check_trust_again().await;
                self.report.lock().note.take_if(|note| note.starts_with(NOT_STARTED));
                if let Err(Error::Invalid(cause)) = &verdict {
                    self.report_waiting(format!("{NOT_STARTED}{cause}"));
                }
                verdict.ok()?;
                self.judge(self.ask(PERMIT_TIME).await.ok()?, Some(spec))
            }
            outcome => Some(outcome),
        }
    }

    fn judge(&self, answer: Answer, known: Option<Arc<Spec>>) -> Option<Result<Permit, String>> {
        let Answer { sent, placement, holds_host, is_locked, rollout, has_old_token } = answer;
        if has_old_token {
            info!("giving up {}, so that it is placed again with a token from after the restore", self.placement_id);
            self.desired_state.update(|desired_state| *desired_state = desired_state.map(|_| TargetState::Stop));
            return None;
        }
        let placement = placement.filter(|placement| placement.want == TargetState::Run && holds_host && !is_locked)?;
        let edition = rollout.iter().flat_map(Rollout::spec_versions).find(|edition| edition.id == placement.edition);
        let spec = known.or(edition.map(|edition| edition.spec.clone()));
        let has_to_listen = rollout.is_some_and(|rollout| rollout.listens);
        let permit = spec.map(|spec| Permit { sent, spec, has_to_listen });
        Some(permit.ok_or_else(|| "its version is no longer known".to_owned()))
    }

    async fn ask(&self, timeout: Duration) -> Result<Answer, Error> {
        let (rollout, host) =
            (keys::named(ROLLOUTS, &self.placement_id.service), keys::named(HOSTS, &self.placement_id.host));
        let keys = [self.placement_id.key(PLACEMENTS), LOCK.into(), rollout, SKIP.into(), host];
        let txn = TxnRequest {
            success: operations(keys.map(|key| Request::RequestRange(one_key(key)))),
            ..TxnRequest::default()
        };
        let (sent, read) =
            (R::now(), self.agent.client.call(RetryPolicy::Idempotent, timeout, methods::TXN, txn).await?);
        let kv = |at: usize| match read.responses.get(at)?.response.as_ref()? {
            Response::ResponseRange(range) => range.kvs.first(),
            _ => None,
        };
        let (value, own) = (|at| kv(at).map(|kv| &kv.value[..]), self.agent.shared.host.borrow());
        Ok(Answer {
            sent,
            placement: value(0).and_then(|value| Placement::decode(value).ok()).filter(|found| found.is_for(&own)),
            holds_host: value(4).and_then(|value| Host::decode(value).ok()).is_some_and(|host| host.key == own.key),
            is_locked: value(1).is_some(),
            rollout: value(2).and_then(|value| Rollout::decode(value).ok()),
            has_old_token: kv(3).is_some_and(|skip| self.placement_id.token <= skip.mod_revision()),
        })
    }

    /// Keeps renewing an `at_most_one` instance's TTL, and resolves when the TTL is about to run out.
    ///
    /// The scheduler waits a full TTL after it marks the placement as stopped, and no read renews the TTL after that.
    /// So safety does not depend on the host's lease, which someone may revoke.
    pub(super) async fn renew_until_ttl_runs_out(&self) {
        let Some(ttl) = self.ttl() else { return std::future::pending().await };
        let interval = ttl / RENEWALS_PER_TTL;
        loop {
            let renewal = async {
                loop {
                    let next = R::sleep(interval / 2);
                    match self.ask(interval).await {
                        Ok(Answer { sent, placement: Some(found), .. })
                            if found.want != TargetState::Stop || found.may_finish =>
                        {
                            return sent;
                        }
                        _ => next.await,
                    }
                }
            };
            let last_chance = *self.renewed.lock() + ttl - interval;
            let Some(sent) = unless(R::sleep_until(last_chance), renewal).await else { return };
            self.agent.shared.machine.order(&self.placement_id, Order::LiveUntil(sent + ttl));
            *self.renewed.lock() = sent;
            R::sleep_until(sent + interval).await;
        }
    }
}
