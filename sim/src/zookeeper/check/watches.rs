//! Tracks one connection's watches, to predict the events that it must receive.

use std::collections::BTreeSet;

use quorate_state::zookeeper::wire::{Event, EventKind, Read, SetWatches, watch};

use super::model::{Tree, is_readable};

/// The watches that the server should hold for one connection.
#[derive(Default)]
pub struct ExpectedWatches {
    data: BTreeSet<String>,
    children: BTreeSet<String>,
    persistent: BTreeSet<String>,
    recursive: BTreeSet<String>,
}

impl ExpectedWatches {
    /// Returns whether the connection must receive the event, and removes the one-shot watches that it fires.
    pub fn fire(&mut self, Event { kind, path }: &Event) -> bool {
        let is_about_children = *kind == EventKind::ChildrenChanged;
        let by_data = !is_about_children && self.data.remove(path);
        let by_children = (is_about_children || *kind == EventKind::Deleted) && self.children.remove(path);
        let is_below = |top: &String| top == "/" || path == top || path.starts_with(&format!("{top}/"));
        let is_watched = by_data
            || by_children
            || self.persistent.contains(path)
            || (!is_about_children && self.recursive.iter().any(is_below));
        is_watched && is_readable(path)
    }

    /// Sets the watches that `read` asks for. Returns the missed events that a setWatches must replay.
    pub fn arm(&mut self, read: &Read, tree: &Tree) -> Vec<Event> {
        match read {
            Read::Exists(path, _) | Read::Data(path, _) | Read::Children { path, .. }
                if tree.contains_key(path) && !is_readable(path) =>
            {
                false
            }
            Read::Exists(path, true) => self.data.insert(path.clone()),
            Read::Data(path, true) if tree.contains_key(path) => self.data.insert(path.clone()),
            Read::Children { path, watch: true, .. } if tree.contains_key(path) => self.children.insert(path.clone()),
            Read::AddWatch { path, mode: watch::MODE_PERSISTENT } => self.persistent.insert(path.clone()),
            Read::AddWatch { path, .. } => self.recursive.insert(path.clone()),
            Read::SetWatches(old) => return self.restore(old, tree),
            _ => false,
        };
        Vec::new()
    }

    fn restore(&mut self, old: &SetWatches, tree: &Tree) -> Vec<Event> {
        let mut missed = Vec::new();
        let mut miss = |kind, path: &String| missed.push(Event { kind, path: path.clone() });
        for path in &old.data {
            match tree.get(path) {
                None => miss(EventKind::Deleted, path),
                Some(node) if node.stat.mzxid > old.seen => miss(EventKind::DataChanged, path),
                Some(_) => _ = self.data.insert(path.clone()),
            }
        }
        for path in &old.exists {
            match tree.get(path) {
                None => _ = self.data.insert(path.clone()),
                Some(_) => miss(EventKind::Created, path),
            }
        }
        for path in &old.children {
            match tree.get(path) {
                None => miss(EventKind::Deleted, path),
                Some(node) if node.stat.pzxid > old.seen => miss(EventKind::ChildrenChanged, path),
                Some(_) => _ = self.children.insert(path.clone()),
            }
        }
        self.persistent.extend(old.persistent.iter().cloned());
        self.recursive.extend(old.recursive.iter().cloned());
        missed
    }
}
