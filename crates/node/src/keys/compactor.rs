//! Auto-compaction.

use std::sync::Arc;
use std::time::Duration;

use quorate_engine::fault::Fault;
use quorate_rt::Runtime;
use quorate_state::keys::retention::{Compactor, Retention};
use quorate_state::proto::etcd::CompactionRequest;
use quorate_state::proto::store::command::Action;
use quorate_state::services::keys::HOSTS;
use tracing::info;

use crate::alarms::quota::Quota;
use crate::member::Member;
use crate::member::proposer::Proposer;

const HOSTS_INTERVAL: Duration = Duration::from_secs(1);
/// The share of the quota at which `retention_with_hosts` takes effect. It is below the levels at which NOSPACE clears
/// and `quorate status` warns.
const HOSTS_QUOTA_PERCENT: u64 = 75;

/// Compacts the history on the leader.
#[derive(Clone)]
pub struct AutoCompaction<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) proposer: Arc<Proposer<R>>,
    pub(crate) quota: Arc<Quota<R>>,
    pub(crate) retention: Option<Retention>,
    pub(crate) retention_with_hosts: Option<Duration>,
}

impl<R: Runtime> AutoCompaction<R> {
    pub(crate) async fn run(self) -> Result<(), Fault> {
        self.member.engine().status().wait_until(|status| status.ready).await;
        let (retention, needs_host) = match (self.retention, self.retention_with_hosts) {
            (Some(retention), _) => (retention, false),
            (None, None) => return Ok(()),
            (None, Some(kept)) => {
                while !self.has_own_churn().await {
                    R::sleep(HOSTS_INTERVAL).await;
                }
                info!(
                    "the cluster has a host or serves Consul's API, so above {HOSTS_QUOTA_PERCENT}% of the quota it keeps {} minutes of history; \
                     --auto-compaction-retention changes that",
                    kept.as_secs() / 60
                );
                (Retention::Time(kept), true)
            }
        };
        let mut compactor = Compactor::new(retention, R::now());
        loop {
            let sample = self.member.read(|store| Ok((store.view().revision(), store.view().compacted()))).await;
            if let Ok((latest, compacted)) = sample
                && let Some(revision) = compactor.handle_sample(R::now(), latest).filter(|&point| point > compacted)
                && self.member.read(|store| Ok(store.view().compacted_until(revision))).await == Ok(None)
                && let Some(term) = self.member.engine().leading_term()
                && (!needs_host || self.hosts_near_quota().await)
            {
                let compaction = Action::Compact(CompactionRequest { revision: revision.0, physical: false });
                if self.proposer.propose_as_leader(term, compaction).await {
                    info!(revision = revision.0, "compacted the history");
                    // Near the quota, the next compaction cannot wait for a whole period.
                    if !needs_host {
                        compactor.handle_compacted(R::now());
                    }
                }
            }
            R::sleep(compactor.sample_interval()).await;
        }
    }

    async fn hosts_near_quota(&self) -> bool {
        let size_bytes = self.member.read(|store| Ok(store.size_bytes())).await.unwrap_or(0);
        size_bytes >= self.quota.in_force().0 / 100 * HOSTS_QUOTA_PERCENT && self.has_own_churn().await
    }

    /// Whether Quorate itself keeps writing keys, for hosts or for the health of what Consul's API has registered.
    async fn has_own_churn(&self) -> bool {
        self.member.has_keys_in(&[HOSTS]).await
            || self.member.read(|store| Ok(store.consul().view().has_begun())).await == Ok(true)
    }
}
