//! Consul's API. `quorate_state::consul::api` plans each request, and this service carries the plan out.

pub(crate) mod blocked;
mod datacenters;
mod nodes;
mod reads;
mod surroundings;
mod tokens;

use std::sync::Arc;

use bytes::Bytes;
use quorate_rt::Runtime;
use quorate_state::Store;
use quorate_state::auth::tokens::digest;
use quorate_state::command::Response;
use quorate_state::consul::api::{self, Plan, Query};
use quorate_state::consul::{Outcome, Refusal, Rights};
use quorate_state::error::ApiError;
use quorate_state::proto::consul::command::Kind;
use quorate_state::proto::consul::node::Origin;
use quorate_state::proto::consul::{Command, HttpRequest, HttpResponse, Node};
use quorate_state::proto::store::Identity;
use quorate_state::proto::store::command::Action;

use self::surroundings::Place;
use crate::auth::logins::Logins;
use crate::datacenters::Datacenters;
use crate::member::proposer::Proposer;
use crate::member::{Caller, Member, Requester};

/// Serves Consul's API, on the member's own port and for agents.
#[derive(Clone)]
pub struct ConsulService<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) logins: Arc<Logins<R>>,
    pub(crate) proposer: Arc<Proposer<R>>,
    pub(crate) datacenters: Datacenters<R>,
    /// Whether the member has the port, and so reports as a node.
    pub(crate) is_a_node: bool,
    pub(crate) response_bytes_max: usize,
}

/// Whose rights a request has: those of the token with this digest, or those of `caller` if the digest is empty.
struct Credentials {
    token_digest: Bytes,
    caller: Identity,
}

impl Credentials {
    fn of(caller: Identity) -> Self {
        Self { token_digest: Bytes::new(), caller }
    }

    /// A request without a token has the digest of the empty text, which no token has.
    fn of_token(request: &HttpRequest, query: &Query) -> Self {
        let token = if request.token.is_empty() { query.get("token").unwrap_or_default() } else { &request.token };
        Self { token_digest: Bytes::copy_from_slice(&digest(token)), caller: Identity::member() }
    }

    fn rights(&self, store: &Store) -> Result<Rights, Refusal> {
        store.consul().view().rights(store.auth(), &self.token_digest, &self.caller)
    }
}

/// Consul's clients expect a quick refusal from a member that has no leader.
const NEEDING_LEADER: Caller = Caller { needs_leader: true, token: None, common_name: None, connection: None };

impl<R: Runtime> ConsulService<R> {
    /// Answers a request that came to this member's own port.
    pub async fn call_on_port(&self, request: HttpRequest) -> HttpResponse {
        self.answer(&request, None, None).await.unwrap_or_else(HttpResponse::from)
    }

    /// Answers a request that came over gRPC. It fails only if the gRPC caller may not make it.
    pub async fn call(&self, caller: &Caller, mut request: HttpRequest) -> Result<HttpResponse, ApiError> {
        let identity = self.logins.admit_and_identify(caller).await?.identity;
        let agent = request.agent.take().map(|node| Node { origin: Origin::Agent.into(), ..node });
        if agent.is_some() || request.as_caller {
            self.check_caller(&identity, agent.as_ref().map(|node| node.name.as_str())).await?;
        }
        let identity = request.as_caller.then_some(identity);
        Ok(self.answer(&request, agent, identity).await.unwrap_or_else(HttpResponse::from))
    }

    async fn answer(
        &self,
        request: &HttpRequest,
        agent: Option<Node>,
        caller: Option<Identity>,
    ) -> Result<HttpResponse, Refusal> {
        let query = api::query_of(request)?;
        let credentials = caller.map_or_else(|| Credentials::of_token(request, &query), Credentials::of);
        let is_for_keys = request.path.starts_with("/v1/kv/") || request.path == "/v1/txn";
        if !is_for_keys {
            self.screen(|store| credentials.rights(store).map(drop)).await?;
            Box::pin(self.ensure_reported(agent.as_ref())).await?;
        }
        let place = Place::new(self, agent, &query);
        let place = if is_for_keys && place.is_local() {
            place
        } else {
            Box::pin(self.reach(place, request, &credentials)).await?
        };
        match api::plan(request, &query, &place)? {
            Plan::Answer(response) => Ok(response),
            Plan::Read { scope, has_index, render } => {
                let read = reads::Read {
                    scope,
                    render,
                    is_linked: place.is_linked,
                    allows_stale: query.allows_stale()?,
                    blocking: query.blocking()?.filter(|_| has_index),
                };
                let response = self.read(read, &credentials).await?;
                Ok(HttpResponse { index: if has_index { response.index } else { 0 }, ..response })
            }
            Plan::Write(command, respond) => {
                self.member.admit(&NEEDING_LEADER)?;
                self.screen(|store| store.consul().view().check_rights(&command, &credentials.rights(store)?)).await?;
                respond(self.propose(*command, credentials).await??)
            }
        }
    }

    /// Runs a check of rights if auth is on. It catches up before it refuses, since the right may have been granted
    /// through a member that is ahead of this one.
    async fn screen<E: From<ApiError>>(&self, check: impl Fn(&Store) -> Result<(), E>) -> Result<(), E> {
        let is_ready = self.member.engine().status().borrow().ready;
        if !is_ready {
            self.member.admit(&NEEDING_LEADER)?;
            self.member.catch_up(true).await?;
        }
        if !self.member.summary().logins.are_required() || self.member.read(|store| Ok(check(store).is_ok())).await? {
            return Ok(());
        }
        self.member.admit(&NEEDING_LEADER)?;
        self.member.catch_up(false).await?;
        self.member.read(|store| Ok(check(store))).await?
    }

    /// Checks that a gRPC caller is logged in, and that it may act as the agent of `host` if one is named.
    async fn check_caller(&self, identity: &Identity, host: Option<&str>) -> Result<(), ApiError> {
        self.screen(|store| {
            store.access(identity)?;
            let rights = Credentials::of(identity.clone()).rights(store)?;
            host.is_none_or(|host| rights.to_be_agent(host)).then_some(()).ok_or(ApiError::PermissionDenied)
        })
        .await
    }

    async fn propose(&self, kind: Kind, credentials: Credentials) -> Result<Result<Outcome, Refusal>, ApiError> {
        let Credentials { token_digest, caller: identity } = credentials;
        let action = Action::Consul(Box::new(Command { kind: Some(kind), token_digest }));
        match self.proposer.propose_for(Requester { identity, connection: None }, action).await? {
            Response::Consul(outcome) => Ok(outcome),
            _ => unreachable!("the store answers each action in kind"),
        }
    }
}
