//! The spec in which a user declares a service. The same fields are read from TOML and stored as JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::values::{cpu, optional_text, optional_time, size, text_table, time};
use super::variables;
use crate::discovery::registry::{MEMBERS_SERVICE, TAGS_MAX, names};

pub const INSTANCES_MAX: u32 = 1_000_000;
pub const SPEC_BYTES_MAX: usize = 64 << 10;
/// The limit on all tags of a spec, which leaves room for the rest of an instance's record.
const TAGS_BYTES_MAX: usize = 48 << 10;
/// The lowest memory limit. A smaller number is surely missing its unit.
const MEMORY_BYTES_MIN: u64 = 1 << 20;
const CHECK_INTERVAL_MIN: Duration = Duration::from_millis(50);
pub(super) const STOP_TIMEOUT_DEFAULT: Duration = Duration::from_secs(10);
/// The default `shutdown_delay`. Load balancers take seconds to act: Traefik, for one, reloads at most every 2 s.
const SHUTDOWN_DELAY_DEFAULT: Duration = Duration::from_secs(5);
const PROBATION_DEFAULT: Duration = Duration::from_secs(300);
/// The lower bound of the default `update.deadline`. Format 1 stores it in every spec that sets no deadline.
pub const DEADLINE_MIN: Duration = Duration::from_secs(30);
const DEADLINE_PER_START_TIME: u32 = 3;
/// The start-up time assumed for a service whose start has never been timed.
const START_TIME_UNKNOWN: Duration = Duration::from_secs(100);

/// A service's spec. A field that is added later must be left out of the JSON while it has its default value, or every
/// service would get a new version id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    pub name: String,
    pub command: Vec<String>,
    #[serde(default = "one")]
    pub instances: u32,
    pub port: Option<u16>,
    pub folder: Option<String>,
    #[serde(default, deserialize_with = "optional_text")]
    pub user: Option<String>,
    #[serde(default, deserialize_with = "text_table")]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub tags: Vec<String>,
    #[serde(default)]
    pub at_most_one: bool,
    #[serde(default)]
    pub restart_all_on_instance_change: bool,
    pub pause_command: Option<Vec<String>>,
    pub resume_command: Option<Vec<String>>,
    #[serde(default = "stop_timeout_default", with = "time")]
    pub stop_timeout: Duration,
    #[serde(default, with = "optional_time", skip_serializing_if = "Option::is_none")]
    pub shutdown_delay: Option<Duration>,
    #[serde(default)]
    pub resources: Resources,
    #[serde(default)]
    pub placement: Constraints,
    pub health: Option<Health>,
    #[serde(default)]
    pub update: Update,
}

/// An amount of CPU and memory. In a spec, zero means no reservation and no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Resources {
    #[serde(rename = "cpu", with = "cpu")]
    pub millicores: u64,
    #[serde(rename = "memory", deserialize_with = "size")]
    pub memory_bytes: u64,
}

/// The spec's `placement` table, which says where instances may run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Constraints {
    pub policy: Policy,
    pub datacenter: Option<String>,
    /// The other datacenters to try, in order, when an instance's own has no capacity.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fallback: Vec<String>,
    #[serde(deserialize_with = "text_table")]
    pub labels: BTreeMap<String, String>,
}

/// How the scheduler chooses among the hosts that fit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    #[default]
    Balance,
    Pack,
    PreferSeparate,
    RequireSeparate,
}

/// The spec's `health` table, which defines the health check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Health {
    pub http: Option<String>,
    #[serde(default)]
    pub tcp: bool,
    pub command: Option<Vec<String>>,
    #[serde(default = "seconds::<2>", with = "time")]
    pub interval: Duration,
    #[serde(default = "seconds::<2>", with = "time")]
    pub timeout: Duration,
}

/// The spec's `update` table, which controls rolling updates.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Update {
    pub parallel: u32,
    #[serde(with = "time")]
    pub min_healthy: Duration,
    #[serde(with = "optional_time", skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Duration>,
    #[serde(with = "optional_time", skip_serializing_if = "Option::is_none")]
    pub probation: Option<Duration>,
}

impl Default for Update {
    fn default() -> Self {
        Self { parallel: 1, min_healthy: seconds::<2>(), deadline: None, probation: None }
    }
}

impl Update {
    /// The spec's deadline, or a default based on `start_time`: how long the slowest instance last took to get healthy.
    pub fn deadline(&self, start_time: Option<Duration>) -> Duration {
        let starting = start_time.unwrap_or(START_TIME_UNKNOWN).saturating_mul(DEADLINE_PER_START_TIME);
        let needed = starting.saturating_add(self.min_healthy.saturating_mul(2));
        self.deadline.unwrap_or(Duration::from_secs(needed.as_secs()).max(DEADLINE_MIN))
    }

    pub fn probation(&self) -> Duration {
        self.probation.unwrap_or(PROBATION_DEFAULT)
    }
}

fn stop_timeout_default() -> Duration {
    STOP_TIMEOUT_DEFAULT
}

fn one() -> u32 {
    1
}

fn seconds<const COUNT: u64>() -> Duration {
    Duration::from_secs(COUNT)
}

impl Resources {
    pub fn plus(self, other: Self) -> Self {
        let millicores = self.millicores.wrapping_add(other.millicores);
        Self { millicores, memory_bytes: self.memory_bytes.wrapping_add(other.memory_bytes) }
    }

    pub fn minus(self, other: Self) -> Self {
        let millicores = self.millicores.wrapping_sub(other.millicores);
        Self { millicores, memory_bytes: self.memory_bytes.wrapping_sub(other.memory_bytes) }
    }

    pub fn is_within(self, capacity: Self) -> bool {
        self.millicores <= capacity.millicores && self.memory_bytes <= capacity.memory_bytes
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{key}: {reason}")]
pub struct SpecError {
    /// The key at fault, as a dotted path.
    pub key: String,
    reason: String,
}

fn at<E: ToString>(key: &str, outcome: Result<(), E>) -> Result<(), SpecError> {
    outcome.map_err(|reason| SpecError { key: key.to_owned(), reason: reason.to_string() })
}

fn require(key: &str, holds: bool, reason: &str) -> Result<(), SpecError> {
    at(key, if holds { Ok(()) } else { Err(reason) })
}

impl Spec {
    /// The version id. Two specs have the same id if going from one to the other needs no restart of instances.
    pub fn id(&self, restarts: u64) -> String {
        let (placement, update) =
            (Constraints::default(), Update { deadline: Some(DEADLINE_MIN), ..Update::default() });
        let process = Self { instances: 0, restart_all_on_instance_change: false, placement, update, ..self.clone() };
        let json = serde_json::to_vec(&(process, restarts)).expect("a spec has only plain fields");
        Sha256::digest(json)[..6].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub fn shutdown_delay(&self) -> Duration {
        self.shutdown_delay.unwrap_or(SHUTDOWN_DELAY_DEFAULT)
    }

    /// Adjusts the spec to mean the same to members of cluster version 1. Fails on a key that they would misread.
    pub fn fit_to_version_one(&mut self) -> Result<(), SpecError> {
        let reason = "it can be used once every member has been upgraded";
        require("shutdown_delay", self.shutdown_delay.is_none(), reason)?;
        require("placement.fallback", self.placement.fallback.is_empty(), reason)?;
        require("update.probation", self.update.probation.is_none(), reason)?;
        let are_words = self.tags.iter().all(|tag| names::is_short_word(tag));
        require(
            "tags",
            are_words,
            "one that has spaces, is not ASCII or is over 63 bytes can be used once every member has been upgraded",
        )?;
        self.update.deadline.get_or_insert(DEADLINE_MIN);
        self.check()
    }

    pub fn check(&self) -> Result<(), SpecError> {
        at("name", names::service(&self.name))?;
        require("name", self.name != MEMBERS_SERVICE, "that name is kept for the members")?;
        at("instances", check_count(self.instances))?;
        require("port", self.port != Some(0), "leave it out to get a free port")?;
        require(
            "folder",
            self.folder.iter().all(|path| path.starts_with('/') && !path.contains('\0')),
            "it has to be an absolute path",
        )?;
        require(
            "user",
            self.user.iter().all(|user| names::is_short_word(user)),
            "it is neither a user's name nor a number",
        )?;
        for (name, value) in &self.env {
            at(&format!("env.{}", name.escape_debug()), variables::check_variable(name, value))?;
        }
        require("tags", self.tags.len() <= TAGS_MAX, "there are too many")?;
        self.tags.iter().try_for_each(|tag| at("tags", names::tag(tag)))?;
        let tag_bytes = serde_json::to_vec(&self.tags).map_or(usize::MAX, |json| json.len());
        require("tags", tag_bytes <= TAGS_BYTES_MAX, "together they are larger than 48KiB")?;
        self.check_commands()?;
        let memory = self.resources.memory_bytes;
        require("resources.memory", memory == 0 || memory >= MEMORY_BYTES_MIN, "it is under 1MiB; give it a unit")?;
        self.placement.datacenter.iter().try_for_each(|name| at("placement.datacenter", names::datacenter(name)))?;
        self.placement.fallback.iter().try_for_each(|name| at("placement.fallback", names::datacenter(name)))?;
        self.health.iter().try_for_each(Health::check)?;
        require("update.parallel", self.update.parallel > 0, "it has to be at least 1")?;
        let has_time = self.update.deadline.is_none_or(|deadline| self.update.min_healthy < deadline);
        require("update", has_time, "min_healthy has to be below the deadline")?;
        let bytes = serde_json::to_vec(self).map_or(usize::MAX, |json| json.len());
        require("name", bytes <= SPEC_BYTES_MAX, "the whole spec is larger than 64KiB")
    }

    fn check_commands(&self) -> Result<(), SpecError> {
        let (pause, resume) = (self.pause_command.as_ref(), self.resume_command.as_ref());
        require("pause_command", pause.is_none() || resume.is_some(), "it needs a resume_command")?;
        require("resume_command", resume.is_none() || pause.is_some(), "it needs a pause_command")?;
        let check = self.health.as_ref().and_then(|health| health.command.as_ref());
        let all = [
            ("command", Some(&self.command)),
            ("pause_command", pause),
            ("resume_command", resume),
            ("health.command", check),
        ];
        all.into_iter().try_for_each(|(key, command)| {
            at(key, command.map_or(Ok(()), |command| variables::check_command(command, &self.env)))
        })
    }
}

pub fn check_count(instances: u32) -> Result<(), String> {
    if instances <= INSTANCES_MAX { Ok(()) } else { Err(format!("a service can have {INSTANCES_MAX} instances")) }
}

impl Health {
    fn check(&self) -> Result<(), SpecError> {
        let kinds = [self.http.is_some(), self.tcp, self.command.is_some()].into_iter().filter(|&given| given).count();
        require("health", kinds == 1, "give one of http, tcp = true and command")?;
        let is_path = |path: &String| path.starts_with('/') && path.parse::<http::uri::PathAndQuery>().is_ok();
        require("health.http", self.http.iter().all(is_path), "it has to be a path such as \"/health\"")?;
        require("health.interval", self.interval >= CHECK_INTERVAL_MIN, "it has to be at least 50ms")?;
        require("health.timeout", !self.timeout.is_zero(), "it has to be above zero")
    }
}
