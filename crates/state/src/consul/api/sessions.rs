//! `/v1/session`.

use std::ops::RangeInclusive;
use std::time::Duration;

use prost::Message;
use serde_json::{Value, json};

use super::json::Fields;
use super::{Call, Plan, reply};
use crate::consul::{NODE_CHECK, Outcome, Refusal};
use crate::proto::consul::command::Kind;
use crate::proto::consul::{Scope, Session};
use crate::units;

const TTLS: RangeInclusive<Duration> = Duration::from_secs(10)..=Duration::from_secs(24 * 3600);
const LOCK_DELAY_DEFAULT: Duration = Duration::from_secs(15);
/// A lock delay that is a number below this counts seconds, and not nanoseconds.
const LOCK_DELAY_SECONDS_END: u64 = 1000;
const SESSION_BYTES_MAX: usize = 8 << 10;

pub fn plan(call: &Call, path: &[&str]) -> Result<Plan, Refusal> {
    let (action, subject) = path.split_first().map_or(("", String::new()), |(action, rest)| (action, rest.join("/")));
    call.allow(&[if matches!(action, "create" | "renew" | "destroy") { "PUT" } else { "GET" }])?;
    let (datacenter, bytes_max) = (call.surroundings.datacenter().to_owned(), call.surroundings.response_bytes_max());
    let list = |is_listed: Box<dyn Fn(&Session) -> bool + Send + Sync>| {
        Plan::read(Scope::sessions(), move |view, _| {
            reply::list(view.sessions().filter(|each| is_listed(each)).map(shown), bytes_max)
        })
    };
    Ok(match action {
        "create" if subject.is_empty() => {
            let session = session_of(call)?;
            let response = reply::json(&json!({ "ID": session.id }));
            Plan::write(Kind::CreateSession(session), |_| Ok(response))
        }
        "renew" | "destroy" | "info" if subject.is_empty() => return Err(Refusal::bad("Missing session")),
        "renew" => Plan::write(Kind::RenewSession(subject), |outcome| match outcome {
            Outcome::Session(session) => Ok(reply::json(&[shown(&session)])),
            _ => Err(Refusal::failed("the renewal has no outcome")),
        }),
        "destroy" => Plan::write(Kind::DestroySession(subject), |_| Ok(reply::json(&true))),
        "info" => {
            Plan::read(Scope::sessions(), move |view, _| reply::list(view.session(&subject).map(shown), bytes_max))
        }
        "list" if subject.is_empty() => list(Box::new(|_| true)),
        "node" if subject.is_empty() => return Err(Refusal::bad("Missing node name")),
        "node" => {
            let node = subject.to_lowercase();
            list(Box::new(move |session| session.datacenter == datacenter && session.node.to_lowercase() == node))
        }
        _ => return Err(Refusal::not_found("there is no such path under /v1/session")),
    })
}

fn session_of(call: &Call) -> Result<Session, Refusal> {
    let body = &call.request.body;
    let fields = if body.is_empty() { Fields::default() } else { Fields::of_body(body)? };
    let lock_delay = match fields.get("LockDelay").and_then(Value::as_u64) {
        Some(seconds @ ..LOCK_DELAY_SECONDS_END) => Duration::from_secs(seconds),
        _ => fields.duration("LockDelay")?.unwrap_or(LOCK_DELAY_DEFAULT),
    };
    let deletes_keys = match fields.text("Behavior")?.as_str() {
        "" | "release" => false,
        "delete" => true,
        other => return Err(Refusal::failed(format!("Invalid Behavior setting '{other}'"))),
    };
    // `Checks` is the older name of `NodeChecks`. Either, even if empty, replaces the default.
    let mut node_checks = [fields.texts("Checks")?, fields.texts("NodeChecks")?].concat();
    node_checks.extend((!fields.has("Checks") && !fields.has("NodeChecks")).then(|| NODE_CHECK.to_owned()));
    node_checks.dedup();
    let service_checks =
        fields.objects("ServiceChecks")?.iter().map(|check| check.text("ID")).collect::<Result<_, _>>()?;
    let (node, ttl) = (fields.text("Node")?, fields.text("TTL")?);
    let session = Session {
        id: uuid([call.surroundings.random(), call.surroundings.random()]),
        name: fields.text("Name")?,
        datacenter: call.surroundings.datacenter().to_owned(),
        node: if node.is_empty() { call.surroundings.node().name.clone() } else { node },
        ttl_ms: ttl_of(&ttl)?.as_nanos().div_ceil(1_000_000) as u64,
        ttl,
        lock_delay_ns: lock_delay.as_nanos().min(i64::MAX as u128) as u64,
        deletes_keys,
        node_checks,
        service_checks,
        ..Session::default()
    };
    let too_large =
        || Refusal::too_large(format!("a session takes at most {SESSION_BYTES_MAX} bytes, with all its fields"));
    Some(session).filter(|session| session.encoded_len() <= SESSION_BYTES_MAX).ok_or_else(too_large)
}

fn ttl_of(text: &str) -> Result<Duration, Refusal> {
    match units::duration(text) {
        _ if text.is_empty() => Ok(Duration::ZERO),
        Ok(ttl) if ttl.is_zero() || TTLS.contains(&ttl) => Ok(ttl),
        // Patroni matches the start of this text.
        Ok(ttl) => {
            Err(Refusal::failed(format!("Invalid Session TTL '{}', must be between [10s=24h0m0s]", ttl.as_nanos())))
        }
        Err(cause) => Err(Refusal::failed(format!("Session TTL '{text}' invalid: {cause}"))),
    }
}

/// Writes 128 bits as a UUID, which is the form of Consul's ids and tokens.
pub fn uuid([high, low]: [u64; 2]) -> String {
    let digits = format!("{high:016x}{low:016x}");
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-")
}

fn shown(session: &Session) -> Value {
    let service_checks = Vec::from_iter(session.service_checks.iter().map(|id| json!({ "ID": id, "Namespace": "" })));
    json!({
        "ID": session.id,
        "Name": session.name,
        "Node": session.node,
        "LockDelay": session.lock_delay_ns,
        "Behavior": if session.deletes_keys { "delete" } else { "release" },
        "TTL": session.ttl,
        "NodeChecks": session.node_checks,
        "ServiceChecks": (!service_checks.is_empty()).then_some(service_checks),
        "CreateIndex": session.create_index,
        "ModifyIndex": session.create_index,
    })
}
