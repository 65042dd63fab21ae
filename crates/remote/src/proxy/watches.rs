//! Drives the hub: a stream for each client, and a task for each feed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Poll, Waker};

use bytes::Bytes;
use futures_util::future::poll_fn;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use prost::Message;
use quorate_rt::Runtime;
use quorate_rt::task::{unless, yield_now};
use quorate_state::Revision;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{WatchCreateRequest, WatchRequest};
use quorate_state::proxy::hub::{Effect, FeedId, Hub, STALE_TOKEN};
use quorate_state::watch::{Limits, ResponsePiece, StreamId};
use tokio::sync::Notify;
use tracing::debug;

use super::Proxy;
use crate::link::{CallMetadata, Failure};
use crate::watch::{Session, cancel_reason};
use crate::{Backoff, Error, FailureKind, OwnedTask};

/// The hub, with the tasks of its feeds and the wakers of its idle streams.
pub struct Relay {
    pub hub: Hub,
    feeds: BTreeMap<FeedId, FeedTask>,
    idle: BTreeMap<StreamId, Waker>,
}

struct FeedTask {
    progress_asked: Arc<Notify>,
    _running: OwnedTask,
}

impl Relay {
    pub fn new(limits: Limits) -> Self {
        Self { hub: Hub::new(limits), feeds: BTreeMap::new(), idle: BTreeMap::new() }
    }
}

/// A client's stream in the hub, which is closed when this is dropped.
struct Attached<R: Runtime>(Proxy<R>, StreamId);

impl<R: Runtime> Drop for Attached<R> {
    fn drop(&mut self) {
        self.0.with_relay(|relay| {
            relay.idle.remove(&self.1);
            relay.hub.close(self.1);
        });
    }
}

impl<R: Runtime> Proxy<R> {
    fn with_relay<T>(&self, action: impl FnOnce(&mut Relay) -> T) -> T {
        let relay = &mut *self.shared.relay.lock();
        let outcome = action(relay);
        for effect in relay.hub.take_effects() {
            match effect {
                Effect::Open(id) => _ = relay.feeds.insert(id, self.start_feed(id, None)),
                Effect::Close(id) => _ = relay.feeds.remove(&id),
                Effect::AskProgress(id) => _ = relay.feeds.get(&id).inspect(|feed| feed.progress_asked.notify_one()),
                Effect::Wake(id) => relay.idle.remove(&id).into_iter().for_each(Waker::wake),
            }
        }
        outcome
    }

    fn with_hub<T>(&self, action: impl FnOnce(&mut Hub) -> T) -> T {
        self.with_relay(|relay| action(&mut relay.hub))
    }

    /// Serves one client's Watch stream. A response may be yielded in several pieces.
    pub fn watch(
        &self,
        head: CallMetadata,
        requests: BoxStream<'static, Bytes>,
    ) -> BoxStream<'static, Result<ResponsePiece, Failure>> {
        let attached = Attached(self.clone(), self.with_hub(|hub| hub.open(head.needs_leader)));
        // A client that has finished sending still gets its events.
        let mut reading = self.clone().read_requests(attached.1, head, requests).boxed().fuse();
        let responses = stream::poll_fn(move |context| {
            let Attached(proxy, id) = &attached;
            let _ = reading.poll_unpin(context);
            let response = proxy.with_relay(|relay| {
                let response = relay.hub.poll(*id);
                if response.is_none() {
                    relay.idle.insert(*id, context.waker().clone());
                }
                response
            });
            response.map_or(Poll::Pending, |response| Poll::Ready(Some(response)))
        });
        self.until_stopped(responses.map(|response| Ok(response?)).boxed())
    }

    /// Handles a stream's requests one at a time, since clients match created watches to requests by their order.
    async fn read_requests(self, id: StreamId, head: CallMetadata, mut requests: BoxStream<'static, Bytes>) {
        let mut was_admitted = false;
        while let Some(request) = requests.next().await {
            // No waker is needed: a full outbox has responses to send, so this is polled again.
            poll_fn(|_| if self.with_hub(|hub| hub.has_room(id)) { Poll::Ready(()) } else { Poll::Pending }).await;
            match WatchRequest::decode(request).map(|request| request.request_union) {
                Ok(Some(RequestUnion::CreateRequest(create))) => {
                    self.create(id, &head, create, &mut was_admitted).await
                }
                Ok(Some(RequestUnion::CancelRequest(cancel))) => {
                    self.with_hub(|hub| hub.handle_cancel(id, cancel.watch_id))
                }
                Ok(Some(RequestUnion::ProgressRequest(_))) => self.with_hub(|hub| hub.handle_progress_request(id)),
                Ok(None) => {}
                Err(_) => {
                    return self.with_hub(|hub| hub.end(id, ApiError::Invalid("the proxy cannot read the message")));
                }
            }
        }
    }

    async fn create(&self, id: StreamId, head: &CallMetadata, mut create: WatchCreateRequest, was_admitted: &mut bool) {
        self.shared.config.rewrite.watch(&mut create);
        let shareable = WatchCreateRequest { watch_id: 0, fragment: true, progress_notify: true, ..create.clone() };
        let mut backoff = Backoff::default();
        let session = loop {
            backoff.wait::<R>().await;
            match Session::open_once(&self.client, head.token.clone(), &shareable).await {
                Ok(session) => break session,
                // A stream cannot change its token, so end it and let the client open a new one.
                Err(error) if *was_admitted && Failure::from(error.clone()).verdict() == FailureKind::LogIn => {
                    return self.with_hub(|hub| hub.end(id, STALE_TOKEN));
                }
                Err(Error::Refused { code, message }) => {
                    return self.with_hub(|hub| hub.refuse(id, cancel_reason(code, message)));
                }
                Err(error) if head.needs_leader && has_met_no_leader(&error) => {
                    return self.with_hub(|hub| hub.end(id, ApiError::NoLeader));
                }
                Err(error) => debug!("{error}"),
            }
        };
        *was_admitted = true;
        self.with_relay(|relay| {
            if let Some(feed) = relay.hub.handle_created(id, head.token.clone(), &create, session.header) {
                relay.feeds.insert(feed, self.start_feed(feed, Some((session, backoff))));
            }
        });
    }

    fn start_feed(&self, id: FeedId, opened: Option<(Session<R>, Backoff)>) -> FeedTask {
        let (proxy, progress_asked) = (self.clone(), Arc::<Notify>::default());
        let (asked, (session, mut backoff)) = (
            progress_asked.clone(),
            opened.map_or((None, Backoff::default()), |(session, backoff)| (Some(session), backoff)),
        );
        let running = OwnedTask::spawn::<R>(async move {
            if let Some(session) = session {
                proxy.follow(id, session, &asked).await;
            }
            loop {
                backoff.wait::<R>().await;
                if let Some(session) = proxy.reopen(id).await {
                    proxy.follow(id, session, &asked).await;
                }
            }
        });
        FeedTask { progress_asked, _running: running }
    }

    async fn reopen(&self, id: FeedId) -> Option<Session<R>> {
        let (token, create) = self.with_hub(|hub| hub.request_for(id))?;
        let opened = Session::open_once(&self.client, token, &create).await.map_err(Failure::from);
        self.with_hub(|hub| match &opened {
            Ok(session) => hub.handle_opened(id, session.header),
            Err(failure) if failure.verdict() == FailureKind::LogIn => hub.handle_stale_token(id),
            Err(Failure::Status { code, message }) => hub.handle_refusal(id, &cancel_reason(*code, message.clone())),
            Err(failure) if has_met_no_leader(failure) => hub.handle_outage(id),
            Err(failure) => debug!("{failure}"),
        });
        opened.ok()
    }

    async fn follow(&self, id: FeedId, mut session: Session<R>, progress_asked: &Notify) {
        loop {
            // Check for a progress request first, or a busy feed would never get to it.
            progress_asked.notified().now_or_never().inspect(|()| session.ask_progress());
            match unless(progress_asked.notified(), session.next()).await {
                None => session.ask_progress(),
                Some(Ok(mut response)) => {
                    self.shared.config.rewrite.events(&mut response);
                    if !self.with_hub(|hub| hub.handle_response(id, response)) {
                        return self.with_hub(|hub| hub.handle_loss(id));
                    }
                    // Let the clients read, or a burst would park watches whose tasks have merely not run yet.
                    yield_now().await;
                }
                Some(Err(Error::Compacted { oldest })) => {
                    return self.with_hub(|hub| hub.handle_compacted(id, Revision(oldest)));
                }
                Some(Err(error)) => {
                    debug!("{error}");
                    return self.with_hub(|hub| hub.handle_loss(id));
                }
            }
        }
    }
}

/// Whether some member answered that it has no leader. A client that requires a leader gives up only then, and waits
/// for members that are merely down.
fn has_met_no_leader(server_failures: &impl ToString) -> bool {
    server_failures.to_string().contains(&ApiError::NoLeader.to_string())
}
