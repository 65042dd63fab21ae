//! What the clients of Consul's API asked and were told.

use std::fmt;
use std::time::Duration;

use quorate_state::proto::consul::{HttpResponse, Status};
use quorate_state::proto::mvcc::KeyValue;
use serde_json::Value;

use super::model::rights::REGISTRY;
use super::requests::Request;
use crate::env::Host;

/// The services that the workload registers through Consul's API. The last is no DNS label, so it has no records.
pub const SERVICES: [&str; 4] = ["api", "api", "DB", "no.label"];
/// The service that it writes straight into the registry.
pub const WRITTEN_SERVICE: &str = "ext";

/// Whether a key of the registry is this workload's, or that of a member as a node.
pub fn is_own_record(key: &[u8]) -> bool {
    let service = key.strip_prefix(REGISTRY.as_bytes()).and_then(|rest| rest.split(|&byte| byte == b'/').next());
    let mut own = SERVICES.iter().chain(&[WRITTEN_SERVICE, "consul"]);
    service.is_some_and(|service| own.any(|own| service.eq_ignore_ascii_case(own.as_bytes())))
}

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub status: u32,
    /// The JSON, or else the text as a string.
    pub body: Value,
    pub index: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Answered(Answer),
    /// The member could not serve the request, which has had no effect.
    Unserved(String),
    Unknown(String),
}

impl From<HttpResponse> for Reply {
    fn from(HttpResponse { status, body, index, .. }: HttpResponse) -> Self {
        let text = String::from_utf8_lossy(&body).into_owned();
        let says = |phrases: &[&str]| status == 500 && phrases.iter().any(|phrase| text.contains(phrase));
        if says(&["request timed out", "server stopped"]) {
            Self::Unknown(text)
        } else if status == 429
            || says(&["No cluster leader", "for learner", "needs cluster version", "the agent cannot reach"])
        {
            Self::Unserved(text)
        } else {
            Self::Answered(Answer { status, body: serde_json::from_str(&text).unwrap_or(Value::String(text)), index })
        }
    }
}

impl Reply {
    pub fn answer(&self) -> Option<&Answer> {
        if let Self::Answered(answer) = self { Some(answer) } else { None }
    }

    /// The body of a 200.
    pub fn success(&self) -> Option<&Value> {
        self.answer().filter(|answer| answer.status == 200).map(|answer| &answer.body)
    }
}

/// One request, with its times and its reply.
#[derive(Clone, Debug)]
pub struct Exchange {
    /// The member that took the request, or `None` for the agent.
    pub member: Option<Host>,
    /// Without a token, the request has the rights of root's certificate.
    pub token: Option<String>,
    pub request: Request,
    pub began: Duration,
    pub ended: Duration,
    pub reply: Reply,
    /// For a blocking query: its member had long had all that was applied before this time, and yet kept it waiting.
    pub waited_past: Option<Duration>,
}

impl fmt::Display for Exchange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { member, token, request: Request { method, path, query, body, .. }, began, ended, reply, .. } = self;
        write!(
            formatter,
            "[{method} {path}?{query} {body:?} on {member:?} with the token {token:?}, {began:.3?} to {ended:.3?} → "
        )?;
        match reply {
            Reply::Answered(Answer { status, body, index }) => write!(formatter, "{status} at index {index}: {body}]"),
            other => write!(formatter, "{other:?}]"),
        }
    }
}

/// One linearizable read of all the registry's keys.
#[derive(Clone, Debug)]
pub struct RegistryRead {
    pub began: Duration,
    pub ended: Duration,
    pub kvs: Vec<KeyValue>,
}

#[derive(Clone, Default)]
pub struct Record {
    /// Every request, in the order in which they began.
    pub exchanges: Vec<Exchange>,
    pub registry_reads: Vec<RegistryRead>,
    /// The target and the status of each run of a probe. Its output is its position here.
    pub findings: Vec<(String, Status)>,
}
