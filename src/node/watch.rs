//! The Watch service. A stream does work only when its client can take a response, which is its back-pressure.

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, StreamExt};

use super::keyspace::{Keyspace, Watching};
use super::{Caller, Node};
use crate::core::error::ApiError;
use crate::core::proto::etcd::{WatchRequest, WatchResponse};
use crate::core::proto::store::Identity;
use crate::core::store::Store;
use crate::core::watch::{Joiner, Outgoing, Polled, StreamId};
use crate::engine::env::Runtime;
use crate::engine::task::yield_now;

/// How many requests are read before a response gets its turn.
const REQUESTS_PER_POLL: usize = 64;
const RESPONSES_PER_CHECK: u8 = 32;

const LOGIN_ENDED: ApiError = ApiError::Unavailable("the watch's login has ended; log in and resume");

fn lacks_login(response: &WatchResponse) -> bool {
    [ApiError::InvalidToken, ApiError::UserEmpty].iter().any(|lack| response.cancel_reason.ends_with(&lack.to_string()))
}

pub struct WatchStream<R: Runtime, S> {
    node: Node<R>,
    id: StreamId,
    /// A client that has finished sending still gets its events.
    requests: Option<S>,
    progress_timer: Pin<Box<R::Sleep>>,
    /// `None` once the stream has ended.
    end: Option<BoxFuture<'static, ApiError>>,
    /// While responses flow, the end and the timer are looked at only now and then.
    responses_since_check: u8,
    /// It is a client's, and had all the login that it needed when it opened.
    ends_with_login: bool,
}

impl<R: Runtime> Node<R> {
    /// The most bytes that wait for any one watching client.
    pub async fn largest_watch_backlog(&self) -> usize {
        self.engine().read(|keyspace| keyspace.watching().watches.largest_outbox_bytes()).await.unwrap_or(0)
    }

    pub async fn watch<S: Stream<Item = WatchRequest> + Unpin>(
        &self,
        caller: &Caller,
        requests: S,
    ) -> Result<WholeResponses<R, S>, ApiError> {
        Ok(WholeResponses(self.watch_to_send(caller, requests).await?, Joiner::default()))
    }

    pub(super) async fn watch_as<S: Stream<Item = WatchRequest> + Unpin>(
        &self,
        caller: &Caller,
        identity: Identity,
        requests: S,
    ) -> Result<WholeResponses<R, S>, ApiError> {
        Ok(WholeResponses(self.open_watch_stream(caller, identity, requests).await?, Joiner::default()))
    }

    /// Gives the responses in pieces.
    pub async fn watch_to_send<S>(&self, caller: &Caller, requests: S) -> Result<WatchStream<R, S>, ApiError> {
        let identity = self.admit_and_identify(caller).await?;
        let mut stream = self.open_watch_stream(caller, identity.clone(), requests).await?;
        stream.ends_with_login = self.0.summary.lock().logins.check(&identity).is_ok();
        Ok(stream)
    }

    async fn open_watch_stream<S>(
        &self,
        caller: &Caller,
        identity: Identity,
        requests: S,
    ) -> Result<WatchStream<R, S>, ApiError> {
        self.check_not_suspect()?;
        // A watch from "now" on a member that is still replaying would deliver old events as new.
        let mut end = self.stream_end(caller).boxed();
        let ready = self.engine().status().wait_until(|status| status.ready).map(Ok);
        futures_util::future::select(std::pin::pin!(ready), (&mut end).map(Err)).await.factor_first().0?;
        Ok(WatchStream {
            node: self.clone(),
            id: self.engine().read(|keyspace| keyspace.watching().open(identity)).await?,
            requests: Some(requests),
            progress_timer: Box::pin(R::sleep(self.config().progress_interval)),
            end: Some(end),
            responses_since_check: 0,
            ends_with_login: false,
        })
    }

    /// Streams that search history take turns, so that however many there are, other calls on their thread go on.
    /// A task holds the turn, since a stream whose client has stopped reading is not polled.
    fn wake_in_turn(&self, waker: Waker) {
        let turns = self.0.search_turns.clone();
        R::spawn(async move {
            let _turn = turns.acquire().await;
            waker.wake();
            yield_now().await;
        });
    }
}

pub struct WholeResponses<R: Runtime, S>(WatchStream<R, S>, Joiner);

impl<R: Runtime, S: Stream<Item = WatchRequest> + Unpin> Stream for WholeResponses<R, S> {
    type Item = Result<WatchResponse, ApiError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while let Some(piece) = ready!(self.0.poll_next_unpin(context)?) {
            if let Some(response) = self.1.join(piece) {
                return Poll::Ready(Some(Ok(response)));
            }
        }
        Poll::Ready(None)
    }
}

impl<R: Runtime, S: Stream<Item = WatchRequest> + Unpin> WatchStream<R, S> {
    fn poll_response(&mut self, context: &mut Context<'_>) -> Poll<Result<Outgoing, ApiError>> {
        let node = self.node.clone();
        let keyspace = ready!(node.engine().poll_read(context))?;
        let (view, watching) = (keyspace.store().view(), &mut *keyspace.watching());
        loop {
            if self.responses_since_check == 0 {
                self.poll_surroundings(watching, keyspace.store(), context)?;
            }
            match node.verdict(watching.watches.poll_to_send(self.id, view))? {
                Polled::Response(mut response) => {
                    self.responses_since_check = (self.responses_since_check + 1) % RESPONSES_PER_CHECK;
                    response.head.iter_mut().for_each(|head| head.header = node.complete_header(head.header));
                    return Poll::Ready(Ok(response));
                }
                Polled::Broken => {
                    return Poll::Ready(Err(ApiError::Unavailable(
                        "history has moved on in the middle of a revision; resume",
                    )));
                }
                _ if self.responses_since_check > 0 => {
                    self.responses_since_check = 0;
                    continue;
                }
                Polled::Idle => _ = watching.idle.insert(self.id, context.waker().clone()),
                Polled::Busy => node.wake_in_turn(context.waker().clone()),
            }
            return Poll::Pending;
        }
    }

    fn poll_surroundings(
        &mut self,
        watching: &mut Watching,
        store: &Store,
        context: &mut Context<'_>,
    ) -> Result<(), ApiError> {
        if let Some(Poll::Ready(error)) = self.end.as_mut().map(|end| end.poll_unpin(context)) {
            return Err(error);
        }
        while self.progress_timer.poll_unpin(context).is_ready() {
            self.progress_timer.set(R::sleep(self.node.config().progress_interval));
            watching.watches.handle_progress_timer(self.id, store.view());
        }
        for _ in 0..REQUESTS_PER_POLL {
            // Without room there are responses to send, so this stream will be polled again.
            let requests = self.requests.as_mut().filter(|_| watching.watches.has_room(self.id));
            match requests.map(|requests| requests.poll_next_unpin(context)) {
                Some(Poll::Ready(Some(request))) => watching.handle_request(self.id, request, store),
                Some(Poll::Ready(None)) => self.requests = None,
                Some(Poll::Pending) | None => return Ok(()),
            }
        }
        context.waker().wake_by_ref();
        Ok(())
    }
}

impl<R: Runtime, S: Stream<Item = WatchRequest> + Unpin> Stream for WatchStream<R, S> {
    type Item = Result<Outgoing, ApiError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.end.is_none() {
            return Poll::Ready(None);
        }
        let item = ready!(self.poll_response(context)).and_then(|response| match &response.head {
            // etcd's client gives a cancelled watch up, but logs in and resumes all its watches if the stream breaks.
            Some(head) if head.canceled && self.ends_with_login && lacks_login(head) => Err(LOGIN_ENDED),
            _ => Ok(response),
        });
        if item.is_err() {
            self.end = None;
        }
        Poll::Ready(Some(item))
    }
}

impl<R: Runtime, S> Drop for WatchStream<R, S> {
    fn drop(&mut self) {
        let (node, id) = (self.node.clone(), self.id);
        let close = move |keyspace: &Keyspace| keyspace.watching().close(id);
        if !node.engine().halt().is_requested() && node.engine().read(close).now_or_never().is_none() {
            R::spawn(async move { _ = node.engine().read(close).await });
        }
    }
}
