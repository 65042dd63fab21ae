//! One connection's requests, from their arrival to their replies.
//!
//! Writes go to the log without waiting for each other. A read between two of them is answered when the first is
//! applied, and so sees exactly the writes before it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use quorate_log::storage::damage::Damage;

use super::reads::Reader;
use super::traffic_stats::Unsent;
use super::watches::Watches;
use super::writes::{RequestShape, into_write, is_write};
use super::{Output, ReceivedRequest};
use crate::proto::znode::{Link, Writes};
use crate::zookeeper::acl::Principal;
use crate::zookeeper::wire::{Read, Reply, Request};
use crate::zookeeper::{Code, Outcome, Znodes, Zxid, acl};

/// Once a connection's output holds this many bytes, further reads wait until the output has been taken.
const OUTPUT_BYTES_ENOUGH: usize = 256 << 10;
/// Once a turn's reads have examined this many znodes and ACL entries, the rest wait, since reads block commands.
const WORK_ENOUGH: usize = 20_000;
/// A connection whose output reaches this size is closed.
const OUTPUT_BYTES_MAX: usize = 128 << 20;
/// The limit on reads between proposed writes. They must be answered at once, even if the output is full.
const READS_IN_FLIGHT_MAX: usize = 64;
const COMMAND_BYTES_ENOUGH: usize = 256 << 10;
/// The limit on the total size of a connection's principals, which go into the log with its writes.
const PRINCIPALS_BYTES_MAX: usize = 8 << 10;
/// The memory charged for a request beyond its own bytes. A principal is charged a quarter of it.
const OVERHEAD_BYTES: usize = 256;

/// What is kept of a request until its reply.
#[derive(Clone, Copy)]
struct RequestHeader {
    xid: i32,
    bytes: usize,
    arrived: Duration,
}

enum InFlight {
    Write(RequestShape),
    Read(Read),
}

pub struct Connection {
    link: Link,
    pub address: Option<SocketAddr>,
    principals: Vec<Principal>,
    /// The proposed writes and the reads between them, in order. It begins and ends with a write.
    in_flight: VecDeque<(RequestHeader, InFlight)>,
    reads_in_flight: usize,
    waiting: VecDeque<(RequestHeader, Request)>,
    queued_bytes: usize,
    /// The sequence number of the next write to propose. `awaited_sequence` is that of the next write to be answered.
    next_sequence: u64,
    awaited_sequence: u64,
    pub received: u64,
    pub sent: u64,
    /// The value of `received` when the latest sync began. `synced` is the same value for the latest finished sync.
    sync_begun: u64,
    synced: u64,
    output: Vec<u8>,
    /// The bytes that applied commands have added to the output since the connection's last turn.
    pub event_bytes: usize,
    /// How many znodes and ACL entries the connection's reads have examined since its last turn began.
    work: usize,
    unsent: Unsent,
    is_closed: bool,
    damage: Option<Damage>,
}

fn may_take_long(read: &Read) -> bool {
    matches!(read, Read::CountDescendants(_) | Read::Ephemerals(_) | Read::Multi(_) | Read::SetWatches(_))
}

impl Connection {
    pub fn new(link: Link, address: Option<SocketAddr>, principals: Vec<Principal>) -> Self {
        Self {
            link,
            address,
            principals,
            in_flight: VecDeque::new(),
            reads_in_flight: 0,
            waiting: VecDeque::new(),
            queued_bytes: 0,
            next_sequence: 0,
            awaited_sequence: 0,
            received: 0,
            sent: 0,
            sync_begun: 0,
            synced: 0,
            output: Vec::new(),
            event_bytes: 0,
            work: 0,
            unsent: Unsent::default(),
            is_closed: false,
            damage: None,
        }
    }

    pub fn queued(&self) -> usize {
        self.in_flight.len() + self.waiting.len()
    }

    pub fn has_reads_in_flight(&self) -> bool {
        self.reads_in_flight > 0
    }

    pub fn may_read(&self, acl: &[acl::Acl]) -> bool {
        acl::check(acl, acl::READ, &self.principals).is_ok()
    }

    /// Closes the connection. What is already in the output is still sent, and nothing after it.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    pub fn handle_request(&mut self, ReceivedRequest { xid, request, bytes, at }: ReceivedRequest) {
        let header = RequestHeader { xid, bytes: bytes + OVERHEAD_BYTES, arrived: at };
        (self.received, self.queued_bytes) = (self.received + 1, self.queued_bytes + header.bytes);
        self.waiting.push_back((header, request));
    }

    pub fn handle_synced(&mut self) {
        self.synced = self.sync_begun;
    }

    pub fn handle_event(&mut self, frame: &[u8]) {
        self.send(None, |out| out.extend_from_slice(frame));
    }

    pub fn handle_answer(&mut self, sequence: u64, zxid: Zxid, outcome: Outcome) {
        match self.in_flight.pop_front() {
            Some((header, InFlight::Write(shape))) if sequence == self.awaited_sequence => {
                self.awaited_sequence += 1;
                self.reply(header, zxid, &shape.reply(outcome));
            }
            _ => self.close(),
        }
    }

    /// Answers the reads that waited for the writes just answered. Call it before the next command is applied. It
    /// closes the connection rather than begin a reply beyond `room` bytes, and returns the bytes that it added.
    pub fn answer_reads_in_flight(&mut self, znodes: &Znodes, watches: &mut Watches, room: usize) -> usize {
        let before = self.output.len();
        while let Some((header, InFlight::Read(read))) =
            self.in_flight.pop_front_if(|(_, next)| matches!(next, InFlight::Read(_)))
        {
            self.reads_in_flight -= 1;
            self.is_closed |= self.output.len() - before >= room;
            self.read(header, &read, znodes, watches);
        }
        self.event_bytes += self.output.len() - before;
        self.output.len() - before
    }

    /// Runs one turn: answers and proposes all that it can. Without `may_answer`, it only takes the existing output.
    pub fn process(&mut self, context: &mut Context, may_answer: bool) -> (Output, Unsent) {
        let mut step = Output::default();
        self.work = 0;
        while may_answer && !self.is_closed {
            if self.output.len() >= OUTPUT_BYTES_ENOUGH || self.work >= WORK_ENOUGH {
                step.has_more = true;
                break;
            } else if self.in_flight.is_empty() && self.answer_first(context, &mut step) {
                continue;
            }
            let Some(writes) = self.next_writes(context.time_ms) else { break };
            step.proposals.push(writes);
        }
        (step.output, step.queued_bytes, step.is_closed) =
            (std::mem::take(&mut self.output), self.queued_bytes, self.is_closed);
        step.damage = self.damage.take();
        (step, std::mem::take(&mut self.unsent))
    }

    /// Answers the first waiting request. Returns false if there is none, or it is a write or has to wait for a sync.
    fn answer_first(&mut self, context: &mut Context, step: &mut Output) -> bool {
        let is_synced = self.received - (self.waiting.len() as u64) < self.synced;
        if let Some((_, Request::Sync(_))) = self.waiting.front().filter(|_| !is_synced) {
            if self.sync_begun == self.synced {
                (self.sync_begun, step.wants_sync) = (self.received, true);
            }
            return false;
        }
        let Some((header, request)) = self.waiting.pop_front_if(|(_, request)| !is_write(request)) else {
            return false;
        };
        let (zxid, refusal) = match request {
            Request::Read(read) => {
                self.read(header, &read, context.znodes, context.watches);
                return true;
            }
            Request::Sync(path) => {
                self.reply(header, context.znodes.zxid(), &Ok(Reply::Path(path)));
                return true;
            }
            Request::Auth { scheme, secret } => (0, self.log_in(&scheme, &secret, context.super_digest).err()),
            Request::Sasl => (0, Some(Code::AUTH_FAILED)),
            _ => (0, Some(Code::UNIMPLEMENTED)),
        };
        self.reply(header, zxid, &refusal.map_or(Ok(Reply::Empty), Err));
        self.is_closed |= refusal.is_some();
        true
    }

    fn log_in(&mut self, scheme: &str, secret: &[u8], super_digest: Option<&str>) -> Result<(), Code> {
        if scheme != acl::DIGEST {
            // The `ip` and `x509` principals are set when the connection opens, so there is nothing to add.
            let is_known =
                scheme == acl::IP || self.principals.iter().any(|own| scheme == acl::X509 && own.scheme == scheme);
            return if is_known { Ok(()) } else { Err(Code::AUTH_FAILED) };
        }
        let login = Principal::by_password(secret);
        if !self.principals.contains(&login) {
            self.principals.extend((super_digest == Some(&login.id)).then(|| Principal::new(acl::SUPER, "")));
            self.principals.push(login);
        }
        let bytes: usize = self.principals.iter().map(|own| own.id.len() + OVERHEAD_BYTES / 4).sum();
        if bytes <= PRINCIPALS_BYTES_MAX { Ok(()) } else { Err(Code::AUTH_FAILED) }
    }

    /// Takes the next consecutive writes to propose, provided that only a few quick reads are queued before them.
    fn next_writes(&mut self, time_ms: i64) -> Option<Writes> {
        let ahead = self.waiting.iter().take(READS_IN_FLIGHT_MAX - self.reads_in_flight);
        let reads =
            ahead.take_while(|(_, request)| matches!(request, Request::Read(read) if !may_take_long(read))).count();
        self.waiting.get(reads).filter(|(_, request)| is_write(request))?;
        self.reads_in_flight += reads;
        for (header, request) in self.waiting.drain(..reads) {
            if let Request::Read(read) = request {
                self.in_flight.push_back((header, InFlight::Read(read)));
            }
        }
        let (mut writes, mut bytes) = (Vec::new(), 0);
        while let Some((header, request)) =
            self.waiting.pop_front_if(|(_, request)| is_write(request) && bytes < COMMAND_BYTES_ENOUGH)
        {
            let (write, shape) = into_write(request);
            bytes += header.bytes;
            writes.push(write);
            self.in_flight.push_back((header, InFlight::Write(shape)));
        }
        let (sequence, principals) = (self.next_sequence, self.principals.clone());
        self.next_sequence += writes.len() as u64;
        Some(Writes { link: Some(self.link), sequence, principals, time_ms, writes })
    }

    fn read(&mut self, header: RequestHeader, read: &Read, znodes: &Znodes, watches: &mut Watches) {
        if self.is_closed {
            return;
        }
        let id = super::id_of(self.link);
        let (principals, events) = (&self.principals, Vec::new());
        let mut reader = Reader { id, principals, znodes, watches, events, work: 0, damage: None };
        let (outcome, missed) = (reader.read(read), reader.events);
        self.work += reader.work;
        (self.is_closed, self.damage) = (reader.damage.is_some(), reader.damage);
        missed.iter().for_each(|event| self.send(None, |out| event.encode(out)));
        // Clients ignore the reply to setWatches, so close the connection,
        // or they would wait for ever on unset watches.
        self.is_closed |= outcome.is_err() && matches!(read, Read::SetWatches(_));
        self.reply(header, znodes.zxid(), &outcome);
    }

    fn reply(&mut self, header: RequestHeader, zxid: Zxid, outcome: &Result<Reply, Code>) {
        self.queued_bytes -= header.bytes;
        self.send(Some(header.arrived), |out| Reply::encode(outcome, header.xid, zxid, out));
    }

    fn send(&mut self, asked_at: Option<Duration>, encode: impl FnOnce(&mut Vec<u8>)) {
        self.is_closed |= self.output.len() >= OUTPUT_BYTES_MAX;
        if !self.is_closed {
            encode(&mut self.output);
            self.sent += 1;
            self.unsent.add(asked_at);
        }
    }
}

/// The member's state that a connection needs in order to serve requests.
pub struct Context<'a> {
    pub znodes: &'a Znodes,
    pub watches: &'a mut Watches,
    pub super_digest: Option<&'a str>,
    /// The wall clock, in milliseconds since the Unix epoch.
    pub time_ms: i64,
}
