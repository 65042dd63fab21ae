//! Which connection watches which path, and how.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{ConnectionId, Limits};
use crate::zookeeper::wire::EventKind;
use crate::zookeeper::{Code, path};

/// A bit set of watch modes: `DATA`, `CHILDREN`, `PERSISTENT` and `RECURSIVE`.
pub type Modes = u8;
pub const DATA: Modes = 1;
pub const CHILDREN: Modes = 2;
pub const PERSISTENT: Modes = 4;
pub const RECURSIVE: Modes = 8;
const ONE_SHOT: Modes = DATA | CHILDREN;

/// The memory charged for a watched path, beyond its text.
const OVERHEAD_BYTES: usize = 256;

#[derive(Default)]
struct ConnectionWatches {
    paths: BTreeSet<Arc<str>>,
    bytes: usize,
}

pub struct Watches {
    by_path: BTreeMap<Arc<str>, BTreeMap<ConnectionId, Modes>>,
    by_connection: BTreeMap<ConnectionId, ConnectionWatches>,
    /// The number of watched paths, counted once for each connection that watches them.
    count: usize,
    bytes: usize,
    bytes_max: usize,
}

impl Default for Watches {
    fn default() -> Self {
        Self::new(Limits::default().watches_bytes)
    }
}

impl Watches {
    pub fn new(bytes_max: usize) -> Self {
        Self { by_path: BTreeMap::new(), by_connection: BTreeMap::new(), count: 0, bytes: 0, bytes_max }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn modes(&self, id: ConnectionId, path: &str) -> Modes {
        self.by_path.get(path).and_then(|watchers| watchers.get(&id)).copied().unwrap_or(0)
    }

    pub fn add(&mut self, id: ConnectionId, path: &str, modes: Modes) -> Result<(), Code> {
        if let Some(known) = self.by_path.get_mut(path).and_then(|watchers| watchers.get_mut(&id)) {
            *known |= modes;
            return Ok(());
        }
        let (held, bytes) = (self.by_connection.entry(id).or_default(), path.len() + OVERHEAD_BYTES);
        if held.bytes >= self.bytes_max / 4 || self.bytes >= self.bytes_max {
            return Err(Code::QUOTA_EXCEEDED);
        }
        let path = self.by_path.get_key_value(path).map_or_else(|| path.into(), |(shared, _)| shared.clone());
        held.paths.insert(path.clone());
        (held.bytes, self.bytes, self.count) = (held.bytes + bytes, self.bytes + bytes, self.count + 1);
        self.by_path.entry(path).or_default().insert(id, modes);
        Ok(())
    }

    pub fn remove(&mut self, id: ConnectionId, path: &str, modes: Modes) {
        let Some(watchers) = self.by_path.get_mut(path) else { return };
        let Some(left) = watchers.get_mut(&id) else { return };
        *left &= !modes;
        if *left != 0 {
            return;
        }
        watchers.remove(&id);
        if watchers.is_empty() {
            self.by_path.remove(path);
        }
        let bytes = path.len() + OVERHEAD_BYTES;
        (self.bytes, self.count) = (self.bytes - bytes, self.count - 1);
        if let Some(held) = self.by_connection.get_mut(&id) {
            held.paths.remove(path);
            held.bytes -= bytes;
        }
    }

    pub fn remove_all(&mut self, id: ConnectionId) {
        let held = self.by_connection.remove(&id).unwrap_or_default();
        held.paths.iter().for_each(|path| self.remove(id, path, Modes::MAX));
    }

    /// Returns the connections to notify of an event, each once, and removes the one-shot watches that it fires.
    pub fn fire(&mut self, kind: EventKind, path: &str) -> Vec<ConnectionId> {
        if self.count == 0 {
            return Vec::new();
        }
        let concerned = match kind {
            EventKind::Created | EventKind::DataChanged => DATA | PERSISTENT | RECURSIVE,
            EventKind::Deleted => DATA | CHILDREN | PERSISTENT | RECURSIVE,
            EventKind::ChildrenChanged => CHILDREN | PERSISTENT,
        };
        let mut told: Vec<_> = self.watchers(path, concerned).collect();
        told.iter().for_each(|&id| self.remove(id, path, concerned & ONE_SHOT));
        if concerned & RECURSIVE != 0 {
            told.extend(path::ancestors(path).flat_map(|ancestor| self.watchers(ancestor, RECURSIVE)));
            told.sort_unstable();
            told.dedup();
        }
        told
    }

    fn watchers(&self, path: &str, wanted: Modes) -> impl Iterator<Item = ConnectionId> + use<'_> {
        let all = self.by_path.get(path).into_iter().flatten();
        all.filter(move |&(_, modes)| modes & wanted != 0).map(|(&id, _)| id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_connection_gets_a_quarter_of_the_memory_and_all_of_it_comes_back() {
        let mut watches = Watches::new(8 * (OVERHEAD_BYTES + 2));
        for _ in 0..3 {
            let mut add = |session| {
                ["/a", "/b", "/c"].into_iter().filter(|path| watches.add((session, 0), path, DATA).is_ok()).count()
            };
            assert_eq!([1, 2, 3, 4, 5].map(&mut add), [2, 2, 2, 2, 0]);
            assert_eq!((watches.count(), watches.fire(EventKind::Deleted, "/a").len(), watches.count()), (8, 4, 4));
            watches.remove((1, 0), "/b", DATA);
            (2..5).for_each(|session| watches.remove_all((session, 0)));
            assert_eq!((watches.count(), watches.bytes, watches.by_path.len()), (0, 0, 0));
        }
    }
}
