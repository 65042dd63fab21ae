//! The same requests go to real ZooKeeper and to Quorate, and all that comes back has to be the same.
//!
//! Times are ignored, session ids are compared by their position, and zxids must correspond one to one and in order.
//! Lists that ZooKeeper keeps in hash order are sorted: children, ephemerals, logins, the entries that `auth` expands
//! to, and the events of a session's end.

use std::collections::{BTreeMap, BTreeSet};

use quorate_remote::zookeeper::{Answer, ConnectionError, Incoming};
use quorate_sim::dice::Dice;
use quorate_state::proto::znode::SetAcl;
use quorate_state::proto::znode::step::Kind;
use quorate_state::zookeeper::acl::Acl;
use quorate_state::zookeeper::wire::{Event, Hello, Read, Reply, Request, SetWatches, Stat, op, watch};
use quorate_state::zookeeper::{Code, Zxid, acl, path};

use super::generate::{CONTAINER, Generator, LOGINS, Role};
use super::{SUPER_DIGEST, SUPER_LOGIN, ZooKeeper};
use crate::support::cluster::Cluster;
use crate::support::ports::Port;
use crate::support::wait::in_time;
use crate::support::zookeeper::{Session, TIMEOUT_MS, create, delete, hello};

const OPERATIONS: usize = 10_000;
const OPERATIONS_PER_ROUND: usize = 250;

/// One session on each server: ZooKeeper's first, and Quorate's second.
type Pair = [Session; 2];

struct ServerPair<'a> {
    ports: [&'a Port; 2],
    zxids: BTreeMap<Zxid, Zxid>,
    sessions: [Vec<i64>; 2],
    recent: Vec<String>,
    outcomes: BTreeSet<(i32, i32)>,
    events: usize,
}

fn stats_in(reply: &mut Reply) -> Vec<&mut Stat> {
    match reply {
        Reply::Names(names) => names.sort(),
        Reply::Principals(logins) => logins.sort_by_key(|login| format!("{login:?}")),
        Reply::Children(names, _) => names.sort(),
        Reply::Acl(acl, _) => acl.sort_by_key(|entry| format!("{entry:?}")),
        _ => {}
    }
    match reply {
        Reply::Created(_, stat)
        | Reply::Stat(stat)
        | Reply::Data(_, stat)
        | Reply::Children(_, stat)
        | Reply::Acl(_, stat) => vec![stat],
        Reply::Multi(steps) => steps.iter_mut().flatten().flat_map(|(_, reply)| stats_in(reply)).collect(),
        _ => Vec::new(),
    }
}

impl ServerPair<'_> {
    async fn open(&mut self) -> Pair {
        let pair = [Session::open(self.ports[0]).await, Session::open(self.ports[1]).await];
        assert_eq!(pair[0].welcome().timeout_ms, pair[1].welcome().timeout_ms);
        [0, 1].into_iter().for_each(|side| self.sessions[side].push(pair[side].welcome().session));
        pair
    }

    /// Makes replies comparable: zeroes their times and zxids, and numbers their owners. Returns the zxids in order.
    fn normalise(&self, side: usize, heard: &mut [Incoming]) -> Vec<Zxid> {
        let mut zxids = Vec::new();
        for incoming in heard {
            let Incoming::Answer(Answer { zxid, outcome }) = incoming else { continue };
            zxids.push(std::mem::take(zxid));
            for stat in outcome.iter_mut().flat_map(stats_in) {
                zxids.extend([&mut stat.czxid, &mut stat.mzxid, &mut stat.pzxid].map(std::mem::take));
                let owner =
                    self.sessions[side].iter().position(|&id| id == stat.owner).map_or(stat.owner, |at| at as i64 + 1);
                *stat = Stat { ctime_ms: 0, mtime_ms: 0, owner, ..*stat };
            }
        }
        zxids
    }

    /// Pipelines the requests to both servers, and compares what comes back. Returns ZooKeeper's last outcome.
    async fn compare(&mut self, pair: &mut Pair, requests: [&[Request]; 2], sorts_events: bool) -> Result<Reply, Code> {
        self.recent.push(format!("{:x}: {:?}", pair[0].welcome().session, requests[0]));
        let mut heard = [Vec::new(), Vec::new()];
        for (side, session) in pair.iter_mut().enumerate() {
            requests[side].iter().for_each(|request| session.send(request));
            for _ in requests[side] {
                let answer = in_time("an answer", session.next_answer()).await;
                let answer = answer.unwrap_or_else(|loss| panic!("side {side}: {loss}, at {:?}", requests[side]));
                let mut events: Vec<Event> = session.events.drain(..).collect();
                if sorts_events {
                    // A parent's one-shot watch fires after whichever child goes first.
                    events.sort();
                }
                self.events += events.len();
                heard[side].extend(events.into_iter().map(Incoming::Event).chain([Incoming::Answer(answer)]));
            }
        }
        let zxids = [0, 1].map(|side| self.normalise(side, &mut heard[side]));
        let story = || self.recent[self.recent.len().saturating_sub(25)..].join("\n");
        assert_eq!(heard[0], heard[1], "ZooKeeper is on the left, after\n{}", story());
        for (&theirs, &ours) in zxids[0].iter().zip(&zxids[1]) {
            let below = self.zxids.range(..theirs).next_back().is_none_or(|(_, &earlier)| earlier < ours);
            let above = self.zxids.range(theirs + 1..).next().is_none_or(|(_, &later)| later > ours);
            assert!(
                below && above && *self.zxids.entry(theirs).or_insert(ours) == ours,
                "{zxids:?}, after\n{}",
                story()
            );
        }
        let [theirs, _] = heard;
        let outcomes =
            theirs.into_iter().filter_map(|it| if let Incoming::Answer(it) = it { Some(it.outcome) } else { None });
        let outcomes = outcomes.zip(requests[0]).map(|(outcome, request)| {
            self.outcomes.insert((request.op(), outcome.as_ref().err().map_or(0, |code| code.0)));
            outcome
        });
        outcomes.collect::<Vec<_>>().pop().unwrap_or(Ok(Reply::Empty))
    }

    async fn ask(&mut self, pair: &mut Pair, request: impl Into<Request>) -> Result<Reply, Code> {
        let requests = [request.into()];
        self.compare(pair, [&requests, &requests], false).await
    }

    /// Adapts the requests so that ZooKeeper 3.8.0 answers as 3.9 does. 3.8.0 lets `exists` see an unreadable znode,
    /// and later releases refuse it as they refuse getData.
    async fn as_3_9_answers(&mut self, pair: &mut Pair, run: &[Request]) -> Vec<Request> {
        let mut run = run.to_vec();
        if let Request::Read(Read::Exists(path, watch)) = run[0].clone()
            && self.ask(pair, Read::Data(path.clone(), false)).await == Err(Code::NO_AUTH)
        {
            run[0] = Read::Data(path, watch).into();
        }
        run
    }

    async fn log_in(&mut self, pair: &mut Pair, login: &str) {
        self.ask(pair, Request::Auth { scheme: acl::DIGEST.to_owned(), secret: login.to_owned().into() })
            .await
            .unwrap();
    }

    /// Pings on every session, so that each receives its pending events and those are compared.
    async fn settle(&mut self, pairs: &mut [Pair], sorts_events: bool) {
        for pair in pairs {
            self.compare(pair, [&[Read::Ping.into()], &[Read::Ping.into()]], sorts_events).await.unwrap();
        }
    }

    async fn close(&mut self, pairs: &mut Vec<Pair>, at: usize) {
        self.settle(pairs, false).await;
        self.compare(&mut pairs.remove(at), [&[Request::CloseSession], &[Request::CloseSession]], true).await.unwrap();
        self.settle(pairs, true).await;
    }

    /// Moves the sessions to new connections, and sets their watches as of some earlier zxid.
    async fn reconnect(&mut self, pair: &mut Pair, role: Role, generator: &mut Generator) {
        self.ask(pair, Read::Ping).await.unwrap();
        for (session, port) in pair.iter_mut().zip(self.ports) {
            let mut old = std::mem::replace(session, Session::try_open(port, &session.resume_request()).await.unwrap());
            old.await_close().await;
        }
        let mut old = SetWatches::default();
        match role {
            Role::Persistent(watch::MODE_PERSISTENT) => old.persistent = generator.some_paths(),
            Role::Persistent(_) => old.recursive = generator.some_paths(),
            Role::NoWatches => {}
            _ => [old.data, old.exists, old.children] = [(); 3].map(|()| generator.some_paths()),
        }
        // ZooKeeper replays events of znodes that the session may not read. That is a leak, which Quorate does not copy.
        for paths in [&mut old.data, &mut old.exists, &mut old.children] {
            for path in std::mem::take(paths) {
                if !matches!(self.ask(pair, Read::Data(path.clone(), false)).await, Err(Code::NO_AUTH)) {
                    paths.push(path);
                }
            }
        }
        let (&theirs, &ours) = self.zxids.iter().nth_back(generator.0.below(self.zxids.len().min(20))).unwrap();
        let requests =
            [theirs, ours].map(|seen| [Read::SetWatches(Box::new(SetWatches { seen, ..old.clone() })).into()]);
        self.compare(pair, [&requests[0], &requests[1]], false).await.unwrap();
    }

    /// Deletes the container once it has become empty, since the two servers would delete it at different times.
    async fn remove_spent_container(&mut self, janitor: &mut Pair) {
        if let Ok(Reply::Stat(Stat { children: 0, child_version: 1.., .. })) =
            self.ask(janitor, Read::Exists(CONTAINER.to_owned(), false)).await
        {
            self.ask(janitor, delete(CONTAINER)).await.unwrap();
        }
    }

    /// Empties the tree on both servers, and compares every znode on the way.
    async fn clear(&mut self, janitor: &mut Pair) {
        let (mut paths, mut next) = (vec![path::ROOT.to_owned()], 0);
        while let Some(parent) = paths.get(next).cloned() {
            self.ask(janitor, Read::Data(parent.clone(), false)).await.unwrap();
            self.ask(janitor, Read::Acl(parent.clone())).await.unwrap();
            let listing = Read::Children { path: parent.clone(), watch: false, with_stat: false };
            let Ok(Reply::Names(names)) = self.ask(janitor, listing).await else { panic!("{parent} has no listing") };
            paths.extend(names.iter().map(|name| path::child(&parent, name)));
            next += 1;
        }
        for path in paths.iter().rev().filter(|path| !path::is_built_in(path)) {
            self.ask(janitor, delete(path)).await.unwrap();
        }
        let open = SetAcl { path: path::ROOT.to_owned(), acl: vec![Acl::for_anyone(acl::ALL)], version: -1 };
        self.ask(janitor, Request::Step(Kind::SetAcl(open))).await.unwrap();
    }

    async fn play_round(&mut self, janitor: &mut Pair, generator: &mut Generator, roles: [Role; 4]) {
        let (mut pairs, mut left) = (Vec::new(), OPERATIONS_PER_ROUND);
        for _ in roles {
            pairs.push(self.open().await);
        }
        while left > 0 {
            let at = generator.0.below(roles.len());
            match generator.0.below(100) {
                0..5 => self.log_in(&mut pairs[at], generator.0.pick(&LOGINS)).await,
                5..7 => self.reconnect(&mut pairs[at], roles[at], generator).await,
                7..9 => {
                    self.close(&mut pairs, at).await;
                    pairs.insert(at, self.open().await);
                }
                _ => {
                    let count = generator.0.pick(&[1, 1, 2, 8]).min(left);
                    let requests: Vec<_> = (0..count).map(|_| generator.request(roles[at])).collect();
                    // ZooKeeper checks a write against the old ACL for as long as a setACL is uncommitted.
                    for run in requests.chunk_by(|one, next| one.op() != op::SET_ACL && next.op() != op::EXISTS) {
                        let theirs = self.as_3_9_answers(&mut pairs[at], run).await;
                        self.compare(&mut pairs[at], [&theirs, run], false).await.ok();
                    }
                    left -= count;
                }
            }
            self.remove_spent_container(janitor).await;
        }
        while !pairs.is_empty() {
            self.close(&mut pairs, 0).await;
        }
        self.clear(janitor).await;
    }
}

#[tokio::test]
async fn random_requests_get_the_same_answers_and_events() {
    let seed = std::env::var("QUORATE_SEED").map_or(1, |seed| seed.parse().expect("QUORATE_SEED is a number"));
    let flag = format!("--zk-super-digest={SUPER_DIGEST}");
    let (real, ours) = (ZooKeeper::start().await, Cluster::start_with_zookeeper(1, &[&flag]).await);
    let (zxids, sessions, recent, outcomes) = Default::default();
    let mut servers =
        ServerPair { ports: [&real.port, &ours[0].zookeeper_port], zxids, sessions, recent, outcomes, events: 0 };
    let (mut generator, mut janitor) = (Generator(Dice::new(seed)), servers.open().await);
    servers.log_in(&mut janitor, SUPER_LOGIN).await;
    let [persistent, recursive] = [watch::MODE_PERSISTENT, watch::MODE_RECURSIVE].map(Role::Persistent);
    for round in 0..OPERATIONS / OPERATIONS_PER_ROUND {
        let alone = [Role::SoleWatcher, Role::NoWatches, Role::NoWatches, Role::NoWatches];
        let roles = if round % 4 == 0 { alone } else { [Role::OneShot, Role::OneShot, persistent, recursive] };
        servers.play_round(&mut janitor, &mut generator, roles).await;
    }
    let codes: BTreeSet<_> = servers.outcomes.iter().map(|&(_, code)| code).collect();
    assert_eq!(codes, [-121, -114, -111, -110, -108, -103, -102, -101, -8, -5, 0].into());
    let succeeded: BTreeSet<_> = servers.outcomes.iter().filter(|&&(_, code)| code == 0).map(|&(op, _)| op).collect();
    // A check is valid only in a multi, opcodes 10 and 20 are not for clients, and reconfig and SASL always fail.
    let served = (1..=22).chain(100..=107).filter(|op| ![op::CHECK, 10, 20, op::RECONFIG, op::SASL].contains(op));
    assert_eq!(succeeded, served.chain([op::CLOSE_SESSION]).collect());
    assert!(servers.events > 1000, "only {} events", servers.events);
}

#[tokio::test]
async fn connections_are_refused_and_closed_alike() {
    let (real, ours) = (ZooKeeper::start().await, Cluster::start_with_zookeeper(1, &[]).await);
    for port in [&real.port, &ours[0].zookeeper_port] {
        let mut session = Session::open_with(port, &Hello { accepts_read_only: None, ..hello(1) }).await;
        assert_eq!((session.welcome().timeout_ms, session.welcome().is_read_only), (4000, None));
        session = Session::open_with(port, &hello(i32::MAX)).await;
        assert_eq!((session.welcome().timeout_ms, session.welcome().is_read_only), (TIMEOUT_MS, Some(false)));
        assert_eq!(session.ask(Read::Reconfig).await, Err(Code::RECONFIG_DISABLED));

        let wrong = Session::try_open(port, &Hello { password: vec![7; 16].into(), ..session.resume_request() }).await;
        assert!(matches!(wrong, Err(ConnectionError::Refused(Code::SESSION_EXPIRED))));
        let ahead = Session::try_open(port, &Hello { last_zxid_seen: 1 << 40, ..hello(TIMEOUT_MS) }).await;
        assert!(matches!(ahead, Err(ConnectionError::Closed)));

        let unknown_scheme = Request::Auth { scheme: "none".to_owned(), secret: "x".into() };
        for (request, code) in
            [(Request::Unknown(op::WHO_AM_I + 1), Code::UNIMPLEMENTED), (unknown_scheme, Code::AUTH_FAILED)]
        {
            let mut session = Session::open(port).await;
            assert_eq!(session.ask(request).await, Err(code));
            session.await_close().await;
        }

        let (mut session, mut empty) = (Session::open(port).await, Vec::new());
        create("/big", "").encode(0, &mut empty);
        let largest = 1_048_575 - (empty.len() - 4);
        session.ok(create("/big", vec![0; largest])).await;
        assert!(session.call(&create("/too", vec![0; largest + 1])).await.is_err());
    }
}
