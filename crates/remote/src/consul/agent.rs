//! An agent as a node of the catalog. It passes each request of Consul's API on to a member.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{Either, select, select_ok};
use prost::Message;
use quorate_rt::Runtime;
use quorate_rt::task::within;
use quorate_state::consul::Refusal;
use quorate_state::error::{ApiError, Code};
use quorate_state::methods::{CONSUL_CALL, CONSUL_PROBES, CONSUL_REPORT};
use quorate_state::proto::consul::http_response::Content;
use quorate_state::proto::consul::{
    CheckResult, HttpRequest, HttpResponse, Node, NodeReport, ProbesRequest, ProbesResponse,
};

use super::node::Cluster;
use crate::link::Failure;
use crate::{Client, Error, FailureKind, RetryPolicy, Route};

/// The time for a request that does not block, with all its tries. It outlasts the pings that detect a frozen member.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// A stale read asks all members once it has waited this long. Without a quorum, the usual search for a member is slow.
const STALE_READ_PATIENCE: Duration = Duration::from_millis(500);
/// A member ends a blocking query after at most ten minutes and a sixteenth.
const BLOCKING_TIMEOUT: Duration = Duration::from_secs(11 * 60);
/// A report leaves a silent member this soon, so that the next reaches another before `serfHealth` expires.
const REPORT_TIMEOUT: Duration = Duration::from_secs(3);
/// A member answers after at most 20 s.
const PROBES_TIMEOUT: Duration = Duration::from_secs(30);

/// A host's agent, as the node on whose behalf it reports and makes requests.
#[derive(Clone)]
pub struct AgentNode<R> {
    client: Client<R>,
    node: Arc<dyn Fn() -> Node + Send + Sync>,
}

impl<R: Runtime> AgentNode<R> {
    /// `node` is called for each request, since the host's address can change.
    pub fn new(client: Client<R>, node: impl Fn() -> Node + Send + Sync + 'static) -> Self {
        Self { client, node: Arc::new(node) }
    }

    /// Has a member answer the request, with the rights of the request's token and never with the agent's.
    pub async fn forward(&self, request: HttpRequest) -> HttpResponse {
        let mut request = HttpRequest { as_caller: false, agent: Some((self.node)()), ..request };
        let is_index = |parameter: &&str| parameter.starts_with("index=");
        let allows_stale =
            request.method == "GET" && request.query.split('&').any(|each| each.split('=').next() == Some("stale"));
        if request.method == "GET" && request.query.split('&').any(|parameter| is_index(&parameter)) {
            match self.block(&request).await {
                Ok(Some(response)) => return response,
                Err(error) if !allows_stale => return explain(error),
                // Another member would begin the wait afresh. A blocking query may end early, so it answers at once.
                _ => request.query = Vec::from_iter(request.query.split('&').filter(|each| !is_index(each))).join("&"),
            }
        }
        let usual = pin!(self.client.call_consul(&request, REQUEST_TIMEOUT));
        if !allows_stale {
            return usual.await.unwrap_or_else(explain);
        }
        match select(usual, pin!(self.ask_all_members_later(&request))).await {
            Either::Left((outcome, _)) => outcome.unwrap_or_else(explain),
            Either::Right((Some(response), _)) => response,
            Either::Right((None, usual)) => usual.await.unwrap_or_else(explain),
        }
    }

    /// Returns the first answer, or `None` if every member fails.
    async fn ask_all_members_later(&self, request: &HttpRequest) -> Option<HttpResponse> {
        R::sleep(STALE_READ_PATIENCE).await;
        let (servers, request) = (self.client.servers(), &Bytes::from(request.encode_to_vec()));
        let asked = servers.iter().map(|server| {
            Box::pin(async move { send(self.client.route_at_once(server).await?, request.clone()).await })
        });
        select_ok(asked).await.ok().map(|(response, _)| response)
    }

    /// Makes a blocking query of one member. Returns `None` if that fails.
    async fn block(&self, request: &HttpRequest) -> Result<Option<HttpResponse>, Error> {
        let route = self.client.attempt(RetryPolicy::Idempotent, REQUEST_TIMEOUT, |route| async { Ok(route) }).await?;
        let server = route.server.clone();
        match within::<R, _>(BLOCKING_TIMEOUT, send(route, request.encode_to_vec().into())).await {
            Some(Ok(response)) => return Ok(Some(response)),
            Some(Err(failure)) if matches!(failure.verdict(), FailureKind::LogIn | FailureKind::Refused) => {}
            _ => self.client.leave(&server),
        }
        Ok(None)
    }
}

impl<R: Runtime> Client<R> {
    /// Makes a request of Consul's API. A GET is repeated after any failure of a member, and any other request only if
    /// it cannot have taken effect.
    pub(super) async fn call_consul(&self, request: &HttpRequest, timeout: Duration) -> Result<HttpResponse, Error> {
        let policy = if request.method == "GET" { RetryPolicy::Idempotent } else { RetryPolicy::OnlyIfNotApplied };
        let request = Bytes::from(request.encode_to_vec());
        self.attempt(policy, timeout, |route| send(route, request.clone())).await
    }
}

/// Makes one try. A response that tells of the member's own trouble becomes a failure, so that another is tried.
async fn send(mut route: Route, request: Bytes) -> Result<HttpResponse, Failure> {
    // The member knows which requests need a leader.
    route.needs_leader = false;
    let response = route.call(&CONSUL_CALL, request).await?;
    let troubles = [ApiError::NoLeader, ApiError::NotForLearner, ApiError::Timeout, ApiError::Stopped];
    let is_told = |error: &ApiError| response.status == 500 && response.body == Refusal::from(error.clone()).text;
    match troubles.into_iter().find(is_told) {
        Some(error) => Err(error.into()),
        None => Ok(response),
    }
}

fn explain(error: Error) -> HttpResponse {
    let text = match error {
        // A member says so in these words when a write's outcome is unknown.
        Error::OutcomeUnknown(_) => format!("quorate: request timed out, and {error}"),
        Error::Refused { code, .. } if code == Code::PermissionDenied as i32 => {
            "quorate: the agent's own user may not write its host's key under /quorate/hosts/".to_owned()
        }
        Error::Refused { message, .. } if message == ApiError::UserEmpty.to_string() => {
            "quorate: auth is on, and the agent has no login; start it with --user".to_owned()
        }
        Error::Refused { .. } => format!("quorate: the cluster refused the agent's call: {error}"),
        _ => format!("quorate: the agent {error}"),
    };
    HttpResponse { status: 500, content: Content::Text.into(), body: text.into(), ..HttpResponse::default() }
}

impl<R: Runtime> Cluster for AgentNode<R> {
    async fn report(&self, results: Vec<CheckResult>) -> Result<(), String> {
        let report = NodeReport { node: Some((self.node)()), peer_port: 0, results };
        let outcome = self.client.call(RetryPolicy::Idempotent, REPORT_TIMEOUT, CONSUL_REPORT, report).await;
        outcome.map(drop).map_err(|error| error.to_string())
    }

    async fn probes(&self, index: u64) -> Result<ProbesResponse, String> {
        let Node { datacenter, name: node, .. } = (self.node)();
        let request = ProbesRequest { datacenter, node, index };
        let outcome = self.client.call(RetryPolicy::ForOneRound, PROBES_TIMEOUT, CONSUL_PROBES, request).await;
        outcome.map_err(|error| error.to_string())
    }
}
