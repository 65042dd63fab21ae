//! Auto-compaction.

use tracing::info;

use super::Node;
use crate::core::proto::etcd::CompactionRequest;
use crate::core::proto::store::command::Action;
use crate::core::retention::{Compactor, Retention};
use crate::engine::env::Runtime;
use crate::engine::fault::Fault;

impl<R: Runtime> Node<R> {
    pub(super) async fn run_compactor(self, retention: Retention) -> Result<(), Fault> {
        self.engine().status().wait_until(|status| status.ready).await;
        let mut compactor = Compactor::new(retention, R::now());
        loop {
            let sample = self.read(|store| Ok((store.view().revision(), store.view().compacted()))).await;
            if let Ok((latest, compacted)) = sample
                && let Some(revision) = compactor.handle_sample(R::now(), latest).filter(|&point| point > compacted)
                && let Some(term) = self.engine().leading_term()
            {
                let compaction = Action::Compact(CompactionRequest { revision, physical: false });
                if self.engine().propose_as_leader(term, self.command(compaction)).await {
                    info!(revision, "compacted the history");
                    compactor.handle_compacted(R::now());
                }
            }
            R::sleep(compactor.sample_interval()).await;
        }
    }
}
