//! When a member that may have lost acknowledged entries takes part in elections again.

use quorate_log::proto::raft::{LogId, MemberRecord, Repair};
use quorate_rt::{Event, Runtime};
use tracing::info;

use crate::Engine;
use crate::fault::Fault;
use crate::machine::StateMachine;

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// Whether this member may vote for, or be, a candidate whose log ends with `last`.
    pub(crate) fn may_support(&self, last: Option<LogId>) -> bool {
        let other_voters = || {
            let members = self.recorded_members().into_iter();
            members.filter(|member| !member.learner).map(|member| member.id()).filter(|&id| id != self.id())
        };
        let caution = self.shared.restart_caution.lock();
        !self.is_repairing()
            && caution.as_ref().is_none_or(|caution| caution.may_support(last, other_voters(), R::now()))
    }

    /// Records that the member has caught up, and ends any repair, once an entry proposed since its start is applied
    /// and on its own disk. Reaching the commit index is not enough: an entry that it acknowledged and lost may lie
    /// beyond.
    pub(crate) async fn record_catching_up(self) -> Result<(), Fault> {
        self.shared.status.wait_until(|status| status.ready).await;
        let applied = self.applied().last.unwrap_or_default().index();
        self.shared.restart_caution.lock().take();
        self.end_repair_with(|record| record.caught_up_at = applied.0).await
    }

    /// Ends the repair. The member's log must be at least as up to date as any that it has acknowledged.
    pub(super) async fn finish_repair(&self) -> Result<(), Fault> {
        self.end_repair_with(|_| {}).await
    }

    async fn end_repair_with(&self, change: impl FnOnce(&mut MemberRecord)) -> Result<(), Fault> {
        let (storage, mut was_repairing) = (&self.shared.storage, false);
        storage.wal.flush().await;
        let end_repair = |record: &mut MemberRecord| {
            was_repairing = record.repair() != Repair::None;
            if was_repairing {
                R::observe(Event::RepairEnding);
            }
            (record.repair, record.set_aside) = (Repair::None.into(), None);
            change(record);
        };
        storage.identity.update(end_repair).await?;
        storage.damaged.lock().take();
        self.shared.rebuild.admit_leader();
        self.shared.peers.handle_repaired();
        if was_repairing {
            info!("repair finished: this member votes again");
            R::observe(Event::RepairFinished);
        }
        Ok(())
    }
}
