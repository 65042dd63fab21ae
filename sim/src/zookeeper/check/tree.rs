//! The model's znodes and their paths.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use quorate_state::proto::znode::{Acl, Principal};
use quorate_state::zookeeper::wire::{Event, Stat};
use quorate_state::zookeeper::{Code, acl};

use super::permissions::allows;

pub const BUILT_IN: [&str; 4] = ["/", "/zookeeper", "/zookeeper/config", "/zookeeper/quota"];

/// A znode in the model.
#[derive(Clone, Default)]
pub struct Node {
    pub data: Option<Bytes>,
    pub stat: Stat,
    pub acl: Arc<[Acl]>,
    pub next_number: i32,
    pub ttl_ms: Option<u64>,
    pub is_container: bool,
}

pub type Tree = BTreeMap<String, Node>;

/// A watch event, with the ACL that decides who may receive it.
#[derive(Clone, Debug)]
pub struct Change {
    pub event: Event,
    pub acl: Arc<[Acl]>,
}

/// The tree of a new cluster, with the odd counters that ZooKeeper's has.
pub fn first_tree() -> Tree {
    let node = |children: i32, permissions, acl_version| Node {
        data: Some(Bytes::new()),
        stat: Stat { children, child_version: -children, acl_version, ..Stat::default() },
        acl: [Acl::for_anyone(permissions)].into(),
        ..Node::default()
    };
    let nodes = [node(1, acl::ALL, 0), node(2, acl::ALL, 0), node(0, acl::READ, -1), node(0, acl::ALL, 0)];
    BUILT_IN.map(str::to_owned).into_iter().zip(nodes).collect()
}

/// The znode at `path`, if `principals` have any of the `wanted` permissions on it.
pub fn permitted<'a>(tree: &'a Tree, path: &str, wanted: i32, principals: &[Principal]) -> Result<&'a Node, Code> {
    let node = tree.get(path).ok_or(Code::NO_NODE)?;
    if allows(&node.acl, wanted, principals) { Ok(node) } else { Err(Code::NO_AUTH) }
}

/// The path that a read looks up. As in ZooKeeper, the empty path names the root.
pub fn or_root(path: &str) -> &str {
    if path.is_empty() { "/" } else { path }
}

/// The parent of a path that has a slash. The root is its own parent.
pub fn parent_of(path: &str) -> &str {
    or_root(path.rsplit_once('/').map_or("", |(parent, _)| parent))
}

/// Whether the znode at `path` is a descendant of `top`, which may be any text.
pub fn is_below(path: &str, top: &str) -> bool {
    match top {
        "" => false,
        "/" => path != "/",
        _ => path.strip_prefix(top).is_some_and(|rest| rest.starts_with('/')),
    }
}

/// A sort key that puts shallower znodes first.
pub fn by_depth(path: &str) -> (usize, String) {
    (path.matches('/').count(), path.to_owned())
}

pub fn is_valid(path: &str) -> bool {
    let is_barred = |it| matches!(it, '\0'..='\u{1f}' | '\u{7f}'..='\u{9f}' | '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..);
    let is_name = |name: &str| !matches!(name, "" | "." | "..") && !name.contains(is_barred);
    path == "/" || (path.starts_with('/') && path.split('/').skip(1).all(is_name))
}
