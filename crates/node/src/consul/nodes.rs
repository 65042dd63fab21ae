//! What members and agents call as nodes of the catalog: they report, and ask which probes to run.

use std::time::Duration;

use quorate_rt::Runtime;
use quorate_rt::task::{unless, within};
use quorate_state::consul::Refusal;
use quorate_state::error::ApiError;
use quorate_state::proto::consul::command::Kind;
use quorate_state::proto::consul::node::Origin;
use quorate_state::proto::consul::{CheckResult, Empty, Node, NodeReport, ProbesRequest, ProbesResponse, Scope};
use quorate_state::proto::store::Identity;

use super::surroundings::own_node;
use super::{ConsulService, Credentials, NEEDING_LEADER};
use crate::member::Caller;

const PROBES_WAIT: Duration = Duration::from_secs(20);

impl<R: Runtime> ConsulService<R> {
    /// Takes an agent's report.
    pub async fn report(&self, caller: &Caller, report: NodeReport) -> Result<Empty, ApiError> {
        let identity = self.logins.admit_and_identify(caller).await?.identity;
        let node = Node { origin: Origin::Agent.into(), ..report.node.unwrap_or_default() };
        self.check_caller(&identity, Some(&node.name)).await?;
        let report = NodeReport { node: Some(node), peer_port: 0, results: report.results };
        self.propose(Kind::Report(report), Credentials::of(identity)).await??;
        Ok(Empty {})
    }

    /// Reports this member's own node.
    pub async fn report_own(&self, results: Vec<CheckResult>) -> Result<(), ApiError> {
        let (node, peer_port) = own_node(&self.member);
        let report = NodeReport { node: Some(node), peer_port: peer_port.into(), results };
        self.propose(Kind::Report(report), Credentials::of(Identity::member())).await??;
        Ok(())
    }

    /// Reports for the node that took a request, unless the catalog shows it alive. Otherwise the first requests after
    /// its start could come before its first report, and find no node.
    pub(super) async fn ensure_reported(&self, agent: Option<&Node>) -> Result<(), Refusal> {
        if (agent.is_none() && !self.is_a_node) || self.member.admit(&NEEDING_LEADER).is_err() {
            return Ok(());
        }
        let config = self.member.engine().config();
        let own = Node { datacenter: config.datacenter.clone(), name: config.name.clone(), ..Node::default() };
        if self.member.read(|store| Ok(store.consul().view().is_alive(agent.unwrap_or(&own)))).await? {
            return Ok(());
        }
        let Some(agent) = agent else { return Ok(self.report_own(Vec::new()).await?) };
        let report = NodeReport { node: Some(agent.clone()), ..NodeReport::default() };
        self.propose(Kind::Report(report), Credentials::of(Identity::member())).await?.map(drop)
    }

    /// Lists an agent's probes.
    pub async fn probes(&self, caller: &Caller, request: ProbesRequest) -> Result<ProbesResponse, ApiError> {
        let identity = self.logins.admit_and_identify(caller).await?.identity;
        self.member.catch_up(false).await?;
        self.check_caller(&identity, Some(&request.node)).await?;
        let probes = self.probes_of(&request).await?;
        // The right may have been taken away during the wait.
        self.check_caller(&identity, Some(&request.node)).await.map(|()| probes)
    }

    /// Lists this member's own probes, once its node's index exceeds `index` or some time has passed.
    pub async fn own_probes(&self, index: u64) -> Result<ProbesResponse, ApiError> {
        let config = self.member.engine().config();
        self.member.catch_up(true).await?;
        self.probes_of(&ProbesRequest { datacenter: config.datacenter.clone(), node: config.name.clone(), index }).await
    }

    async fn probes_of(
        &self,
        ProbesRequest { datacenter, node, index }: &ProbesRequest,
    ) -> Result<ProbesResponse, ApiError> {
        let scope = Scope::node(datacenter, node);
        let blocked = self.member.read_data(|store| {
            Ok((store.consul().view().index_of(&scope) <= *index).then(|| self.member.blocked_queries.add(&scope)))
        });
        if let Some(blocked) = blocked.await? {
            let blocked = blocked.or(Err(ApiError::TooManyRequests))?;
            if let Some(error) =
                unless(within::<R, _>(PROBES_WAIT, blocked.changed()), self.member.stream_end(&NEEDING_LEADER)).await
            {
                return Err(error);
            }
        }
        let view = self.member.read_data(|store| Ok(store.consul().view().clone())).await?;
        let checks = view.catalog().node(datacenter, node).into_iter().flat_map(|entry| entry.checks());
        Ok(ProbesResponse {
            index: view.index_of(&scope),
            checks: checks.filter(|check| check.probe.is_some()).cloned().collect(),
        })
    }
}
