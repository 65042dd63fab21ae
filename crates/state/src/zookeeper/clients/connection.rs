//! One connection's requests, from their arrival to their replies.
//!
//! Writes go to the log without waiting for each other. A read between two of them is answered when the first is
//! applied, and so sees exactly the writes before it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use super::reads::Reader;
use super::traffic_stats::Unsent;
use super::watches::Watches;
use super::writes::{RequestShape, into_write, is_write};
use super::{Output, ReceivedRequest};
use crate::proto::znode::{Link, Writes};
use crate::zookeeper::acl::Principal;
use crate::zookeeper::wire::{Read, Reply, Request};
use crate::zookeeper::{Code, Outcome, Znodes, Zxid, acl};

/// Once the output holds this much, further reads wait until it has been taken.
const OUTPUT_BYTES_ENOUGH: usize = 256 << 10;
/// Or once they have looked at so much, since commands wait meanwhile.
const WORK_ENOUGH: usize = 20_000;
/// Beyond this the connection is closed.
const OUTPUT_BYTES_MAX: usize = 128 << 20;
/// The reads between writes that have been proposed cannot wait for room, so there are only so many.
const READS_IN_FLIGHT_MAX: usize = 64;
const COMMAND_BYTES_ENOUGH: usize = 256 << 10;
/// Of all that a connection has logged in as, which goes into the log with its writes.
const PRINCIPALS_BYTES_MAX: usize = 8 << 10;
/// What a request or a principal costs beside its own bytes.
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
    /// Begins and ends with a write.
    in_flight: VecDeque<(RequestHeader, InFlight)>,
    reads_in_flight: usize,
    waiting: VecDeque<(RequestHeader, Request)>,
    queued_bytes: usize,
    /// Of the next write to be proposed, and of the next to be answered.
    next_sequence: u64,
    awaited_sequence: u64,
    pub received: u64,
    pub sent: u64,
    /// So many requests had come when the last round of syncs began, and when the last that has ended began.
    sync_begun: u64,
    synced: u64,
    output: Vec<u8>,
    /// What commands have put in it since its last turn.
    pub event_bytes: usize,
    /// What its reads have cost since its last turn, in znodes and entries of ACLs looked at.
    work: usize,
    unsent: Unsent,
    is_closed: bool,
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

    /// What is in the output still goes out, and nothing after it.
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

    /// Call it after each command that had answers, before the next is applied. It closes the connection rather than
    /// begin a reply beyond `room`, and returns how much it has added.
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

    /// Does all that can be done now. Without `may_answer`, that is nothing that adds to the output.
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
        (step, std::mem::take(&mut self.unsent))
    }

    /// Returns false if the first request is a write, or has to wait.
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
            // An address and a certificate count from the start.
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

    /// The next writes that follow each other, if only a few reads stand before them.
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
        let mut reader = Reader { id, principals: &self.principals, znodes, watches, events: Vec::new(), work: 0 };
        let (outcome, missed) = (reader.read(read), reader.events);
        self.work += reader.work;
        missed.iter().for_each(|event| self.send(None, |out| event.encode(out)));
        // Clients ignore this reply, and would wait for ever on watches that were not set.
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

pub struct Context<'a> {
    pub znodes: &'a Znodes,
    pub watches: &'a mut Watches,
    pub super_digest: Option<&'a str>,
    /// Since 1970.
    pub time_ms: i64,
}
