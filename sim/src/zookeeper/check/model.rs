//! A simple model of the znode tree, for the requests that the workload sends. It applies the committed log to produce
//! the tree at every zxid.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use quorate_state::proto::store::ClockStep;
use quorate_state::proto::znode::step::Kind;
use quorate_state::proto::znode::{Command, Create, Write, Writes, command};
use quorate_state::zookeeper::wire::{Event, EventKind, Reply, Stat, flags, op};
use quorate_state::zookeeper::{Code, SessionId, Zxid};

use crate::check::applied_changes::LEASE_STEP_MAX;
use crate::zookeeper::UNREADABLE;

/// The documented time by which a container outlives its last child.
const CONTAINER_GRACE_MS: u64 = 10_000;

/// A znode in the model.
#[derive(Clone, Default)]
pub struct Node {
    pub data: Option<Bytes>,
    pub stat: Stat,
    next_number: i32,
    ttl_ms: Option<u64>,
    is_container: bool,
}

pub type Tree = BTreeMap<String, Node>;

/// A write's result: each step's reply, with a Stat for every create, or the index and code of the step that failed.
pub type Verdict = Result<Vec<(i32, Reply)>, (usize, Code)>;

/// The effect of one zxid: the resulting tree, its watch events, and the write that caused it.
#[derive(Clone, Default)]
pub struct Moment {
    /// When a member first applied this zxid.
    pub at: Duration,
    pub tree: Arc<Tree>,
    pub events: Vec<Event>,
    pub write: Option<(SessionId, Write, Verdict)>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timed {
    Session(SessionId),
    Node(usize, String),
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
    /// The epoch and the next sequence number of each live session.
    sessions: BTreeMap<SessionId, (u64, u64)>,
    timers: BTreeMap<Timed, Timer>,
    renewals: u64,
    clock_ms: u64,
}

pub fn parent_of(path: &str) -> &str {
    &path[..path.rfind('/').unwrap_or(0).max(1)]
}

pub fn is_readable(path: &str) -> bool {
    !path.starts_with(UNREADABLE)
}

fn timed(path: &str) -> Timed {
    Timed::Node(path.matches('/').count(), path.to_owned())
}

impl Default for Timeline {
    fn default() -> Self {
        let root = Node {
            data: Some(Bytes::new()),
            stat: Stat { children: 1, child_version: -1, ..Stat::default() },
            ..Node::default()
        };
        let first = Moment { tree: Arc::new([("/".to_owned(), root)].into()), ..Moment::default() };
        let (ends, renewed, sessions, timers) = Default::default();
        Self {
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

/// The changes of a zxid that is not yet committed.
struct Draft {
    zxid: Zxid,
    tree: Tree,
    events: Vec<Event>,
    /// Timer changes, by path: a duration starts the timer, zero starts it only if it is not running,
    /// `None` cancels it.
    timers: Vec<(String, Option<u64>)>,
}

impl Draft {
    fn step(&mut self, step: &Kind, session: SessionId, time_ms: i64) -> Result<(i32, Reply), Code> {
        let (path, version) = match step {
            Kind::Create(create) => return self.create(create, session, time_ms),
            Kind::Delete(it) | Kind::Check(it) => (&it.path, it.version),
            Kind::SetData(set) => (&set.path, set.version),
            Kind::SetAcl(_) => unreachable!("no workload sets an ACL"),
        };
        let node = self.tree.get_mut(path).ok_or(Code::NO_NODE)?;
        match step {
            Kind::Check(_) if !is_readable(path) => Err(Code::NO_AUTH),
            _ if version != -1 && version != node.stat.version => Err(Code::BAD_VERSION),
            Kind::Delete(_) if node.stat.children > 0 => Err(Code::NOT_EMPTY),
            Kind::Delete(_) => {
                self.delete(path);
                Ok((op::DELETE, Reply::Empty))
            }
            Kind::SetData(set) => {
                let (version, data_bytes) = (node.stat.version + 1, set.data.as_ref().map_or(0, Bytes::len) as i32);
                node.stat = Stat { mzxid: self.zxid, mtime_ms: time_ms, version, data_bytes, ..node.stat };
                node.data.clone_from(&set.data);
                self.timers.extend(node.ttl_ms.map(|ttl_ms| (path.clone(), Some(ttl_ms))));
                self.events.push(Event { kind: EventKind::DataChanged, path: path.clone() });
                Ok((op::SET_DATA, Reply::Stat(node.stat)))
            }
            _ => Ok((op::CHECK, Reply::Empty)),
        }
    }

    fn create(&mut self, create: &Create, session: SessionId, time_ms: i64) -> Result<(i32, Reply), Code> {
        let parent = self.tree.get(parent_of(&create.path)).ok_or(Code::NO_NODE)?;
        let number = if create.flags == flags::EPHEMERAL_SEQUENTIAL {
            format!("{:010}", parent.next_number)
        } else {
            String::new()
        };
        let (path, zxid) = (create.path.clone() + &number, self.zxid);
        if self.tree.contains_key(&path) {
            return Err(Code::NODE_EXISTS);
        }
        let stat = Stat {
            czxid: zxid,
            mzxid: zxid,
            pzxid: zxid,
            ctime_ms: time_ms,
            mtime_ms: time_ms,
            owner: if [flags::EPHEMERAL, flags::EPHEMERAL_SEQUENTIAL].contains(&create.flags) { session } else { 0 },
            data_bytes: create.data.as_ref().map_or(0, Bytes::len) as i32,
            ..Stat::default()
        };
        let (ttl_ms, is_container) = (create.ttl_ms.map(|ttl_ms| ttl_ms as u64), create.flags == flags::CONTAINER);
        self.tree.insert(path.clone(), Node { data: create.data.clone(), stat, next_number: 0, ttl_ms, is_container });
        self.timers.extend(ttl_ms.map(|ttl_ms| (path.clone(), Some(ttl_ms))));
        self.count_child(&path, EventKind::Created).next_number += 1;
        Ok((op::CREATE_WITH_STAT, Reply::Created(path, stat)))
    }

    fn delete(&mut self, path: &str) {
        self.tree.remove(path);
        self.timers.push((path.to_owned(), None));
        let parent = self.count_child(path, EventKind::Deleted);
        let duration_ms = if parent.is_container { Some(CONTAINER_GRACE_MS) } else { parent.ttl_ms.map(|_| 0) };
        if parent.stat.children == 0 && duration_ms.is_some() {
            self.timers.push((parent_of(path).to_owned(), duration_ms));
        }
    }

    fn count_child(&mut self, path: &str, kind: EventKind) -> &mut Node {
        self.events.push(Event { kind, path: path.to_owned() });
        self.events.push(Event { kind: EventKind::ChildrenChanged, path: parent_of(path).to_owned() });
        let parent = self.tree.get_mut(parent_of(path)).expect("every node has a parent");
        parent.stat.children += if kind == EventKind::Created { 1 } else { -1 };
        (parent.stat.child_version, parent.stat.pzxid) = (parent.stat.child_version + 1, self.zxid);
        parent
    }
}

impl Timeline {
    pub fn apply(&mut self, command: Command, accepts_data: bool, now: Duration) {
        match command.kind.expect("a kind is named") {
            command::Kind::Connect(connect) => {
                if connect.is_new {
                    self.sessions.insert(connect.session, (0, 0));
                    self.commit(self.draft(), now);
                }
                if let Some((epoch, sequence)) = self.sessions.get_mut(&connect.session) {
                    (*epoch, *sequence) = (*epoch + 1, 0);
                    self.start(Timed::Session(connect.session), connect.timeout_ms.into());
                    self.renewed.entry(connect.session).or_default().push(now);
                }
            }
            command::Kind::Renew(link) if self.sessions.get(&link.session).is_some_and(|it| it.0 == link.epoch) => {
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
            let mut draft = self.draft();
            match timed {
                Timed::Session(id) => self.end_session(id, true, now),
                Timed::Node(_, path) if draft.tree[&path].stat.children == 0 => {
                    draft.delete(&path);
                    self.nodes_reaped += 1;
                    self.commit(draft, now);
                }
                Timed::Node(..) => {}
            }
        }
    }

    fn write(&mut self, writes: Writes, accepts_data: bool, now: Duration) {
        let link = writes.link.expect("writes name their link");
        match self.sessions.get_mut(&link.session) {
            Some(next) if *next == (link.epoch, writes.sequence) => next.1 += writes.writes.len() as u64,
            known => return self.writes_out_of_order += u64::from(known.is_some()),
        }
        for write in writes.writes {
            let mut draft = self.draft();
            let steps = write.steps.iter().flat_map(|step| &step.kind).enumerate().map(|(at, step)| {
                let is_refused = !accepts_data && matches!(step, Kind::Create(_) | Kind::SetData(_));
                let outcome =
                    if is_refused { Err(Code::QUOTA_EXCEEDED) } else { draft.step(step, link.session, writes.time_ms) };
                outcome.map_err(|code| (at, code))
            });
            let (outcome, is_last): (Result<Vec<_>, _>, _) = (steps.collect(), write.closes_session);
            if is_last {
                self.end_session(link.session, false, now);
            } else {
                self.commit(if outcome.is_ok() { draft } else { self.draft() }, now);
            }
            self.moments.last_mut().expect("one was just added").write = Some((link.session, write, outcome));
            if is_last {
                return;
            }
        }
    }

    fn end_session(&mut self, id: SessionId, has_expired: bool, now: Duration) {
        let mut draft = self.draft();
        let mut own: Vec<_> =
            draft.tree.iter().filter(|(_, node)| node.stat.owner == id).map(|(path, _)| path.clone()).collect();
        own.sort_by_key(|path| timed(path));
        own.iter().for_each(|path| draft.delete(path));
        self.sessions.remove(&id);
        self.timers.remove(&Timed::Session(id));
        self.ends.insert(id, (now, has_expired));
        self.commit(draft, now);
    }

    fn start(&mut self, timed: Timed, duration_ms: u64) {
        self.renewals += 1;
        self.timers.insert(timed, Timer { duration_ms, renewal: self.renewals, deadline_ms: None });
    }

    fn draft(&self) -> Draft {
        let tree = Tree::clone(&self.moments.last().expect("there is a first").tree);
        Draft { zxid: self.moments.len() as Zxid, tree, events: Vec::new(), timers: Vec::new() }
    }

    fn commit(&mut self, draft: Draft, at: Duration) {
        for (path, duration_ms) in draft.timers {
            match duration_ms {
                Some(0) if self.timers.contains_key(&timed(&path)) => {}
                Some(duration_ms) => self.start(timed(&path), duration_ms),
                None => drop(self.timers.remove(&timed(&path))),
            }
        }
        self.moments.push(Moment { at, tree: Arc::new(draft.tree), events: draft.events, write: None });
    }
}
