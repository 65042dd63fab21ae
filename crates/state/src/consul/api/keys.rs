//! `/v1/kv`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;

use super::{Call, Plan, reply};
use crate::auth::Right;
use crate::consul::{KEY_BYTES_MAX, OperationFailure, Outcome, Refusal, Rights, VALUE_BYTES_MAX, View};
use crate::proto::consul::command::Kind;
use crate::proto::consul::key_operation::Verb;
use crate::proto::consul::{HttpResponse, KeyEntry, KeyOperation, Scope, Txn};

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ShownKey<'a> {
    lock_index: u64,
    key: &'a str,
    flags: u64,
    value: Option<String>,
    #[serde(skip_serializing_if = "str::is_empty")]
    session: &'a str,
    create_index: u64,
    modify_index: u64,
}

pub fn shown(entry: &KeyEntry, shows_value: bool) -> ShownKey<'_> {
    let &KeyEntry { ref key, ref value, flags, ref session, lock_index, create_index, modify_index } = entry;
    let value = (shows_value && !value.is_empty()).then(|| BASE64_STANDARD.encode(value));
    ShownKey { lock_index, key, flags, value, session, create_index, modify_index }
}

pub fn check_key(key: &str) -> Result<(), Refusal> {
    let refusal = || Refusal::bad(format!("a key has at most {KEY_BYTES_MAX} bytes"));
    (key.len() <= KEY_BYTES_MAX).then_some(()).ok_or_else(refusal)
}

pub fn plan(call: &Call, key: &str) -> Result<Plan, Refusal> {
    call.allow(&["GET", "PUT", "DELETE"])?;
    check_key(key)?;
    let (query, key, bytes_max) = (call.query, key.to_owned(), call.surroundings.response_bytes_max());
    match call.request.method.as_str() {
        "GET" if query.has("keys") => {
            // Consul also takes the name as its early releases misspelt it.
            let separator = query.get("separator").or(query.get("seperator")).unwrap_or_default().to_owned();
            Ok(Plan::read(Scope::prefix(&key), move |view, rights| {
                list_names(view, rights, &key, &separator, bytes_max)
            }))
        }
        "GET" if query.has("recurse") => Ok(Plan::read(Scope::prefix(&key), move |view, rights| {
            let mut entries = readable(view, rights, &key).map(|entry| shown(entry, true)).peekable();
            if entries.peek().is_some() { reply::list(entries, bytes_max) } else { Ok(reply::empty(404)) }
        })),
        "DELETE" if query.has("recurse") => write(call, Verb::DeleteTree, key, &["recurse", "cas"]),
        _ if key.is_empty() => Err(Refusal::bad("Missing key name")),
        "GET" => {
            let is_raw = query.has("raw");
            Ok(Plan::read(Scope::key(&key), move |view, rights| match view.key(&key) {
                _ if !rights.to_key(Right::Read, &key) => Err(Refusal::denied()),
                None => Ok(reply::empty(404)),
                Some(entry) if is_raw => Ok(reply::text(200, entry.value.clone())),
                Some(entry) => Ok(reply::json(&[shown(entry, true)])),
            }))
        }
        "DELETE" => write(call, if query.has("cas") { Verb::DeleteCas } else { Verb::Delete }, key, &[]),
        _ => {
            let verbs = [("cas", Verb::Cas), ("acquire", Verb::Lock), ("release", Verb::Unlock)];
            let verb = verbs.into_iter().find(|(name, _)| query.has(name)).map_or(Verb::Set, |(_, verb)| verb);
            write(call, verb, key, &verbs.map(|(name, _)| name))
        }
    }
}

fn readable<'a>(view: &'a View, rights: &'a Rights, prefix: &'a str) -> impl Iterator<Item = &'a KeyEntry> {
    view.keys_under(prefix).map(|entry| &**entry).filter(|entry| rights.to_key(Right::Read, &entry.key))
}

/// Lists the keys under `prefix`, each cut off after its first separator past the prefix.
fn list_names(
    view: &View,
    rights: &Rights,
    prefix: &str,
    separator: &str,
    bytes_max: usize,
) -> Result<HttpResponse, Refusal> {
    let mut last = None;
    let names = readable(view, rights, prefix).map(|KeyEntry { key, .. }| {
        let found = key[prefix.len()..].find(separator).filter(|_| !separator.is_empty());
        found.map_or(key.as_str(), |at| &key[..prefix.len() + at + separator.len()])
    });
    let mut names = names.filter(|&name| last.replace(name) != Some(name)).peekable();
    if names.peek().is_some() || prefix.is_empty() { reply::list(names, bytes_max) } else { Ok(reply::empty(404)) }
}

/// Plans one write. At most one of the parameters in `exclusive` may be given.
fn write(call: &Call, verb: Verb, key: String, exclusive: &[&str]) -> Result<Plan, Refusal> {
    let Call { request, query, .. } = call;
    if let [first, second, ..] = Vec::from_iter(exclusive.iter().filter(|name| query.has(name)))[..] {
        return Err(Refusal::bad(format!("Conflicting flags: {first} and {second}")));
    }
    let number = |name: &str| {
        let bad = |text| Refusal::bad(format!("?{name}= takes a whole number that is not negative, and not {text:?}"));
        query.get(name).map_or(Ok(0), |text| text.parse().map_err(|_| bad(text)))
    };
    let mut operation = KeyOperation { verb: verb.into(), key, index: number("cas")?, ..KeyOperation::default() };
    if request.method == "PUT" {
        if request.body.len() > VALUE_BYTES_MAX {
            return Err(Refusal::too_large(format!("Value exceeds {VALUE_BYTES_MAX} byte limit")));
        }
        operation.session = query.get("acquire").or(query.get("release")).unwrap_or_default().to_owned();
        (operation.value, operation.flags) = (request.body.clone(), number("flags")?);
    }
    Ok(Plan::write(Kind::Txn(Txn { operations: vec![operation] }), |outcome| match outcome {
        Outcome::Txn(Err(mut failures)) => match failures.pop() {
            Some((_, OperationFailure::Invalid(text))) => Err(Refusal::failed(text)),
            _ => Ok(reply::json(&false)),
        },
        _ => Ok(reply::json(&true)),
    }))
}
