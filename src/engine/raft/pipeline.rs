//! Appends on their way to one follower.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::{FutureExt, Stream, StreamExt};
use openraft::errors::{NetworkError, RPCError};
use openraft::raft::{AppendEntriesRequest, StreamAppendError, StreamAppendResult};
use prost::Message;

use super::network::{Link, RpcResult};
use super::types::{RaftLogId, Types};
use crate::core::frame::transmission_time;
use crate::core::proto::peer::{Append, reply, request};
use crate::engine::env::{Lane, Runtime};
use crate::engine::machine::StateMachine;
use crate::engine::peers::{Call, NoReply};

/// News of a commit waits this long for the next entries to carry it, unless someone waits on that follower.
/// That halves the messages of writes that come one after another.
const COMMIT_NEWS_DELAY: Duration = Duration::from_millis(3);

type Timer<R> = Pin<Box<<R as Runtime>::Sleep>>;

struct Unanswered {
    call: Call,
    previous: Option<RaftLogId>,
    last: Option<RaftLogId>,
    /// It was sent before the one ahead of it was answered, so it may have overtaken that one.
    pipelined: bool,
    /// It carries the news of an append without entries, which was not sent and is still owed its answer.
    carries_news: bool,
    sent_at: Duration,
    allowed: Duration,
    deadline: Duration,
}

/// Sends appends without waiting for those before them, and yields the answers in order.
pub struct Pipeline<'a, R: Runtime, M: StateMachine, S> {
    link: &'a Link<R, M>,
    requests: Option<S>,
    unanswered: VecDeque<Unanswered>,
    /// An append without entries, and when it has to go.
    news: Option<(AppendEntriesRequest<Types<R>>, Timer<R>)>,
    /// The second of two answers to one reply.
    owed: Option<Option<RaftLogId>>,
    /// One timer serves many appends: it is set again only when it fires.
    watchdog: Option<Timer<R>>,
}

impl<'a, R: Runtime, M: StateMachine, S> Pipeline<'a, R, M, S> {
    pub fn new(link: &'a Link<R, M>, requests: S) -> Self {
        Self { link, requests: Some(requests), unanswered: VecDeque::new(), news: None, owed: None, watchdog: None }
    }

    fn offer(&mut self, request: AppendEntriesRequest<Types<R>>) {
        let Link { shared, peer, lane } = self.link;
        match self.news.take() {
            Some((news, _)) if news.prev_log_id == request.prev_log_id => self.send(request, true),
            Some((news, _)) => [news, request].into_iter().for_each(|request| self.send(request, false)),
            None if request.entries.is_empty() && *lane == Lane::Entries && !shared.peers.is_eager(*peer) => {
                self.news = Some((request, Box::pin(R::sleep(COMMIT_NEWS_DELAY))));
            }
            None => self.send(request, false),
        }
    }

    fn send(&mut self, request: AppendEntriesRequest<Types<R>>, carries_news: bool) {
        let Link { shared, peer, lane } = self.link;
        let previous = request.prev_log_id;
        let last = request.entries.last().map(|entry| entry.log_id).or(previous);
        let append = Append {
            vote: Some(request.vote.into()),
            previous: previous.map(Into::into),
            previous_checksum: previous.and_then(|id| shared.storage.wal.log().checksum_of(id.into())),
            committed: request.leader_commit.map(Into::into),
            entries: request.entries.into_iter().map(Into::into).collect(),
        };
        if let Err(damage) = shared.check_entries(&append.entries) {
            shared.fail(damage);
            return self.requests = None;
        }
        append.committed.inspect(|committed| shared.disclose(committed.index));
        let allowed = shared.config.timing.reply() + transmission_time(append.encoded_len());
        let call = shared.peers.call(*peer, *lane, request::Kind::Append(append));
        let sent_at = R::now();
        let (pipelined, deadline) = (!self.unanswered.is_empty(), sent_at + allowed);
        self.unanswered.push_back(Unanswered {
            call,
            previous,
            last,
            pipelined,
            carries_news,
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
            ready!(self.watchdog.get_or_insert_with(|| Box::pin(R::sleep_until(oldest.deadline))).poll_unpin(context));
            self.watchdog = None;
        }
        Poll::Ready(Err(NoReply))
    }
}

/// No field is ever pinned through it.
impl<R: Runtime, M: StateMachine, S> Unpin for Pipeline<'_, R, M, S> {}

impl<R: Runtime, M: StateMachine, S> Stream for Pipeline<'_, R, M, S>
where
    S: Stream<Item = AppendEntriesRequest<Types<R>>> + Unpin,
{
    type Item = RpcResult<R, StreamAppendResult<Types<R>>>;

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
        if let Some((news, _)) = self.news.take_if(|(_, due)| is_last || due.poll_unpin(context).is_ready()) {
            self.send(news, false);
        }
        if self.requests.is_none() && self.unanswered.is_empty() {
            return Poll::Ready(None);
        }
        let reply = ready!(self.poll_reply(context));
        let answered = self.unanswered.pop_front().expect("a reply is to the oldest append");
        if self.link.lane == Lane::Control && reply.is_ok() {
            self.link.shared.peers.traffic.note_round_trip(self.link.peer, R::now() - answered.sent_at);
        }
        // A slow link is not a dead one: each answer gives the next its full time.
        self.unanswered.iter_mut().take(1).for_each(|next| next.deadline = R::now() + next.allowed);
        if answered.allowed > 2 * self.link.shared.config.timing.reply() {
            // It may be set for that large append, and too late for the next.
            self.watchdog = None;
        }

        let result = match (reply, answered.previous) {
            (Ok(reply::Kind::Done(_)), previous) if answered.carries_news => {
                self.owed = Some(answered.last);
                return Poll::Ready(Some(Ok(Ok(previous))));
            }
            (Ok(reply::Kind::Done(_)), _) => return Poll::Ready(Some(Ok(Ok(answered.last)))),
            (Ok(reply::Kind::Vote(vote)), _) => Ok(Err(StreamAppendError::HigherVote(vote.into()))),
            // Taken for a conflict, it would look as if the follower had lost entries that it acknowledged.
            (Ok(reply::Kind::Conflict(_)), _) if answered.pipelined => {
                Err(RPCError::Network(NetworkError::from_string("appends arrived out of order")))
            }
            (Ok(reply::Kind::Conflict(_)), Some(previous)) => Ok(Err(StreamAppendError::Conflict(previous))),
            _ => Err(NoReply.into()),
        };
        (self.requests, self.news) = (None, None);
        self.unanswered.clear();
        Poll::Ready(Some(result))
    }
}
