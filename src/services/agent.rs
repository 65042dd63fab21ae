//! Sets up and runs an agent on this machine.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use quorate_host::runtime::Tokio;
use quorate_remote::services::agent::{Agent, ClusterFacts, NameInUse};
use quorate_rt::Runtime;
use quorate_state::services::records::Host;
use quorate_state::services::spec::Resources;
use tracing::warn;

use super::machine::{AgentFolder, Cgroups, LocalMachine, facts};
use crate::client::{ClientBuilder, Error};

const ADDRESS_POLL_INTERVAL: Duration = Duration::from_secs(2);
pub const TTL_SECONDS_DEFAULT: u32 = 15;

pub struct AgentConfig {
    pub name: String,
    pub data_dir: PathBuf,
    /// The host's datacenter. If this or `address` is `None`, it is worked out from the cluster.
    pub datacenter: Option<String>,
    pub address: Option<IpAddr>,
    pub capacity: Resources,
    pub labels: BTreeMap<String, String>,
    pub ttl_seconds: u32,
    /// The cgroups that enforce limits, or the reason why resources are only counted.
    pub cgroups: Result<Cgroups, String>,
    pub allows_open_cluster: bool,
}

/// An agent that runs instances on this machine.
#[derive(Clone)]
pub struct LocalAgent {
    pub agent: Agent<Tokio>,
    pub client: quorate_remote::Client<Tokio>,
    /// The id of its data folder.
    pub id: String,
    pub datacenter: String,
    /// The facts for finding the host's address again, or `None` if the address was given.
    cluster_facts: Option<Arc<ClusterFacts>>,
}

fn address_in(cluster_facts: &ClusterFacts) -> IpAddr {
    facts::address_towards(&cluster_facts.servers, cluster_facts.listens_beyond_loopback)
}

impl LocalAgent {
    /// Opens the data folder and sets up the agent. It waits until the cluster can be reached.
    pub async fn prepare(config: AgentConfig, builder: ClientBuilder) -> Result<Self, Error> {
        let AgentConfig { name, data_dir, capacity, labels, ttl_seconds, cgroups, .. } = config;
        let (has_credentials, client) = (builder.has_credentials(), builder.build()?.into_remote());
        if !config.allows_open_cluster && !has_credentials {
            client.check_trust_without_credentials()?;
        }
        let unenforced = cgroups
            .as_ref()
            .err()
            .inspect(|reason| warn!("resources are counted, but not enforced: {reason}"))
            .cloned();
        let unusable = |error| Error::Invalid(format!("data folder {data_dir:?}: {error}"));
        let folder = AgentFolder::open(&data_dir, &name).map_err(unusable)?;

        let cluster_facts = client.retry_while_unavailable(|| client.cluster_facts()).await?;
        let datacenter = config.datacenter.unwrap_or_else(|| cluster_facts.datacenter_after(folder.last_datacenter()));
        let (address, key) = (config.address.unwrap_or_else(|| address_in(&cluster_facts)), folder.key());
        if !facts::has_address(address) {
            warn!(
                "{address} is not an address of this machine, so no instance can bind to QUORATE_ADDRESS; check --address"
            );
        }
        let host = Host {
            agent: folder.id.clone(),
            key: None,
            datacenter,
            address,
            capacity,
            labels,
            ttl_seconds,
            unenforced,
            refusal: None,
        };
        let machine = Arc::new(LocalMachine::new(folder, cgroups.ok()));
        let mut agent = Agent::new(client.clone(), name.into(), host.clone(), key, machine.clone());
        if !config.allows_open_cluster {
            agent = client.retry_while_unavailable(|| agent.clone().with_trust_check(has_credentials)).await?;
        }
        machine.claim_folder(&host.datacenter).map_err(unusable)?;
        Ok(Self {
            agent,
            client,
            id: host.agent.to_string(),
            datacenter: host.datacenter,
            cluster_facts: config.address.is_none().then(|| cluster_facts.into()),
        })
    }

    pub async fn run(&self) -> NameInUse {
        match select(self.agent.run().boxed(), self.follow_address().boxed()).await {
            Either::Left((displaced, _)) | Either::Right((displaced, _)) => displaced,
        }
    }

    /// Updates the host's address when the machine's changes. If the machine has no new one yet, the last stays.
    async fn follow_address(&self) -> NameInUse {
        let Some(cluster_facts) = &self.cluster_facts else { return std::future::pending().await };
        loop {
            Tokio::sleep(ADDRESS_POLL_INTERVAL).await;
            let (last, cluster_facts) = (self.agent.address(), cluster_facts.clone());
            if !facts::has_address(last) || (last.is_loopback() && cluster_facts.listens_beyond_loopback) {
                let found = Tokio::blocking(move || address_in(&cluster_facts)).await;
                self.agent.set_address(if found.is_loopback() { last } else { found });
            }
        }
    }
}
