//! Relays instances' logs from agents to clients. A piece is fetched only when its reader is ready, so none piles up.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use futures_util::future::{Either, select};
use futures_util::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use quorate_rt::Runtime;
use quorate_rt::task::{unless, within};
use quorate_state::auth::Right;
use quorate_state::error::ApiError;
use quorate_state::keys::requests::one_key;
use quorate_state::proto::own::{LogOrder, LogPiece, LogsRequest, LogsResponse};
use quorate_state::services::keys;
use quorate_state::services::keys::HOSTS;
use tokio::sync::{mpsc, oneshot};

use super::{POLL_INTERVAL, Services, next_poll_time};
use crate::member::{Caller, Requester};

const AGENT_TIMEOUT: Duration = Duration::from_secs(5);
const ORDERS_WAITING_MAX: usize = 16;
/// The most (instance, host) pairs that are tried to find the logs of instances that have no placement.
const GUESSES_MAX: usize = 1024;

type LogFetch = (LogOrder, oneshot::Sender<LogPiece>);

/// The log streams that agents have opened to this member, by host. If a host has several, the latest is used.
#[derive(Default)]
pub struct Agents(Mutex<BTreeMap<String, Vec<mpsc::Sender<LogFetch>>>>);

struct AgentStream<R: Runtime, S> {
    service: Services<R>,
    host: String,
    pieces: S,
    fetches: mpsc::Receiver<LogFetch>,
    asker: Option<oneshot::Sender<LogPiece>>,
}

impl<R: Runtime, S> Drop for AgentStream<R, S> {
    fn drop(&mut self) {
        self.fetches.close();
        let mut agents = self.service.agents.0.lock();
        let streams = agents.entry(self.host.clone()).or_default();
        streams.retain(|stream| !stream.is_closed());
        if streams.is_empty() {
            agents.remove(&self.host);
        }
    }
}

impl<R: Runtime, S: Stream<Item = LogPiece> + Unpin> AgentStream<R, S> {
    /// Passes on the answer to the last order, and waits for the next order. Returns `None` once the agent has left.
    async fn next_order(&mut self) -> Option<LogOrder> {
        if let Some(asker) = self.asker.take() {
            asker.send(self.pieces.next().await?).ok();
        }
        let (order, asker) = unless(self.pieces.next(), self.fetches.recv()).await??;
        self.asker = Some(asker);
        Some(order)
    }
}

/// Where a log is kept: an instance's id and a host's name.
type Source = (u32, String);

struct Reader<R: Runtime> {
    service: Services<R>,
    requester: Requester,
    request: LogsRequest,
    /// For each source, the offset to continue from, and whether the client has been told that it is unreachable.
    cursors: BTreeMap<Source, (u64, bool)>,
    /// The sources left to read in this round, each with whether the instance is known to be on that host.
    round: VecDeque<(Source, bool)>,
    next_round: Duration,
}

impl<R: Runtime> Services<R> {
    pub async fn serve_agent<S: Stream<Item = LogPiece> + Send + Unpin + 'static>(
        &self,
        caller: &Caller,
        pieces: S,
    ) -> Result<impl Stream<Item = Result<LogOrder, ApiError>> + Send + use<R, S>, ApiError> {
        let (service, requester, mut pieces) = (self.clone(), self.logins.admit_and_identify(caller).await?, pieces);
        let host = within::<R, _>(AGENT_TIMEOUT, pieces.next()).await.flatten().unwrap_or_default().host;
        self.view_for(&requester, Right::Write, &[one_key(keys::named(HOSTS, &host))]).await?;
        let (sender, fetches) = mpsc::channel(ORDERS_WAITING_MAX);
        self.agents.0.lock().entry(host.clone()).or_default().push(sender);
        let agent_stream = AgentStream { service, host, pieces, fetches, asker: None };
        let orders = stream::unfold(agent_stream, |mut agent_stream| async move {
            Some((Ok(agent_stream.next_order().await?), agent_stream))
        });
        Ok(self.until_stream_end(caller, stream::iter([Ok(LogOrder::default())]).chain(orders)))
    }

    pub async fn service_logs(
        &self,
        caller: &Caller,
        request: LogsRequest,
    ) -> Result<impl Stream<Item = Result<LogsResponse, ApiError>> + Send + use<R>, ApiError> {
        let (service, requester, (cursors, round, next_round)) =
            (self.clone(), self.logins.admit_and_identify(caller).await?, Default::default());
        let mut reader = Reader { service, requester, request, cursors, round, next_round };
        reader.begin_round().await?;
        let pieces =
            stream::try_unfold(
                reader,
                |mut reader| async move { Ok(reader.next().await?.map(|piece| (piece, reader))) },
            );
        Ok(self.until_stream_end(caller, pieces))
    }

    fn until_stream_end<T: Send + 'static>(
        &self,
        caller: &Caller,
        items: impl Stream<Item = Result<T, ApiError>> + Send + 'static,
    ) -> stream::BoxStream<'static, Result<T, ApiError>> {
        let next = |(mut items, mut end): (stream::BoxStream<'static, _>, std::pin::Pin<Box<_>>)| async move {
            let item: Option<Result<T, ApiError>> = match select(&mut end, items.next()).await {
                Either::Left((reason, _)) => return Err(reason),
                Either::Right((item, _)) => item,
            };
            Ok(item.transpose()?.map(|item| (item, (items, end))))
        };
        stream::try_unfold((items.boxed(), Box::pin(self.member.stream_end(caller))), next).boxed()
    }
}

impl<R: Runtime> Reader<R> {
    /// Lists the sources to read in the next round. The client's permission is checked again each time.
    async fn begin_round(&mut self) -> Result<(), ApiError> {
        let (began, LogsRequest { name, instance, .. }) = (R::now(), &self.request);
        let (_, service) = self.service.service_as(&self.requester, name).await?;
        let placed = service
            .instances
            .into_iter()
            .filter(|each| !each.host.is_empty() && instance.is_none_or(|id| id == each.id));
        self.round = placed.map(|each| ((each.id, each.host), true)).collect();
        if self.round.is_empty() {
            let (ids, agents) =
                (instance.map_or(0..=service.wanted.saturating_sub(1), |id| id..=id), self.service.agents.0.lock());
            let guesses =
                ids.take(GUESSES_MAX).flat_map(|id| agents.keys().map(move |host| ((id, host.clone()), false)));
            self.round = guesses.take(GUESSES_MAX).collect();
        }
        self.next_round = next_poll_time::<R>(began);
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<LogsResponse>, ApiError> {
        loop {
            let Some((source, is_there)) = self.round.pop_front() else {
                if !self.request.follow {
                    return Ok(None);
                }
                R::sleep_until(self.next_round).await;
                self.begin_round().await?;
                continue;
            };
            let (start, was_told) = self.cursors.get(&source).copied().unwrap_or_default();
            let piece =
                within::<R, _>(AGENT_TIMEOUT, self.fetch(&source, start, is_there && !was_told)).await.flatten();
            let response = LogsResponse { instance: source.0, host: source.1.clone(), ..LogsResponse::default() };
            match piece {
                Some(piece) if piece.bytes.is_empty() => {}
                Some(LogPiece { bytes, end, has_more, .. }) => {
                    self.cursors.insert(source.clone(), (end, false));
                    self.round.extend(has_more.then_some((source, is_there)));
                    return Ok(Some(LogsResponse { text: String::from_utf8_lossy(&bytes).into_owned(), ..response }));
                }
                None if was_told || !is_there => {}
                None => {
                    self.cursors.insert(source, (start, true));
                    return Ok(Some(LogsResponse {
                        problem: "its agent does not answer this member".to_owned(),
                        ..response
                    }));
                }
            }
        }
    }

    async fn fetch(&self, (instance, host): &Source, start: u64, is_expected: bool) -> Option<LogPiece> {
        let find = || self.service.agents.0.lock().get(host)?.last().cloned();
        // Wait for the stream, since an agent that has just started opens it shortly.
        while is_expected && find().is_none() {
            R::sleep(POLL_INTERVAL).await;
        }
        let agent = find()?;
        let (asker, answer) = oneshot::channel();
        agent.send((LogOrder { service: self.request.name.clone(), instance: *instance, start }, asker)).await.ok()?;
        answer.await.ok()
    }
}
