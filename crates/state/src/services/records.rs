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

/// The value of a key that says all by being there.
pub fn mark() -> Bytes {
    format!("{{\"version\":{VERSION}}}").into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TargetState {
    Run,
    Pause,
    Stop,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub desired: TargetState,
    /// How often `restart` has been asked for.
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

/// Users know it as a service's version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpecVersion {
    pub id: Arc<str>,
    pub spec: Arc<Spec>,
}

/// What the scheduler is bringing about. It goes on with this while the service's record cannot be read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rollout {
    /// When the service was created. An earlier one of the same name is nothing to revert to.
    pub since: Revision,
    pub desired: TargetState,
    pub instances: u32,
    pub target: SpecVersion,
    /// The last edition that got healthy.
    pub stable: Option<SpecVersion>,
    /// What to go back to while `stable` is on probation, the latest last.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<SpecVersion>,
    /// How long the slowest instance last took to get healthy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_ms: Option<u64>,
    /// All its instances were last in the registry, so a new one is not healthy until it listens.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub listens: bool,
    pub rejected: Option<Rejection>,
    /// The instances that have been stopped to be replaced, and are not yet healthy again.
    pub updating: BTreeSet<u32>,
    /// The count at which all were last started together.
    pub grouped: u32,
    pub is_regrouping: bool,
    /// Why no host takes the next instance.
    pub shortage: Option<String>,
    /// An instance is on a host that the spec's `placement` rules out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_off_spec: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rejection {
    /// Any change to it, even of a deadline, gives it another try.
    pub edition: SpecVersion,
    pub reason: String,
}

impl Record for Rollout {
    fn check(&self) -> Result<(), String> {
        check_count(self.instances)?;
        self.editions()
            .chain(&self.earlier)
            .try_for_each(|edition| edition.spec.check().map_err(|flaw| flaw.to_string()))
    }
}

impl Rollout {
    pub fn editions(&self) -> impl Iterator<Item = &SpecVersion> {
        self.stable.iter().chain([&self.target])
    }

    pub fn has_stable_target(&self) -> bool {
        self.stable.as_ref().is_some_and(|stable| stable.id == self.target.id)
    }

    /// How long a new instance may take to prove itself.
    pub fn deadline(&self) -> Duration {
        self.target.spec.update.deadline(self.start_ms.map(Duration::from_millis))
    }
}

/// It holds its share of the host until it is deleted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// `Stop` is final.
    pub want: TargetState,
    pub agent: Arc<str>,
    pub edition: Arc<str>,
    /// The service's count when this was made.
    pub instances: u32,
    pub resources: Resources,
    pub port: Option<u16>,
    /// With `at_most_one`, it runs for this long from each read that finds it still wanted.
    pub term_seconds: Option<u32>,
    /// With `at_most_one`, only the holder of this key runs it, or can confirm its exit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<PublicKey>,
    /// With `Stop`, it still counts as wanted while it stops. This is taken back if its host is lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_finish: bool,
}

impl Record for Placement {}

impl Placement {
    pub fn is_for(&self, host: &Host) -> bool {
        self.agent == host.agent && (self.key.is_none() || self.key == host.key)
    }
}

/// Where an instance was, and so where its files are. It is kept until the instance has proven itself again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastHost {
    pub host: Arc<str>,
    pub datacenter: Option<String>,
}

impl Record for LastHost {}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// Tells apart the data folders that have had this name.
    pub agent: Arc<str>,
    /// Tells apart the copies of one data folder, and the boots of one machine.
    pub key: Option<PublicKey>,
    pub datacenter: String,
    pub address: core::net::IpAddr,
    pub capacity: Resources,
    pub labels: BTreeMap<String, String>,
    pub ttl_seconds: u32,
    /// Why resources are only counted, if they are.
    pub unenforced: Option<String>,
    /// Why its agent starts nothing new, if it does not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
}

impl Record for Host {}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Starting,
    Running,
    Paused,
    Crashed,
    Stopping,
    /// All of it has exited, and the agent will not start it again.
    Stopped,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InstanceHealth {
    #[default]
    Unhealthy,
    Healthy,
    /// Healthy for `min_healthy`.
    Proven,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub state: State,
    pub fitness: InstanceHealth,
    pub address: Option<String>,
    pub pid: Option<u32>,
    pub crashes: u32,
    /// The last thing that went wrong.
    pub note: Option<String>,
    /// How often it has stopped being healthy without a crash.
    #[serde(default)]
    pub lapses: u32,
    /// How long it last took to get healthy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_ms: Option<u64>,
    /// It is in the registry.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_listed: bool,
    /// Another program holds its fixed port.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_blocked: bool,
    /// Its host's address or datacenter has changed since it was started.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_restart: bool,
    /// With `Stopped`, by the key in its placement.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature: Option<String>,
}

impl Record for Report {}
