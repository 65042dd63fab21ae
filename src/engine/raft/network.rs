//! openraft's calls to other members, as frames.

use std::sync::Arc;

use futures_util::{FutureExt, Stream, StreamExt};
use openraft::base::{BoxFuture, BoxStream};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{
    Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption, RaftNetworkFactory,
};
use openraft::raft::{
    AppendEntriesRequest, SnapshotResponse, StreamAppendResult, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};

use super::applier::{Snapshot, SnapshotData};
use super::pipeline::Pipeline;
use super::types::{RaftNode, RaftVote, Types};
use crate::core::MemberId;
use crate::core::proto::peer::{Ballot, HandOver, reply, request};
use crate::engine::env::{Lane, Runtime};
use crate::engine::machine::StateMachine;
use crate::engine::peers::NoReply;
use crate::engine::shared::Shared;
use crate::engine::task::unless;
use crate::engine::transfer;

pub struct Network<R: Runtime, M: StateMachine>(pub Arc<Shared<R, M>>);

pub struct Link<R: Runtime, M: StateMachine> {
    pub shared: Arc<Shared<R, M>>,
    pub peer: MemberId,
    pub lane: Lane,
}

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
    async fn ballot(&self, request: VoteRequest<Types<R>>, trial: bool) -> Result<VoteResponse<Types<R>>, NoReply> {
        let (vote, last) = (Some(request.vote.into()), request.last_log_id.map(Into::into));
        let ballot = Ballot { vote, last, trial, hand_over: request.leadership_transfer, leader_gone: false };
        match self.shared.ask(self.peer, Lane::Control, request::Kind::Ballot(ballot)).await? {
            reply::Kind::Ballot(result) => {
                let vote = RaftVote::from(result.vote.unwrap_or_default());
                Ok(VoteResponse::new(vote, result.last.map(Into::into), result.granted))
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
        Ok(self.ballot(request, false).await?)
    }

    async fn pre_vote(&mut self, request: VoteRequest<Types<R>>, _: RPCOption) -> RpcResult<R, VoteResponse<Types<R>>> {
        Ok(self.ballot(request, true).await?)
    }
}

pub type RpcResult<R, T> = Result<T, RPCError<Types<R>>>;

impl<R: Runtime, M: StateMachine> NetTransferLeader<Types<R>> for Link<R, M> {
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types<R>>,
        _: RPCOption,
    ) -> RpcResult<R, TransferLeaderResponse<Types<R>>> {
        let (leader, last) = (Some((*request.from_leader()).into()), request.last_log_id().copied().map(Into::into));
        let hand_over = HandOver { leader, successor: *request.to_node_id(), last };
        self.shared.ask(self.peer, Lane::Control, request::Kind::HandOver(hand_over)).await?;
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
        match unless(cancel, transfer::send(&self.shared, self.peer, vote.into(), file)).await {
            Some(Ok(vote)) => Ok(SnapshotResponse::new(vote.into())),
            Some(Err(no_reply)) => Err(Unreachable::new(&no_reply).into()),
            None => Err(ReplicationClosed::new("replication ended").into()),
        }
    }
}

impl<R: Runtime, M: StateMachine> NetStreamAppend<Types<R>> for Link<R, M> {
    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, RpcResult<R, BoxStream<'s, RpcResult<R, StreamAppendResult<Types<R>>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types<R>>> + Send + Unpin + 'static,
    {
        let pipeline = Pipeline::new(self, requests);
        std::future::ready(Ok(pipeline.boxed())).boxed()
    }
}
