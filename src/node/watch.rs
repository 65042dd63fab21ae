//! The Watch service. A stream does work only when its client can take a response, which is its back-pressure.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, StreamExt};

use super::keyspace::{Keyspace, Watching};
use super::{Caller, Node};
use crate::core::damage::Damage;
use crate::core::error::ApiError;
use crate::core::proto::etcd::{WatchRequest, WatchResponse};
use crate::core::watch::{Polled, StreamId};
use crate::engine::env::Runtime;

/// How many requests are read before a response gets its turn.
const REQUESTS_PER_POLL: usize = 64;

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
}

impl<R: Runtime> Node<R> {
    /// The most bytes that wait for any one watching client.
    pub fn largest_watch_backlog(&self) -> usize {
        self.engine().read(|keyspace| keyspace.watching().watches.largest_outbox_bytes()).unwrap_or(0)
    }

    pub async fn watch<S>(&self, caller: &Caller, requests: S) -> Result<WatchStream<R, S>, ApiError> {
        self.admit(caller)?;
        // A watch from "now" on a member that is still replaying would deliver old events as new.
        let mut end = self.stream_end(caller).boxed();
        let ready = self.engine().status().wait_until(|status| status.ready).map(Ok);
        futures_util::future::select(std::pin::pin!(ready), (&mut end).map(Err)).await.factor_first().0?;
        Ok(WatchStream {
            node: self.clone(),
            id: self.engine().read(|keyspace| keyspace.watching().watches.open())?,
            requests: Some(requests),
            progress_timer: Box::pin(R::sleep(self.config().progress_interval)),
            end: Some(end),
            responses_since_check: 0,
        })
    }
}

impl<R: Runtime, S: Stream<Item = WatchRequest> + Unpin> WatchStream<R, S> {
    fn poll_response(&mut self, context: &mut Context<'_>) -> Result<Option<WatchResponse>, ApiError> {
        if self.responses_since_check == 0 {
            self.poll_surroundings(context)?;
        }
        let id = self.id;
        let polled = self.node.engine().read(|keyspace| poll_watches(keyspace, id, context))?;
        match self.node.verdict(polled)? {
            Polled::Response(mut response) => {
                self.responses_since_check = (self.responses_since_check + 1) % 32;
                response.header = self.node.sign(response.header);
                return Ok(Some(response));
            }
            Polled::Idle if self.responses_since_check == 0 => return Ok(None),
            Polled::Idle => {
                self.responses_since_check = 0;
                return self.poll_response(context);
            }
            Polled::Busy => self.responses_since_check = 0,
        }
        context.waker().wake_by_ref();
        Ok(None)
    }

    fn poll_surroundings(&mut self, context: &mut Context<'_>) -> Result<(), ApiError> {
        if let Some(Poll::Ready(error)) = self.end.as_mut().map(|end| end.poll_unpin(context)) {
            return Err(error);
        }
        let (engine, id) = (self.node.engine(), self.id);
        while self.progress_timer.poll_unpin(context).is_ready() {
            self.progress_timer.set(R::sleep(self.node.config().progress_interval));
            engine.read(|keyspace| keyspace.watching().watches.handle_progress_timer(id, keyspace.store().view()))?;
        }
        for _ in 0..REQUESTS_PER_POLL {
            // Without room there are responses to send, so this stream will be polled again.
            if !engine.read(|keyspace| keyspace.watching().watches.has_room(id))? {
                return Ok(());
            }
            match self.requests.as_mut().map(|requests| requests.poll_next_unpin(context)) {
                Some(Poll::Ready(Some(request))) => engine.read(|keyspace| {
                    keyspace.watching().watches.handle_request(id, request, keyspace.store().view())
                })?,
                Some(Poll::Ready(None)) => self.requests = None,
                Some(Poll::Pending) | None => return Ok(()),
            }
        }
        context.waker().wake_by_ref();
        Ok(())
    }
}

fn poll_watches(keyspace: &Keyspace, id: StreamId, context: &Context<'_>) -> Result<Polled, Damage> {
    let Watching { watches, idle } = &mut *keyspace.watching();
    let polled = watches.poll(id, keyspace.store().view())?;
    if matches!(polled, Polled::Idle) {
        idle.insert(id, context.waker().clone());
    }
    Ok(polled)
}

impl<R: Runtime, S: Stream<Item = WatchRequest> + Unpin> Stream for WatchStream<R, S> {
    type Item = Result<WatchResponse, ApiError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.end.is_none() {
            return Poll::Ready(None);
        }
        let Some(item) = self.poll_response(context).transpose() else { return Poll::Pending };
        if item.is_err() {
            self.end = None;
        }
        Poll::Ready(Some(item))
    }
}

impl<R: Runtime, S> Drop for WatchStream<R, S> {
    fn drop(&mut self) {
        let close = |keyspace: &Keyspace| {
            let mut watching = keyspace.watching();
            watching.watches.close(self.id);
            watching.idle.remove(&self.id)
        };
        self.node.engine().read(close).ok();
    }
}
