//! `/v1/txn`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::json::Fields;
use super::keys::{ShownKey, check_key, shown};
use super::{Call, Plan, reply};
use crate::consul::{OperationFailure, Outcome, Refusal, TxnOutcome, VALUE_BYTES_MAX};
use crate::proto::consul::command::Kind;
use crate::proto::consul::key_operation::Verb;
use crate::proto::consul::{HttpResponse, KeyOperation, Scope, Txn};

const OPERATIONS_MAX: usize = 128;

#[derive(Serialize)]
struct ShownResult<'a> {
    #[serde(rename = "KV")]
    key: ShownKey<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ShownOutcome<'a> {
    results: Option<Vec<ShownResult<'a>>>,
    errors: Option<Vec<Value>>,
}

pub fn plan(call: &Call) -> Result<Plan, Refusal> {
    call.allow(&["PUT"])?;
    let listed: Option<Vec<Map<String, Value>>> = serde_json::from_slice(&call.request.body)
        .map_err(|error| Refusal::bad(format!("Failed to parse body: {error}")))?;
    let listed = listed.unwrap_or_default();
    if listed.len() > OPERATIONS_MAX {
        return Err(Refusal::too_large(format!(
            "Transaction contains too many operations ({} > {OPERATIONS_MAX})",
            listed.len()
        )));
    }
    let operations = listed.into_iter().map(|fields| operation_of(&fields.into())).collect::<Result<Vec<_>, _>>()?;
    let bytes_max = call.surroundings.response_bytes_max();
    if !operations.iter().all(KeyOperation::only_reads) {
        return Ok(Plan::write(Kind::Txn(Txn { operations }), move |outcome| match outcome {
            Outcome::Txn(outcome) => response_to(&outcome, bytes_max)
                .map_err(|_| Refusal::failed("the transaction took effect, but its reads return too much to be sent")),
            _ => Err(Refusal::failed("the transaction has no outcome")),
        }));
    }
    let scope = match &operations[..] {
        [only] if !only.covers_tree() => Scope::key(&only.key),
        _ => Scope::prefix(""),
    };
    Ok(Plan::read_without_index(scope, move |view, rights| {
        if !operations.iter().all(|operation| view.may_run(operation, rights)) {
            return Err(Refusal::denied());
        }
        response_to(&view.read_txn(&operations), bytes_max)
    }))
}

fn operation_of(fields: &Fields) -> Result<KeyOperation, Refusal> {
    let other =
        || Refusal::bad("a transaction takes only KV operations; use /v1/catalog for nodes, services and checks");
    let fields = fields.object("KV")?.ok_or_else(other)?;
    let (name, key) = (fields.text("Verb")?, fields.text("Key")?);
    let is_as_written = name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
    let verb = Verb::from_str_name(&name.to_ascii_uppercase().replace('-', "_")).filter(|_| is_as_written);
    let verb = verb.ok_or_else(|| Refusal::bad(format!("unknown KV verb {name:?}")))?;
    let value = BASE64_STANDARD.decode(fields.text("Value")?);
    let value = value
        .map_err(|error| Refusal::bad(format!("Failed to parse body: the value of {key:?} is not base64: {error}")))?;
    if value.len() > VALUE_BYTES_MAX {
        return Err(Refusal::too_large(format!(
            "Value for key {key:?} is too large ({} > {VALUE_BYTES_MAX} bytes)",
            value.len()
        )));
    }
    check_key(&key)?;
    let (flags, index, session) = (fields.value("Flags")?, fields.value("Index")?, fields.text("Session")?);
    let operation = KeyOperation { verb: verb.into(), key, value: value.into(), flags, index, session };
    if operation.key.is_empty() && !operation.covers_tree() {
        return Err(Refusal::bad("Must provide key"));
    }
    Ok(operation)
}

fn response_to(outcome: &TxnOutcome, bytes_max: usize) -> Result<HttpResponse, Refusal> {
    match outcome {
        Ok(results) => {
            let values =
                results.iter().filter(|result| result.shows_value).map(|result| result.entry.value.len() / 3 * 4);
            reply::check_size(values.sum(), bytes_max)?;
            let results = results.iter().map(|result| ShownResult { key: shown(&result.entry, result.shows_value) });
            Ok(reply::json(&ShownOutcome { results: Some(results.collect()), errors: None }))
        }
        Err(failures) => {
            let errors = failures.iter().map(|(at, OperationFailure::Unmet(text) | OperationFailure::Invalid(text))| {
                json!({ "OpIndex": at, "What": text })
            });
            Ok(HttpResponse {
                status: 409,
                ..reply::json(&ShownOutcome { results: None, errors: Some(errors.collect()) })
            })
        }
    }
}
