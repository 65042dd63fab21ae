//! The ways in which answers to the random requests may differ. Each has the name that docs/consul-api.md gives it.

use std::fmt;

use serde_json::{Map, Value, json};

use super::generate::{OWN_NODE, PROBE, Request};
use crate::support::http::Reply;

#[derive(Clone, PartialEq)]
pub struct Answer {
    pub status: u16,
    /// `X-Consul-Index`.
    pub index: Option<u64>,
    pub is_json: bool,
    /// The JSON, or else the text as a string.
    pub body: Value,
}

impl Answer {
    pub fn of(reply: &Reply) -> Self {
        let is_json = reply.header("content-type") == Some("application/json") && !reply.text.is_empty();
        // Clients ignore the index of a failure.
        let index = reply.header("x-consul-index").filter(|_| reply.status < 500).map(|index| index.parse().unwrap());
        Self {
            status: reply.status,
            index,
            is_json,
            body: if is_json { reply.json() } else { reply.text.as_str().into() },
        }
    }

    /// Sorts the lists that Consul returns in the order of a hash map or of random ids, or that `passing` has shuffled.
    pub fn sort_unordered(&mut self, request: &Request) {
        fn sort(list: &mut Value, key: impl Fn(&Value) -> &Value) {
            list.as_array_mut().into_iter().for_each(|list| list.sort_by_key(|item| key(item).to_string()));
        }
        if request.path.starts_with("session/") {
            sort(&mut self.body, |session| &session["ID"]);
        } else if request.path.starts_with("catalog/services") {
            self.body.as_object_mut().into_iter().flatten().for_each(|(_, tags)| sort(tags, |tag| tag));
        } else if request.path.starts_with("health/service/") && request.path.contains("passing") {
            sort(&mut self.body, |health| &health["Service"]["ID"]);
            sort(&mut self.body, |health| &health["Node"]["Node"]);
        } else if request.path.starts_with("agent/health/") {
            sort(&mut self.body, |health| &health["Service"]["ID"]);
            each_object(&mut self.body, &mut |health| {
                health.get_mut("Checks").into_iter().for_each(|checks| sort(checks, |check| &check["CheckID"]));
            });
        }
    }

    fn says(&self, status: u16, start: &str) -> bool {
        self.status == status && self.body.as_str().is_some_and(|text| text.starts_with(start))
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}, index {:?}, {:.4000}", self.status, self.index, self.body.to_string())
    }
}

/// Removes one kind of difference from the answers of Consul and Quorate.
type Allowance = fn(&Request, &mut [Answer; 2]);

const ALLOWANCES: [(&str, Allowance); 11] = [
    ("Unknown ids", |_, answers| pair_errors(answers, UNKNOWN_IDS)),
    ("Statuses of mistakes", |_, answers| pair_errors(answers, STATUSES)),
    ("Wording", wording),
    ("Empty for null", empty_for_null),
    ("Newer fields", newer_fields),
    ("The members' records", members_records),
    ("Output of probes", output_of_probes),
    ("The agent's health", agents_health),
    ("ContentHash", content_hash),
    ("Read-only transactions", read_only_transactions),
    ("Unchanged writes", unchanged_writes),
];

/// Applies all allowances, and returns the names of those that changed something.
pub fn apply(request: &Request, answers: &mut [Answer; 2]) -> Vec<&'static str> {
    let changes = |(name, allow): (_, Allowance)| {
        let before = answers.clone();
        allow(request, answers);
        (*answers != before).then_some(name)
    };
    ALLOWANCES.into_iter().filter_map(changes).collect()
}

/// The allowance for an `X-Consul-Index` that has moved on only one of the servers, if there is one.
pub fn for_moved_index(request: &Request, consul: &Answer) -> Option<&'static str> {
    let is_exact = request.path.starts_with("session/") || (request.path.starts_with("kv/") && consul.status == 200);
    (!is_exact).then_some("What moves an index")
}

/// The status and the start of the text of Consul's answer, and then those of Quorate's.
type ErrorPair = (u16, &'static str, u16, &'static str);

const UNKNOWN_IDS: &[ErrorPair] = &[
    (200, "", 404, "Unknown service ID"),
    (200, "", 404, "Unknown check ID"),
    (500, "CheckID", 404, "Unknown check ID"),
    (500, "ServiceID", 404, "ServiceID"),
];

const STATUSES: &[ErrorPair] = &[(500, "strconv.ParseUint", 400, "?")];

const WORDINGS: &[ErrorPair] = &[
    (400, "Request decode failed", 400, "Request decode failed"),
    (400, "Failed to parse body", 400, "Failed to parse body"),
    (400, "Conflicting flags", 400, "Conflicting flags"),
    (400, "Invalid check: Interval must be > 0", 400, "Invalid check: Interval must be > 0"),
    (400, "Invalid Service Meta", 400, "Invalid Service Meta"),
    (400, "Invalid Weights", 400, "Invalid Weights"),
    (404, "No service registered", 404, "ServiceID"),
    (404, "No service registered", 404, "Unknown service ID"),
    (500, "Failed to create boolean expression evaluator", 500, "bad filter"),
    (500, "failed inserting service: Invalid Service Meta", 500, "Invalid Service Meta"),
    (500, "failed inserting check: Missing service", 500, "failed inserting check: Missing service"),
    (500, "Bad node ID", 500, "Bad node ID"),
    (500, "Session TTL", 500, "Session TTL"),
];

fn pair_errors([consul, quorate]: &mut [Answer; 2], pairs: &[ErrorPair]) {
    if pairs.iter().any(|&(status, start, own_status, own)| consul.says(status, start) && quorate.says(own_status, own))
    {
        *consul = quorate.clone();
    }
}

fn wording(request: &Request, answers: &mut [Answer; 2]) {
    pair_errors(answers, WORDINGS);
    // On this route, Consul's errors about a filter have no common start.
    if request.path.starts_with("agent/checks?filter=") {
        pair_errors(answers, &[(500, "", 500, "bad filter")]);
    }
    if request.path.ends_with("nothing") {
        pair_errors(answers, &[(404, "", 404, "Consul's API has no such path")]);
    }
    each_object(&mut answers[0].body, &mut |check| {
        if let Some(notes) = check.get_mut("Notes").filter(|notes| notes.to_string().contains("no reason was provided"))
        {
            *notes = json!("No reason was given.");
        }
    });
}

fn each_object(value: &mut Value, visit: &mut dyn FnMut(&mut Map<String, Value>)) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| each_object(item, visit)),
        Value::Object(fields) => {
            visit(fields);
            fields.values_mut().for_each(|field| each_object(field, visit));
        }
        _ => {}
    }
}

/// Removes these fields from each object in both answers for which `applies` holds.
fn ignore(answers: &mut [Answer], fields: &[&str], applies: impl Fn(&Map<String, Value>) -> bool) {
    for answer in answers {
        each_object(&mut answer.body, &mut |object| {
            if applies(object) {
                fields.iter().for_each(|field| _ = object.remove(*field));
            }
        });
    }
}

fn has(object: &Map<String, Value>, field: &str, text: &str) -> bool {
    object.get(field).is_some_and(|value| value == text)
}

fn empty_for_null(_: &Request, [consul, _]: &mut [Answer; 2]) {
    each_object(&mut consul.body, &mut |object| {
        for (name, value) in object.iter_mut().filter(|(_, value)| value.is_null()) {
            match name.as_str() {
                "Meta" | "NodeMeta" | "TaggedAddresses" => *value = json!({}),
                "Services" | "ServiceTags" | "NodeChecks" => *value = json!([]),
                _ => {}
            }
        }
    });
}

fn newer_fields(_: &Request, answers: &mut [Answer; 2]) {
    ignore(&mut answers[1..], &["Interval", "Timeout"], |object| object.contains_key("CheckID"));
    ignore(&mut answers[1..], &["Datacenter"], |object| object.contains_key("Weights"));
}

fn members_records(request: &Request, answers: &mut [Answer; 2]) {
    let is_own_node = |object: &Map<_, _>| has(object, "Node", OWN_NODE) && object.contains_key("Address");
    ignore(answers, &["ID", "Address", "TaggedAddresses", "Meta", "NodeMeta"], is_own_node);
    ignore(answers, &["Meta", "Port", "ServiceMeta", "ServicePort", "CreateIndex", "ModifyIndex"], |object| {
        has(object, "Service", "consul") || has(object, "ServiceName", "consul")
    });
    ignore(answers, &["CreateIndex", "ModifyIndex"], |object| {
        has(object, "Node", OWN_NODE) && !object.contains_key("ServiceID") && object.contains_key("Datacenter")
    });
    if request.path.starts_with("status/") {
        let is_address = |text: &str| text.parse::<std::net::SocketAddr>().is_ok();
        let addresses = answers
            .iter_mut()
            .filter_map(|answer| answer.body.pointer_mut(if request.path.ends_with("peers") { "/0" } else { "" }));
        addresses
            .filter(|address| address.as_str().is_some_and(is_address))
            .for_each(|address| *address = json!("an address"));
    }
}

fn output_of_probes(_: &Request, answers: &mut [Answer; 2]) {
    ignore(answers, &["Output"], |check| {
        check.get("CheckID").and_then(Value::as_str).is_some_and(|id| id.starts_with(PROBE))
    });
}

fn agents_health(request: &Request, answers: &mut [Answer; 2]) {
    answers[0].is_json &= !answers[0].says(404, "ServiceId");
    ignore(answers, &["Type", "Definition"], |_| request.path.starts_with("agent/health/"));
}

fn content_hash(request: &Request, answers: &mut [Answer; 2]) {
    if request.path.starts_with("agent/service/") && request.method == "GET" {
        ignore(answers, &["ContentHash"], |_| true);
        answers[1].index = None;
    }
}

/// Consul 1.7.3 reports a new index for a write that changed nothing. What is stored is compared by later reads.
fn unchanged_writes(request: &Request, answers: &mut [Answer; 2]) {
    ignore(answers, &["ModifyIndex"], |entry| request.path == "txn" && entry.get("Value").is_some_and(Value::is_null));
}

fn read_only_transactions(_: &Request, answers: &mut [Answer; 2]) {
    let fields = ["Index", "LastContact", "KnownLeader", "ConsistencyLevel"];
    ignore(&mut answers[..1], &fields, |outcome| outcome.contains_key("Results"));
}
