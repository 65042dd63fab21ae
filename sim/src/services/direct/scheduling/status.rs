//! Checks what `service status`, `service wait`, `host list` and `quorate status` make of the records.

use std::collections::BTreeSet;

use quorate_state::proto::own::finding::Severity;
use quorate_state::proto::own::{HostStatus, InstanceStatus, ServiceStatus};
use quorate_state::services::keys::{LAST_HOSTS, Name, PlacementId};
use quorate_state::services::records::InstanceHealth::{Proven, Unhealthy};
use quorate_state::services::records::TargetState::{Pause, Run, Stop};
use quorate_state::services::records::{Placement, State};
use quorate_state::services::waiting::Goal;
use quorate_state::services::{hosts, outages, status};

use super::super::{Verdict, same};
use super::records::{Records, reserved};
use super::world::World;

impl World {
    pub fn check_status(&mut self) -> Verdict {
        let (records, view) = (&self.records, self.store.view());
        let only = self.dice.percent(70).then(|| self.dice.pick(&self.services));
        let names = self.services.iter().filter(|name| only.as_ref().is_none_or(|only| only == *name));
        let mut services = Vec::from_iter(names.filter_map(|name| service_status(records, name, only.is_some())));
        services.sort_by_key(|service| service.state == "removed");
        same("the status", status::services(view, only.as_deref()).ok().as_ref(), Some(&services))?;
        same(LAST_HOSTS, status::has_any(view, LAST_HOSTS).ok(), Some(!records.schedule.last_hosts.is_empty()))?;
        services.iter().try_for_each(check_waits)?;
        if self.dice.percent(60) {
            return check_warnings(&services, &[], 1);
        }
        let hosts = Vec::from_iter(self.hosts.iter().filter_map(|name| host_status(records, name)));
        same("the list of hosts", hosts::all(view).ok().as_ref(), Some(&hosts))?;
        check_warnings(&services, &hosts, self.dice.pick(&[1, 1, 1, 5, 11]))
    }
}

fn word(value: impl std::fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}

fn instance_status(records: &Records, place: &PlacementId, placement: &Placement) -> InstanceStatus {
    let report = records.reports.get(place).cloned();
    let state = match &report {
        None if !records.hosts.contains_key(&place.host) => "lost".to_owned(),
        _ if placement.want == Stop => "stopping".to_owned(),
        report => word(report.as_ref().map_or(State::Starting, |report| report.state)),
    };
    let report = report.unwrap_or_default();
    InstanceStatus {
        id: place.id,
        host: place.host.to_string(),
        token: place.token.0,
        version: placement.edition.to_string(),
        healthy: state == "running" && report.fitness != Unhealthy,
        proven: state == "running" && report.fitness == Proven,
        address: report.address.unwrap_or_default(),
        pid: report.pid.unwrap_or_default(),
        crashes: report.crashes,
        note: report.note.unwrap_or_default(),
        state,
    }
}

fn service_status(records: &Records, name: &Name, is_named: bool) -> Option<ServiceStatus> {
    let placed = Vec::from_iter(records.schedule.of(name).map(|(place, it)| instance_status(records, place, it)));
    let count =
        |holds: fn(&&InstanceStatus) -> bool| BTreeSet::from_iter(placed.iter().filter(holds).map(|it| it.id)).len();
    let (running, healthy) = (count(|it| it.state == "running") as u32, count(|it| it.healthy) as u32);
    let mut status =
        ServiceStatus { name: name.to_string(), running, healthy, instances: placed.clone(), ..Default::default() };
    let Some(declaration) = records.services.get(name) else {
        return (!placed.is_empty()).then(|| ServiceStatus { state: "removed".into(), desired: word(Stop), ..status });
    };
    let rollout = records.schedule.rollouts.get(name).filter(|rollout| rollout.since == declaration.created_at);
    let applied = records.service(name).map(|(service, version)| (service.desired, service.spec.instances, version));
    let followed = rollout.map(|rollout| (rollout.desired, rollout.instances, &rollout.target));
    let (desired, wanted) = applied.or(followed).map_or((Run, 0), |it| (it.0, it.1));
    (status.desired, status.wanted) = (word(desired), wanted);
    status.applied_version = applied.or(followed).map(|it| it.2.id.to_string()).unwrap_or_default();
    status.version = status.applied_version.clone();
    status.updating = rollout.map_or(0, |rollout| rollout.updating.len() as u32);
    if let Err(reason) = &declaration.record {
        status.notes.push(format!("its record is invalid, so nothing changes: {reason}"));
    } else if let Some(rollout) = rollout
        && let Some(rejected) = rollout.rejected.as_ref().filter(|it| Some(&it.edition) == applied.map(|it| it.2))
    {
        status.failure = format!("version {} has been reverted: {}", status.applied_version, rejected.reason);
        (status.version, status.notes) = (rollout.target.id.to_string(), vec![status.failure.clone()]);
    }
    if desired == Run {
        for id in (0..wanted).filter(|&id| placed.iter().all(|it| it.id != id)) {
            status.instances.push(InstanceStatus { id, state: "pending".to_owned(), ..Default::default() });
            status.pending += 1;
        }
        status.instances.sort_by_key(|instance| instance.id);
        let lock = records.is_locked.then(|| "the service lock holds back starts".to_owned());
        status.notes.extend(lock.or(rollout.and_then(|rollout| rollout.shortage.clone())));
    } else if desired == Stop && is_named {
        let last = records.schedule.last_hosts.iter().filter(|(key, _)| key.0 == *name).map(|(_, last)| &last.host);
        let silent = last.filter(|host| !records.hosts.contains_key(*host) && records.known_hosts.contains_key(*host));
        let note = |host| format!("the host {host} does not answer, and an instance may run there until it does");
        status.notes.extend(silent.min().map(note));
    }
    let is_in_motion = rollout.is_some_and(|it| it.is_regrouping || it.is_off_spec) || status.updating > 0;
    let states = [
        (applied.is_none(), "invalid"),
        (desired == Stop, if placed.is_empty() { "stopped" } else { "stopping" }),
        (desired == Pause, if placed.iter().all(|it| it.state == "paused") { "paused" } else { "pausing" }),
        (is_in_motion || placed.iter().any(|it| it.version != status.version), "updating"),
        (status.pending > 0, "pending"),
        (healthy < wanted, "unhealthy"),
        (!status.failure.is_empty(), "reverted"),
    ];
    status.state = states.iter().find(|it| it.0).map_or("running", |it| it.1).to_owned();
    status.complete =
        status.state == "running" && applied == followed && !placed.iter().any(|it| it.id < wanted && !it.proven);
    Some(status)
}

fn host_status(records: &Records, name: &Name) -> Option<HostStatus> {
    let (instances, is_drained) = (records.schedule.on(name).count() as u32, records.drains.contains(name));
    let record = records.hosts.get(name).map(Option::as_ref).or(records.known_hosts.get(name).map(Some));
    if record.is_none() && instances == 0 && !is_drained {
        return None;
    }
    let (record, live, (cpu, memory)) = (record.flatten(), records.host(name), reserved(records.schedule.on(name)));
    let states = [(is_drained && instances == 0, "drained"), (live.is_none(), "lost"), (is_drained, "draining")];
    Some(HostStatus {
        name: name.to_string(),
        state: states.iter().find(|it| it.0).map_or("ready", |it| it.1).to_owned(),
        instances,
        cpu_used: cpu as f64 / 1e3,
        memory_used: memory,
        has_agent: live.is_some(),
        refusal: live.and_then(|host| host.refusal.clone()).unwrap_or_default(),
        unenforced: live
            .map_or(Some("no agent is running there".into()), |it| it.unenforced.clone())
            .unwrap_or_default(),
        datacenter: record.map(|host| host.datacenter.clone()).unwrap_or_default(),
        address: record.map(|host| host.address.to_string()).unwrap_or_default(),
        labels: record.map(|host| host.labels.clone()).unwrap_or_default(),
        cpu: record.map_or(0.0, |host| host.capacity.millicores as f64 / 1e3),
        memory: record.map_or(0, |host| host.capacity.memory_bytes),
    })
}

fn check_waits(status: &ServiceStatus) -> Verdict {
    let wait = |goal, version| Goal::named(goal).ok().map(|goal| goal.is_reached(status, version).ok());
    let is_hopeless = ["removed", "invalid"].contains(&&status.state[..]) || !status.failure.is_empty();
    let will_start = status.desired == "run" && status.wanted > 0;
    let placed = || status.instances.iter().filter(|instance| !instance.host.is_empty());
    let version = &status.applied_version[..];
    let found = [wait("running", version), wait("", "other"), wait("stopped", ""), wait("paused", ""), wait("up", "")];
    let expected = [
        Some((!is_hopeless).then_some(status.complete)),
        Some(None),
        Some(Some(!will_start && placed().count() == 0)),
        Some(Some(!will_start && placed().all(|instance| instance.state == "paused"))),
        None,
    ];
    same(("the verdicts of `service wait` for", status), found, expected)
}

/// The words that a warning about the service has to have, if one is due.
fn warning_about(service: &ServiceStatus) -> Option<Vec<String>> {
    let (healthy, wanted) = (service.healthy, if service.desired == "run" { service.wanted } else { 0 });
    let problems = [
        (healthy == 0 && wanted > 0, "is down"),
        (healthy + service.updating < wanted, "is short"),
        (service.state == "invalid" || (wanted > 0 && !service.failure.is_empty()), "does not run what was applied"),
        (wanted > 0 && service.notes.iter().any(|note| note.starts_with("no host fits")), "cannot replace an instance"),
    ];
    let problem = format!("Service {} {}", service.name, problems.iter().find(|it| it.0)?.1);
    let ill = service.instances.iter().filter(|instance| !instance.healthy).map(|instance| &instance.note);
    let cause = service.notes.iter().chain(ill).find(|note| !note.is_empty());
    let remedy = if service.failure.is_empty() { "" } else { "`restart`" };
    Some(vec![problem, cause.map(|cause| cause.replace('\n', " ")).unwrap_or_default(), remedy.to_owned()])
}

/// Checks the warnings for `copies` copies of each service and host, so that there are sometimes too many to name.
fn check_warnings(services: &[ServiceStatus], hosts: &[HostStatus], copies: usize) -> Verdict {
    let (services, hosts) = (vec![services; copies].concat(), vec![hosts; copies].concat());
    let (down, others): (Vec<_>, Vec<_>) = services.iter().partition(|service| service.healthy == 0);
    let about_services = Vec::from_iter(down.into_iter().chain(others).filter_map(warning_about));
    let about_hosts = hosts.iter().filter(|host| host.state == "lost" || !host.refusal.is_empty());
    let about_hosts = about_hosts.map(|host| match host.has_agent {
        true => vec![format!("Host {} starts nothing new: {}", host.name, host.refusal)],
        false => vec![format!("Host {} is lost", host.name)],
    });
    let mut expected = Vec::new();
    for (kind, mut warnings) in [("services", about_services), ("hosts", about_hosts.collect())] {
        if warnings.len() > 10 {
            warnings.splice(10.., [vec![format!("{} more {kind}", warnings.len() - 10)]]);
        }
        expected.append(&mut warnings);
    }
    let found = outages::findings(&services, &hosts);
    let is_right = found.len() == expected.len()
        && found.iter().zip(&expected).all(|(finding, words)| {
            let has = |words: &String| finding.problem.contains(words) || finding.remedy.contains(words);
            finding.severity() == Severity::Warning && words.iter().all(has)
        });
    if is_right { Ok(()) } else { Err(format!("the warnings are {found:?}, and should say {expected:?}")) }
}
