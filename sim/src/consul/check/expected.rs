//! The answers that the model gives, as JSON with only the fields that are checked.

use std::collections::BTreeSet;

use base64::prelude::*;
use quorate_state::proto::authpb::permission::Type;
use quorate_state::proto::consul::{Check, KeyEntry, Session, Status};
use serde_json::{Value, json};

use crate::consul::model::keys::Results;
use crate::consul::model::rights::Grants;
use crate::consul::model::section::Section;
use crate::consul::record::Answer;
use crate::consul::requests::{Subject, word_for};

/// A status, with a body unless any will do.
pub type Expected = (u32, Option<Value>);

pub fn is_met((status, body): &Expected, answer: &Answer) -> bool {
    *status == answer.status && body.iter().all(|body| fits(body, &answer.body))
}

/// Whether `told` has all that `expected` has. An absent field counts as null, and checks may come in any order.
fn fits(expected: &Value, told: &Value) -> bool {
    match (expected, told) {
        (Value::Object(fields), Value::Object(_)) => fields.iter().all(|(name, value)| fits(value, &told[name])),
        (Value::Array(items), Value::Array(told)) => {
            let is_there = |(at, item): (usize, &Value)| match item.get("CheckID") {
                Some(_) => told.iter().any(|told| fits(item, told)),
                None => fits(item, &told[at]),
            };
            items.len() == told.len() && items.iter().enumerate().all(is_there)
        }
        _ => expected == told,
    }
}

fn key(entry: &KeyEntry) -> Value {
    json!({
        "Key": entry.key,
        "Value": (!entry.value.is_empty()).then(|| BASE64_STANDARD.encode(&entry.value)),
        "Flags": entry.flags,
        "Session": Some(&entry.session).filter(|session| !session.is_empty()),
        "LockIndex": entry.lock_index,
        "CreateIndex": entry.create_index,
        "ModifyIndex": entry.modify_index,
    })
}

pub fn session(session: &Session) -> Value {
    let Session { id, name, node, ttl, lock_delay_ns, create_index, .. } = session;
    json!({ "ID": id, "Name": name, "Node": node, "TTL": ttl, "LockDelay": lock_delay_ns, "CreateIndex": create_index })
}

fn check(check: &Check) -> Value {
    let Check { id, service_id, output, modify_index, .. } = check;
    let status = word_for(check.status());
    json!({ "CheckID": id, "ServiceID": service_id, "Status": status, "Output": output, "ModifyIndex": modify_index })
}

pub fn txn(results: &Results) -> Expected {
    match results {
        Ok(entries) => {
            let results = Vec::from_iter(entries.iter().map(|entry| json!({ "KV": key(entry) })));
            (200, Some(json!({ "Results": results, "Errors": null })))
        }
        Err(failures) => {
            let errors = Vec::from_iter(failures.iter().map(|(at, _)| json!({ "OpIndex": at })));
            (409, Some(json!({ "Results": null, "Errors": errors })))
        }
    }
}

pub fn read(subject: &Subject, section: &Section, grants: &Grants) -> Expected {
    let under = |prefix: &str| {
        Vec::from_iter(
            section.keys.values().filter(|entry| entry.key.starts_with(prefix) && grants.to_read(&entry.key)),
        )
    };
    let (items, may_be_empty): (Vec<Value>, _) = match subject {
        Subject::Key(name) if !grants.to_read(name) => return (403, None),
        Subject::Key(name) => (section.keys.get(name).map(key).into_iter().collect(), false),
        Subject::Tree(prefix) => (under(prefix).into_iter().map(key).collect(), false),
        Subject::Names(prefix) => {
            let names = under(prefix).into_iter().map(|KeyEntry { key, .. }| {
                key[prefix.len()..].find('/').map_or(&key[..], |at| &key[..=prefix.len() + at])
            });
            (BTreeSet::from_iter(names).into_iter().map(Value::from).collect(), prefix.is_empty())
        }
        Subject::Session(id) => (section.sessions.get(id).map(session).into_iter().collect(), true),
        Subject::Sessions => (section.sessions.values().map(session).collect(), true),
        Subject::NodeChecks(node) => {
            (section.nodes.get(node).iter().flat_map(|it| it.checks.values()).map(check).collect(), true)
        }
        Subject::Health { datacenter, service: name, only_passing } => {
            let shown = section.services().filter(|(entry, service)| {
                entry.node.datacenter == *datacenter
                    && service.name.eq_ignore_ascii_case(name)
                    && grants.to_service(Type::Read, name)
                    && (!only_passing || entry.status_of(&service.id) == Status::Passing)
            });
            let instances = shown.map(|(entry, it)| {
                json!({
                    "Node": { "Node": entry.node.name, "Address": entry.node.address },
                    "Service": { "ID": it.id, "Service": it.name, "Tags": it.tags, "Address": it.address, "Port": it.port },
                    "Checks": Vec::from_iter(entry.checks_for(&it.id).map(check)),
                })
            });
            (instances.collect(), true)
        }
    };
    if items.is_empty() && !may_be_empty { (404, None) } else { (200, Some(items.into())) }
}
