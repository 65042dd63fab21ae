//! The sending end of a link: streams this cluster's registry to a linked one.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use quorate_rt::Runtime;
use quorate_rt::task::{unless, within};
use quorate_state::datacenters::export::Export;
use quorate_state::datacenters::links;
use quorate_state::discovery::registry::PREFIX;
use quorate_state::error::ApiError;
use quorate_state::keys::View;
use quorate_state::keys::requests::with_prefix;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{RangeRequest, WatchCreateRequest, WatchProgressRequest, WatchRequest, WatchResponse};
use quorate_state::proto::own::{ClusterDescription, FollowRequest, FollowResponse, LinkLogin};
use tokio::sync::mpsc;

use super::Datacenters;
use super::transport::SILENCE_MAX;
use crate::member::{Caller, INLINE_KEYS_MAX, Requester};

/// How long a stream lasts without a request. The login is checked at each, so it outlives its link by no more.
const IDLE_MAX: Duration = Duration::from_secs(30);
const IDLE: ApiError = ApiError::Unavailable("the linked cluster has sent no request in time");

struct Feed<R: Runtime> {
    service: Datacenters<R>,
    login: LinkLogin,
    description: ClusterDescription,
    export: Export,
    requests: BoxStream<'static, FollowRequest>,
    /// When the last request arrived.
    asked_at: Duration,
    owes_confirmation: bool,
    /// The keys that are being listed, and where the next page starts.
    listing: Option<(View, Bytes)>,
    watch_requests: mpsc::UnboundedSender<RequestUnion>,
    watch: BoxStream<'static, Result<WatchResponse, ApiError>>,
    unsent: VecDeque<FollowResponse>,
}

impl<R: Runtime> Datacenters<R> {
    /// Serves a linked cluster. Only the link's own login opens this call, whether auth is on or not.
    pub async fn follow<S: Stream<Item = FollowRequest> + Send + 'static>(
        &self,
        caller: &Caller,
        requests: S,
    ) -> Result<BoxStream<'static, Result<FollowResponse, ApiError>>, ApiError> {
        self.member.admit(caller)?;
        let mut requests = requests.boxed();
        let login = within::<R, _>(SILENCE_MAX, requests.next()).await.flatten().ok_or(IDLE)?.login.unwrap_or_default();
        let asked_at = R::now();
        let view = self.current_view_for(&login).await?;
        let description = self.description();
        let export = Export::new(description.datacenters.clone(), &self.member.verdict(links::all(&view))?);

        let RangeRequest { key, range_end, .. } = with_prefix(PREFIX);
        let create = WatchCreateRequest { key, range_end, start_revision: view.revision().0 + 1, ..Default::default() };
        let (watch_requests, mut queued) = mpsc::unbounded_channel();
        let later = stream::poll_fn(move |context| queued.poll_recv(context));
        let all = stream::iter([RequestUnion::CreateRequest(create)]).chain(later);
        let all = all.map(|request| WatchRequest { request_union: Some(request) });
        let feed = Feed {
            watch: self.watches.watch_as(caller, Requester::member(), all).await?.boxed(),
            unsent: [FollowResponse { cluster: Some(description.clone()), more: true, ..Default::default() }].into(),
            service: self.clone(),
            listing: Some((view, PREFIX.into())),
            owes_confirmation: true,
            login,
            description,
            export,
            requests,
            asked_at,
            watch_requests,
        };
        let responses = stream::try_unfold(feed, |mut feed| async move { Ok(Some((feed.next().await?, feed))) });
        Ok(responses.boxed())
    }

    /// Returns a view with every acknowledged write, if `login` is that of a link in it.
    async fn current_view_for(&self, login: &LinkLogin) -> Result<View, ApiError> {
        self.member.catch_up(false).await?;
        self.member.read_data(|store| links::authenticate(store.view(), login).map(|_| store.view().clone())).await
    }
}

impl<R: Runtime> Feed<R> {
    async fn next(&mut self) -> Result<FollowResponse, ApiError> {
        loop {
            if let Some(response) = self.unsent.pop_front() {
                return Ok(response);
            } else if let Some((view, start)) = self.listing.take() {
                self.list_page(view, start).await?;
            } else {
                self.wait_for_news().await?;
            }
        }
    }

    async fn list_page(&mut self, view: View, start: Bytes) -> Result<(), ApiError> {
        let request = RangeRequest { key: start, limit: INLINE_KEYS_MAX as i64, ..with_prefix(PREFIX) };
        let reading = self.service.member.run_bulk_read(move || view.range(&request).map(|page| (page, view)));
        let (page, view) = reading.await?;
        let next = page.kvs.last().filter(|_| page.more).map(|last| [&last.key[..], &[0]].concat());
        self.unsent
            .extend(self.export.responses(page.kvs).into_iter().map(|piece| FollowResponse { more: true, ..piece }));
        match next {
            Some(next) => self.listing = Some((view, next.into())),
            None => self.confirm(),
        }
        Ok(())
    }

    /// Handles the next request, or the next response of the watch.
    async fn wait_for_news(&mut self) -> Result<(), ApiError> {
        let (mut watched, deadline) = (None, self.asked_at + IDLE_MAX);
        if R::now() >= deadline {
            return Err(IDLE);
        }
        let request =
            async { if self.owes_confirmation { std::future::pending().await } else { self.requests.next().await } };
        let news = unless(async { watched = Some(self.watch.next().await) }, request);
        if let Some(request) = unless(R::sleep_until(deadline), news).await.ok_or(IDLE)? {
            request.ok_or(IDLE)?;
            return self.handle_request().await;
        }
        match watched.flatten().ok_or(ApiError::Stopped)?? {
            response if response.canceled => return Err(ApiError::Compacted),
            response if response.created => {}
            response if response.events.is_empty() => self.confirm(),
            response => {
                self.unsent.extend(self.export.responses(response.events.into_iter().filter_map(|event| event.kv)))
            }
        }
        Ok(())
    }

    /// Catches up, and asks the watch for its progress, which it reports only after all events so far.
    async fn handle_request(&mut self) -> Result<(), ApiError> {
        (self.asked_at, self.owes_confirmation) = (R::now(), true);
        self.service.current_view_for(&self.login).await?;
        if self.service.description() != self.description {
            return Err(ApiError::Unavailable("its members have changed"));
        }
        self.watch_requests.send(RequestUnion::ProgressRequest(WatchProgressRequest {})).or(Err(ApiError::Stopped))
    }

    fn confirm(&mut self) {
        let (confirms, held) = (std::mem::take(&mut self.owes_confirmation), R::now() - self.asked_at);
        self.unsent.push_back(FollowResponse { confirms, held_micros: held.as_micros() as u64, ..Default::default() });
    }
}
