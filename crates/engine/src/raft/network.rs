//! Sends openraft's calls to other members as frames.

use std::sync::Arc;

use futures_util::{FutureExt, Stream, StreamExt};
use openraft::base::{BoxFuture, BoxStream};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{
    Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption, RaftNetworkFactory,
};
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse, VoteRequest,
    VoteResponse,
};
use quorate_log::MemberId;
use quorate_log::proto::peer::{RequestVote, TransferLeader, reply, request};
use quorate_rt::task::unless;
use quorate_rt::{Lane, Runtime};

use super::applier::{Snapshot, SnapshotData};
use super::pipeline::{Link, Pipeline, RpcResult};
use super::types::{Convert, RaftNode, RaftVote, Types};
use crate::machine::StateMachine;
use crate::peers::{NoReply, snapshot_sending};
use crate::shared::Shared;

pub struct Network<R: Runtime, M: StateMachine>(pub Arc<Shared<R, M>>);

impl<R: Runtime, M: StateMachine> RaftNetworkFactory<Types<R>> for Network<R, M> {
    type Network = Link<R, M>;

    async fn new_client(&mut self, peer: MemberId, _: &RaftNode) -> Link<R, M> {
        Link { shared: self.0.clone(), peer, lane: Lane::Entries }
    }

    async fn new_heartbeat_client(&mut self, peer: MemberId, node: &RaftNode) -> Link<R, M> {
        Link { lane: Lane::Control, ..self.new_client(peer, node).await }
    }
}

impl<R: Runtime> From<NoReply> for RPCError<Types<R>> {
    fn from(no_reply: NoReply) -> Self {
        Self::Unreachable(Unreachable::new(&no_reply))
    }
}

impl<R: Runtime, M: StateMachine> Link<R, M> {
    async fn vote_request(
        &self,
        request: VoteRequest<Types<R>>,
        pre_vote: bool,
    ) -> Result<VoteResponse<Types<R>>, NoReply> {
        let (vote, last) = (Some(Convert::from_raft(request.vote)), request.last_log_id.map(Convert::from_raft));
        let vote_request = RequestVote {
            vote,
            last,
            pre_vote,
            is_transfer: request.leadership_transfer_from.is_some(),
            leader_gone: false,
        };
        match self.shared.ask(self.peer, Lane::Control, request::Kind::RequestVote(vote_request)).await? {
            reply::Kind::RequestVoteReply(result) => {
                let vote = result.vote.unwrap_or_default().to_raft();
                Ok(VoteResponse::new(vote, result.last.map(Convert::to_raft), result.granted))
            }
            _ => Err(NoReply),
        }
    }
}

impl<R: Runtime, M: StateMachine> NetBackoff<Types<R>> for Link<R, M> {
    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(self.shared.config.timing.heartbeat)))
    }
}

impl<R: Runtime, M: StateMachine> NetVote<Types<R>> for Link<R, M> {
    async fn vote(&mut self, request: VoteRequest<Types<R>>, _: RPCOption) -> RpcResult<R, VoteResponse<Types<R>>> {
        Ok(self.vote_request(request, false).await?)
    }

    async fn pre_vote(&mut self, request: VoteRequest<Types<R>>, _: RPCOption) -> RpcResult<R, VoteResponse<Types<R>>> {
        Ok(self.vote_request(request, true).await?)
    }
}

impl<R: Runtime, M: StateMachine> NetTransferLeader<Types<R>> for Link<R, M> {
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types<R>>,
        _: RPCOption,
    ) -> RpcResult<R, TransferLeaderResponse<Types<R>>> {
        let (leader, last) =
            (Some(Convert::from_raft(*request.from_leader())), request.last_log_id().copied().map(Convert::from_raft));
        let transfer = TransferLeader { leader, successor: request.to_node_id().0, last };
        self.shared.ask(self.peer, Lane::Control, request::Kind::TransferLeader(transfer)).await?;
        Ok(Ok(()))
    }
}

impl<R: Runtime, M: StateMachine> NetSnapshot<Types<R>> for Link<R, M> {
    type SnapshotData = SnapshotData<M>;

    async fn full_snapshot(
        &mut self,
        vote: RaftVote,
        snapshot: Snapshot<M>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types<R>>, StreamingError<Types<R>>> {
        let file = snapshot.snapshot.file().clone();
        match unless(cancel, snapshot_sending::send(&self.shared, self.peer, Convert::from_raft(vote), file)).await {
            Some(Ok(vote)) => Ok(SnapshotResponse::new(vote.to_raft())),
            Some(Err(no_reply)) => Err(Unreachable::new(&no_reply).into()),
            None => Err(ReplicationClosed::new("replication ended").into()),
        }
    }
}

impl<R: Runtime, M: StateMachine> NetStreamAppend<Types<R>> for Link<R, M> {
    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        option: RPCOption,
    ) -> BoxFuture<'s, RpcResult<R, BoxStream<'s, RpcResult<R, AppendResult<Types<R>>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types<R>>> + Send + Unpin + 'static,
    {
        // openraft sends a peer no heartbeat while the last one is unanswered. So a heartbeat has to fail within an
        // election timeout, or one lost reply would start an election. Entries may wait longer for a slow disk.
        let is_heartbeat = self.lane == Lane::Control;
        let reply_timeout = if is_heartbeat { option.hard_ttl() } else { self.shared.config.timing.reply() };
        let pipeline = Pipeline::new(self, requests, reply_timeout);
        std::future::ready(Ok(pipeline.boxed())).boxed()
    }
}
