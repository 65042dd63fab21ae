//! A simple model of the znode tree and its sessions. It applies the committed log to produce the tree at every zxid.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use quorate_state::proto::store::ClockStep;
use quorate_state::proto::znode::step::Kind;
use quorate_state::proto::znode::{Command, Connect, Principal, Write, Writes, command};
use quorate_state::zookeeper::wire::Reply;
use quorate_state::zookeeper::{Code, SessionId, Zxid};

use super::draft::{Author, Draft};
use super::tree::{Change, Node, Tree, by_depth, first_tree};
use crate::check::applied_changes::LEASE_STEP_MAX;

/// The documented size that a znode, an entry of its ACL or a session counts against the quota, beside its own bytes.
const OVERHEAD_BYTES: usize = 64;

/// A write's result: each step's reply, with a Stat for every create, or the index and code of the step that failed.
pub type Verdict = Result<Vec<(i32, Reply)>, (usize, Code)>;

/// A write in the log, with who made it and its result.
#[derive(Clone)]
pub struct AppliedWrite {
    pub session: SessionId,
    pub principals: Vec<Principal>,
    pub write: Write,
    pub verdict: Verdict,
}

/// The effect of one zxid: the resulting tree, its watch events, and the write that caused it.
#[derive(Clone, Default)]
pub struct Moment {
    /// When a member first applied this zxid.
    pub at: Duration,
    pub tree: Arc<Tree>,
    pub changes: Vec<Change>,
    pub write: Option<AppliedWrite>,
    pub ended: Option<SessionId>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timed {
    Session(SessionId),
    Node((usize, String)),
}

struct Session {
    /// The command that opened the session, which has the digest of its password.
    opening: Connect,
    epoch: u64,
    next_sequence: u64,
}

struct Timer {
    duration_ms: u64,
    renewal: u64,
    deadline_ms: Option<u64>,
}

/// The model of the znode tree and its sessions, with the state at every zxid.
pub struct Timeline {
    /// The effect of each zxid, indexed by zxid.
    pub moments: Vec<Moment>,
    /// When each session ended, and whether it expired.
    pub ends: BTreeMap<SessionId, (Duration, bool)>,
    /// When each session's connections and renewals were logged.
    pub renewed: BTreeMap<SessionId, Vec<Duration>>,
    pub writes_out_of_order: u64,
    pub nodes_reaped: u64,
    /// The size of the tree of a new cluster, which the quota does not count.
    built_in_bytes: usize,
    sessions: BTreeMap<SessionId, Session>,
    timers: BTreeMap<Timed, Timer>,
    pub renewals: u64,
    clock_ms: u64,
}

fn timed(path: &str) -> Timed {
    Timed::Node(by_depth(path))
}

fn bytes_of(tree: &Tree) -> usize {
    let size_of = |(path, node): (&String, &Node)| {
        let acl_bytes: usize = node.acl.iter().map(|entry| entry.id.len() + OVERHEAD_BYTES).sum();
        path.len() + node.stat.data_bytes as usize + acl_bytes + OVERHEAD_BYTES
    };
    tree.iter().map(size_of).sum()
}

fn grows(step: &Kind) -> bool {
    matches!(step, Kind::Create(_) | Kind::SetData(_) | Kind::SetAcl(_))
}

impl Default for Timeline {
    fn default() -> Self {
        let first = Moment { tree: Arc::new(first_tree()), ..Moment::default() };
        let (ends, renewed, sessions, timers) = Default::default();
        Self {
            built_in_bytes: bytes_of(&first.tree),
            moments: vec![first],
            ends,
            renewed,
            writes_out_of_order: 0,
            nodes_reaped: 0,
            sessions,
            timers,
            renewals: 0,
            clock_ms: 0,
        }
    }
}

/// Whether the command has a write that NOSPACE refuses.
pub fn adds_data(command: &Command) -> bool {
    let Some(command::Kind::Writes(writes)) = &command.kind else { return false };
    writes.writes.iter().flat_map(|write| &write.steps).flat_map(|step| &step.kind).any(grows)
}

impl Timeline {
    /// What the znodes and sessions count against the quota.
    pub fn size_bytes(&self) -> u64 {
        (bytes_of(self.tree()).saturating_sub(self.built_in_bytes) + self.sessions.len() * OVERHEAD_BYTES) as u64
    }

    pub fn session_count(&self) -> usize {
        self.sessions.len()
    }

    /// The number of the session's latest connection, unless the session has ended.
    pub fn epoch_of(&self, id: SessionId) -> Option<u64> {
        self.sessions.get(&id).map(|session| session.epoch)
    }

    pub fn has_timers(&self) -> bool {
        !self.timers.is_empty()
    }

    pub fn apply(&mut self, command: Command, accepts_data: bool, now: Duration) {
        match command.kind.expect("a kind is named") {
            command::Kind::Connect(connect) => self.connect(connect, now),
            command::Kind::Renew(link) if self.sessions.get(&link.session).is_some_and(|it| it.epoch == link.epoch) => {
                let timed = Timed::Session(link.session);
                self.start(timed.clone(), self.timers[&timed].duration_ms);
                self.renewed.entry(link.session).or_default().push(now);
            }
            command::Kind::Writes(writes) => self.write(writes, accepts_data, now),
            _ => {}
        }
    }

    pub fn step(&mut self, step: ClockStep, now: Duration) {
        self.clock_ms += step.elapsed_ms.min(LEASE_STEP_MAX.as_millis() as u64);
        for timer in self.timers.values_mut().filter(|timer| timer.renewal <= step.znode_renewals_seen) {
            timer.deadline_ms.get_or_insert(self.clock_ms + timer.duration_ms.max(1));
        }
        let deadlines = self.timers.iter().filter_map(|(timed, timer)| Some((timer.deadline_ms?, timed.clone())));
        let mut overdue: Vec<_> = deadlines.filter(|&(deadline_ms, _)| deadline_ms < self.clock_ms).collect();
        overdue.sort();
        for (_, timed) in overdue {
            self.timers.remove(&timed);
            match timed {
                Timed::Session(id) => self.end_session(id, true, now),
                Timed::Node((_, path)) if self.tree()[&path].stat.children == 0 => {
                    let mut draft = self.draft();
                    draft.remove(&path);
                    self.nodes_reaped += 1;
                    self.commit(draft, now);
                }
                Timed::Node(_) => {}
            }
        }
    }

    fn connect(&mut self, connect: Connect, now: Duration) {
        if connect.is_new {
            self.sessions.insert(connect.session, Session { opening: connect.clone(), epoch: 0, next_sequence: 0 });
            self.commit(self.draft(), now);
        }
        if let Some(session) = self.sessions.get_mut(&connect.session)
            && session.opening.password_digest == connect.password_digest
        {
            (session.epoch, session.next_sequence) = (session.epoch + 1, 0);
            self.start(Timed::Session(connect.session), connect.timeout_ms.into());
            self.renewed.entry(connect.session).or_default().push(now);
        }
    }

    fn write(&mut self, writes: Writes, accepts_data: bool, now: Duration) {
        let link = writes.link.expect("writes name their link");
        match self.sessions.get_mut(&link.session) {
            Some(session) if (session.epoch, session.next_sequence) == (link.epoch, writes.sequence) => {
                session.next_sequence += writes.writes.len() as u64
            }
            known => return self.writes_out_of_order += u64::from(known.is_some()),
        }
        let author = Author { session: link.session, principals: &writes.principals, time_ms: writes.time_ms };
        for write in writes.writes {
            let mut draft = self.draft();
            let steps = write.steps.iter().flat_map(|step| &step.kind).enumerate().map(|(at, step)| {
                let is_refused = !accepts_data && grows(step);
                let outcome = if is_refused { Err(Code::QUOTA_EXCEEDED) } else { draft.step(step, &author) };
                outcome.map_err(|code| (at, code))
            });
            let (verdict, is_last): (Verdict, _) = (steps.collect(), write.closes_session);
            if is_last {
                self.end_session(link.session, false, now);
            } else {
                self.commit(if verdict.is_ok() { draft } else { self.draft() }, now);
            }
            let applied = AppliedWrite { session: link.session, principals: writes.principals.clone(), write, verdict };
            self.moments.last_mut().expect("one was just added").write = Some(applied);
            if is_last {
                return;
            }
        }
    }

    fn end_session(&mut self, id: SessionId, has_expired: bool, now: Duration) {
        let mut draft = self.draft();
        let mut own: Vec<_> =
            draft.tree.iter().filter(|(_, node)| node.stat.owner == id).map(|(path, _)| path.clone()).collect();
        own.sort_by_key(|path| by_depth(path));
        own.iter().for_each(|path| draft.remove(path));
        self.sessions.remove(&id);
        self.timers.remove(&Timed::Session(id));
        self.ends.insert(id, (now, has_expired));
        self.commit(draft, now);
        self.moments.last_mut().expect("one was just added").ended = Some(id);
    }

    fn start(&mut self, timed: Timed, duration_ms: u64) {
        self.renewals += 1;
        self.timers.insert(timed, Timer { duration_ms, renewal: self.renewals, deadline_ms: None });
    }

    pub fn tree(&self) -> &Tree {
        &self.moments.last().expect("there is a first").tree
    }

    fn draft(&self) -> Draft {
        Draft { zxid: self.moments.len() as Zxid, tree: self.tree().clone(), changes: Vec::new(), timers: Vec::new() }
    }

    fn commit(&mut self, draft: Draft, at: Duration) {
        for (path, duration_ms) in draft.timers {
            match duration_ms {
                Some(0) if self.timers.contains_key(&timed(&path)) => {}
                Some(duration_ms) => self.start(timed(&path), duration_ms),
                None => drop(self.timers.remove(&timed(&path))),
            }
        }
        self.moments.push(Moment { at, tree: Arc::new(draft.tree), changes: draft.changes, write: None, ended: None });
    }
}
