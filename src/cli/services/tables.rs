//! Formats services and hosts as tables for people to read.

use quorate_state::proto::own::{HostStatus, InstanceStatus, ServiceStatus, ServicesResponse};
use quorate_state::units::show_size;

use crate::cli::output::table;

fn headed<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Vec<String> {
    table([headings.map(str::to_owned)].into_iter().chain(rows))
}

fn summary(service: &ServiceStatus) -> Vec<String> {
    let ServiceStatus { name, state, healthy, wanted, version, notes, .. } = service;
    let first = format!("{name} is {state}, with {healthy} of {wanted} healthy, at version {version}");
    [&first].into_iter().chain(notes).map(|line| line.replace(char::is_control, " ")).collect()
}

/// Summarizes a service on one line, with the note on its first unhealthy instance.
pub fn standing(service: &ServiceStatus) -> String {
    let fails = service.instances.iter().find(|each| !each.healthy && !each.note.is_empty());
    let cause = fails.map(|each| format!("instance {}: {}", each.id, each.note.replace(char::is_control, " ")));
    Vec::from_iter(summary(service).into_iter().chain(cause)).join("; ")
}

pub fn service(service: &ServiceStatus) -> Vec<String> {
    let row = |each: &InstanceStatus| {
        let InstanceStatus { id, host, state, healthy, address, pid, crashes, version, note, .. } = each.clone();
        let (healthy, pid) =
            (if healthy { "yes" } else { "no" }, if pid == 0 { String::new() } else { pid.to_string() });
        [id.to_string(), state, healthy.to_owned(), host, address, pid, crashes.to_string(), version, note]
    };
    let headings = ["ID", "STATE", "HEALTHY", "HOST", "ADDRESS", "PID", "CRASHES", "VERSION", "NOTE"];
    let rows = (!service.instances.is_empty()).then(|| headed(headings, service.instances.iter().map(row)));
    [summary(service), rows.unwrap_or_default()].concat()
}

pub fn services(response: &ServicesResponse) -> Vec<String> {
    let row = |each: &ServiceStatus| {
        let ServiceStatus { name, state, healthy, wanted, version, notes, .. } = each.clone();
        [name, state, format!("{healthy}/{wanted}"), version, notes.join("; ")]
    };
    let mut lines = headed(["NAME", "STATE", "HEALTHY", "VERSION", "NOTE"], response.services.iter().map(row));
    lines.extend(response.locked.then(|| "The service lock is on, so nothing starts.".to_owned()));
    lines
}

pub fn hosts(hosts: &[HostStatus]) -> Vec<String> {
    let row = |each: &HostStatus| {
        let HostStatus {
            name,
            state,
            datacenter,
            address,
            instances,
            cpu,
            cpu_used,
            memory,
            memory_used,
            labels,
            unenforced,
            has_agent,
            refusal,
        } = each.clone();
        let state = if refusal.is_empty() { state } else { format!("{state}, refusing") };
        let known = |text: String| if address.is_empty() { "-".to_owned() } else { text };
        let cpu = format!("{cpu_used}/{}", known(cpu.to_string()));
        let memory = format!("{}/{}", show_size(memory_used), known(show_size(memory)));
        let (datacenter, address) = (known(datacenter), known(address.clone()));
        let labels = Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))).join(",");
        let enforced = match (has_agent, unenforced.is_empty()) {
            (false, _) => "-",
            (true, true) => "yes",
            (true, false) => "no",
        };
        [name, state, datacenter, address, instances.to_string(), cpu, memory, enforced.to_owned(), labels]
    };
    headed(
        ["NAME", "STATE", "DATACENTER", "ADDRESS", "INSTANCES", "CPU", "MEMORY", "ENFORCED", "LABELS"],
        hosts.iter().map(row),
    )
}
