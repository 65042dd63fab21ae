//! The Watch service. A stream does work only when its client can take a response, which is its back-pressure.

pub(crate) mod table;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, StreamExt};
use quorate_rt::Runtime;
use quorate_rt::task::yield_now;
use quorate_state::Store;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::{WatchRequest, WatchResponse};
use quorate_state::watch::{Polled, ResponseJoiner, ResponsePiece, StreamId};
use tokio::sync::Semaphore;

use self::table::WatchTable;
use crate::auth::logins::Logins;
use crate::member::machine::MemberState;
use crate::member::{Caller, Member, Requester};

/// How many requests are read from a stream before it may send a response.
const REQUESTS_PER_POLL: usize = 64;
pub(crate) const SEARCHES_MAX: usize = 2;
const RESPONSES_PER_CHECK: u8 = 32;

const LOGIN_ENDED: ApiError = ApiError::Unavailable("the watch's login has ended; log in and resume");

fn lacks_login(response: &WatchResponse) -> bool {
    [ApiError::InvalidToken, ApiError::UserEmpty].iter().any(|lack| response.cancel_reason.ends_with(&lack.to_string()))
}

/// The responses of one Watch call, with large ones in pieces.
pub struct WatchStream<R: Runtime, S> {
    member: Arc<Member<R>>,
    search_permits: Arc<Semaphore>,
    progress_interval: Duration,
    id: StreamId,
    /// The client's requests, or `None` once it has finished sending. It still gets its events then.
    requests: Option<S>,
    progress_timer: Pin<Box<R::Sleep>>,
    /// Resolves when the stream must end. `None` once it has ended.
    end: Option<BoxFuture<'static, ApiError>>,
    /// Counts responses, so that a busy stream polls `end` and the progress timer only now and then.
    responses_since_check: u8,
    /// Whether the stream ends when its login lapses: true for a client that had any login it needed at opening.
    ends_with_login: bool,
}

/// etcd's Watch service.
#[derive(Clone)]
pub struct WatchService<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) logins: Arc<Logins<R>>,
    pub(crate) progress_interval: Duration,
    /// Limits how many streams search history at a time.
    pub(crate) search_permits: Arc<Semaphore>,
}

impl<R: Runtime> WatchService<R> {
    /// Returns the largest number of bytes queued for any one watch stream.
    pub async fn largest_watch_backlog(&self) -> usize {
        self.member.engine().read(|state| state.watch_table().watches.largest_outbox_bytes()).await.unwrap_or(0)
    }

    pub async fn watch<S: Stream<Item = WatchRequest> + Unpin>(
        &self,
        caller: &Caller,
        requests: S,
    ) -> Result<WholeResponses<R, S>, ApiError> {
        Ok(WholeResponses(self.watch_to_send(caller, requests).await?, ResponseJoiner::default()))
    }

    pub(crate) async fn watch_as<S: Stream<Item = WatchRequest> + Unpin>(
        &self,
        caller: &Caller,
        requester: Requester,
        requests: S,
    ) -> Result<WholeResponses<R, S>, ApiError> {
        Ok(WholeResponses(self.open_watch_stream(caller, requester, requests).await?, ResponseJoiner::default()))
    }

    /// Opens a client's watch stream, which yields large responses in pieces.
    pub async fn watch_to_send<S>(&self, caller: &Caller, requests: S) -> Result<WatchStream<R, S>, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        let mut stream = self.open_watch_stream(caller, requester.clone(), requests).await?;
        stream.ends_with_login = self.member.summary().logins.check(&requester.identity).is_ok();
        Ok(stream)
    }

    async fn open_watch_stream<S>(
        &self,
        caller: &Caller,
        requester: Requester,
        requests: S,
    ) -> Result<WatchStream<R, S>, ApiError> {
        self.member.check_not_corrupt()?;
        // Wait until ready: a watch from "now" on a member that is still replaying would deliver old events as new.
        let mut end = self.member.stream_end(caller).boxed();
        let ready = self.member.engine().status().wait_until(|status| status.ready).map(Ok);
        futures_util::future::select(std::pin::pin!(ready), (&mut end).map(Err)).await.factor_first().0?;
        Ok(WatchStream {
            member: self.member.clone(),
            search_permits: self.search_permits.clone(),
            progress_interval: self.progress_interval,
            id: self.member.engine().read(|state| state.watch_table().open(requester.identity)).await?,
            requests: Some(requests),
            progress_timer: Box::pin(R::sleep(self.progress_interval)),
            end: Some(end),
            responses_since_check: 0,
            ends_with_login: false,
        })
    }
}

/// A watch stream whose pieces are joined into whole responses.
pub struct WholeResponses<R: Runtime, S>(WatchStream<R, S>, ResponseJoiner);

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
    /// Wakes the stream once it gets a permit to search history, so that many searches cannot starve other calls on
    /// their thread. A task holds the permit, since a stream whose client has stopped reading is not polled.
    fn wake_with_search_permit(&self, waker: Waker) {
        let permits = self.search_permits.clone();
        R::spawn(async move {
            let _permit = permits.acquire().await;
            waker.wake();
            yield_now().await;
        });
    }

    fn poll_response(&mut self, context: &mut Context<'_>) -> Poll<Result<ResponsePiece, ApiError>> {
        let member = self.member.clone();
        let state = ready!(member.engine().poll_read(context))?;
        let (view, watch_table) = (state.store().view(), &mut *state.watch_table());
        loop {
            if self.responses_since_check == 0 {
                self.poll_requests_and_timers(watch_table, state.store(), context)?;
            }
            match member.verdict(watch_table.watches.poll_to_send(self.id, view))? {
                Polled::Response(mut response) => {
                    self.responses_since_check = (self.responses_since_check + 1) % RESPONSES_PER_CHECK;
                    response.head.iter_mut().for_each(|head| head.header = member.complete_header(head.header));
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
                Polled::Idle => _ = watch_table.idle.insert(self.id, context.waker().clone()),
                Polled::Busy => self.wake_with_search_permit(context.waker().clone()),
            }
            return Poll::Pending;
        }
    }

    fn poll_requests_and_timers(
        &mut self,
        watch_table: &mut WatchTable,
        store: &Store,
        context: &mut Context<'_>,
    ) -> Result<(), ApiError> {
        if let Some(Poll::Ready(error)) = self.end.as_mut().map(|end| end.poll_unpin(context)) {
            return Err(error);
        }
        while self.progress_timer.poll_unpin(context).is_ready() {
            self.progress_timer.set(R::sleep(self.progress_interval));
            watch_table.watches.handle_progress_timer(self.id, store.view());
        }
        for _ in 0..REQUESTS_PER_POLL {
            // A stream with no capacity for requests has responses to send, so it will be polled again.
            let requests = self.requests.as_mut().filter(|_| watch_table.watches.has_room(self.id));
            match requests.map(|requests| requests.poll_next_unpin(context)) {
                Some(Poll::Ready(Some(request))) => watch_table.handle_request(self.id, request, store),
                Some(Poll::Ready(None)) => self.requests = None,
                Some(Poll::Pending) | None => return Ok(()),
            }
        }
        context.waker().wake_by_ref();
        Ok(())
    }
}

impl<R: Runtime, S: Stream<Item = WatchRequest> + Unpin> Stream for WatchStream<R, S> {
    type Item = Result<ResponsePiece, ApiError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.end.is_none() {
            return Poll::Ready(None);
        }
        let item = ready!(self.poll_response(context)).and_then(|response| match &response.head {
            // etcd's client abandons a cancelled watch, but logs in and resumes all its watches if the stream breaks.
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
        let (member, id) = (self.member.clone(), self.id);
        let close = move |state: &MemberState| state.watch_table().close(id);
        if !member.engine().halt().is_requested() && member.engine().read(close).now_or_never().is_none() {
            R::spawn(async move { _ = member.engine().read(close).await });
        }
    }
}
