//! Auto-compaction.

use std::time::Duration;

use tracing::info;

use super::Node;
use crate::core::proto::etcd::CompactionRequest;
use crate::core::proto::store::command::Action;
use crate::core::retention::{Compactor, Retention};
use crate::core::services::keys::HOSTS;
use crate::engine::env::Runtime;
use crate::engine::fault::Fault;

const HOSTS_INTERVAL: Duration = Duration::from_secs(1);
/// Below the level at which NOSPACE ends, and `status` warns.
const HOSTS_QUOTA_PERCENT: u64 = 75;

impl<R: Runtime> Node<R> {
    pub(super) async fn run_compactor(self) -> Result<(), Fault> {
        self.engine().status().wait_until(|status| status.ready).await;
        let (retention, needs_host) = match (self.config().retention, self.config().retention_with_hosts) {
            (Some(retention), _) => (retention, false),
            (None, None) => return Ok(()),
            (None, Some(kept)) => {
                while !self.has_keys_in(&[HOSTS]).await {
                    R::sleep(HOSTS_INTERVAL).await;
                }
                info!(
                    "the cluster has a host, so above {HOSTS_QUOTA_PERCENT}% of the quota it keeps {} minutes of history; \
                     --auto-compaction-retention changes that",
                    kept.as_secs() / 60
                );
                (Retention::Time(kept), true)
            }
        };
        let mut compactor = Compactor::new(retention, R::now());
        loop {
            let sample = self.read(|store| Ok((store.view().revision(), store.view().compacted()))).await;
            if let Ok((latest, compacted)) = sample
                && let Some(revision) = compactor.handle_sample(R::now(), latest).filter(|&point| point > compacted)
                && self.read(|store| Ok(store.view().compacted_until(revision))).await == Ok(None)
                && let Some(term) = self.engine().leading_term()
                && (!needs_host || self.hosts_need_room().await)
            {
                let compaction = Action::Compact(CompactionRequest { revision, physical: false });
                if self.propose_as_leader(term, compaction).await {
                    info!(revision, "compacted the history");
                    // Near the quota, the next one cannot wait for a whole period.
                    if !needs_host {
                        compactor.handle_compacted(R::now());
                    }
                }
            }
            R::sleep(compactor.sample_interval()).await;
        }
    }

    async fn hosts_need_room(&self) -> bool {
        let size_bytes = self.read(|store| Ok(store.size_bytes())).await.unwrap_or(0);
        size_bytes >= self.quota().0 / 100 * HOSTS_QUOTA_PERCENT && self.has_keys_in(&[HOSTS]).await
    }
}
