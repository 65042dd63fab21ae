//! Picks a server, logs in, and tries again where that is safe.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use prost::Message;
use quorate_log::url::Url;
use quorate_rt::Runtime;
use quorate_rt::task::{unless, within};
use quorate_state::error::ApiError;
use quorate_state::methods;
use quorate_state::methods::Method;
use quorate_state::proto::etcd::MemberListRequest;
use quorate_state::random::RandomSource;

use crate::link::{CallMetadata, Failure, Link, Responses};
use crate::{Client, Error, FailureKind};

const ROUND_PAUSE: Duration = Duration::from_millis(50);
const ROUND_PAUSE_MAX: Duration = Duration::from_millis(500);
/// How many times one call logs in again. A token that is refused more often than this has not merely expired.
const LOGINS_MAX: usize = 3;

/// When a failed call may be retried.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RetryPolicy {
    /// Retry after any transient failure, since the call is idempotent.
    Idempotent,
    OnlyIfNotApplied,
    /// Like `Idempotent`, but try each server only once.
    ForOneRound,
}

/// The server and the auth token for one attempt at a call.
#[derive(Clone)]
pub struct Route {
    link: Arc<dyn Link>,
    pub server: Url,
    pub token: Option<Arc<str>>,
    pub needs_leader: bool,
}

pub fn decode<M: Message + Default>(bytes: Bytes) -> Result<M, Failure> {
    M::decode(bytes).map_err(|error| Failure::Broken(format!("its answer cannot be read: {error}")))
}

impl Route {
    /// Uses the caller's auth token, or keeps the client's own if `token` is `None`.
    pub fn as_caller(self, token: Option<Arc<str>>) -> Self {
        Self { token: token.or(self.token), ..self }
    }

    pub fn to(self, server: Url) -> Self {
        Self { server, needs_leader: false, ..self }
    }

    pub fn open(&self, path: &'static str, requests: BoxStream<'static, Bytes>) -> Responses {
        self.link.call(
            &self.server,
            CallMetadata { path, token: self.token.clone(), needs_leader: self.needs_leader },
            requests,
        )
    }

    pub async fn call<In, Out: Message + Default>(
        &self,
        method: &Method<In, Out>,
        request: Bytes,
    ) -> Result<Out, Failure> {
        let responses: Vec<_> = self.open(method.path, stream::iter([request]).boxed()).take(2).try_collect().await?;
        match <[Bytes; 1]>::try_from(responses) {
            Ok([response]) => decode(response),
            Err(_) => Err(Failure::Broken("it did not send one response".to_owned())),
        }
    }
}

impl<R: Runtime> Client<R> {
    pub async fn read<In: Message, Out: Message + Default>(
        &self,
        method: Method<In, Out>,
        request: In,
    ) -> Result<Out, Error> {
        self.call(RetryPolicy::Idempotent, self.settings().timeout, method, request).await
    }

    pub async fn write<In: Message, Out: Message + Default>(
        &self,
        method: Method<In, Out>,
        request: In,
    ) -> Result<Out, Error> {
        self.call(RetryPolicy::OnlyIfNotApplied, self.settings().timeout, method, request).await
    }

    pub async fn call<In: Message, Out: Message + Default>(
        &self,
        repeat: RetryPolicy,
        timeout: Duration,
        method: Method<In, Out>,
        request: In,
    ) -> Result<Out, Error> {
        let (method, request) = (&method, &Bytes::from(request.encode_to_vec()));
        self.attempt(repeat, timeout, |route| async move { route.call(method, request.clone()).await }).await
    }

    /// Resolves once some server has answered, and has accepted the login.
    pub async fn reach(&self) -> Result<(), Error> {
        self.route().await.map(drop)
    }

    /// A route to a server that answers, for a call that cannot use the usual retries.
    pub async fn route(&self) -> Result<Route, Error> {
        self.attempt(RetryPolicy::Idempotent, self.settings().timeout, |route| async { Ok(route) }).await
    }

    /// Logs in to `server` without the initial MemberList call, which a member without a quorum may not answer.
    pub(crate) async fn route_to(&self, server: &Url) -> Result<Route, Failure> {
        let route = self.anonymous_route(server);
        Ok(Route { token: self.log_in(&route).await?, ..route })
    }

    /// A route to `server` with the last login, which waits neither for other calls nor for a leader.
    pub(crate) async fn route_at_once(&self, server: &Url) -> Result<Route, Failure> {
        let token = self.0.state.lock().token.clone().flatten();
        let route = Route { token, ..self.anonymous_route(server) };
        self.refresh_members(&route).await.map(|()| route)
    }

    pub(crate) fn anonymous_route(&self, server: &Url) -> Route {
        Route { link: self.0.link.clone(), server: server.clone(), token: None, needs_leader: false }
    }

    pub async fn attempt<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        repeat: RetryPolicy,
        timeout: Duration,
        mut call: impl FnMut(Route) -> F,
    ) -> Result<T, Error> {
        let deadline = R::now().saturating_add(timeout);
        let (mut server_failures, mut round, mut logins) = (BTreeMap::<String, Failure>::new(), 1, 0);
        let mut untried = self.servers().len();
        while R::now() < deadline {
            let server = self.0.state.lock().known_servers.order()[0].clone();
            let time_limit =
                self.settings().greeting_timeout.saturating_mul(round).min(deadline.saturating_sub(R::now()));
            let entered = within::<R, _>(time_limit, self.enter(&server, round == 1)).await;
            let (failure, route) = match entered.unwrap_or_else(|| Err(silence())) {
                Err(failure) => (failure, None),
                Ok(route) => match unless(R::sleep_until(deadline), call(route.clone())).await {
                    Some(Ok(answer)) => return Ok(answer),
                    outcome => (outcome.and_then(Result::err).unwrap_or_else(silence), Some(route)),
                },
            };
            match (failure.verdict(), route, failure) {
                (FailureKind::LogIn, Some(route), _) if self.settings().login.is_some() && logins < LOGINS_MAX => {
                    self.0.state.lock().token.take_if(|token| *token == route.token);
                    logins += 1;
                    continue;
                }
                (FailureKind::Refused | FailureKind::LogIn, _, Failure::Status { code, message }) => {
                    return Err(Error::Refused { code, message });
                }
                (FailureKind::InDoubt, Some(_), failure) if repeat == RetryPolicy::OnlyIfNotApplied => {
                    self.leave(&server);
                    return Err(Error::OutcomeUnknown(format!("{server}: {failure}")));
                }
                (_, _, failure) => _ = server_failures.insert(server.to_string(), failure),
            }
            self.leave(&server);
            untried -= 1;
            if untried == 0 {
                // If no server has ever been reached, the endpoints are probably wrong,
                // and retrying would only hide that.
                let is_closed = |failure: &Failure| matches!(failure, Failure::NotSent(_));
                let is_hopeless = !self.0.state.lock().has_reached_any && server_failures.values().all(is_closed);
                if is_hopeless || repeat == RetryPolicy::ForOneRound {
                    break;
                }
                let pause = ROUND_PAUSE.saturating_mul(round).min(ROUND_PAUSE_MAX);
                R::sleep_until(deadline.min(R::now() + pause + R::random.up_to(pause))).await;
                (untried, round) = (self.servers().len(), round + 1);
            }
        }
        let server_failures: Vec<_> =
            server_failures.iter().map(|(server, failure)| format!("{server}: {failure}")).collect();
        Err(Error::Unavailable(format!(
            "cannot reach {}",
            if server_failures.is_empty() { "a server in no time".to_owned() } else { server_failures.join(", ") }
        )))
    }

    /// Marks `server` as failed, so that later calls go to the next one.
    pub fn leave(&self, server: &Url) {
        let mut state = self.0.state.lock();
        state.known_servers.handle_failure(server);
        state.greeted.take_if(|(greeted, _)| greeted == server);
    }

    /// Logs in, and greets `server` with a MemberList call, so that a dead server gets no write whose outcome would be
    /// unknown. After the first round a leaderless member will do, since it can answer some calls that a proxy
    /// forwards.
    async fn enter(&self, server: &Url, prefers_leader: bool) -> Result<Route, Failure> {
        let _turn = self.0.login_lock.lock().await;
        let mut route = Route { link: self.0.link.clone(), server: server.clone(), token: None, needs_leader: true };
        let known = self.0.state.lock().token.clone();
        route.token = match known {
            Some(token) => token,
            None => self.log_in(&route).await?,
        };
        let is_fresh =
            |(greeted, at): &(Url, Duration)| greeted == server && R::now() < *at + self.settings().greeting_interval;
        if !self.0.state.lock().greeted.as_ref().is_some_and(is_fresh) {
            route.needs_leader = prefers_leader;
            let mut greeted = self.refresh_members(&route).await;
            if greeted.as_ref().is_err_and(|failure| failure.verdict() == FailureKind::LogIn) {
                route.token = self.log_in(&route).await?;
                greeted = self.refresh_members(&route).await;
            }
            // A user who may not list the members may still have other permissions.
            greeted.or_else(|failure| match failure.verdict() {
                FailureKind::Refused | FailureKind::LogIn => Ok(()),
                _ => Err(failure),
            })?;
            let mut state = self.0.state.lock();
            (state.greeted, state.has_reached_any) = (Some((server.clone(), R::now())), true);
        }
        Ok(Route { needs_leader: true, ..route })
    }

    async fn refresh_members(&self, route: &Route) -> Result<(), Failure> {
        let request = MemberListRequest { linearizable: false }.encode_to_vec();
        let members = route.call(&methods::MEMBER_LIST, request.into()).await?;
        if self.settings().learns_members && !self.0.state.lock().known_servers.handle_members(&route.server, &members)
        {
            return Err(Failure::NotSent("it belongs to another cluster".to_owned()));
        }
        Ok(())
    }

    /// Logs in, and stores the token. As with etcd's client, a server that has auth off is used without a login.
    async fn log_in(&self, route: &Route) -> Result<Option<Arc<str>>, Failure> {
        let Some(login) = &self.settings().login else { return Ok(None) };
        let anonymous = Route { token: None, ..route.clone() };
        let token = match anonymous.call(&methods::AUTHENTICATE, login.encode_to_vec().into()).await {
            Ok(response) => Some(response.token.into()),
            Err(Failure::Status { message, .. }) if message == ApiError::AuthNotEnabled.to_string() => None,
            Err(failure) => return Err(failure),
        };
        self.0.state.lock().token = Some(token.clone());
        Ok(token)
    }
}

fn silence() -> Failure {
    Failure::Broken("no answer in time".to_owned())
}
