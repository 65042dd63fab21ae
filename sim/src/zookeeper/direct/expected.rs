//! A model of a member's connections that predicts each byte of their output, each proposal and each closing.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use quorate_state::proto::znode::{Link, Principal, Writes};
use quorate_state::zookeeper::clients::{ConnectionId, Limits, Output};
use quorate_state::zookeeper::wire::{Read, Reply, Request};
use quorate_state::zookeeper::{Code, Zxid, acl};

use super::frames::event_frame;
use crate::zookeeper::check::model::Timeline;
use crate::zookeeper::check::permissions::{allows, log_in};
use crate::zookeeper::check::reads::Reader;
use crate::zookeeper::check::requests::{refusal_of, reply_to_write, write_of};
use crate::zookeeper::check::tree::Change;
use crate::zookeeper::check::watches::ExpectedWatches;
use crate::zookeeper::identities::SUPER_DIGEST;

/// What a connection may hold in events and in reads between writes, however much the others hold.
pub const SHARE_BYTES: usize = 16 << 10;
pub const READS_BETWEEN_WRITES_MAX: usize = 64;
pub const COMMAND_BYTES_ENOUGH: usize = 256 << 10;
pub const REQUEST_OVERHEAD_BYTES: usize = 256;
pub const LOGINS_BYTES_MAX: usize = 8 << 10;
pub const LOGIN_OVERHEAD_BYTES: usize = 64;

/// A request without a reply. Xids rise in the order of arrival.
pub struct Queued {
    pub xid: i32,
    pub request: Request,
    pub is_write: bool,
    /// The size of the frame, with the overhead.
    pub bytes: usize,
    pub at: Duration,
}

#[derive(Default)]
pub struct ExpectedConnection {
    pub address: Option<SocketAddr>,
    pub principals: Vec<Principal>,
    pub queue: VecDeque<Queued>,
    /// How many of the queued requests are proposed writes, or reads between those.
    pub proposed: usize,
    pub next_sequence: u64,
    /// The last xid that had arrived when the current catch-up with the leader began. `synced` is that of the last one.
    pub syncing: Option<i32>,
    pub synced: i32,
    pub watches: ExpectedWatches,
    pub output: Vec<u8>,
    /// For each frame of the output, when its request arrived. An event has `None`.
    pub unsent: Vec<Option<Duration>>,
    pub event_bytes: usize,
    pub received: usize,
    pub sent: usize,
    pub is_closed: bool,
}

#[derive(Default)]
pub struct ExpectedClients {
    pub limits: Limits,
    pub timeline: Timeline,
    pub connections: BTreeMap<ConnectionId, ExpectedConnection>,
    pub received: usize,
    pub sent: usize,
    pub latencies: Vec<Duration>,
}

impl ExpectedConnection {
    pub fn reads_between_writes(&self) -> usize {
        self.queue.range(..self.proposed).filter(|queued| !queued.is_write).count()
    }

    fn send(&mut self, frame: &[u8], asked_at: Option<Duration>) {
        if !self.is_closed {
            self.output.extend(frame);
            self.unsent.push(asked_at);
            self.sent += 1;
        }
    }

    fn reply(&mut self, zxid: usize, outcome: &Result<Reply, Code>) {
        let (Queued { xid, at, .. }, mut frame) = (self.queue.pop_front().expect("a request waits"), Vec::new());
        Reply::encode(outcome, xid, zxid as Zxid, &mut frame);
        self.send(&frame, Some(at));
        self.proposed = self.proposed.saturating_sub(1);
    }

    /// Answers a login, or a request that is refused.
    fn answer_without_zxid(&mut self, request: &Request) {
        let mut refusal = refusal_of(request, &self.principals);
        if let Request::Auth { scheme, secret } = request
            && scheme == "digest"
        {
            log_in(&mut self.principals, secret, Some(SUPER_DIGEST));
            let bytes: usize = self.principals.iter().map(|own| own.id.len() + LOGIN_OVERHEAD_BYTES).sum();
            refusal = (bytes > LOGINS_BYTES_MAX).then_some(Code::AUTH_FAILED);
        }
        self.reply(0, &refusal.map_or(Ok(Reply::Empty), Err));
        self.is_closed = refusal.is_some();
    }

    /// Proposes each write that has only writes and a few quick reads before it. Adjacent writes share a command.
    fn propose(&mut self, (session, epoch): ConnectionId, time_ms: i64) -> Vec<Writes> {
        let (mut commands, mut reads, mut room) = (Vec::new(), self.reads_between_writes(), 0);
        for (at, Queued { request, bytes, .. }) in self.queue.iter().enumerate().skip(self.proposed) {
            match (write_of(request), request) {
                (Some(write), _) => {
                    if room == 0 {
                        let (link, principals) = (Some(Link { session, epoch }), self.principals.clone());
                        commands.push(Writes {
                            link,
                            sequence: self.next_sequence,
                            principals,
                            time_ms,
                            writes: vec![],
                        });
                        room = COMMAND_BYTES_ENOUGH;
                    }
                    commands.last_mut().expect("one is begun").writes.push(write);
                    (self.proposed, self.next_sequence) = (at + 1, self.next_sequence + 1);
                    room = room.saturating_sub(*bytes);
                }
                (_, Request::Read(Read::CountDescendants(_) | Read::Ephemerals(_))) => break,
                (_, Request::Read(Read::Multi(_) | Read::SetWatches(_))) => break,
                (_, Request::Read(_)) if reads < READS_BETWEEN_WRITES_MAX => (reads, room) = (reads + 1, 0),
                _ => break,
            }
        }
        commands
    }
}

impl ExpectedClients {
    pub fn connection(&mut self, id: ConnectionId) -> &mut ExpectedConnection {
        self.connections.get_mut(&id).expect("it is open")
    }

    fn event_bytes(&self) -> usize {
        self.connections.values().map(|connection| connection.event_bytes).sum()
    }

    /// The output of a turn. If the member has put off requests, `cut_at` is the length of its output.
    pub fn turn(&mut self, id: ConnectionId, may_answer: bool, cut_at: Option<usize>, now: Duration) -> Output {
        let (mut step, zxid) = (Output::default(), self.timeline.moments.len() - 1);
        while let connection = self.connection(id)
            && may_answer
            && !connection.is_closed
            && cut_at.is_none_or(|cut_at| connection.output.len() < cut_at)
            && let Some(first) = connection.queue.front()
        {
            match first.request.clone() {
                _ if first.is_write => {
                    step.proposals = connection.propose(id, now.as_millis() as i64);
                    break;
                }
                Request::Read(read) => self.answer_read(id, &read),
                Request::Sync(path) if first.xid <= connection.synced => connection.reply(zxid, &Ok(Reply::Path(path))),
                Request::Sync(_) => {
                    step.wants_sync = connection.syncing.is_none();
                    connection.syncing = connection.syncing.or(connection.queue.back().map(|last| last.xid));
                    break;
                }
                request => connection.answer_without_zxid(&request),
            }
        }
        let connection = self.connection(id);
        (step.output, step.is_closed) = (std::mem::take(&mut connection.output), connection.is_closed);
        (step.queued_bytes, connection.event_bytes) = (connection.queue.iter().map(|queued| queued.bytes).sum(), 0);
        let unsent = std::mem::take(&mut connection.unsent);
        self.sent += unsent.len();
        self.latencies.extend(unsent.into_iter().flatten().map(|asked_at| now - asked_at));
        step
    }

    fn answer_read(&mut self, id: ConnectionId, read: &Read) {
        let of_others = self.connections.iter().filter(|&(&other, _)| other != id).map(|(_, it)| it.watches.bytes());
        let left = self.limits.watches_bytes.saturating_sub(of_others.sum());
        let (tree, zxid, mut missed) = (self.timeline.tree(), self.timeline.moments.len() - 1, Vec::new());
        let connection = self.connections.get_mut(&id).expect("it is open");
        let ExpectedConnection { principals, watches, is_closed, .. } = connection;
        let mut outcome = Reader { tree, session: id.0, principals, watches }.reply(read);
        if !*is_closed {
            watches.bytes_max = Some(left.min(self.limits.watches_bytes / 4));
            outcome = watches.update(read, &outcome, tree, principals, &mut missed).and(outcome);
        }
        missed.iter().for_each(|change| connection.send(&event_frame(&change.event), None));
        connection.is_closed |= outcome.is_err() && matches!(read, Read::SetWatches(_));
        connection.reply(zxid, &outcome);
    }

    /// Passes on the zxids from `first` on, which one command has made. `writer` is the connection that proposed it.
    pub fn follow(&mut self, first: usize, writer: Option<ConnectionId>) {
        let writer = writer.filter(|id| self.connections.contains_key(id));
        for zxid in first..self.timeline.moments.len() {
            let moment = self.timeline.moments[zxid].clone();
            moment.changes.iter().for_each(|change| self.announce(change));
            if let Some((id, applied)) = writer.zip(moment.write) {
                let connection = self.connection(id);
                connection.reply(zxid, &reply_to_write(&connection.queue[0].request, applied.verdict));
            }
            let ended = self.connections.iter_mut().filter(|(id, _)| Some(id.0) == moment.ended);
            ended.for_each(|(_, connection)| connection.is_closed = true);
        }
        let Some(id) = writer else { return };
        while let (is_full, connection) = (self.event_bytes() >= self.limits.event_bytes, self.connection(id))
            && connection.proposed > 0
            && let Request::Read(read) = connection.queue[0].request.clone()
        {
            connection.is_closed |= is_full && connection.event_bytes >= SHARE_BYTES;
            let before = connection.output.len();
            self.answer_read(id, &read);
            let connection = self.connection(id);
            connection.event_bytes += connection.output.len() - before;
        }
    }

    fn announce(&mut self, Change { event, acl }: &Change) {
        let (mut total, frame) = (self.event_bytes(), event_frame(event));
        for connection in self.connections.values_mut() {
            if !connection.watches.fire(event) {
                continue;
            } else if total >= self.limits.event_bytes && connection.event_bytes + frame.len() > SHARE_BYTES {
                (connection.is_closed, connection.watches) = (true, ExpectedWatches::default());
                continue;
            }
            total += frame.len() + acl.len();
            connection.event_bytes += frame.len() + acl.len();
            if allows(acl, acl::READ, &connection.principals) {
                connection.send(&frame, None);
            }
        }
    }
}
