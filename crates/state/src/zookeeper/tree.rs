//! The tree of znodes. A clone is cheap, and is unaffected by later writes.

use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use imbl::OrdMap;

use super::acl::Acl;
use super::path::Key;
use super::wire::Stat;
use super::{SessionId, Zxid, acl, path};
use crate::proto::znode as proto;
use crate::proto::znode::znode::Lifetime as LifetimeRow;

/// The bytes that a znode, an ACL entry or a session counts against the quota, beyond its strings and data.
pub(super) const OVERHEAD_BYTES: usize = 64;

/// When a znode is deleted automatically, if ever.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lifetime {
    #[default]
    Persistent,
    Ephemeral(SessionId),
    /// The znode is deleted soon after its last child.
    Container,
    /// The znode is deleted once it has no children, and its data has not been set for this many milliseconds.
    Ttl(u64),
}

#[derive(Clone, Debug, Default)]
pub struct Znode {
    /// The znode's data. It is always a copy, so that it keeps no larger buffer alive.
    pub data: Option<Bytes>,
    pub acl: Arc<[Acl]>,
    pub lifetime: Lifetime,
    pub czxid: Zxid,
    pub mzxid: Zxid,
    pub pzxid: Zxid,
    pub ctime_ms: i64,
    pub mtime_ms: i64,
    pub version: i32,
    pub acl_version: i32,
    pub creations: i32,
    pub children: i32,
}

impl Znode {
    pub fn stat(&self) -> Stat {
        Stat {
            czxid: self.czxid,
            mzxid: self.mzxid,
            ctime_ms: self.ctime_ms,
            mtime_ms: self.mtime_ms,
            version: self.version,
            // ZooKeeper's cversion counts both the creations and the deletions of children.
            child_version: self.creations.wrapping_mul(2).wrapping_sub(self.children),
            acl_version: self.acl_version,
            owner: if let Lifetime::Ephemeral(owner) = self.lifetime { owner } else { 0 },
            data_bytes: self.data.as_ref().map_or(0, |data| data.len() as i32),
            children: self.children,
            pzxid: self.pzxid,
        }
    }

    pub fn row(&self, path: &str) -> proto::Znode {
        let Self { czxid, mzxid, pzxid, ctime_ms, mtime_ms, version, acl_version, creations, children, .. } = *self;
        let lifetime = match self.lifetime {
            Lifetime::Persistent => None,
            Lifetime::Ephemeral(owner) => Some(LifetimeRow::Owner(owner)),
            Lifetime::Container => Some(LifetimeRow::Container(true)),
            Lifetime::Ttl(ttl_ms) => Some(LifetimeRow::TtlMs(ttl_ms)),
        };
        proto::Znode {
            path: path.to_owned(),
            data: self.data.clone(),
            acl: self.acl.to_vec(),
            lifetime,
            czxid,
            mzxid,
            pzxid,
            ctime_ms,
            mtime_ms,
            version,
            acl_version,
            creations,
            children,
        }
    }

    /// Builds a znode from its stored form. The child count starts at zero, whatever the row says.
    pub(super) fn from_row(row: &proto::Znode, acl: Arc<[Acl]>) -> Self {
        let proto::Znode { czxid, mzxid, pzxid, ctime_ms, mtime_ms, version, acl_version, creations, .. } = *row;
        let lifetime = match row.lifetime {
            None => Lifetime::Persistent,
            Some(LifetimeRow::Owner(owner)) => Lifetime::Ephemeral(owner),
            Some(LifetimeRow::Container(_)) => Lifetime::Container,
            Some(LifetimeRow::TtlMs(ttl_ms)) => Lifetime::Ttl(ttl_ms),
        };
        let data = row.data.as_deref().map(Bytes::copy_from_slice);
        Self {
            data,
            acl,
            lifetime,
            czxid,
            mzxid,
            pzxid,
            ctime_ms,
            mtime_ms,
            version,
            acl_version,
            creations,
            children: 0,
        }
    }

    /// The ACL for a child of this znode. Most children have their parent's ACL, and then share its allocation.
    pub(super) fn share_acl(&self, acl: &[Acl]) -> Arc<[Acl]> {
        if *self.acl == *acl { self.acl.clone() } else { acl.into() }
    }

    fn size_bytes(&self, key: &Key) -> i64 {
        let acl_bytes: usize = self.acl.iter().map(|entry| entry.id.len() + OVERHEAD_BYTES).sum();
        (key.path().len() + self.data.as_ref().map_or(0, Bytes::len) + acl_bytes + OVERHEAD_BYTES) as i64
    }
}

#[derive(Clone)]
pub struct Tree {
    nodes: OrdMap<Key, Arc<Znode>>,
    /// The size of the tree, minus that of a new tree with only the built-in znodes.
    size_bytes: i64,
}

impl Default for Tree {
    fn default() -> Self {
        let node = |children, permissions| Znode {
            data: Some(Bytes::new()),
            acl: [Acl::for_anyone(permissions)].into(),
            children,
            ..Znode::default()
        };
        let built_in = [
            (path::ROOT, node(1, acl::ALL)),
            (path::SYSTEM, node(2, acl::ALL)),
            (path::CONFIG, Znode { acl_version: -1, ..node(0, acl::READ) }),
            (path::QUOTA, node(0, acl::ALL)),
        ];
        Self {
            nodes: built_in.into_iter().map(|(path, node)| (Key::of(path), Arc::new(node))).collect(),
            size_bytes: 0,
        }
    }
}

impl Tree {
    pub fn count(&self) -> usize {
        self.nodes.len()
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes.max(0) as u64
    }

    pub fn get(&self, path: &str) -> Option<&Znode> {
        self.entry(path).map(|(_, node)| node)
    }

    pub(super) fn entry(&self, path: &str) -> Option<(&Key, &Znode)> {
        self.nodes.get_key_value(path::sort_key(path).as_str()).map(|(key, node)| (key, &**node))
    }

    /// The znodes that follow `sort_key`, in an order in which parents come before their children.
    pub fn after(&self, sort_key: &str) -> impl Iterator<Item = (&Key, &Znode)> + use<'_> {
        self.nodes.range::<_, str>((Bound::Excluded(sort_key), Bound::Unbounded)).map(|(key, node)| (key, &**node))
    }

    pub fn children(&self, path: &str) -> impl Iterator<Item = (&Key, &Znode)> + use<'_> {
        self.level(path, path::depth(path) + 1, "")
    }

    /// The descendants of `path`, level by level. Unless `after` is empty, it resumes after the znode at that path.
    pub fn descendants<'a>(&'a self, path: &'a str, after: &'a str) -> impl Iterator<Item = (&'a Key, &'a Znode)> {
        let depths = (path::depth(path) + 1).max(path::depth(after))..;
        let depths = depths.take_while(move |&depth| self.level(path, depth, "").next().is_some());
        depths.flat_map(move |depth| self.level(path, depth, after))
    }

    fn level(&self, path: &str, depth: usize, after: &str) -> impl Iterator<Item = (&Key, &Znode)> + use<'_> {
        let prefix = path::level_prefix(path, depth);
        let nodes = self.after(prefix.as_str().max(&path::sort_key(after)));
        nodes.take_while(move |(key, _)| std::borrow::Borrow::<str>::borrow(*key).starts_with(&prefix))
    }

    /// Inserts a znode. As with `remove`, the caller must update the parent's counts.
    pub(super) fn insert(&mut self, key: Key, node: Znode) {
        self.size_bytes += node.size_bytes(&key);
        self.nodes.insert(key, Arc::new(node));
    }

    pub(super) fn remove(&mut self, key: &Key) -> Arc<Znode> {
        let node = self.nodes.remove(key).expect("keys come from the tree");
        self.size_bytes -= node.size_bytes(key);
        node
    }

    pub(super) fn update(&mut self, key: &Key, change: impl FnOnce(&mut Znode)) -> &Znode {
        let node = Arc::make_mut(self.nodes.get_mut(key).expect("keys come from the tree"));
        self.size_bytes -= node.size_bytes(key);
        change(node);
        self.size_bytes += node.size_bytes(key);
        node
    }
}
