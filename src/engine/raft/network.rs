//! openraft's calls to other members, as frames.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::{FutureExt, Stream, StreamExt};
use openraft::base::{BoxFuture, BoxStream};
use openraft::errors::{NetworkError, RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{
    Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption, RaftNetworkFactory,
};
use openraft::raft::{
    AppendEntriesRequest, SnapshotResponse, StreamAppendError, StreamAppendResult, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use prost::Message;

use super::applier::{Snapshot, SnapshotData};
use super::types::{RaftLogId, RaftNode, RaftVote, Types};
use crate::core::MemberId;
use crate::core::frame::transmission_time;
use crate::core::proto::peer::{Append, Ballot, HandOver, reply, request};
use crate::engine::env::{Lane, Runtime};
use crate::engine::machine::StateMachine;
use crate::engine::peers::{Call, NoReply};
use crate::engine::shared::Shared;
use crate::engine::task::unless;
use crate::engine::transfer;

pub struct Network<R: Runtime, M: StateMachine>(pub Arc<Shared<R, M>>);

pub struct Link<R: Runtime, M: StateMachine> {
    shared: Arc<Shared<R, M>>,
    peer: MemberId,
    lane: Lane,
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

type RpcResult<R, T> = Result<T, RPCError<Types<R>>>;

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
        let pipeline = Pipeline { link: self, requests: Some(requests), unanswered: VecDeque::new(), watchdog: None };
        std::future::ready(Ok(pipeline.boxed())).boxed()
    }
}

struct Unanswered {
    call: Call,
    previous: Option<RaftLogId>,
    last: Option<RaftLogId>,
    /// It was sent before the one ahead of it was answered, so it may have overtaken that one.
    pipelined: bool,
    allowed: Duration,
    deadline: Duration,
}

/// Sends appends without waiting for those before them, and yields the answers in order.
struct Pipeline<'a, R: Runtime, M: StateMachine, S> {
    link: &'a Link<R, M>,
    requests: Option<S>,
    unanswered: VecDeque<Unanswered>,
    /// One timer serves many appends: it is set again only when it fires.
    watchdog: Option<Pin<Box<R::Sleep>>>,
}

impl<R: Runtime, M: StateMachine, S> Pipeline<'_, R, M, S> {
    fn send(&mut self, request: AppendEntriesRequest<Types<R>>) {
        let Link { shared, peer, lane } = self.link;
        let previous = request.prev_log_id;
        let last = request.entries.last().map(|entry| entry.log_id).or(previous);
        let append = Append {
            vote: Some(request.vote.into()),
            previous: previous.map(Into::into),
            committed: request.leader_commit.map(Into::into),
            entries: request.entries.into_iter().map(Into::into).collect(),
        };
        if let Err(damage) = shared.check_entries(&append.entries) {
            shared.fail(damage);
            return self.requests = None;
        }
        let allowed = shared.config.timing.reply() + transmission_time(append.encoded_len());
        let call = shared.peers.call(*peer, *lane, request::Kind::Append(append));
        let (pipelined, deadline) = (!self.unanswered.is_empty(), R::now() + allowed);
        self.unanswered.push_back(Unanswered { call, previous, last, pipelined, allowed, deadline });
    }

    fn poll_reply(&mut self, context: &mut Context<'_>) -> Poll<Result<reply::Kind, NoReply>> {
        let Some(oldest) = self.unanswered.front_mut() else { return Poll::Pending };
        if let Poll::Ready(reply) = oldest.call.poll_unpin(context) {
            return Poll::Ready(reply);
        }
        while R::now() < oldest.deadline {
            ready!(self.watchdog.get_or_insert_with(|| Box::pin(R::sleep_until(oldest.deadline))).poll_unpin(context));
            self.watchdog = None;
        }
        Poll::Ready(Err(NoReply))
    }
}

impl<R: Runtime, M: StateMachine, S> Stream for Pipeline<'_, R, M, S>
where
    S: Stream<Item = AppendEntriesRequest<Types<R>>> + Unpin,
{
    type Item = RpcResult<R, StreamAppendResult<Types<R>>>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while self.unanswered.len() < self.link.shared.config.limits.appends_in_flight
            && let Some(Poll::Ready(next)) = self.requests.as_mut().map(|requests| requests.poll_next_unpin(context))
        {
            match next {
                Some(request) => self.send(request),
                None => self.requests = None,
            }
        }
        if self.requests.is_none() && self.unanswered.is_empty() {
            return Poll::Ready(None);
        }
        let reply = ready!(self.poll_reply(context));
        let answered = self.unanswered.pop_front().expect("a reply is to the oldest append");
        // A slow link is not a dead one: each answer gives the next its full time.
        self.unanswered.iter_mut().take(1).for_each(|next| next.deadline = R::now() + next.allowed);
        if answered.allowed > 2 * self.link.shared.config.timing.reply() {
            // It may be set for that large append, and too late for the next.
            self.watchdog = None;
        }

        let result = match (reply, answered.previous) {
            (Ok(reply::Kind::Done(_)), _) => return Poll::Ready(Some(Ok(Ok(answered.last)))),
            (Ok(reply::Kind::Vote(vote)), _) => Ok(Err(StreamAppendError::HigherVote(vote.into()))),
            // Taken for a conflict, it would look as if the follower had lost entries that it acknowledged.
            (Ok(reply::Kind::Conflict(_)), _) if answered.pipelined => {
                Err(RPCError::Network(NetworkError::from_string("appends arrived out of order")))
            }
            (Ok(reply::Kind::Conflict(_)), Some(previous)) => Ok(Err(StreamAppendError::Conflict(previous))),
            _ => Err(NoReply.into()),
        };
        self.requests = None;
        self.unanswered.clear();
        Poll::Ready(Some(result))
    }
}
