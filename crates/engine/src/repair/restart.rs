//! How a member stops, and when it starts again to repair itself. The server and the simulator both follow this.

use quorate_log::proto::raft::{Repair, RepairCause};
use quorate_rt::Runtime;
use quorate_rt::task::unless;
use tracing::{error, warn};

use crate::Engine;
use crate::fault::Fault;
use crate::machine::StateMachine;
use crate::storage::mark_for_repair;

/// What the process that runs a member does when the member has stopped.
#[derive(Debug)]
pub enum AfterStop {
    /// It was told to stop, or has been removed from its cluster. A service manager should not start it again.
    Exit,
    /// It has marked its folder for repair, which goes on when it is started again on the same folder.
    Restart(Fault),
    Fail(Fault),
}

impl AfterStop {
    /// `was_ready` is false for a member that never caught up, or could not start at all.
    pub fn of(outcome: Result<(), Fault>, was_ready: bool) -> Self {
        match outcome {
            Ok(()) => Self::Exit,
            // One that finds at its start that it was removed earlier has been started by mistake.
            Err(Fault::Removed) if was_ready => Self::Exit,
            Err(fault @ (Fault::Damaged(_) | Fault::OlderCopy(_) | Fault::Diverged(_))) => Self::Restart(fault),
            Err(fault) => Self::Fail(fault),
        }
    }
}

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// Stops as on SIGTERM: hands over, gives the requests under way until `drained`, and seals the log.
    pub async fn shut_down(&self, drained: impl Future<Output = ()>) {
        self.transfer_leadership().await;
        drained.await;
        self.stop().await;
    }

    /// Resolves when the member has stopped. One that has been removed waits for `drained`, so that it can answer the
    /// call that removed it.
    pub async fn finished(&self, drained: impl Future<Output = ()>) -> AfterStop {
        let after = AfterStop::of(self.stopped().await, self.status().get().ready);
        if matches!(after, AfterStop::Exit) && self.is_removed() {
            warn!("{}", Fault::Removed);
            drained.await;
        }
        after
    }

    /// Seals the log and stops, without handing over.
    pub async fn stop(&self) {
        let wal = &self.shared.storage.wal;
        let sealed = async {
            wal.flush().await;
            wal.seal_if_idle(R::now(), std::time::Duration::ZERO);
            wal.flush().await;
            self.record_peer_states().await.map_err(|fault| self.shared.fail(fault)).ok();
        };
        unless(self.shared.halt.requested(), sealed).await;
        self.shared.halt.request(Ok(()));
    }

    /// Resolves when the member has stopped, by request or by a fault, and has recorded what its next start must know.
    async fn stopped(&self) -> Result<(), Fault> {
        let outcome = self.shared.halt.requested().await;
        drop((self.shared.proposals.lock().take(), self.shared.reads.lock().take()));
        self.raft.shut_down().await;
        let identity = &self.shared.storage.identity;
        match &outcome {
            Err(Fault::Damaged(damage)) => mark_for_repair(identity, damage.clone()).await?,
            Err(Fault::Displaced(cluster)) => identity.update(|record| record.displaced_by = *cluster).await?,
            Err(fault @ (Fault::OlderCopy(_) | Fault::Diverged(_))) => {
                error!("{fault}");
                let (repair, cause) = match fault {
                    Fault::OlderCopy(_) => (Repair::Refetch, RepairCause::OlderCopy),
                    _ => (Repair::SetAside, RepairCause::Divergence),
                };
                identity.update(|record| (record.repair, record.repair_cause) = (repair.into(), cause.into())).await?;
            }
            Err(Fault::Wiped(peer)) => identity.update(|record| record.refused_by = *peer).await?,
            _ => {}
        }
        outcome
    }
}
