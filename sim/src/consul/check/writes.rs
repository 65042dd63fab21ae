//! A write has to get the outcome of a command that was logged during its call, and takes effect at most once.

use std::collections::BTreeMap;

use prost::Message;
use quorate_state::error::ApiError;
use quorate_state::proto::consul::command::Kind;
use quorate_state::proto::consul::{Check, Node, Probe, Register, Service, Session};
use quorate_state::proto::store::command::Action;
use serde_json::json;

use super::expected::{self, Expected, is_met};
use super::{KEYS, Verdict, digest_of, ensure, grants_of};
use crate::check::model::{Logged, Replay, State};
use crate::consul::model::keys::Failure;
use crate::consul::model::{Done, Outcome};
use crate::consul::record::{Answer, Exchange, Record, Reply};
use crate::consul::requests::Meaning;

pub fn explains(exchange: &Exchange, asked: &Kind, answer: &Answer, replay: &Replay) -> bool {
    let lacks_space = answer.status == 500 && answer.body.as_str().is_some_and(|text| text.contains("space exceeded"));
    let digest = digest_of(exchange);
    let is_outcome = |logged: &Logged| {
        let Action::Consul(command) = &logged.action else { return false };
        let is_asked = command.token_digest == digest && command.kind.clone().map(as_asked).as_ref() == Some(asked);
        match &logged.consul {
            Some(outcome) => is_asked && is_met(&answer_to(exchange, asked, outcome), answer),
            None => is_asked && lacks_space && logged.outcome == Err(ApiError::NoSpace),
        }
    };
    let refuses_early = |state: &State| match answer.status {
        403 => grants_of(exchange, state).is_none_or(|grants| !grants.allow(asked, &state.consul)),
        _ => lacks_space && !state.nospace.is_empty(),
    };
    replay.commands_during(exchange.began, exchange.ended).iter().any(is_outcome)
        || replay.states_during(exchange.began, exchange.ended).iter().any(refuses_early)
}

/// A logged command without the fields that the member has filled in.
fn as_asked(command: Kind) -> Kind {
    match command {
        Kind::CreateSession(session) => Kind::CreateSession(Session { id: String::new(), ..session }),
        Kind::Register(Register { node, service, checks, by_agent, .. }) => {
            let node = node.map(|Node { datacenter, name, .. }| Node { datacenter, name, ..Node::default() });
            let service = service.map(|Service { id, name, tags, address, port, .. }| Service {
                id,
                name,
                tags,
                address,
                port,
                ..Service::default()
            });
            let checks = checks.into_iter().map(|Check { id, name, service_id, status, ttl_ms, probe, .. }| {
                let probe = probe.map(|Probe { target, .. }| Probe { target, ..Probe::default() });
                Check { id, name, service_id, status, ttl_ms, probe, ..Check::default() }
            });
            Kind::Register(Register { node, service, checks: checks.collect(), by_agent, ..Register::default() })
        }
        other => other,
    }
}

fn answer_to(exchange: &Exchange, asked: &Kind, outcome: &Outcome) -> Expected {
    match (asked, outcome) {
        (_, Err(status)) => (*status, None),
        (_, Ok(Done::Txn(results))) if exchange.request.path == "/v1/txn" => expected::txn(results),
        (_, Ok(Done::Txn(Err(failures)))) if failures[0].1 == Failure::NoSuchSession => (500, None),
        (_, Ok(Done::Txn(results))) => (200, Some(results.is_ok().into())),
        (Kind::CreateSession(_), Ok(Done::Session(session))) => (200, Some(json!({ "ID": session.id }))),
        (_, Ok(Done::Session(session))) => (200, Some(json!([expected::session(session)]))),
        (_, Ok(Done::Plain)) => (200, None),
    }
}

/// Checks that no write of keys has succeeded more often than clients may have had it succeed.
pub fn check_at_most_once(record: &Record, replay: &Replay) -> Verdict {
    let mut allowed = BTreeMap::<Vec<u8>, usize>::new();
    for Exchange { request, reply, .. } in &record.exchanges {
        if let Meaning::Command(command) = &request.meaning
            && let Kind::Txn(txn) = &**command
        {
            let may_have_written =
                matches!(reply, Reply::Unknown(_)) || reply.success().is_some_and(|body| body != false);
            *allowed.entry(txn.encode_to_vec()).or_default() += usize::from(may_have_written);
        }
    }
    for logged in replay.commands.iter().filter(|logged| matches!(logged.consul, Some(Ok(Done::Txn(Ok(_)))))) {
        if let Action::Consul(command) = &logged.action
            && let Some(Kind::Txn(txn)) = &command.kind
            && let Some(left) = allowed.get_mut(&txn.encode_to_vec())
        {
            ensure(*left > 0, KEYS, logged.at, || format!("{txn:?} took effect too often"))?;
            *left -= 1;
        }
    }
    Ok(())
}
