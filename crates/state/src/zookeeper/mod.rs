//! ZooKeeper's znodes and sessions, as a section of the replicated state. The submodules also have the wire protocol
//! and a member's client connections.

pub mod acl;
pub mod clients;
mod code;
pub mod copy;
mod edit;
pub mod ensemble;
mod image;
mod loader;
pub mod master;
pub mod mesos;
pub mod path;
pub mod session_renewal;
pub mod tree;
pub mod wire;
pub mod words;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;

pub use self::code::Code;
pub use self::edit::{Change, Done};
use self::edit::{Edit, Writer};
pub(crate) use self::image::ZnodesImage;
use self::loader::ZnodesLoader;
use self::path::Key;
use self::tree::{Lifetime, OVERHEAD_BYTES, Source, Tree};
use self::wire::EventKind;
use crate::command::Response;
use crate::error;
use crate::error::{ApiError, StoreError};
use crate::log_entry::LogEntry;
use crate::proto::store::ClockStep;
use crate::proto::store::command::Action;
use crate::proto::znode::command::Kind;
use crate::proto::znode::{Command, Connect, Import, Link, Write, Writes};
use crate::section::{Context, Image, Loader, Recovery, Section, StepNeeded, number_after_skip};
use crate::timers::Timers;

/// ZooKeeper's transaction id. It counts writes to the tree, failed ones too, and sessions opened and ended.
pub type Zxid = i64;
pub type SessionId = i64;

/// The highest value to which an import or a restore may raise the zxid, so that counting on cannot overflow.
pub const ZXID_RAISE_MAX: Zxid = 1 << 62;
/// How long a container outlives its last child.
pub const CONTAINER_GRACE_MS: u64 = 10_000;
const SESSIONS_MAX: usize = 1 << 20;
/// How much one write may grow the tree. The `auth` scheme lets a small request expand into large ACLs.
const WRITE_GROWTH_BYTES_MAX: u64 = 128 << 20;

/// An effect of a command that the member's connections must handle, in the order in which they are produced.
#[derive(Debug)]
pub enum Update {
    Changed(Change),
    Answered {
        link: Link,
        sequence: u64,
        zxid: Zxid,
        outcome: Outcome,
    },
    /// This connection must close, since its session has ended or has moved to a new connection.
    Disconnected(Link),
}

/// The result of each step of a write, or the index and the error code of the step that failed.
pub type Outcome = Result<Vec<Done>, (usize, Code)>;

/// Something that expires on a timer: a session, or a container or TTL znode.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TimerKey {
    Session(SessionId),
    Znode(Key),
}

pub struct Session {
    password_digest: Bytes,
    epoch: u64,
    next_sequence: u64,
    pub ephemerals: BTreeSet<Key>,
}

/// The replicated ZooKeeper state: the tree, the sessions and their timers.
#[derive(Default)]
pub struct Znodes {
    tree: Tree,
    zxid: Zxid,
    /// The range from the first zxid that a recovery has ever skipped to the last.
    skipped: Range<Zxid>,
    sessions: BTreeMap<SessionId, Session>,
    timers: Timers<TimerKey>,
    updates: Vec<Update>,
}

impl From<Kind> for Action {
    fn from(kind: Kind) -> Self {
        Self::Znodes(Command { kind: Some(kind) })
    }
}

impl Command {
    pub fn grows(&self) -> bool {
        match &self.kind {
            Some(Kind::Writes(writes)) => writes.writes.iter().flat_map(|write| &write.steps).any(|step| step.grows()),
            Some(Kind::Import(import)) => !import.znodes.is_empty(),
            _ => false,
        }
    }
}

impl Section for Znodes {
    type Command<'a> = &'a Command;

    fn apply(&mut self, command: &Command, context: Context) -> Result<Response, StoreError> {
        Ok(self.execute(command, context.is_within_quota)?.map_or(Response::Done, Response::SessionConnected))
    }

    fn since_version(&self) -> u32 {
        1
    }

    fn plan_step(&self, step: &mut ClockStep, context: Context) -> StepNeeded {
        step.znode_renewals_seen = self.timers.renewals();
        let needed = self.timers.step_needed();
        if context.is_corrupt { needed.min(StepNeeded::AtInterval) } else { needed }
    }

    /// Expires timers, except while a CORRUPT alarm stops all members, since no session can be renewed then.
    fn pass_time(&mut self, step: &ClockStep, context: Context) {
        // A snapshot leaves out a tree that was never used, so its clock must not run yet.
        if !context.is_corrupt && self.zxid > 0 {
            self.expire(step.elapsed_ms, step.znode_renewals_seen);
        }
    }

    fn size_bytes(&self) -> u64 {
        self.tree.size_bytes() + (self.sessions.len() * OVERHEAD_BYTES) as u64
    }

    fn memory_bytes(&self) -> u64 {
        2 * self.size_bytes().saturating_sub(self.tree.data_bytes())
    }

    fn recover(&mut self, recovery: Recovery) -> Result<(), StoreError> {
        match recovery {
            Recovery::Restore { bump: 0 } => {}
            Recovery::Restore { bump } => {
                let zxid = self.zxid.checked_add_unsigned(bump).filter(|&zxid| zxid <= ZXID_RAISE_MAX);
                self.skip_to(zxid.ok_or(ApiError::Invalid("that zxid is too high"))?);
            }
            Recovery::Skip { wall_clock_ms } => {
                self.skip_to(number_after_skip(self.zxid, wall_clock_ms, ZXID_RAISE_MAX))
            }
        }
        Ok(())
    }

    fn freeze(&self) -> Box<dyn Image> {
        Box::new(ZnodesImage::of(self))
    }

    fn loader(&mut self) -> Box<dyn Loader + '_> {
        Box::new(ZnodesLoader::new(self))
    }
}

const NOT_CURRENT: ApiError = ApiError::Unavailable("the session has ended, or has a newer connection");

impl Znodes {
    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    pub(crate) fn set_entry(&mut self, entry: Option<LogEntry>) {
        self.tree.files.current = entry.map(|(index, commands)| Source::Entry(index, commands));
    }

    pub(crate) fn copy_data_up_to(&mut self, tree_bytes_max: u64) {
        self.tree.files.copies.tree_bytes_max = tree_bytes_max;
    }

    pub(crate) fn relocate(&mut self, entries: &[LogEntry]) {
        self.tree.files.relocate(entries);
    }

    pub fn zxid(&self) -> Zxid {
        self.zxid
    }

    pub fn sessions(&self) -> &BTreeMap<SessionId, Session> {
        &self.sessions
    }

    pub fn is_current(&self, link: Link) -> bool {
        self.sessions.get(&link.session).is_some_and(|session| session.epoch == link.epoch)
    }

    /// Takes the updates that commands have produced since the last call.
    pub fn take_updates(&mut self) -> impl Iterator<Item = Update> + use<> {
        std::mem::take(&mut self.updates).into_iter()
    }

    /// Applies a command. Without `is_within_quota`, no znode is created or set. Returns the link of a successful `Connect`.
    fn execute(&mut self, command: &Command, is_within_quota: bool) -> Result<Option<Link>, ApiError> {
        match command.kind.as_ref().ok_or(ApiError::Invalid("unknown command"))? {
            Kind::Connect(connect) => return self.connect(connect),
            Kind::Writes(writes) => self.write_in_order(writes, is_within_quota)?,
            Kind::Renew(link) => {
                let timed = TimerKey::Session(link.session);
                let timer = self.timers.get(&timed).filter(|_| self.is_current(*link)).ok_or(NOT_CURRENT)?;
                self.timers.start(timed, timer.duration_ms);
            }
            Kind::Import(_) if !is_within_quota => return Err(ApiError::NoSpace),
            Kind::Import(import) => self.import(import)?,
            Kind::AuditMark(_) => {}
        }
        Ok(None)
    }

    fn expire(&mut self, elapsed_ms: u64, renewals_seen: u64) {
        for timed in self.timers.step(elapsed_ms, renewals_seen) {
            self.timers.cancel(&timed);
            match timed {
                TimerKey::Session(id) => {
                    let link = self.end_session(id);
                    self.updates.extend(link.map(Update::Disconnected));
                }
                TimerKey::Znode(key) if self.tree.get(key.path()).is_some_and(|node| node.children == 0) => {
                    self.edit(false, |edit| edit.remove(&key)).ok();
                }
                TimerKey::Znode(_) => {}
            }
        }
    }

    /// Jumps ahead to `zxid`, past the zxids that writes lost in a recovery may have had.
    fn skip_to(&mut self, zxid: Zxid) {
        // A bump by one leaves the range empty, so only its start tells whether there has been a skip.
        let start = if self.skipped.start == 0 { self.zxid + 1 } else { self.skipped.start };
        (self.skipped, self.zxid) = (start..zxid, zxid);
    }

    /// Whether a client whose last zxid is `seen` may have missed a change at `zxid`. If the client has seen writes
    /// that were later lost, any znode may have changed for it.
    pub fn may_have_missed(&self, zxid: Zxid, seen: Zxid) -> bool {
        zxid > seen || self.skipped.contains(&seen)
    }

    fn connect(&mut self, connect: &Connect) -> Result<Option<Link>, ApiError> {
        let (id, is_full) = (connect.session, self.sessions.len() >= SESSIONS_MAX);
        let epoch = match self.sessions.get_mut(&id) {
            known if connect.is_new && (known.is_some() || is_full || id == 0) => {
                return Err(ApiError::TooManyRequests);
            }
            None if connect.is_new => {
                let password_digest = Bytes::copy_from_slice(&connect.password_digest);
                self.sessions
                    .insert(id, Session { password_digest, epoch: 1, next_sequence: 0, ephemerals: [].into() });
                self.zxid += 1;
                1
            }
            Some(session) if session.password_digest == connect.password_digest => {
                self.updates.push(Update::Disconnected(Link { session: id, epoch: session.epoch }));
                (session.epoch, session.next_sequence) = (session.epoch + 1, 0);
                session.epoch
            }
            _ => return Ok(None),
        };
        self.timers.start(TimerKey::Session(id), connect.timeout_ms.into());
        Ok(Some(Link { session: id, epoch }))
    }

    /// Applies a connection's writes only if they are next in sequence. Commands can be reordered or lost on their way
    /// to the log, and refusing those after a gap keeps the applied writes a prefix of those sent.
    fn write_in_order(&mut self, writes: &Writes, is_within_quota: bool) -> Result<(), ApiError> {
        let link = writes.link.unwrap_or_default();
        let session = self.sessions.get_mut(&link.session).filter(|session| session.epoch == link.epoch);
        let session = session.ok_or(NOT_CURRENT)?;
        if writes.sequence != session.next_sequence {
            return Err(ApiError::Unavailable("an earlier write of the session is missing"));
        }
        session.next_sequence += writes.writes.len() as u64;
        let writer = Writer { session: link.session, principals: &writes.principals, time_ms: writes.time_ms };
        for (write, sequence) in writes.writes.iter().zip(writes.sequence..) {
            if write.closes_session {
                self.end_session(link.session);
                let answer = Update::Answered { link, sequence, zxid: self.zxid, outcome: Ok(Vec::new()) };
                self.updates.extend([answer, Update::Disconnected(link)]);
                break;
            }
            let outcome = self.write(write, &writer, is_within_quota);
            self.updates.push(Update::Answered { link, sequence, zxid: self.zxid, outcome });
        }
        Ok(())
    }

    fn write(&mut self, write: &Write, writer: &Writer, is_within_quota: bool) -> Outcome {
        let size_bytes_max = self.tree.size_bytes() + WRITE_GROWTH_BYTES_MAX;
        self.edit(write.steps.len() > 1, |edit| {
            let steps = write.steps.iter().enumerate().map(|(at, step)| {
                let fits = !step.grows() || (is_within_quota && edit.tree.size_bytes() < size_bytes_max);
                if fits && edit.acl_cost.get() < acl::COST_MAX {
                    edit.step(step, writer)
                } else {
                    Err(Code::QUOTA_EXCEEDED)
                }
                .map_err(|code| (at, code))
            });
            steps.collect()
        })
    }

    fn import(&mut self, import: &Import) -> Result<(), ApiError> {
        if import.zxid_min > ZXID_RAISE_MAX {
            return Err(ApiError::Invalid("that zxid is too high"));
        }
        let before = self.zxid;
        self.zxid = before.max(import.zxid_min);
        let imported = self.edit(true, |edit| {
            for path in &import.removals {
                let removed = if path::is_built_in(path) || path::check(path).is_err() {
                    Err(Code::BAD_ARGUMENTS)
                } else {
                    edit.remove(&Key::of(path))
                };
                removed.map_err(|code| (path, code))?;
            }
            import.znodes.iter().try_for_each(|row| {
                let is_sound = row.lifetime.is_none() && row.czxid.max(row.mzxid).max(row.pzxid) < edit.zxid;
                if is_sound { edit.adopt(row) } else { Err(Code::BAD_ARGUMENTS) }.map_err(|code| (&row.path, code))
            })
        });
        imported.map_err(|(path, code)| {
            self.zxid = before;
            ApiError::explained(error::Code::FailedPrecondition, format!("cannot import {path:?}: {code}"))
        })
    }

    /// Ends a session, and deletes all its ephemerals under one zxid.
    fn end_session(&mut self, id: SessionId) -> Option<Link> {
        let Session { epoch, ephemerals, .. } = self.sessions.remove(&id)?;
        self.timers.cancel(&TimerKey::Session(id));
        self.edit(false, |edit| ephemerals.iter().try_for_each(|key| edit.remove(key)))
            .expect("ephemerals exist, and have no children");
        Some(Link { session: id, epoch })
    }

    /// Runs `change` under a new zxid. Set `has_steps` if it can fail after modifying the tree, to have it rolled back.
    fn edit<T, E>(&mut self, has_steps: bool, change: impl FnOnce(&mut Edit) -> Result<T, E>) -> Result<T, E> {
        self.zxid += 1;
        let before = has_steps.then(|| self.tree.clone());
        let mut edit =
            Edit { tree: &mut self.tree, zxid: self.zxid, changes: Vec::new(), acl_cost: Default::default() };
        let (outcome, changes) = (change(&mut edit), edit.changes);
        match (&outcome, before) {
            (Ok(_), _) => changes.into_iter().for_each(|change| self.follow(change)),
            (Err(_), Some(before)) => self.tree = before,
            (Err(_), None) => {}
        }
        outcome
    }

    /// Keeps the sessions and the timers in step with the tree.
    fn follow(&mut self, change: Change) {
        let (timed, is_emptied) =
            (|| TimerKey::Znode(change.key.clone()), change.kind == EventKind::ChildrenChanged && !change.has_children);
        match (change.lifetime, change.kind) {
            (Lifetime::Ephemeral(owner), kind) => match (self.sessions.get_mut(&owner), kind) {
                (Some(session), EventKind::Created) => _ = session.ephemerals.insert(change.key.clone()),
                (Some(session), EventKind::Deleted) => _ = session.ephemerals.remove(&change.key),
                _ => {}
            },
            (Lifetime::Container | Lifetime::Ttl(_), EventKind::Deleted) => self.timers.cancel(&timed()),
            (Lifetime::Container, _) if is_emptied => self.timers.start(timed(), CONTAINER_GRACE_MS),
            (Lifetime::Ttl(ttl_ms), EventKind::Created | EventKind::DataChanged) => self.timers.start(timed(), ttl_ms),
            // The znode's TTL expired while it had children, so it is due for deletion now.
            (Lifetime::Ttl(_), _) if is_emptied && self.timers.get(&timed()).is_none() => self.timers.start(timed(), 0),
            _ => {}
        }
        self.updates.push(Update::Changed(change));
    }
}
