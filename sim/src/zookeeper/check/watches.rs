//! Tracks one connection's watches, to predict the events that it must receive.

use std::collections::BTreeSet;

use quorate_state::proto::znode::{Acl, Principal};
use quorate_state::zookeeper::wire::watch::{
    KIND_ANY, KIND_CHILDREN, KIND_DATA, KIND_PERSISTENT, KIND_RECURSIVE, MODE_PERSISTENT,
};
use quorate_state::zookeeper::wire::{Event, EventKind, Read, Reply, SetWatches};
use quorate_state::zookeeper::{Code, acl};

use super::permissions::allows;
use super::tree::{Change, Node, Tree, is_below, or_root};

/// The documented memory that a watched path is charged, beyond its text.
const OVERHEAD_BYTES: usize = 256;

/// The watches that the server should hold for one connection.
#[derive(Default)]
pub struct ExpectedWatches {
    /// The path and the kind of each.
    all: BTreeSet<(String, i32)>,
    /// Once the watches take this much memory, no further path can be watched.
    pub bytes_max: Option<usize>,
}

/// Whether a checkWatches or removeWatches for `path` and `kind` refers to this watch.
fn is_meant((watched, own_kind): &(String, i32), path: &str, kind: i32) -> bool {
    watched == path && (kind == KIND_ANY || kind == *own_kind)
}

impl ExpectedWatches {
    pub fn paths(&self) -> Vec<&str> {
        let mut paths = Vec::from_iter(self.all.iter().map(|(path, _)| path.as_str()));
        paths.dedup();
        paths
    }

    pub fn bytes(&self) -> usize {
        self.paths().iter().map(|path| path.len() + OVERHEAD_BYTES).sum()
    }

    pub fn has(&self, path: &str, kind: i32) -> bool {
        self.all.iter().any(|watch| is_meant(watch, path, kind))
    }

    /// Returns whether the event fires a watch. It removes the one-shot ones, even if an ACL withholds the event.
    pub fn fire(&mut self, Event { kind, path }: &Event) -> bool {
        let (is_about_children, mut is_watched) = (*kind == EventKind::ChildrenChanged, false);
        self.all.retain(|(watched, watch_kind)| {
            let fires = match *watch_kind {
                KIND_DATA => watched == path && !is_about_children,
                KIND_CHILDREN => watched == path && (is_about_children || *kind == EventKind::Deleted),
                KIND_PERSISTENT => watched == path,
                _ => !is_about_children && (watched == path || is_below(path, watched)),
            };
            is_watched |= fires;
            !fires || [KIND_PERSISTENT, KIND_RECURSIVE].contains(watch_kind)
        });
        is_watched
    }

    /// Sets or removes the watches that `read` names. Adds the events that a setWatches must replay to `missed`.
    pub fn update(
        &mut self,
        read: &Read,
        outcome: &Result<Reply, Code>,
        tree: &Tree,
        principals: &[Principal],
        missed: &mut Vec<Change>,
    ) -> Result<(), Code> {
        match (read, outcome) {
            (Read::Exists(path, true), Ok(_) | Err(Code::NO_NODE)) | (Read::Data(path, true), Ok(_)) => {
                self.add(path, KIND_DATA)
            }
            (Read::Children { path, watch: true, .. }, Ok(_)) => self.add(path, KIND_CHILDREN),
            (Read::AddWatch { path, mode: MODE_PERSISTENT }, Ok(_)) => self.add(path, KIND_PERSISTENT),
            (Read::AddWatch { path, .. }, Ok(_)) => self.add(path, KIND_RECURSIVE),
            (Read::RemoveWatches { path, kind }, Ok(_)) => {
                self.all.retain(|watch| !is_meant(watch, path, *kind));
                Ok(())
            }
            (Read::SetWatches(old), _) => self.restore(old, tree, principals, missed),
            _ => Ok(()),
        }
    }

    fn add(&mut self, path: &str, kind: i32) -> Result<(), Code> {
        if self.bytes_max.is_some_and(|bytes_max| self.bytes() >= bytes_max) && !self.has(path, KIND_ANY) {
            return Err(Code::QUOTA_EXCEEDED);
        }
        self.all.insert((path.to_owned(), kind));
        Ok(())
    }

    fn restore(
        &mut self,
        old: &SetWatches,
        tree: &Tree,
        principals: &[Principal],
        missed: &mut Vec<Change>,
    ) -> Result<(), Code> {
        let is_unreadable = |node: &Node| !allows(&node.acl, acl::READ, principals);
        // The ACLs are checked here, so none withholds a replayed event later.
        let mut miss = |kind, path: &String| {
            missed.push(Change { event: Event { kind, path: path.clone() }, acl: [Acl::for_anyone(acl::READ)].into() })
        };
        for path in &old.data {
            match tree.get(or_root(path)) {
                None => miss(EventKind::Deleted, path),
                Some(node) if is_unreadable(node) => self.add(path, KIND_DATA)?,
                Some(node) if node.stat.mzxid > old.seen => miss(EventKind::DataChanged, path),
                Some(_) => self.add(path, KIND_DATA)?,
            }
        }
        for path in &old.exists {
            match tree.get(or_root(path)) {
                None => self.add(path, KIND_DATA)?,
                Some(node) if is_unreadable(node) => self.add(path, KIND_DATA)?,
                Some(_) => miss(EventKind::Created, path),
            }
        }
        for path in &old.children {
            match tree.get(or_root(path)) {
                None => miss(EventKind::Deleted, path),
                Some(node) if is_unreadable(node) => self.add(path, KIND_CHILDREN)?,
                Some(node) if node.stat.pzxid > old.seen => miss(EventKind::ChildrenChanged, path),
                Some(_) => self.add(path, KIND_CHILDREN)?,
            }
        }
        old.persistent.iter().try_for_each(|path| self.add(path, KIND_PERSISTENT))?;
        old.recursive.iter().try_for_each(|path| self.add(path, KIND_RECURSIVE))
    }
}

/// Consecutive events that a connection received while it had the same principals.
#[derive(Debug)]
pub struct Received {
    pub principals: Vec<Principal>,
    pub events: Vec<Event>,
}

/// Whether the events received are exactly the `fired` ones that ACLs allow, or with `is_cut_short` a prefix of those.
/// The reply to a login has no zxid, so the principals may have changed between any two of the fired events.
pub fn accounts_for(fired: &[Change], received: &[Received], is_cut_short: bool) -> bool {
    let Some((first, later)) = received.split_first() else { return is_cut_short || fired.is_empty() };
    let mut unmatched = &first.events[..];
    for (at, change) in fired.iter().enumerate() {
        if unmatched.is_empty() && accounts_for(&fired[at..], later, is_cut_short) {
            return true;
        }
        let is_readable = allows(&change.acl, acl::READ, &first.principals);
        if is_readable && unmatched.split_off_first() != Some(&change.event) {
            return false;
        }
    }
    unmatched.is_empty() && accounts_for(&[], later, is_cut_short)
}
