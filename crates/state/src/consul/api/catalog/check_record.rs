//! Checks as responses show them, and the names of their statuses.

use std::time::Duration;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::consul::api::filter::Shape::{self, List, Record, Text};
use crate::consul::catalog::NodeEntry;
use crate::proto::consul::probe::Kind;
use crate::proto::consul::{Check, Status};

/// A check. Of a probe it has only the kind and the times, since the rest may hold credentials.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ShownCheck<'a> {
    node: &'a str,
    #[serde(rename = "CheckID")]
    check_id: &'a str,
    name: &'a str,
    status: &'a str,
    notes: &'a str,
    output: &'a str,
    #[serde(rename = "ServiceID")]
    service_id: &'a str,
    service_name: &'a str,
    service_tags: &'a [String],
    r#type: &'a str,
    interval: String,
    timeout: String,
    definition: Map<String, Value>,
    create_index: u64,
    modify_index: u64,
}

impl<'a> ShownCheck<'a> {
    pub const SHAPE: Shape = Record(&[
        ("Node", Text),
        ("CheckID", Text),
        ("Name", Text),
        ("Status", Text),
        ("Notes", Text),
        ("Output", Text),
        ("ServiceID", Text),
        ("ServiceName", Text),
        ("ServiceTags", List(&Text)),
        ("Type", Text),
        ("Interval", Text),
        ("Timeout", Text),
    ]);

    pub fn of(entry: &'a NodeEntry, check: &'a Check) -> Self {
        let service = entry.service(&check.service_id);
        let times = check.probe.as_ref().map(|probe| [probe.interval_ms, probe.timeout_ms].map(Duration::from_millis));
        let [interval, timeout] = times.map(|times| times.map(show_duration)).unwrap_or_default();
        Self {
            node: &entry.node().name,
            check_id: &check.id,
            name: &check.name,
            status: name_of(check.status()),
            notes: &check.notes,
            output: &check.output,
            service_id: &check.service_id,
            service_name: service.map_or("", |service| &service.name),
            service_tags: service.map_or(&[], |service| &service.tags),
            r#type: type_of(check),
            interval,
            timeout,
            definition: serde_json::from_str(&check.external_definition).unwrap_or_default(),
            create_index: check.create_index,
            modify_index: check.modify_index,
        }
    }

    /// The check as its own node shows it: with the latest output, and with no indexes, since that output moves none.
    pub fn on_agent(entry: &'a NodeEntry, check: &'a Check) -> Self {
        Self { output: &check.latest_output, create_index: 0, modify_index: 0, ..Self::of(entry, check) }
    }
}

fn type_of(check: &Check) -> &str {
    match check.probe.as_ref().map(|probe| probe.kind()) {
        Some(Kind::Http) => "http",
        Some(Kind::Tcp) => "tcp",
        Some(Kind::Grpc) => "grpc",
        None if !check.by_agent => &check.external_type,
        None if check.ttl_ms > 0 => "ttl",
        None => "maintenance",
    }
}

pub fn name_of(status: Status) -> &'static str {
    match status {
        Status::Critical => "critical",
        Status::Warning => "warning",
        Status::Passing => "passing",
    }
}

pub fn status_named(name: &str) -> Option<Status> {
    [Status::Critical, Status::Warning, Status::Passing].into_iter().find(|&status| name_of(status) == name)
}

/// The status that a registration gives a check. It is critical unless it is named.
pub fn first_status(name: &str) -> Option<Status> {
    if name.is_empty() { Some(Status::Critical) } else { status_named(name) }
}

/// Writes a duration as Go does, such as `1h30m0s` or `1.5s`.
pub fn show_duration(duration: Duration) -> String {
    let (hours, minutes) = (duration.as_secs() / 3600, duration.as_secs() / 60 % 60);
    let seconds = Duration::new(duration.as_secs() % 60, duration.subsec_nanos());
    match (hours, minutes) {
        (0, 0) if !duration.is_zero() => format!("{duration:?}"),
        (0, 0) => "0s".to_owned(),
        (0, _) => format!("{minutes}m{}s", seconds.as_secs_f64()),
        _ => format!("{hours}h{minutes}m{}s", seconds.as_secs_f64()),
    }
}
