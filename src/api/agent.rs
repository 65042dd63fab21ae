//! An agent on this machine.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use tracing::warn;

use super::client::{ClientBuilder, Error};
use crate::adapters::host::{Cgroups, LocalMachine, facts};
use crate::adapters::runtime::Tokio;
use crate::core::services::records::Host;
use crate::core::services::spec::Resources;
use crate::remote::agent::Agent;

pub const TTL_SECONDS_DEFAULT: u32 = 15;

pub struct AgentConfig {
    pub name: String,
    pub data_dir: PathBuf,
    /// Without these, they are those of the member that answers, and of the way to it.
    pub datacenter: Option<String>,
    pub address: Option<IpAddr>,
    pub capacity: Resources,
    pub labels: BTreeMap<String, String>,
    pub ttl_seconds: u32,
    /// Or the reason why resources are only counted.
    pub cgroups: Result<Cgroups, String>,
    pub allows_open_cluster: bool,
}

/// Waits for the cluster.
pub async fn prepare(config: AgentConfig, builder: ClientBuilder) -> Result<Agent<Tokio>, Error> {
    let AgentConfig { name, data_dir, capacity, labels, ttl_seconds, cgroups, .. } = config;
    let client = builder.clone().build()?.into_remote();
    if !config.allows_open_cluster && !builder.has_credentials() {
        client.vet_without_credentials()?;
    }
    let unenforced =
        cgroups.as_ref().err().inspect(|reason| warn!("resources are counted, but not enforced: {reason}")).cloned();
    let unroutable = |error| Error::Invalid(format!("cannot tell this host's address, so give --address: {error}"));
    let address =
        config.address.map_or_else(|| facts::address_towards(&client.servers()[0]).map_err(unroutable), Ok)?;
    let machine = LocalMachine::open(&data_dir, &name, address, cgroups.ok());
    let machine = machine.map_err(|error| Error::Invalid(format!("data folder {data_dir:?}: {error}")))?;

    let stranger = (!config.allows_open_cluster).then(|| builder.anonymous().build()).transpose()?;
    let answering = client.vet_for_agent(stranger.map(|stranger| stranger.into_remote()).as_ref()).await?;
    let (agent, datacenter) = (machine.id.clone(), config.datacenter.unwrap_or(answering));
    let host = Host { agent, datacenter, address, capacity, labels, ttl_seconds, unenforced };
    Ok(Agent::new(client, name.into(), host, Arc::new(machine)))
}
