//! The warnings that `quorate status` gives about services and hosts.

use crate::proto::own::finding::Severity;
use crate::proto::own::{Finding, HostStatus, ServiceStatus};

/// The most services, and the most hosts, that get a warning each. The rest are only counted.
const NAMED_MAX: usize = 10;

pub fn findings(services: &[ServiceStatus], hosts: &[HostStatus]) -> Vec<Finding> {
    let lost = hosts.iter().filter_map(|HostStatus { name, state, refusal, .. }| match &state[..] {
        "lost" => {
            let remedy = format!("Start its agent. If it is gone for good, run `quorate host forget {name}`.");
            Some(warning(format!("Host {name} is lost: its agent does not answer."), remedy))
        }
        _ if refusal.is_empty() => None,
        _ => Some(warning(
            format!("Host {name} starts nothing new: {refusal}."),
            "Its instances go on meanwhile.".to_owned(),
        )),
    });
    let mut services = Vec::from_iter(services);
    services.sort_by_key(|service| service.healthy > 0);
    let fails = services.into_iter().filter_map(|service| {
        let retry =
            if service.failure.is_empty() { "" } else { " Apply another spec, or `restart` to try this one again." };
        Some(warning(
            problem_of(service)?,
            format!("See `quorate service status {}`, and its logs.{retry}", service.name),
        ))
    });
    [
        truncated(fails.collect(), "services need attention", "service"),
        truncated(lost.collect(), "hosts need attention", "host"),
    ]
    .concat()
}

fn warning(problem: String, remedy: String) -> Finding {
    Finding { severity: Severity::Warning.into(), problem: problem.replace(char::is_control, " "), remedy }
}

fn problem_of(service: &ServiceStatus) -> Option<String> {
    let ServiceStatus { name, healthy, wanted, updating, notes, instances, .. } = service;
    let fails = instances.iter().find(|each| !each.healthy && !each.note.is_empty());
    let cause = notes.first().or(fails.map(|each| &each.note)).map(|note| format!(": {note}")).unwrap_or_default();
    let is_wanted = service.desired == "run" && *wanted > 0;
    if is_wanted && *healthy == 0 {
        Some(format!("Service {name} is down, with 0 of {wanted} healthy{cause}."))
    } else if is_wanted && healthy + updating < *wanted {
        Some(format!("Service {name} is short, with {healthy} of {wanted} healthy{cause}."))
    } else {
        let is_stuck = service.state == "invalid" || (is_wanted && !service.failure.is_empty());
        let has_no_room = is_wanted && notes.iter().any(|note| note.starts_with("no host fits"));
        let problem =
            is_stuck.then_some("does not run what was applied").or(has_no_room.then_some("cannot replace an instance"));
        problem.map(|problem| format!("Service {name} {problem}{cause}."))
    }
}

fn truncated(mut findings: Vec<Finding>, problem: &str, command: &str) -> Vec<Finding> {
    let rest = findings.len().saturating_sub(NAMED_MAX);
    findings.truncate(NAMED_MAX);
    findings.extend(
        (rest > 0).then(|| warning(format!("{rest} more {problem}."), format!("See `quorate {command} list`."))),
    );
    findings
}
