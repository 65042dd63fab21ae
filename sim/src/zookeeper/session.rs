//! What a ZooKeeper client remembers in order to resume its session on another connection.

use std::collections::BTreeSet;

use quorate_remote::zookeeper::Answer;
use quorate_state::zookeeper::Code;
use quorate_state::zookeeper::wire::{Event, EventKind, Hello, Read, Request, SetWatches, watch};

/// The list of a setWatches request in which a watch belongs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum List {
    Data,
    Exists,
    Children,
    Persistent,
    Recursive,
}

impl List {
    /// The kind by which removeWatches names these watches.
    fn kind(self) -> i32 {
        match self {
            Self::Data | Self::Exists => watch::KIND_DATA,
            Self::Children => watch::KIND_CHILDREN,
            Self::Persistent => watch::KIND_PERSISTENT,
            Self::Recursive => watch::KIND_RECURSIVE,
        }
    }

    fn is_spent_by(self, event: EventKind) -> bool {
        match self {
            Self::Data | Self::Exists => event != EventKind::ChildrenChanged,
            Self::Children => matches!(event, EventKind::ChildrenChanged | EventKind::Deleted),
            Self::Persistent | Self::Recursive => false,
        }
    }
}

#[derive(Default)]
pub struct Session {
    pub hello: Hello,
    watches: BTreeSet<(List, String)>,
}

impl Session {
    /// Forgets all but the last zxid, so that the next connection opens a new session.
    pub fn forget(&mut self) {
        self.hello = Hello { last_zxid_seen: self.hello.last_zxid_seen, ..Hello::default() };
        self.watches.clear();
    }

    pub fn old_watches(&self) -> Read {
        let paths =
            |wanted| self.watches.iter().filter(|(list, _)| *list == wanted).map(|(_, path)| path.clone()).collect();
        Read::SetWatches(Box::new(SetWatches {
            seen: self.hello.last_zxid_seen,
            data: paths(List::Data),
            exists: paths(List::Exists),
            children: paths(List::Children),
            persistent: paths(List::Persistent),
            recursive: paths(List::Recursive),
        }))
    }

    pub fn handle_event(&mut self, event: &Event) {
        self.watches.retain(|(list, path)| *path != event.path || !list.is_spent_by(event.kind));
    }

    pub fn handle_answer(&mut self, request: &Request, answer: &Answer) {
        // The reply to a login has no zxid.
        self.hello.last_zxid_seen = self.hello.last_zxid_seen.max(answer.zxid);
        let read = match request {
            Request::Read(read) => read,
            Request::CloseSession => return self.forget(),
            _ => return,
        };
        let (list, path) = match (read, &answer.outcome) {
            (Read::Exists(path, true), Err(Code::NO_NODE)) => (List::Exists, path),
            (Read::Exists(path, true) | Read::Data(path, true), Ok(_)) => (List::Data, path),
            (Read::Children { path, watch: true, .. }, Ok(_)) => (List::Children, path),
            (Read::AddWatch { path, mode: watch::MODE_PERSISTENT }, Ok(_)) => (List::Persistent, path),
            (Read::AddWatch { path, .. }, Ok(_)) => (List::Recursive, path),
            (Read::RemoveWatches { path, kind }, _) => {
                let is_meant = |list: List| [watch::KIND_ANY, list.kind()].contains(kind);
                return self.watches.retain(|(list, watched)| watched != path || !is_meant(*list));
            }
            _ => return,
        };
        self.watches.insert((list, path.clone()));
    }
}
