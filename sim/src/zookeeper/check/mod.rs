//! Checks what ZooKeeper clients received against every state of the znode tree.

mod answers;
mod draft;
mod masters;
pub mod model;
pub(super) mod permissions;
pub(super) mod reads;
pub(super) mod requests;
mod sessions;
pub mod tree;
pub(super) mod watches;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use quorate_remote::zookeeper::{Answer, Incoming};
use quorate_state::proto::znode::Principal;
use quorate_state::zookeeper::SessionId;
use quorate_state::zookeeper::wire::{Malformed, Request};

use self::answers::{check_answers, check_order};
use self::masters::check_observations;
use self::model::Timeline;
use self::sessions::{check_lifetime, check_renewals};
use crate::check::Violation;
use crate::leases::check::LeaseBounds;

/// How late a session may expire. Its renewal and its expiry each wait for a step of the lease clock to commit.
const LATENESS_MAX: Duration = Duration::from_millis(1500);

/// What a client sent and received on one connection that had a session.
#[derive(Clone, Debug, Default)]
pub struct ConnectionRecord {
    pub session: SessionId,
    pub timeout: Duration,
    /// The principals that the client's address and certificate give it.
    pub principals: Vec<Principal>,
    /// The super user's id, if the member has one.
    pub super_digest: Option<String>,
    pub began: Duration,
    pub connected_at: Duration,
    pub ended: Option<Duration>,
    pub sent: Vec<(Duration, Request)>,
    pub heard: Vec<(Duration, Incoming)>,
    /// When and why the client could not decode a frame, or could not match it with its oldest unanswered request.
    pub unreadable_frame: Option<(Duration, Malformed)>,
}

impl ConnectionRecord {
    /// The replies with their times. They belong to the first requests in `sent`.
    pub fn answers(&self) -> impl Iterator<Item = (Duration, &Answer)> {
        self.heard.iter().filter_map(|(at, incoming)| match incoming {
            Incoming::Answer(answer) => Some((*at, answer)),
            Incoming::Event(_) => None,
        })
    }
}

/// What the ZooKeeper clients and the detector saw during a run.
#[derive(Clone, Default)]
pub struct Record {
    /// Every connection that had a session, in the order in which their handshakes finished.
    pub connections: Vec<ConnectionRecord>,
    pub told_expired: Vec<(SessionId, Duration)>,
    /// The sessions that a member resumed for a client that had given a wrong password.
    pub resumed_without_password: Vec<(SessionId, Duration)>,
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
        record.resumed_without_password.iter().try_for_each(|&(session, at)| {
            ensure(false, "session password", at, || format!("session {session:x} was resumed with a wrong password"))
        }),
        record.connections.iter().try_for_each(|ConnectionRecord { session, unreadable_frame, .. }| {
            let Some((at, fault)) = *unreadable_frame else { return Ok(()) };
            ensure(false, "sound replies", at, || format!("session {session:x} could not read a frame: {fault}"))
        }),
        check_observations(record, timeline, bounds),
    ];
    verdicts.into_iter().filter_map(Result::err).collect()
}
