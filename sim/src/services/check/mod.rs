//! Checks the processes that ran on the hosts against their placements, the hosts' resources and the service lock, and
//! runs the other checkers of services.

pub mod commands;
mod decision;
mod desired_state;
mod history;
mod pace;
mod placing;
mod reverts;
mod signals;
mod starts;
mod stops;
pub mod waits;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use quorate_remote::services::agent::PERMIT_TIME;
use quorate_state::proto::mvcc::KeyValue;
use serde_json::Value;

use self::history::History;
use self::waits::Verdict;
use crate::check::Violation;
use crate::check::applied_changes::AppliedChanges;
use crate::consul::record::is_own_record;

pub const HOSTS: usize = 3;
pub const HOST_MILLICORES: u64 = 2000;
pub const TTL: Duration = Duration::from_secs(3);
pub const FIXED_PORT: i64 = 80;
const LOCK: &[u8] = b"/quorate/service-lock";

/// The record of one fake process that an agent started for an instance.
#[derive(Clone, Debug)]
pub struct Process {
    pub host: usize,
    /// Identifies one boot of one machine. It differs between a clone and its original, and from one boot to the next.
    pub boot: u64,
    /// Counts the agents of that boot, up to the one that started the process.
    pub agent: u32,
    /// The host's address as the process was told it. The same goes for `datacenter`.
    pub address: String,
    pub datacenter: String,
    pub listens_from: Duration,
    /// How many of its forked processes the watchdog's signals miss. `others_hit` counts unrelated ones
    /// that they reach.
    pub left_behind: usize,
    pub others_hit: usize,
    pub service: String,
    pub id: i64,
    pub instance_count: i64,
    pub token: i64,
    pub port: i64,
    pub command: String,
    /// The value of the variable `STAGE`, which only some specs set.
    pub stage: Option<String>,
    pub millicores: u64,
    /// Whether this is the first process of its placement, rather than a restart.
    pub is_first: bool,
    pub began: Duration,
    pub ends: Duration,
    /// When the process would end if it had no deadline.
    pub finishes: Duration,
    pub is_frozen: bool,
    /// When it last got SIGSTOP.
    pub frozen_at: Option<Duration>,
    /// When it got SIGTERM.
    pub terminated_at: Option<Duration>,
}

/// A service as the operator wants it to run.
#[derive(Clone, Debug)]
pub struct ExpectedService {
    pub service: &'static str,
    pub command: String,
    pub instances: i64,
}

/// What the agents ran and the operator saw during a run.
#[derive(Clone, Debug, Default)]
pub struct Record {
    /// Every process that an agent started, in the order of their starts.
    pub processes: Vec<Process>,
    /// A period during which every agent has had the chance to learn of the service lock.
    pub known_lock: Option<Range<Duration>>,
    /// When the services first converged after the faults had ended.
    pub steady_from: Option<Duration>,
    pub verdicts: Vec<Verdict>,
    pub commands: Vec<commands::Done>,
    pub converged: Option<(Vec<KeyValue>, Vec<Process>, Vec<ExpectedService>)>,
}

pub(crate) fn json(kv: &KeyValue) -> Value {
    serde_json::from_slice(&kv.value).unwrap_or_default()
}

/// Other programs register too, but only an agent's entries, and those of Consul's workload, have `@` in their key.
fn is_an_agents_entry(kv: &&KeyValue) -> bool {
    kv.key.starts_with(b"/quorate/registry/") && kv.key.contains(&b'@') && !is_own_record(&kv.key)
}

/// Checks that exactly the wanted instances run, with ids from 0 and once each, and that the registry lists just those.
pub fn converged(state: &[KeyValue], running: &[Process], wanted: &[ExpectedService]) -> Result<(), String> {
    let owed =
        wanted.iter().flat_map(|each| (0..each.instances).map(|id| (each.service, id, &each.command[..], false)));
    let (mut owed, mut found) = (
        Vec::from_iter(owed),
        Vec::from_iter(running.iter().map(|each| (&each.service[..], each.id, &each.command[..], each.is_frozen))),
    );
    owed.sort_unstable();
    found.sort_unstable();
    if owed != found {
        let rollouts = state.iter().filter(|kv| kv.key.starts_with(b"/quorate/rollouts/")).map(json);
        let causes = Vec::from_iter(rollouts.map(|rollout| {
            format!("{} {} {}", rollout["desired"], rollout["shortage"], rollout["rejected"]["reason"])
        }));
        let keys = Vec::from_iter(state.iter().map(|kv| &kv.key));
        return Err(format!("{found:?} run in place of {owed:?}: {causes:?}, with the keys {keys:?}"));
    }
    let entries = state.iter().filter(is_an_agents_entry);
    let listed = BTreeSet::from_iter(entries.map(|kv| format!("{} {}", kv.key.escape_ascii(), json(kv)["Addr"])));
    let entry = |Process { host, service, id, port, address, datacenter, .. }: &Process| {
        format!("/quorate/registry/{service}/{datacenter}/{id}@h{host} \"{address}:{port}\"")
    };
    let placements = state.iter().filter(|kv| kv.key.starts_with(b"/quorate/placements/")).count();
    if listed != running.iter().map(entry).collect() || placements != running.len() {
        return Err(format!("the registry has {listed:?}, and there are {placements} placements, for {running:?}"));
    }
    Ok(())
}

pub fn judge(record: &Record, applied_changes: &AppliedChanges, clock_jumps: &[Duration]) -> Vec<Violation> {
    let starts = || record.processes.iter().enumerate().map(|(at, new)| (new, &record.processes[..at]));
    let history = &History::read(applied_changes);
    let runs = history.runs(&record.processes);
    let skips_shutdown_delay = |run| signals::skips_shutdown_delay(run, record.steady_from?, applied_changes);
    let verdicts = [
        (
            "no overcommit",
            placements_fit(applied_changes)
                .or_else(|| decision::find(history, placing::overfills))
                .or_else(|| starts().find_map(overcommits)),
        ),
        ("service lock", placed_under_lock(applied_changes).or_else(|| started_under_lock(record, applied_changes))),
        (
            "at most one",
            starts()
                .find_map(|start| runs_twice(start, clock_jumps))
                .or_else(|| earliest(runs.iter().map(signals::outlives_its_ttl))),
        ),
        ("nothing outlives", record.processes.iter().find_map(outlives)),
        ("true registry", listed_without_listening(record, applied_changes)),
        ("replacements stay", left_its_datacenter(applied_changes)),
        (
            "true verdicts",
            record.verdicts.iter().find_map(|each| waits::judge(each, &record.processes, applied_changes)),
        ),
        (
            "true commands",
            record
                .commands
                .iter()
                .find_map(|done| commands::is_not_stored(done, history))
                .or_else(|| commands::dry_run_is_stored(history)),
        ),
        ("fencing tokens", placing::token_falls(history)),
        ("placement rules", decision::find(history, placing::breaks_a_rule)),
        ("desired state", decision::find(history, desired_state::is_ignored)),
        ("rollout pace", decision::find(history, pace::is_too_fast)),
        ("no needless stop", decision::find(history, stops::is_needless)),
        ("true reverts", decision::find(history, |decision| reverts::is_wrong(decision, history, clock_jumps))),
        ("true starts", earliest(runs.iter().map(starts::is_not_as_placed))),
        ("restart delay", earliest(runs.iter().map(starts::restarts_too_soon))),
        ("true health", earliest(runs.iter().map(starts::is_proven_too_soon))),
        ("stop timeout", earliest(runs.iter().map(signals::ignores_stop_timeout))),
        ("shutdown delay", earliest(runs.iter().map(skips_shutdown_delay))),
    ];
    let violation = |(checker, verdict): (_, Option<_>)| {
        verdict.map(|(at, message)| Violation { checker, message, at, operations: Vec::new() })
    };
    verdicts.into_iter().filter_map(violation).collect()
}

pub(crate) type Problem = Option<(Duration, String)>;

fn earliest(problems: impl Iterator<Item = Problem>) -> Problem {
    problems.flatten().min()
}

fn outlives(process: &Process) -> Problem {
    (process.left_behind + process.others_hit > 0).then(|| (process.began, format!("{process:?} does not end cleanly")))
}

/// Parses the host, service, instance id and fencing token from a key that starts with `prefix`.
fn place_in<'a>(kv: &'a KeyValue, prefix: &str) -> Option<[&'a str; 4]> {
    Vec::from_iter(str::from_utf8(&kv.key).ok()?.strip_prefix(prefix)?.split('/')).try_into().ok()
}

fn listed_without_listening(record: &Record, applied_changes: &AppliedChanges) -> Problem {
    applied_changes.changes().find_map(|(_, change)| {
        let wrong = change.kvs.iter().filter(|kv| kv.version > 0).filter(is_an_agents_entry).find(|entry| {
            !record.processes.iter().any(|Process { service, id, host, port, listens_from, ends, .. }| {
                let key = str::from_utf8(&entry.key).unwrap_or_default();
                *listens_from <= change.known_at.min(*ends)
                    && key.starts_with(&format!("/quorate/registry/{service}/"))
                    && key.ends_with(&format!("/{id}@h{host}"))
                    && json(entry)["address"].as_str().is_some_and(|address| address.ends_with(&format!(":{port}")))
            })
        });
        let reports = change.kvs.iter().filter_map(|kv| Some((kv, place_in(kv, "/quorate/reports/")?)));
        let mut listed = reports.filter(|(kv, _)| json(kv)["is_listed"] == true);
        let unfounded = listed.find(|(_, [_, service, id, token])| {
            let mut all = record.processes.iter().filter(|each| each.listens_from <= change.known_at.min(each.ends));
            !all.any(|each| each.service == *service && each.id.to_string() == *id && each.token.to_string() == *token)
        });
        let kv = wrong.or(unfounded.map(|(kv, _)| kv))?;
        Some((change.known_at, format!("{} is listed, but has never listened", kv.key.escape_ascii())))
    })
}

/// Finds a replacement that was placed outside the datacenter of its last host. The rule applies only to instances
/// whose spec names no datacenter.
fn left_its_datacenter(applied_changes: &AppliedChanges) -> Problem {
    applied_changes.changes().find_map(|(revision, change)| {
        change.kvs.iter().filter(|kv| kv.version == 1).find_map(|kv| {
            let [host, service, id, _] = place_in(kv, "/quorate/placements/")?;
            let read = |key: String| applied_changes.get(key.as_bytes(), revision).map(json);
            let last = read(format!("/quorate/last-hosts/{service}/{id}"))?;
            let is_bound =
                read(format!("/quorate/rollouts/{service}"))?["target"]["spec"]["placement"]["datacenter"].is_null();
            let has_other = applied_changes
                .range(&"/quorate/placements/".into(), b"/quorate/placements0", revision)
                .iter()
                .any(|other| {
                    other.key != kv.key
                        && place_in(other, "/quorate/placements/")
                            .is_some_and(|placement_id| placement_id[1..3] == [service, id])
                });
            let has_left = last["host"] != host
                && !last["datacenter"].is_null()
                && read(format!("/quorate/hosts/{host}"))?["datacenter"] != last["datacenter"];
            (is_bound && has_left && !has_other)
                .then(|| (change.known_at, format!("{} was in {last}", kv.key.escape_ascii())))
        })
    })
}

fn placements_fit(applied_changes: &AppliedChanges) -> Problem {
    let mut placed = BTreeMap::<&[u8], BTreeMap<&[u8], f64>>::new();
    applied_changes.changes().find_map(|(revision, change)| {
        for kv in &change.kvs {
            let Some(placement_id) = kv.key.strip_prefix(b"/quorate/placements/") else { continue };
            placed
                .entry(&placement_id[..2])
                .or_default()
                .insert(placement_id, json(kv)["resources"]["cpu"].as_f64().unwrap_or(0.0));
        }
        let (host, _) =
            placed.iter().find(|(_, shares)| shares.values().sum::<f64>() * 1000.0 > HOST_MILLICORES as f64)?;
        Some((change.known_at, format!("revision {revision} places too much on {}", host.escape_ascii())))
    })
}

fn overcommits((new, earlier): (&Process, &[Process])) -> Problem {
    let beside = Vec::from_iter(earlier.iter().filter(|other| other.boot == new.boot && other.ends > new.began));
    let millicores = beside.iter().map(|other| other.millicores).sum::<u64>() + new.millicores;
    let clashes = millicores > HOST_MILLICORES || beside.iter().any(|other| other.port == new.port);
    clashes.then(|| (new.began, format!("{new:?} started beside {beside:?}")))
}

fn placed_under_lock(applied_changes: &AppliedChanges) -> Problem {
    applied_changes.changes().filter(|&(revision, _)| applied_changes.get(LOCK, revision).is_some()).find_map(
        |(revision, change)| {
            let new = change.kvs.iter().find(|kv| kv.version == 1 && kv.key.starts_with(b"/quorate/placements/"))?;
            Some((change.known_at, format!("revision {revision} makes {}", new.key.escape_ascii())))
        },
    )
}

/// Finds a process that started under the service lock. A host that is cut off cannot know of the lock, and may restart
/// what it has been running.
fn started_under_lock(record: &Record, applied_changes: &AppliedChanges) -> Problem {
    let known_at =
        |kv: &KeyValue| applied_changes.change(kv.mod_revision).map_or(Duration::MAX, |change| change.known_at);
    let has_long_been_on = |now: Duration| {
        let latest = applied_changes.versions(LOCK).iter().rfind(|kv| kv.version <= 1 && known_at(kv) <= now);
        latest.is_some_and(|kv| kv.version == 1 && known_at(kv) + PERMIT_TIME < now)
    };
    let is_known = |now| record.known_lock.as_ref().is_some_and(|time| time.contains(&now));
    let start =
        record.processes.iter().find(|each| is_known(each.began) || (each.is_first && has_long_been_on(each.began)))?;
    Some((start.began, format!("{start:?} started")))
}

/// Finds an `at_most_one` instance that runs twice at once, or whose fencing token fell. A forward jump of the leader's
/// clock can cut its wait short and so excuses an overlap, but the token must rise even then.
fn runs_twice((new, earlier): (&Process, &[Process]), clock_jumps: &[Duration]) -> Problem {
    let is_excused = clock_jumps.iter().any(|&jump| jump <= new.began && new.began <= jump + 2 * TTL);
    let mut same =
        earlier.iter().filter(|other| new.service == "solo" && (&other.service, other.id) == (&new.service, new.id));
    let other = same.find(|other| {
        if other.ends > new.began {
            !is_excused || other.token >= new.token
        } else {
            !is_excused && other.token > new.token
        }
    })?;
    Some((new.began, format!("{new:?} started after or beside {other:?}")))
}
