//! Pipelines the leader's appends to one follower.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::{FutureExt, Stream, StreamExt};
use openraft::errors::{NetworkError, RPCError};
use openraft::raft::{AppendEntriesRequest, AppendError, AppendResult};
use prost::Message;
use quorate_log::peers::frame::transmission_time;
use quorate_log::proto::peer::{Append, reply, request};
use quorate_log::{LogIndex, MemberId};
use quorate_rt::{Lane, Runtime};

use super::types::{Convert, RaftLogId, Types};
use crate::machine::StateMachine;
use crate::peers::{Call, NoReply};
use crate::shared::Shared;

/// How long a new commit index waits for the next entries to carry it, unless a client waits on that follower.
/// That halves the number of messages for sequential writes.
const COMMIT_NOTICE_DELAY: Duration = Duration::from_millis(3);

type Timer<R> = Pin<Box<<R as Runtime>::Sleep>>;

/// openraft's client for one peer, on one lane.
pub struct Link<R: Runtime, M: StateMachine> {
    pub shared: Arc<Shared<R, M>>,
    pub peer: MemberId,
    pub lane: Lane,
}

pub type RpcResult<R, T> = Result<T, RPCError<Types<R>>>;

struct Unanswered {
    call: Call,
    previous: Option<RaftLogId>,
    last: Option<RaftLogId>,
    /// This append was sent before the previous one was answered, so it may have overtaken that one.
    pipelined: bool,
    /// This append replaces an empty one that only carried a commit index. openraft still expects an answer to that.
    carries_commit_notice: bool,
    sent_at: Duration,
    allowed: Duration,
    deadline: Duration,
}

/// Sends appends without waiting for those before them, and yields the answers in order.
pub struct Pipeline<'a, R: Runtime, M: StateMachine, S> {
    link: &'a Link<R, M>,
    requests: Option<S>,
    /// How long the peer has to answer an append, beside the time that its transmission takes.
    reply_timeout: Duration,
    unanswered: VecDeque<Unanswered>,
    /// A delayed append without entries, which only carries a commit index, and the timer for sending it.
    commit_notice: Option<(AppendEntriesRequest<Types<R>>, Timer<R>)>,
    /// The second result to yield, when one reply answers both a commit notice and the append that replaced it.
    owed: Option<Option<RaftLogId>>,
    /// The timer for the oldest append's reply.
    /// One timer serves many appends, since it is set again only when it fires.
    reply_timer: Option<Timer<R>>,
}

impl<'a, R: Runtime, M: StateMachine, S> Pipeline<'a, R, M, S> {
    pub fn new(link: &'a Link<R, M>, requests: S, reply_timeout: Duration) -> Self {
        Self {
            link,
            requests: Some(requests),
            reply_timeout,
            unanswered: VecDeque::new(),
            commit_notice: None,
            owed: None,
            reply_timer: None,
        }
    }

    fn offer(&mut self, request: AppendEntriesRequest<Types<R>>) {
        let Link { shared, peer, lane } = self.link;
        match self.commit_notice.take() {
            Some((commit_notice, _)) if commit_notice.prev_log_id == request.prev_log_id => self.send(request, true),
            Some((commit_notice, _)) => {
                [commit_notice, request].into_iter().for_each(|request| self.send(request, false))
            }
            None if request.entries.is_empty() && *lane == Lane::Entries && !shared.peers.is_eager(*peer) => {
                self.commit_notice = Some((request, Box::pin(R::sleep(COMMIT_NOTICE_DELAY))));
            }
            None => self.send(request, false),
        }
    }

    fn send(&mut self, request: AppendEntriesRequest<Types<R>>, carries_commit_notice: bool) {
        let Link { shared, peer, lane } = self.link;
        let previous = request.prev_log_id;
        let last = request.entries.last().map(|entry| entry.log_id).or(previous);
        let append = Append {
            vote: Some(Convert::from_raft(request.vote)),
            previous: previous.map(Convert::from_raft),
            previous_checksum: previous.and_then(|id| shared.storage.wal.log().checksum_of(Convert::from_raft(id))),
            committed: request.leader_commit.map(Convert::from_raft),
            entries: request.entries.into_iter().map(Convert::from_raft).collect(),
        };
        if let Err(damage) = shared.check_entries(&append.entries) {
            shared.fail(damage);
            return self.requests = None;
        }
        append.committed.inspect(|committed| shared.commit_watermark.raise(committed.index()));
        let allowed = self.reply_timeout + transmission_time(append.encoded_len());
        let call = shared.peers.call(*peer, *lane, request::Kind::Append(append));
        let sent_at = R::now();
        let (pipelined, deadline) = (!self.unanswered.is_empty(), sent_at + allowed);
        self.unanswered.push_back(Unanswered {
            call,
            previous,
            last,
            pipelined,
            carries_commit_notice,
            sent_at,
            allowed,
            deadline,
        });
    }

    fn poll_reply(&mut self, context: &mut Context<'_>) -> Poll<Result<reply::Kind, NoReply>> {
        let Some(oldest) = self.unanswered.front_mut() else { return Poll::Pending };
        if let Poll::Ready(reply) = oldest.call.poll_unpin(context) {
            return Poll::Ready(reply);
        }
        while R::now() < oldest.deadline {
            ready!(
                self.reply_timer.get_or_insert_with(|| Box::pin(R::sleep_until(oldest.deadline))).poll_unpin(context)
            );
            self.reply_timer = None;
        }
        Poll::Ready(Err(NoReply))
    }
}

/// No field is ever pinned through a pinned `Pipeline`.
impl<R: Runtime, M: StateMachine, S> Unpin for Pipeline<'_, R, M, S> {}

impl<R: Runtime, M: StateMachine, S> Stream for Pipeline<'_, R, M, S>
where
    S: Stream<Item = AppendEntriesRequest<Types<R>>> + Unpin,
{
    type Item = RpcResult<R, AppendResult<Types<R>>>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let Some(last) = self.owed.take() {
            return Poll::Ready(Some(Ok(Ok(last))));
        }
        while self.unanswered.len() < self.link.shared.config.limits.appends_in_flight
            && let Some(Poll::Ready(next)) = self.requests.as_mut().map(|requests| requests.poll_next_unpin(context))
        {
            match next {
                Some(request) => self.offer(request),
                None => self.requests = None,
            }
        }
        let is_last = self.requests.is_none();
        if let Some((commit_notice, _)) =
            self.commit_notice.take_if(|(_, due)| is_last || due.poll_unpin(context).is_ready())
        {
            self.send(commit_notice, false);
        }
        if self.requests.is_none() && self.unanswered.is_empty() {
            return Poll::Ready(None);
        }
        let reply = ready!(self.poll_reply(context));
        let answered = self.unanswered.pop_front().expect("a reply is to the oldest append");
        if self.link.lane == Lane::Control && reply.is_ok() {
            self.link.shared.peers.traffic.note_round_trip(self.link.peer, R::now() - answered.sent_at);
        }
        // Each reply restarts the next append's timeout, so that a slow link is not taken for a dead one.
        self.unanswered.iter_mut().take(1).for_each(|next| next.deadline = R::now() + next.allowed);
        if answered.allowed > 2 * self.link.shared.config.timing.reply() {
            // The timer may be set for this large append's deadline, which is too late for the next append.
            self.reply_timer = None;
        }

        let result = match (reply, answered.previous) {
            (Ok(reply::Kind::Done(_)), previous) if answered.carries_commit_notice => {
                self.owed = Some(answered.last);
                return Poll::Ready(Some(Ok(Ok(previous))));
            }
            (Ok(reply::Kind::Done(_)), _) => return Poll::Ready(Some(Ok(Ok(answered.last)))),
            (Ok(reply::Kind::Vote(vote)), _) => Ok(Err(AppendError::HigherVote(vote.to_raft()))),
            // The append may have overtaken another.
            // Reported as a conflict, it would look as if the follower had lost entries that it acknowledged.
            (Ok(reply::Kind::Conflict(_)), _) if answered.pipelined => {
                Err(RPCError::Network(NetworkError::from_string("appends arrived out of order")))
            }
            (Ok(reply::Kind::Conflict(_)), Some(previous)) => {
                Ok(Err(AppendError::Conflict { log_id: previous, hint: None }))
            }
            (Ok(reply::Kind::NoSpace(_)), previous) => {
                *self.link.shared.full_follower_end.lock() = Some(LogIndex(previous.map_or(0, |last| last.index)));
                Err(NoReply.into())
            }
            _ => Err(NoReply.into()),
        };
        (self.requests, self.commit_notice) = (None, None);
        self.unanswered.clear();
        Poll::Ready(Some(result))
    }
}
