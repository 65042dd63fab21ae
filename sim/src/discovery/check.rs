//! Checks what the service discovery programs were told against the true history of the keys.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use quorate_state::proto::mvcc::KeyValue;

use crate::Revision;
use crate::check::Violation;
use crate::check::applied_changes::{AppliedChanges, LEASE_STEP_MAX};

pub const ELECTION: &str = "boss";
pub const WRITER_KEY: &str = "scribe";

/// The fencing token and value of each contender in an election, the leader first.
pub type Ranking = Vec<(Revision, Bytes)>;

/// The period during which the job of an election's leader ran.
#[derive(Clone, Debug)]
pub struct Term {
    pub token: Revision,
    pub began: Duration,
    pub ends: Duration,
}

/// Every ranking that one listener of a leader detector was told.
#[derive(Clone, Debug)]
pub struct DetectorLog {
    pub wants_all: bool,
    pub told: Vec<Ranking>,
}

/// The outcome of a write, as the client reported it.
#[derive(Clone, Copy, Debug)]
pub enum Written {
    At(Revision),
    InDoubt,
    Not,
}

/// The start revision and the events of one of the client's watches.
#[derive(Clone, Debug, Default)]
pub struct Watched {
    pub start: Revision,
    pub events: Vec<KeyValue>,
}

/// What the service discovery programs did and saw during a run.
#[derive(Clone, Default)]
pub struct Record {
    /// The jobs of the election's leaders, in the order in which they began.
    pub terms: Vec<Term>,
    pub listeners: Vec<DetectorLog>,
    pub writes: Vec<(Bytes, Written)>,
    pub watches: Vec<Watched>,
    /// Once the programs have converged: all keys, and the programs' views that agreed with them.
    pub converged: Option<(Vec<KeyValue>, Views)>,
}

/// An instance that a program wants to have in the registry.
#[derive(Clone, Debug)]
pub struct DesiredInstance {
    pub service: &'static str,
    pub datacenter: &'static str,
    pub address: String,
    pub healthy: bool,
}

/// The addresses that a resolver's subscriber currently knows for its service.
#[derive(Clone, Debug)]
pub struct SubscriberView {
    pub service: &'static str,
    pub datacenters: Vec<&'static str>,
    pub addresses: Vec<String>,
}

/// A voting member, which resolvers list as an instance of the service `quorate`.
#[derive(Clone, Debug)]
pub struct Voter {
    pub address: String,
    pub datacenter: &'static str,
    /// Whether the voter is expected to serve. One that is not may never have told the cluster its client address.
    pub serves: bool,
}

/// What the service discovery programs believe at one moment.
#[derive(Clone, Debug)]
pub struct Views {
    pub voters: Vec<Voter>,
    pub desired_instances: Vec<DesiredInstance>,
    pub subscribers: Vec<SubscriberView>,
    pub listeners: Vec<DetectorLog>,
    pub running: Vec<Revision>,
    pub watch: Watched,
}

fn ranking<'a>(kvs: impl IntoIterator<Item = &'a KeyValue>) -> Ranking {
    let contenders = kvs.into_iter().filter(|kv| kv.key.starts_with(format!("{ELECTION}/").as_bytes()));
    Vec::from_iter(contenders.map(|kv| (kv.create_revision, kv.value.clone())).collect::<BTreeSet<_>>())
}

fn ensure(holds: bool, complaint: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(complaint()) }
}

/// Checks that the programs' views agree with `state`, which holds all keys in the store.
pub fn converged(state: &[KeyValue], views: &Views) -> Result<(), String> {
    // Entries with `@` and a host name are agents'.
    let registered = state.iter().filter(|kv| kv.key.starts_with(b"/quorate/registry/") && !kv.key.contains(&b'@'));
    let is_healthy = |kv: &KeyValue| String::from_utf8_lossy(&kv.value).contains(r#""healthy":true"#);
    let registered: BTreeSet<_> = registered.map(|kv| (kv.key.clone(), is_healthy(kv))).collect();
    let key = |DesiredInstance { service, datacenter, address, .. }: &DesiredInstance| {
        format!("/quorate/registry/{service}/{datacenter}/{address}")
    };
    let wished: BTreeSet<_> =
        views.desired_instances.iter().map(|desired| (Bytes::from(key(desired)), desired.healthy)).collect();
    ensure(registered == wished, || format!("the registry has {registered:?}, and the registrants want {wished:?}"))?;
    views
        .subscribers
        .iter()
        .try_for_each(|view| ensure(is_true(view, views), || format!("{view:?} is not the truth")))?;

    let contenders = ranking(state);
    let leader = Vec::from_iter(contenders.first().map(|leader| leader.0));
    ensure(leader.len() == 1 && views.running == leader, || format!("{:?} run, and {leader:?} leads", views.running))?;
    for DetectorLog { wants_all, told } in &views.listeners {
        let is_right =
            |last: &Ranking| if *wants_all { *last == contenders } else { last.first() == contenders.first() };
        ensure(told.last().is_some_and(is_right), || format!("a listener has {:?}, not {contenders:?}", told.last()))?;
    }
    let owed = state.iter().find(|kv| kv.key == WRITER_KEY && kv.mod_revision >= views.watch.start);
    ensure(owed == views.watch.events.last(), || format!("the client's watch has not reached {owed:?}"))
}

fn is_true(view: &SubscriberView, views: &Views) -> bool {
    // For one datacenter: the addresses that the subscriber must know, and those that it may know.
    let bounds = |datacenter: &&str| -> [BTreeSet<&String>; 2] {
        let voters =
            || views.voters.iter().filter(|voter| view.service == "quorate" && voter.datacenter == *datacenter);
        let desired_instances = || {
            views.desired_instances.iter().filter(|desired| {
                (desired.service, desired.datacenter, desired.healthy) == (view.service, *datacenter, true)
            })
        };
        [false, true].map(|all| {
            let members = voters().filter(|voter| all || voter.serves).map(|voter| &voter.address);
            members.chain(desired_instances().map(|desired| &desired.address)).collect()
        })
    };
    let known: BTreeSet<_> = view.addresses.iter().collect();
    for [least, most] in view.datacenters.iter().map(bounds) {
        if !known.is_empty() && least.is_subset(&known) && known.is_subset(&most) {
            return known.len() == view.addresses.len();
        } else if !least.is_empty() {
            return false;
        }
    }
    known.is_empty()
}

/// Runs the checkers of elections and of the client's writes and watches. Each jump of a member's clock may shorten a
/// lease by one step of the lease clock.
pub fn judge(record: &Record, applied_changes: &AppliedChanges, clock_jumps: &[Duration]) -> Vec<Violation> {
    let (start, end) = (Bytes::from(format!("{ELECTION}/")), format!("{ELECTION}0"));
    let concerns = |kvs: &[KeyValue]| kvs.iter().any(|kv| kv.key.starts_with(&start));
    let changes = applied_changes.changes().filter(|(_, change)| concerns(&change.kvs));
    let rankings = changes
        .map(|(revision, change)| (change.known_at, ranking(&applied_changes.range(&start, end.as_bytes(), revision))));
    let rankings: Vec<_> = rankings.collect();
    let verdicts = [
        ("rising tokens", tokens_rise(record)),
        ("one job at a time", jobs_run_while_leading(record, &rankings, clock_jumps)),
        ("true leaders", record.listeners.iter().try_for_each(|heard| is_told_only_applied_states(heard, &rankings))),
        ("client writes", writes_are_as_told(record, applied_changes)),
        ("client watch", record.watches.iter().try_for_each(|watch| has_no_gap(watch, applied_changes))),
    ];
    let at = applied_changes.change(applied_changes.revision()).map(|last| last.known_at).unwrap_or_default();
    let violation = |(checker, verdict): (_, Result<_, _>)| {
        Some(Violation { checker, message: verdict.err()?, at, operations: Vec::new() })
    };
    verdicts.into_iter().filter_map(violation).collect()
}

fn tokens_rise(record: &Record) -> Result<(), String> {
    for pair in record.terms.windows(2) {
        ensure(pair[0].token < pair[1].token, || format!("{:?} followed {:?}", pair[1], pair[0]))?;
    }
    record.listeners.iter().try_for_each(|heard| {
        let tokens: Vec<_> = heard.told.iter().filter_map(|ranking| Some(ranking.first()?.0)).collect();
        ensure(tokens.is_sorted(), || format!("a listener was told of the leaders {tokens:?}"))
    })
}

fn jobs_run_while_leading(record: &Record, rankings: &[(Duration, Ranking)], jumps: &[Duration]) -> Result<(), String> {
    record.terms.iter().try_for_each(|term| {
        let leads = |(_, ranking): &&(Duration, Ranking)| ranking.first().is_some_and(|leader| leader.0 == term.token);
        let mut from_its_turn = rankings.iter().skip_while(|each| !leads(each)).peekable();
        ensure(from_its_turn.peek().is_some_and(|(at, _)| *at <= term.began), || {
            format!("{term:?} began out of turn")
        })?;
        let Some(&(over, _)) = from_its_turn.find(|each| !leads(each)) else { return Ok(()) };
        let recent = jumps.iter().filter(|&&jump| jump <= over && over <= jump + Duration::from_secs(6)).count() as u32;
        ensure(term.ends <= over + recent * LEASE_STEP_MAX, || {
            format!("{term:?} outlasted its key, which went at {over:?}")
        })
    })
}

fn is_told_only_applied_states(heard: &DetectorLog, rankings: &[(Duration, Ranking)]) -> Result<(), String> {
    let is_same =
        |pair: &&[Ranking]| if heard.wants_all { pair[0] == pair[1] } else { pair[0].first() == pair[1].first() };
    if let Some(pair) = heard.told.windows(2).find(is_same) {
        return Err(format!("a listener was told of no change: {pair:?}"));
    }
    let mut ahead = rankings;
    for told in heard.told.iter().filter(|told| !told.is_empty()) {
        let position = ahead.iter().position(|(_, ranking)| ranking == told);
        ahead = &ahead[position.ok_or_else(|| format!("a listener was told {told:?}, which is old or never was"))?..];
    }
    Ok(())
}

fn writes_are_as_told(record: &Record, applied_changes: &AppliedChanges) -> Result<(), String> {
    record.writes.iter().try_for_each(|(value, written)| {
        let versions = applied_changes.versions(WRITER_KEY.as_bytes()).iter().filter(|kv| kv.value == value);
        let found: Vec<_> = versions.map(|kv| kv.mod_revision).collect();
        let fits = match *written {
            Written::At(revision) => found == [revision],
            Written::InDoubt => found.len() <= 1,
            Written::Not => found.is_empty(),
        };
        ensure(fits, || format!("{value:?} was reported as {written:?}, and is at {found:?}"))
    })
}

fn has_no_gap(Watched { start, events }: &Watched, applied_changes: &AppliedChanges) -> Result<(), String> {
    let mut owed = applied_changes.versions(WRITER_KEY.as_bytes()).iter().filter(|kv| kv.mod_revision >= *start);
    let wrong = events.iter().find(|&event| owed.next() != Some(event));
    ensure(wrong.is_none(), || format!("the watch from {start} got {wrong:?}, which is not the next event"))
}
