//! Answers reads from the member's local copy of the tree.

use quorate_log::storage::damage::Damage;

use super::watches::{Modes, Watches};
use super::{ConnectionId, watches};
use crate::zookeeper::acl::Principal;
use crate::zookeeper::tree::Znode;
use crate::zookeeper::wire::{Event, EventKind, Read, Reply, SetWatches, watch};
use crate::zookeeper::{Code, Znodes, acl, path};

/// Later steps of a multi-read are refused once it has gathered this much.
const MULTI_BYTES_MAX: usize = 32 << 20;
/// The memory charged for a child's name in a reply, beyond its text.
const NAME_OVERHEAD_BYTES: usize = 32;

/// Serves one read request of one connection.
pub struct Reader<'a> {
    pub id: ConnectionId,
    pub principals: &'a [Principal],
    pub znodes: &'a Znodes,
    pub watches: &'a mut Watches,
    /// The events that setWatches finds the client has missed. They are sent before the reply.
    pub events: Vec<Event>,
    /// How many znodes and ACL entries the read has examined.
    pub work: usize,
    /// Damage in a znode's data. The reply must then not be sent.
    pub damage: Option<Damage>,
}

fn modes_of_kind(kind: i32) -> Result<Modes, Code> {
    match kind {
        watch::KIND_CHILDREN => Ok(watches::CHILDREN),
        watch::KIND_DATA => Ok(watches::DATA),
        watch::KIND_ANY => Ok(Modes::MAX),
        watch::KIND_PERSISTENT => Ok(watches::PERSISTENT),
        watch::KIND_RECURSIVE => Ok(watches::RECURSIVE),
        _ => Err(Code::BAD_ARGUMENTS),
    }
}

impl Reader<'_> {
    pub fn read(&mut self, read: &Read) -> Result<Reply, Code> {
        let tree = self.znodes.tree();
        match read {
            Read::Exists(path, _) if path.contains('\0') => Err(Code::BAD_ARGUMENTS),
            Read::Exists(path, watch) => match self.permitted(path, acl::READ) {
                // Set no watch: the ACL would withhold its events, and the client would wait for ever.
                Err(Code::NO_AUTH) => Err(Code::NO_AUTH),
                found => self.watch_if(*watch, path, watches::DATA).and(found.map(|node| Reply::Stat(node.stat()))),
            },
            Read::Data(path, watch) => {
                let node = self.permitted(path, acl::READ)?;
                self.watch_if(*watch, path, watches::DATA)?;
                let data = tree.data(&node).map_err(|damage| self.damage = Some(damage));
                Ok(Reply::Data(data.unwrap_or_default(), node.stat()))
            }
            Read::Children { path, watch, with_stat } => {
                let node = self.permitted(path, acl::READ)?;
                self.watch_if(*watch, path, watches::CHILDREN)?;
                let names = tree.child_names(path);
                Ok(if *with_stat { Reply::Children(names, node.stat()) } else { Reply::Names(names) })
            }
            Read::Acl(path) => {
                let node = self.permitted(path, acl::READ | acl::ADMIN)?;
                let is_admin = acl::check(tree.acl(&node), acl::ADMIN, self.principals).is_ok();
                let shown = tree.acl(&node).iter().map(|entry| if is_admin { entry.clone() } else { entry.masked() });
                Ok(Reply::Acl(shown.collect(), node.stat()))
            }
            Read::CountDescendants(path) => {
                self.permitted(path, acl::READ)?;
                let count = if path == path::ROOT { tree.count() - 1 } else { tree.count_descendants(path) };
                self.work += count;
                Ok(Reply::Number(count as i32))
            }
            Read::Ephemerals(prefix) => {
                let own = self.znodes.sessions().get(&self.id.0).into_iter().flat_map(|session| &session.ephemerals);
                self.work += own.clone().count();
                let prefix = if matches!(prefix.trim(), "" | path::ROOT) { "" } else { prefix };
                Ok(Reply::Names(
                    own.map(|key| key.path()).filter(|path| path.starts_with(prefix)).map(Into::into).collect(),
                ))
            }
            Read::WhoAmI => Ok(Reply::Principals(self.principals.iter().map(Principal::shown).collect())),
            Read::Multi(reads) => Ok(self.read_all(reads)),
            Read::Ping => Ok(Reply::Empty),
            Read::SetWatches(old) => self.restore(old).map(|()| Reply::Empty),
            Read::AddWatch { path, mode } => {
                let modes = match *mode {
                    watch::MODE_PERSISTENT => watches::PERSISTENT,
                    watch::MODE_RECURSIVE => watches::RECURSIVE,
                    _ => return Err(Code::BAD_ARGUMENTS),
                };
                self.watches.add(self.id, path, modes).map(|()| Reply::Number(0))
            }
            Read::CheckWatches { path, kind } | Read::RemoveWatches { path, kind } => {
                let modes = self.watches.modes(self.id, path) & modes_of_kind(*kind)?;
                if matches!(read, Read::RemoveWatches { .. }) {
                    self.watches.remove(self.id, path, modes);
                }
                if modes == 0 { Err(Code::NO_WATCHER) } else { Ok(Reply::Empty) }
            }
            Read::Reconfig => Err(Code::RECONFIG_DISABLED),
        }
    }

    fn permitted(&mut self, path: &str, wanted: i32) -> Result<Znode, Code> {
        let node = self.znodes.tree().get(path).ok_or(Code::NO_NODE)?;
        let acl = self.znodes.tree().acl(&node);
        self.work += acl::cost(acl, self.principals);
        acl::check(acl, wanted, self.principals).map(|()| node)
    }

    fn watch_if(&mut self, wanted: bool, path: &str, modes: Modes) -> Result<(), Code> {
        if wanted { self.watches.add(self.id, path, modes) } else { Ok(()) }
    }

    fn read_all(&mut self, reads: &[Read]) -> Reply {
        let mut bytes = 0;
        let steps = reads.iter().map(|read| {
            let reply = if bytes < MULTI_BYTES_MAX && self.work < acl::COST_MAX {
                self.read(read)
            } else {
                Err(Code::QUOTA_EXCEEDED)
            }?;
            bytes += match &reply {
                Reply::Data(data, _) => data.as_ref().map_or(0, |data| data.len()),
                Reply::Names(names) => names.iter().map(|name| name.len() + NAME_OVERHEAD_BYTES).sum(),
                _ => 0,
            };
            Ok((read.op(), reply))
        });
        Reply::Multi(steps.collect())
    }

    /// Handles setWatches. A one-shot watch fires at once if its znode has changed since the client's last zxid.
    /// Persistent watches replay nothing.
    fn restore(&mut self, old: &SetWatches) -> Result<(), Code> {
        let one_shots = [(&old.data, EventKind::DataChanged), (&old.exists, EventKind::Created)];
        for (paths, awaited) in one_shots.into_iter().chain([(&old.children, EventKind::ChildrenChanged)]) {
            let modes = if awaited == EventKind::ChildrenChanged { watches::CHILDREN } else { watches::DATA };
            for path in paths {
                let is_unreadable = self.permitted(path, acl::READ).is_err_and(|code| code == Code::NO_AUTH);
                let missed = match (self.znodes.tree().get(path), awaited) {
                    // The client chooses `seen`, so an event would tell it when an unreadable znode last changed.
                    _ if is_unreadable => None,
                    (None, EventKind::Created) => None,
                    (None, _) => Some(EventKind::Deleted),
                    (Some(node), EventKind::DataChanged) => {
                        self.znodes.may_have_missed(node.mzxid, old.seen).then_some(awaited)
                    }
                    (Some(node), EventKind::ChildrenChanged) => {
                        self.znodes.may_have_missed(node.pzxid, old.seen).then_some(awaited)
                    }
                    (Some(_), _) => Some(awaited),
                };
                match missed {
                    Some(kind) => self.events.push(Event { kind, path: path.clone() }),
                    None => self.watches.add(self.id, path, modes)?,
                }
            }
        }
        let lasting = [(&old.persistent, watches::PERSISTENT), (&old.recursive, watches::RECURSIVE)];
        let mut lasting = lasting.into_iter().flat_map(|(paths, modes)| paths.iter().map(move |path| (path, modes)));
        lasting.try_for_each(|(path, modes)| self.watches.add(self.id, path, modes))
    }
}
