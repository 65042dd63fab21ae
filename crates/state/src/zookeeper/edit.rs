//! Changes to the tree. Each is fully checked before it modifies anything. The checks run in ZooKeeper's order, since
//! that decides which of two errors a client gets.

use std::cell::Cell;
use std::sync::Arc;

use super::acl::{Acl, Principal};
use super::path::Key;
use super::tree::{Lifetime, Tree, Znode};
use super::wire::{EventKind, Stat, flags};
use super::{Code, SessionId, Zxid, acl, path};
use crate::proto::znode as proto;
use crate::proto::znode::step::Kind;
use crate::proto::znode::{Create, SetAcl, SetData, Step, Versioned};

pub(super) const TTL_MS_MAX: u64 = (1 << 40) - 1;
const ANY_VERSION: i32 = -1;

/// What has happened to one znode.
#[derive(Clone, Debug)]
pub struct Change {
    pub kind: EventKind,
    pub key: Key,
    pub acl: Arc<[Acl]>,
    pub(super) lifetime: Lifetime,
    pub(super) has_children: bool,
}

/// The result of a successful step: the znode's key, and its `Stat` after the step.
#[derive(Clone, Debug, PartialEq)]
pub struct Done {
    pub key: Key,
    pub stat: Stat,
}

/// The session that makes a write, with its principals and the write's time.
pub(super) struct Writer<'a> {
    pub session: SessionId,
    pub principals: &'a [Principal],
    pub time_ms: i64,
}

/// The changes of one zxid.
pub(super) struct Edit<'a> {
    pub tree: &'a mut Tree,
    pub zxid: Zxid,
    pub changes: Vec<Change>,
    pub acl_cost: Cell<usize>,
}

impl Step {
    pub fn grows(&self) -> bool {
        matches!(self.kind, Some(Kind::Create(_) | Kind::SetData(_) | Kind::SetAcl(_)))
    }
}

fn check_version(wanted: i32, actual: i32) -> Result<(), Code> {
    if wanted == ANY_VERSION || wanted == actual { Ok(()) } else { Err(Code::BAD_VERSION) }
}

/// The next version number. It wraps, but skips -1, which matches any version.
fn next(version: i32) -> i32 {
    Some(version.wrapping_add(1)).filter(|&next| next != ANY_VERSION).unwrap_or(0)
}

fn check_path(path: &str) -> Result<(), Code> {
    path::check(path).map_err(|_| Code::BAD_ARGUMENTS)
}

fn parent_of(path: &str) -> Result<&str, Code> {
    path::parent(path).filter(|_| !path.contains('\0')).ok_or(Code::BAD_ARGUMENTS)
}

fn lifetime_of(create: &Create, session: SessionId) -> Result<Lifetime, Code> {
    match (create.flags, create.ttl_ms.and_then(|ttl_ms| u64::try_from(ttl_ms).ok())) {
        (flags::PERSISTENT | flags::SEQUENTIAL, None) => Ok(Lifetime::Persistent),
        (flags::EPHEMERAL | flags::EPHEMERAL_SEQUENTIAL, None) => Ok(Lifetime::Ephemeral(session)),
        (flags::CONTAINER, None) => Ok(Lifetime::Container),
        (flags::TTL | flags::TTL_SEQUENTIAL, Some(ttl_ms @ 1..=TTL_MS_MAX)) => Ok(Lifetime::Ttl(ttl_ms)),
        _ => Err(Code::BAD_ARGUMENTS),
    }
}

impl Edit<'_> {
    pub fn step(&mut self, step: &Step, writer: &Writer) -> Result<Done, Code> {
        match step.kind.as_ref().ok_or(Code::UNIMPLEMENTED)? {
            Kind::Create(create) => self.create(create, writer),
            Kind::Delete(delete) => self.delete(delete, writer),
            Kind::SetData(set) => self.set_data(set, writer),
            Kind::SetAcl(set) => self.set_acl(set, writer),
            Kind::Check(check) => {
                check_path(&check.path)?;
                let (key, node) = self.permitted(&check.path, acl::READ, writer)?;
                check_version(check.version, node.version).map(|()| Done { key, stat: node.stat() })
            }
        }
    }

    fn permitted(&self, path: &str, wanted: i32, writer: &Writer) -> Result<(Key, Znode), Code> {
        let (key, node) = self.tree.entry(path).ok_or(Code::NO_NODE)?;
        let acl = self.tree.acl(&node);
        self.acl_cost.update(|cost| cost + acl::cost(acl, writer.principals));
        acl::check(acl, wanted, writer.principals).map(|()| (key, node))
    }

    fn note(&mut self, kind: EventKind, key: &Key, node: &Znode) {
        let (acl, has_children) = (self.tree.acl(node).clone(), node.children > 0);
        self.changes.push(Change { kind, key: key.clone(), acl, lifetime: node.lifetime, has_children });
    }

    fn create(&mut self, create: &Create, writer: &Writer) -> Result<Done, Code> {
        let (lifetime, parent_path) = (lifetime_of(create, writer.session)?, parent_of(&create.path)?);
        let acl = acl::resolve(&create.acl, writer.principals)?;
        let (parent_key, parent) = self.permitted(parent_path, acl::CREATE, writer)?;
        let numbered = flags::is_sequential(create.flags).then(|| format!("{}{:010}", create.path, parent.creations));
        let path = numbered.as_ref().unwrap_or(&create.path);
        check_path(path)?;
        if self.tree.get(path).is_some() {
            return Err(Code::NODE_EXISTS);
        } else if matches!(parent.lifetime, Lifetime::Ephemeral(_)) {
            return Err(Code::EPHEMERAL_PARENT);
        }
        let (zxid, time_ms) = (self.zxid, writer.time_ms);
        let numbers = Znode {
            lifetime,
            czxid: zxid,
            mzxid: zxid,
            pzxid: zxid,
            ctime_ms: time_ms,
            mtime_ms: time_ms,
            ..Znode::default()
        };
        let key = Key::of(path);
        let node = self.tree.insert(&key, numbers, create.data.as_deref(), &acl);
        self.attach(&key, &node, &parent_key, |parent| {
            (parent.creations, parent.pzxid) = (parent.creations.wrapping_add(1), zxid);
        });
        Ok(Done { key, stat: node.stat() })
    }

    /// Makes a znode that was just inserted a child of its parent.
    fn attach(&mut self, key: &Key, node: &Znode, parent_key: &Key, count: impl FnOnce(&mut Znode)) {
        self.note(EventKind::Created, key, node);
        let parent = self.tree.update(parent_key, |parent| {
            parent.children += 1;
            count(parent);
        });
        self.note(EventKind::ChildrenChanged, parent_key, &parent);
    }

    fn delete(&mut self, delete: &Versioned, writer: &Writer) -> Result<Done, Code> {
        if path::is_built_in(&delete.path) {
            return Err(Code::BAD_ARGUMENTS);
        }
        self.permitted(parent_of(&delete.path)?, acl::DELETE, writer)?;
        let (key, node) = self.tree.entry(&delete.path).ok_or(Code::NO_NODE)?;
        check_version(delete.version, node.version)?;
        let done = Done { key, stat: node.stat() };
        self.remove(&done.key).map(|()| done)
    }

    /// Deletes a childless znode without checking any ACL.
    pub fn remove(&mut self, key: &Key) -> Result<(), Code> {
        let node = self.tree.get(key.path()).ok_or(Code::NO_NODE)?;
        if node.children > 0 {
            return Err(Code::NOT_EMPTY);
        }
        let parent_key = Key::of(parent_of(key.path())?);
        self.note(EventKind::Deleted, key, &node);
        self.tree.remove(key);
        let parent =
            self.tree.update(&parent_key, |parent| (parent.children, parent.pzxid) = (parent.children - 1, self.zxid));
        self.note(EventKind::ChildrenChanged, &parent_key, &parent);
        Ok(())
    }

    fn set_data(&mut self, set: &SetData, writer: &Writer) -> Result<Done, Code> {
        check_path(&set.path)?;
        let (key, node) = self.permitted(&set.path, acl::WRITE, writer)?;
        check_version(set.version, node.version)?;
        let node = self.tree.set_data(&key, set.data.as_deref(), |node| {
            (node.version, node.mzxid, node.mtime_ms) = (next(node.version), self.zxid, writer.time_ms);
        });
        self.note(EventKind::DataChanged, &key, &node);
        Ok(Done { key, stat: node.stat() })
    }

    fn set_acl(&mut self, set: &SetAcl, writer: &Writer) -> Result<Done, Code> {
        check_path(&set.path)?;
        let acl = acl::resolve(&set.acl, writer.principals)?;
        let (key, node) = self.permitted(&set.path, acl::ADMIN, writer)?;
        check_version(set.version, node.acl_version)?;
        let node = self.tree.set_acl(&key, &acl, |node| node.acl_version = next(node.acl_version));
        Ok(Done { key, stat: node.stat() })
    }

    /// Stores an imported znode with its zxids and counters as given, and leaves those of its parent unchanged. A znode
    /// that already exists keeps its children and its `Lifetime`.
    pub fn adopt(&mut self, row: &proto::Znode) -> Result<(), Code> {
        check_path(&row.path)?;
        if row.acl.is_empty() || !row.acl.iter().all(Acl::is_valid) {
            return Err(Code::INVALID_ACL);
        }
        let (parent_key, parent) = self.tree.entry(parent_of(&row.path)?).ok_or(Code::NO_NODE)?;
        let (key, numbers, data) = (Key::of(&row.path), Znode::from_row(row), row.data.as_deref());
        match self.tree.get(&row.path) {
            _ if matches!(parent.lifetime, Lifetime::Ephemeral(_)) => return Err(Code::EPHEMERAL_PARENT),
            Some(Znode { lifetime: Lifetime::Ephemeral(_), .. }) => return Err(Code::NODE_EXISTS),
            Some(Znode { lifetime, children, .. }) => {
                let node = self.tree.insert(&key, Znode { lifetime, children, ..numbers }, data, &row.acl);
                self.note(EventKind::DataChanged, &key, &node);
            }
            None => {
                let node = self.tree.insert(&key, numbers, data, &row.acl);
                self.attach(&key, &node, &parent_key, |_| {});
            }
        }
        Ok(())
    }
}
