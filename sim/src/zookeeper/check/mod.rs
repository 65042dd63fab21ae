//! Checks what ZooKeeper clients received against every state of the znode tree.

pub mod model;
mod watches;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use quorate_remote::zookeeper::{Answer, Incoming};
use quorate_state::proto::znode::Write;
use quorate_state::proto::znode::step::Kind;
use quorate_state::zookeeper::wire::{Read, Reply, Request, flags, op};
use quorate_state::zookeeper::{Code, SessionId};

use self::model::{Moment, Timeline, Tree, is_readable, parent_of};
use self::watches::ExpectedWatches;
use super::ELECTION;
use crate::check::Violation;
use crate::check::applied_changes::LEASE_STEP_MAX;
use crate::leases::check::LeaseBounds;

/// How late a session may expire. Its renewal and its expiry each wait for a step of the lease clock to commit.
const LATENESS_MAX: Duration = Duration::from_millis(1500);
/// The time allowed for a detector to find a member and read from it, once faults have ended.
const DETECTION_MAX: Duration = Duration::from_secs(5);

/// What a client sent and received on one connection that had a session.
#[derive(Clone, Debug, Default)]
pub struct ConnectionRecord {
    pub session: SessionId,
    pub timeout: Duration,
    pub began: Duration,
    pub connected_at: Duration,
    pub ended: Option<Duration>,
    pub sent: Vec<(Duration, Request)>,
    pub heard: Vec<(Duration, Incoming)>,
}

/// What the ZooKeeper clients and the detector saw during a run.
#[derive(Clone, Default)]
pub struct Record {
    /// Every connection that had a session, in the order in which their handshakes finished.
    pub connections: Vec<ConnectionRecord>,
    pub told_expired: Vec<(SessionId, Duration)>,
    /// Each report of the detector, with its time: the data of each master, or `None` if it had lost contact.
    pub observations: Vec<(Duration, Option<Vec<Bytes>>)>,
}

type Verdict = Result<(), Violation>;

fn ensure(holds: bool, checker: &'static str, at: Duration, message: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(Violation { checker, message: message(), at, operations: Vec::new() }) }
}

/// Runs the ZooKeeper checkers, and returns the first violation that each finds.
pub fn judge(record: &Record, timeline: &Timeline, bounds: &LeaseBounds) -> Vec<Violation> {
    let mut sessions = BTreeMap::<SessionId, Vec<&ConnectionRecord>>::new();
    record
        .connections
        .iter()
        .for_each(|connection_record| sessions.entry(connection_record.session).or_default().push(connection_record));
    let verdicts = [
        sessions.values().try_for_each(|connections| check_answers(connections, timeline)),
        sessions.values().try_for_each(|connections| check_order(connections, timeline)),
        sessions.values().try_for_each(|connections| check_lifetime(connections, timeline, bounds)),
        record.connections.iter().try_for_each(|connection_record| check_renewals(connection_record, timeline, bounds)),
        record.told_expired.iter().try_for_each(|&(session, at)| {
            let has_ended = timeline.ends.get(&session).is_some_and(|&(ended, _)| ended <= at);
            ensure(has_ended, "session never early", at, || {
                format!("session {session:x} was called expired, and was not")
            })
        }),
        check_observations(record, timeline, bounds),
    ];
    verdicts.into_iter().filter_map(Result::err).collect()
}

fn write_of(request: &Request) -> Option<Write> {
    let steps = match request {
        Request::Step(step) => vec![step.clone()],
        Request::Multi(steps) => steps.iter().map(|step| step.kind.clone()).collect(),
        Request::CloseSession => Vec::new(),
        _ => return None,
    };
    Some(Write {
        steps: steps.into_iter().map(Into::into).collect(),
        closes_session: *request == Request::CloseSession,
    })
}

fn check_answers(connections: &[&ConnectionRecord], timeline: &Timeline) -> Verdict {
    let mut seen = 0;
    for connection_record in connections {
        let (mut sent, mut armed, mut events) = (connection_record.sent.iter(), ExpectedWatches::default(), Vec::new());
        for &(at, ref incoming) in &connection_record.heard {
            let Answer { zxid, outcome } = match incoming {
                Incoming::Answer(answer) => answer,
                Incoming::Event(event) => {
                    events.push(event.clone());
                    continue;
                }
            };
            let (&(asked_at, ref request), zxid) = (sent.next().expect("it was asked"), *zxid as usize);
            let told = || {
                format!("session {:x} was told {outcome:?} at zxid {zxid} for {request:?}", connection_record.session)
            };
            let moment = timeline.moments.get(zxid).filter(|moment| moment.at <= at);
            ensure(moment.is_some(), "znode reads", at, || format!("{}, which had not come to pass", told()))?;
            let (moment, is_write) = (&timeline.moments[zxid], write_of(request).is_some());
            ensure(zxid >= seen + usize::from(is_write), "session order", at, || {
                format!("{}, after zxid {seen}", told())
            })?;

            let changes = timeline.moments[seen + 1..=zxid].iter().flat_map(|moment| &moment.events);
            let mut owed: Vec<_> = changes.filter(|event| armed.fire(event)).cloned().collect();
            let expected = match request {
                Request::Read(read) => {
                    owed.extend(armed.arm(read, &moment.tree));
                    Some(reply_to_read(read, &moment.tree, connection_record.session))
                }
                Request::Sync(path) => {
                    let is_stale = timeline.moments.get(zxid + 1).is_some_and(|next| next.at < asked_at);
                    (!is_stale).then(|| Ok(Reply::Path(path.clone())))
                }
                _ => reply_to_write(request, moment, connection_record.session).filter(|_| asked_at <= moment.at),
            };
            let checker = if matches!(request, Request::Read(_)) { "znode reads" } else { "linearizable znodes" };
            ensure(expected.as_ref() == Some(outcome), checker, at, || {
                format!("{}, in place of {expected:?}", told())
            })?;
            ensure(events == owed, "no missed watch", at, || format!("{}, after {events:?} and not {owed:?}", told()))?;
            (seen, events) = (zxid, Vec::new());
        }
        // Check the events after the last reply. Those of a setWatches that got no reply cannot be placed.
        if sent.len() < connection_record.sent.len() {
            let changes = timeline.moments[seen + 1..].iter().flat_map(|moment| &moment.events);
            let owed: Vec<_> = changes.filter(|event| armed.fire(event)).cloned().collect();
            let may_have_armed = sent.len() > 0;
            ensure(may_have_armed || owed.starts_with(&events), "no missed watch", connection_record.began, || {
                format!("session {:x} last heard {events:?}, and was owed {owed:?}", connection_record.session)
            })?;
        }
    }
    Ok(())
}

fn reply_to_read(read: &Read, tree: &Tree, session: SessionId) -> Result<Reply, Code> {
    let node = |path: &String| match tree.get(path) {
        Some(_) if !is_readable(path) => Err(Code::NO_AUTH),
        node => node.ok_or(Code::NO_NODE),
    };
    Ok(match read {
        Read::Exists(path, _) => Reply::Stat(node(path)?.stat),
        Read::Data(path, _) => Reply::Data(node(path)?.data.clone(), node(path)?.stat),
        Read::Children { path, .. } => {
            let children = tree.keys().filter(|child| parent_of(child) == path);
            Reply::Children(children.map(|child| child[path.len() + 1..].to_owned()).collect(), node(path)?.stat)
        }
        Read::Ephemerals(_) => Reply::Names(
            tree.iter().filter(|(_, node)| node.stat.owner == session).map(|(path, _)| path.clone()).collect(),
        ),
        Read::AddWatch { .. } => Reply::Number(0),
        _ => Reply::Empty,
    })
}

/// The reply that the model expects for a write, or `None` if `moment` is not this write's.
fn reply_to_write(request: &Request, moment: &Moment, session: SessionId) -> Option<Result<Reply, Code>> {
    let (author, write, outcome) = moment.write.clone()?;
    (author == session && Some(&write) == write_of(request).as_ref()).then(|| match (request, outcome) {
        (Request::Multi(steps), Ok(replies)) => {
            let shown = steps.iter().zip(replies).map(|(step, reply)| as_asked(&step.kind, step.asks_for_stat, reply));
            Ok(Reply::Multi(shown.map(Ok).collect()))
        }
        (Request::Multi(steps), Err((culprit, code))) => {
            let mut codes = vec![Err(Code::ROLLED_BACK); culprit];
            codes.push(Err(code));
            codes.resize(steps.len(), Err(Code::NOT_TRIED));
            Ok(Reply::Multi(codes))
        }
        (Request::Step(step), Ok(mut replies)) => Ok(as_asked(step, false, replies.remove(0)).1),
        (_, Ok(_)) => Ok(Reply::Empty),
        (_, Err((_, code))) => Err(code),
    })
}

/// Drops the Stat from a create's reply, unless the request asked for it or the znode is a container or has a TTL.
fn as_asked(step: &Kind, asks_for_stat: bool, reply: (i32, Reply)) -> (i32, Reply) {
    match (step, reply) {
        (Kind::Create(create), (_, Reply::Created(path, _)))
            if !asks_for_stat && create.flags != flags::CONTAINER && create.ttl_ms.is_none() =>
        {
            (op::CREATE, Reply::Path(path))
        }
        (_, reply) => reply,
    }
}

/// Checks that the writes applied during a connection are a prefix of those sent on it, each applied once, and include
/// none from an earlier connection.
fn check_order(connections: &[&ConnectionRecord], timeline: &Timeline) -> Verdict {
    for (at, connection_record) in connections.iter().enumerate() {
        let during =
            connection_record.connected_at..connections.get(at + 1).map_or(Duration::MAX, |next| next.connected_at);
        let writes =
            timeline.moments.iter().filter(|moment| during.contains(&moment.at)).flat_map(|moment| &moment.write);
        let applied: Vec<_> = writes
            .filter(|(author, ..)| *author == connection_record.session)
            .map(|(_, write, _)| write.clone())
            .collect();
        let sent: Vec<_> = connection_record.sent.iter().filter_map(|(_, request)| write_of(request)).collect();
        ensure(sent.starts_with(&applied), "session order", connection_record.connected_at, || {
            format!("session {:x} sent {sent:?}, and {applied:?} took effect", connection_record.session)
        })?;
    }
    Ok(())
}

/// Checks that a recent logged renewal backs each reply, since a reply tells the client that two thirds
/// of its timeout remain.
fn check_renewals(connection_record: &ConnectionRecord, timeline: &Timeline, bounds: &LeaseBounds) -> Verdict {
    let third = (connection_record.timeout / 3).div_f64(1.0 - bounds.drift);
    let renewals = timeline.renewed.get(&connection_record.session).map_or(&[][..], Vec::as_slice);
    let answers = connection_record.heard.iter().filter(|(_, incoming)| matches!(incoming, Incoming::Answer(_)));
    connection_record.sent.iter().zip(answers).try_for_each(|(&(asked, _), &(answered, _))| {
        let renewed = renewals.iter().rfind(|&&at| at <= answered);
        ensure(renewed.is_some_and(|&at| at + third >= asked), "served while renewed", answered, || {
            let ConnectionRecord { session, timeout, .. } = connection_record;
            format!("session {session:x} of {timeout:?} was served at {asked:.3?}, and last renewed at {renewed:.3?}")
        })
    })
}

/// Checks that the session expires neither early nor late. Its ephemeral znodes need no check here: the model deletes
/// them with the session, and all reads and events are checked against the model.
fn check_lifetime(connections: &[&ConnectionRecord], timeline: &Timeline, bounds: &LeaseBounds) -> Verdict {
    let last = connections.last().expect("a session is known by its visits");
    let (session, end) = (last.session, timeline.ends.get(&last.session).copied());
    let whole = last.timeout.div_f64(1.0 + bounds.drift);
    if let Some((ended, true)) = end {
        let answers = last.heard.iter().filter(|(_, incoming)| matches!(incoming, Incoming::Answer(_))).count();
        let served = last.sent[..answers]
            .last()
            .map(|&(sent, _)| sent.saturating_sub((last.timeout / 3).div_f64(1.0 - bounds.drift)));
        let renewed = served.unwrap_or_default().max(last.began);
        let jumps = bounds.clock_jumps.iter().filter(|&&at| at + 2 * LEASE_STEP_MAX >= renewed && at <= ended).count();
        ensure(ended + LEASE_STEP_MAX * jumps as u32 >= renewed + whole, "session never early", ended, || {
            format!(
                "session {session:x} of {:?} counted as renewed at {renewed:.3?}, and had ended by {ended:.3?}",
                last.timeout
            )
        })?;
    }
    let Some(((fault_free_from, fault_free_until), left)) = bounds.fault_free.zip(last.ended) else { return Ok(()) };
    let due = left.max(fault_free_from) + (last.timeout * 9 / 8).div_f64(1.0 - bounds.drift) + LATENESS_MAX;
    ensure(due >= end.map_or(Duration::MAX, |(ended, _)| ended).min(fault_free_until), "session not late", due, || {
        format!("session {session:x} of {:?} was due by {due:.3?}, and ended at {end:.3?}", last.timeout)
    })
}

/// Checks that the detector reports only lists of masters that existed, in order, and finally the latest.
fn check_observations(record: &Record, timeline: &Timeline, bounds: &LeaseBounds) -> Verdict {
    let masters = |moment: &Moment| -> Vec<Bytes> {
        moment
            .tree
            .iter()
            .filter(|(path, _)| parent_of(path) == ELECTION)
            .flat_map(|(_, node)| node.data.clone())
            .collect()
    };
    let mut rest = &timeline.moments[..];
    for (at, seen) in record.observations.iter().filter_map(|(at, seen)| Some((*at, seen.as_ref()?))) {
        let found = rest.iter().take_while(|moment| moment.at <= at).position(|moment| masters(moment) == *seen);
        ensure(found.is_some(), "masters detected", at, || {
            format!("the detector reported {seen:?}, which was not so")
        })?;
        rest = &rest[found.unwrap_or(0)..];
    }
    let Some((_, until)) =
        bounds.fault_free.filter(|&(from, until)| !record.connections.is_empty() && from + DETECTION_MAX < until)
    else {
        return Ok(());
    };
    let last = record.observations.iter().rfind(|(at, _)| *at <= until).and_then(|(_, seen)| seen.as_ref());
    let recent = timeline.moments.iter().rposition(|moment| moment.at + LATENESS_MAX < until).unwrap_or(0);
    ensure(
        timeline.moments[recent..].iter().any(|moment| Some(&masters(moment)) == last),
        "masters detected",
        until,
        || format!("once the faults had ended, the detector still reported {last:?}"),
    )
}
