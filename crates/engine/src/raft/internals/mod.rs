//! The code that relies on openraft's internals, and not on what its docs promise. `tests.rs` tests each assumption:
//! run those tests, and the simulator's sweep, before moving to another release of openraft.

pub mod commit_watermark;

#[cfg(test)]
mod tests;

use openraft::raft::{TransferLeaderRequest, VoteRequest, VoteResponse};
use quorate_log::leadership::Timing;
use quorate_log::proto::peer::{Append, reply};
use quorate_log::proto::raft::{LogId, Vote};
use quorate_log::{MemberId, Term};
use quorate_rt::{Event, Runtime};

use super::Raft;
use super::types::{Convert, Types};
use crate::machine::StateMachine;
use crate::storage::Wal;

/// No member has this id.
const NOBODY: MemberId = MemberId(0);

/// openraft's configuration. The engine triggers heartbeats and elections itself, so these times set only how long a
/// follower refuses other candidates, and how long a vote or a heartbeat may take to be answered. All are as long as
/// openraft allows.
pub(super) fn config(timing: &Timing) -> openraft::Config {
    let election_ms = (timing.election.as_millis() as u64).max(3);
    openraft::Config {
        election_timeout_max: election_ms,
        election_timeout_min: election_ms - 1,
        heartbeat_interval: election_ms - 2,
        enable_heartbeat: false,
        enable_elect: false,
        enable_pre_vote: Some(true),
        // A leader that crashed before its own sync would resume its term and give out the same log ids again.
        enable_leader_restore: Some(false),
        // A follower that repairs itself comes back with an empty log.
        allow_log_reversion: Some(true),
        // The engine decides on snapshots and purges, since it knows sizes.
        snapshot_policy: openraft::SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        max_payload_entries: 4096,
        ..openraft::Config::default()
    }
}

impl<R: Runtime, M: StateMachine> Raft<R, M> {
    /// Resolves once [`voters`](Self::voters) has openraft's state. Its metrics are empty until its task has begun, and
    /// that task fills them in before it takes any request.
    pub async fn await_first_metrics(&self) {
        self.inner.with_raft_state(|_| ()).await.ok();
    }

    /// Ends `term` on this member, by a forged vote request for nobody in the next term: openraft has no call to step
    /// down. A successor is not disturbed, since its won vote in that term ranks higher.
    pub async fn step_down(&self, term: Term) {
        R::observe(Event::SteppedDown);
        let Ok(last) = self.inner.with_raft_state(|state| state.log_ids.last().copied()).await else { return };
        let vote = Vote { term: term.0 + 1, member: NOBODY.0, won: false }.to_raft();
        self.vote_despite_lease(VoteRequest::new(vote, last)).await;
    }

    /// Calls an election with no pre-vote, by forging a leadership transfer from `leader`.
    /// The other followers refuse any other election for an election timeout after they last heard from the leader.
    pub async fn campaign_at_once(&self, leader: Vote) {
        self.inner.handle_transfer_leader(TransferLeaderRequest::new(leader.to_raft(), self.id, None)).await.ok();
    }

    /// Cuts off entries that lie before `committed` and have a later term. They can never be committed, and openraft
    /// asserts that a snapshot beyond the end of the log has a higher id than the last entry.
    pub async fn truncate_later_terms(&self, leader: Vote, committed: LogId, wal: &Wal) {
        let own_last = || wal.log().last();
        while let Some(last) = own_last().filter(|last| last.term > committed.term && last.index < committed.index) {
            // An append that fails Raft's consistency check removes the conflicting entry.
            let previous = Some(LogId { term: committed.term, index: last.index });
            let reply = self.answer_append(Append { vote: Some(leader), previous, ..Append::default() }).await;
            if !matches!(reply, Some(reply::Kind::Conflict(_))) {
                return;
            }
            wal.flush().await;
        }
    }

    /// Handles a vote request while ignoring the leader's lease. openraft lifts the lease only for a transfer that
    /// names the current leader, and `RequestVote` names none. No read here relies on the lease, so the current leader
    /// is filled in.
    pub(super) async fn vote_despite_lease(&self, request: VoteRequest<Types<R>>) -> Option<VoteResponse<Types<R>>> {
        let current = self.inner.with_raft_state(|state| *state.vote_ref()).await.ok()?;
        self.inner.vote(VoteRequest { leadership_transfer_from: Some(current), ..request }).await.ok()
    }
}
