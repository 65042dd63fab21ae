//! A simple model of the steps of a write. Its checks run in ZooKeeper's order, which decides between two errors.

use bytes::Bytes;
use quorate_state::proto::znode::step::Kind;
use quorate_state::proto::znode::{Create, Principal, SetAcl, SetData, Versioned};
use quorate_state::zookeeper::wire::{Event, EventKind, Reply, Stat, flags, op};
use quorate_state::zookeeper::{Code, SessionId, Zxid, acl};

use super::permissions::stored_acl;
use super::tree::{BUILT_IN, Change, Node, Tree, is_valid, parent_of, permitted};

/// The documented time by which a container outlives its last child.
const CONTAINER_GRACE_MS: u64 = 10_000;
/// ZooKeeper keeps a TTL in 40 bits.
const TTL_MS_MAX: u64 = (1 << 40) - 1;

/// Who makes a write, and when.
pub struct Author<'a> {
    pub session: SessionId,
    pub principals: &'a [Principal],
    pub time_ms: i64,
}

/// The changes of a zxid that is not yet committed.
pub struct Draft {
    pub zxid: Zxid,
    pub tree: Tree,
    pub changes: Vec<Change>,
    /// Timer changes, by path: a duration starts the timer, zero starts it only if it is not running,
    /// `None` cancels it.
    pub timers: Vec<(String, Option<u64>)>,
}

fn require(holds: bool, otherwise: Code) -> Result<(), Code> {
    if holds { Ok(()) } else { Err(otherwise) }
}

fn require_version(wanted: i32, actual: i32) -> Result<(), Code> {
    require(wanted == -1 || wanted == actual, Code::BAD_VERSION)
}

/// A create or a delete checks only this much of its path before it looks at the parent.
fn require_parent(path: &str) -> Result<&str, Code> {
    require(path.contains('/') && !path.contains('\0'), Code::BAD_ARGUMENTS).map(|()| parent_of(path))
}

fn length_of(data: Option<&Bytes>) -> i32 {
    data.map_or(0, Bytes::len) as i32
}

impl Draft {
    /// Returns the step's opcode and reply as a multi would give them, with a Stat for every create.
    pub fn step(&mut self, step: &Kind, author: &Author) -> Result<(i32, Reply), Code> {
        Ok(match step {
            Kind::Create(create) => (op::CREATE_WITH_STAT, self.create(create, author)?),
            Kind::Delete(delete) => (op::DELETE, self.delete(delete, author)?),
            Kind::SetData(set) => (op::SET_DATA, self.set_data(set, author)?),
            Kind::SetAcl(set) => (op::SET_ACL, self.set_acl(set, author)?),
            Kind::Check(Versioned { path, version }) => {
                require(is_valid(path), Code::BAD_ARGUMENTS)?;
                require_version(*version, permitted(&self.tree, path, acl::READ, author.principals)?.stat.version)?;
                (op::CHECK, Reply::Empty)
            }
        })
    }

    fn create(&mut self, create: &Create, author: &Author) -> Result<Reply, Code> {
        // A negative TTL stands for none.
        let ttl_ms = create.ttl_ms.filter(|&ttl_ms| ttl_ms >= 0).map(|ttl_ms| ttl_ms as u64);
        let is_valid_mode = match create.flags {
            flags::TTL | flags::TTL_SEQUENTIAL => ttl_ms.is_some_and(|ttl_ms| (1..=TTL_MS_MAX).contains(&ttl_ms)),
            flags::PERSISTENT..=flags::CONTAINER => ttl_ms.is_none(),
            _ => false,
        };
        require(is_valid_mode, Code::BAD_ARGUMENTS)?;
        let (parent_path, acl) = (require_parent(&create.path)?, stored_acl(&create.acl, author.principals)?.into());
        let parent = permitted(&self.tree, parent_path, acl::CREATE, author.principals)?;
        let path = match create.flags {
            flags::SEQUENTIAL | flags::EPHEMERAL_SEQUENTIAL | flags::TTL_SEQUENTIAL => {
                format!("{}{:010}", create.path, parent.next_number)
            }
            _ => create.path.clone(),
        };
        require(is_valid(&path), Code::BAD_ARGUMENTS)?;
        require(!self.tree.contains_key(&path), Code::NODE_EXISTS)?;
        require(parent.stat.owner == 0, Code::EPHEMERAL_PARENT)?;
        let is_ephemeral = [flags::EPHEMERAL, flags::EPHEMERAL_SEQUENTIAL].contains(&create.flags);
        let stat = Stat {
            czxid: self.zxid,
            mzxid: self.zxid,
            pzxid: self.zxid,
            ctime_ms: author.time_ms,
            mtime_ms: author.time_ms,
            owner: if is_ephemeral { author.session } else { 0 },
            data_bytes: length_of(create.data.as_ref()),
            ..Stat::default()
        };
        let (data, is_container) = (create.data.clone(), create.flags == flags::CONTAINER);
        self.tree.insert(path.clone(), Node { data, stat, acl, next_number: 0, ttl_ms, is_container });
        self.timers.extend(ttl_ms.map(|ttl_ms| (path.clone(), Some(ttl_ms))));
        self.announce(EventKind::Created, &path);
        self.count_child(parent_path, 1).next_number += 1;
        Ok(Reply::Created(path, stat))
    }

    fn delete(&mut self, Versioned { path, version }: &Versioned, author: &Author) -> Result<Reply, Code> {
        require(!BUILT_IN.contains(&path.as_str()), Code::BAD_ARGUMENTS)?;
        permitted(&self.tree, require_parent(path)?, acl::DELETE, author.principals)?;
        let stat = self.tree.get(path).ok_or(Code::NO_NODE)?.stat;
        require_version(*version, stat.version)?;
        require(stat.children == 0, Code::NOT_EMPTY)?;
        self.remove(path);
        Ok(Reply::Empty)
    }

    fn set_data(&mut self, SetData { path, data, version }: &SetData, author: &Author) -> Result<Reply, Code> {
        require(is_valid(path), Code::BAD_ARGUMENTS)?;
        let old = permitted(&self.tree, path, acl::WRITE, author.principals)?.clone();
        require_version(*version, old.stat.version)?;
        let (version, data_bytes) = (old.stat.version + 1, length_of(data.as_ref()));
        let stat = Stat { mzxid: self.zxid, mtime_ms: author.time_ms, version, data_bytes, ..old.stat };
        self.timers.extend(old.ttl_ms.map(|ttl_ms| (path.clone(), Some(ttl_ms))));
        self.tree.insert(path.clone(), Node { data: data.clone(), stat, ..old });
        self.announce(EventKind::DataChanged, path);
        Ok(Reply::Stat(stat))
    }

    fn set_acl(&mut self, set: &SetAcl, author: &Author) -> Result<Reply, Code> {
        require(is_valid(&set.path), Code::BAD_ARGUMENTS)?;
        let acl = stored_acl(&set.acl, author.principals)?.into();
        let old = permitted(&self.tree, &set.path, acl::ADMIN, author.principals)?.clone();
        require_version(set.version, old.stat.acl_version)?;
        let stat = Stat { acl_version: old.stat.acl_version + 1, ..old.stat };
        self.tree.insert(set.path.clone(), Node { acl, stat, ..old });
        Ok(Reply::Stat(stat))
    }

    /// Deletes a znode that has no children, whatever the ACLs say.
    pub fn remove(&mut self, path: &str) {
        self.announce(EventKind::Deleted, path);
        self.tree.remove(path);
        self.timers.push((path.to_owned(), None));
        let parent = self.count_child(parent_of(path), -1);
        let duration_ms = if parent.is_container { Some(CONTAINER_GRACE_MS) } else { parent.ttl_ms.map(|_| 0) };
        if parent.stat.children == 0 && duration_ms.is_some() {
            self.timers.push((parent_of(path).to_owned(), duration_ms));
        }
    }

    fn count_child(&mut self, parent_path: &str, difference: i32) -> &mut Node {
        self.announce(EventKind::ChildrenChanged, parent_path);
        let parent = self.tree.get_mut(parent_path).expect("every node has a parent");
        parent.stat.children += difference;
        (parent.stat.child_version, parent.stat.pzxid) = (parent.stat.child_version + 1, self.zxid);
        parent
    }

    fn announce(&mut self, kind: EventKind, path: &str) {
        self.changes.push(Change { event: Event { kind, path: path.to_owned() }, acl: self.tree[path].acl.clone() });
    }
}
