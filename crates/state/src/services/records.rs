//! The values of the [keys](super::keys): JSON objects that begin with the version of their format.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::host_key::PublicKey;
use super::spec::{Resources, SPEC_BYTES_MAX, Spec, check_count};
use crate::Revision;

const VERSION: u32 = 1;
const RECORD_BYTES_MAX: usize = 16 * SPEC_BYTES_MAX;

/// A value that is stored as versioned JSON, and is validated when decoded.
pub trait Record: Serialize + DeserializeOwned {
    fn check(&self) -> Result<(), String> {
        Ok(())
    }

    fn encode(&self) -> Bytes {
        let json = serde_json::to_string(self).expect("a record has only plain fields");
        format!("{{\"version\":{VERSION},{}", &json[1..]).into()
    }

    fn decode(value: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let unreadable =
            |error: serde_json::Error| format!("it is no record in JSON: {}", error.to_string().escape_debug());
        if value.len() > RECORD_BYTES_MAX {
            return Err(format!("it is longer than {RECORD_BYTES_MAX} bytes"));
        }
        let record: Self = match serde_json::from_slice::<Versioned>(value).map_err(unreadable)?.version {
            VERSION => serde_json::from_slice(value).map_err(unreadable)?,
            version => return Err(format!("it has version {version}, and this program reads {VERSION}")),
        };
        record.check().map(|()| record)
    }
}

/// The value for a key whose presence is all that matters, such as the service lock.
pub fn mark() -> Bytes {
    format!("{{\"version\":{VERSION}}}").into()
}

/// The desired state of a service or of a placement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TargetState {
    Run,
    Pause,
    Stop,
}

/// A service as its user has declared it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub desired: TargetState,
    /// How many times `service restart` has been run. It is part of the version's id.
    pub restarts: u64,
    pub spec: Spec,
}

impl Record for Service {
    fn check(&self) -> Result<(), String> {
        self.spec.check().map_err(|flaw| flaw.to_string())
    }
}

impl Service {
    pub fn decode_as(name: &str, value: &[u8]) -> Result<Self, String> {
        let service = Self::decode(value)?;
        if service.spec.name == name { Ok(service) } else { Err(format!("it is the spec of {}", service.spec.name)) }
    }

    pub fn edition(&self) -> SpecVersion {
        SpecVersion {
            id: self.spec.id(self.restarts).into(),
            spec: Arc::new(Spec { instances: 0, ..self.spec.clone() }),
        }
    }
}

/// One version of a service: a spec, and the id that users see.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpecVersion {
    pub id: Arc<str>,
    pub spec: Arc<Spec>,
}

/// The state that the scheduler is driving a service towards.
/// The scheduler keeps following it while the service's own record is unreadable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rollout {
    /// The revision that created the service, so that it is never reverted to an earlier service of the same name.
    pub since: Revision,
    pub desired: TargetState,
    pub instances: u32,
    pub target: SpecVersion,
    /// The last version that became healthy.
    pub stable: Option<SpecVersion>,
    /// The versions to revert to while `stable` is on probation, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<SpecVersion>,
    /// How long the slowest instance last took to become healthy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_ms: Option<u64>,
    /// Whether all healthy instances were last seen in the registry. If so, a new one is not healthy until it listens.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub listens: bool,
    pub rejected: Option<Rejection>,
    /// The instances that have been stopped to be replaced, and are not yet healthy again.
    pub updating: BTreeSet<u32>,
    /// The instance count at which all instances were last started together, for `restart_all_on_instance_change`.
    pub grouped: u32,
    pub is_regrouping: bool,
    /// Why no host can take the next instance, if none can.
    pub shortage: Option<String>,
    /// Whether some instance is on a host that the spec's `placement` rules out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_off_spec: bool,
}

/// A version that was reverted, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rejection {
    /// The version that was reverted. Any change to its spec, even to a deadline, makes the scheduler try it again.
    pub edition: SpecVersion,
    pub reason: String,
}

impl Record for Rollout {
    fn check(&self) -> Result<(), String> {
        check_count(self.instances)?;
        self.spec_versions()
            .chain(&self.earlier)
            .try_for_each(|edition| edition.spec.check().map_err(|flaw| flaw.to_string()))
    }
}

impl Rollout {
    pub fn spec_versions(&self) -> impl Iterator<Item = &SpecVersion> {
        self.stable.iter().chain([&self.target])
    }

    pub fn has_stable_target(&self) -> bool {
        self.stable.as_ref().is_some_and(|stable| stable.id == self.target.id)
    }

    /// How long a new instance may take to become healthy and stay so for `min_healthy`.
    pub fn deadline(&self) -> Duration {
        self.target.spec.update.deadline(self.start_ms.map(Duration::from_millis))
    }
}

/// The scheduler's assignment of an instance to a host. It reserves resources on the host until it is deleted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// The instance's desired state. `Stop` is final.
    pub want: TargetState,
    pub agent: Arc<str>,
    pub edition: Arc<str>,
    /// The service's instance count when the placement was made.
    pub instances: u32,
    pub resources: Resources,
    pub port: Option<u16>,
    /// With `at_most_one`: how long the instance may run after each read that confirms that it should.
    #[serde(rename = "term_seconds")]
    pub ttl_seconds: Option<u32>,
    /// With `at_most_one`: the host key whose holder alone may run the instance, or confirm its exit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<PublicKey>,
    /// With `Stop`: the agent may keep renewing the instance's TTL while it stops. Cleared if the host is lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_finish: bool,
}

impl Record for Placement {}

impl Placement {
    pub fn is_for(&self, host: &Host) -> bool {
        self.agent == host.agent && (self.key.is_none() || self.key == host.key)
    }
}

/// The host on which an instance last ran, and so where its files are. Kept until the instance is `Proven` again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastHost {
    pub host: Arc<str>,
    pub datacenter: Option<String>,
}

impl Record for LastHost {}

/// The record that an agent publishes about its host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// The id of the agent's data folder. It tells apart the agents that have used this host name.
    pub agent: Arc<str>,
    /// The host key. It tells apart the copies of one data folder, and the boots of one machine.
    pub key: Option<PublicKey>,
    pub datacenter: String,
    pub address: core::net::IpAddr,
    pub capacity: Resources,
    pub labels: BTreeMap<String, String>,
    pub ttl_seconds: u32,
    /// Why the agent cannot enforce resource limits, if it cannot. Resources then only count for placement.
    pub unenforced: Option<String>,
    /// Why the agent refuses to start new instances, if its trust check fails.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
}

impl Record for Host {}

/// The state of an instance, as its agent reports it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Starting,
    Running,
    Paused,
    Crashed,
    Stopping,
    /// All of the instance's processes have exited, and the agent will not start it again.
    Stopped,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InstanceHealth {
    #[default]
    Unhealthy,
    Healthy,
    /// The instance has been healthy for `min_healthy`.
    Proven,
}

/// What an agent publishes about one placement.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub state: State,
    pub fitness: InstanceHealth,
    pub address: Option<String>,
    pub pid: Option<u32>,
    pub crashes: u32,
    /// The instance's most recent problem, worded for users.
    pub note: Option<String>,
    /// How many times the instance has turned unhealthy without crashing.
    #[serde(default)]
    pub lapses: u32,
    /// How long the instance last took to become healthy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_ms: Option<u64>,
    /// Whether the instance is in the registry.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_listed: bool,
    /// Whether another program holds the instance's fixed port.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_blocked: bool,
    /// Whether the host's address or datacenter has changed since the instance was started.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_restart: bool,
    /// With `Stopped`: proof of the exit, signed with the host key that the placement names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature: Option<String>,
}

impl Record for Report {}
