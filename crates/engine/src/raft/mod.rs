//! Runs openraft on the engine's storage, peers and runtime. No other module uses openraft directly.
//!
//! [`Raft`] takes and returns Quorate's own types.
//! The methods in this file use openraft as its docs describe; all that relies on more than that is in [`internals`].

mod applier;
mod channels;
pub mod internals;
mod log_store;
mod network;
mod pipeline;
mod runtime;
mod types;

#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{ClientWriteError, RaftError};
use openraft::metrics::RaftServerMetrics;
use openraft::raft::{AppendEntriesRequest, AppendError, Precondition, TransferLeaderRequest, VoteRequest};
use openraft::type_config::alias::WatchReceiverOf;
use openraft::{ChangeMembers, EntryPayload};
use quorate_log::membership::changes::Change;
use quorate_log::proto::peer::{
    Append, ChangeRefusal, Conflict, Done, RequestVote, RequestVoteReply, TransferLeader, reply,
};
use quorate_log::proto::raft::{LogId, Membership, Vote};
use quorate_log::{LogIndex, MemberId, Term};
use quorate_rt::Runtime;

use self::applier::Applier;
pub use self::applier::SnapshotData;
use self::log_store::LogStore;
use self::network::Network;
use self::types::{Convert, EncodedBatch, LeaderTerm, OnComplete, Types};
use crate::fault::Fault;
use crate::machine::StateMachine;
use crate::shared::Shared;

/// A handle to the member's openraft instance.
/// Its methods do nothing once openraft has stopped, since that halts the member anyway.
pub struct Raft<R: Runtime, M: StateMachine> {
    inner: openraft::Raft<Types<R>, Applier<R, M>>,
    id: MemberId,
}

impl<R: Runtime, M: StateMachine> Clone for Raft<R, M> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), id: self.id }
    }
}

impl<R: Runtime, M: StateMachine> Raft<R, M> {
    pub async fn start(shared: Arc<Shared<R, M>>) -> Result<Self, Fault> {
        let (id, config) = (shared.id, Arc::new(internals::config(&shared.config.timing)));
        let started =
            openraft::Raft::new(id, config, Network(shared.clone()), LogStore(shared.clone()), Applier(shared));
        Ok(Self { inner: started.await.map_err(|fatal| Fault::Raft(fatal.to_string()))?, id })
    }

    pub async fn shut_down(&self) {
        self.inner.shutdown().await.ok();
    }

    /// Why openraft has stopped by itself.
    pub fn fault(&self) -> Fault {
        let state = self.inner.metrics().borrow_watched().running_state.clone();
        Fault::Raft(state.err().map_or_else(|| "its task ended".to_owned(), |fatal| fatal.to_string()))
    }

    pub fn role_changes(&self) -> RoleChanges<R> {
        RoleChanges(self.inner.server_metrics())
    }

    pub fn term_and_leader(&self) -> (Term, Option<MemberId>) {
        let metrics = self.inner.server_metrics();
        let metrics = metrics.borrow_watched();
        // After a restart, a former leader's stored vote still names it, although it no longer leads.
        let leader = metrics.current_leader.filter(|&leader| leader != self.id || metrics.state.is_leader());
        (Term(metrics.vote.leader_id.term), leader)
    }

    /// The voters of the latest membership in the log, sorted by id.
    pub fn voters(&self) -> Vec<MemberId> {
        self.inner.voter_ids().collect()
    }

    /// The last index known to be committed.
    pub fn committed(&self) -> LogIndex {
        self.inner.data_metrics().borrow_watched().local_committed.map_or(LogIndex(0), |id| LogIndex(id.index))
    }

    /// On a leader: each member, with the last index that it is known to hold.
    pub fn matched(&self) -> BTreeMap<MemberId, Option<LogIndex>> {
        let matched = self.inner.metrics().borrow_watched().replication.clone().unwrap_or_default();
        matched.into_iter().map(|(id, last)| (id, last.map(|last| LogIndex(last.index)))).collect()
    }

    /// On a leader: when it sent the last message that a quorum has answered.
    pub fn last_heard_by_quorum(&self) -> Option<Duration> {
        let metrics = self.inner.metrics();
        let metrics = metrics.borrow_watched();
        let is_alone = metrics.membership_config.voter_ids().eq([self.id]);
        if is_alone { Some(R::now()) } else { metrics.last_quorum_acked.map(|at| at.into_inner().0) }
    }

    pub async fn campaign(&self, with_pre_vote: bool) {
        self.inner.trigger().elect(with_pre_vote).await.ok();
    }

    pub async fn send_heartbeats(&self) {
        self.inner.trigger().heartbeat().await.ok();
    }

    pub async fn transfer_leadership_to(&self, successor: MemberId) {
        self.inner.trigger().transfer_leader(successor).await.ok();
    }

    /// Asks for a snapshot. The request is ignored while one is being written.
    pub async fn take_snapshot(&self) {
        self.inner.trigger().snapshot().await.ok();
    }

    pub async fn purge_log(&self, through: LogIndex) {
        self.inner.trigger().purge_log(through.0).await.ok();
    }

    /// Appends an entry only if this member leads `term`. `done` is told whether the entry has been applied.
    pub async fn append(&self, term: Term, batch: Bytes, done: impl FnOnce(bool) + Send + 'static) {
        let responder = OnComplete(Box::new(|result: Result<_, _>| done(result.is_ok())));
        self.inner.write(EncodedBatch(batch)).with_leader(LeaderTerm::new(term.0)).responder(responder).await.ok();
    }

    /// Appends `new` as one entry, if the latest membership is still that of `base`.
    /// Returns `None` if the change may or may not take effect.
    pub async fn append_membership(
        &self,
        base: LogId,
        change: &Change,
        new: Membership,
    ) -> Option<Result<(), ChangeRefusal>> {
        let unchanged = [Precondition::LastMembershipLogId { last_membership_log_id: Some(base.to_raft()) }];
        let appended = match change {
            // openraft changes a member's URLs only this way. Since the voters stay the same, it too is a single entry.
            Change::Update(moved) => {
                let nodes = new.member(moved.id()).map(|member| (member.id(), member.clone().into()));
                self.inner
                    .change_membership_if(ChangeMembers::SetNodes(BTreeMap::from_iter(nodes)), true, unchanged)
                    .await
            }
            _ => self.inner.append_membership(new.to_raft(), EntryPayload::Blank, unchanged).await,
        };
        match appended.map_err(RaftError::into_api_error) {
            Ok(_) => Some(Ok(())),
            Err(Some(ClientWriteError::LogEntryDiscarded(_)) | None) => None,
            Err(Some(_)) => Some(Err(ChangeRefusal::Busy)),
        }
    }

    pub async fn answer_append(&self, append: Append) -> Option<reply::Kind> {
        let request = AppendEntriesRequest {
            vote: append.vote?.to_raft(),
            prev_log_id: append.previous.map(Convert::to_raft),
            leader_commit: append.committed.map(Convert::to_raft),
            entries: append.entries.into_iter().map(Convert::to_raft).collect(),
        };
        Some(match self.inner.append_entries(request).await.ok()? {
            Ok(_) => reply::Kind::Done(Done {}),
            Err(AppendError::HigherVote(vote)) => reply::Kind::Vote(Vote::from_raft(vote)),
            Err(AppendError::Conflict { .. }) => reply::Kind::Conflict(Conflict {}),
        })
    }

    pub async fn answer_vote_request(&self, vote_request: RequestVote) -> Option<reply::Kind> {
        let request = VoteRequest::new(vote_request.vote?.to_raft(), vote_request.last.map(Convert::to_raft));
        let response = match vote_request {
            RequestVote { pre_vote: true, .. } => self.inner.pre_vote(request).await.ok()?,
            RequestVote { is_transfer: true, .. } => self.vote_despite_lease(request).await?,
            _ => self.inner.vote(request).await.ok()?,
        };
        let (vote, last) = (Some(Vote::from_raft(response.vote)), response.last_log_id.map(LogId::from_raft));
        Some(reply::Kind::RequestVoteReply(RequestVoteReply { vote, last, granted: response.vote_granted }))
    }

    pub async fn answer_transfer_leader(
        &self,
        TransferLeader { leader, successor, last }: TransferLeader,
    ) -> Option<reply::Kind> {
        let request = TransferLeaderRequest::new(leader?.to_raft(), MemberId(successor), last.map(Convert::to_raft));
        self.inner.handle_transfer_leader(request).await.ok()?.ok()?;
        Some(reply::Kind::Done(Done {}))
    }

    /// Installs a snapshot from `leader`, and returns this member's vote afterwards.
    pub async fn install_snapshot(&self, leader: Vote, data: SnapshotData<M>) -> Option<Vote> {
        let response = self.inner.install_full_snapshot(leader.to_raft(), data.with_meta()).await.ok()?;
        Some(Vote::from_raft(response.vote))
    }
}

/// A subscription to changes of the term, the leader or the members.
pub struct RoleChanges<R: Runtime>(WatchReceiverOf<Types<R>, RaftServerMetrics<Types<R>>>);

impl<R: Runtime> RoleChanges<R> {
    /// The id of the latest membership entry in the log. This marks the changes so far as seen.
    pub fn membership_id(&mut self) -> Option<LogId> {
        self.0.borrow_and_update().membership_config.log_id().map(LogId::from_raft)
    }

    /// The latest membership in the log, with its index.
    pub fn latest_membership(&self) -> (Membership, LogIndex) {
        let stored = self.0.borrow_watched().membership_config.clone();
        (
            Membership::from_raft(stored.membership().clone()),
            stored.log_id().map_or(LogIndex(0), |id| LogIndex(id.index)),
        )
    }

    /// Waits for the next change. Returns false once openraft has stopped.
    pub async fn next(&mut self) -> bool {
        self.0.changed().await.is_ok()
    }
}
