//! Reads the status of services from their keys.

use std::collections::{BTreeMap, BTreeSet};

use super::keys;
use super::keys::{HOSTS, KNOWN_HOSTS, Key, LAST_HOSTS, LOCK, PLACEMENTS, PlacementId, REPORTS, ROLLOUTS, SERVICES};
use super::records::{InstanceHealth, LastHost, Placement, Record, Report, Rollout, Service, State, TargetState};
use crate::error::StoreError;
use crate::keys::View;
use crate::keys::requests::{one_key, with_prefix};
use crate::proto::etcd::RangeRequest;
use crate::proto::mvcc::KeyValue;
use crate::proto::own::{InstanceStatus, ServiceStatus};

/// Beyond this many, pending instances are only counted.
const PENDING_LISTED_MAX: usize = 1000;
pub(super) const PENDING: &str = "pending";

fn get(view: &View, key: impl Into<bytes::Bytes>) -> Result<Option<KeyValue>, StoreError> {
    Ok(view.range(&one_key(key.into()))?.kvs.pop())
}

pub fn has_any(view: &View, prefix: &'static str) -> Result<bool, StoreError> {
    Ok(view.range(&RangeRequest { count_only: true, ..with_prefix(prefix) })?.count > 0)
}

pub fn is_locked(view: &View) -> Result<bool, StoreError> {
    Ok(get(view, LOCK)?.is_some())
}

pub(super) fn rollout(view: &View, name: &str) -> Result<Option<Rollout>, StoreError> {
    Ok(get(view, keys::named(ROLLOUTS, name))?.and_then(|kv| Rollout::decode(&kv.value).ok()))
}

/// The placements of one service, or of all. The keys are ordered by host for the agents, so this scans them all.
pub fn placements(view: &View, service: Option<&str>) -> Result<BTreeMap<PlacementId, Placement>, StoreError> {
    let read = |kv: &KeyValue| match Key::read(&kv.key)? {
        Key::Placement(placement_id) if service.is_none_or(|service| *placement_id.service == *service) => {
            Some((placement_id, Placement::decode(&kv.value).ok()?))
        }
        _ => None,
    };
    Ok(view.range(&with_prefix(PLACEMENTS))?.kvs.iter().filter_map(read).collect())
}

pub(super) fn count_placed(view: &View, name: &str) -> Result<usize, StoreError> {
    Ok(placements(view, Some(name))?.len())
}

fn word(value: impl std::fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}

/// The status of all services, or of `only` if it exists. A removed service is listed while it has instances.
pub fn services(view: &View, only: Option<&str>) -> Result<Vec<ServiceStatus>, StoreError> {
    let mut instances = BTreeMap::<String, Vec<_>>::new();
    for (placement_id, placement) in placements(view, only)? {
        let report = get(view, placement_id.key(REPORTS))?.and_then(|kv| Report::decode(&kv.value).ok());
        let is_lost = report.is_none() && get(view, keys::named(HOSTS, &placement_id.host))?.is_none();
        instances.entry(placement_id.service.to_string()).or_default().push(instance(
            &placement_id,
            placement,
            report,
            is_lost,
        ));
    }
    let request = only.map_or_else(|| with_prefix(SERVICES), |name| one_key(keys::named(SERVICES, name)));
    let (mut all, is_locked) = (Vec::new(), is_locked(view)?);
    for kv in view.range(&request)?.kvs {
        if let Some(Key::Service(name)) = Key::read(&kv.key) {
            let record = Service::decode_as(name, &kv.value);
            let rollout = rollout(view, name)?.filter(|rollout| rollout.since == kv.create_revision());
            let status = ServiceStatus { name: name.to_owned(), ..counted(instances.remove(name).unwrap_or_default()) };
            let mut status = described(status, record, rollout, is_locked);
            if only.is_some() && status.desired == word(TargetState::Stop) {
                status.notes.extend(unconfirmed_stop(view, name)?);
            }
            all.push(status);
        }
    }
    let removed = |(name, left)| ServiceStatus {
        name,
        state: "removed".into(),
        desired: word(TargetState::Stop),
        ..counted(left)
    };
    all.extend(instances.into_iter().map(removed));
    Ok(all)
}

/// A note for a stopped service that last ran on a lost host, which may only be partitioned and still be running it.
fn unconfirmed_stop(view: &View, name: &str) -> Result<Option<String>, StoreError> {
    let records = view.range(&with_prefix(format!("{LAST_HOSTS}{name}/")))?.kvs;
    for host in BTreeSet::from_iter(records.iter().filter_map(|kv| Some(LastHost::decode(&kv.value).ok()?.host))) {
        if get(view, keys::named(HOSTS, &host))?.is_none() && get(view, keys::named(KNOWN_HOSTS, &host))?.is_some() {
            return Ok(Some(format!("the host {host} does not answer, and an instance may run there until it does")));
        }
    }
    Ok(None)
}

fn instance(placement_id: &PlacementId, placement: Placement, report: Option<Report>, is_lost: bool) -> InstanceStatus {
    let Report { state, fitness, address, pid, crashes, note, .. } = report.unwrap_or_default();
    let state = if placement.want == TargetState::Stop { State::Stopping } else { state };
    InstanceStatus {
        id: placement_id.id,
        host: placement_id.host.to_string(),
        state: if is_lost { "lost".to_owned() } else { word(state) },
        healthy: state == State::Running && fitness >= InstanceHealth::Healthy,
        proven: state == State::Running && fitness == InstanceHealth::Proven,
        address: address.unwrap_or_default(),
        pid: pid.unwrap_or(0),
        crashes,
        version: placement.edition.to_string(),
        token: placement_id.token.0,
        note: note.unwrap_or_default(),
    }
}

fn counted(instances: Vec<InstanceStatus>) -> ServiceStatus {
    let count = |holds: fn(&InstanceStatus) -> bool| {
        instances.iter().filter(|each| holds(each)).map(|each| each.id).collect::<BTreeSet<_>>().len() as u32
    };
    let (running, healthy) = (count(|each| each.state == word(State::Running)), count(|each| each.healthy));
    ServiceStatus { running, healthy, instances, ..ServiceStatus::default() }
}

fn described(
    mut status: ServiceStatus,
    record: Result<Service, String>,
    rollout: Option<Rollout>,
    is_locked: bool,
) -> ServiceStatus {
    let (desired, wanted, version) = match (&record, &rollout) {
        (Ok(service), _) => (service.desired, service.spec.instances, service.spec.id(service.restarts)),
        (Err(_), Some(rollout)) => (rollout.desired, rollout.instances, rollout.target.id.to_string()),
        (Err(_), None) => (TargetState::Run, 0, String::new()),
    };
    (status.desired, status.wanted) = (word(desired), wanted);
    (status.applied_version, status.version) = (version.clone(), version);
    let edition = record.as_ref().ok().map(Service::edition);
    status
        .notes
        .extend(record.as_ref().err().map(|reason| format!("its record is invalid, so nothing changes: {reason}")));
    let rejection = rollout.as_ref().and_then(|rollout| Some((rollout.rejected.as_ref()?, &rollout.target.id)));
    // After any change to the spec, even one that makes no new version, the scheduler is about to try it again.
    let rejection = rejection.filter(|(rejected, _)| Some(&rejected.edition) == edition.as_ref());
    if let Some((rejected, target)) = rejection {
        status.failure = format!("version {} has been reverted: {}", rejected.edition.id, rejected.reason);
        status.notes.push(status.failure.clone());
        status.version = target.to_string();
    }

    let placed: BTreeSet<_> = status.instances.iter().map(|each| each.id).collect();
    status.pending = if desired == TargetState::Run { wanted - placed.range(..wanted).count() as u32 } else { 0 };
    let is_outdated = status.instances.iter().any(|each| each.version != status.version);
    let is_updating = is_outdated
        || rollout
            .as_ref()
            .is_some_and(|rollout| !rollout.updating.is_empty() || rollout.is_regrouping || rollout.is_off_spec);
    let obstacle = match rollout.as_ref().and_then(|rollout| rollout.shortage.clone()) {
        _ if desired != TargetState::Run => None,
        _ if is_locked => Some("the service lock holds back starts".to_owned()),
        shortage => shortage,
    };
    let state = match desired {
        _ if record.is_err() => "invalid",
        TargetState::Stop if status.instances.is_empty() => "stopped",
        TargetState::Stop => "stopping",
        TargetState::Pause if status.instances.iter().all(|each| each.state == word(State::Paused)) => "paused",
        TargetState::Pause => "pausing",
        TargetState::Run if is_updating => "updating",
        TargetState::Run if status.pending > 0 => "pending",
        TargetState::Run if status.healthy < wanted => "unhealthy",
        TargetState::Run if rejection.is_some() => "reverted",
        TargetState::Run => "running",
    };
    let is_taken_up = rollout.as_ref().is_some_and(|rollout| {
        (Some(&rollout.target), rollout.desired, rollout.instances) == (edition.as_ref(), desired, wanted)
    });
    let all_are_proven = status.instances.iter().all(|each| each.proven || each.id >= wanted);
    status.complete = state == "running" && is_taken_up && all_are_proven;
    status.updating = rollout.as_ref().map_or(0, |rollout| rollout.updating.len() as u32);
    let missing = (0..wanted).filter(|id| !placed.contains(id)).take(PENDING_LISTED_MAX.min(status.pending as usize));
    status.instances.extend(missing.map(|id| InstanceStatus {
        id,
        state: PENDING.into(),
        ..InstanceStatus::default()
    }));
    status.instances.sort_by_key(|each| each.id);
    status.notes.extend(obstacle);
    ServiceStatus { state: state.to_owned(), ..status }
}
