//! A simple model of the replies to reads.

use quorate_state::proto::znode::{Acl, Principal};
use quorate_state::zookeeper::wire::{Read, Reply, op, watch};
use quorate_state::zookeeper::{Code, SessionId, acl};

use super::permissions::allows;
use super::tree::{Node, Tree, by_depth, is_below, or_root, parent_of, permitted};
use super::watches::ExpectedWatches;

/// All that the reply to a read depends on.
pub struct Reader<'a> {
    pub tree: &'a Tree,
    pub session: SessionId,
    pub principals: &'a [Principal],
    pub watches: &'a ExpectedWatches,
}

/// A `digest` id with `suffix` in place of all that follows the user's name. Other ids have no secret.
fn without_digest(scheme: &str, id: &str, suffix: &str) -> String {
    match id.split_once(':') {
        Some((user, _)) if scheme == "digest" => format!("{user}{suffix}"),
        _ => id.to_owned(),
    }
}

impl Reader<'_> {
    pub fn reply(&self, read: &Read) -> Result<Reply, Code> {
        Ok(match read {
            Read::Exists(path, _) if path.contains('\0') => return Err(Code::BAD_ARGUMENTS),
            Read::Exists(path, _) => Reply::Stat(self.node(path, acl::READ)?.stat),
            Read::Data(path, _) => self.node(path, acl::READ).map(|node| Reply::Data(node.data.clone(), node.stat))?,
            Read::Children { path, with_stat, .. } => {
                let stat = self.node(path, acl::READ)?.stat;
                let children = self.descendants(path).filter(|child| parent_of(child) == or_root(path));
                let names = children.flat_map(|child| child.rsplit('/').next()).map(str::to_owned).collect();
                if *with_stat { Reply::Children(names, stat) } else { Reply::Names(names) }
            }
            Read::Acl(path) => {
                let node = self.node(path, acl::READ | acl::ADMIN)?;
                let masked = |entry: &Acl| Acl { id: without_digest(&entry.scheme, &entry.id, ":x"), ..entry.clone() };
                let is_admin = allows(&node.acl, acl::ADMIN, self.principals);
                Reply::Acl(if is_admin { node.acl.to_vec() } else { node.acl.iter().map(masked).collect() }, node.stat)
            }
            Read::CountDescendants(path) => {
                self.node(path, acl::READ)?;
                Reply::Number(self.descendants(path).count() as i32)
            }
            Read::Ephemerals(prefix) => {
                let own = self.tree.iter().filter(|(_, node)| node.stat.owner == self.session).map(|(path, _)| path);
                let mut paths: Vec<_> = own.filter(|path| path.starts_with(prefix.trim())).cloned().collect();
                paths.sort_by_key(|path| by_depth(path));
                Reply::Names(paths)
            }
            Read::WhoAmI => {
                let shown = |own: &Principal| Principal::new(&own.scheme, without_digest(&own.scheme, &own.id, ""));
                Reply::Principals(self.principals.iter().map(shown).collect())
            }
            Read::Multi(reads) => {
                let op_of = |read: &Read| if matches!(read, Read::Data(..)) { op::GET_DATA } else { op::GET_CHILDREN };
                Reply::Multi(reads.iter().map(|read| self.reply(read).map(|reply| (op_of(read), reply))).collect())
            }
            Read::AddWatch { mode: watch::MODE_PERSISTENT | watch::MODE_RECURSIVE, .. } => Reply::Number(0),
            Read::AddWatch { .. } => return Err(Code::BAD_ARGUMENTS),
            Read::CheckWatches { path, kind } | Read::RemoveWatches { path, kind } => match *kind {
                watch::KIND_CHILDREN..=watch::KIND_RECURSIVE if self.watches.has(path, *kind) => Reply::Empty,
                watch::KIND_CHILDREN..=watch::KIND_RECURSIVE => return Err(Code::NO_WATCHER),
                _ => return Err(Code::BAD_ARGUMENTS),
            },
            Read::Ping | Read::SetWatches(_) => Reply::Empty,
            Read::Reconfig => return Err(Code::RECONFIG_DISABLED),
        })
    }

    fn node(&self, path: &str, wanted: i32) -> Result<&Node, Code> {
        permitted(self.tree, or_root(path), wanted, self.principals)
    }

    fn descendants(&self, top: &str) -> impl Iterator<Item = &String> {
        self.tree.keys().filter(move |path| is_below(path, or_root(top)))
    }
}
