//! Drives a store and a member's connections in any order that the log and the tasks allow, in step with their model.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use quorate_state::Store;
use quorate_state::command::Response;
use quorate_state::proto::etcd::alarm_request::AlarmAction;
use quorate_state::proto::etcd::{AlarmRequest, AlarmType};
use quorate_state::proto::store::ClockStep;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::znode::command::Kind;
use quorate_state::proto::znode::{Command, Connect, Link, Principal, Writes};
use quorate_state::section::StepNeeded;
use quorate_state::zookeeper::clients::{Clients, ConnectionId, Input, Limits, Output, ReceivedRequest, id_of};
use quorate_state::zookeeper::wire::Request;
use quorate_state::zookeeper::{Code, Update};

use super::bursts::{draw_burst, draw_subject};
use super::expected::{COMMAND_BYTES_ENOUGH, ExpectedClients, ExpectedConnection, Queued, REQUEST_OVERHEAD_BYTES};
use super::frames::split_frames;
use super::{UNLIMITED, Verdict, apply, same, snapshots, words};
use crate::dice::Dice;
use crate::zookeeper::check::requests::write_of;
use crate::zookeeper::grammar::Grammar;
use crate::zookeeper::identities::SUPER_DIGEST;

const STEPS: usize = 700;
/// It takes more than four connections to use up the memory for watches.
const CONNECTIONS: usize = 6;

struct Member<'a> {
    dice: &'a mut Dice,
    grammar: Grammar,
    store: Store,
    clients: Clients,
    expected: ExpectedClients,
    /// The writes on their way to the log.
    proposals: VecDeque<Writes>,
    /// The connections whose tasks have been woken since their last turn.
    woken: Vec<ConnectionId>,
    last_session: i64,
    last_xid: i32,
    now: Duration,
}

pub fn check(dice: &mut Dice) -> Verdict {
    // A watch on `/a` is charged 258 bytes.
    let watches_bytes = dice.pick(&[4 * 258, 8 * 258, 6000, 1 << 30, 1 << 30]);
    let limits = Limits { watches_bytes, event_bytes: dice.pick(&[0, 200, 20_000, 40_000, 1 << 28]) };
    let (clients, expected) = (Clients::new(limits), ExpectedClients { limits, ..ExpectedClients::default() });
    let (grammar, (store, proposals, woken, last_session, last_xid, now)) = (Grammar::new(0, 45), Default::default());
    let mut member = Member { dice, grammar, store, clients, expected, proposals, woken, last_session, last_xid, now };
    (0..STEPS).try_for_each(|step| member.step().map_err(|problem| format!("at step {step}, {problem}")))?;
    member.check_answers_out_of_turn()?;
    snapshots::check(member.dice, member.store.znodes())
}

impl Member<'_> {
    fn step(&mut self) -> Verdict {
        self.now += Duration::from_millis(self.dice.within(0..9));
        let Some(&id) = self.expected.connections.keys().nth(self.dice.below(CONNECTIONS)) else {
            return self.connect();
        };
        match self.dice.below(200) {
            0..70 => {
                let requests = draw_burst(self.dice, &mut self.grammar, self.store.znodes().zxid());
                self.turn(id, requests)?
            }
            70..90 => self.turn(id, Vec::new())?,
            90..176 => self.commit_writes()?,
            176..182 => drop(self.commit(Kind::Renew(Link { session: id.0, epoch: id.1 }), UNLIMITED)?),
            182..190 => (0..self.dice.pick(&[1, 1, 1, 3, 3, 24])).try_for_each(|_| self.pass_time())?,
            190..194 => words::check(self.dice, &self.expected, self.store.znodes(), &self.clients)?,
            194..196 => self.connect()?,
            196 => self.remove(id),
            197 => self.pass_time_while_corrupt()?,
            198 if self.dice.percent(50) => snapshots::rebase(&mut self.store),
            198 => self.store = snapshots::reloaded(self.dice, &self.store, self.expected.timeline.tree())?,
            _ if self.dice.percent(25) => {
                self.clients.close_all();
                self.expected.connections.values_mut().for_each(|connection| connection.is_closed = true);
            }
            _ => same("a stranger is closed", self.process((-1, 1), Vec::new(), false, true).is_closed, true)?,
        }
        self.woken.extend(self.clients.take_due());
        let mut all = self.expected.connections.iter();
        let asleep = all.find(|(id, it)| (it.is_closed || !it.output.is_empty()) && !self.woken.contains(id));
        same("the connection with news that is not woken", asleep.map(|(id, _)| id), None)
    }

    /// A connection that has missed an answer closes, or it would pair the next one with the wrong request.
    fn check_answers_out_of_turn(&mut self) -> Verdict {
        for (session, epoch) in Vec::from_iter(self.expected.connections.keys().copied()) {
            let (link, outcome) = (Link { session, epoch }, Err((0, Code::NODE_EXISTS)));
            let answer = Update::Answered { link, sequence: u64::MAX, zxid: self.store.znodes().zxid(), outcome };
            self.clients.handle_updates([answer].into_iter(), self.store.znodes());
            let is_closed = self.process(id_of(link), Vec::new(), false, false).is_closed;
            same("a connection is closed after an answer out of turn", is_closed, true)?;
        }
        Ok(())
    }

    /// Opens or resumes a session. The id may be taken or unknown, and the password wrong.
    fn connect(&mut self) -> Verdict {
        let (is_new, timeout_ms) = (self.dice.percent(60), self.dice.pick(&[1000, 4000, 40_000, 40_000, 40_000]));
        let mut session = (self.last_session - self.dice.below(8) as i64).max(0);
        let password_digest = Bytes::from(if is_new || self.dice.percent(85) { "right" } else { "wrong" });
        let epoch = self.expected.timeline.epoch_of(session);
        if is_new && (session == 0 || epoch.is_some()) && self.dice.percent(20) {
            let connect = Kind::Connect(Connect { session, is_new, password_digest, timeout_ms });
            return same("a taken id is refused", apply(&mut self.store, connect, UNLIMITED).is_err(), true);
        } else if is_new {
            self.last_session += 1;
            session = self.last_session;
        }
        let epoch = if is_new { Some(1) } else { epoch.filter(|_| password_digest == "right").map(|epoch| epoch + 1) };
        let link = epoch.map(|epoch| Link { session, epoch });
        let response =
            self.commit(Kind::Connect(Connect { session, is_new, password_digest, timeout_ms }), UNLIMITED)?;
        same("the response to a connect", response, Some(link.map_or(Response::Done, Response::SessionConnected)))?;
        let Some(link) = link else { return Ok(()) };
        let earlier = self.expected.connections.iter_mut().filter(|(id, _)| id.0 == session);
        earlier.for_each(|(_, connection)| connection.is_closed = true);
        if self.dice.percent(10) {
            // The session may move or expire before its task begins.
            if self.dice.percent(50) { self.connect()? } else { (0..4).try_for_each(|_| self.pass_time())? }
        }
        let ip = self.dice.pick(&[None, Some("10.0.0.1"), Some("10.0.1.2"), Some("fd00::3")]);
        let address = ip.map(|ip| (ip.parse::<std::net::IpAddr>().expect("it is an address"), 7).into());
        let mut principals = Vec::from_iter(ip.map(|ip| Principal::new("ip", ip)));
        principals.extend(draw_subject(self.dice, &principals));
        self.clients.open(link, address, principals.clone(), self.store.znodes());
        let is_closed = self.expected.timeline.epoch_of(session) != Some(link.epoch);
        let connection = ExpectedConnection { address, principals, is_closed, ..ExpectedConnection::default() };
        self.expected.connections.insert(id_of(link), connection);
        self.turn(id_of(link), Vec::new())
    }

    fn remove(&mut self, id: ConnectionId) {
        self.clients.remove(id);
        self.expected.connections.remove(&id);
    }

    fn process(
        &mut self,
        id: ConnectionId,
        received: Vec<ReceivedRequest>,
        has_synced: bool,
        may_answer: bool,
    ) -> Output {
        let (now, super_digest) = (self.now, Some(SUPER_DIGEST));
        let input = Input { received, has_synced, may_answer, super_digest, now, wall_clock: now };
        self.clients.process(id, input, self.store.znodes())
    }

    fn turn(&mut self, id: ConnectionId, requests: Vec<Request>) -> Verdict {
        self.expected.received += requests.len();
        let (connection, mut received, at) = (self.expected.connection(id), Vec::new(), self.now);
        connection.received += requests.len();
        for request in requests {
            self.last_xid += 1;
            let mut frame = Vec::new();
            request.encode(self.last_xid, &mut frame);
            // A frame may go on after its last field.
            let padded = COMMAND_BYTES_ENOUGH / 2 - REQUEST_OVERHEAD_BYTES;
            let bytes = if self.dice.percent(25) { padded } else { frame.len() };
            let (xid, decoded) = Request::decode(Bytes::from(frame).slice(4..)).map_err(|fault| fault.to_string())?;
            received.push(ReceivedRequest { xid, request: decoded, bytes, at });
            let (is_write, bytes) = (write_of(&request).is_some(), bytes + REQUEST_OVERHEAD_BYTES);
            connection.queue.push_back(Queued { xid: self.last_xid, request, is_write, bytes, at });
        }
        let synced = connection.syncing.take_if(|_| self.dice.percent(70));
        connection.synced = synced.unwrap_or(connection.synced);
        let may_answer = self.dice.percent(90);
        let actual = self.process(id, received, synced.is_some(), may_answer);
        let expected = self.expected.turn(id, may_answer, actual.has_more.then_some(actual.output.len()), self.now);
        if actual.output != expected.output {
            let [actual, expected] = [&actual, &expected].map(|step| split_frames(&step.output));
            let at = actual.iter().zip(&expected).take_while(|(actual, expected)| actual == expected).count();
            return same(format!("frame {at} for {id:?}"), actual.get(at), expected.get(at));
        }
        same("requests are put off with little output", actual.has_more && actual.output.len() < 256 << 10, false)?;
        same("the proposals", &actual.proposals, &expected.proposals)?;
        same(
            "closed, and wants a sync",
            [actual.is_closed, actual.wants_sync],
            [expected.is_closed, expected.wants_sync],
        )?;
        self.proposals.extend(actual.proposals);
        self.woken.retain(|&woken| woken != id);
        if actual.is_closed {
            self.remove(id);
            return Ok(());
        }
        same("the bytes queued", actual.queued_bytes, expected.queued_bytes)
    }

    /// Applies a proposal, which may have overtaken others, or may find the quota used up.
    fn commit_writes(&mut self) -> Verdict {
        let at = if self.dice.percent(3) { self.dice.below(4) } else { 0 };
        let Some(writes) = self.proposals.remove(at) else { return Ok(()) };
        let (id, zxid) = (id_of(writes.link.unwrap_or_default()), self.store.znodes().zxid());
        let quota_bytes = if self.dice.percent(4) { 0 } else { UNLIMITED };
        let is_accepted = self.commit(Kind::Writes(writes), quota_bytes)?.is_some();
        if !is_accepted {
            self.remove(id);
        }
        same("the writes are accepted", is_accepted, self.store.znodes().zxid() > zxid)
    }

    fn commit(&mut self, kind: Kind, quota_bytes: u64) -> Result<Option<Response>, String> {
        let (mut writer, mut is_quick) = (None, matches!(kind, Kind::Renew(_)));
        if let Kind::Writes(Writes { link: Some(link), writes, .. }) = &kind {
            writer = Some(id_of(*link));
            let reads = self.expected.connections.get(&id_of(*link)).map_or(0, |it| it.reads_between_writes());
            is_quick = reads == 0 && writes.iter().all(|write| !write.closes_session);
        }
        let (command, first) = (Command { kind: Some(kind) }, self.expected.timeline.moments.len());
        same("the command is quick", self.clients.is_quick(&command), is_quick)?;
        self.expected.timeline.apply(command.clone(), quota_bytes > 0, self.now);
        let response = apply(&mut self.store, Action::Znodes(command), quota_bytes).ok();
        self.follow(first, writer.filter(|_| response.is_some())).map(|()| response)
    }

    fn pass_time(&mut self) -> Verdict {
        let ((planned, needed), first) = (self.store.plan_step(), self.expected.timeline.moments.len());
        same("a clock step is needed", needed != StepNeeded::No, self.expected.timeline.has_timers())?;
        same("the renewals seen", planned.znode_renewals_seen, self.expected.timeline.renewals)?;
        // The latest renewal may have been applied after the leader read its clock.
        let znode_renewals_seen = planned.znode_renewals_seen.saturating_sub(self.dice.pick(&[0, 0, 1]));
        let elapsed_ms = self.dice.pick(&[1, 100, 300, 499, 500, 500, 500, 900]);
        let step = ClockStep { elapsed_ms, znode_renewals_seen, ..planned };
        self.expected.timeline.step(step, self.now);
        apply(&mut self.store, Action::ClockStep(step), UNLIMITED).map_err(|error| error.to_string())?;
        self.follow(first, None)
    }

    /// The model is not told of this step, since it must not count.
    fn pass_time_while_corrupt(&mut self) -> Verdict {
        let alarm = |action: AlarmAction| {
            Action::Alarm(AlarmRequest { action: action.into(), member_id: 1, alarm: AlarmType::Corrupt.into() })
        };
        let step = Action::ClockStep(ClockStep { elapsed_ms: 500, ..self.store.plan_step().0 });
        [alarm(AlarmAction::Activate), step, alarm(AlarmAction::Deactivate)]
            .into_iter()
            .try_for_each(|action| apply(&mut self.store, action, UNLIMITED).map(drop))
            .map_err(|error| error.to_string())
    }

    fn follow(&mut self, first: usize, writer: Option<ConnectionId>) -> Verdict {
        self.clients.handle_updates(self.store.take_znode_updates(), self.store.znodes());
        same("the zxid", self.store.znodes().zxid() as usize, self.expected.timeline.moments.len() - 1)?;
        self.expected.follow(first, writer);
        Ok(())
    }
}
