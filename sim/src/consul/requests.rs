//! The workload's HTTP requests, each with what it means.

use std::time::Duration;

use base64::prelude::*;
use bytes::Bytes;
use quorate_state::proto::consul::command::Kind;
use quorate_state::proto::consul::key_operation::Verb;
use quorate_state::proto::consul::{
    Check, CheckResult, Deregister, KeyOperation, Node, Register, Service, Session, Status, Txn, UpdateCheck,
};
use serde_json::{Value, json};

use super::model::section::NodeName;

/// What a read is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Key(String),
    Tree(String),
    /// The names under a prefix, cut off at `/`.
    Names(String),
    Session(String),
    Sessions,
    Health {
        datacenter: String,
        service: String,
        only_passing: bool,
    },
    NodeChecks(NodeName),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Default,
    Consistent,
    Stale,
}

#[derive(Clone, Debug)]
pub struct Read {
    pub subject: Subject,
    pub mode: Mode,
    /// For a blocking query: the index to exceed, and the longest wait.
    pub blocking: Option<(u64, Duration)>,
}

#[derive(Clone, Debug)]
pub enum Meaning {
    Read(Read),
    /// A command, with only the fields that the request decides.
    Command(Box<Kind>),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: &'static str,
    pub path: String,
    pub query: String,
    pub body: Bytes,
    pub meaning: Meaning,
}

pub fn word_for(status: Status) -> String {
    status.as_str_name().to_lowercase()
}

fn put(path: String, body: Value, command: Kind) -> Request {
    let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
    Request { method: "PUT", path, query: String::new(), body, meaning: Meaning::Command(command.into()) }
}

pub fn read(subject: Subject, mode: Mode, blocking: Option<(u64, Duration)>) -> Request {
    let (path, mut query) = match &subject {
        Subject::Key(key) => (format!("/v1/kv/{key}"), String::new()),
        Subject::Tree(prefix) => (format!("/v1/kv/{prefix}"), "recurse".to_owned()),
        Subject::Names(prefix) => (format!("/v1/kv/{prefix}"), "keys&separator=%2F".to_owned()),
        Subject::Session(id) => (format!("/v1/session/info/{id}"), String::new()),
        Subject::Sessions => ("/v1/session/list".to_owned(), String::new()),
        Subject::Health { datacenter, service, only_passing } => {
            (format!("/v1/health/service/{service}"), format!("dc={datacenter}&passing={only_passing}"))
        }
        Subject::NodeChecks((datacenter, node)) => (format!("/v1/health/node/{node}"), format!("dc={datacenter}")),
    };
    query += ["", "&consistent", "&stale"][mode as usize];
    query.extend(blocking.map(|(index, wait)| format!("&index={index}&wait={}ms", wait.as_millis())));
    Request { method: "GET", path, query, body: Bytes::new(), meaning: Meaning::Read(Read { subject, mode, blocking }) }
}

/// A write under `/v1/kv`.
pub fn write(operation: KeyOperation) -> Request {
    let KeyOperation { key, value, flags, index, session, .. } = &operation;
    let (method, query) = match operation.verb() {
        Verb::Set => ("PUT", format!("flags={flags}")),
        Verb::Cas => ("PUT", format!("flags={flags}&cas={index}")),
        Verb::Lock => ("PUT", format!("flags={flags}&acquire={session}")),
        Verb::Unlock => ("PUT", format!("flags={flags}&release={session}")),
        Verb::Delete => ("DELETE", String::new()),
        Verb::DeleteCas => ("DELETE", format!("cas={index}")),
        Verb::DeleteTree => ("DELETE", "recurse".to_owned()),
        verb => unreachable!("only a transaction has {verb:?}"),
    };
    let (path, body) = (format!("/v1/kv/{key}"), value.clone());
    Request { method, query, body, ..put(path, Value::Null, Kind::Txn(Txn { operations: vec![operation] })) }
}

pub fn txn(operations: Vec<KeyOperation>) -> Request {
    let body = operations.iter().map(|operation @ KeyOperation { key, value, flags, index, session, .. }| {
        let (verb, value) = (operation.verb().as_str_name().to_lowercase().replace('_', "-"), BASE64_STANDARD.encode(value));
        json!({ "KV": { "Verb": verb, "Key": key, "Value": value, "Flags": flags, "Index": index, "Session": session } })
    });
    put("/v1/txn".to_owned(), body.collect(), Kind::Txn(Txn { operations }))
}

/// Creates `session` on the node that takes the request, which has to be the one that it names.
pub fn create_session(session: Session) -> Request {
    let body = json!({
        "Name": session.name,
        "TTL": session.ttl,
        "LockDelay": format!("{}ns", session.lock_delay_ns),
        "Behavior": if session.deletes_keys { "delete" } else { "release" },
        "Checks": session.node_checks,
    });
    put("/v1/session/create".to_owned(), body, Kind::CreateSession(session))
}

pub fn renew_session(id: &str) -> Request {
    put(format!("/v1/session/renew/{id}"), Value::Null, Kind::RenewSession(id.to_owned()))
}

pub fn destroy_session(id: &str) -> Request {
    put(format!("/v1/session/destroy/{id}"), Value::Null, Kind::DestroySession(id.to_owned()))
}

fn registration((datacenter, name): NodeName, service: Option<Service>, check: Check, by_agent: bool) -> Kind {
    let node = Some(Node { datacenter, name, ..Node::default() });
    Kind::Register(Register { node, service, checks: vec![check], by_agent, ..Register::default() })
}

fn definition_of(check: &Check) -> Value {
    let (Check { id, name, ttl_ms, probe, .. }, status) = (check, word_for(check.status()));
    match probe {
        Some(probe) => {
            json!({ "CheckID": id, "Name": name, "Status": status, "HTTP": probe.target, "Interval": "1s", "Timeout": "1s" })
        }
        None => json!({ "CheckID": id, "Name": name, "Status": status, "TTL": format!("{ttl_ms}ms") }),
    }
}

pub fn register_service(node: NodeName, service: Service, check: Check) -> Request {
    let Service { id, name, tags, address, port, .. } = &service;
    let body = json!({ "ID": id, "Name": name, "Tags": tags, "Address": address, "Port": port, "Check": definition_of(&check) });
    put("/v1/agent/service/register".to_owned(), body, registration(node, Some(service), check, true))
}

pub fn register_node_check(node: NodeName, check: Check) -> Request {
    let mut body = definition_of(&check);
    body["ID"] = check.id.clone().into();
    put("/v1/agent/check/register".to_owned(), body, registration(node, None, check, true))
}

/// Registers a service through the catalog, on a node that does not report.
pub fn register_external(node: NodeName, service: Service, check: Check) -> Request {
    let Service { id, name, tags, address, port, .. } = &service;
    let body = json!({
        "Node": node.1,
        "Address": "10.9.2.1",
        "Service": { "ID": id, "Service": name, "Tags": tags, "Address": address, "Port": port },
        "Check": { "CheckID": check.id, "Name": check.name, "Status": word_for(check.status()), "ServiceID": id },
    });
    put("/v1/catalog/register".to_owned(), body, registration(node, Some(service), check, false))
}

pub fn update_check((datacenter, node): NodeName, id: &str, status: Status) -> Request {
    let result = Some(CheckResult { check_id: id.to_owned(), status: status.into(), ..CheckResult::default() });
    let path = format!("/v1/agent/check/{}/{id}", ["fail", "warn", "pass"][status as usize]);
    put(path, Value::Null, Kind::UpdateCheck(UpdateCheck { datacenter, node, result }))
}

pub fn deregister_service((datacenter, node): NodeName, id: &str) -> Request {
    let command = Deregister { datacenter, node, service_id: id.to_owned(), must_exist: true, ..Deregister::default() };
    put(format!("/v1/agent/service/deregister/{id}"), Value::Null, Kind::Deregister(command))
}

pub fn deregister_node((datacenter, node): NodeName) -> Request {
    let body = json!({ "Node": node });
    put(
        "/v1/catalog/deregister".to_owned(),
        body,
        Kind::Deregister(Deregister { datacenter, node, ..Deregister::default() }),
    )
}
