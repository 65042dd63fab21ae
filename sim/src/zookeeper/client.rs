//! A ZooKeeper client that pipelines requests, restores its watches, and moves its session from member to member.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use quorate_remote::zookeeper::{Answer, Connection, ConnectionError, Incoming};
use quorate_rt::Dial;
use quorate_rt::task::within;
use quorate_state::proto::znode::step::Kind;
use quorate_state::proto::znode::{Create, SetData, Versioned};
use quorate_state::zookeeper::acl::Acl;
use quorate_state::zookeeper::wire::{EventKind, Hello, MultiStep, Read, Request, SetWatches, flags, watch};
use quorate_state::zookeeper::{Code, acl};

use super::check::ConnectionRecord;
use super::{ELECTION, SimDial, UNREADABLE, record};
use crate::cluster::hosts;
use crate::cluster::link::client_url;
use crate::cluster::program_link::FaultsEnded;
use crate::env::runtime::{Sim, dice, elapsed, pause_for};

const PATHS: [&str; 7] = ["/a", "/a", "/b", "/a/x", "/a/y", "/b/x", UNREADABLE];
pub const BUSY_REST_MS_MAX: u64 = 700;

/// A client's session timeout, share of writes and pace.
#[derive(Clone, Copy)]
pub struct Behavior {
    pub timeout_ms: i32,
    pub write_percent: u64,
    /// The longest pause between two bursts of requests, until faults have ended.
    pub rest_ms_max: u64,
}

#[derive(Default)]
struct Session {
    hello: Hello,
    /// The one-shot watches that have not fired, by the event that each waits for.
    watches: BTreeSet<(EventKind, String)>,
    persistent_watches: BTreeSet<(i32, String)>,
}

struct Client {
    number: usize,
    behavior: Behavior,
    writes: usize,
    session: Session,
    faults_ended: FaultsEnded,
}

/// Runs one client. Once faults have ended, it syncs one last time and abandons its session.
pub async fn run(number: usize, behavior: Behavior, faults_ended: FaultsEnded) {
    let mut client = Client { number, behavior, writes: 0, session: Session::default(), faults_ended };
    loop {
        if let Some(connection) = client.connect().await {
            let (number, is_last) = (record(|record| record.connections.len() - 1), client.faults_ended.get());
            let outcome = client.run_connection(connection, number).await;
            record(|record| record.connections[number].ended = Some(elapsed()));
            if is_last && outcome.is_ok() {
                return;
            }
        }
        // Sometimes stay disconnected until about when the session expires.
        let is_fault_phase = !client.faults_ended.get();
        pause_for(dice(
            |dice| if is_fault_phase && dice.percent(8) { dice.millis(1000..3500) } else { dice.millis(1..150) },
        ))
        .await;
    }
}

impl Client {
    async fn connect(&mut self) -> Option<Connection<Sim>> {
        let (hello, began) = (&mut self.session.hello, elapsed());
        hello.timeout_ms = self.behavior.timeout_ms;
        let server = client_url(dice(|dice| dice.below(hosts().len())));
        let opening = async { Connection::open(Arc::new(SimDial).dial(server).await?, hello).await };
        match within::<Sim, _>(Duration::from_secs(1), opening).await? {
            Ok(connection) => {
                let welcome = connection.welcome();
                (hello.session, hello.password) = (welcome.session, welcome.password.clone());
                let timeout = Duration::from_millis(welcome.timeout_ms as u64);
                let started = ConnectionRecord {
                    session: hello.session,
                    timeout,
                    began,
                    connected_at: elapsed(),
                    ..ConnectionRecord::default()
                };
                record(|record| record.connections.push(started));
                Some(connection)
            }
            Err(ConnectionError::Refused(Code::SESSION_EXPIRED)) => {
                record(|record| record.told_expired.push((hello.session, elapsed())));
                self.forget_session();
                None
            }
            Err(_) => None,
        }
    }

    fn forget_session(&mut self) {
        let hello = Hello { last_zxid_seen: self.session.hello.last_zxid_seen, ..Hello::default() };
        self.session = Session { hello, ..Session::default() };
    }

    async fn run_connection(&mut self, mut connection: Connection<Sim>, number: usize) -> Result<(), ConnectionError> {
        let (mut unanswered, mut burst) = (VecDeque::new(), vec![self.old_watches().into()]);
        let is_last = self.faults_ended.get();
        // A client that seldom sends requests learns of changes through a recursive watch on the root.
        let everything = Read::AddWatch { path: "/".to_owned(), mode: watch::MODE_RECURSIVE };
        burst.extend((self.behavior.rest_ms_max > BUSY_REST_MS_MAX).then(|| everything.into()));
        burst.extend(is_last.then(|| Request::Sync("/".to_owned())));
        loop {
            for request in burst {
                connection.send(&request);
                record(|record| record.connections[number].sent.push((elapsed(), request.clone())));
                unanswered.push_back(request);
            }
            let rest_ms_max = if is_last { BUSY_REST_MS_MAX } else { self.behavior.rest_ms_max };
            let rest_until =
                elapsed() + dice(|dice| if dice.percent(25) { dice.millis(0..5) } else { dice.millis(0..rest_ms_max) });
            while let Some(incoming) = within::<Sim, _>(rest_until.saturating_sub(elapsed()), connection.next()).await {
                let incoming = incoming?;
                record(|record| record.connections[number].heard.push((elapsed(), incoming.clone())));
                match incoming {
                    Incoming::Event(event) => self.session.watches.retain(|(kind, path)| {
                        let is_spent = *kind == event.kind
                            || event.kind == EventKind::Deleted
                            || (*kind != EventKind::ChildrenChanged && event.kind != EventKind::ChildrenChanged);
                        *path != event.path || !is_spent
                    }),
                    Incoming::Answer(answer) => self.learn(&unanswered.pop_front().expect("it was asked"), &answer),
                }
            }
            burst = Vec::new();
            if self.session.hello.session == 0 || (unanswered.is_empty() && is_last) {
                return Ok(());
            } else if !is_last && (self.faults_ended.get() || dice(|dice| dice.percent(4))) {
                return Err(ConnectionError::Closed);
            } else if !is_last && unanswered.len() < 20 && !unanswered.contains(&Request::CloseSession) {
                burst = (0..dice(|dice| dice.pick(&[1, 2, 6]))).map(|_| self.request()).collect();
            }
        }
    }

    fn old_watches(&self) -> Read {
        let Session { hello, watches, persistent_watches } = &self.session;
        let one_shot =
            |wanted| watches.iter().filter(|(kind, _)| *kind == wanted).map(|(_, path)| path.clone()).collect();
        let by_mode = |wanted| {
            persistent_watches.iter().filter(|(mode, _)| *mode == wanted).map(|(_, path)| path.clone()).collect()
        };
        Read::SetWatches(Box::new(SetWatches {
            seen: hello.last_zxid_seen,
            data: one_shot(EventKind::DataChanged),
            exists: one_shot(EventKind::Created),
            children: one_shot(EventKind::ChildrenChanged),
            persistent: by_mode(watch::MODE_PERSISTENT),
            recursive: by_mode(watch::MODE_RECURSIVE),
        }))
    }

    fn learn(&mut self, request: &Request, answer: &Answer) {
        let Session { hello, watches, persistent_watches } = &mut self.session;
        hello.last_zxid_seen = answer.zxid;
        match (request, answer.outcome.is_ok()) {
            (Request::Read(Read::Exists(path, true)), false) if answer.outcome == Err(Code::NO_NODE) => {
                watches.insert((EventKind::Created, path.clone()))
            }
            (Request::Read(Read::Exists(path, true) | Read::Data(path, true)), true) => {
                watches.insert((EventKind::DataChanged, path.clone()))
            }
            (Request::Read(Read::Children { path, watch: true, .. }), true) => {
                watches.insert((EventKind::ChildrenChanged, path.clone()))
            }
            (Request::Read(Read::AddWatch { path, mode }), _) => persistent_watches.insert((*mode, path.clone())),
            (Request::CloseSession, _) => {
                self.forget_session();
                false
            }
            _ => false,
        };
    }

    fn request(&mut self) -> Request {
        let (path, watch) = dice(|dice| (dice.pick(&PATHS).to_owned(), dice.percent(60)));
        match dice(|dice| (dice.percent(self.behavior.write_percent), dice.below(40))) {
            (true, 0) if dice(|dice| dice.percent(40)) => Request::CloseSession,
            (true, 0..3) => {
                let data = format!(r#"{{"id": "{}-{}", "hostname": "master"}}"#, self.number, self.writes).into();
                Request::Step(self.create(format!("{ELECTION}/json.info_"), Some(data), flags::EPHEMERAL_SEQUENTIAL))
            }
            (true, 3) => Request::Step(self.create(ELECTION.to_owned(), None, flags::PERSISTENT)),
            (true, 4..10) => Request::Multi((0..3).map(|_| self.multi_step()).collect()),
            (true, _) => Request::Step(self.step(false)),
            (false, 0) => Read::AddWatch { path, mode: watch.into() }.into(),
            (false, 1..7) => Request::Sync(path),
            (false, 7..10) => Read::Ephemerals(String::new()).into(),
            (false, 10..20) => Read::Exists(path, watch).into(),
            (false, 20..30) => Read::Data(path, watch).into(),
            (false, _) => Read::Children { path, watch, with_stat: true }.into(),
        }
    }

    fn multi_step(&mut self) -> MultiStep {
        MultiStep { kind: self.step(true), asks_for_stat: dice(|dice| dice.percent(50)) }
    }

    fn step(&mut self, is_in_multi: bool) -> Kind {
        let (path, version) = dice(|dice| (dice.pick(&PATHS).to_owned(), dice.pick(&[-1, -1, -1, 0, 1])));
        match dice(|dice| dice.below(10)) {
            0 if is_in_multi => Kind::Check(Versioned { path, version }),
            0..4 => {
                let kinds =
                    [flags::PERSISTENT, flags::CONTAINER, flags::TTL, flags::EPHEMERAL, flags::EPHEMERAL_SEQUENTIAL];
                let kind = dice(|dice| dice.pick(&kinds[..if path.len() > 2 { 5 } else { 3 }]));
                self.create(path, None, kind)
            }
            4..6 => Kind::Delete(Versioned { path, version }),
            _ => Kind::SetData(SetData { path, data: Some(self.fresh_data()), version }),
        }
    }

    fn create(&mut self, path: String, data: Option<Bytes>, flags: i32) -> Kind {
        let (fresh, ttl_ms) = (self.fresh_data(), (flags == flags::TTL).then_some(800));
        let acl = vec![Acl::for_anyone(if path.starts_with(UNREADABLE) { acl::ALL & !acl::READ } else { acl::ALL })];
        Kind::Create(Create { path, data: data.or(Some(fresh)), acl, flags, ttl_ms })
    }

    fn fresh_data(&mut self) -> Bytes {
        self.writes += 1;
        format!("{}:{}", self.number, self.writes).into()
    }
}
