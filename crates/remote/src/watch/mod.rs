//! Watches: one on a single server, and one that resumes on any server without missing an event.

pub mod mirror;

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use prost::Message;
use quorate_log::url::Url;
use quorate_rt::Runtime;
use quorate_rt::task::within;
use quorate_state::error::{ApiError, Code};
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{
    ResponseHeader, WatchCreateRequest, WatchProgressRequest, WatchRequest, WatchResponse,
};
use quorate_state::watch::reason_for;
use quorate_state::{Revision, methods};
use tokio::sync::mpsc;
use tracing::info;

use crate::calls::decode;
use crate::link::{Failure, Responses};
use crate::{Backoff, Client, Error, FailureKind, RetryPolicy, Route};

/// How often progress is asked for, so that a quiet watch can resume after a compaction that did not concern it.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(15);

/// One watch on one server.
pub struct Session<R> {
    client: Client<R>,
    server: Url,
    requests: mpsc::Sender<RequestUnion>,
    responses: Responses,
    /// The header of the response that created the watch.
    pub header: ResponseHeader,
}

impl<R: Runtime> Session<R> {
    pub async fn open(client: &Client<R>, create: &WatchCreateRequest) -> Result<Self, Error> {
        client
            .attempt(RetryPolicy::Idempotent, client.settings().timeout, |route| Self::open_on(client, route, create))
            .await
    }

    /// Opens a watch, trying each server only once. It is for a caller that has its own retry loop.
    pub async fn open_once(
        client: &Client<R>,
        token: Option<Arc<str>>,
        create: &WatchCreateRequest,
    ) -> Result<Self, Error> {
        let open = |route: Route| Self::open_on(client, route.as_caller(token.clone()), create);
        client.attempt(RetryPolicy::ForOneRound, client.settings().timeout, open).await
    }

    pub fn ask_progress(&self) {
        self.requests.try_send(RequestUnion::ProgressRequest(WatchProgressRequest {})).ok();
    }

    async fn open_on(client: &Client<R>, route: Route, create: &WatchCreateRequest) -> Result<Self, Failure> {
        let (requests, mut queue) = mpsc::channel(1);
        let all = stream::iter([RequestUnion::CreateRequest(create.clone())]);
        let all = all.chain(stream::poll_fn(move |context| queue.poll_recv(context)));
        let encoded = all.map(|request| WatchRequest { request_union: Some(request) }.encode_to_vec().into());
        let mut responses = route.open(methods::WATCH.path, encoded.boxed());
        match next_response(&mut responses).await? {
            WatchResponse { canceled: true, cancel_reason, .. } => Err(refusal(&cancel_reason)),
            WatchResponse { header, .. } => {
                let header = header.unwrap_or_default();
                Ok(Self { client: client.clone(), server: route.server, requests, responses, header })
            }
        }
    }

    /// The next progress or events, in whole revisions unless fragments were asked for. An error ends the session.
    pub async fn next(&mut self) -> Result<WatchResponse, Error> {
        let failure = loop {
            match within::<R, _>(PROGRESS_INTERVAL, next_response(&mut self.responses)).await {
                None => self.ask_progress(),
                Some(Ok(WatchResponse { compact_revision: oldest @ 1.., .. })) => {
                    return Err(Error::Compacted { oldest });
                }
                // Report this as transient: if the cause persists, opening the next session fails with it.
                Some(Ok(WatchResponse { canceled: true, cancel_reason, .. })) => break refusal(&cancel_reason),
                Some(Ok(response)) => return Ok(response),
                Some(Err(failure)) => {
                    self.client.leave(&self.server);
                    break failure;
                }
            }
        };
        Err(Error::Unavailable(format!("the watch on {} is lost: {failure}", self.server)))
    }
}

async fn next_response(responses: &mut Responses) -> Result<WatchResponse, Failure> {
    decode(responses.try_next().await?.ok_or_else(|| Failure::Broken("it has ended the stream".to_owned()))?)
}

/// Recovers the gRPC status from a watch's `cancel_reason`, which carries it as text.
fn refusal(reason: &str) -> Failure {
    let message = reason.rsplit_once("desc = ").map_or(reason, |(_, message)| message).to_owned();
    let known = [ApiError::InvalidToken, ApiError::UserEmpty, ApiError::PermissionDenied];
    let code = known.into_iter().find(|known| known.to_string() == message).map(|known| known.code());
    Failure::Status { code: code.unwrap_or(Code::InvalidArgument) as i32, message }
}

/// Formats a gRPC status as a watch's `cancel_reason`. etcd's Go client relies on this wording to log in again.
pub fn cancel_reason(code: i32, message: String) -> String {
    let is_stale = Failure::Status { code, message: message.clone() }.verdict() == FailureKind::LogIn;
    match [Code::Unauthenticated, Code::PermissionDenied].into_iter().find(|&known| known as i32 == code) {
        Some(code) => reason_for(code, message),
        None if is_stale => reason_for(Code::InvalidArgument, message),
        None => message,
    }
}

/// The responses of a watch that resumes by itself.
pub type Watch = BoxStream<'static, Result<WatchResponse, Error>>;

struct Resuming<R> {
    session: Session<R>,
    /// The request with which to resume. It starts at the first revision that has not been delivered.
    create: WatchCreateRequest,
    backoff: Backoff,
}

impl<R: Runtime> Client<R> {
    /// Opens a watch, and returns it with the first revision that it covers. The watch yields only responses with
    /// events, resumes after any outage, and ends after an error.
    pub async fn watch(&self, mut create: WatchCreateRequest) -> Result<(Revision, Watch), Error> {
        let session = Session::open(self, &create).await?;
        if create.start_revision() == 0 {
            create.start_revision = (session.header.revision() + 1).0;
        }
        let (start, watch) = (create.start_revision(), Resuming { session, create, backoff: Backoff::default() });
        Ok((
            start,
            stream::try_unfold(watch, |mut watch| async move { Ok(Some((watch.next().await?, watch))) }).boxed(),
        ))
    }
}

impl<R: Runtime> Resuming<R> {
    async fn next(&mut self) -> Result<WatchResponse, Error> {
        loop {
            match self.session.next().await {
                Ok(response) => {
                    let last = response.events.last().and_then(|event| event.kv.as_ref());
                    // The header of a response with events can be ahead of them.
                    let through = last.map_or(response.header.unwrap_or_default().revision(), |kv| kv.mod_revision());
                    self.create.start_revision = self.create.start_revision().max(through + 1).0;
                    if last.is_some() {
                        return Ok(response);
                    }
                }
                Err(error) if error.is_transient() => {
                    info!("{error}; resuming");
                    self.resume().await?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn resume(&mut self) -> Result<(), Error> {
        let session = loop {
            self.backoff.wait::<R>().await;
            match Session::open_once(&self.session.client, None, &self.create).await {
                Err(error) if error.is_transient() => {}
                outcome => break outcome?,
            }
        };
        if session.header.cluster_id != self.session.header.cluster_id {
            let message = "the cluster has been restored or replaced, so its revisions are not the same".to_owned();
            return Err(Error::Refused { code: Code::FailedPrecondition as i32, message });
        }
        self.session = session;
        Ok(())
    }
}
