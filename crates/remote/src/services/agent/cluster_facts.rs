//! What an agent learns from the cluster in order to choose its host's address and datacenter.

use quorate_log::membership::DEFAULT_DATACENTER;
use quorate_log::url::Url;
use quorate_rt::Runtime;
use quorate_state::cluster::known_servers::is_local;
use quorate_state::methods;
use quorate_state::proto::etcd::MemberListRequest;
use quorate_state::proto::own::MembersRequest;
use tracing::warn;

use crate::{Backoff, Client, Error};

pub struct ClusterFacts {
    /// The agent's own endpoints, followed by all the URLs that the members advertise.
    pub servers: Vec<Url>,
    /// Whether other machines can reach the cluster, and so may be given the addresses of this host's instances.
    pub listens_beyond_loopback: bool,
    /// The members' datacenters, that of the answering member first.
    datacenters: Vec<String>,
}

impl ClusterFacts {
    /// The host's datacenter: `last` if a member is still in it, so that it does not depend on which member answers.
    /// Otherwise that of the answering member.
    pub fn datacenter_after(&self, last: Option<String>) -> String {
        let kept = last.filter(|last| self.datacenters.contains(last));
        kept.or(self.datacenters.first().cloned()).unwrap_or_else(|| DEFAULT_DATACENTER.to_owned())
    }
}

impl<R: Runtime> Client<R> {
    pub async fn cluster_facts(&self) -> Result<ClusterFacts, Error> {
        let mut own = self.read(methods::MEMBERS, MembersRequest { serializable: true }).await?;
        let members = self.read(methods::MEMBER_LIST, MemberListRequest::default()).await?.members;
        let advertised = members.iter().flat_map(|member| member.client_ur_ls.iter().chain(&member.peer_ur_ls));
        let servers = Vec::from_iter(self.servers().into_iter().chain(advertised.filter_map(|url| url.parse().ok())));
        let answering = own.header.unwrap_or_default().member_id;
        own.members.sort_by_key(|member| member.id != answering);
        Ok(ClusterFacts {
            listens_beyond_loopback: own.listens_beyond_loopback || !servers.iter().all(is_local),
            servers,
            datacenters: own
                .members
                .into_iter()
                .map(|member| member.datacenter)
                .filter(|name| !name.is_empty())
                .collect(),
        })
    }

    /// Repeats `attempt` for as long as the cluster is unavailable.
    pub async fn retry_while_unavailable<T, F: Future<Output = Result<T, Error>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T, Error> {
        let (mut backoff, mut has_warned) = (Backoff::default(), false);
        loop {
            match backoff.after::<R, _>(attempt()).await {
                Err(error) if error.is_transient() && std::mem::replace(&mut has_warned, true) => {}
                Err(error) if error.is_transient() => warn!("waiting for the cluster: {error}"),
                outcome => return outcome,
            }
        }
    }
}
