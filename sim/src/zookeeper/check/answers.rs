//! Checks each reply and event that a session received, and the order in which its writes took effect.

use std::time::Duration;

use quorate_remote::zookeeper::{Answer, Incoming};
use quorate_state::proto::znode::Principal;
use quorate_state::zookeeper::wire::{Read, Reply, Request};

use super::model::{Moment, Timeline};
use super::permissions::log_in;
use super::reads::Reader;
use super::requests::{is_malformed, refusal_of, reply_to_write, write_of};
use super::tree::Change;
use super::watches::{ExpectedWatches, Received, accounts_for};
use super::{ConnectionRecord, Verdict, ensure};

/// What a member should hold for a connection, as of the last reply that has been checked.
struct ConnectionModel<'a> {
    record: &'a ConnectionRecord,
    timeline: &'a Timeline,
    /// The last zxid that the session has been told.
    seen: usize,
    principals: Vec<Principal>,
    watches: ExpectedWatches,
    /// The events since the last reply that had a zxid. Each login begins a new item.
    received: Vec<Received>,
    is_closed: bool,
}

pub fn check_answers(connections: &[&ConnectionRecord], timeline: &Timeline) -> Verdict {
    let mut seen = 0;
    for &record in connections {
        let (principals, watches, received) = (record.principals.clone(), ExpectedWatches::default(), Vec::new());
        let mut model = ConnectionModel { record, timeline, seen, principals, watches, received, is_closed: false };
        model.check()?;
        seen = model.seen;
    }
    Ok(())
}

impl ConnectionModel<'_> {
    fn check(&mut self) -> Verdict {
        let (record, session) = (self.record, self.record.session);
        let mut sent = record.sent.iter();
        self.begin_events();
        for &(at, ref incoming) in &record.heard {
            ensure(!self.is_closed, "sound replies", at, || {
                format!("session {session:x} heard {incoming:?} on a connection that should have been closed")
            })?;
            match incoming {
                Incoming::Event(event) => self.received.last_mut().expect("one is begun").events.push(event.clone()),
                Incoming::Answer(answer) => self.check_answer(sent.next().expect("it was asked"), at, answer)?,
            }
        }
        // Check the events after the last reply. Those of a setWatches that got no reply cannot be placed.
        let may_be_replayed = matches!(sent.next(), Some((_, Request::Read(Read::SetWatches(_)))));
        if !may_be_replayed && self.received.iter().any(|each| !each.events.is_empty()) {
            let fired = self.fire_until(self.timeline.moments.len() - 1);
            let at = record.heard.last().map_or(record.began, |&(at, _)| at);
            ensure(accounts_for(&fired, &self.received, true), "no missed watch", at, || {
                format!("session {session:x} last heard {:?}, and its watches fired on {fired:?}", self.received)
            })?;
        }
        Ok(())
    }

    fn check_answer(&mut self, (asked_at, request): &(Duration, Request), at: Duration, answer: &Answer) -> Verdict {
        let (session, timeline, outcome) = (self.record.session, self.timeline, &answer.outcome);
        let told = || format!("session {session:x} was told {outcome:?} at zxid {} for {request:?}", answer.zxid);
        ensure(!is_malformed(request), "sound replies", at, || format!("{}, which is malformed", told()))?;
        if matches!(request, Request::Auth { .. } | Request::Sasl | Request::Unknown(_)) {
            let expected = self.answer_without_zxid(request);
            let message = || format!("{}, in place of {expected:?}", told());
            return ensure(*answer == expected, "sound replies", at, message);
        }

        let (zxid, seen, write) = (answer.zxid as usize, self.seen, write_of(request));
        let has_happened = timeline.moments.get(zxid).is_some_and(|moment| moment.at <= at);
        ensure(has_happened, "znode reads", at, || format!("{}, which had not come to pass", told()))?;
        let is_in_order = zxid >= seen + usize::from(write.is_some());
        ensure(is_in_order, "session order", at, || format!("{}, after zxid {seen}", told()))?;

        let (moment, mut fired) = (&timeline.moments[zxid], self.fire_until(zxid));
        let expected = match request {
            Request::Read(read) => {
                let (tree, principals) = (&*moment.tree, &self.principals[..]);
                let reply = Reader { tree, session, principals, watches: &self.watches }.reply(read);
                Some(self.watches.update(read, &reply, tree, principals, &mut fired).and(reply))
            }
            Request::Sync(path) => {
                let is_stale = timeline.moments.get(zxid + 1).is_some_and(|next| next.at < *asked_at);
                (!is_stale).then(|| Ok(Reply::Path(path.clone())))
            }
            _ => moment
                .write
                .as_ref()
                .filter(|it| it.session == session && it.principals == self.principals)
                .filter(|it| Some(&it.write) == write.as_ref() && *asked_at <= moment.at)
                .map(|it| reply_to_write(request, it.verdict.clone())),
        };
        let checker = if matches!(request, Request::Read(_)) { "znode reads" } else { "linearizable znodes" };
        ensure(expected.as_ref() == Some(outcome), checker, at, || {
            format!("{} as {:?}, in place of {expected:?}", told(), self.principals)
        })?;
        ensure(accounts_for(&fired, &self.received, false), "no missed watch", at, || {
            format!("{}, after {:?}, and its watches had fired on {fired:?}", told(), self.received)
        })?;
        (self.seen, self.is_closed) = (zxid, *request == Request::CloseSession);
        self.received.clear();
        self.begin_events();
        Ok(())
    }

    fn answer_without_zxid(&mut self, request: &Request) -> Answer {
        let refusal = refusal_of(request, &self.principals);
        self.is_closed = refusal.is_some();
        if let Request::Auth { scheme, secret } = request
            && scheme == "digest"
        {
            log_in(&mut self.principals, secret, self.record.super_digest.as_deref());
            self.begin_events();
        }
        Answer { zxid: 0, outcome: refusal.map_or(Ok(Reply::Empty), Err) }
    }

    fn begin_events(&mut self) {
        self.received.push(Received { principals: self.principals.clone(), events: Vec::new() });
    }

    /// The changes after the last zxid seen, up to and including `zxid`, that fire a watch.
    fn fire_until(&mut self, zxid: usize) -> Vec<Change> {
        let changes = self.timeline.moments[self.seen + 1..=zxid].iter().flat_map(|moment| &moment.changes);
        changes.filter(|change| self.watches.fire(&change.event)).cloned().collect()
    }
}

/// Checks that the writes applied during a connection are a prefix of those sent on it, each applied once. They include
/// none from an earlier connection, and none that follows a request for which the connection must be closed.
pub fn check_order(connections: &[&ConnectionRecord], timeline: &Timeline) -> Verdict {
    for (at, record) in connections.iter().enumerate() {
        let during = record.connected_at..connections.get(at + 1).map_or(Duration::MAX, |next| next.connected_at);
        let is_during = |moment: &&Moment| during.contains(&moment.at);
        let writes = timeline.moments.iter().filter(is_during).flat_map(|moment| &moment.write);
        let applied: Vec<_> = writes.filter(|it| it.session == record.session).map(|it| it.write.clone()).collect();
        let is_served = |it: &&Request| !is_malformed(it) && refusal_of(it, &record.principals).is_none();
        let served = record.sent.iter().map(|(_, request)| request).take_while(is_served);
        let sent: Vec<_> = served.filter_map(write_of).collect();
        ensure(sent.starts_with(&applied), "session order", record.connected_at, || {
            format!("session {:x} sent {sent:?}, and {applied:?} took effect", record.session)
        })?;
    }
    Ok(())
}
