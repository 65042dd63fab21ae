//! How a member stops, and when it restarts to repair itself. The server and the simulator share this logic.

use quorate_log::proto::raft::{MemberRecord, Repair, RepairCause};
use quorate_rt::Runtime;
use quorate_rt::task::unless;
use tracing::{error, warn};

use crate::Engine;
use crate::fault::Fault;
use crate::machine::StateMachine;
use crate::storage::{Folder, mark_for_repair, rebuilt};

/// What the process that runs a member does when the member has stopped.
#[derive(Debug)]
pub enum AfterStop {
    /// The member was told to stop, or has been removed from its cluster. A service manager should not restart it.
    Exit,
    /// The member has marked its folder for repair, which continues when it is started again on the same folder.
    Restart(Fault),
    Fail(Fault),
}

impl AfterStop {
    /// Decides from how the member stopped. `was_ready` is false if it never caught up, or could not start at all.
    pub fn of(outcome: Result<(), Fault>, was_ready: bool) -> Self {
        match outcome {
            Ok(()) => Self::Exit,
            // A member that learns of its removal before it is ready was started by mistake, so that case is a failure.
            Err(Fault::Removed) if was_ready => Self::Exit,
            Err(fault @ (Fault::Damaged(_) | Fault::OlderCopy(_) | Fault::Diverged(_) | Fault::Rebuilt { .. })) => {
                Self::Restart(fault)
            }
            Err(fault) => Self::Fail(fault),
        }
    }
}

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// Stops gracefully, as on SIGTERM: transfers leadership, waits for `drained` so that requests
    /// can finish, and then calls `stop`.
    pub async fn shut_down(&self, drained: impl Future<Output = ()>) {
        self.transfer_leadership().await;
        drained.await;
        self.stop().await;
    }

    /// Resolves when the member has stopped.
    /// A member that has been removed first waits for `drained`, so that it can answer the call that removed it.
    pub async fn finished(&self, drained: impl Future<Output = ()>) -> AfterStop {
        let after = AfterStop::of(self.stopped().await, self.status().get().ready);
        if matches!(after, AfterStop::Exit) && self.is_removed() {
            warn!("{}", Fault::Removed);
            drained.await;
        }
        after
    }

    /// Flushes the WAL, ends it with an empty write, and stops the member. It does not transfer leadership.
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
            Err(Fault::Damaged(damage)) => {
                mark_for_repair(identity, damage.clone(), self.shared.storage.wal.durable_end()).await?
            }
            Err(Fault::Displaced(cluster)) => identity.update(|record| record.displaced_by = *cluster).await?,
            Err(fault @ (Fault::OlderCopy(_) | Fault::Diverged(_))) => {
                error!("{fault}");
                let (repair, cause) = match fault {
                    Fault::OlderCopy(_) => (Repair::Refetch, RepairCause::OlderCopy),
                    _ => (Repair::SetAside, RepairCause::Divergence),
                };
                let mark = |record: &mut MemberRecord| {
                    (record.repair, record.repair_cause, record.set_aside) = (repair.into(), cause.into(), None);
                };
                identity.update(mark).await?;
            }
            // Until Raft stopped, a leader may have sent a later log than the rebuilt one.
            &Err(Fault::Rebuilt { snapshot, last }) if self.shared.storage.wal.log().last() < last => {
                rebuilt::commit::<R>(&Folder(self.shared.storage.disk.clone()), identity, snapshot, last).await?;
            }
            Err(Fault::Wiped(peer)) => identity.update(|record| record.refused_by = *peer).await?,
            _ => {}
        }
        outcome
    }
}
