//! A member's ZooKeeper client connections. Nothing here is replicated. Each connection has a task, which calls
//! `Clients::process` to exchange input and output; one such call is a *turn*.
//!
//! Events and replies enter a connection's output as commands are applied,
//! so an event always comes before any reply that shows its change.

mod connection;
mod reads;
mod traffic_stats;
mod watches;
mod writes;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use quorate_log::memory::budgets::Budgets;
use quorate_log::storage::damage::Damage;

pub use self::connection::Connection;
use self::connection::Context;
pub use self::traffic_stats::TrafficStats;
use self::watches::Watches;
use super::acl::Principal;
use super::wire::{Event, Request};
use super::{Change, SessionId, Update, Znodes};
use crate::proto::znode::command::Kind;
use crate::proto::znode::{Command, Link, Writes};

/// With more watches than this, no write counts as quick to apply, since any write might fire them all.
const QUICK_WATCHES_MAX: usize = 2048;
const EVENT_BYTES_ALWAYS_ADMITTED: usize = 16 << 10;

/// The memory limits for all of a member's ZooKeeper connections together.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The memory for all watches. One connection may use a quarter of it.
    pub watches_bytes: usize,
    /// The memory for output that cannot wait for a turn: events, and replies to reads between writes. Once it is used
    /// up, a connection with more than its share is closed.
    pub event_bytes: usize,
}

impl Limits {
    pub fn for_member(budgets: Budgets) -> Self {
        let full = Self::default();
        Self { watches_bytes: budgets.part(16, full.watches_bytes), event_bytes: budgets.part(32, full.event_bytes) }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self { watches_bytes: 1 << 30, event_bytes: 256 << 20 }
    }
}

/// Identifies a connection by its session and its epoch, which rises each time the session reconnects.
pub type ConnectionId = (SessionId, u64);

pub fn id_of(link: Link) -> ConnectionId {
    (link.session, link.epoch)
}

pub struct ReceivedRequest {
    pub xid: i32,
    pub request: Request,
    /// The size of the request's frame.
    pub bytes: usize,
    pub at: Duration,
}

/// What a connection's task passes to one call of `Clients::process`.
pub struct Input<'a> {
    pub received: Vec<ReceivedRequest>,
    /// Whether the sync most recently requested by `Output::wants_sync` has finished.
    pub has_synced: bool,
    /// Whether requests may be served: the client has read most earlier output, and its session was renewed recently.
    pub may_answer: bool,
    pub super_digest: Option<&'a str>,
    pub now: Duration,
    pub wall_clock: Duration,
}

/// What a connection's task has to do after a call of `Clients::process`.
#[derive(Default)]
pub struct Output {
    pub output: Vec<u8>,
    /// The writes to propose, in this order. If any fails, the connection must be closed.
    pub proposals: Vec<Writes>,
    /// Whether the task must wait for the member to catch up with the leader, and then set `Input::has_synced`.
    pub wants_sync: bool,
    /// Whether requests remain, so that the task should call again as soon as it can take more output.
    pub has_more: bool,
    /// The total size of the requests that have no reply yet.
    pub queued_bytes: usize,
    /// Whether to close the connection after sending this output.
    pub is_closed: bool,
    /// Damage that a read has found, for the member to repair. That read has closed the connection.
    pub damage: Option<Damage>,
}

/// All of a member's ZooKeeper connections, and their watches.
#[derive(Default)]
pub struct Clients {
    limits: Limits,
    connections: BTreeMap<ConnectionId, Connection>,
    watches: Watches,
    due: BTreeSet<ConnectionId>,
    event_bytes: usize,
    traffic: TrafficStats,
}

impl Clients {
    pub fn new(limits: Limits) -> Self {
        Self { limits, watches: Watches::new(limits.watches_bytes), ..Self::default() }
    }

    pub fn connections(&self) -> &BTreeMap<ConnectionId, Connection> {
        &self.connections
    }

    pub fn watch_count(&self) -> usize {
        self.watches.count()
    }

    pub fn traffic(&self) -> TrafficStats {
        self.traffic
    }

    /// Whether a small command surely takes little time to apply.
    pub fn is_quick(&self, command: &Command) -> bool {
        match &command.kind {
            Some(Kind::Writes(writes)) => {
                let connection = self.connections.get(&id_of(writes.link.unwrap_or_default()));
                self.watches.count() <= QUICK_WATCHES_MAX
                    && !connection.is_some_and(Connection::has_reads_in_flight)
                    && !writes.writes.iter().any(|write| write.closes_session)
            }
            kind => matches!(kind, Some(Kind::Renew(_))),
        }
    }

    /// Adds a connection. It starts out closed if its session has meanwhile ended or moved to another connection.
    pub fn open(&mut self, link: Link, address: Option<SocketAddr>, principals: Vec<Principal>, znodes: &Znodes) {
        let mut connection = Connection::new(link, address, principals);
        if !znodes.is_current(link) {
            connection.close();
        }
        self.connections.insert(id_of(link), connection);
    }

    pub fn remove(&mut self, id: ConnectionId) {
        self.event_bytes -= self.connections.remove(&id).map_or(0, |connection| connection.event_bytes);
        self.watches.remove_all(id);
    }

    pub fn process(&mut self, id: ConnectionId, input: Input, znodes: &Znodes) -> Output {
        let Some(connection) = self.connections.get_mut(&id) else {
            return Output { is_closed: true, ..Output::default() };
        };
        self.traffic.received += input.received.len() as u64;
        input.received.into_iter().for_each(|received_request| connection.handle_request(received_request));
        if input.has_synced {
            connection.handle_synced();
        }
        let (super_digest, time_ms) = (input.super_digest, input.wall_clock.as_millis() as i64);
        let mut context = Context { znodes, watches: &mut self.watches, super_digest, time_ms };
        let (step, unsent) = connection.process(&mut context, input.may_answer);
        self.traffic.add(unsent, input.now);
        self.event_bytes -= std::mem::take(&mut connection.event_bytes);
        step
    }

    /// Passes a command's updates on to the connections. Call it after each command, with the resulting state.
    pub fn handle_updates(&mut self, updates: impl Iterator<Item = Update>, znodes: &Znodes) {
        let mut answered = None;
        for updates in updates {
            match updates {
                Update::Changed(change) => self.handle_change(&change),
                Update::Answered { link, sequence, zxid, outcome } => {
                    self.with(id_of(link), |connection| connection.handle_answer(sequence, zxid, outcome));
                    answered = Some(id_of(link));
                }
                Update::Disconnected(link) => self.with(id_of(link), Connection::close),
            }
        }
        if let Some(connection) = answered.and_then(|id| self.connections.get_mut(&id)) {
            let room = self.limits.event_bytes.saturating_sub(self.event_bytes);
            let room = room.max(EVENT_BYTES_ALWAYS_ADMITTED.saturating_sub(connection.event_bytes));
            self.event_bytes += connection.answer_reads_in_flight(znodes, &mut self.watches, room);
        }
    }

    /// Closes every connection: after a Raft snapshot, which skips events, or when an alarm forbids serving the state.
    pub fn close_all(&mut self) {
        self.connections.values_mut().for_each(Connection::close);
        self.due.extend(self.connections.keys());
    }

    /// Takes the ids of the connections whose tasks should call `process`.
    pub fn take_due(&mut self) -> BTreeSet<ConnectionId> {
        std::mem::take(&mut self.due)
    }

    fn handle_change(&mut self, change: &Change) {
        let told = self.watches.fire(change.kind, change.key.path());
        if told.is_empty() {
            return;
        }
        let mut frame = Vec::new();
        Event { kind: change.kind, path: change.key.path().to_owned() }.encode(&mut frame);
        for id in told {
            let Some(connection) = self.connections.get_mut(&id) else { continue };
            if self.event_bytes >= self.limits.event_bytes
                && connection.event_bytes + frame.len() > EVENT_BYTES_ALWAYS_ADMITTED
            {
                connection.close();
                self.watches.remove_all(id);
            } else {
                // An event that the ACL withholds is charged too, so that the work of one command is bounded.
                let cost = frame.len() + change.acl.len();
                (connection.event_bytes, self.event_bytes) = (connection.event_bytes + cost, self.event_bytes + cost);
                if connection.may_read(&change.acl) {
                    connection.handle_event(&frame);
                }
            }
            self.due.insert(id);
        }
    }

    fn with(&mut self, id: ConnectionId, change: impl FnOnce(&mut Connection)) {
        if let Some(connection) = self.connections.get_mut(&id) {
            change(connection);
            self.due.insert(id);
        }
    }
}
